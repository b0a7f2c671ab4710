"""One function in an RKHM: its expansion, inner product and norm."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..algebras import Algebra, Diagonal, Full
from ..checks import as_samples, is_traced, require_choice, require_finite, require_sample_shape
from ..kernels import MatrixKernel, Separable
from ..parameters import value_of
from .base import Layer

NORM_KINDS = ("operator", "trace")

_NOT_FINITE = (
    "The layer's values are not finite. Its kernel overflows on these inputs or is not positive "
    "definite on its centers: rescale the inputs, check the kernel, or raise the layer's jitter."
)


class KernelLayer(Layer):
    """`f(x) = Σ_i kernel(x, z_i) c_i`, plus a linear skip if it has one.

    The `c_i` lie in `algebra`. `weights` are the `c_i` themselves, or, with `whiten`, the `v` in
    `c = R⁻¹v`, where `R*R` is the scalar Gram matrix of the centers plus `jitter` times its mean
    diagonal. Over `Diagonal` a separable kernel gives a vector; any other layer gives a matrix.
    """

    kernel: MatrixKernel
    algebra: Algebra
    _weights: Any
    _centers: Any = None  # None in a model that pushes its centers through the chain
    _skip: Any = None
    whiten: bool = eqx.field(static=True, default=False)
    jitter: float = eqx.field(static=True, default=0.0)

    weights = value_of("_weights")
    centers = value_of("_centers")
    skip = value_of("_skip")

    @property
    def input_kernel(self) -> MatrixKernel:
        return self.kernel

    @property
    def output_algebra(self) -> Algebra:
        return output_algebra(self.kernel, self.algebra)

    @property
    def coefficients(self) -> Inexact[Array, "m ..."]:
        """The `c_i`, in the algebra's coordinates."""
        if not self.whiten:
            return self.weights
        if not isinstance(self.weights, Array):  # as inside `replace`
            raise ValueError(
                "Whitened coefficients are computed. Set weights, or use whiten=False."
            )
        return require_finite(_in_plain_form(self).weights, _NOT_FINITE)

    def apply(self, X: Any) -> Inexact[Array, "n ..."]:
        return require_finite(_apply(self, as_samples(X, "X")), _NOT_FINITE)

    def inner(self, other: "KernelLayer | None" = None) -> Inexact[Array, "d d"]:
        """The matrix `⟨f, g⟩ = Σ_il c_i* k(z_i, z'_l) c'_l`, with `g = f` by default.

        It concerns the expansions. A skip is no part of the RKHM.
        """
        if other is not None:
            kernels = paramax.unwrap((self.kernel, other.kernel))
            if self.algebra != other.algebra or not (
                is_traced(kernels) or eqx.tree_equal(*kernels)
            ):
                raise ValueError("An inner product needs two layers with one kernel and algebra.")
        return require_finite(self.output_algebra.embed(_inner(self, other)), _NOT_FINITE)

    def squared_norm(self, kind: str = "operator") -> Float[Array, ""]:
        require_choice(kind, NORM_KINDS, "The kind of norm")
        inner, algebra = _inner(self, None), self.output_algebra
        value = algebra.norm(inner) if kind == "operator" else jnp.trace(algebra.embed(inner)).real
        return require_finite(value, _NOT_FINITE)

    def expanded(self, pushed: Array | None) -> tuple[Self, Array | None]:
        centers = pushed if self._centers is None else self.centers
        if centers is None:
            raise ValueError("This layer's centers come from its model: take it from model.layers.")
        coefficients, gram = self.weights, None
        if self.whiten:
            assert isinstance(self.kernel, Separable)
            gram = self.kernel.kernel.gram(centers)
            coefficients = linalg.unwhiten(gram, coefficients, self.jitter)
        plain = dataclasses.replace(self, _weights=coefficients, _centers=centers, whiten=False)
        if pushed is None:
            return plain, None
        return plain, plain._outputs(None, gram) if self._centers is None else plain._outputs(
            pushed
        )

    def _expansion(self, X: Array | None, gram: Array | None = None) -> Array:
        """`Σ_i k(x, z_i) c_i` in the output algebra's coordinates, for a layer in plain form.

        No `X` means the centers, whose Gram matrix is symmetric and so cheaper to differentiate.
        """
        X, centers = (self.centers, None) if X is None else (X, self.centers)
        coefficients = self.weights
        if not isinstance(self.kernel, Separable):
            return self.kernel.apply(X, centers, self.algebra.embed(coefficients))
        gram = self.kernel.kernel.gram(X, centers) if gram is None else gram
        mixed = linalg.large_matmul(gram, coefficients.reshape(len(coefficients), -1))
        mixed = mixed.reshape(len(gram), *coefficients.shape[1:])
        a = self.kernel.a
        return mixed if a is None else self.algebra.mul(self.algebra.project(a), mixed)

    def _outputs(self, X: Array | None, gram: Array | None = None) -> Array:
        values = self._expansion(X, gram)
        if self._skip is not None:
            inputs = (self.centers if X is None else X).reshape(len(values), len(self.skip))
            values = values + linalg.matmul(inputs, self.skip).reshape(values.shape)
        algebra = self.output_algebra
        return values if isinstance(algebra, Diagonal) else algebra.embed(values)


def output_algebra(kernel: MatrixKernel, algebra: Algebra) -> Algebra:
    """Only a separable kernel keeps a layer's values in the algebra of its coefficients."""
    return algebra if isinstance(kernel, Separable) else Full(algebra.dim, algebra.dtype)


@eqx.filter_jit
def _in_plain_form(layer: KernelLayer) -> KernelLayer:
    return paramax.unwrap(layer).expanded(None)[0]


@eqx.filter_jit
def _apply(layer: KernelLayer, X: Array) -> Array:
    layer = _in_plain_form(layer)
    return layer._outputs(require_sample_shape(X, layer.centers.shape[1:]))


@eqx.filter_jit
def _inner(left: KernelLayer, right: KernelLayer | None) -> Array:
    left = _in_plain_form(left)
    values = (
        left._expansion(None) if right is None else _in_plain_form(right)._expansion(left.centers)
    )
    algebra = left.output_algebra
    coefficients = left.weights
    if not isinstance(left.kernel, Separable):
        coefficients = left.algebra.embed(coefficients)
    return algebra.mul(algebra.adjoint(coefficients), values).sum(axis=0)
