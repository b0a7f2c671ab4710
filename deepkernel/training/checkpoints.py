"""A run on disk, from which it goes on as if it had never stopped."""

import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..parameters import compiled
from ..protocol import as_model
from ..serialization import ModelFileError, load, save
from ..serialization.structure import describe, filled
from . import identity
from .core import State
from .dispatch import Dispatcher
from .log import Log
from .packing import unpacked
from .rows import Rows
from .validation import EarlyStopping

_CHANGING = ("params", "optimizer_state", "step", "_last_good")


class Checkpoint:
    """Only the run that wrote a file resumes from it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        seconds: float,
        start: Log,
        dispatcher: Dispatcher,
        steps: int,
        validation: Any,
        score: Callable[[Any], float] | None,
    ) -> None:
        self.path, self.seconds, self.start = Path(path), float(seconds), start
        self.dispatcher, self.score = dispatcher, score
        state, feed = start.state, dispatcher.feed
        feed.keep_digests()
        held_out = jax.tree.leaves(Rows.checked(*validation).columns) if validation else []
        self.data = {"data set": jax.tree.leaves(feed.rows.columns), "validation set": held_out}
        self.settings = {
            "steps": steps,
            "batch_size": feed.batch_size,
            "check_every": dispatcher.check_every,
            "patience": start.patience,
            "key": identity.digest([jax.random.key_data(state.key)]),
            **{name: identity.digest(arrays) for name, arrays in self.data.items()},
        }
        self.first_steps = identity.first_steps(start, dispatcher, steps)
        self.probes = {
            "starting model": identity.sketch(state.model),
            "objective": identity.sketch(dispatcher.objective),
            "optimizer": identity.optimizer_responses(dispatcher.optimizer, start, steps),
        }
        self.written_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written_at >= self.seconds

    def write(self, log: Log) -> None:
        if jax.process_index() == 0:
            content = {
                "checkpoint": self.settings,
                "first_steps": self.first_steps,
                "probes": self.probes,
                "batches": self.dispatcher.feed.digest_until(log.step),
                "last": _arrays(log.state),
                "best": None if log.patience is None else _arrays(log.stopping.best),
                "history": log.history(),
                "scores": np.array(list(log.stopping.scores.items()), float),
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
        saved |= {name: _by_path(start.state, saved[name]) for name in ("last", "best")}
        self._refuse(self._changes_at_the_start(saved))
        state = _restored(start.state, saved["last"])
        best = state if saved["best"] is None else _restored(start.state, saved["best"])
        scores = {int(step): float(score) for step, score in saved["scores"]}
        chunks = (saved["history"],) if saved["history"] else ()
        stopping = EarlyStopping(best, int(best.step), scores)
        log = Log(state, stopping, start.patience, chunks, saved["stop_reason"])
        self._refuse(self._changes_on_the_way(saved, log))
        return log

    def _changes_at_the_start(self, saved: dict[str, Any]) -> list[str]:
        settings, probes = self.settings, saved.get("probes")
        if probes is None:  # format 1
            settings = settings | {
                name: identity.digest(arrays, sampled=True) for name, arrays in self.data.items()
            }
        changed = [key for key, value in settings.items() if saved["checkpoint"].get(key) != value]
        if probes is not None and "steps" not in changed:
            comparisons = {
                "starting model": identity.same_sketch,
                "objective": identity.same_sketch,
                "optimizer": identity.same_responses,
            }
            changed += [
                name
                for name, same in comparisons.items()
                if not same(probes[name], self.probes[name])
            ]
        is_alike = _shapes(saved["last"]) == _shapes(_arrays(self.start.state))
        is_same = identity.same_first_steps(saved["first_steps"], self.first_steps)
        if is_alike and (is_same or not self._can_retake(saved)):
            return changed
        return changed or ["starting model, objective or optimizer"]

    def _changes_on_the_way(self, saved: dict[str, Any], log: Log) -> list[str]:
        if not self._can_retake(saved):
            return []
        if "probes" not in saved:  # format 1, in which a later step may have raised the noise
            first = dataclasses.replace(log.stopping, best=self.start.state)
            log = dataclasses.replace(log, state=self.start.state, stopping=first)
        else:
            feed = self.dispatcher.feed
            feed.skip_to(max(log.step - 1, 0))
            is_retaken = identity.retakes_last_step(log, self.dispatcher)
            if feed.digest_until(log.step) != saved["batches"]:
                return ["data set"]
            if not is_retaken:
                return ["objective"]
        is_alike = self.score is None or identity.retakes_scores(log, self.start, self.score)
        return [] if is_alike else ["metric"]

    def _can_retake(self, saved: dict[str, Any]) -> bool:
        """Format 1 computed a closed form in float32, even where that gave other values."""
        model, feed = as_model(self.start.state.model), self.dispatcher.feed
        if "probes" in saved or not model.conditions_on_data:
            return True
        X = jnp.asarray(feed.rows.take(slice(feed.batch_size))[0])
        return bool(compiled(model._float32_suffices, X))

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise ValueError(
                f"{self.path} is from a run with another {', '.join(changes)}. Use another path, "
                "or delete the file to start again."
            )


def _changing(state: State) -> dict[str, Any]:
    return {name.lstrip("_"): getattr(state, name) for name in _CHANGING}


def _arrays(state: State) -> dict[str, Any]:
    return describe(unpacked(_changing(state)), whole=True)[1]


def _by_path(like: State, saved: dict[str, Any] | None) -> dict[str, Any] | None:
    """Formats 1 and 2 list each part's leaves. Lists of another length stay, and match nothing."""
    if saved is None or not isinstance(saved["step"], list):
        return saved
    leaves, structure = jax.tree.leaves(saved), jax.tree.structure(_changing(like))
    if len(leaves) != structure.num_leaves:
        return saved
    return describe(jax.tree.unflatten(structure, leaves), whole=True)[1]


def _shapes(arrays: dict[str, Any]) -> Any:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), arrays)


def _restored(like: State, arrays: dict[str, Any]) -> State:
    parts = filled(_changing(like), arrays, whole=True)
    return dataclasses.replace(like, **{name: parts[name.lstrip("_")] for name in _CHANGING})
