"""One function in an RKHM: its expansion, inner product and norm."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..algebras import Algebra, Diagonal
from ..checks import as_samples, is_traced, require_choice, require_finite, require_sample_shape
from ..kernels.matrix import Action, MatrixKernel
from ..kernels.symmetric import symmetric_parts
from ..parameters import Extensible, compiled, value_of
from ..rkhm import Expansion
from .base import Layer, Stage

NORM_KINDS = ("operator", "trace")

NOT_FINITE = (
    "The layer's values are not finite. Its kernel overflows on these inputs or is not positive "
    "definite on its centers: rescale the inputs, check the kernel, or raise the layer's jitter."
)


class KernelLayer(Layer, Extensible):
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

    _bypassed: ClassVar = {"apply": "add a link after it, or subclass Layer"}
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
        return require_finite(compiled(self._stage, None).link.weights, NOT_FINITE)

    @property
    def expansion(self) -> Expansion:
        """The layer less its skip, with values in the output algebra's coordinates."""
        kernel, lift = paramax.unwrap(self._with(_centers=None))._action
        return Expansion(kernel, self.centers, lift(self.coefficients))

    def apply(self, X: Any) -> Inexact[Array, "n ..."]:
        return checked_apply(self, X)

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
        return require_finite(compiled(_inner, self, other), NOT_FINITE)

    def squared_norm(self, kind: str = "operator") -> Float[Array, ""]:
        require_choice(kind, NORM_KINDS, "The kind of norm")
        return require_finite(compiled(_squared_norm, self, kind), NOT_FINITE)

    def with_centers(self, centers: Any) -> Self:
        return dataclasses.replace(self, _centers=centers) if self._centers is None else self

    def _forms(self, shape: tuple[int, ...]) -> tuple[str | None, str | None]:
        parts = symmetric_parts(self.kernel)
        return parts[0].symmetry._forms(shape)[0] if parts else None, None

    def _stage(self, pushed: Array | None) -> Stage:
        layer, is_pushed = self.with_centers(pushed), self._centers is None
        if layer._centers is None:
            raise ValueError("This layer's centers come from its model: take it from model.layers.")
        gram = self._action[0]._between(layer._centers) if self.whiten or is_pushed else None
        layer = layer if gram is None else layer._unwhitened(gram)
        if pushed is None:
            return Stage(layer, None, gram)
        values = layer._at_centers(gram) if is_pushed else layer._values(pushed)
        return Stage(layer, layer._outputs(values, pushed), gram)

    def _stage_with(self, pushed: Array | None, X: Array) -> tuple[Stage, Array]:
        """Where it can, with the centers stacked on the inputs: one Gram matrix compiles sooner."""
        layer, (kernel, lift) = self.with_centers(pushed), self._action
        Z = layer._centers
        is_needed = self.whiten if pushed is None else self._centers is None
        if (
            not is_needed
            or Z is None
            or X.dtype != Z.dtype
            or not kernel._stacks(len(Z) + len(X), Z)
        ):
            return super()._stage_with(pushed, X)
        rows = jnp.concatenate([Z, require_sample_shape(X, Z.shape[1:])])
        stacked = kernel._between(rows, Z)
        gram = linalg.Dense(stacked.dense()[: len(Z)])
        layer = layer._unwhitened(gram)
        at_centers, outputs = jnp.split(
            layer._outputs(stacked.apply(lift(layer._weights)), rows), [len(Z)]
        )
        return Stage(layer, None if pushed is None else at_centers, gram), outputs

    def _unwhitened(self, gram: linalg.Gram) -> Self:
        if not self.whiten:
            return self
        weights = gram.unwhiten(self._weights, self.jitter)
        return dataclasses.replace(self, _weights=weights, whiten=False)

    # What follows is for the link of a stage, whose weights are its coefficients.

    @property
    def _action(self) -> Action:
        return self.kernel._action(self.algebra) or (self.kernel, self.algebra.embed)

    def _apply(self, X: Array) -> Array:
        return self._outputs(self._values(X), X)

    def _values(self, X: Array) -> Array:
        """`Σ_i k(x, z_i) c_i`, in the output algebra's coordinates."""
        (kernel, lift), X = self._action, require_sample_shape(X, self._centers.shape[1:])
        return Expansion(kernel, self._centers, lift(self._weights))._values(X)

    def _at_centers(self, gram: linalg.Gram | None) -> Array:
        """Their Gram matrix is symmetric, and so cheaper to differentiate."""
        kernel, lift = self._action
        return (kernel._between(self._centers) if gram is None else gram).apply(lift(self._weights))

    def _outputs(self, values: Array, X: Array) -> Array:
        if self._skip is not None:
            skipped = linalg.matmul(X.reshape(len(X), len(self._skip)), self._skip)
            values = values + skipped.reshape(values.shape)
        algebra = self.output_algebra
        return values if isinstance(algebra, Diagonal) else algebra.embed(values)

    def _paired_with(self, values: Array) -> Array:
        """`Σ_i c_i* values[i]`, in the output algebra's coordinates."""
        algebra, c = self.output_algebra, self._weights
        c = c if algebra is self.algebra else self.algebra.embed(c)
        return algebra._mul(algebra._adjoint(c), values).sum(axis=0)

    def _inner_with(self, values: Array) -> Array:
        """The same, as a matrix."""
        return self.output_algebra.embed(self._paired_with(values))

    def _squared_norm(self, kind: str, gram: linalg.Gram | None) -> Array:
        inner, algebra = self._paired_with(self._at_centers(gram)), self.output_algebra
        return algebra._norm(inner) if kind == "operator" else jnp.trace(algebra.embed(inner)).real


def output_algebra(kernel: MatrixKernel, algebra: Algebra) -> Algebra:
    return algebra if kernel._action(algebra) else algebra._of_all_matrices()


def checked_apply(layer: Layer, X: Any) -> Array:
    return require_finite(compiled(_apply, layer, as_samples(X, "X")), NOT_FINITE)


def _apply(layer: Layer, X: Array) -> Array:
    return layer._stage(None).link._apply(X)


def _squared_norm(layer: Layer, kind: str) -> Array:
    link, _, gram = layer._stage(None)
    return link._squared_norm(kind, gram)


def _inner(left: KernelLayer, right: KernelLayer | None) -> Array:
    f, _, gram = left._stage(None)
    values = f._at_centers(gram) if right is None else right._stage(None).link._values(f._centers)
    return f._inner_with(values)
