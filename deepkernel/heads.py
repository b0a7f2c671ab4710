"""Heads that keep a model's matrices in a cone. They have no parameters, and commute with
conjugation, so an equivariant model stays equivariant.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from . import linalg

__all__ = ["Hermitian", "Positive", "UnitTrace"]


class Hermitian(eqx.Module):
    """`(b + b*)/2`."""

    def __call__(self, b: Inexact[Array, "d d"]) -> Inexact[Array, "d d"]:
        if b.ndim != 2 or len(b) != b.shape[1]:
            raise ValueError(f"The Hermitian head takes a square matrix; got shape {b.shape}.")
        return (b + linalg.adjoint(b)) / 2


class Positive(eqx.Module):
    """`b b*`, which is positive semidefinite. A `d×k` matrix gives a rank of at most `k`."""

    def __call__(self, b: Inexact[Array, "d k"]) -> Inexact[Array, "d d"]:
        if b.ndim != 2:
            raise ValueError(
                f"This head takes a matrix; got shape {b.shape}. End the chain in a layer over "
                "Full(d), or in one whose symmetry gives matrices."
            )
        return Hermitian()(linalg.matmul(b, linalg.adjoint(b)))


class UnitTrace(eqx.Module):
    """`b b*/tr(b b*)`, a density matrix. Zero gives `I/d`."""

    def __call__(self, b: Inexact[Array, "d k"]) -> Inexact[Array, "d d"]:
        largest = jax.lax.stop_gradient(jnp.abs(b).max())
        square = Positive()(
            b / jnp.where(largest == 0, 1, largest)
        )  # neither vanishes nor overflows
        square = jnp.where(largest == 0, jnp.eye(len(b), dtype=b.dtype), square)
        return square / jnp.trace(square).real
