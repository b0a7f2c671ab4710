"""A rough Gaussian process on a model's residuals, conditioned on each point's neighbors."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import linalg
from ..chunks import padded_chunks
from ..devices import by_platform
from ..programs import size_class

_NEIGHBORS = 24
_CLOSEST = 4
_NOISE = 0.1
_GROUP = 32  # points; every size class is a multiple of it
_FEW_POINTS = _GROUP**2 * 2
_CHUNK = 128  # rows; each takes a solve, so padding is dear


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
    weights: Float[Array, " n"] | None = None  # a row's noise is inverse to its weight

    def predict(self, X: Float[np.ndarray, "t D"]) -> Nearby:
        points, residuals = np.asarray(self.points), np.asarray(self.residuals)
        origin = points.mean(axis=0, dtype=float).astype(points.dtype)
        size = size_class(len(points), per_doubling=8 if len(points) > _FEW_POINTS else 1)
        padding, points = ((0, size - len(points)), (0, 0)), points - origin
        squares = np.pad((points**2).sum(axis=1), padding[0], constant_values=np.inf)
        weights = np.ones(len(points), points.dtype) if self.weights is None else self.weights
        noise = np.pad(_NOISE / np.clip(np.asarray(weights), 1e-20, 100), padding[0], "edge")
        known = jax.device_put(
            (np.pad(points, padding), np.pad(residuals, padding), noise, squares)
        )
        return padded_chunks(
            eqx.Partial(_nearby, *known, self.lengthscale),
            X - origin,
            rows=by_platform(cpu=_CHUNK, accelerator=None),
        )


def _nearby(
    points: Array, residuals: Array, noise: Array, squares: Array, lengthscale: Array, X: Array
) -> Nearby:
    """A point of infinite square is only padding."""
    rows, is_real = _candidates(points, squares, X), jnp.isfinite(squares)
    distances = ((points[rows] - X[:, None]) ** 2).sum(axis=2)
    nearest = jax.lax.top_k(jnp.where(is_real[rows], -distances, -jnp.inf), _NEIGHBORS)[1]
    rows = jnp.take_along_axis(rows, nearest, axis=1)
    condition = jax.vmap(_condition, (0, 0, 0, 0, 0, None))
    return condition(X, points[rows], residuals[rows], noise[rows], is_real[rows], lengthscale)


def _candidates(points: Array, squares: Array, X: Array) -> Int[Array, "t candidates"]:
    """The neighbors lie in the groups with the nearest members, so no whole row is ever sorted."""
    size = _GROUP if len(points) > _FEW_POINTS else 2
    groups = len(points) // size

    def closer(best: Array, members: tuple[Array, Array]) -> tuple[Array, None]:
        return jnp.maximum(best, linalg.matmul(2 * X, members[0].T) - members[1][None]), None

    by_group = points.reshape(size, groups, -1), squares.reshape(size, groups)
    best = jax.lax.scan(closer, jnp.full((len(X), groups), -jnp.inf, X.dtype), by_group)[0]
    chosen = jax.lax.top_k(best, min(_NEIGHBORS, groups))[1]
    return (chosen[:, :, None] + groups * jnp.arange(size)[None, None]).reshape(len(X), -1)


def _condition(
    x: Array, points: Array, residuals: Array, noise: Array, is_real: Array, lengthscale: Array
) -> Nearby:
    distances = jnp.linalg.norm(points - x[None], axis=-1)
    between = jnp.linalg.norm(points[:, None] - points[None], axis=-1)
    gram = jnp.exp(-between / lengthscale) * jnp.outer(is_real, is_real)
    cross = jnp.exp(-distances / lengthscale) * is_real
    weights = _solved(gram + jnp.diag(noise), cross)
    return Nearby(
        residual=linalg.matmul(weights, residuals),
        variance=1 - (weights * cross).sum(),
        squared_residual=(residuals**2).mean(axis=0, where=is_real[:, None]),
        distance=distances[:_CLOSEST].mean(where=is_real[:_CLOSEST]),
    )


def _solved(matrix: Array, vector: Array) -> Array:
    """By elimination: batches of LAPACK calls deadlock JAX once every core has one."""

    def eliminated(at: Array, system: Array) -> Array:
        row = system[at] / system[at, at]
        is_pivot = jnp.arange(len(system))[:, None] == at
        return jnp.where(is_pivot, row[None], system - system[:, at, None] * row[None])

    return jax.lax.fori_loop(0, len(matrix), eliminated, jnp.column_stack([matrix, vector]))[:, -1]
