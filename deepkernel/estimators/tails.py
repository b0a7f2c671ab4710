"""Values far from the rest, which would set the scale for all of them."""

import math

import numpy as np
from jaxtyping import Bool, Float

from ..models import Warp

LONE_SHARE = 0.005  # of a column, at each end

_QUANTILES = 16
_LEAST_GAIN = 0.6  # in the log of the share of its range that a column's bulk takes
_FEWEST_ROWS = 20
_MOST_TYPOS, _MOST_CODES = 0.05, 0.4  # shares of the rows; a code is one value, repeated
_NEIGHBORS = 5


def evening_warp(X: Float[np.ndarray, "n d"]) -> Warp | None:
    """A warp for each column whose far values crowd the others together, if any column has such."""
    found = {index: _column_warp(column) for index, column in enumerate(X.T)}
    found = {index: warp for index, warp in found.items() if warp is not None}
    return Warp(np.array(list(found)), *np.array(list(found.values())).T.copy()) if found else None


def _column_warp(column: np.ndarray) -> tuple[float, float] | None:
    """The pivot and the width that spread the distinct values most evenly."""
    values = np.unique(column)
    if len(values) < 3:
        return None
    plain = _evenness(values / np.abs(values).max())
    if plain > -_LEAST_GAIN:
        return None
    # A few lone cells need no bend in the bulk: any logarithm brings them near enough.
    ends = int(LONE_SHARE * len(values))
    values = _evenly_ranked(values[ends : len(values) - ends], 2000)
    pivots = np.quantile(values, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1], method="nearest")
    candidates = [
        (pivot, width)
        for pivot in np.unique(pivots)
        for distances in [np.abs(values[values != pivot] - pivot)]
        for width in np.quantile(distances, [0.02, 0.1, 0.25, 0.5, 0.75, 0.9], method="lower")
    ]
    return max(candidates, key=lambda warp: _evenness(np.arcsinh((values - warp[0]) / warp[1])))


def _evenness(values: np.ndarray) -> float:
    """The entropy of sorted values, less that of uniform ones with their standard deviation."""
    gaps = np.diff(_evenly_ranked(values, _QUANTILES + 1))
    return float(np.log(len(gaps) * gaps / (math.sqrt(12) * values.std()) + 1e-300).mean())


def _evenly_ranked(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)]


def stray_targets(
    X: Float[np.ndarray, "n d"], y: Float[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """Targets that neither their own tail nor their neighbors explain, such as a typed 9999.

    Far ones are part of the function if they are many and varied, or lie near each other in the
    standardized inputs `X`. A run of nines never is.
    """
    is_far = np.abs(y - np.median(y)) > _end_of_tail(y)
    far = np.flatnonzero(is_far)
    if len(far) < 2:
        return is_far
    tried = far[:: -(-len(far) // 100)]
    has_company = []
    for row in tried:
        squares = ((X - X[row]) ** 2).sum(axis=1)
        squares[row] = np.inf
        has_company.append(is_far[np.argpartition(squares, _NEIGHBORS)[:_NEIGHBORS]].any())
    chance = 1 - (1 - (len(far) - 1) / (len(y) - 1)) ** _NEIGHBORS
    is_clustered = np.mean(has_company) > chance + 3 * math.sqrt(chance * (1 - chance) / len(tried))
    is_code = np.isin(np.abs(y), 10.0 ** np.arange(2, 12) - 1)
    return is_far & (is_code | ~is_clustered)


def _end_of_tail(y: np.ndarray) -> float:
    """The last distance from the median before a gap that a power law would not leave."""
    distances = np.abs(y - np.median(y))
    ranked = np.sort(distances[distances > 0])[::-1]
    logs, window = np.log(ranked), max(10, len(ranked) // 10)
    most = min(int(_MOST_CODES * len(y)), len(logs) - window - 1) if len(y) >= _FEWEST_ROWS else 0
    gaps = -np.diff(logs)[: max(most, 0)]
    for beyond in 1 + np.flatnonzero(gaps > math.log(3))[::-1]:
        # Hill's estimate of the tail's index. One top gap in a thousand is seven times as wide,
        # and lower gaps are narrower.
        index = np.mean(logs[beyond:][:window] - logs[beyond + window])
        is_few = beyond <= _MOST_TYPOS * len(y)
        is_coded = gaps[beyond - 1] > math.log(10) and len(np.unique(ranked[:beyond])) <= 3
        if gaps[beyond - 1] > 7 * index / math.sqrt(beyond) and (is_few or is_coded):
            return float(ranked[beyond])
    return math.inf
