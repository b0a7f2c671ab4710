"""Several estimates of the targets, and the weights that join them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..checks import host_samples
from ..chunks import padded_chunks
from ..layers import KernelLayer
from ..models import DeepRKHM
from ..protocol import expanded
from .kriging import LocalKriging


class Estimates(NamedTuple):
    """What a member says about some rows."""

    means: Any  # (n, k, terms): the network's output, its corrections, the exact layers
    variances: Any  # (n, k, terms) that the squared error may be proportional to
    distances: Any  # (n, corrections), to the nearest training rows


class Member(eqx.Module):
    """What is fitted to one set of rows: a network, its residuals as its first and its last kernel
    see them, and on small data single layers in closed form.
    """

    network: DeepRKHM
    corrections: tuple[LocalKriging, ...]
    exact: tuple[KernelLayer, ...] = ()

    def estimates(self, X: np.ndarray) -> Estimates:
        outputs, views = outputs_and_views(self.network, X)
        nearby = [
            correction.predict(view)
            for correction, view in zip(self.corrections, views, strict=True)
        ]
        exact = [padded_chunks(layer.apply, X) for layer in self.exact]
        ones = np.ones(outputs.shape)
        spreads = [ones, *(ones * near.variance[:, None] for near in nearby)]
        return Estimates(
            np.stack([outputs, *(near.residual for near in nearby), *exact], axis=-1),
            np.stack([*spreads, *(near.squared_residual for near in nearby)], axis=-1),
            np.stack([near.distance for near in nearby], axis=-1),
        )


class Blend(eqx.Module):
    """A weighted sum of the members' mean estimates."""

    members: tuple[Member, ...]
    weights: Float[np.ndarray, "k terms"]

    def estimate(self, X: np.ndarray) -> tuple[Float[np.ndarray, "n k"], Estimates]:
        """The blended mean, and the members' mean estimates."""
        X = host_samples(X, "X")
        each = [member.estimates(X) for member in self.members]
        estimates = jax.tree.map(lambda *rows: np.mean(rows, axis=0, dtype=float), *each)
        return (estimates.means * self.weights).sum(axis=-1), estimates


def outputs_and_views(network: DeepRKHM, X: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The outputs, and the first and the last layer's inputs in their kernels' lengthscales."""
    return padded_chunks(eqx.Partial(_outputs_and_views, expanded(network)), X)


def _outputs_and_views(network: DeepRKHM, X: Array) -> tuple[Array, list[Array]]:
    *inputs, outputs = network.activations(X)
    views = [inputs[j] / network.chain[j].kernel.kernel.lengthscale[None] for j in (0, -1)]
    return outputs, [jnp.clip(view, -1e8, 1e8) for view in views]  # squares must not overflow
