"""Kernels whose functions respect a symmetry of the data."""

from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..checks import as_samples, require_type
from ..parameters import is_unset
from ..symmetries import Symmetry
from .base import GramKernel, Kernel, Scaled, require_scalar_kernel
from .common import AbstractKernel, checked_pair
from .matrix import MatrixKernel, StructuredKernel
from .stationary import Stationary


class _Symmetric(AbstractKernel):
    kernel: Kernel
    symmetry: Symmetry
    _metric: Any  # of what the scalar kernel sees

    def __init__(self, kernel: Any, symmetry: Symmetry) -> None:
        require_type(symmetry, Symmetry, "symmetry", "a symmetry, such as symmetries.Shifts()")
        self.kernel, self.symmetry, self._metric = require_scalar_kernel(kernel), symmetry, None
        self._check_lengthscales(None)

    def adapted_to(self, X: Array) -> Self:
        symmetry, metric = self.symmetry.adapted_to(X), self._metric
        plain = paramax.unwrap(symmetry)
        if metric is None and is_unset(self.kernel):
            metric = plain._metric_for(X)
        features = plain._features(X, paramax.unwrap(metric))
        self._check_lengthscales(features.shape[1:])
        return self._with(
            kernel=self.kernel.adapted_to(symmetry._reach * features),
            symmetry=symmetry,
            _metric=metric,
        )

    def _informed_by(self, X: np.ndarray) -> Self:
        if not self.symmetry._has_words and not isinstance(self.kernel, Stationary):
            self.diag(X[:2])  # training could only tell that it is NaN, and not why
        return self._with(symmetry=self.symmetry._informed_by(X))

    def _invariant(self, X: Array, Z: Array | None) -> Array:
        return self.symmetry._invariant(self._checked_for(X), X, Z, self._metric)

    def _checked_for(self, X: Array) -> Kernel:
        features = eqx.filter_eval_shape(self.symmetry._features, X, self._metric)
        self._check_lengthscales(features.shape[1:])
        return self.kernel

    def _check_lengthscales(self, shape: tuple[int, ...] | None) -> None:
        for name, values in self.kernel._per_coordinate():
            self.symmetry._check_lengthscale(values, name, shape)

    def _pair_cost(self, X: Array) -> int:
        return self.symmetry._terms(X.shape[1:])

    def _overflow_remedy(self) -> str:
        return f"{self.symmetry._failure()} {super()._overflow_remedy()}".strip()


class Invariant(_Symmetric, GramKernel, init=False):
    """A scalar kernel whose functions do not change under `symmetry`, as labels do not.

    It is `Σ_g kernel(x, ρ(g) y)` for a finite group, and else `kernel` of the invariants.
    """

    def _gram(self, X: Array, Z: Array | None) -> Array:
        return self._invariant(X, Z)


class Equivariant(_Symmetric, StructuredKernel):
    """A kernel whose functions commute with `symmetry`: `f(ρ(g) x) = ρ(g) f(x)`.

    It is `Σ_g kernel(x, ρ(g) y) ρ(g)` for a finite group, and else `kernel` of the invariants times
    `Σ_w w(x) w(y)*` over the symmetry's words. Targets and coefficients have the outputs' shape.
    """

    _scales: Any  # of the words

    def __init__(self, kernel: Any, symmetry: Symmetry) -> None:
        super().__init__(kernel, symmetry)
        self._scales = None

    def adapted_to(self, X: Array) -> Self:
        adapted = super().adapted_to(X)
        if self._scales is not None:
            return adapted
        return adapted._with(_scales=paramax.unwrap(adapted.symmetry)._scales_for(X))

    def scalar_gram(self, X: Any, Z: Any = None) -> Inexact[Array, "n m"]:
        """That of the invariant kernel."""
        return self._checked(self._invariant, *checked_pair(X, Z))

    def value_size(self, X: Any) -> int:
        return int(np.prod(self.symmetry.output_shape(as_samples(X, "X").shape[1:])))

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        return self.symmetry._equivariant(self._checked_for(X), X, Z, self._metric, self._scales)

    def _as_invariant(self) -> Invariant:
        invariant = object.__new__(Invariant)  # its parts have been checked
        vars(invariant).update(kernel=self.kernel, symmetry=self.symmetry, _metric=self._metric)
        return invariant

    def _times(self, scale: Any) -> MatrixKernel:
        return self._with(kernel=Scaled(self.kernel, scale))

    def __add__(self, other: Any) -> Any:
        """One kernel where it can be, so that the sum keeps its structure."""
        if isinstance(other, Equivariant) and (
            eqx.tree_equal(self._with(kernel=None), other._with(kernel=None)) is True
        ):
            return self._with(kernel=self.kernel + other.kernel)
        return super().__add__(other)


def symmetric_parts(tree: Any) -> list[Any]:
    """The invariant and equivariant kernels in a kernel or a model."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, _Symmetric))
    return [leaf for leaf in leaves if isinstance(leaf, _Symmetric)]
