"""Rows that repeat one another. Fitted on one and tested on its copy, a model would seem exact."""

import numpy as np
from jaxtyping import Float, Int

_WIDEST_CELL = 1e-3  # standard deviations
_FEW_LEVELS, _ROWS_PER_LEVEL = 30, 8


def group_copies(X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"]) -> Int[np.ndarray, " n"]:
    """A number for each row, the same for copies, in order of first appearance.

    Inputs that take few values, such as categories, repeat by chance and will do so in new rows.
    There, only rows that also share a continuous target are copies.
    """
    inputs, targets = _near_groups(X), _numbered(y)
    pairs = _numbered(np.column_stack([inputs, targets]))
    is_noisy = pairs.max() > inputs.max()
    if not _are_levels(X, inputs, is_noisy):
        return inputs
    is_continuous = targets.max() >= 0.9 * pairs.max() > _FEW_LEVELS
    return pairs if is_noisy and is_continuous else np.arange(len(X))


def _near_groups(rows: np.ndarray) -> np.ndarray:
    """Rows that are equal, or as close as a round trip through float32 or text leaves them."""
    spread = rows.std(axis=0)
    width = min(_WIDEST_CELL, 0.01 * len(rows) ** (-1 / max(1, np.count_nonzero(spread))))
    cells = (rows - rows[0]) / (width * np.where(spread > 0, spread, 1))
    groups = np.arange(len(rows))
    for shift in (1 / 2, 1 / 6, 5 / 6):  # a pair that one grid splits shares a cell of the next
        groups = _numbered(np.floor(cells[first_rows(groups)] + shift))[groups]
    return groups


def _numbered(rows: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(rows + 0.0)  # −0 becomes 0
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def first_rows(groups: Int[np.ndarray, " n"]) -> Int[np.ndarray, " groups"]:
    return np.unique(groups, return_index=True)[1]


def group_means(values: Float[np.ndarray, "n k"], groups: Int[np.ndarray, " n"]) -> np.ndarray:
    """Exactly the value, where a group has only one."""
    first, counts = values[first_rows(groups)], np.bincount(groups)
    offsets = np.zeros(first.shape)
    np.add.at(offsets, groups, values - first[groups])
    return first + offsets / counts[:, None]


def _are_levels(rows: np.ndarray, groups: np.ndarray, is_noisy: bool) -> bool:
    """Whether the distinct rows are very few, or would also repeat with each column shuffled."""
    count = groups.max() + 1
    if count in (1, len(rows)):
        return bool(count == 1)
    is_few = count <= min(_FEW_LEVELS, len(rows) / _ROWS_PER_LEVEL)
    if is_few and (is_noisy or np.array_equal(rows, rows.round())):
        return True
    distinct, rng = rows[first_rows(groups)], np.random.default_rng(0)
    shuffles = range(max(1, 1000 // len(distinct)))
    by_chance = np.mean(
        [_repeated_share(_numbered(rng.permuted(distinct, axis=0))) for _ in shuffles]
    )
    # A full grid repeats about a third of its shuffled rows.
    return bool(by_chance >= min(_repeated_share(groups), 1 / 3) / 2)


def _repeated_share(groups: np.ndarray) -> float:
    return 1 - (groups.max() + 1) / len(groups)
