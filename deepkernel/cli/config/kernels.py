"""Kernel tables. A kernel whose arguments are numbers and kernels needs no line here."""

import functools
import inspect
import operator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, TypeAdapter

from ... import kernels, symmetries
from ...parameters import frozen
from .section import CheckedPart, Part, classes_in, one_of, part

KernelConfig = Annotated[SerializeAsAny[Any], BeforeValidator(lambda x: _ANY.validate_python(x))]


class _Symmetry(CheckedPart):
    def built(self, dim: int) -> Any:
        return self.build()


GROUP_KINDS = {"generators": list[list[int]], "signs": list[int | list[int]] | None}
_SYMMETRY = one_of(part(cls, _Symmetry, **GROUP_KINDS) for cls in classes_in(symmetries))


class _Kernel(Part):
    frozen: bool = False

    def built(self, dim: int) -> Any:
        """For a layer of `dim×dim` values."""
        parts = {k: v.built(dim) for k, v in self if isinstance(v, _Kernel | _Symmetry)}
        kernel = self.build(dim, **parts)
        return frozen(kernel) if self.frozen else kernel


class _Combination(_Kernel):
    type: Literal["sum", "product"]
    parts: list[KernelConfig] = Field(min_length=1)

    def build(self, dim: int, **_: Any) -> Any:
        parts = [part.built(dim) for part in self.parts]
        if self.type == "product" and not all(isinstance(p, kernels.Kernel) for p in parts):
            raise ValueError("The parts of a product must be scalar kernels.")
        return functools.reduce(_sum if self.type == "sum" else operator.mul, parts)


def _sum(left: Any, right: Any) -> Any:
    """A run's folder records its config alone, so that must always build the same kind of layer."""
    is_scalar = isinstance(left, kernels.Kernel) and isinstance(right, kernels.Kernel)
    return left + right if is_scalar else kernels.MatrixSum(left, right)


class _WithMatrix(_Kernel):
    a_blocks_of_ones: PositiveInt | None = None

    def build(self, dim: int, **changes: Any) -> Any:
        if (size := self.a_blocks_of_ones) is not None:
            if dict(self)["a"] is not None or dim % size:
                raise ValueError(f"a_blocks_of_ones must divide {dim}, and replaces a.")
            changes["a"] = np.kron(np.eye(dim // size), np.ones((size, size)))
        return super().build(**changes)


class _MatrixPolynomial(_Kernel):
    type: Literal["matrix_polynomial"]
    degree: PositiveInt = 1

    def build(self, dim: int, **_: Any) -> Any:
        return kernels.MatrixPolynomial([np.eye(dim)] * (self.degree + 1))


class _Scalar(_Kernel, CheckedPart):
    pass


def _table(cls: Any) -> Any:
    takes = inspect.signature(cls.__init__).parameters
    base = _WithMatrix if "a" in takes else _Kernel if "kernel" in takes else _Scalar
    kinds = {"kernel": KernelConfig, "symmetry": _SYMMETRY, "a": list[list[float]] | None}
    return part(cls, base, algebra=None, **kinds)


_OTHERS = kernels.Sum, kernels.Product, kernels.MatrixSum, kernels.MatrixScaled, kernels.Composed
_TABLES = [_table(x) for x in classes_in(kernels) if x not in (*_OTHERS, kernels.MatrixPolynomial)]
_ANY: TypeAdapter[Any] = TypeAdapter(one_of([*_TABLES, _Combination, _MatrixPolynomial]))
