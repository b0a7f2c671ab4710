"""Averages over normal latent values, by fixed rules."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array

from .. import linalg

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
    nodes crowd around the integrand's peak, which ever finer grids find.
    """

    def logs(z: Array) -> Array:
        return log_function(mean + jnp.sqrt(variance) * z) - z**2 / 2

    def around(peak: Array, offsets: Array | np.ndarray) -> Array:
        return jax.vmap(lambda offset: logs(peak + offset))(offsets.astype(mean.dtype))

    def closer(peak: Array, width: Array) -> tuple[Array, None]:
        offsets = width * np.linspace(-1, 1, 33, dtype=mean.dtype)
        return peak + offsets[jnp.nanargmax(around(peak, offsets), axis=0)], None

    widths = jnp.array([1024, 64, 4, 1 / 4, 1 / 64], mean.dtype)
    peak = jax.lax.stop_gradient(jax.lax.scan(closer, jnp.zeros_like(mean), widths)[0])
    places = np.arange(-12, 12.01, 0.08)
    weights = 0.08 * 1e-3 * np.cosh(places) / np.sqrt(2 * np.pi)
    terms = jnp.moveaxis(around(peak, 1e-3 * np.sinh(places)), 0, -1)
    return special.logsumexp(terms + np.broadcast_to(np.log(weights), terms.shape), axis=-1)
