"""Elementary operations, at full precision and with finite derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

# Nearly every product here is later subtracted or factored, which TF32 on a GPU would corrupt.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def adjoint(matrix: Inexact[Array, "*batch p q"]) -> Inexact[Array, "*batch q p"]:
    return matrix.mT.conj()


def squared_modulus(x: Inexact[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`|x|²`, smooth at zero."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The root of a squared norm: zero, with a zero subgradient, at or below zero."""
    vanishes = x <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, x)))
