"""The host's record of a run."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from .core import State
from .packing import unpacked
from .results import FitResult, TrainingDiverged
from .validation import EarlyStopping


@dataclass(frozen=True)
class Log:
    """Immutable, so that Ctrl-C cannot catch it half updated."""

    state: State
    stopping: EarlyStopping
    patience: int | None
    chunks: tuple[dict[str, np.ndarray], ...] = ()
    stop_reason: str | None = None  # once the run is over

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.stopping.checks_since_best >= self.patience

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
        return replace(self, stopping=self.stopping.scored(self.step, self.state, score))

    def history(self, first_chunk: int = 0) -> dict[str, np.ndarray]:
        return jax.tree.map(lambda *rows: np.concatenate(rows), *self.chunks[first_chunk:] or [{}])

    def result(self, reason: str) -> FitResult:
        scores = self.stopping.scores
        steps, values = np.array(list(scores)), np.array(list(scores.values()))
        validation = {"step": steps, "value": values} if scores else {}
        model = (self.state if self.patience is None else self.stopping.best).model
        return FitResult(model, self.history(), validation, unpacked(self.state), reason)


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
        "noise or ridge, or an iterative solver's max_passes."
    )
