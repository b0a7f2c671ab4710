"""Which inputs a trained network heeds, found by changing them."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from ..models import DeepRKHM
from .blend import outputs_and_views

_PROBES = 2**14  # rows times columns
_ROWS = 32, 1024  # at least and at most
_STEP = 0.03  # standard deviations


def stretch(network: DeepRKHM, X: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "d axes"]:
    """A map that stretches each input by the network's mean squared slope along it.

    That singles out the few inputs that a target follows sharply, such as a location.
    """
    X = X[: np.clip(_PROBES // X.shape[1], *_ROWS)]
    moved = X + np.where(X > 0, -_STEP, _STEP).astype(X.dtype)  # inward, where the knots are
    squares = _squared_changes([network], X, moved, np.arange(X.shape[1]))
    axes = np.eye(len(squares), network.chain[0].weights.shape[1])  # as wide as the other views
    return (
        axes[np.argsort(np.argsort(-squares))] * squares[:, None] / (squares.max() or 1)
    ).astype(X.dtype)


def sensitivities(
    networks: Sequence[DeepRKHM], X: Float[np.ndarray, "n d"], sources: Int[np.ndarray, " d"]
) -> np.ndarray:
    """The mean squared change in the outputs when a column is taken from another row."""
    return _squared_changes(networks, X, np.roll(X, 1, axis=0), sources)


def _squared_changes(
    networks: Sequence[DeepRKHM], X: np.ndarray, other: np.ndarray, sources: np.ndarray
) -> Float[np.ndarray, " sources"]:
    """In the mean outputs, when the inputs from one source are taken from `other`."""

    def outputs(X: np.ndarray) -> np.ndarray:
        return np.mean([outputs_and_views(network, X)[0] for network in networks], axis=0)

    count, before = sources.max() + 1, outputs(X)
    parts = np.array_split(np.arange(count), math.ceil(count * len(X) / _PROBES))
    mixed = (np.where(sources == some[:, None, None], other, X) for some in parts)
    changes = (
        outputs(x.reshape(-1, X.shape[1])).reshape(len(x), *before.shape) - before for x in mixed
    )
    return np.concatenate([np.mean(x**2, axis=(1, 2), dtype=float) for x in changes])
