"""From the data's units to a model's, on the host and in float64."""

import math
from typing import Any, Self

import equinox as eqx
import numpy as np

from ..checks import require_choice, require_numbers

SCALINGS = ("shared", "standard", "size", "none")


class Warp(eqx.Module):
    """`pivot + width·asinh((x − pivot)/width)` on some columns.

    That is `x` within a width of the pivot, and a logarithm beyond.
    """

    columns: np.ndarray
    pivot: np.ndarray
    width: np.ndarray

    def apply(self, values: np.ndarray) -> np.ndarray:
        return self._through(np.arcsinh, values)

    def invert(self, values: np.ndarray) -> np.ndarray:
        return self._through(np.sinh, values)

    def _through(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        values = np.array(values, float)
        widths = (values[:, self.columns] - self.pivot) / self.width
        values[:, self.columns] = self.pivot + self.width * function(widths)
        return values


class Scaler(eqx.Module):
    """`(x − offset)/scale`, on the host and in float64, before any cast can lose digits.

    With a `warp`, that comes first.
    """

    offset: np.ndarray
    scale: np.ndarray
    given_shape: tuple[int, ...] = eqx.field(static=True)
    warp: Warp | None = None

    @classmethod
    def from_data(
        cls,
        values: np.ndarray,
        scaling: str | float = "standard",
        shape: tuple[int, ...] | None = None,
    ) -> Self:
        """`"standard"` gives each coordinate mean 0 and variance 1. `"shared"` does so with one
        offset and one scale for all coordinates, which suits images. `"size"` divides by the root
        mean square, and so keeps any symmetry. A number just divides. Samples are also reshaped to
        `shape`.
        """
        given_shape, shape = values.shape[1:], values.shape[1:] if shape is None else shape
        offset, scale = 0.0, 1.0 if isinstance(scaling, str) else float(scaling)
        if isinstance(scaling, str) and scaling != "none":
            require_choice(scaling, SCALINGS, "scaling")
            values = values.reshape(len(values), *shape).astype(np.result_type(values, np.float64))
            axis = 0 if scaling == "standard" else None
            offset = 0.0 if scaling == "size" else values.mean(axis)
            deviation = np.sqrt(np.mean(np.abs(values - offset) ** 2, axis))
            scale = np.where(deviation <= 1e-14 * np.abs(offset), 1.0, deviation)
        return cls(np.full(shape, offset), np.full(shape, scale), given_shape)

    def checked(self, values: Any) -> np.ndarray:
        """Samples along axis 0, given in this scaler's shape, the data's, or as flat rows."""
        values, shape = require_numbers(values, "X"), self.offset.shape
        if values.shape[1:] not in (shape, self.given_shape, (math.prod(shape),)):
            raise ValueError(
                f"The model takes an array of shape {('n', *self.given_shape)}, or n flat rows of "
                f"{math.prod(shape)} numbers; got shape {values.shape}."
            )
        return values

    def apply(self, values: Any) -> np.ndarray:
        """Scale such samples."""
        values = self.checked(values)
        values = values.reshape(len(values), *self.offset.shape)
        values = values if self.warp is None else self.warp.apply(values)
        return (values - self.offset) / self.scale

    def invert(self, values: Any) -> np.ndarray:
        values = np.asarray(values).reshape(len(values), *self.offset.shape)
        values = values * self.scale + self.offset
        return values if self.warp is None else self.warp.invert(values)
