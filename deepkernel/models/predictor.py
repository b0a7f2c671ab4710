"""A trained model together with the scaling and labels of its data."""

import math
from typing import Any, Self

import equinox as eqx
import numpy as np

from ..checks import require_choice, require_numbers, require_type
from .prediction import predict

SCALINGS = ("shared", "standard", "none")


class Scaler(eqx.Module):
    """`(x − offset)/scale`, on the host and in float64, before any cast can lose digits."""

    offset: np.ndarray
    scale: np.ndarray
    given_shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def from_data(
        cls,
        values: np.ndarray,
        scaling: str | float = "standard",
        shape: tuple[int, ...] | None = None,
    ) -> Self:
        """`"standard"` gives each coordinate mean 0 and variance 1. `"shared"` does so with one
        offset and one scale for all coordinates, which suits images. A number just divides.
        Samples are also reshaped to `shape`.
        """
        given_shape, shape = values.shape[1:], values.shape[1:] if shape is None else shape
        offset, scale = 0.0, 1.0 if isinstance(scaling, str) else float(scaling)
        if isinstance(scaling, str) and scaling != "none":
            require_choice(scaling, SCALINGS, "scaling")
            values = values.reshape(len(values), *shape).astype(np.result_type(values, np.float64))
            axis = 0 if scaling == "standard" else None
            offset, deviation = values.mean(axis), values.std(axis)
            scale = np.where(deviation <= 1e-14 * np.abs(offset), 1.0, deviation)
        return cls(np.full(shape, offset), np.full(shape, scale), given_shape)

    def apply(self, values: Any) -> np.ndarray:
        """Scale samples along axis 0, given in this scaler's shape, the data's, or as flat rows."""
        values, shape = require_numbers(values, "X"), self.offset.shape
        if values.shape[1:] not in (shape, self.given_shape, (math.prod(shape),)):
            raise ValueError(
                f"The model takes an array of shape {('n', *self.given_shape)}, or n flat rows of "
                f"{math.prod(shape)} numbers; got shape {values.shape}."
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
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        for label in self.labels or ():
            require_type(
                label, str | int | float, "A label", "text or a number, which can be saved"
            )

    def scaled(self, X: Any) -> np.ndarray:
        """The inputs for `model`. A data frame's columns are matched by name."""
        if self.columns is not None and hasattr(X, "columns"):
            if absent := [name for name in self.columns if name not in X.columns]:
                raise ValueError(f"X has no column {absent[0]!r}. The model takes {self.columns}.")
            X = np.asarray(X[list(self.columns)], float)
        return self.inputs.apply(X)

    def predict(self, X: Any) -> np.ndarray:
        outputs = np.asarray(predict(self.model, self.scaled(X)))
        if self.labels is not None:
            return np.asarray(self.labels)[outputs.argmax(axis=-1)]
        return outputs if self.targets is None else self.targets.invert(outputs)
