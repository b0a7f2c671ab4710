"""Sending steps to the devices, from the host."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from .. import devices
from .batches import Feed
from .core import State, advance, require_untraced
from .goal import Goal
from .optimizers import is_blind_to_shapes, shared
from .packing import Packed, packed_like, unpacked, unpacking

Outcome = tuple[State, dict[str, np.ndarray]]

_SHORTEST = 50  # steps in the loop of a shorter run, which then needs none of its own


class Dispatcher:
    """Runs one compiled loop of `length` steps over and over. States come out packed."""

    def __init__(
        self,
        feed: Feed,
        goal: Goal,
        optimizer: optax.GradientTransformation,
        check_every: int,
        steps: int,
    ) -> None:
        self.feed, self.check_every = feed, min(check_every, steps)
        self.objective, self.optimizer = goal.objective, optimizer
        self.length = feed.steps_per_window(min(check_every, max(steps, _SHORTEST)))
        self._window: Any = None
        self._packs_optimizer = is_blind_to_shapes(optimizer.update)
        optimizer = shared(optimizer) if self._packs_optimizer else unpacking(shared(optimizer))
        self._rules = devices.replicate((goal, optimizer), feed.mesh)

    def outcomes(self, state: State, last: int) -> Iterator[Outcome]:
        """The state and the terms after each dispatch up to step `last`. One ends at each check."""
        edges = [int(state.step)]
        while (step := edges[-1]) < last:
            to_check = self.check_every - step % self.check_every
            edges.append(min(step + min(self.length, to_check), last))
        windows = self.feed.windows(edges, self.length, state.key)
        state, upcoming = self._sent(state), next(windows, None)
        while upcoming is not None:
            self._window, until = upcoming
            state, terms = self._advance(state, until)
            try:
                upcoming = next(windows, None)  # read while the device works
            except Exception:
                yield self._fetched(state, terms)  # a bad batch does not cost the steps before it
                raise
            yield self._fetched(state, terms)

    def on_trial(self, start: State, last: int) -> list[Outcome]:
        """The steps up to `last`, without using up an iterable's batches."""
        trial = copy.copy(self)
        trial.feed = self.feed.fork(last)
        return [(unpacked(state), terms) for state, terms in trial.outcomes(start, last)]

    def one_more(self, state: State) -> Outcome:
        """A step on trial, on rows that are at hand."""
        return self._fetched(*self._advance(self._sent(state), int(state.step) + 1))

    def _advance(self, state: State, until: int) -> tuple[State, Any]:
        last = np.array(until, np.int32)
        return advance(state, self._window, *self._rules, self.length, last, self.feed.mesh)

    def _sent(self, state: State) -> State:
        params, last_good, moments = state.params, state._last_good, state.optimizer_state
        if not isinstance(params, Packed):
            state = dataclasses.replace(
                state,
                params=Packed.of(params),
                _last_good=Packed.of(last_good),
                optimizer_state=packed_like(params, moments) if self._packs_optimizer else moments,
            )
        return devices.replicate(state, self.feed.mesh)

    def _fetched(self, state: State, terms: Any) -> Outcome:
        require_untraced((state, terms))
        state, terms = devices.local_copy((state, terms), self.feed.mesh)
        return state, jax.device_get(terms)
