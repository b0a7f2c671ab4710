"""Distributions as functions in an RKHM, and the distance between two of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg
from ..checks import on_host, require_count, require_key, with_all_digits
from ..kernels.common import AbstractKernel, alike, checked_kernel
from ..kernels.precision import precisely
from ..linalg.basics import eigenpairs
from .expansion import Expansion
from .measures import EmpiricalMeasure

_COEFFICIENTS_AT_ONCE = 2**23
_TIE = 1e-6  # of the statistic


def mean_embedding(kernel: Any, X: Any, *, weights: Any = None) -> Expansion:
    """`Σ_i w_i k(·, x_i)`. The weights are equal by default, and scaled to sum to 1.

    Its values are numbers, or `d×d` matrices if the kernel's are.
    """
    kernel, measure = checked_kernel(kernel), EmpiricalMeasure(X, weights)
    identity = _identity(kernel, measure.points)
    coefficients = linalg.einsum("i,...->i...", measure.weights, identity)
    return Expansion(kernel, measure.points, coefficients)


def squared_mmd(kernel: Any, X: Any, Z: Any, *, unbiased: bool = False) -> Inexact[Array, "..."]:
    """`⟨μ_X − μ_Z, μ_X − μ_Z⟩`, the squared maximum mean discrepancy between two samples.

    It is a number, or for an algebra-valued kernel a positive matrix, whose entries say where the
    two differ. `unbiased` leaves out each sample's term with itself, and can then be negative.
    """
    kernel, X, Z = _checked(kernel, X, Z, 2 if unbiased else 1)
    value = precisely(kernel, X, _squared_mmd, kernel, X, Z, bool(unbiased))
    return kernel._finite(value, "The MMD is not finite.")


class MMDTest(NamedTuple):
    """The outcome of `mmd_test`.

    Attributes:
        statistic: The squared MMD, or if that is a matrix, its operator norm.
        p_value: The share of the splits, the given one included, whose statistic is as large.
        null: The statistic of each random split.
    """

    statistic: Float[Array, ""]
    p_value: Float[Array, ""]
    null: Float[Array, " permutations"]


def mmd_test(
    kernel: Any, X: Any, Z: Any, *, key: PRNGKeyArray, num_permutations: int = 999
) -> MMDTest:
    """A permutation test of whether `X` and `Z` come from one distribution.

    It holds its level for independent samples, and a kernel that was chosen without knowing which
    sample is in which set. Neighboring frames of a trajectory are not independent.
    """
    require_key(key)
    count = require_count(num_permutations, "num_permutations")
    kernel, X, Z = _checked(kernel, X, Z, 1)
    result, is_blind = precisely(kernel, X, _test, kernel, X, Z, jax.random.split(key, count))
    if on_host(is_blind):
        raise ValueError(
            "This kernel finds no two samples alike, so it cannot compare the sets. Take its "
            "lengthscale from the data, as in kernel.adapted_to(np.concatenate([X, Z]))."
        )
    return kernel._finite(result, "The MMD is not finite.")


def _checked(kernel: Any, X: Any, Z: Any, least: int) -> tuple[AbstractKernel, Array, Array]:
    X, Z = with_all_digits(X, "X"), with_all_digits(Z, "Z")
    if min(len(X), len(Z)) < least:
        raise ValueError(f"X has {len(X)} samples and Z has {len(Z)}. Each needs at least {least}.")
    return checked_kernel(kernel), X, Z


def _identity(kernel: AbstractKernel, X: Array) -> Float[Array, "..."]:
    """In the shape of the kernel's values."""
    shape = jax.eval_shape(lambda x: paramax.unwrap(kernel).evaluate(x, x), X[0]).shape
    return jnp.eye(shape[0], dtype=X.real.dtype) if shape else jnp.ones((), X.real.dtype)


def _embedded(kernel: Any, X: Array, weights: Float[Array, "n p"]) -> Inexact[Array, "n d p d"]:
    """Each column of weights' embedding, at the samples."""
    identity = jnp.atleast_2d(_identity(kernel, X))
    return kernel._apply(X, None, linalg.einsum("ip,ab->iapb", weights, identity))


def _pooled(X: Array, Z: Array) -> tuple[Array, Float[Array, "n 2"]]:
    """All samples, and each set's weights on them."""
    points = jnp.concatenate(alike(X, Z))  # pyright: ignore
    is_first = (jnp.arange(len(points)) < len(X)).astype(points.real.dtype)
    return points, jnp.stack([is_first / len(X), (1 - is_first) / len(Z)], axis=1)


def _squared_mmd(kernel: Any, X: Array, Z: Array, unbiased: bool) -> Array:
    kernel, (points, weights) = paramax.unwrap(kernel), _pooled(X, Z)
    inner = linalg.einsum("ip,iaqb->pqab", weights, _embedded(kernel, points, weights))
    value = inner[0, 0] + inner[1, 1] - inner[0, 1] - inner[1, 0]
    if unbiased:
        own = linalg.einsum("ip,i...->p...", weights, kernel._diag(points))
        value += sum((inner[p, p] - own[p]) / (n - 1) for p, n in enumerate((len(X), len(Z))))
    if _identity(kernel, points).ndim:
        return (value + linalg.adjoint(value)) / 2
    return value[0, 0].real if unbiased else jnp.maximum(value[0, 0].real, 0)


def _test(kernel: Any, X: Array, Z: Array, keys: PRNGKeyArray) -> tuple[MMDTest, Array]:
    kernel, (points, weights) = paramax.unwrap(kernel), _pooled(X, Z)
    given, size = weights[:, 0] - weights[:, 1], _identity(kernel, points).size

    def statistics(is_given: Array, keys: PRNGKeyArray) -> Array:
        drawn = jax.vmap(lambda key: jax.random.permutation(key, given), out_axes=1)(keys)
        splits = jnp.where(is_given[None], given[:, None], drawn)
        squares = linalg.einsum("ip,iapb->pab", splits, _embedded(kernel, points, splits))
        return jax.lax.map(lambda square: eigenpairs(square)[0][-1], squares)

    at_once = max(1, _COEFFICIENTS_AT_ONCE // (len(points) * size))
    splits = jnp.arange(1 + len(keys)) == 0, jnp.concatenate([keys[:1], keys])
    values = jnp.maximum(linalg.map_tiles(statistics, at_once, *splits), 0)
    # Splits that tie differ by rounding, and must count alike or the test loses its level.
    rounding = len(points) ** 0.5 * jnp.finfo(values.dtype).eps * abs(kernel._diag(points)).max()
    is_as_large = values >= values[0] * (1 - _TIE) - rounding
    # Under a diagonal Gram matrix, the statistic is the samples' terms with themselves.
    own = jnp.atleast_2d(linalg.einsum("i,i...->...", given**2, kernel._diag(points)))
    is_blind = jnp.abs(values - eigenpairs(own)[0][-1]).max() <= rounding
    p_value = jnp.where(is_blind, jnp.nan, is_as_large.mean(dtype=values.dtype))
    return MMDTest(values[0], p_value, values[1:]), is_blind
