"""Rows that repeat one another. Fitted on one and tested on its copy, a model would seem exact."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from ..models import Scaler

_FEW_LEVELS, _ROWS_PER_LEVEL = 30, 8
_PROBES, _NEIGHBORS = 500, 32
_LEAST_SHARE = 0.05  # of the rows; fewer near copies do not mislead the calibration
_MOST_DISAGREEMENT = 0.05  # of the targets' variance

Groups = Int[np.ndarray, " n"]  # a number for each row, in order of first appearance


def group_copies(X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"]) -> Groups:
    """Rows with one input, and rows with one target whose inputs all but agree.

    Inputs that take few values, such as categories, repeat by chance and will do so in new rows.
    There, only rows that also share a continuous target are copies.
    """
    groups, targets = _numbered(X), _numbered(y)
    pairs = _numbered(np.column_stack([groups, targets]))
    is_noisy = pairs.max() > groups.max()
    if _are_levels(X, groups, is_noisy):
        is_continuous = targets.max() >= 0.9 * pairs.max() > _FEW_LEVELS
        return pairs if is_noisy and is_continuous else np.arange(len(X))
    for find in (_with_one_column_changed, _nearly_equal):
        rows = first_rows(groups)
        groups = find(X[rows], y[rows])[groups]
    return groups


def first_rows(groups: Groups) -> Int[np.ndarray, " groups"]:
    return np.unique(groups, return_index=True)[1]


def group_means(values: Float[np.ndarray, "n k"], groups: Groups, weights: Any = 1) -> np.ndarray:
    """Exactly the value, where a group has only one."""
    first, weights = values[first_rows(groups)], np.broadcast_to(weights, len(groups))
    offsets = np.zeros(first.shape)
    np.add.at(offsets, groups, weights[:, None] * (values - first[groups]))
    return first + offsets / np.bincount(groups, weights)[:, None]


def _with_one_column_changed(X: np.ndarray, y: np.ndarray) -> Groups:
    """Such as a row's number, or the export that it came from."""
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in X.T])
    terms = ranks * np.random.default_rng(0).integers(2**62, size=X.shape[1])  # a hash: it wraps
    total = terms.sum(axis=1)
    for column in range(X.shape[1]):
        rest = total - terms[:, column]
        if np.count_nonzero(np.diff(np.sort(rest)) == 0) < _LEAST_SHARE * len(X):
            continue
        groups = _numbered(np.unique(rest, return_inverse=True)[1][:, None])
        if _disagreement(y, groups) == 0 and not _are_levels(
            np.delete(X, column, 1), groups, False
        ):
            return groups
    return np.arange(len(X))


def _nearly_equal(X: np.ndarray, y: np.ndarray) -> Groups:
    """Rounded or jittered copies: rows far nearer than neighbors are, with few rows in between."""
    points = Scaler.from_data(X).apply(X)
    search = NearestNeighbors(n_neighbors=min(_NEIGHBORS, len(X)), algorithm="brute").fit(points)
    distances = search.kneighbors(points[:: -(-len(X) // _PROBES)])[0]
    distances, spacing = distances[:, 1:], np.median(distances[:, -1])
    near = {share: (distances < share * spacing).sum() for share in (1e-4, 1e-3, 1e-2, 1e-1)}
    apart = [
        share
        for share, count in near.items()
        if (distances < 3 * share * spacing).sum() < 1.5 * count
        and (distances[:, 0] < share * spacing).mean() >= _LEAST_SHARE
    ]
    # The least radius that holds the copies, and failing that a lesser one that holds some.
    for share in sorted(apart, key=lambda share: near[share] < 0.9 * near[apart[-1]]):
        links = NearestNeighbors(radius=share * spacing).fit(points).radius_neighbors_graph()
        groups = _numbered(connected_components(links, directed=False)[1][:, None])
        # Only the nearest are one input whatever their targets say.
        if share < 1e-2 or _disagreement(y, groups) <= _MOST_DISAGREEMENT * y.var(axis=0).mean():
            return groups
    return np.arange(len(X))


def _disagreement(y: np.ndarray, groups: Groups) -> float:
    """The targets' variance within the groups."""
    squares = ((y - group_means(y, groups)[groups]) ** 2).mean(axis=1).sum()
    return squares / max(1, len(y) - groups.max() - 1)


def _are_levels(rows: np.ndarray, groups: Groups, is_noisy: bool) -> bool:
    """Whether the distinct rows are very few, or would also repeat with each column shuffled."""
    count = groups.max() + 1
    if count in (1, len(rows)):
        return bool(count == 1)
    is_few = count <= min(_FEW_LEVELS, len(rows) / _ROWS_PER_LEVEL)
    if is_few and (is_noisy or np.array_equal(rows, rows.round())):
        return True
    distinct, rng = rows[first_rows(groups)], np.random.default_rng(0)
    shuffled = (rng.permuted(distinct, axis=0) for _ in range(max(1, 1000 // len(distinct))))
    by_chance = np.mean([_repeated_share(_numbered(rows)) for rows in shuffled])
    # A full grid repeats about a third of its shuffled rows.
    return bool(by_chance >= min(_repeated_share(groups), 1 / 3) / 2)


def _repeated_share(groups: Groups) -> float:
    return 1 - (groups.max() + 1) / len(groups)


def sorted_rows(rows: np.ndarray) -> Int[np.ndarray, " n"]:
    """Each row's place among the distinct rows, which a change of units leaves as it is."""
    bits = np.ascontiguousarray(rows + 0.0, float).view(np.int64)  # −0 becomes 0
    rows = (bits ^ (bits >> 63 | np.int64(-(2**63)))).astype(">i8")  # as bytes, in order of value
    return np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)[1]


def _numbered(rows: np.ndarray) -> Groups:
    numbers = sorted_rows(rows)
    return np.argsort(np.argsort(first_rows(numbers)))[numbers]
