"""The spectral mixture kernel of Wilson and Adams (ICML 2013)."""

import importlib
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, PRNGKeyArray

from ..checks import as_inexact, require_count, require_numbers, require_paired
from ..parameters import InUnits, Positive, positive, value_of
from .base import Kernel
from .random_features import normals, signs, waves

_OVERSAMPLING = 8  # frequencies of the periodogram, for each that the data resolves
_MOST_ROWS = 2000


class SpectralMixture(Kernel):
    """`Σ_q weights_q Π_a exp(−Δ_a²/2 lengthscales_qa²)·cos(2π frequencies_qa Δ_a)`; `Δ = x − y`.

    Its likelihood has many local optima, so start from `from_data` or from known frequencies.

    Args:
        weights: The variance of each of `Q` components.
        frequencies: In cycles for each unit of the input: `(Q,)`, or `(Q, coordinates)`.
        lengthscales: How far each wave keeps its phase, in the same shape.
    """

    _weights: Positive
    _frequencies: InUnits
    _lengthscales: Positive
    weights = value_of("_weights")
    frequencies = value_of("_frequencies")
    lengthscales = value_of("_lengthscales")

    def __init__(self, weights: Any, frequencies: Any, lengthscales: Any) -> None:
        self._weights = positive(weights, "weights")
        self._lengthscales = positive(lengthscales, "lengthscales")
        shapes = [as_inexact(paramax.unwrap(x)).shape for x in (weights, frequencies, lengthscales)]
        if shapes[1] != shapes[2] or shapes[0] != shapes[1][:1] or len(shapes[1]) not in (1, 2):
            raise ValueError(
                "weights must have shape (Q,), and frequencies and lengthscales both (Q,) or both "
                f"(Q, coordinates); got {shapes[0]}, {shapes[1]} and {shapes[2]}."
            )
        # A step must move a frequency by less than its peak's width, however high it is.
        self._frequencies = InUnits(frequencies, 1 / jax.lax.stop_gradient(self.lengthscales))

    @classmethod
    def from_data(cls, X: Any, y: Any, num_components: int = 4) -> Self:
        """Start at the strongest waves in `y`, each along one coordinate of `X`.

        They are taken out one after another, each at the peak of a Lomb–Scargle periodogram of the
        first 2,000 rows. One that is slower than a cycle over the data stands for a trend.
        """
        X, y = require_numbers(X, "X"), require_numbers(y, "y")
        require_paired(X, y)
        if y.size != len(y) or np.iscomplexobj(X) or np.iscomplexobj(y):
            raise ValueError(
                f"from_data needs real inputs and one real target a row; got {y.shape}."
            )
        X, y = (A[:_MOST_ROWS].reshape(min(len(A), _MOST_ROWS), -1).astype(float) for A in (X, y))
        X, rest, spans = X - X.mean(axis=0), y[:, 0] - y.mean(), np.ptp(X, axis=0)
        if not spans.any() or not rest.any():
            raise ValueError("X and y must both vary, or they hold no wave.")
        count, least = require_count(num_components, "num_components"), 1e-4 * rest.var()
        weights, frequencies = np.empty(count), np.zeros((count, len(spans)))
        for q in range(count):
            found = {a: _strongest_wave(X[:, a], rest) for a in np.flatnonzero(spans)}
            axis = max(found, key=lambda a: found[a][1].var())
            frequencies[q, axis], wave = found[axis]
            weights[q], rest = max(wave.var(), least), rest - wave
        lengthscales = np.broadcast_to(np.where(spans > 0, spans / 2, 1), frequencies.shape)
        # At zero, a frequency would get no gradient.
        return cls(weights, np.maximum(frequencies, 0.01 / lengthscales), lengthscales)

    def evaluate(self, x: Array, y: Array) -> Array:
        frequencies, lengthscales = (
            A.reshape(len(A), -1) for A in (self.frequencies, self.lengthscales)
        )
        if jnp.iscomplexobj(x) or frequencies.shape[1] not in (1, x.size):
            raise ValueError(
                f"This SpectralMixture takes real samples of {frequencies.shape[1]} coordinates; "
                f"got {x.dtype} samples of shape {x.shape}."
            )
        difference = (x - y).reshape(1, -1)
        envelopes = jnp.exp(-jnp.minimum((difference / lengthscales) ** 2, 1e19).sum(axis=1) / 2)
        cosines = jnp.cos(2 * jnp.pi * frequencies * difference).prod(axis=1)
        return (self.weights * envelopes * cosines).sum()

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        def component(key: PRNGKeyArray, weight: Array, frequency: Array, scale: Array) -> Array:
            keys, size = jax.random.split(key, 3), math.prod(X.shape[1:])
            peaks = signs(keys[0], size * count).reshape(size, count) * frequency.reshape(-1, 1)
            spread = normals(keys[1], size, count) / scale.reshape(-1, 1)
            return waves(X, 2 * jnp.pi * peaks + spread, weight, keys[2])

        keys = jax.random.split(key, len(self.weights))
        return jax.vmap(component)(keys, self.weights, self.frequencies, self.lengthscales).sum(0)


def _strongest_wave(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Its frequency, up to half the typical rate of sampling, and its values."""
    span, gap = np.ptp(x), np.median(np.diff(np.unique(x)))
    cycles = np.arange(1, _OVERSAMPLING * min(span / gap, 2 * len(x)) / 2 + 1) / _OVERSAMPLING
    signal = importlib.import_module("scipy.signal")  # which is slow to import
    parts = np.array_split(2 * np.pi * cycles / span, 1 + len(cycles) // 512)
    powers = np.concatenate([np.atleast_1d(signal.lombscargle(x, y, part)) for part in parts])
    frequency = cycles[np.nanargmax(powers)] / span
    phases = 2 * np.pi * frequency * x
    basis = np.column_stack([np.ones_like(x), np.cos(phases), np.sin(phases)])
    return frequency, basis @ np.linalg.lstsq(basis, y)[0]
