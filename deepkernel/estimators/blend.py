"""Several estimates of the targets, and the weights that join them."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..checks import working_dtype
from ..chunks import padded_chunks
from ..layers import KernelLayer
from ..models import DeepRKHM
from ..programs import SMALL, usually
from ..protocol import expanded
from .kriging import LocalKriging

_QUANTILES = 257
_FARTHEST = 1e8  # squares must not overflow


class Estimates(NamedTuple):
    """What is known about some rows."""

    means: Any  # (n, k, terms): a network's outputs, its corrections, the exact layers
    variances: Any  # (n, k, terms) that the squared error may be proportional to
    distances: Any  # (n, corrections), to the nearest training rows

    def with_means(self, more: list[np.ndarray]) -> Self:
        return self._replace(means=np.dstack([self.means, *more]))


class Member(eqx.Module):
    """What is fitted to one set of rows: a network, and what it misses near each row."""

    network: DeepRKHM
    corrections: tuple[LocalKriging, ...]  # one for each view
    exact: tuple[KernelLayer, ...] = ()  # only in files saved before a blend had its own
    stretch: Float[np.ndarray, "d axes"] | None = None

    def outputs_and_views(self, X: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The views are the rows as the first kernel sees them, as the last does, and stretched."""
        outputs, views = outputs_and_views(self.network, X)
        if self.stretch is not None:
            views = [*views, X @ self.stretch]
        return outputs, views

    def estimates(self, X: np.ndarray) -> Estimates:
        outputs, views = self.outputs_and_views(X)
        nearby = [
            kriging.predict(view) for kriging, view in zip(self.corrections, views, strict=True)
        ]
        ones, k = np.ones(outputs.shape), outputs.shape[1]
        fields = [
            x for near in nearby for x in np.hsplit(near.residual, near.residual.shape[1] // k)
        ]
        exact = [padded_chunks(layer.apply, X) for layer in self.exact]
        spreads = [ones, *(ones * near.variance[:, None] for near in nearby)]
        return Estimates(
            np.dstack([outputs, *fields, *exact]),
            np.dstack([*spreads, *(near.squared_residual[:, :k] for near in nearby)]),
            np.stack([near.distance for near in nearby], axis=-1),
        )


class Ranks(eqx.Module):
    """The share of the training rows that lie below each input, counting half of those equal."""

    quantiles: Float[np.ndarray, "d levels"]

    @classmethod
    def from_data(cls, X: np.ndarray) -> Self:
        return cls(np.quantile(X, np.linspace(0, 1, _QUANTILES), axis=0, method="nearest").T)

    def apply(self, X: np.ndarray) -> np.ndarray:
        shares = np.linspace(0, 0.5, self.quantiles.shape[1])
        pairs = zip(X.T, self.quantiles, strict=True)
        return 0.5 + np.column_stack(
            [np.interp(x, at, shares) - np.interp(-x, -at[::-1], shares) for x, at in pairs]
        )


class ExactLayer(eqx.Module):
    """A Gaussian process's mean, given all training rows."""

    layer: KernelLayer
    ranks: Ranks | None

    def predict(self, X: np.ndarray) -> np.ndarray:
        return padded_chunks(self.layer.apply, X if self.ranks is None else self.ranks.apply(X))


class Blend(eqx.Module):
    """A weighted sum of the members' mean estimates, and of the exact layers."""

    members: tuple[Member, ...]
    weights: Float[np.ndarray, "k terms"]
    exact: tuple[ExactLayer, ...] = ()

    def estimate(self, X: np.ndarray) -> tuple[Float[np.ndarray, "n k"], Estimates]:
        """The blended mean, and what it is made of."""
        X = np.clip(X, -_FARTHEST, _FARTHEST).astype(working_dtype(X.dtype))
        each = [member.estimates(X) for member in self.members]
        estimates = jax.tree.map(lambda *rows: np.mean(rows, axis=0, dtype=float), *each)
        estimates = estimates.with_means([layer.predict(X) for layer in self.exact])
        return (estimates.means * self.weights).sum(axis=-1), estimates


def outputs_and_views(network: DeepRKHM, X: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The outputs, and the first and the last kernel layer's inputs in their lengthscales."""
    with usually(SMALL):
        return padded_chunks(eqx.Partial(_outputs_and_views, expanded(network)), X)


def _outputs_and_views(network: DeepRKHM, X: Array) -> tuple[Array, list[Array]]:
    *inputs, outputs = network.activations(X)
    depths = [j for j, link in enumerate(network.chain) if isinstance(link, KernelLayer)]
    ends = depths[0], depths[-1]
    views = [inputs[j] / network.chain[j].kernel.kernel.lengthscale[None] for j in ends]
    return outputs, [jnp.clip(view, -_FARTHEST, _FARTHEST) for view in views]
