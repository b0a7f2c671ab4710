"""Kernels of `⟨x, y⟩ = Σ_a x_a conj(y_a)/lengthscale_a²`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .. import linalg
from ..checks import require_count
from ..parameters import Positive, positive_scalar, value_of
from .lengthscale import LengthscaleKernel, per_coordinate
from .random_features import normals, signs


class Linear(LengthscaleKernel, init=False):
    """`variance·⟨x, y⟩`."""

    def _correlation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        return _inner_products(X, Z, lengthscale)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return jnp.sqrt(self.variance) * _projections(X, self.lengthscale, key, count)


class Polynomial(LengthscaleKernel):
    """`variance·(offset + ⟨x, y⟩)^degree`. Without an offset, it is a product of `Linear`s."""

    _offset: Positive
    degree: int = eqx.field(static=True)
    offset = value_of("_offset")

    def __init__(
        self, degree: int = 2, offset: Any = 1.0, lengthscale: Any = None, variance: Any = 1.0
    ) -> None:
        super().__init__(lengthscale, variance)
        self.degree = require_count(degree, "degree")
        self._offset = positive_scalar(offset, "offset")

    def _correlation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        return (self.offset + _inner_products(X, Z, lengthscale)) ** self.degree

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        factors = [
            jnp.sqrt(self.offset) * signs(first, count)
            + _projections(X, self.lengthscale, second, count)
            for first, second in jax.random.split(key, (self.degree, 2))
        ]
        return jnp.sqrt(self.variance) * jnp.stack(factors).prod(axis=0)


def _projections(X: Array, lengthscale: Array, key: PRNGKeyArray, count: int) -> Array:
    lengthscale = per_coordinate(lengthscale, X.shape[1:], "lengthscale")
    directions = normals(key, len(lengthscale), count) / lengthscale[:, None]
    return linalg.matmul(X.reshape(len(X), len(lengthscale)), directions)


def _inner_products(X: Array, Z: Array | None, lengthscale: Array) -> Array:
    Z = X if Z is None else Z
    return linalg.matmul(X / lengthscale[None], linalg.adjoint(Z / lengthscale[None]))
