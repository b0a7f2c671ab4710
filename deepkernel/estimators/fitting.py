"""The members of a blend, each fitted without some rows that it is then weighed on."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from ..models import DeepRKHM
from .blend import Estimates, ExactLayer, Member, outputs_and_views
from .crew import Crew, results
from .exact import exact_layer
from .kriging import LocalKriging
from .recipe import SMALL_DATA, Data, Recipe
from .relevance import stretch

_MOST_HELD = 2500
_TRUSTED_ROWS = 500  # held out, which tell when to stop
_PATIENCE = 4  # snapshots
_REMEMBERED_ROWS = 100_000
_SPACINGS_PER_LENGTHSCALE = 2.5


class Fitted(NamedTuple):
    members: tuple[Member, ...]
    exact: tuple[ExactLayer, ...]
    held_rows: np.ndarray
    estimates: Estimates  # at those rows, each from the rows outside its fold

    @property
    def is_correction(self) -> Float[np.ndarray, " terms"]:
        terms = self.estimates.means.shape[2]
        return np.isin(np.arange(terms), range(1, terms - len(self.exact)))


class _Run(NamedTuple):
    networks: list[DeepRKHM]  # as training went on
    losses: list[float]  # on its held-out rows


def fit_members(
    data: Data, sources: np.ndarray, folds: np.ndarray, recipe: Recipe, seed: int, crew: Crew
) -> Fitted:
    """For shuffled rows. `sources` has the table's column for each input."""
    fold_of = np.arange(recipe.members) % (folds.max() + 1)
    held = [np.flatnonzero(folds == fold)[:_MOST_HELD] for fold in fold_of]
    kept = [np.flatnonzero(folds != fold) if folds.any() else held[0] for fold in fold_of]
    seeds = np.random.default_rng(seed).integers(2**30, size=recipe.members).tolist()
    targets = data.y if data.log_shares is None else _standardized(data)
    ends: list[int] = []
    jobs = [(recipe, data, *own, ends, crew) for own in zip(kept, held, seeds, strict=True)]
    # While the first network compiles, the others could only wait for it.
    runs, exact = [crew.start(_run, *jobs[0])], []
    if len(folds) <= SMALL_DATA:
        whole = [np.flatnonzero(folds == fold) for fold in fold_of]
        own = sources if data.log_shares is None else None
        exact = [crew.start(exact_layer, data.X, targets, data.weights, own, whole)]
    runs += [crew.start(_run, *job) for job in jobs[1:]]
    fitted = [
        crew.start(_member, network, data, targets, rows, held_rows)
        for network, rows, held_rows in zip(_best(results(runs)), kept, held, strict=True)
    ]
    members, each = zip(*results(fitted), strict=True)
    estimates = jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float), *each)
    layers = results(exact)
    means = [np.concatenate([x[:_MOST_HELD] for x in parts]) for _, parts in layers]
    exact = tuple(layer for layer, _ in layers)
    return Fitted(members, exact, np.concatenate(held), estimates.with_means(means))


def _standardized(data: Data) -> np.ndarray:
    """Centered shares, with one scale for all classes."""
    centered = data.y - np.average(data.y, axis=0, weights=data.weights)
    return (centered / (centered.std() or 1)).astype(data.y.dtype)


def _run(
    recipe: Recipe,
    data: Data,
    kept: np.ndarray,
    held: np.ndarray,
    seed: int,
    ends: list[int],
    crew: Crew,
) -> _Run:
    """`ends` has the lengths of the runs that are over. No step beyond those could be chosen."""
    run, held_out, done = _Run([], []), data.on(held), 0

    def report(step: int, network: DeepRKHM | None) -> bool:
        nonlocal done
        crew.advance(step - done)
        done = step
        if network is not None:
            run.networks.append(network)
            run.losses.append(_loss(outputs_and_views(network, held_out.X)[0], held_out))
        stale = len(run.losses) - 1 - int(np.argmin(run.losses or [0]))
        is_over = crew.stopped.is_set() or len(run.losses) >= min(ends, default=np.inf)
        return is_over or (len(held) >= _TRUSTED_ROWS and stale >= _PATIENCE)

    recipe.train(data.on(kept), seed, report)
    ends.append(len(run.losses))
    crew.advance(recipe.steps - done)
    return run


def _loss(outputs: np.ndarray, data: Data) -> float:
    """For targets, not the squared error: a few far rows would decide when to stop."""
    if data.log_shares is None:
        by_row = np.abs(outputs - data.y).mean(axis=1) ** 1.5
    else:
        by_row = -(data.y * special.log_softmax(outputs + data.log_shares, axis=1)).sum(axis=1)
    return float(by_row @ data.weights)


def _best(runs: list[_Run]) -> list[DeepRKHM]:
    """All from one step, since the rows that one member holds out are too few to tell the best."""
    best = np.argmin([sum(losses) for losses in zip(*(run.losses for run in runs), strict=False)])
    return [run.networks[best] for run in runs]


def _member(
    network: DeepRKHM, data: Data, targets: np.ndarray, kept: np.ndarray, held: np.ndarray
) -> tuple[Member, Estimates]:
    """The member, and its estimates for the held-out rows. After those, it remembers them too."""
    kept = kept[:_REMEMBERED_ROWS]
    rows = np.concatenate([kept, held])
    member = Member(network, (), stretch=stretch(network, data.X[kept]))
    outputs, views = member.outputs_and_views(data.X[rows])
    if data.log_shares is not None:
        outputs = special.softmax(outputs + data.log_shares, axis=1).astype(outputs.dtype)
    fields = np.hstack([data.y[rows] - outputs, targets[rows]])
    weights = data.weights[rows].astype(outputs.dtype)

    def remembering(count: int, lengthscales: np.ndarray) -> Member:
        corrections = (
            LocalKriging(*jax.device_put((view[:count], fields[:count], scale, weights[:count])))
            for view, scale in zip(views, lengthscales.astype(outputs.dtype), strict=True)
        )
        return dataclasses.replace(member, corrections=tuple(corrections))

    # A lengthscale follows the distance from new rows to the nearest training rows.
    distances = remembering(len(kept), np.ones(len(views))).estimates(data.X[held[:128]]).distances
    lengthscales = np.maximum(_SPACINGS_PER_LENGTHSCALE * np.median(distances, axis=0), 1e-3)
    estimates = remembering(len(kept), lengthscales).estimates(data.X[held])
    return remembering(len(rows), lengthscales), estimates
