"""Gram operators whose outputs at each sample combine a few given arrays, its words."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .basics import adjoint, einsum, matmul
from .gram import Dense
from .matrix_free import Sandwich
from .systems import System


class Words(Sandwich):
    """`scalar[i, l]·Σ_w word_w(x_i) word_w(z_l)*`, where `left` has the words as columns.

    If they fill only a part of the outputs' space, `span` has orthonormal columns for that part.
    """

    outputs: tuple[int, ...] = eqx.field(static=True, kw_only=True)
    span: Inexact[Array, "n d r"] | None = eqx.field(kw_only=True, default=None)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.outputs

    def require_targets(self, shape: tuple[int, ...]) -> None:
        # Were columns allowed, an axis of points could pass for an axis of space.
        if shape[1:] != self.outputs:
            raise ValueError(
                f"This symmetry gives outputs of shape {self.outputs} for these inputs, so y must "
                f"have shape {(shape[0], *self.outputs)}; got {shape}. Check the symmetry's "
                "options, or for outputs that do not turn, use kernels.Invariant."
            )

    def scalar_factor(self) -> Dense:
        assert self.scalar is not None
        return Dense(self.scalar)

    def dense(self) -> Array:
        return _scaled_products(self.left, self.right, self.scalar)

    def _factor(self, noise: Array) -> System:
        left = self.left if self.span is None else matmul(adjoint(self.span), self.left)
        inner = Dense(_scaled_products(left, adjoint(left), self.scalar), left.shape[1])
        system = inner._factor(noise)
        return WordSystem(
            self.shape[0], self.shape[2], system.noise, self.outputs, self.span, system
        )

    @property
    def factor_rows(self) -> int:
        return self.shape[0] * (self.shape[2] if self.span is None else self.span.shape[2])


def _scaled_products(left: Array, right: Array, scalar: Any) -> Inexact[Array, "N M"]:
    products = einsum("iaw,lwb->ialb", left, right) * scalar[:, None, :, None]
    return products.reshape(len(left) * left.shape[1], len(right) * right.shape[2])


class WordSystem(System):
    """`inner` on the span, and the noise alone beside it. No `span` means the whole space."""

    outputs: tuple[int, ...] = eqx.field(static=True)
    span: Inexact[Array, "n d r"] | None
    inner: System

    @property
    def _outputs(self) -> tuple[int, ...]:
        return self.outputs

    def explained(self, cross: Any, groups: int) -> Array:
        """The words of the samples lie in their span, so nothing beside it explains anything."""
        right = cross.right if self.span is None else matmul(cross.right, self.span)
        matrix = _scaled_products(cross.left, right, cross.scalar)
        return self.inner._quadratic_forms(adjoint(matrix).reshape(matrix.shape[1], groups, -1))

    def _solve(self, rhs: Array) -> Array:
        return self._in_parts(self.inner._solve, 1 / self.noise, rhs)

    def _left_out(self, solution: Array) -> Array:
        return self._in_parts(self.inner._left_out, self.noise, solution)

    def log_determinant(self) -> Array:
        beside = (self.d - self.inner.d) * self.n * jnp.log(self.noise).mean()
        return self.inner.log_determinant() + beside

    def _in_parts(self, on_span: Any, beside: Array, values: Array) -> Array:
        if self.span is None:
            return on_span(values)
        along = matmul(adjoint(self.span), values)
        rest = values - matmul(self.span, along)
        # Twice, since the first leaves rounding errors on the span, which `beside` may magnify.
        rest -= matmul(self.span, matmul(adjoint(self.span), rest))
        return matmul(self.span, on_span(along)) + beside.reshape(-1, 1, 1) * rest
