"""Mercer's expansion `k(x, x') = Σ λ_i φ_i(x) conj φ_i(x')` under a sampled measure (Nyström)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg
from ..checks import on_host, require_count, require_finite, require_key
from ..kernels import Kernel
from ..kernels.base import require_scalar_kernel
from ..linalg.leading import leading_eigenpairs
from ..linalg.memory import require_memory
from ..programs import Program
from .expansion import Expansion
from .measures import EmpiricalMeasure

_RESOLVED = 100  # an eigenvalue counts from this many ulps of the largest


class MercerExpansion(eqx.Module):
    """Eigenvalues, largest first, and eigenfunctions that are orthonormal under the measure."""

    eigenvalues: Float[Array, " rank"]
    kernel: Kernel
    points: Inexact[Array, "n ..."]
    coefficients: Inexact[Array, "n rank"]

    def eigenfunctions(self, X: Any) -> Inexact[Array, "n rank"]:
        """`φ_i(x)` at any samples. Each function's sign is arbitrary."""
        return Expansion(self.kernel, self.points, self.coefficients).predict(X)

    def sample(
        self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray
    ) -> Inexact[Array, "num_samples n"]:
        """Draws `Σ w_i φ_i(x)` with `w_i ~ N(0, λ_i)`. A key fixes the functions at any `X`."""
        require_key(key)
        shape = len(self.eigenvalues), require_count(num_samples, "num_samples")
        normals = jax.random.normal(key, shape, self.coefficients.dtype)
        weights = jnp.sqrt(self.eigenvalues)[:, None] * normals
        return linalg.matmul(self.eigenfunctions(X), weights).T


def mercer_expansion(
    kernel: Any, points: Any, rank: int | None = None, *, weights: Any = None
) -> MercerExpansion:
    """The expansion of a scalar kernel under the measure that `points` are drawn from.

    `rank` is by default every eigenvalue that the dtype resolves; under `jit` it must be given.
    `weights` make the points a quadrature rule instead of a plain sample. They are scaled to sum
    to 1.
    """
    measure = EmpiricalMeasure(points, weights)
    count, kernel = len(measure.points), require_scalar_kernel(kernel)
    require_memory(count, measure.points.dtype, 4, "Use fewer points.")
    if rank is not None and require_count(rank, "rank") > count:
        raise ValueError(f"rank is {rank}, but {count} points give at most that many eigenvalues.")
    gram = kernel.gram(measure.points)
    values, coefficients, resolved = _eigenpairs(gram, measure.weights, int(rank or count))
    if rank is None:
        known = on_host(resolved)
        if known is None:
            raise ValueError("Under jit or vmap, mercer_expansion needs rank=.")
        rank = max(1, int(known))
        values, coefficients = values[:rank], coefficients[:, :rank]
    require_finite(
        values,
        f"{values.dtype} does not resolve {rank} eigenvalues here. Lower rank, or use float64.",
    )
    return MercerExpansion(values, kernel, measure.points, coefficients)


@Program
def _eigenpairs(gram: Array, weights: Array, rank: int) -> tuple[Array, Array, Array]:
    """The eigenvalues and the coefficients, NaN where unresolved; and how many are resolved."""
    root = jnp.sqrt(weights)
    values, vectors = leading_eigenpairs(jnp.outer(root, root) * gram, rank)
    is_resolved = values > _RESOLVED * jnp.finfo(values.dtype).eps * values[0]
    coefficients = root[:, None] * vectors / jnp.where(is_resolved, values, 1)[None]
    values, coefficients = (
        jnp.where(is_resolved[None], x, jnp.nan) for x in (values[None], coefficients)
    )
    return values[0], coefficients, is_resolved.sum()
