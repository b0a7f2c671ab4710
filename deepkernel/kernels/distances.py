"""Pairwise distances that are accurate and never hold an `n×m×D` array."""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import linalg

# With centers within this squared distance of their mean, the matmul form errs by at most a few
# hundred ulps of 1 + r², for any inputs.
_MATMUL_RADIUS = 64.0


def weighted_sum(
    term: Callable[[Array], Array],
    X: Inexact[Array, "n D"],
    Z: Inexact[Array, "m D"],
    weights: Float[Array, " D"],
) -> Float[Array, "n m"]:
    """`Σ_a weights_a·term(x − z)_a`, where `term` maps a `(D, m)` array of differences."""
    columns = Z.T
    return linalg.map_rows(lambda x: linalg.matmul(weights, term(x[:, None] - columns)), X, Z.size)


def l1(
    X: Inexact[Array, "n D"], Z: Inexact[Array, "m D"], lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    return weighted_sum(_modulus, X, Z, 1 / lengthscale)


def squared_by_differences(
    X: Inexact[Array, "n D"], Z: Inexact[Array, "m D"], lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, each with a small relative error."""
    return weighted_sum(linalg.squared_modulus, X, Z, lengthscale**-2)


def squared(
    X: Inexact[Array, "n D"], Z: Inexact[Array, "m D"], lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, by one matmul wherever its cancellation is harmless.

    Entries for coincident points may be slightly negative.
    """
    if min(len(X), len(Z)) <= 1 or X.shape[1] <= 2:
        return squared_by_differences(X, Z, lengthscale)

    def centered(samples: Array, Z: Array, lengthscale: Array) -> tuple[Array, Array]:
        origin = jax.lax.stop_gradient(Z.mean(axis=0, keepdims=True))
        scaled = (samples - origin) / lengthscale[None]
        return scaled, linalg.squared_modulus(scaled).sum(axis=1)

    def by_matmul(X: Array, Z: Array, lengthscale: Array) -> Array:
        x, x_norms = centered(X, Z, lengthscale)
        z, z_norms = centered(Z, Z, lengthscale)
        return x_norms[:, None] + z_norms[None] - 2 * linalg.matmul(x, linalg.adjoint(z)).real

    # One choice for a whole `vmap`, which would otherwise run both branches.
    spread_out = eqxi.unvmap_any(centered(Z, Z, lengthscale)[1].max() > _MATMUL_RADIUS)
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
