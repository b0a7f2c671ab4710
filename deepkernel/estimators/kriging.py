"""A rough Gaussian process on a model's residuals, conditioned on each point's neighbors."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import linalg

_NEIGHBORS = 24
_CLOSEST = 4
_NOISE = 0.1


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

    def __call__(self, X: Float[Array, "t D"]) -> Nearby:
        origin = self.points.mean(axis=0, keepdims=True)
        points = self.points - origin
        closeness = 2 * linalg.matmul(X - origin, points.T) - (points**2).sum(axis=1)[None]
        _, rows = jax.lax.top_k(closeness, min(_NEIGHBORS, len(points)))
        return jax.vmap(self._condition)(X, self.points[rows], self.residuals[rows])

    def _condition(self, x: Array, points: Array, residuals: Array) -> Nearby:
        distances = jnp.linalg.norm(points - x[None], axis=-1)
        between = jnp.linalg.norm(points[:, None] - points[None], axis=-1)
        gram = jnp.exp(-between / self.lengthscale) + _NOISE * jnp.eye(len(points))
        cross = jnp.exp(-distances / self.lengthscale)
        weights = jnp.linalg.solve(gram, cross)
        return Nearby(
            residual=linalg.matmul(weights, residuals),
            variance=1 - (weights * cross).sum(),
            squared_residual=(residuals**2).mean(axis=0),
            distance=distances[:_CLOSEST].mean(),
        )
