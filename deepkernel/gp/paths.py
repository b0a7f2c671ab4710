"""Draws from a posterior as functions, by pathwise conditioning (Wilson et al., ICML 2020)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .. import chunks, linalg
from ..kernels import random_features
from ..kernels.base import require_scalar_kernel
from ..rkhm import Expansion
from ..rkhm.expansion import Precise
from .means import with_mean


class Path(Precise):
    """One function from a posterior: a draw from the prior, plus what the data changes in it."""

    _update: Expansion
    _mean: Any
    _key: PRNGKeyArray  # fixes the prior's features
    _weights: Float[Array, "features ..."]

    def __call__(self, X: Any) -> Float[Array, "n ..."]:
        """The values at samples along axis 0, in time that is linear in their number."""
        return chunks.predict(self._on_device()._values, X, self._update._centers.shape[1:])

    predict = __call__

    def _values(self, X: Array) -> Array:
        return with_mean(self._prior(X) + self._update._values(X), self._mean, X)

    def _prior(self, X: Array) -> Array:
        def values(X: Array) -> Array:
            features = require_scalar_kernel(self._update.kernel)._random(
                X, self._key, len(self._weights)
            )
            return linalg.einsum("if,f...->i...", features, self._weights)

        return linalg.map_tiles(values, linalg.tile_rows(len(self._weights)), X)


def drawn_path(posterior: Any, key: PRNGKeyArray, count: int) -> Path:
    feature_key, weight_key, noise_key = jax.random.split(key, 3)
    Z, coefficients, system = posterior._centers, posterior._coefficients, posterior._system

    def normals(key: PRNGKeyArray, rows: int) -> Array:
        return random_features.normals(key, rows, *coefficients.shape[1:]).astype(Z.dtype)

    update = Expansion(posterior.kernel, Z, coefficients)
    path = Path(update, posterior._mean, feature_key, normals(weight_key, count) / count**0.5)
    prior, noise = path._prior(Z), jnp.sqrt(posterior._noise) * normals(noise_key, len(Z))
    if (basis := posterior._basis) is None:
        change = -system.solve(prior + noise)
    else:
        # The prior's part in the centers' span gives way to a draw of that span's weights.
        weights = system._solve(system._colored(noise.reshape(len(Z), 1, -1)))
        spanned = linalg.solve_upper(basis.factor, linalg.solve_lower(basis.factor, prior))
        change = basis.coefficients(weights).reshape(prior.shape) - spanned
    update = dataclasses.replace(update, _coefficients=coefficients + change)
    return dataclasses.replace(path, _update=update)
