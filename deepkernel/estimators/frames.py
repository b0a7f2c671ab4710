"""A user's table as plain columns, whichever library holds it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import narwhals as nw
import numpy as np

from ..cells import Notation


@dataclasses.dataclass(frozen=True)
class Cells:
    """One column, and how to point at its cells in a message."""

    values: np.ndarray
    name: str
    is_category: bool = False  # as its owner declared
    notation: Notation = dataclasses.field(default_factory=Notation)
    place: Callable[[int], str] = "X, row {}".format
    remedy: str = 'fit with the dtype "category"'
    advice: Callable[[str], str] | None = None  # on how to read a cell as a number
    rows: Any = None  # the table's own, once some have been taken

    def __getitem__(self, rows: Any) -> Self:
        own = range(len(self.values)) if self.rows is None else self.rows
        taken = own[rows] if isinstance(rows, slice) else np.asarray(own)[rows]
        return dataclasses.replace(self, values=self.values[rows], rows=taken)

    def describe(self, row: int) -> str:
        place = self.place(row if self.rows is None else self.rows[row])
        return f"{place}, column {self.name!r} has {str(self.values[row])!r}"

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, and the number of each row's."""
        numbers: dict[Any, int] = {}
        cells = self.values.astype(str) if self.values.dtype.kind in "MmS" else self.values
        try:
            index = [numbers.setdefault(cell, len(numbers)) for cell in cells.tolist()]
        except TypeError as error:
            raise TypeError(
                f"Column {self.name!r} holds a collection ({error}). Each cell of this argument "
                "must be a string, a date or a number."
            ) from None
        return ["" if cell is None else str(cell).strip() for cell in numbers], np.array(index, int)


@dataclasses.dataclass(frozen=True)
class Frame:
    """`names` are None unless all are text."""

    columns: Sequence[Cells]
    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, X: Any, wanted: Sequence[str] | None = None) -> "Frame":
        """A data frame or a matrix. Of one with names, only the `wanted` columns, in that order."""
        if isinstance(X, Frame):
            return X
        table = nw.from_native(X, eager_only=True, pass_through=True)
        if not isinstance(table, nw.DataFrame):
            return cls([Cells(x, str(index)) for index, x in enumerate(_matrix(X).T)])
        is_named = all(isinstance(name, str) for name in table.columns)
        names = table.columns if wanted is None or not is_named else wanted
        if absent := [name for name in names if name not in table.columns]:
            raise ValueError(f"X has no column {absent[0]!r}. The model takes {wanted}.")
        columns = [
            Cells(series.to_numpy(), str(series.name), series.dtype in (nw.Categorical, nw.Enum))
            for series in map(table.get_column, names)
        ]
        return cls(columns, tuple(names) if is_named else None)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)

    def __len__(self) -> int:
        return len(self.columns[0].values) if self.columns else 0

    def __getitem__(self, rows: Any) -> "Frame":
        return Frame([cells[rows] for cells in self.columns], self.names)


def _matrix(X: Any) -> np.ndarray:
    """What lies under a mask is missing."""
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)
    matrix = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if matrix.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns; got shape {matrix.shape}. Reshape your data: "
            "X.reshape(-1, 1) is one column, and X.reshape(1, -1) is one row. Collect a lazy "
            "frame, and make a frame of records."
        )
    return matrix
