"""Averages over normal latent values, by fixed rules."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array

from .. import linalg

_FINEST, _STEP = 1e-3, 0.06  # nodes lie at _FINEST·sinh(t), for t in such steps

Rule = tuple[np.ndarray, np.ndarray]  # standard normal nodes, and their weights


def average(
    function: Callable[[Array], Array],
    mean: Array,
    variance: Array,
    nodes: np.ndarray,
    weights: np.ndarray,
) -> Array:
    deviation = jnp.sqrt(variance)
    values = jax.vmap(lambda z: function(mean + deviation * z))(nodes.astype(mean.dtype))
    return linalg.einsum("q,q...->...", weights.astype(mean.dtype), values)


def grid(is_fine: bool) -> Rule:
    """The trapezoid rule. On a link that bends sharply, it errs far less than Gauss's."""
    nodes = np.linspace(-12, 12, 241) if is_fine else np.linspace(-6.2, 6.2, 32)
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


@functools.cache
def spread_nodes(size: int, is_fine: bool) -> Rule:
    """Points in `size` dimensions, in opposite pairs, that are exact for cubic polynomials."""
    count = max(1024 if is_fine else 64, 2 * size)
    half = np.linalg.qr(np.random.default_rng(0).normal(size=(count, size)))[0] * count**0.5
    return np.concatenate([half, -half]), np.full(2 * count, 0.5 / count)


def log_average(log_function: Callable[[Array], Array], mean: Array, variance: Array) -> Array:
    """`log E exp(log_function(f))`, entry by entry.

    A likelihood may be far narrower than the latent's spread, and lie far out in its tail. So the
    nodes crowd around three places, which share the integral smoothly: the latent's mean, the
    likelihood's peak, and the peak of their product.
    """
    deviation, dtype = jnp.sqrt(variance), mean.dtype

    def logs(z: Array, pull: float = 1.0) -> Array:
        return log_function(mean + deviation * z) - pull * z**2 / 2

    def peak_of(pull: float) -> Array:
        def closer(peak: Array, width: Array) -> tuple[Array, None]:
            offsets = width * np.linspace(-1, 1, 33, dtype=dtype)
            values = jax.vmap(lambda offset: logs(peak + offset, pull))(offsets)
            return peak + offsets[jnp.nanargmax(values, axis=0)], None

        widths = jnp.array([1024, 64, 4, 1 / 4, 1 / 64], dtype)
        return jax.lax.scan(closer, jnp.zeros_like(mean), widths)[0]

    centers = jax.lax.stop_gradient(jnp.stack([jnp.zeros_like(mean), peak_of(0.0), peak_of(1.0)]))

    def term(center: Array, place: Array) -> Array:
        z = center + _FINEST * jnp.sinh(place)
        ratios = (_FINEST * jnp.cosh(place)) ** 2 / (_FINEST**2 + (z[None] - centers) ** 2)
        return logs(z) + jnp.log(_STEP * _FINEST * jnp.cosh(place) / (ratios**2).sum(axis=0))

    places = jnp.asarray(np.arange(-12, 12, _STEP), dtype)
    terms = jax.vmap(jax.vmap(term, (None, 0)), (0, None))(centers, places)
    return special.logsumexp(terms, axis=(0, 1)) - math.log(2 * math.pi) / 2
