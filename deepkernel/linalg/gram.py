"""Gram operators: the interface, and the forms that are held in memory."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..checks import nonnegative
from .bases import WHOLE
from .basics import adjoint, einsum, large_matmul, matmul
from .cholesky import unwhiten
from .jitter import jitter
from .systems import CholeskySystem, KroneckerSystem, System, as_columns

Scales = Float[Array, "#n #d"] | None


class Gram(eqx.Module):
    """The `n×m` blocks `k(x_i, z_l)` of size `d×d`, in whatever form suits them.

    A form defines `shape`, `_apply` and `dense`, and overrides what its structure makes cheaper.
    With `d = 1` it acts alike on any number of outputs.
    """

    is_dense: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """`(n, m, d)`."""

    @abc.abstractmethod
    def _apply(self, coefficients: Inexact[Array, "m d k"]) -> Inexact[Array, "n d k"]: ...

    @abc.abstractmethod
    def dense(self) -> Inexact[Array, "nd md"]:
        """The whole matrix, with row `i·d + j` for output `j` of sample `i`."""

    def apply(self, coefficients: Any) -> Inexact[Array, "n ..."]:
        """The product with coefficients of shape `(m, d, ...)`, or for `d = 1`, `(m, ...)`."""
        product = self._apply(self._columns(coefficients))
        return product.reshape(self.shape[0], *np.shape(coefficients)[1:])

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The axes that hold an output's `d` rows. `apply` takes them in place of the one axis."""
        return self.shape[2:] if self.shape[2] > 1 else ()

    def _columns(self, values: Any) -> Inexact[Array, "m d k"]:
        return as_columns(values, *self.shape[1:], self.value_shape)

    def require_targets(self, shape: tuple[int, ...]) -> None:
        axes, size = self.value_shape, self.shape[2]
        if shape[1 : 1 + len(axes)] != axes:
            rows = ", ".join(map(str, axes))
            raise ValueError(
                f"This kernel's values are {size}×{size}, so y must have shape (n, {rows}) or "
                f"(n, {rows}, k); got {shape}. One number for each sample needs a scalar kernel, "
                "such as kernels.Invariant."
            )

    def mv(self, vector: Inexact[Array, " md"]) -> Inexact[Array, " nd"]:
        return self._apply(vector.reshape(*self.shape[1:], 1)).ravel()

    def diagonal(self) -> Inexact[Array, " nd"]:
        """Of the whole matrix."""
        return jnp.diagonal(self.dense())

    def factor(self, noise: Any = 0.0) -> System:
        """`G + noise·I`, ready for solves and its determinant.

        `noise` is one variance or one for each sample, and is raised to the rounding error of `G`.
        """
        noise, n = nonnegative(noise, "noise"), self._size()
        if noise.shape not in ((), (n,)):
            raise ValueError(f"noise must be one number or {n}; got shape {noise.shape}.")
        return self._factor(noise)

    def _factor(self, noise: Array) -> System:
        return self.stored()._factor(noise)

    def unwhiten(self, weights: Any, jitter: float) -> Inexact[Array, "m ..."]:
        """`R⁻¹ weights`, where `R*R = G + jitter·mean(diag G)·I`."""
        columns = self._columns(weights).reshape(self._size() * self.shape[2], -1)
        return unwhiten(self.dense(), columns, float(jitter)).reshape(np.shape(weights))

    def scaled(self, rows: Scales, columns: Scales) -> "Gram":
        """With a factor on each row and each column. One for each sample keeps any structure."""
        return self if rows is None and columns is None else self._scaled(rows, columns)

    def _scaled(self, rows: Scales, columns: Scales) -> "Gram":
        stored = Dense(self.dense(), self.shape[2], outputs=self.value_shape)
        return stored._scaled(rows, columns)

    def _size(self) -> int:
        if self.shape[0] != self.shape[1]:
            raise ValueError("Only the operator of one set of samples has a factor. Leave Z out.")
        return self.shape[0]

    def split(self) -> tuple["Gram", Array | None]:
        """`G` and `a` such that this is `G ⊗ a`. Their spectra can be taken apart."""
        return self, None

    # A form that is held as independent blocks overrides these four.

    @property
    def basis(self) -> Any:
        return WHOLE

    @property
    def pieces(self) -> Any:
        """The blocks' own operators, for `basis.each`."""
        return self

    def of_pieces(self, pieces: Any) -> "Gram":
        return pieces

    def system_of(self, pieces: Any) -> System:
        return pieces

    def blockwise(
        self, function: Callable[..., Array], *others: "Gram", at_once: bool = False
    ) -> "Gram":
        """`function` of each block's matrix, and of those of operators with the same blocks."""

        def stored(*blocks: Gram) -> Dense:
            return Dense(function(*(block.dense() for block in blocks)), blocks[0].shape[2])

        pieces = (gram.pieces for gram in (self, *others))
        result = self.of_pieces(self.basis.each(stored, *pieces, at_once=at_once))
        return dataclasses.replace(result, outputs=self.value_shape) if result.is_dense else result

    def scalar_factor(self) -> "Gram":
        """What stands for it beside an operator whose values have another size, if any does."""
        return self

    def repeated(self, matrix: Inexact[Array, "n m"]) -> "Gram":
        """`matrix ⊗ I` of this operator's size, in the form that goes best with it."""
        return Kronecker(matrix, a=jnp.eye(self.shape[2], dtype=matrix.real.dtype))

    @property
    def largest_variance(self) -> Array:
        """The mean diagonal entry, or if it is held in blocks, the largest of theirs."""
        return self.diagonal().real.mean()

    def representative(self) -> "Dense":
        """A form whose size and diagonal bound those of the matrices that get factored."""
        return self.stored()

    def stored(self) -> "Dense":
        """The same operator, in a form whose matrix can be read."""
        return Dense(self.dense(), self.shape[2])

    @property
    def factor_rows(self) -> int:
        """The rows of a square matrix that is as large as its factor."""
        return self.shape[0] * self.shape[2]


class Dense(Gram):
    """One matrix, with `block` rows for each sample."""

    matrix: Inexact[Array, "N M"]
    block: int = eqx.field(static=True, default=1)
    outputs: tuple[int, ...] = eqx.field(static=True, default=(), kw_only=True)  # their own shape
    is_dense: ClassVar[bool] = True

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.outputs or super().value_shape

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.matrix) // self.block, self.matrix.shape[1] // self.block, self.block

    def _apply(self, coefficients: Array) -> Array:
        rows, shape = self.matrix.shape[1], coefficients.shape[1:]
        flat = coefficients.reshape(rows, math.prod(shape) // self.block)
        return self.mixed(large_matmul(self.matrix, flat).reshape(self.shape[0], *shape))

    def mv(self, vector: Array) -> Array:
        return matmul(self.matrix, vector)

    def dense(self) -> Array:
        return self.lifted(self.matrix[None])[0]

    def stored(self) -> "Dense":
        return self

    def _factor(
        self, noise: Any = 0.0, *, wanted: float = 0.0, scale: Any = None, headroom: float = 1.0
    ) -> System:
        """`wanted` goes to `jitter`, and `scale` is the size that the matrix's rounding errors are
        relative to, if not its diagonal's. A factor that fails is tried with more noise, up to
        `headroom` times the worst case.
        """
        size, dtype, own = len(self.matrix), self.matrix.dtype, self.diagonal().real.mean()
        scale = own if scale is None else jnp.asarray(scale, own.dtype)
        noise = jnp.maximum(noise, jitter(size, dtype, wanted) * scale)
        limit = headroom * jitter(size, dtype, worst_case=True) * jnp.maximum(own, scale)
        return CholeskySystem.of(self.matrix, self.block, noise, limit)

    def _scaled(self, rows: Scales, columns: Scales) -> Gram:
        return self.holding(_scaled(self.matrix, rows, columns, self.block))

    # What the sparse form asks, so that it can work on the matrix of a Kronecker form alone.

    def holding(self, matrix: Array) -> "Dense":
        return dataclasses.replace(self, matrix=matrix)

    def columns(self, groups: int) -> Inexact[Array, "M groups b"]:
        """The matrix's rows in so many groups, each as columns."""
        return adjoint(self.matrix).reshape(self.matrix.shape[1], groups, -1)

    def stacked(self, values: Inexact[Array, "n ..."]) -> Inexact[Array, "N p k"]:
        """With a row for each of the matrix's, and the `p` rows of `a` on an axis of their own."""
        return values.reshape(len(values) * self.block, self.shape[2] // self.block, -1)

    def mixed(self, values: Inexact[Array, "t bp k"]) -> Inexact[Array, "t bp k"]:
        """`(I ⊗ a)·values`."""
        return values

    def lifted(self, blocks: Inexact[Array, "t b c"]) -> Inexact[Array, "t bp cp"]:
        """Each block `⊗ a`."""
        return blocks

    @property
    def weight(self) -> Any:
        """`tr a`."""
        return 1


class Kronecker(Dense):
    """`matrix ⊗ a`, which costs `n³ + d³` to factor."""

    a: Inexact[Array, "d d"] = eqx.field(kw_only=True)
    is_dense: ClassVar[bool] = False
    mv = Gram.mv

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.matrix), self.matrix.shape[1], len(self.a)

    def diagonal(self) -> Array:
        return jnp.kron(jnp.diagonal(self.matrix), jnp.diagonal(self.a))

    def _factor(self, noise: Any = 0.0, **_: Any) -> System:
        if jnp.ndim(noise):  # scaling the rows to one noise would cost the eigenvalues their digits
            return Dense(self.dense(), len(self.a))._factor(noise)
        # An eigensolver's errors follow the largest eigenvalue, whatever the entries' scale is.
        scale = jnp.diagonal(self.matrix).real.mean() * self.weight
        least = jitter(len(self.matrix), self.matrix.dtype) * scale
        return KroneckerSystem.of(self.matrix, self.a, jnp.maximum(noise, least))

    def _scaled(self, rows: Scales, columns: Scales) -> Gram:
        given = [scales for scales in (rows, columns) if scales is not None]
        if all(scales.shape[1] == 1 for scales in given):
            return super()._scaled(rows, columns)
        if all(len(scales) == 1 for scales in given):
            return dataclasses.replace(self, a=_scaled(self.a, rows, columns, len(self.a)))
        return Gram._scaled(self, rows, columns)

    def split(self) -> tuple[Gram, Array]:
        return Dense(self.matrix), self.a

    def mixed(self, values: Array) -> Array:
        split = values.reshape(-1, len(self.a), values.shape[-1])
        return einsum("pq,iqk->ipk", self.a, split).reshape(values.shape)

    def lifted(self, blocks: Array) -> Array:
        return jax.vmap(jnp.kron, (0, None))(blocks, self.a)

    @property
    def weight(self) -> Array:
        return jnp.trace(self.a).real

    @property
    def factor_rows(self) -> int:
        return len(self.matrix)


def _scaled(matrix: Array, rows: Scales, columns: Scales, block: int) -> Array:
    for axis, scales in enumerate((rows, columns)):
        if scales is not None:
            factors = jnp.broadcast_to(scales, (matrix.shape[axis] // block, block))
            matrix = matrix * jnp.expand_dims(factors.ravel(), 1 - axis)
    return matrix
