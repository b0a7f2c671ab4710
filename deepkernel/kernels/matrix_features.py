"""Algebra-valued kernels that multiply their inputs. A vector input is a diagonal matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..linalg.matrix_free import Sandwich
from ..parameters import unconstrained, value_of
from .base import Kernel, require_scalar_kernel
from .matrix import StructuredKernel


class MatrixProduct(StructuredKernel):
    """`kernel(x a, y a)·x y*`, for any matrix `a`; without one, `kernel(x, y)·x y*`."""

    kernel: Kernel
    _a: Inexact[Array, "p q"] | paramax.NonTrainable | None
    a = value_of("_a")

    def __init__(self, kernel: Any, a: Any = None) -> None:
        self.kernel = require_scalar_kernel(kernel)
        self._a = None if a is None else unconstrained(a)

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

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        features = self._inputs_of_parts
        scalar = self.kernel._gram(features(X), None if Z is None else features(Z))
        return Sandwich(_matrices(X), linalg.adjoint(_matrices(X if Z is None else Z)), scalar)


class MatrixPolynomial(StructuredKernel):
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

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        left = self._features(X)
        return Sandwich(linalg.adjoint(left), left if Z is None else self._features(Z))


def _matrices(X: Array) -> Inexact[Array, "n d p"]:
    if X.ndim > 3:
        raise ValueError(f"This kernel multiplies matrices; got samples of shape {X.shape[1:]}.")
    return X if X.ndim == 3 else jax.vmap(jnp.diag)(X.reshape(len(X), -1))
