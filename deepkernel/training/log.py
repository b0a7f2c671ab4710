"""The host's record of a run."""

import math

import jax
import numpy as np

from .core import State
from .results import FitResult, TrainingDiverged


class Log:
    def __init__(self, state: State, patience: int | None) -> None:
        self.state, self.best, self.patience = state, state, patience
        self.chunks: list[dict[str, np.ndarray]] = []
        self.scores: dict[int, float] = {}

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def is_out_of_patience(self) -> bool:
        checks_since_best = sum(step > int(self.best.step) for step in self.scores)
        return self.patience is not None and checks_since_best >= self.patience

    def record(self, state: State, terms: dict[str, np.ndarray]) -> dict[str, float]:
        """Take in one dispatch and return its terms' means, or raise if it diverged."""
        taken = int(state.step) - self.step
        self.chunks.append({name: row[:taken] for name, row in terms.items()})
        self.state = state
        if state.diverged:
            cause = _cause({name: row[taken] for name, row in terms.items()}, self.step)
            message = f"Training diverged at step {self.step}: {cause}"
            raise TrainingDiverged(message, self.result("diverged"))
        return {name: float(row.mean()) for name, row in self.chunks[-1].items()}

    def validate(self, score: float) -> float:
        if score < self.scores.get(int(self.best.step), math.inf):
            self.best = self.state
        self.scores[self.step] = score
        return score

    def result(self, reason: str) -> FitResult:
        history = jax.tree.map(lambda *rows: np.concatenate(rows), *self.chunks or [{}])
        steps, values = np.array(list(self.scores)), np.array(list(self.scores.values()))
        validation = {"step": steps, "value": values} if self.scores else {}
        use_best = self.patience is not None
        model = (self.best if use_best else self.state).model
        return FitResult(model, history, validation, self.state, reason)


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
        "rate, clip the gradients or standardize the data."
    )
