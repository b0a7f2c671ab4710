"""Matérn profiles as functions of `t = 2ν r²`.

In `t`, each one's derivative is a multiple of the next rougher one. So no derivative passes
through a square root, and every derivative that exists at `r = 0` comes out right.
"""

import jax.numpy as jnp
from jaxtyping import Array

from ..linalg.derivatives import custom_jvp


def _root(t: Array) -> Array:
    return jnp.sqrt(jnp.clip(t, 0, 1e8))  # the cap keeps ∞·0 out of the products below


@custom_jvp
def one_half(t: Array) -> Array:
    return jnp.exp(-_root(t))


@custom_jvp
def three_halves(t: Array) -> Array:
    return (1 + _root(t)) * jnp.exp(-_root(t))


@custom_jvp
def five_halves(t: Array) -> Array:
    root = _root(t)
    return (1 + root + root**2 / 3) * jnp.exp(-root)


def _one_half_slope(t: Array) -> Array:
    at_cusp = t <= 0
    return jnp.where(at_cusp, 0, -one_half(t) / (2 * _root(jnp.where(at_cusp, 1, t))))


one_half.def_jvp(lambda t, dt: (one_half(t[0]), _one_half_slope(t[0]) * dt[0]))
three_halves.def_jvp(lambda t, dt: (three_halves(t[0]), -one_half(t[0]) / 2 * dt[0]))
five_halves.def_jvp(lambda t, dt: (five_halves(t[0]), -three_halves(t[0]) / 6 * dt[0]))
