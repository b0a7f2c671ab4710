"""Kernels that have a variance and nothing else."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..parameters import Positive, positive_scalar, value_of
from .base import GramKernel, Kernel
from .random_features import signs


class _WithVariance(Kernel):
    _variance: Positive
    variance = value_of("_variance")

    def __init__(self, variance: Any = 1.0) -> None:
        self._variance = positive_scalar(variance, "variance")


class Constant(_WithVariance, GramKernel, init=False):
    """`variance`, for any two samples. In a sum it stands for an unknown offset."""

    def _gram(self, X: Array, Z: Array | None) -> Array:
        return self.variance * jnp.ones((len(X), len(X if Z is None else Z)), X.real.dtype)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return jnp.broadcast_to(jnp.sqrt(self.variance) * signs(key, count), (len(X), count))


class White(_WithVariance, init=False):
    """`variance` where two samples are equal, and else 0.

    It is a function of the samples, so copies of a row share one value of it. For noise that is
    drawn anew at each measurement, use a model's `noise_variance`.
    """

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.variance * jnp.all(jax.lax.stop_gradient(x == y)).astype(x.real.dtype)
