"""What kernels and layers ask of a symmetry."""

import abc
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Inexact

from ..linalg import Gram
from ..parameters import Extensible

Shape = tuple[int, ...]


class Symmetry(Extensible):
    """A group that acts on inputs and outputs. A new one extends `ContinuousGroup` or
    `Permutations`.
    """

    # Whether a layer expands a coefficient for each word, by the invariant kernel.
    _has_words: ClassVar[bool]
    _reach: ClassVar[float] = 1.0  # a starting lengthscale, in median distances

    @abc.abstractmethod
    def output_shape(self, shape: Shape) -> Shape:
        """That of an output without channels, for an input of `shape`. Raises if it has none."""

    def adapted_to(self, X: Array) -> Self:
        """With the units of the samples `X`, if it has any."""
        return self

    def _informed_by(self, X: np.ndarray) -> Self:
        """With what only the samples' values tell, and a compiled program must know."""
        return self

    # For kernels. The scalar `kernel` sees `_features`, which a `metric` of None leaves unscaled.

    @abc.abstractmethod
    def _metric_for(self, X: Array) -> Any: ...

    @abc.abstractmethod
    def _features(self, X: Array, metric: Any) -> Array: ...

    @abc.abstractmethod
    def _invariant(self, kernel: Any, X: Array, Z: Array | None, metric: Any) -> Array: ...

    @abc.abstractmethod
    def _equivariant(
        self, kernel: Any, X: Array, Z: Array | None, metric: Any, scales: Any
    ) -> Gram:
        """`scales` are from `_scales_for`, or None."""

    def _scales_for(self, X: Array) -> Any:
        return None

    @abc.abstractmethod
    def _check_lengthscale(self, values: Any, name: str, shape: Shape | None) -> None:
        """Raise if it would break the symmetry. The samples' `shape` may not be known yet."""

    def _terms(self, shape: Shape) -> int:
        """How many values of the scalar kernel one pair of samples takes."""
        return 1

    def _failure(self) -> str:
        """What, besides an overflow, makes the kernel's values NaN."""
        return ""

    # For layers.

    def _forms(self, shape: Shape) -> tuple[str | None, str | None]:
        """What it takes an input of `shape` for, and what an output is. A chain's must agree."""
        return None, None

    @abc.abstractmethod
    def _coefficient_shape(self, X: Array, channels: int | None) -> Shape: ...

    def _coefficient_dtype(self, X: Array) -> Any:
        return X.dtype

    def _combined(self, values: Array, X: Array, scales: Any) -> Array:
        """A layer's outputs, from the values of its expansion."""
        return values

    @abc.abstractmethod
    def _as_outputs(self, X: Array) -> Inexact[Array, "n d k"] | None:
        """Columns that are linear in `X` and transform as outputs do, for a skip."""

    @abc.abstractmethod
    def _as_matrices(self, coefficients: Array, shape: Shape) -> Inexact[Array, "m rows columns"]:
        """As the matrices `c` of the inner product `Σ c* k c`, for inputs of `shape`."""

    @abc.abstractmethod
    def _as_blocks(self, coefficients: Array, shape: Shape) -> Inexact[Array, "count rows k"]:
        """Those matrices, stacked, in a basis that makes that product block diagonal."""
