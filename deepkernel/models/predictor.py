"""A trained model together with the scaling and labels of its data."""

import math
from typing import Any, Self

import equinox as eqx
import numpy as np

from ..checks import require_choice, require_numbers
from .prediction import predict

SCALINGS = ("shared", "standard", "none")


class Scaler(eqx.Module):
    """`(x − offset)/scale`, on the host and in float64, before any cast can lose digits."""

    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_data(cls, values: np.ndarray, scaling: str | float = "standard") -> Self:
        """`"standard"` gives each coordinate mean 0 and variance 1. `"shared"` does so with one
        offset and one scale for all coordinates, which suits images. A number just divides.
        """
        shape = values.shape[1:]
        if not isinstance(scaling, str):
            return cls(np.zeros(shape), np.full(shape, float(scaling)))
        require_choice(scaling, SCALINGS, "scaling")
        values = values.astype(np.result_type(values, np.float64))
        axis = 0 if scaling == "standard" else None
        offset, scale = (0.0, 1.0) if scaling == "none" else (values.mean(axis), values.std(axis))
        is_constant = scale <= 1e-14 * np.abs(offset)
        return cls(np.full(shape, offset), np.full(shape, np.where(is_constant, 1.0, scale)))

    def apply(self, values: Any) -> np.ndarray:
        """Scale samples along axis 0, given in their own shape or as flat rows."""
        values, shape = require_numbers(np.asarray(values), "X"), self.offset.shape
        if values.shape[1:] not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"The model takes samples of shape {shape}, or flat rows of {math.prod(shape)} "
                f"numbers; got an array of shape {values.shape}."
            )
        return (values.reshape(len(values), *shape) - self.offset) / self.scale

    def invert(self, values: Any) -> np.ndarray:
        return (
            np.asarray(values).reshape(len(values), *self.offset.shape) * self.scale + self.offset
        )


class Predictor(eqx.Module):
    """`model`, taking inputs and giving targets or labels as they stand in the data."""

    model: Any
    inputs: Scaler
    targets: Scaler | None = None
    labels: tuple[Any, ...] | None = eqx.field(static=True, default=None)

    def predict(self, X: Any) -> np.ndarray:
        outputs = np.asarray(predict(self.model, self.inputs.apply(X)))
        if self.labels is not None:
            return np.asarray(self.labels)[outputs.argmax(axis=-1)]
        return outputs if self.targets is None else self.targets.invert(outputs)
