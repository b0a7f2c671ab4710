"""Pairwise distances that are accurate and never hold an `n×m×D` array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Inexact

from .. import linalg

# With centers within this squared distance of their mean, the matmul form errs by at most a few
# hundred ulps of 1 + r², for any inputs.
_MATMUL_RADIUS = 64.0
_FACTORED_RADIUS = 2.0  # and within this one, by a few ulps


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_sum(
    term: Callable[..., Array],
    X: Inexact[Array, "n D"],
    Z: Array | None,
    weights: Float[Array, " D"],
    *parameters: Array,
) -> Float[Array, "n m"]:
    """`Σ_a weights_a·term(x − z, *parameters)_a`. No `Z` means `X` itself.

    `term` is even, and acts entry by entry on a `(D, m)` array.
    """
    return _sum_by_rows(term, X, X if Z is None else Z, weights, *parameters)


def _sum_by_rows(
    term: Callable[..., Array], X: Array, Z: Array, weights: Array, *parameters: Array
) -> Array:
    columns = Z.T
    return linalg.map_rows(
        lambda x: linalg.matmul(weights, term(x[:, None] - columns, *parameters)), X, Z.size
    )


@partial(weighted_sum.defjvp, symbolic_zeros=True)
def _(term: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    """One pass for each argument that moves. Each transposes into a matrix-vector product a row,
    which is faster than accumulating one argument's gradient over the other's rows.
    """
    X, Z, weights, *parameters = primals
    moves = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    dX, dZ, *changes = eqx.filter(tangents, moves)
    slope = jax.grad(lambda differences: term(differences, *parameters).sum())

    def through_rows(rows: Array, change: Array, others: Array) -> Array:
        columns = others.T
        return linalg.map_rows(
            lambda row: linalg.matmul(row[1], slope(row[0][:, None] - columns)).real,
            (rows, change * weights[None]),
            others.size,
        )

    value = weighted_sum(term, *primals)
    others = X if Z is None else Z
    total = jnp.zeros_like(value) if dX is None else through_rows(X, dX, others)
    if Z is None:
        total = total + total.T
    elif dZ is not None:
        total = total + through_rows(Z, dZ, X).T
    if jax.tree.leaves(changes):
        moving, fixed = eqx.partition([weights, *parameters], list(moves[2:]))
        total += jax.jvp(
            lambda moving: _sum_by_rows(term, X, others, *eqx.combine(moving, fixed)),
            (moving,),
            (changes,),
        )[1]
    return value, total


def l1(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    return weighted_sum(_modulus, X, Z, 1 / lengthscale)


def squared_by_differences(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, each with a small relative error."""
    return weighted_sum(linalg.squared_modulus, X, Z, lengthscale**-2)


def squared(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, by one matmul wherever its cancellation is harmless.

    Entries for coincident points of `X` and `Z` may be slightly off zero, to either side.
    """
    centers = X if Z is None else Z
    if len(centers) <= 1 or X.shape[1] <= 2:
        return squared_by_differences(X, Z, lengthscale)
    origin = jax.lax.stop_gradient(centers.mean(axis=0, keepdims=True))

    def centered(samples: Array, lengthscale: Array) -> tuple[Array, Array]:
        scaled = (samples - origin) / lengthscale[None]
        return scaled, linalg.squared_modulus(scaled).sum(axis=1)

    def reaches_beyond(squared_radius: float) -> Array:
        # One choice for a whole `vmap`, which would otherwise run both branches.
        return eqxi.unvmap_any(centered(centers, lengthscale)[1].max() > squared_radius)

    def by_matmul(X: Array, Z: Array | None, lengthscale: Array) -> Array:
        x, x_norms = centered(X, lengthscale)
        z, z_norms = (x, x_norms) if Z is None else centered(Z, lengthscale)
        result = x_norms[:, None] + z_norms[None] - 2 * linalg.matmul(x, linalg.adjoint(z)).real
        if Z is not None:
            return result
        result = jnp.where(jnp.eye(len(X), dtype=bool), 0, result)
        # A square Gram matrix gets factored, which magnifies its errors. Its derivative does not.
        return result + jax.lax.cond(
            reaches_beyond(_FACTORED_RADIUS),
            lambda X, lengthscale, result: squared_by_differences(X, None, lengthscale) - result,
            lambda X, lengthscale, result: jnp.zeros_like(result),
            *jax.lax.stop_gradient((X, lengthscale, result)),
        )

    spread_out = reaches_beyond(_MATMUL_RADIUS)
    return jax.lax.cond(spread_out, squared_by_differences, by_matmul, X, Z, lengthscale)


@jax.custom_jvp
def _modulus(x: Array) -> Array:
    """`|x|` with the symmetric subgradient at 0, where `jnp.abs` takes 1. Pixels often tie."""
    return jnp.abs(x)


@_modulus.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    modulus = _modulus(x)
    if jnp.iscomplexobj(x):
        return modulus, (x.conj() * dx).real / jnp.where(modulus == 0, 1, modulus)
    return modulus, jnp.sign(x) * dx
