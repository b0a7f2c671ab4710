"""A run on disk, from which it goes on as if it had never stopped."""

import dataclasses
import functools
import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..serialization import ModelFileError, load, save
from .core import State
from .dispatch import Dispatcher, Outcome
from .log import Log

_PROBED_STEPS = 3
_DIGESTED_ROWS = 1024
_CHANGING = ("params", "optimizer_state", "step", "_last_good")


class Checkpoint:
    """Only the run that wrote a file resumes from it: its settings must match, and so must its
    first steps. Those stand in for the objective and the optimizer, which cannot be compared.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        seconds: float,
        start: Log,
        dispatcher: Dispatcher,
        steps: int,
        validation: Any,
    ) -> None:
        self.path, self.seconds, self.start = Path(path), float(seconds), start
        state, feed = start.state, dispatcher.feed
        self.settings = {
            "steps": steps,
            "batch_size": feed.batch_size,
            "check_every": dispatcher.check_every,
            "patience": start.patience,
            "key": _digest([jax.random.key_data(state.key)]),
            "data set": _digest([feed.rows.X, feed.rows.y]),
            "validation set": _digest(validation or []),
        }
        self.first_steps = _summary(start, dispatcher.on_trial(state, min(steps, _PROBED_STEPS)))
        self.written_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written_at >= self.seconds

    def write(self, log: Log) -> None:
        if jax.process_index() == 0:
            content = {
                "checkpoint": self.settings,
                "first_steps": self.first_steps,
                "last": _arrays(log.state),
                "best": None if log.patience is None else _arrays(log.best),
                "history": log.history(),
                "scores": np.array(list(log.scores.items()), float),
                "stop_reason": log.stop_reason,
            }
            save(self.path, content)
        self.written_at = time.monotonic()

    def resume(self) -> Log:
        """The saved run, or the start if there is none."""
        start = self.start
        if not self.path.exists():
            self.write(start)  # a path that cannot be written fails now, not after hours
            return start
        saved = load(self.path)
        if not isinstance(saved, dict) or "checkpoint" not in saved:
            raise ModelFileError(f"{self.path} is not a checkpoint. Give checkpoint= its own path.")
        changed = [
            key for key, value in self.settings.items() if saved["checkpoint"].get(key) != value
        ]
        is_alike = _shapes(saved["last"]) == _shapes(_arrays(start.state))
        if changed or not is_alike or not _are_close(saved["first_steps"], self.first_steps):
            raise ValueError(
                f"{self.path} is from a run with another "
                f"{', '.join(changed) or 'starting model, objective or optimizer'}. Use another "
                "path, or delete the file to start again."
            )
        state = _restored(start.state, saved["last"])
        best = state if saved["best"] is None else _restored(start.state, saved["best"])
        scores = {int(step): float(score) for step, score in saved["scores"]}
        chunks = (saved["history"],) if saved["history"] else ()
        return Log(state, best, start.patience, chunks, scores, saved["stop_reason"])


def _summary(start: Log, outcomes: list[Outcome]) -> np.ndarray:
    """How far the parameters moved, and the objective's terms on the way."""
    log = functools.reduce(lambda log, outcome: log.recorded(*outcome), outcomes, start)
    moves = jax.tree.map(
        lambda a, b: np.linalg.norm(np.asarray(a) - np.asarray(b)),
        start.state.params,
        log.state.params,
    )
    values = [np.abs(row).sum() for _, row in sorted(log.history().items())]
    return np.array([np.linalg.norm(jax.tree.leaves(moves)), *values], float)


def _are_close(saved: np.ndarray, now: np.ndarray) -> bool:
    """Up to the rounding of another machine."""
    return saved.shape == now.shape and np.allclose(saved, now, rtol=1e-2, atol=0)


def _digest(arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(f"{array.shape}".encode())
        digest.update(array[:: len(array) // _DIGESTED_ROWS + 1].tobytes())
    return digest.hexdigest()


def _arrays(state: State) -> dict[str, list[Any]]:
    return {name.lstrip("_"): jax.tree.leaves(getattr(state, name)) for name in _CHANGING}


def _shapes(arrays: dict[str, list[Any]]) -> Any:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), arrays)


def _restored(like: State, arrays: dict[str, list[Any]]) -> State:
    parts = {
        name: jax.tree.unflatten(jax.tree.structure(getattr(like, name)), arrays[name.lstrip("_")])
        for name in _CHANGING
    }
    return dataclasses.replace(like, **parts)
