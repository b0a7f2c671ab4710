"""C*-algebras of `d×d` matrices, each stored in its own compact coordinates.

Every method also takes leading batch axes.
"""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact

from . import linalg
from .checks import as_inexact, require_count
from .groups import Permuting, Table, checked_generators, independent_elements
from .parameters import Extensible

__all__ = [
    "Algebra",
    "BlockDiagonal",
    "Circulant",
    "Diagonal",
    "Full",
    "GroupAlgebra",
    "Rectangular",
]

_DTYPES = ("float", "float32", "float64", "complex", "complex64", "complex128")


class Algebra(Extensible):
    """A set of matrices closed under sums, products and the adjoint, containing the identity.

    A subclass passes `dim` and `dtype` to this constructor and defines `shape`, `project` and
    `embed`. It overrides `_mul`, `_adjoint` and `_norm` where it has a faster way.
    """

    dim: int = eqx.field(static=True)
    dtype_name: str = eqx.field(static=True)

    def __init__(self, dim: int, dtype: Any = float) -> None:
        self.dim = require_count(dim, "The size of an algebra's matrices")
        # Python's float and complex follow JAX's default precision, whatever it is at each use.
        follows = dtype is float or dtype is complex
        self.dtype_name = dtype.__name__ if follows else np.dtype(dtype).name
        if self.dtype_name not in _DTYPES:
            raise ValueError(f"An algebra's dtype must be float or complex; got {self.dtype_name}.")

    @property
    def dtype(self) -> np.dtype:
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(self.dtype_name))
        if self.dtype_name not in ("float", "complex", dtype.name):
            raise ValueError(
                f"dtype={self.dtype_name} needs jax_enable_x64. Enable it, or use {dtype}."
            )
        return dtype

    @property
    def is_complex(self) -> bool:
        return self.dtype_name.startswith("complex")

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one element's coordinates."""

    @abc.abstractmethod
    def project(self, matrix: Inexact[Array, "... d d"]) -> Inexact[Array, "..."]:
        """`from_matrix`, with no check and no cast."""

    @abc.abstractmethod
    def embed(self, a: Inexact[Array, "..."]) -> Inexact[Array, "... d d"]:
        """`to_matrix`, with no check."""

    def from_matrix(self, matrix: ArrayLike | Sequence[Any]) -> Inexact[Array, "..."]:
        """Coordinates of the element nearest to `matrix` in the Frobenius norm."""
        matrix = as_inexact(matrix)
        if matrix.shape[-2:] not in self._matrix_shapes:
            rows, columns = self._matrix_shapes[0]
            raise ValueError(
                f"{type(self).__name__} holds {rows}×{columns} matrices; got shape {matrix.shape}."
            )
        if jnp.iscomplexobj(matrix) and not self.is_complex:
            raise ValueError("A complex matrix needs a complex algebra: pass dtype=complex.")
        return self.project(matrix.astype(self.dtype))

    def to_matrix(self, a: ArrayLike) -> Inexact[Array, "... d d"]:
        return self.embed(self._coordinates(a))

    def mul(self, a: ArrayLike, b: ArrayLike) -> Inexact[Array, "..."]:
        return self._mul(*jnp.broadcast_arrays(self._coordinates(a), self._coordinates(b)))

    def adjoint(self, a: ArrayLike) -> Inexact[Array, "..."]:
        return self._adjoint(self._coordinates(a))

    def norm(self, a: ArrayLike) -> Float[Array, "..."]:
        """The operator norm."""
        return self._norm(self._coordinates(a))

    @property
    def _matrix_shapes(self) -> tuple[tuple[int, ...], ...]:
        """That of an element, and then any other that a kernel's value may have."""
        return ((self.dim, self.dim),)

    def _of_all_matrices(self) -> "Algebra":
        """Where the product of any `d×d` matrix with an element lies."""
        return Full(self.dim, self.dtype)

    def _mul(self, a: Array, b: Array) -> Array:
        return self.project(linalg.matmul(self.embed(a), self.embed(b)))

    def _adjoint(self, a: Array) -> Array:
        return self.project(linalg.adjoint(self.embed(a)))

    def _norm(self, a: Array) -> Array:
        return linalg.operator_norm(self.embed(a))

    def _coordinates(self, a: ArrayLike) -> Array:
        a = as_inexact(a)
        if a.shape[-len(self.shape) :] != self.shape:
            raise ValueError(
                f"Coordinates in this {type(self).__name__} have shape {self.shape}; got "
                f"{a.shape}. from_matrix turns a matrix into coordinates."
            )
        return a


class Full(Algebra, init=False):
    """All matrices. The coordinates are the matrix."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim, self.dim)

    def project(self, matrix: Array) -> Array:
        return matrix

    def embed(self, a: Array) -> Array:
        return a


class Diagonal(Algebra, init=False):
    """Diagonal matrices. The coordinates are the diagonal."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    def project(self, matrix: Array) -> Array:
        return jnp.diagonal(matrix, axis1=-2, axis2=-1)

    def embed(self, a: Array) -> Array:
        return jnp.vectorize(jnp.diag, signature="(d)->(d,d)")(a)

    def _mul(self, a: Array, b: Array) -> Array:
        return a * b

    def _adjoint(self, a: Array) -> Array:
        return a.conj()

    def _norm(self, a: Array) -> Array:
        return jnp.abs(a).max(axis=-1)


class Circulant(Algebra, init=False):
    """Circulant matrices, whose product is a convolution. The coordinates are the first column."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    def project(self, matrix: Array) -> Array:
        index = np.arange(self.dim)
        rows = np.add.outer(index, index) % self.dim
        return matrix[..., rows, np.broadcast_to(index, rows.shape)].mean(axis=-1)

    def embed(self, a: Array) -> Array:
        index = np.arange(self.dim)
        return a[..., np.subtract.outer(index, index) % self.dim]

    def irreducible_blocks(self, a: ArrayLike) -> list[Inexact[Array, "... 1 1"]]:
        """The eigenvalue at each frequency, as a 1×1 matrix."""
        return list(jnp.moveaxis(jnp.fft.fft(self._coordinates(a)), -1, 0)[..., None, None])

    def _mul(self, a: Array, b: Array) -> Array:
        product = jnp.fft.ifft(jnp.fft.fft(a) * jnp.fft.fft(b))
        return product if jnp.iscomplexobj(a) or jnp.iscomplexobj(b) else product.real

    def _adjoint(self, a: Array) -> Array:
        return jnp.roll(a[..., ::-1], 1, axis=-1).conj()

    def _norm(self, a: Array) -> Array:
        return jnp.abs(jnp.fft.fft(a)).max(axis=-1)


class BlockDiagonal(Algebra):
    """Block-diagonal matrices. The coordinates are the blocks in order, each row by row."""

    blocks: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, blocks: Sequence[int], dtype: Any = float) -> None:
        if np.ndim(blocks) != 1 or len(blocks) == 0:
            raise ValueError(f"blocks must list the blocks' sizes, as in (2, 3); got {blocks!r}.")
        self.blocks = tuple(require_count(size, "A block's size") for size in blocks)
        super().__init__(sum(self.blocks), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(size**2 for size in self.blocks),)

    def project(self, matrix: Array) -> Array:
        return matrix[..., *self._entries()]

    def embed(self, a: Array) -> Array:
        zeros = jnp.zeros((*a.shape[:-1], self.dim, self.dim), a.dtype)
        return zeros.at[..., *self._entries()].set(a, unique_indices=True)

    def _mul(self, a: Array, b: Array) -> Array:
        return _join(list(map(linalg.matmul, self._runs(a), self._runs(b))))

    def _adjoint(self, a: Array) -> Array:
        return _join([linalg.adjoint(run) for run in self._runs(a)])

    def _norm(self, a: Array) -> Array:
        norms = [linalg.operator_norm(run) for run in self._runs(a)]
        return jnp.concatenate(norms, axis=-1).max(axis=-1)

    def _entries(self) -> tuple[np.ndarray, ...]:
        block_of = np.repeat(np.arange(len(self.blocks)), self.blocks)
        return np.nonzero(np.equal.outer(block_of, block_of))

    def _runs(self, a: Array) -> Iterator[Inexact[Array, "... count size size"]]:
        """Neighboring blocks of one size, stacked so that they share one batched operation."""
        start = 0
        for size, run in itertools.groupby(self.blocks):
            count = len(list(run))
            stop = start + count * size**2
            yield a[..., start:stop].reshape(*a.shape[:-1], count, size, size)
            start = stop


class GroupAlgebra(Algebra):
    """The span of a finite group's matrices, given as in `symmetries.Permutations`.

    The coordinates are the weights of `elements`: as many of them as are linearly independent.
    """

    generators: Table = eqx.field(static=True)
    signs: Table = eqx.field(static=True)

    def __init__(
        self,
        generators: Sequence[Sequence[int]],
        signs: Sequence[int | Sequence[int]] | None = None,
        dtype: Any = float,
    ) -> None:
        self.generators, self.signs = checked_generators(generators, signs)
        super().__init__(len(self.generators[0]), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._independent[0].shape

    @property
    def elements(self) -> Float[Array, "count d d"]:
        """The group's matrices that the coordinates weight, with the identity first."""
        return self.embed(jnp.eye(self.shape[0]))

    def project(self, matrix: Array) -> Array:
        orders, signs = self._entries(matrix)
        overlaps = linalg.einsum(
            "...ga,ga->...g", matrix[..., np.indices(orders.shape)[1], orders], signs
        )
        return linalg.einsum("...g,gh->...h", overlaps, self._independent[1].astype(signs.dtype))

    def embed(self, a: Array) -> Array:
        orders, signs = self._entries(a)
        zeros = jnp.zeros((*a.shape[:-1], self.dim, self.dim), a.dtype)
        terms = linalg.einsum("...g,ga->...ga", a, signs)
        return zeros.at[..., np.indices(orders.shape)[1], orders].add(terms)

    def irreducible_blocks(self, a: ArrayLike) -> list[Inexact[Array, "... p p"]]:
        """The element in each of the group's irreducible real representations that occur.

        In a fixed orthonormal basis, its matrix is block diagonal with copies of these.
        """
        a = self._coordinates(a)
        flat = a.reshape(-1, 1, a.shape[-1])
        weights = jnp.zeros((len(flat), 1, len(self._group.elements)), a.dtype)
        stacks = self._group.blocks_of(weights.at[..., self._independent[0]].set(flat))
        return [
            x[:, :, 0].reshape(*a.shape[:-1], x.shape[1], -1) for stack in stacks for x in stack
        ]

    def _norm(self, a: Array) -> Array:
        return jnp.stack([linalg.operator_norm(x) for x in self.irreducible_blocks(a)]).max(axis=0)

    def _entries(self, like: Array) -> tuple[np.ndarray, np.ndarray]:
        orders, signs = self._group.elements[self._independent[0]].swapaxes(0, 1)
        return orders, signs.astype(np.finfo(like.dtype).dtype)

    @property
    def _group(self) -> Permuting:
        return Permuting(self.generators, self.signs, (self.dim,))

    @property
    def _independent(self) -> tuple[np.ndarray, np.ndarray]:
        return independent_elements(self.generators, self.signs)


class Rectangular(Algebra):
    """The `rows×columns` matrices, for a layer with such outputs. The coordinates are the matrix.

    They are no algebra, but a module: a kernel's `rows×rows` values multiply them from the left,
    and their inner products are `columns×columns`.
    """

    columns: int = eqx.field(static=True)

    def __init__(self, rows: int, columns: int, dtype: Any = float) -> None:
        super().__init__(rows, dtype)
        self.columns = require_count(columns, "columns")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim, self.columns)

    project, embed = Full.project, Full.embed

    def _of_all_matrices(self) -> Algebra:
        return self

    def mul(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The product of any matrices that have one, such as an adjoint and an element."""
        return self._mul(as_inexact(a), as_inexact(b))

    def _mul(self, a: Array, b: Array) -> Array:
        return linalg.einsum("...ab,...bc->...ac", a, b)

    @property
    def _matrix_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.shape, (self.dim, self.dim)


def _join(runs: list[Array]) -> Array:
    return jnp.concatenate([jax.lax.collapse(run, run.ndim - 3) for run in runs], axis=-1)
