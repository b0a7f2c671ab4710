"""What `fit` hands to callbacks and to its caller."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import figures
from ..checks import NumericalError
from .core import State


@dataclass(frozen=True)
class Progress:
    """A run so far. `metrics` has each term's mean since the last check, and `"validation"`."""

    step: int
    model: Any
    metrics: dict[str, float]


@dataclass(frozen=True, repr=False)
class FitResult:
    """A finished run.

    Attributes:
        model: The last model, or with `patience` the one that validated best.
        history: One entry per step for `"objective"`, `"loss"` and each regularizer.
        validation: `"step"` and `"value"`, one entry per check; empty without validation data.
        state: The state after the last step, for `training.run` to go on from.
        stop_reason: `"finished"`, `"patience"`, `"callback"`, `"diverged"`, `"interrupted"`
            or `"error"`.
    """

    model: Any
    history: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]
    state: State
    stop_reason: str

    def __repr__(self) -> str:
        series = self.history | (
            {"validation": self.validation["value"]} if self.validation else {}
        )
        ends = [
            f"  {name}: {row[0]:.4g} → {row[-1]:.4g}"
            for name, row in series.items()
            if row.ndim == 1 and len(row)
        ]
        model, steps = type(self.model).__name__, int(self.state.step)
        return "\n".join([f"FitResult: {model}, {self.stop_reason} at step {steps:,}", *ends])

    def plot(self, axes: Any = None) -> Any:
        """Draw the history and the validation scores on Matplotlib axes, and return those."""
        return figures.history(self.history, self.validation, axes)


class _Stopped(BaseException):
    def __init__(self, reason: str, result: FitResult) -> None:
        super().__init__(reason, result)
        self.reason, self.result = reason, result

    def __str__(self) -> str:
        return f"{self.reason} This exception's result.model is the last good model."


class TrainingDiverged(_Stopped, NumericalError):
    """A step was not finite. `result` holds the run up to it."""


class TrainingInterrupted(_Stopped, KeyboardInterrupt):
    """Ctrl-C stopped the run. `result` holds the run up to the last check."""
