"""Kernel and algebra tables."""

import functools
import operator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from .. import algebras, kernels
from ..parameters import frozen
from .section import Section

_SCALAR_KERNELS = {
    "rbf": kernels.RBF,
    "laplacian": kernels.Laplacian,
    "matern12": kernels.Matern12,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
    "linear": kernels.Linear,
    "rational_quadratic": kernels.RationalQuadratic,
    "periodic": kernels.Periodic,
    "polynomial": kernels.Polynomial,
}
_ALGEBRAS = {"full": algebras.Full, "diagonal": algebras.Diagonal, "circulant": algebras.Circulant}


class _Kernel(Section):
    frozen: bool = False

    def build(self, dim: int) -> Any:
        kernel = self._build(dim)
        return frozen(kernel) if self.frozen else kernel

    def _build(self, dim: int) -> Any:
        raise NotImplementedError


class _Scalar(_Kernel):
    lengthscale: PositiveFloat | list[PositiveFloat] | None = None
    variance: PositiveFloat = 1.0

    def _build(self, dim: int) -> Any:
        return _SCALAR_KERNELS[dict(self)["type"]](**self.arguments("frozen"))


class PlainScalar(_Scalar):
    type: Literal["rbf", "laplacian", "matern12", "matern32", "matern52", "linear"]


class RationalQuadratic(_Scalar):
    type: Literal["rational_quadratic"]
    alpha: PositiveFloat = 1.0


class Periodic(_Scalar):
    type: Literal["periodic"]
    period: PositiveFloat | list[PositiveFloat] = 1.0


class Polynomial(_Scalar):
    type: Literal["polynomial"]
    degree: PositiveInt = 2
    offset: PositiveFloat = 1.0


class Heat(_Kernel):
    type: Literal["heat"]
    time: PositiveFloat = 1.0
    normalized: bool = True

    def _build(self, dim: int) -> Any:
        return kernels.Heat(**self.arguments("frozen"))


class Combination(_Kernel):
    type: Literal["sum", "product"]
    parts: list["KernelConfig"] = Field(min_length=1)

    def _build(self, dim: int) -> Any:
        parts = [part.build(dim) for part in self.parts]
        if self.type == "product" and not all(isinstance(p, kernels.Kernel) for p in parts):
            raise ValueError("The parts of a product must be scalar kernels.")
        return functools.reduce(_sum if self.type == "sum" else operator.mul, parts)


def _sum(left: Any, right: Any) -> Any:
    """A run's folder records its config alone, so that must always build the same kind of layer."""
    is_scalar = isinstance(left, kernels.Kernel) and isinstance(right, kernels.Kernel)
    return left + right if is_scalar else kernels.MatrixSum(left, right)


class WithMatrix(_Kernel):
    type: Literal["separable", "matrix_product"]
    kernel: "KernelConfig"
    a: list[list[float]] | None = None
    a_blocks_of_ones: PositiveInt | None = None

    def _build(self, dim: int) -> Any:
        a, size = self.a, self.a_blocks_of_ones
        if size is not None:
            if a is not None or dim % size:
                raise ValueError(f"a_blocks_of_ones must divide {dim}, and replaces a.")
            a = np.kron(np.eye(dim // size), np.ones((size, size)))
        cls = kernels.Separable if self.type == "separable" else kernels.MatrixProduct
        return cls(self.kernel.build(dim), a=a)


class MatrixPolynomial(_Kernel):
    type: Literal["matrix_polynomial"]
    degree: PositiveInt = 1

    def _build(self, dim: int) -> Any:
        return kernels.MatrixPolynomial([np.eye(dim)] * (self.degree + 1))


KernelConfig = Annotated[
    PlainScalar
    | RationalQuadratic
    | Periodic
    | Polynomial
    | Heat
    | Combination
    | WithMatrix
    | MatrixPolynomial,
    Field(discriminator="type"),
]


class SizedAlgebra(Section):
    type: Literal["full", "diagonal", "circulant"]
    dim: PositiveInt

    def build(self) -> algebras.Algebra:
        return _ALGEBRAS[self.type](self.dim)


class BlockAlgebra(Section):
    type: Literal["block_diagonal"]
    blocks: list[PositiveInt] = Field(min_length=1)

    def build(self) -> algebras.Algebra:
        return algebras.BlockDiagonal(self.blocks)


AlgebraConfig = Annotated[SizedAlgebra | BlockAlgebra, Field(discriminator="type")]
