"""What tells one run from another. Functions cannot be compared, so what they do is."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..programs import Program
from ..serialization.structure import describe
from .core import update
from .dispatch import Dispatcher
from .log import Log

_FIRST_STEPS = 3
_SCHEDULE_POINTS = 512
_FAINT = 4  # updates
_BYTES_AT_ONCE = 2**24
_FORMAT_1_ROWS = 1024

# Relative differences that the rounding of another machine explains.
_AFTER_STEPS, _IN_A_VALUE, _IN_AN_ARRAY = 1e-2, 1e-3, 1e-4


def digest(arrays: Iterable[Any], *, sampled: bool = False) -> str:
    """Of every row, or as in format 1 of evenly spaced ones."""
    total = hashlib.sha256()
    for array in map(np.asarray, arrays):
        total.update(f"{array.shape}".encode())
        rows = array[:: len(array) // _FORMAT_1_ROWS + 1] if sampled else array
        stride = max(1, _BYTES_AT_ONCE // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), stride):
            total.update(rows[start : start + stride].tobytes())
    return total.hexdigest()


def sketch(tree: PyTree) -> dict[str, np.ndarray]:
    """Each array's norm and one projection of it, by path."""

    def two_numbers(array: Any) -> np.ndarray:
        values = np.nan_to_num(np.asarray(array).ravel().astype(complex), posinf=0, neginf=0)
        projection = np.real(values @ np.exp(1j * np.arange(len(values))))
        return np.array([np.linalg.norm(values), projection])

    arrays = describe(eqx.filter(tree, eqx.is_inexact_array))[1]
    return {path: two_numbers(a) for path, a in arrays.items() if eqx.is_inexact_array(a)}


def same_sketch(saved: dict[str, np.ndarray], now: dict[str, np.ndarray]) -> bool:
    """A path can move between formats, and a model of another shape fails the other checks."""
    paths = saved.keys() & now.keys()
    return all(np.abs(saved[p] - now[p]).max() <= _IN_AN_ARRAY * now[p][0] for p in paths)


def optimizer_responses(optimizer: Any, log: Log, steps: int) -> np.ndarray:
    """The sizes of its updates on made-up gradients: first in a row, and then with its counters set
    to steps across the whole run.
    """
    points = min(steps, _SCHEDULE_POINTS)
    counts = np.r_[np.full(2 * _FAINT + points, -1), np.linspace(0, steps - 1, points)]
    # No slope shows weight decay alone, a faint one Adam's epsilon, and varied ones the rest.
    slopes = np.r_[np.repeat([0, 1e-8], _FAINT), 10 ** (3 * np.sin(np.arange(2 * points)) - 1)]
    start = log.state.optimizer_state, log.state.params
    return np.asarray(_responses(optimizer, *start, counts.astype(np.int32), slopes))


@Program
def _responses(optimizer: Any, start: PyTree, like: PyTree, counts: Any, slopes: Any) -> Array:
    params = jax.tree.map(jnp.ones_like, like)

    def response(state: PyTree, case: tuple[Array, Array]) -> tuple[PyTree, Array]:
        count, slope = case

        def bowl(params: PyTree) -> Array:
            return slope * optax.tree.norm(params, squared=True) / 2

        def aged(leaf: Array) -> Array:
            is_counter = leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.signedinteger)
            return jnp.where(count < 0, leaf, count.astype(leaf.dtype)) if is_counter else leaf

        gradient = jax.tree.map(lambda leaf: slope.astype(leaf.dtype) * leaf, params)
        state = jax.tree.map(aged, state)
        updates, state = update(optimizer, state, params, bowl(params), gradient, bowl)
        return state, optax.tree.norm(updates)

    return jax.lax.scan(response, start, (counts, slopes))[1]


def same_responses(saved: np.ndarray, now: np.ndarray) -> bool:
    parts = (np.split(np.nan_to_num(values), [_FAINT, 2 * _FAINT]) for values in (saved, now))
    # Where a schedule nears zero, its own rounding is all that is left.
    return saved.shape == now.shape and all(
        np.allclose(before, after, rtol=_IN_AN_ARRAY, atol=1e-6 * after.max())
        for before, after in zip(*parts, strict=True)
    )


def first_steps(start: Log, dispatcher: Dispatcher, steps: int) -> np.ndarray:
    """How far the parameters move, and the objective's terms on the way."""
    outcomes = dispatcher.on_trial(start.state, min(steps, _FIRST_STEPS))
    log = functools.reduce(lambda log, outcome: log.recorded(*outcome), outcomes, start)
    moves = jax.tree.map(
        lambda a, b: np.linalg.norm(np.asarray(a) - np.asarray(b)),
        start.state.params,
        log.state.params,
    )
    values = [np.abs(row).sum() for _, row in sorted(log.history().items())]
    return np.array([np.linalg.norm(jax.tree.leaves(moves)), *values], float)


def same_first_steps(saved: np.ndarray, now: np.ndarray) -> bool:
    return saved.shape == now.shape and np.allclose(saved, now, rtol=_AFTER_STEPS, atol=0)


def retakes_last_step(log: Log, dispatcher: Dispatcher) -> bool:
    """Whether the objective's terms come out as recorded, on that step's parameters and rows."""
    if log.step == 0:
        return True
    before = dataclasses.replace(log.state, params=log.state._last_good, step=log.state.step - 1)
    _, terms = dispatcher.on_trial(before, log.step)[0]
    history = log.history()
    return history.keys() == terms.keys() and all(
        _is_among(row, row[-1], terms[name][0]) for name, row in history.items()
    )


def retakes_scores(log: Log, start: Log, score: Callable[[Any], float]) -> bool:
    """Whether the first, the best and the last model validate as recorded."""
    scores = {int(state.step): state for state in (log.stopping.best, log.state)}
    scores = {step: score(state.model) for step, state in scores.items() if step}
    saved, scores = log.stopping.scores, scores | start.stopping.scores
    recorded = np.array(list(saved.values()))
    return all(_is_among(recorded, saved[step], now) for step, now in scores.items())


def _is_among(series: np.ndarray, saved: Any, now: Any) -> bool:
    """A value that has fallen to nearly zero keeps the rounding errors of its larger past."""
    slack = 1e-5 * np.abs(np.nan_to_num(series.astype(complex), posinf=0, neginf=0)).max(initial=0)
    return np.allclose(now, saved, rtol=_IN_A_VALUE, atol=slack, equal_nan=True)
