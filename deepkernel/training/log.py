"""The host's record of a run."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np

from .core import State
from .results import FitResult, TrainingDiverged


@dataclass(frozen=True)
class Log:
    """Immutable, so that Ctrl-C cannot catch it half updated."""

    state: State
    best: State
    patience: int | None
    chunks: tuple[dict[str, np.ndarray], ...] = ()
    scores: dict[int, float] = field(default_factory=dict)
    stop_reason: str | None = None  # once the run is over

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def is_out_of_patience(self) -> bool:
        if self.patience is None:
            return False
        best = int(self.best.step)
        return sum(step > best for step in self.scores) >= self.patience

    def recorded(self, state: State, terms: dict[str, np.ndarray]) -> Self:
        """With one more dispatch, or an error if that diverged."""
        taken = int(state.step) - self.step
        chunk = {name: row[:taken] for name, row in terms.items()}
        log = replace(self, state=state, chunks=(*self.chunks, chunk))
        if state.diverged:
            cause = _cause({name: row[taken] for name, row in terms.items()}, log.step)
            message = f"Training diverged at step {log.step}: {cause}"
            raise TrainingDiverged(message, log.result("diverged"))
        return log

    def validated(self, score: float) -> Self:
        is_best = score < self.scores.get(int(self.best.step), math.inf)
        best = self.state if is_best else self.best
        return replace(self, best=best, scores={**self.scores, self.step: score})

    def history(self, first_chunk: int = 0) -> dict[str, np.ndarray]:
        return jax.tree.map(lambda *rows: np.concatenate(rows), *self.chunks[first_chunk:] or [{}])

    def result(self, reason: str) -> FitResult:
        steps, values = np.array(list(self.scores)), np.array(list(self.scores.values()))
        validation = {"step": steps, "value": values} if self.scores else {}
        model = (self.state if self.patience is None else self.best).model
        return FitResult(model, self.history(), validation, self.state, reason)


def _cause(terms: dict[str, np.ndarray], step: int) -> str:
    failed = [name for name in terms if name != "objective" and not np.isfinite(terms[name]).all()]
    if failed and "loss" not in failed:
        return (
            f"the term {failed[0]!r} is not finite. If its Gram matrix is too ill-conditioned, "
            "raise its ridge or eta, or subsample. Otherwise lower the learning rate."
        )
    if step == 0 and not failed:
        return (
            "the gradient or the update is not finite. A kernel that takes the square root of a "
            "distance, as jnp.linalg.norm does, has a NaN gradient where points coincide."
        )
    return (
        f"the {'loss' if failed else 'gradient or the update'} is not finite. Lower the learning "
        "rate, clip the gradients or standardize the data. For a closed-form model, raise a frozen "
        "noise or ridge."
    )
