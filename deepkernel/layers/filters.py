"""Learned circulant maps between channels, whose weights do not depend on the grid."""

import dataclasses
import itertools
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .. import linalg
from ..parameters import InUnits

_SLOPE_GAIN = 1.6  # brings a Gaussian's derivative to the height of the Gaussian
_MODE_GAIN = 0.2  # free modes would otherwise learn fastest, and overfit


class Filter(eqx.Module):
    """At each frequency a matrix: a constant one, Gaussians of doubling widths and their first
    derivatives, and at the lowest frequencies a free one.

    Frequencies count whole periods over the domain, so a finer grid only has more of them.
    """

    smooth: Any  # (1 + scales·(1 + dims), inputs, outputs)
    free: Any  # (2, frequencies, inputs, outputs), real and imaginary
    grid: tuple[int, ...] = eqx.field(static=True)  # that it was built for
    modes: tuple[int, ...] = eqx.field(static=True)  # along each axis

    @classmethod
    def random(
        cls,
        grid: tuple[int, ...],
        modes: int,
        channels: tuple[int, int],
        size: Any,
        key: PRNGKeyArray,
    ) -> Self:
        """Its outputs are about `size` times its inputs. Steps are relative to that or to 1."""
        count = 1 + max(1, math.ceil(math.log2(max(grid) / 2))) * (1 + len(grid))
        kept = tuple(min(modes, (points + 1) // 2) for points in grid)
        smooth = jax.random.normal(key, (count, *channels)) * size / math.sqrt(count * channels[0])
        return cls(smooth, jnp.zeros((2, len(_lowest(kept)), *channels)), grid, kept)

    def in_units(self, unit: Array) -> Self:
        smooth, free = InUnits(unit * self.smooth, unit), InUnits(self.free, unit)
        return dataclasses.replace(self, smooth=smooth, free=free)

    def __call__(self, X: Float[Array, "n *grid inputs"]) -> Float[Array, "n *grid outputs"]:
        grid, axes = X.shape[1:-1], tuple(range(1, X.ndim - 1))
        if np.less(grid, self.grid).any():
            raise ValueError(
                f"A grid of shape {grid} is too coarse for this layer, which runs on one of "
                f"{self.grid} or on a finer one. Samples lie along axis 0."
            )
        spectrum = jnp.fft.rfftn(X, axes=axes)
        flat = jax.lax.collapse(spectrum, 1, X.ndim - 1)
        mixed = linalg.einsum("nfa,fab->nfb", flat, self._matrices(grid))
        return jnp.fft.irfftn(mixed.reshape(*spectrum.shape[:-1], mixed.shape[-1]), grid, axes)

    def _matrices(self, grid: tuple[int, ...]) -> Array:
        along = [np.fft.fftfreq(n, 1 / n) for n in grid[:-1]] + [np.arange(grid[-1] // 2 + 1)]
        frequencies = np.stack(np.meshgrid(*along, indexing="ij"))
        widths = 2.0 ** np.arange((len(self.smooth) - 1) // (1 + len(grid)))
        scaled = frequencies.reshape(len(grid), 1, -1) / widths[:, None]
        bells = np.exp(-(scaled**2).sum(axis=0) / 2)
        even = np.concatenate([np.ones_like(bells[:1]), bells])
        odd = (_SLOPE_GAIN * scaled * bells).reshape(-1, bells.shape[1])
        places = np.ravel_multi_index(tuple(_lowest(self.modes).T), frequencies.shape[1:], "wrap")

        def part(shapes: np.ndarray, weights: Array, free: Array) -> Array:
            smooth = linalg.einsum("jf,jab->fab", shapes.astype(weights.dtype), weights)
            return smooth.at[places].add(_MODE_GAIN * free, unique_indices=True)

        real = part(even, self.smooth[: len(even)], self.free[0])
        return jax.lax.complex(real, part(odd, self.smooth[len(even) :], self.free[1]))


def _lowest(modes: tuple[int, ...]) -> np.ndarray:
    """The frequencies with a free matrix. Along the last axis, the others are their conjugates."""
    ranges = [*(range(1 - count, count) for count in modes[:-1]), range(modes[-1])]
    return np.array(list(itertools.product(*ranges)), int).reshape(-1, len(modes))
