"""Sending steps to the devices, from the host."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from .. import devices
from .batches import Feed
from .core import State, advance, require_untraced

Outcome = tuple[State, dict[str, np.ndarray]]


class Dispatcher:
    """Runs one compiled loop of `length` steps over and over. States come and go unsharded."""

    def __init__(
        self,
        feed: Feed,
        objective: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        check_every: int,
    ) -> None:
        self.feed, self.check_every = feed, check_every
        self.objective, self.optimizer = objective, optimizer
        self.length = feed.steps_per_window(check_every)
        self._window: Any = None
        self._advance = functools.partial(
            advance,
            objective=devices.replicate(objective, feed.mesh),
            optimizer=optimizer,
            steps=self.length,
            mesh=feed.mesh,
        )

    def outcomes(self, state: State, last: int) -> Iterator[Outcome]:
        """The state and the terms after each dispatch up to step `last`. One ends at each check."""
        edges = [int(state.step)]
        while (step := edges[-1]) < last:
            to_check = self.check_every - step % self.check_every
            edges.append(min(step + min(self.length, to_check), last))
        windows = self.feed.windows(edges, self.length, state.key)
        state, upcoming = devices.replicate(state, self.feed.mesh), next(windows, None)
        while upcoming is not None:
            self._window, until = upcoming
            state, terms = self._advance(state, self._window, until=np.array(until, np.int32))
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
        return list(trial.outcomes(start, last))

    def one_more(self, state: State) -> Outcome:
        """A step on trial, on rows that are at hand."""
        until = np.array(int(state.step) + 1, np.int32)
        state = devices.replicate(state, self.feed.mesh)
        return self._fetched(*self._advance(state, self._window, until=until))

    def _fetched(self, state: State, terms: Any) -> Outcome:
        require_untraced((state, terms))
        state, terms = devices.local_copy((state, terms), self.feed.mesh)
        return state, jax.device_get(terms)
