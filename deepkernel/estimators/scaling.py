"""The scale of each input, as a Gaussian process finds it likeliest."""

import dataclasses
import operator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ..models import Scaler, Warp
from .exact import SMOOTH, Process
from .tails import LONE_SHARE, evening_warp

_TRIAL_ROWS = 400
_MOST_TRIALS = 32  # columns that are tried without their warp
_FARTHEST = 10  # standard deviations


def choose_scaler(X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"]) -> Scaler:
    """A scale for each input, after a warp of those with far values. Each choice gives way to
    another that makes `y` far likelier.

    The plain values suit a target that grows with them. One scale for all inputs suits those with
    one unit, such as pixels, where a scale for each blows up the rare ones.
    """
    trial, y, is_flag = X[:_TRIAL_ROWS], y[:_TRIAL_ROWS], np.isin(X, (-1, 0, 1)).all(axis=0)

    def standardizing(X: np.ndarray, warp: Warp | None) -> Scaler:
        scaler = _standardizing(X, warp)
        return dataclasses.replace(scaler, scale=np.where(is_flag, 1, scaler.scale))

    def cost(scaler: Scaler) -> float:
        inputs = training_inputs(scaler, trial, y.dtype)
        process = Process(SMOOTH, inputs, y, np.ones(len(y)), np.zeros(X.shape[1], int))
        # What a warp uncovers may be too fine for a long lengthscale to see.
        return min(process.cost(process.start(reach))[0] for reach in (2, 1))

    warp, margin = evening_warp(X), 0.01 * len(y)
    least = 0 if warp is None else cost(standardizing(trial, warp))
    for column in () if warp is None else warp.columns[:_MOST_TRIALS]:
        assert warp is not None
        others = warp.columns != column
        fewer = jax.tree.map(operator.itemgetter(others), warp) if others.any() else None
        if (plain := cost(standardizing(trial, fewer))) < least - margin:
            warp, least = fewer, plain
    own = standardizing(X, warp)
    if (~is_flag).sum() <= 16:  # few enough for training to find each one's scale
        return own
    deviation = np.sqrt(np.mean((own.scale * own.apply(X).std(axis=0))[~is_flag] ** 2)) or 1.0
    shared = dataclasses.replace(own, scale=np.where(is_flag, 1, deviation))
    return shared if cost(shared) < cost(own) - margin else own


def _standardizing(X: np.ndarray, warp: Warp | None) -> Scaler:
    if warp is None:
        return Scaler.from_data(X)
    X = warp.apply(X)
    # A logarithm still leaves the farthest cells too far to have a say in the scale.
    low, high = np.quantile(
        X[:, warp.columns], [LONE_SHARE, 1 - LONE_SHARE], axis=0, method="inverted_cdf"
    )
    margin = np.where(high > low, high - low, np.inf)
    X[:, warp.columns] = np.clip(X[:, warp.columns], low - margin, high + margin)
    return dataclasses.replace(Scaler.from_data(X), warp=warp)


def training_inputs(scaler: Scaler, X: np.ndarray, dtype: Any) -> np.ndarray:
    """Scaled, with the farthest warped cells drawn in, lest they spread a network's centers."""
    X = scaler.apply(X)
    if scaler.warp is not None:
        X[:, scaler.warp.columns] = np.clip(X[:, scaler.warp.columns], -_FARTHEST, _FARTHEST)
    return X.astype(dtype)
