"""Kernels that have a variance and nothing else."""

from typing import Any

import equinox as eqx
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


class White(_WithVariance):
    """`variance` where two samples are equal, and else 0.

    It is a function of the samples, so copies of a row share one value of it. For noise that is
    drawn anew at each measurement, use a model's `noise_variance`.
    """

    # Samples are compared in JAX's default precision, also where a closed form keeps more digits.
    _is_wide: bool = eqx.field(static=True, repr=False)

    def __init__(self, variance: Any = 1.0) -> None:
        super().__init__(variance)
        self._is_wide = bool(jax.enable_x64.value)

    def evaluate(self, x: Array, y: Array) -> Array:
        dtype = x.dtype if self._is_wide else jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32
        return self.variance * jnp.all(x.astype(dtype) == y.astype(dtype)).astype(x.real.dtype)
