"""The rows that an estimator learns from."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from ..models import Scaler
from .copies import first_rows, group_copies, group_means
from .tails import evening_warp, stray_targets


class TrainingRows(NamedTuple):
    """One row for each input, so that copies are fitted once and held out together."""

    X: Float[np.ndarray, "n d"]  # one copy's, at random
    y: Float[np.ndarray, "n k"]  # the mean over the copies
    single_y: Float[np.ndarray, "n k"]  # one copy's, which is as noisy as a new row's
    ignored: Int[np.ndarray, " strays"]  # of the given rows

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, *, has_strays: bool) -> Self:
        warp = evening_warp(X)
        even = X if warp is None else warp.apply(X)
        groups, is_stray = group_copies(even, y), np.zeros(len(X), bool)
        if has_strays:
            # Among distinct observations, since copies of a stray would keep each other company.
            same = np.unique(np.column_stack([groups, y]), axis=0, return_inverse=True)[1].ravel()
            distinct = first_rows(same)
            points = Scaler.from_data(even[distinct]).apply(even[distinct])
            is_stray = np.any([stray_targets(points, column) for column in y[distinct].T], 0)[same]
        X, y = X[~is_stray], y[~is_stray]
        groups = np.unique(groups[~is_stray], return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(len(X))
        single = order[first_rows(groups[order])]
        return cls(X[single], group_means(y, groups), y[single], np.flatnonzero(is_stray))
