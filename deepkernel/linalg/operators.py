"""Positive semidefinite matrices, dense or matrix-free, behind one interface."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Inexact

from .basics import matmul

Matrix = Array | lx.AbstractLinearOperator


class GramOperator(lx.FunctionLinearOperator):
    """A matrix-free positive semidefinite Lineax operator that knows its diagonal."""

    diagonal: Inexact[Array, " n"]

    def __init__(self, matvec: Callable[[Array], Array], diagonal: Inexact[Array, " n"]) -> None:
        tags = [lx.positive_semidefinite_tag]
        if not jnp.iscomplexobj(diagonal):
            tags.append(lx.symmetric_tag)
        super().__init__(matvec, jax.ShapeDtypeStruct(diagonal.shape, diagonal.dtype), tags)
        self.diagonal = diagonal

    def mv(self, vector: Any) -> Inexact[Array, " n"]:
        return _in_dtype(self.fn, self.diagonal.dtype, jnp.asarray(vector))


def _in_dtype(matvec: Callable[[Array], Array], dtype: Any, vector: Array) -> Array:
    """A Lineax operator takes vectors of one dtype only."""
    if jnp.iscomplexobj(vector) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return matvec(vector.real.astype(dtype)) + 1j * matvec(vector.imag.astype(dtype))
    return matvec(vector.astype(dtype))


@lx.diagonal.register(GramOperator)
def _(operator: GramOperator) -> Array:
    return operator.diagonal


def to_dense(matrix: Matrix) -> Inexact[Array, "n n"]:
    return matrix if isinstance(matrix, Array) else matrix.as_matrix()


class Hermitian(eqx.Module):
    """`scale·matrix + shift·I`, without a copy of `matrix`. No matrix means `shift·I`."""

    matrix: Matrix | None
    scale: Float[Array, ""] | float = 1.0
    shift: Float[Array, ""] | float = 0.0

    @property
    def size(self) -> int:
        if self.matrix is None:
            return 0
        return len(self.matrix) if isinstance(self.matrix, Array) else self.matrix.in_size()

    @property
    def dtype(self) -> Any:
        if self.matrix is None:
            return jnp.dtype("float32")
        structure = self.matrix if isinstance(self.matrix, Array) else self.matrix.in_structure()
        return structure.dtype

    def mv(self, vector: Inexact[Array, " n"]) -> Inexact[Array, " n"]:
        if self.matrix is None:
            return self.shift * vector
        if isinstance(self.matrix, Array):
            product = matmul(self.matrix, vector)
        else:
            product = _in_dtype(self.matrix.mv, self.dtype, vector)
        return self.scale * product + self.shift * vector

    def dense(self, size: int, dtype: Any) -> Inexact[Array, "n n"]:
        shift = self.shift * jnp.eye(size, dtype=dtype)
        return shift if self.matrix is None else self.scale * to_dense(self.matrix) + shift

    def mean_diagonal(self) -> Float[Array, ""]:
        if self.matrix is None:
            return jnp.asarray(self.shift)
        matrix = self.matrix
        diagonal = jnp.diagonal(matrix) if isinstance(matrix, Array) else lx.diagonal(matrix)
        return self.scale * diagonal.real.mean() + self.shift
