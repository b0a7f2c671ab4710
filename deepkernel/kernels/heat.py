"""The heat kernel."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..parameters import Positive, positive_scalar, value_of
from . import distances
from .base import GramKernel
from .random_features import normals, waves


class Heat(GramKernel):
    """`(4π·time)^(−p/2)·exp(−‖x − y‖²/(4·time))` on `R^p`: it integrates to 1, and times add.

    At large `p` the prefactor leaves the dtype's range, which is an error (NaN under `jit`).
    `normalized=False` drops it.
    """

    _time: Positive
    normalized: bool = eqx.field(static=True)
    time = value_of("_time")

    def __init__(self, time: Any = 1.0, *, normalized: bool = True) -> None:
        self._time = positive_scalar(time, "time")
        self.normalized = normalized

    def _gram(self, X: Array, Z: Array | None) -> Array:
        size = math.prod(X.shape[1:])
        X, Z = X.reshape(len(X), size), None if Z is None else Z.reshape(len(Z), size)
        exponent = -distances.squared(X, Z, jnp.full(size, 2 * jnp.sqrt(self.time)))
        if not self.normalized:
            return jnp.exp(exponent)
        dimension = 2 * size if jnp.iscomplexobj(X) else size
        log_prefactor = -dimension / 2 * jnp.log(4 * jnp.pi * self.time)
        # Every entry that matters beside the diagonal must be a normal number.
        limits = jnp.finfo(exponent.dtype)
        in_range = jnp.abs(log_prefactor) < math.log(limits.eps / limits.tiny)
        return jnp.exp(exponent + jnp.where(in_range, log_prefactor, jnp.nan))

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        keys, origin = jax.random.split(key), jnp.zeros(X.shape[1:], X.dtype)
        frequencies = normals(keys[0], origin.size, count) / jnp.sqrt(2 * self.time)
        return waves(X, frequencies, self.evaluate(origin, origin), keys[1])

    def _overflow_remedy(self) -> str:
        return (
            "The heat kernel's prefactor (4π·time)^(−p/2) is out of range in this many dimensions: "
            "use Heat(time, normalized=False)."
        )
