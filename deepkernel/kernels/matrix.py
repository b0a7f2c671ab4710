"""Algebra-valued kernels: the interface, the separable kernel, sums and multiples."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..algebras import Algebra
from ..checks import on_host
from ..parameters import PositiveDefinite, compiled
from .base import Kernel, Scaled, require_scalar_kernel
from .common import AbstractKernel, AbstractMultiple, AbstractSum

# A kernel whose Gram operator multiplies an algebra's coordinates, and what it multiplies.
Action = tuple[AbstractKernel, Callable[[Array], Array]]


class MatrixKernel(AbstractKernel):
    """A positive definite kernel with `d×d` values. A subclass defines `evaluate(x, y)`.

    `gram` is the dense `(nd, md)` block matrix; `apply` and `operator` never form it.
    """

    def value_size(self, X: Inexact[Array, "n ..."]) -> int:
        """The `d` of this kernel's values on samples like `X`."""
        sample = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
        shape = jax.eval_shape(lambda x: compiled(self.evaluate, x, x), sample).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(
                f"{type(self).__name__}.evaluate must return a square matrix, not shape {shape}."
            )
        return shape[0]

    def over(self, algebra: Algebra) -> Self:
        """This kernel for coefficients in `algebra`, from which separable parts take their `d`."""

        def is_part(node: Any) -> bool:
            return isinstance(node, MatrixKernel) and node is not self

        return jax.tree.map(lambda x: x.over(algebra) if is_part(x) else x, self, is_leaf=is_part)

    def scalar_gram(self, X: Array, Z: Array | None = None) -> Inexact[Array, "n m"] | None:
        """The Gram matrix of this kernel's scalar factor, if it has one."""
        return None

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        return _RowByRow(self, X, X if Z is None else Z, self.value_size(X))

    def _action(self, algebra: Algebra) -> Action | None:
        """How it multiplies coordinates, if its values lie in `algebra`. A layer then keeps its
        outputs in that algebra, and can be whitened.
        """
        return None

    def __add__(self, other: Any) -> Any:
        return _sum(self, other) if isinstance(other, AbstractKernel) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _sum(other, self) if isinstance(other, AbstractKernel) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, AbstractKernel) else self._times(other)

    __rmul__ = __mul__

    def _times(self, scale: Any) -> "MatrixKernel":
        return MatrixScaled(self, scale)


class _RowByRow(linalg.Gram):
    kernel: MatrixKernel
    X: Array
    Z: Array
    size: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.X), len(self.Z), self.size

    def _apply(self, coefficients: Array) -> Array:
        return self._rows(lambda row: linalg.einsum("lab,lbk->ak", row, coefficients))

    def dense(self) -> Array:
        n, m, d = self.shape
        return self._rows(lambda row: row.swapaxes(0, 1)).reshape(n * d, m * d)

    def diagonal(self) -> Array:
        return jnp.diagonal(compiled(self.kernel._diag, self.X), axis1=1, axis2=2).ravel()

    def _rows(self, use: Callable[[Inexact[Array, "m d d"]], Array]) -> Array:
        row, cost = jax.vmap(self.kernel.evaluate, (None, 0)), len(self.Z) * self.size**2
        with jax.default_matmul_precision("highest"):
            return linalg.map_rows(lambda x: use(row(x, self.Z)), self.X, self.Z.size + cost)


class StructuredKernel(MatrixKernel):
    """An algebra-valued kernel that is written for whole Gram operators, which is much faster.

    A subclass defines `_operator(X, Z)`, which returns a `linalg.Gram`. No `Z` means `X` itself.
    """

    @abc.abstractmethod
    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram: ...

    def evaluate(self, x: Array, y: Array) -> Inexact[Array, "d d"]:
        return self._dense(jnp.asarray(x)[None], jnp.asarray(y)[None])


class Separable(StructuredKernel):
    """`kernel(x, y)·a`, with `a` positive definite and kept so, and in `algebra`, as it trains.

    Without `a` it is `kernel(x, y)·I`, of the size of `algebra` or else of the input matrices.
    A layer sets `algebra` to its own.
    """

    kernel: Kernel
    _a: PositiveDefinite | None
    algebra: Algebra | None

    def __init__(self, kernel: Any, a: Any = None, algebra: Algebra | None = None) -> None:
        self.kernel = require_scalar_kernel(kernel)
        self._a = a if a is None or isinstance(a, PositiveDefinite) else PositiveDefinite(a)
        self.algebra = algebra
        if algebra is not None and self._a is not None:
            given = paramax.unwrap(self._a)
            outside = on_host(
                abs(algebra.embed(algebra.from_matrix(given)) - given).max() / abs(given).max()
            )
            if outside is not None and np.any(outside > 1e-5):
                raise ValueError(
                    f"a must lie in the coefficients' algebra, {type(algebra).__name__}. Project "
                    "it with algebra.to_matrix(algebra.from_matrix(a)), or use a larger algebra."
                )

    @property
    def a(self) -> Any:
        a = paramax.unwrap(self._a)
        if self.algebra is None or not isinstance(a, Array):
            return a
        # Projecting onto a C*-subalgebra keeps a matrix positive definite.
        return self.algebra.embed(self.algebra.project(a))

    def over(self, algebra: Algebra) -> Self:
        return self if self.algebra == algebra else type(self)(self.kernel, self._a, algebra)

    def scalar_gram(self, X: Array, Z: Array | None = None) -> Inexact[Array, "n m"]:
        return self.kernel.gram(X, Z)

    def _times(self, scale: Any) -> MatrixKernel:
        return eqx.tree_at(lambda separable: separable.kernel, self, Scaled(self.kernel, scale))

    def _matrix(self, X: Array) -> Inexact[Array, "d d"]:
        if self._a is not None:
            return self.a
        if self.algebra is not None:
            return jnp.eye(self.algebra.dim, dtype=X.real.dtype)
        if X.ndim != 3:
            raise ValueError(
                f"Samples of shape {X.shape[1:]} do not tell Separable the size of its values. "
                "Pass a= or algebra=."
            )
        return jnp.eye(X.shape[1], dtype=X.real.dtype)

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        return linalg.Kronecker(self.kernel._gram(X, Z), a=self._matrix(X))

    def _action(self, algebra: Algebra) -> Action:
        return (
            self.kernel,
            lambda c: c if self._a is None else algebra.mul(algebra.project(self.a), c),
        )

    def _reduced(self) -> AbstractKernel:
        if self._a is None:
            return self.kernel
        return self._with(_a=self.a, algebra=None)

    def _without_matrix(self) -> AbstractKernel:
        return self.kernel


class MatrixSum(AbstractSum, StructuredKernel):
    """`left(x, y) + right(x, y)`. A scalar kernel `κ` stands for `κ·I`."""

    def __init__(self, left: AbstractKernel, right: AbstractKernel) -> None:
        self.left, self.right = as_matrix_kernel(left), as_matrix_kernel(right)

    def _terms(self) -> tuple[AbstractKernel, ...]:
        terms = self.left._reduced(), self.right._reduced()
        return super()._terms() if _are_scalar(*terms) else terms  # one of them has to tell d


class MatrixScaled(AbstractMultiple, StructuredKernel, init=False):
    """`scale·kernel(x, y)`."""


def _sum(left: Any, right: Any) -> MatrixKernel:
    """A `Separable` where it is one, since layers and solvers use that."""
    left, right = as_matrix_kernel(left), as_matrix_kernel(right)
    if _are_scalar(left._reduced(), right._reduced()):
        return Separable(left.kernel + right.kernel, algebra=right.algebra or left.algebra)
    return MatrixSum(left, right)


def _are_scalar(*kernels: AbstractKernel) -> bool:
    return all(isinstance(kernel, Kernel) for kernel in kernels)


def as_matrix_kernel(kernel: Any) -> Any:
    """`kernel` itself, or `kernel·I` for a scalar one."""
    return kernel if isinstance(kernel, MatrixKernel) else Separable(kernel)
