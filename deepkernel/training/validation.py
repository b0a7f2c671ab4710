"""Scoring a model on held-out data, and keeping the best."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..checks import NumericalError
from ..losses import aligned_targets, is_built_in
from ..objective import Objective, require_keywords
from ..programs import Program
from ..protocol import as_model
from .goal import evaluate
from .rows import Rows, with_weightless_rows


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """The scores by step, and the first candidate that had the lowest."""

    best: Any = None
    best_step: int = 0
    scores: dict[int, float] = dataclasses.field(default_factory=dict)

    def scored(self, step: int, candidate: Any, score: float) -> Self:
        is_best = score < self.scores.get(self.best_step, math.inf)
        best = (candidate, step) if is_best else (self.best, self.best_step)
        return type(self)(*best, {**self.scores, step: score})

    @property
    def checks_since_best(self) -> int:
        return sum(step > self.best_step for step in self.scores)


def scorer(
    validation: Any, training: Rows, objective: Any, metric: Any, key: PRNGKeyArray
) -> Callable[[Any], float]:
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise TypeError(
            f"validation must be a pair (X, y), or that and its weights; got {validation!r:.80}."
        )
    held_out = Rows.checked(*validation, prefix="validation ").normalized("validation ")
    X, y, *more = batch = jax.device_put(held_out.take())
    extras = more[0] if more else {}
    if metric is None and isinstance(objective, Objective):
        metric = objective.loss
    if "weights" in training.extras and metric is getattr(objective, "loss", False):
        extras = {"weights": np.ones(len(X), X.real.dtype)} | extras  # a loss may require them
    if metric is not None and (extras or training.extras):
        require_keywords(metric, extras, "validation metric")

    def seen() -> tuple[Any, ...]:
        return training.take()

    def score(model: Any) -> float:
        chosen = as_model(model).default_metric if metric is None else metric
        try:
            own = as_model(model)._default_score(seen, batch) if metric is None else None
            if own is not None:
                return float(own)
            if chosen is None:
                return float(Program(evaluate)(objective, model, batch, key)[0])
            outputs = as_model(model)._predictor(seen)(X)
            if (
                is_built_in(chosen) and not extras
            ):  # another number of rows then seldom compiles it again
                return float(chosen(*jax.device_put(with_weightless_rows(outputs, y))))
            return float(chosen(outputs, aligned_targets(outputs, y), **extras))
        except NumericalError:
            return math.nan  # if the model is at fault, the next step says so and keeps the work

    return score
