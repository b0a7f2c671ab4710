"""The rows that an estimator learns from, and which of them are held out together."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from ..models import Scaler
from .copies import first_rows, group_copies, group_means, sorted_rows
from .tails import evening_warp, stray_targets

_MOST_COUNTED = 2**21  # cells that whole weights are written out as
_ROWS_PER_LEVEL = 4  # more than the copies of a row that has a name
_LEAST_WEIGHT = 1e-12  # whose inverse is still a number in float32
_FOLDS, _ROWS_PER_FOLD = 10, 2500


class TrainingRows(NamedTuple):
    """One row for each input, so that copies are fitted once and held out together."""

    X: Float[np.ndarray, "n d"]  # one copy's codes, at random
    y: Float[np.ndarray, "n k"]  # the mean over the copies
    single_y: Float[np.ndarray, "n k"]  # one copy's, which is as noisy as a new row's
    weights: Float[np.ndarray, " n"]  # with mean 1
    groups: Int[np.ndarray, " n"] | None
    ignored: Int[np.ndarray, " strays"]  # of the given rows

    @classmethod
    def of(
        cls,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        *,
        has_strays: bool,
        categories: Sequence[int] = (),
    ) -> Self:
        """The same rows give the same result in any order, and as copies or as whole weights."""
        labels = np.zeros(len(X)) if groups is None else groups
        kinds = sorted_rows(np.column_stack([np.nan_to_num(X, nan=np.inf), y, labels]))
        weights = np.ones(len(X)) if weights is None else weights
        rows, weights = _counted(kinds, weights, _MOST_COUNTED // max(32, X.shape[1]))
        X, y, labels = X[rows], y[rows], labels[rows]
        even = _evened(X)
        copies = np.arange(len(X)) if _are_levels(X, categories) else group_copies(even, y)
        copies = copies if groups is None else sorted_rows(np.column_stack([copies, labels]))
        is_stray = _strays(even, y, copies) if has_strays else np.zeros(len(X), bool)
        ignored = np.flatnonzero(np.isin(kinds, kinds[rows[is_stray]]))
        kept = np.flatnonzero(~is_stray)
        copies, weights = np.unique(copies[kept], return_inverse=True)[1], weights[kept]
        race = np.argsort(np.random.default_rng(0).exponential(size=len(kept)) / weights)
        single, totals = kept[race[first_rows(copies[race])]], np.bincount(copies, weights)
        means, groups = group_means(y[kept], copies, weights), groups if groups is None else labels
        own = None if groups is None else groups[single]
        return cls(
            X[single],
            means,
            y[single],
            np.maximum(totals / totals.mean(), _LEAST_WEIGHT),
            own,
            ignored,
        )

    def taken(self, rows: np.ndarray) -> Self:
        return self._make([*(x if x is None else x[rows] for x in self[:-1]), self.ignored])

    def folds(self, least: int, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
        """Each row's. Whole groups are dealt out, or else rows in the order of their targets."""
        count = max(least, _FOLDS, len(self.X) // _ROWS_PER_FOLD)
        if self.groups is not None:
            groups = np.unique(self.groups, return_inverse=True)[1]
            return rng.permutation(groups.max() + 1)[groups] % count
        ranks = np.argsort(np.lexsort(self.y.T))
        count = min(count, len(ranks))
        # Anew for each round of the deal, lest one fold always get the largest target.
        rounds = rng.permuted(np.tile(np.arange(count), (-(-len(ranks) // count), 1)), axis=1)
        return rounds.ravel()[ranks]


def _counted(kinds: np.ndarray, weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows in the order of their kinds, and their weights. Whole weights count as copies.

    Not in a table that has copies of its own: had its weights been counts, it would have none.
    """
    totals, counts = np.bincount(kinds, weights), np.bincount(kinds)
    if counts.max() == 1 and np.all(totals % 1 == 0):
        counts = np.ceil(totals * min(1, most / totals.sum())).astype(int)
    counts //= np.gcd.reduce(counts)
    return first_rows(kinds).repeat(counts), (totals / totals.max() / counts).repeat(counts)


def _are_levels(X: np.ndarray, categories: Sequence[int]) -> bool:
    """Whether one category's levels make the rows, as a product does with its brand and price."""
    if not categories:
        return False
    distinct = sorted_rows(np.nan_to_num(X, nan=np.inf)).max() + 1
    are_common = X.shape[1] == 1 or len(X) >= _ROWS_PER_LEVEL * distinct
    return bool(are_common and any(len(np.unique(X[:, at])) == distinct for at in categories))


def _evened(X: np.ndarray) -> np.ndarray:
    """For comparing rows: gaps are filled, and far values drawn in."""
    X = X.copy()
    for column in X.T:
        if (is_gap := np.isnan(column)).any():
            column[is_gap] = 0 if is_gap.all() else np.nextafter(np.median(column[~is_gap]), np.inf)
    warp = evening_warp(X)
    return X if warp is None else warp.apply(X)


def _strays(X: np.ndarray, y: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Among distinct observations, since copies of a stray would keep each other company."""
    same = sorted_rows(np.column_stack([copies, y]))
    distinct = first_rows(same)
    points = Scaler.from_data(X[distinct]).apply(X[distinct])
    return np.any([stray_targets(points, column) for column in y[distinct].T], axis=0)[same]
