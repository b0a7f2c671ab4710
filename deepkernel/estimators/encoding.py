"""From a user's table to a matrix of numbers."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from ..printing import Printable
from .columns import Column, Examples, Numbers, column_for
from .frames import Frame

_MOST_DENSE = 1024  # columns of a sparse matrix
_MANY_ROWS = 100_000
_FLAGS = 8, 64  # for one column, at least and at most
_FLAG_CELLS = 2**26  # in all rows and columns together
_TARGET_AXES = 8

Codes = Float[np.ndarray, "n columns"]


class Encoding(Printable):
    """A wide sparse matrix is first projected on its leading singular vectors."""

    columns: tuple[Column, ...]
    projection: Float[np.ndarray, "given columns"] | None = None

    @classmethod
    def for_table(cls, table: Any, leading_axes: Callable[[Any], np.ndarray]) -> Self:
        """With each column's kind, for a `Frame` or a CSR matrix. It can read, until `fitted`."""
        projection = None
        if sparse.issparse(table) and _is_too_wide(*table.shape):
            projection = leading_axes(_finite(table)).astype(np.float32)
        frame = cls((), projection)._frame(table)
        return cls(tuple(map(column_for, frame.columns)), projection)

    @property
    def given_columns(self) -> int:
        return len(self.columns if self.projection is None else self.projection)

    def table(self, X: Any, names: tuple[str, ...] | None) -> Any:
        """`X` in a form whose rows can be sliced and read."""
        table = as_table(X, names)
        if table.shape[1] != self.given_columns:
            raise ValueError(f"The model takes {self.given_columns} columns; got {table.shape[1]}.")
        return table

    def codes(self, table: Any) -> Codes:
        pairs = zip(self.columns, self._frame(table).columns, strict=True)
        return np.column_stack([column.codes(cells) for column, cells in pairs])

    def features(self, table: Any) -> Float[np.ndarray, "n features"]:
        pairs = zip(self.columns, self.codes(table).T, strict=True)
        return _joined([column.features(codes) for column, codes in pairs])[0]

    def fitted(
        self, codes: Codes, y: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> tuple[Self, Float[np.ndarray, "n features"], Int[np.ndarray, " features"]]:
        """The encoding, the training rows' features, and the column that each comes from."""
        y = y - np.average(y, axis=0, weights=weights)
        sizes, axes = np.linalg.eigh(y.T @ y)
        y = y @ axes[:, sizes > 1e-9 * sizes[-1]][:, -_TARGET_AXES:]
        examples = Examples(y, weights, folds, int(np.clip(_FLAG_CELLS // codes.size, *_FLAGS)))
        pairs = zip(self.columns, codes.T, strict=True)
        columns, parts = zip(*(column.fitted(own, examples) for column, own in pairs), strict=True)
        return type(self)(columns, self.projection), *_joined(list(parts))

    def by_given_column(self, amounts: Float[np.ndarray, " columns"]) -> np.ndarray:
        amounts = self._for_all_columns(amounts)
        return amounts if self.projection is None else self.projection**2 @ amounts

    def where_complete(self, amounts: np.ndarray) -> Float[np.ndarray, " columns"]:
        """Those of the numeric columns that had no gap in training, and 0 for the others."""
        is_complete = [isinstance(x, Numbers) and not x.gaps for x in self.columns]
        return self._for_all_columns(amounts) * is_complete

    def _for_all_columns(self, amounts: np.ndarray) -> np.ndarray:
        """Unused columns at the end are the source of no feature, and so have no amount."""
        return np.pad(amounts, (0, len(self.columns) - len(amounts)))

    def _frame(self, table: Any) -> Frame:
        if self.projection is not None:
            return Frame.of(_finite(table) @ self.projection)
        return Frame.of(table.toarray() if sparse.issparse(table) else table)


def _is_too_wide(rows: int, columns: int) -> bool:
    return columns > (_MOST_DENSE if rows <= _MANY_ROWS else _MOST_DENSE // 4)


def _finite(table: Any) -> Any:
    """In a projection a gap counts as 0, like the cells that a sparse matrix leaves out."""
    if not sparse.issparse(table):
        table = np.column_stack([cells.values for cells in table.columns]).astype(float)
    table = sparse.csr_array(table, dtype=float, copy=True)
    if np.isinf(table.data).any():
        raise ValueError("X holds an infinite value. Correct it, or make it NaN.")
    np.nan_to_num(table.data, copy=False)
    return table


def as_table(X: Any, names: tuple[str, ...] | None = None) -> Any:
    return sparse.csr_array(X) if sparse.issparse(X) else Frame.of(X, names)


def _joined(parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    sources = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    if len(sources) == 0:
        raise ValueError(
            "No column holds numbers, dates or a value that repeats, so there is nothing to learn "
            "from. Turn free text into numbers, as with scikit-learn's TfidfVectorizer."
        )
    return np.hstack(parts), sources
