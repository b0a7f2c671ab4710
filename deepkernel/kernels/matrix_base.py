"""Algebra-valued kernels: the interface, the separable kernel, sums and multiples."""

from collections.abc import Callable
from typing import Any, Self, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..algebras import Algebra, Full
from ..checks import as_inexact, as_samples, on_host
from ..parameters import Positive, PositiveDefinite, positive_scalar, value_of
from .base import Kernel, Scaled
from .common import AbstractKernel, checked_pair, tiled_product

# Maps coefficients of shape (m, d, k) to the values `Σ_l k(x_i, z_l) c_l` of shape (n, d, k).
BlockProduct = Callable[[Array], Array]

_WHOLE_PRODUCT = 2**24  # pairs of samples up to which a scalar factor is held whole


class MatrixKernel(AbstractKernel):
    """A positive definite kernel with `d×d` values. A subclass defines `evaluate(x, y)`.

    `gram` is the dense `(nd, md)` block matrix; `apply` and `gram_operator` never form it.
    """

    def apply(self, X: Any, Z: Any, coefficients: Any) -> Inexact[Array, "n d k"]:
        """`Σ_l k(X[i], Z[l]) coefficients[l]` for each `i`; coefficients have shape (m, d, k)."""
        return self._compiled("_apply", *checked_pair(X, Z), as_inexact(coefficients))

    def gram_operator(self, X: Any) -> linalg.GramOperator:
        """`gram(X)` as a matrix-free Lineax operator."""
        kernel, X = paramax.unwrap(linalg.in_one_precision((self, as_samples(X, "X"))))
        with jax.default_matmul_precision("highest"):
            diagonal = jnp.diagonal(kernel._diag(X), axis1=1, axis2=2)
            product = kernel._block_product(X, None)
            return linalg.GramOperator(  # which traces the product now
                lambda vector: product(vector.reshape(*diagonal.shape, 1)).ravel(), diagonal.ravel()
            )

    def value_size(self, X: Inexact[Array, "n ..."]) -> int:
        """The `d` of this kernel's values on samples like `X`."""
        sample = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
        shape = jax.eval_shape(lambda x: paramax.unwrap(self).evaluate(x, x), sample).shape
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

    def _row(self, x: Array, Z: Array) -> Inexact[Array, "m d d"]:
        return jax.vmap(self.evaluate, (None, 0))(x, Z)

    def _gram(self, X: Array, Z: Array | None) -> Array:
        Z, d = X if Z is None else Z, self.value_size(X)
        blocks = linalg.map_rows(lambda x: self._row(x, Z), X, Z.size + len(Z) * d**2)
        return blocks.transpose(0, 2, 1, 3).reshape(len(X) * d, len(Z) * d)

    def _apply(self, X: Array, Z: Array | None, coefficients: Array) -> Array:
        expected = (len(X if Z is None else Z), self.value_size(X))
        if coefficients.ndim != 3 or coefficients.shape[:2] != expected:
            raise ValueError(
                f"This kernel's values are {expected[1]}×{expected[1]}, so {expected[0]} centers "
                f"need coefficients of shape {(*expected, 'k')}; got {coefficients.shape}. In a "
                f"layer, use an algebra of size {expected[1]}."
            )
        if len(X) * len(coefficients) <= _WHOLE_PRODUCT:
            return self._block_product(X, Z)(coefficients)
        return tiled_product(
            lambda X, Z, c: self._block_product(X, Z)(c), X, X if Z is None else Z, coefficients
        )

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        """Multiplication by `gram(X, Z)`, with the work that all products share done once."""
        Z = X if Z is None else Z
        return lambda c: linalg.map_rows(
            lambda x: linalg.einsum("lab,lbk->ak", self._row(x, Z), c), X, Z.size + c.size
        )

    def __add__(self, other: Any) -> Any:
        return _sum(self, other) if isinstance(other, AbstractKernel) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _sum(other, self) if isinstance(other, AbstractKernel) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, AbstractKernel) else self._times(other)

    __rmul__ = __mul__

    def _times(self, scale: Any) -> "MatrixKernel":
        return MatrixScaled(self, scale)


class Separable(MatrixKernel):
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

    def evaluate(self, x: Array, y: Array) -> Inexact[Array, "d d"]:
        return self.kernel.evaluate(x, y) * self._matrix(x[None])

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

    def _gram(self, X: Array, Z: Array | None) -> Array:
        return jnp.kron(self.kernel._gram(X, Z), self._matrix(X))

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        gram = self.kernel._gram(X, Z)

        def product(coefficients: Array) -> Array:
            mixed = linalg.einsum("il,lak->iak", gram, coefficients)
            return mixed if self._a is None else linalg.einsum("ab,ibk->iak", self.a, mixed)

        return product


class MatrixSum(MatrixKernel):
    """`left(x, y) + right(x, y)`. A scalar kernel `κ` stands for `κ·I`."""

    left: MatrixKernel
    right: MatrixKernel

    def __init__(self, left: AbstractKernel, right: AbstractKernel) -> None:
        self.left, self.right = as_matrix_kernel(left), as_matrix_kernel(right)

    def evaluate(self, x: Array, y: Array) -> Array:
        left, right = self._parts(x[None])
        return left.evaluate(x, y) + right.evaluate(x, y)

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        left, right = (part._block_product(X, Z) for part in self._parts(X))
        return lambda coefficients: left(coefficients) + right(coefficients)

    def _parts(self, X: Array) -> tuple[MatrixKernel, MatrixKernel]:
        return of_one_size(self.left, X, self.right, X)


class MatrixScaled(MatrixKernel):
    """`scale·kernel(x, y)`."""

    kernel: MatrixKernel
    _scale: Positive
    scale = value_of("_scale")

    def __init__(self, kernel: MatrixKernel, scale: Any) -> None:
        self.kernel = kernel
        self._scale = positive_scalar(scale, "A kernel's scale")

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.scale * self.kernel.evaluate(x, y)

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        product = self.kernel._block_product(X, Z)
        return lambda coefficients: self.scale * product(coefficients)


def _sum(left: AbstractKernel, right: AbstractKernel) -> MatrixKernel:
    """A `Separable` where it is one, since layers and solvers use that."""
    left, right = as_matrix_kernel(left), as_matrix_kernel(right)
    if _is_scalar(left) and _is_scalar(right):
        return Separable(left.kernel + right.kernel, algebra=right.algebra or left.algebra)
    return MatrixSum(left, right)


def as_matrix_kernel(kernel: Any) -> MatrixKernel:
    """`kernel` itself, or `kernel·I` for a scalar one."""
    return kernel if isinstance(kernel, MatrixKernel) else Separable(kernel)


def require_scalar_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a scalar kernel, such as kernels.RBF(); got {kernel!r}.")
    return kernel


def of_one_size(
    first: MatrixKernel, X_first: Array, second: MatrixKernel, X_second: Array
) -> tuple[MatrixKernel, MatrixKernel]:
    """Both kernels with values of the same size, where `κ·I` takes the other's."""
    if _is_scalar(second) and not _is_scalar(first):
        second, first = of_one_size(second, X_second, first, X_first)
        return first, second
    if _is_scalar(second):
        return first, second
    size = second.value_size(X_second)
    if _is_scalar(first):
        return first.over(Full(size)), second
    if first.value_size(X_first) != size:
        raise ValueError(
            f"These kernels must have values of one size; got {first.value_size(X_first)} and "
            f"{size}. Only a scalar kernel, which stands for κ·I, fits any size."
        )
    return first, second


def _is_scalar(kernel: MatrixKernel) -> TypeGuard[Separable]:
    return isinstance(kernel, Separable) and kernel._a is None
