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
from .independent import shared_kernel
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

    def in_span(prior: Array, noise: Array, system: Any, basis: Any) -> Array:
        """The prior's part in the centers' span gives way to a draw of that span's weights."""
        weights = system._solve(system._colored(noise))
        spanned = linalg.solve_upper(basis.factor, linalg.solve_lower(basis.factor, prior))
        return basis.coefficients(weights) - spanned

    update = Expansion(shared_kernel(posterior.kernel), Z, coefficients)
    path = Path(update, posterior._mean, feature_key, normals(weight_key, count) / count**0.5)
    prior, noise = path._prior(Z), jnp.sqrt(posterior._noise) * normals(noise_key, len(Z))
    form = posterior.kernel._between(Z[:1])
    prior, noise = (x.reshape(len(Z), form.shape[2], -1) for x in (prior, noise))
    if posterior._basis is None:
        scales = 1 if posterior._scales is None else posterior._scales[..., None]
        change = -scales * system._solve(scales * prior + noise)
    else:
        parts = form.basis.split(noise), system.pieces, posterior._basis
        change = form.basis.mapped(in_span, prior, *parts)
    coefficients = coefficients + change.reshape(coefficients.shape)
    return dataclasses.replace(
        path, _update=dataclasses.replace(update, _coefficients=coefficients)
    )
