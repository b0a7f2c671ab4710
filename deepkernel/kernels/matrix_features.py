"""Algebra-valued kernels that multiply their inputs. A vector input is a diagonal matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..parameters import unconstrained, value_of
from .base import Kernel
from .matrix_base import BlockProduct, MatrixKernel, require_scalar_kernel


class MatrixProduct(MatrixKernel):
    """`kernel(x a, y a)·x y*`, for any matrix `a`; without one, `kernel(x, y)·x y*`."""

    kernel: Kernel
    _a: Inexact[Array, "p q"] | paramax.NonTrainable | None
    a = value_of("_a")

    def __init__(self, kernel: Any, a: Any = None) -> None:
        self.kernel = require_scalar_kernel(kernel)
        self._a = None if a is None else unconstrained(a)

    def evaluate(self, x: Array, y: Array) -> Inexact[Array, "d d"]:
        X, Z = _matrices(x[None]), _matrices(y[None])
        return self.scalar_gram(X, Z)[0, 0] * linalg.matmul(X[0], linalg.adjoint(Z[0]))

    def scalar_gram(self, X: Array, Z: Array | None = None) -> Inexact[Array, "n m"]:
        """The matrix of `kernel(x a, z a)`."""
        features = self._inputs_of_parts
        return self.kernel.gram(features(X), None if Z is None else features(Z))

    def _inputs_of_parts(self, X: Array) -> Array:
        X, a = _matrices(X), self.a
        if a is None:
            return X
        if a.ndim != 2 or len(a) != X.shape[2]:
            raise ValueError(
                f"a of shape {a.shape} cannot multiply inputs of shape {X.shape[1:]} from the "
                f"right. It must be a matrix with {X.shape[2]} rows."
            )
        return linalg.einsum("iab,bc->iac", X, a)

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        gram = self.scalar_gram(X, Z)
        left, right = _matrices(X), linalg.adjoint(_matrices(X if Z is None else Z))
        return lambda coefficients: linalg.matmul(
            left, linalg.einsum("il,lak->iak", gram, linalg.matmul(right, coefficients))
        )


class MatrixPolynomial(MatrixKernel):
    """`u(x)* u(y)` with `u(x) = a[q] x a[q−1] ⋯ x a[0]`, for `q + 1` square matrices `a`."""

    _a: Inexact[Array, "factors d d"] | paramax.NonTrainable
    a = value_of("_a")

    def __init__(self, a: Any) -> None:
        if isinstance(a, list | tuple) and any(isinstance(x, paramax.NonTrainable) for x in a):
            raise ValueError("The factors freeze together: pass dk.frozen(jnp.stack(factors)).")
        self._a = unconstrained(a)
        shape = jnp.shape(paramax.unwrap(self._a))
        if len(shape) != 3 or shape[1] != shape[2]:
            raise ValueError(f"a must be a sequence of square matrices; got shape {shape}.")

    def evaluate(self, x: Array, y: Array) -> Inexact[Array, "d d"]:
        return linalg.matmul(linalg.adjoint(self._features(x[None])), self._features(y[None]))[0]

    def _features(self, X: Array) -> Inexact[Array, "n d d"]:
        X, a = _matrices(X), self.a
        if X.shape[1:] != a.shape[1:]:
            raise ValueError(
                f"a holds matrices of shape {a.shape[1:]}; the inputs', {X.shape[1:]}."
            )
        features = jnp.broadcast_to(a[0], X.shape)
        for factor in a[1:]:
            features = linalg.einsum("ab,ibc->iac", factor, linalg.matmul(X, features))
        return features

    def _block_product(self, X: Array, Z: Array | None) -> BlockProduct:
        left = self._features(X)
        right = left if Z is None else self._features(Z)
        return lambda coefficients: linalg.einsum(
            "iba,bk->iak", left.conj(), linalg.einsum("lbc,lck->bk", right, coefficients)
        )


def _matrices(X: Array) -> Inexact[Array, "n d p"]:
    if X.ndim > 3:
        raise ValueError(f"This kernel multiplies matrices; got samples of shape {X.shape[1:]}.")
    return X if X.ndim == 3 else jax.vmap(jnp.diag)(X.reshape(len(X), -1))
