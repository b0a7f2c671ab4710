"""What `fit` is given, checked."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ..checks import require_no_dates, require_numbers, require_unmasked
from .columns import Categories, column_for
from .encoding import Encoding, as_table
from .frames import Cells
from .rows import TrainingRows

_NO_LABELS = "nan", "<NA>", "inf", "-inf"
_AXES = 256  # that a wide sparse matrix keeps


class Arguments(NamedTuple):
    """Without the rows of weight zero."""

    table: Any
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    kept: np.ndarray  # among the given rows

    @classmethod
    def checked(cls, X: Any, y: np.ndarray, weights: Any, groups: Any) -> Self:
        table = as_table(X)
        if (shape := table.shape)[1] == 0:
            raise ValueError(
                f"X has 0 feature(s) (shape={np.shape(X)}) while a minimum of 1 is required."
            )
        validate_data(BaseEstimator(), X, skip_check_array=True)  # its names, before any training
        weights = np.ones(shape[0]) if weights is None else _weights(weights)
        groups = None if groups is None else np.asarray(groups)
        for name, values in {"y": y, "sample_weight": weights, "groups": groups}.items():
            if values is not None and values.shape[: 1 if name == "y" else None] != shape[:1]:
                raise ValueError(
                    f"{name} must have one entry for each of the {shape[0]} rows of X; got shape "
                    f"{values.shape}."
                )
        if len(kept := np.flatnonzero(weights)) < 2:
            raise ValueError(
                f"X has {len(kept)} sample(s) whose weight is not zero. Fitting needs two or more."
            )
        if groups is not None:
            groups = _numbered_groups(groups[kept])
        table = table if len(kept) == shape[0] else table[kept]
        return cls(table, y[kept], weights[kept], groups, kept)

    @property
    def names(self) -> tuple[str, ...] | None:
        return getattr(self.table, "names", None)

    def rows(self, y: np.ndarray, *, has_strays: bool) -> tuple[Encoding, TrainingRows]:
        encoding = Encoding.for_table(self.table, _leading_axes)
        data = encoding.codes(self.table), y, self.weights, self.groups
        categories = [at for at, x in enumerate(encoding.columns) if isinstance(x, Categories)]
        return encoding, TrainingRows.of(*data, has_strays=has_strays, categories=categories)


def _leading_axes(matrix: Any) -> np.ndarray:
    _, sizes, axes = randomized_svd(matrix, _AXES, random_state=0)
    return axes[sizes >= 1e-6 * sizes[0]].T  # the others are rounding


def _weights(weights: Any) -> np.ndarray:
    require_unmasked(weights, "sample_weight")
    weights = _floats(weights, "sample_weight")
    if (weights < 0).any():
        row = np.argwhere(weights < 0)[0, 0]
        raise ValueError(f"sample_weight must be zero or positive; row {row} has {weights[row]}.")
    return weights


def _numbered_groups(groups: np.ndarray) -> np.ndarray:
    cells = Cells(groups, "groups")
    numbers = Categories.of(cells).codes(cells).astype(int)
    if not numbers.any():
        raise ValueError("groups has one group, so none could be held out. Leave groups out.")
    return numbers


def numeric_targets(y: Any, estimator: BaseEstimator) -> np.ndarray:
    _require_given(y, estimator)
    require_no_dates(y, "y")
    if np.asarray(y).dtype.kind in "OU" and isinstance(
        column_for(cells := Cells(np.ravel(y), "y")), Categories
    ):
        raise ValueError(
            f"y holds labels, such as {str(cells.values[0])!r}. Use DeepRKHMClassifier."
        )
    return _floats(y, "y")


def _floats(values: Any, name: str) -> np.ndarray:
    options: Any = {"ensure_2d": False, "ensure_all_finite": False, "ensure_min_samples": 0}
    options |= {"dtype": float, "input_name": name}
    return require_numbers(check_array(values, **options), name)


def class_labels(y: Any, estimator: BaseEstimator) -> np.ndarray:
    _require_given(y, estimator)
    y = column_or_1d(y.to_numpy() if hasattr(y, "to_numpy") else y, warn=True)
    if y.dtype.kind in "Of":
        is_gap = [x is None or (not isinstance(x, str) and str(x) in _NO_LABELS) for x in y]
        if any(is_gap):
            raise ValueError(
                f"y has no label in row {is_gap.index(True)}, only NaN, inf or None. Drop the "
                "row, or fill it in."
            )
    return y


def class_indices(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    check_classification_targets(y)
    classes, indices = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y has one class, {y[0]}. A classifier needs rows of two or more.")
    if np.array(classes.tolist()).dtype.kind not in "biufU" or classes.dtype.kind in "Mm":
        raise ValueError(f"Labels must be text or numbers, not {classes.dtype}. Use astype(str).")
    return classes, indices


def _require_given(y: Any, estimator: BaseEstimator) -> None:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    require_unmasked(y, "y")
