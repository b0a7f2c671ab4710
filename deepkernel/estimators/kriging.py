"""A rough Gaussian process on a model's residuals, conditioned on each point's neighbors."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import linalg
from ..chunks import padded_chunks
from ..programs import size_class

_NEIGHBORS = 24
_CLOSEST = 4
_NOISE = 0.1
_GROUP = 32  # points; every size class is a multiple of it


class Nearby(NamedTuple):
    residual: Float[Array, "... k"]  # the posterior mean
    variance: Float[Array, "..."]  # the posterior's, as a share of the prior's
    squared_residual: Float[Array, "... k"]  # the neighbors' mean
    distance: Float[Array, "..."]  # to the closest few


class LocalKriging(eqx.Module):
    """Its kernel is `exp(−r)`, which follows detail that is too fine for a layer's few centers."""

    points: Float[Array, "n D"]
    residuals: Float[Array, "n k"]
    lengthscale: Float[Array, ""]

    def predict(self, X: Float[np.ndarray, "t D"]) -> Nearby:
        points, residuals = np.asarray(self.points), np.asarray(self.residuals)
        origin, count = points.mean(axis=0, dtype=float).astype(points.dtype), len(points)
        padding = (0, size_class(count) - count), (0, 0)
        known = np.pad(points, padding), np.pad(residuals, padding), origin, np.int32(count)
        return padded_chunks(eqx.Partial(_nearby, *jax.device_put(known), self.lengthscale), X)


def _nearby(
    points: Array, residuals: Array, origin: Array, count: Array, lengthscale: Array, X: Array
) -> Nearby:
    """Only the first `count` points are real."""
    centered = points - origin[None]
    squares = jnp.where(jnp.arange(len(points)) < count, (centered**2).sum(axis=1), jnp.inf)
    rows = _largest(linalg.matmul(2 * (X - origin[None]), centered.T) - squares[None])
    condition = jax.vmap(_condition, (0, 0, 0, 0, None))
    return condition(X, points[rows], residuals[rows], rows < count, lengthscale)


def _largest(values: Float[Array, "t n"]) -> Int[Array, "t neighbors"]:
    """They lie in the groups with the largest maxima, and those are quick to find."""
    groups = values.shape[1] // _GROUP
    if groups <= 2 * _NEIGHBORS:
        return jax.lax.top_k(values, _NEIGHBORS)[1]
    best = jax.lax.top_k(values.reshape(-1, _GROUP, groups).max(axis=1), _NEIGHBORS)[1]
    places = (best[:, :, None] + groups * jnp.arange(_GROUP)[None, None]).reshape(len(values), -1)
    chosen = jax.lax.top_k(jnp.take_along_axis(values, places, axis=1), _NEIGHBORS)[1]
    return jnp.take_along_axis(places, chosen, axis=1)


def _condition(
    x: Array, points: Array, residuals: Array, is_real: Array, lengthscale: Array
) -> Nearby:
    distances = jnp.linalg.norm(points - x[None], axis=-1)
    between = jnp.linalg.norm(points[:, None] - points[None], axis=-1)
    gram = jnp.exp(-between / lengthscale) * jnp.outer(is_real, is_real)
    cross = jnp.exp(-distances / lengthscale) * is_real
    factor = jnp.linalg.cholesky(gram + _NOISE * jnp.eye(len(points), dtype=gram.dtype))
    weights = jax.scipy.linalg.cho_solve((factor, True), cross)
    return Nearby(
        residual=linalg.matmul(weights, residuals),
        variance=1 - (weights * cross).sum(),
        squared_residual=(residuals**2).mean(axis=0, where=is_real[:, None]),
        distance=distances[:_CLOSEST].mean(where=is_real[:_CLOSEST]),
    )
