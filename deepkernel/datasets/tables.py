"""Users' tables: named columns, read by DuckDB, and cells that are never guessed at."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import duckdb
import numpy as np

from ..cells import Decimal, Notation, Thousands, missing_labels, readings, two_spellings
from .delimited import LAYOUT_REMEDY, connect, literal_name, read_cells

Column = str | int

# What pandas and readr call row names when they write them, or read them back.
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_.*|\.\.\.1", re.IGNORECASE)
_PLAIN = Notation()


@dataclass(frozen=True)
class Table:
    """Names match whatever their letter case and the spaces around them."""

    path: Path
    names: list[str]
    columns: list[np.ndarray]
    row_numbers: np.ndarray  # as messages give them
    lines: np.ndarray | None = None  # where each row starts, in a text file
    notation: Notation = _PLAIN

    @classmethod
    def from_array(cls, path: Path, array: np.ndarray) -> Self:
        """A structured array's fields, or a matrix's columns, named by their numbers."""
        if array.ndim != (1 if array.dtype.names else 2):
            raise ValueError(f"{path} must hold a table, but its array has shape {array.shape}.")
        names = list(array.dtype.names or map(str, range(array.shape[1])))
        columns = [array[name] for name in names] if array.dtype.names else list(array.T)
        return cls(path, names, columns, np.arange(len(array)))

    @classmethod
    def from_parquet(cls, path: Path) -> Self:
        name = literal_name(path)
        query = """
            SELECT coalesce(trim(COLUMNS(*)::VARCHAR), '')
            FROM read_parquet(?, hive_partitioning = false)"""
        try:
            with connect() as database:
                columns = database.execute(query, [name]).fetchnumpy()
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(name, str(path))
            raise ValueError(f"{path} cannot be read as a table ({cause}).") from error
        cells = np.stack(list(columns.values()))
        return cls(path, list(columns), list(cells), 1 + np.arange(cells.shape[1]))

    @classmethod
    def from_text(
        cls,
        path: Path,
        decimal: Decimal = ".",
        encoding: str = "utf-8",
        skip_rows: int = 0,
        drop_blank_rows: bool = True,
        separator: str | None = None,
        thousands: Thousands | None = None,
        needed: Sequence[Column] = (),
    ) -> Self:
        """A row of empty cells between others is dropped, or else is a row of missing values.

        With the last column in `needed`, all rows below the header may end in a separator.
        """
        notation = Notation(decimal, thousands)
        cells, lines = read_cells(
            path,
            encoding=encoding,
            skip_rows=skip_rows,
            separator=separator,
            numbers_hold_commas="," in (decimal, thousands),
            needed=needed,
        )
        is_filled = cells != ""
        rows = np.flatnonzero(is_filled.any(axis=1))
        if len(rows) < 2:
            raise ValueError(f"{path} needs a header and at least one row. {LAYOUT_REMEDY}")
        if cells.shape[1] == 1 or not drop_blank_rows:
            rows = np.arange(rows[0], rows[-1] + 1)
        cells = cells[rows][:, is_filled.any(axis=0)]
        header, columns = list(cells[0]), list(cells[1:].T)
        return cls(path, header, columns, rows[1:] - rows[0], lines[rows[1:]], notation)

    def names_of(self, columns: Sequence[Column]) -> list[str]:
        self._require_header([self.names[self._index(c)] for c in columns if isinstance(c, int)])
        return [self.names[self._index(column)] for column in columns]

    def names_besides(self, columns: Sequence[Column]) -> list[str]:
        """The other columns, without row names and empty columns."""
        taken = [self._index(column) for column in columns]
        names = [
            name
            for index, name in enumerate(self.names)
            if index not in taken and not self._is_passed_over(index)
        ]
        if "" in names:
            unnamed = self.names.index("", self._is_passed_over(0))
            raise ValueError(
                f"Column {unnamed + 1} of {self.path} has no name. Name it, or list the features. "
                f"The columns are {self._listed}. {LAYOUT_REMEDY}"
            )
        self._require_header(names)
        return names

    def _is_passed_over(self, index: int) -> bool:
        name, cells = self.names[index], self.columns[index]
        if index == 0 and not name:
            # Fractions are measurements that lack a name, not row names.
            return not (self.notation.numbers(cells.tolist()) % 1 > 0).any()
        return bool(_INDEX_NAME.fullmatch(name) or (cells.dtype == object and not cells.any()))

    def _require_header(self, names: list[str]) -> None:
        """For columns taken by position, where a first row of data could pass for the header."""
        is_numbering = self.names == list(map(str, range(len(self.names))))
        if names and not is_numbering and all(map(self.notation.is_value, names)):
            raise ValueError(
                f"The first row of {self.path} holds numbers. Add a header row or, if it is one, "
                "list the columns by name."
            )

    def cells(self, columns: Sequence[Column]) -> list[np.ndarray]:
        return [self.columns[index] for index in self._indices(columns)]

    def numbers(self, columns: Sequence[Column]) -> np.ndarray:
        """A matrix of finite numbers."""
        return np.stack(list(map(self._numbers, self._indices(columns))), axis=1)

    def where(self, row: int) -> str:
        return f"{self.path}, {self._place(row)}"

    def labels(self, column: Column) -> np.ndarray:
        index = self._index(column)
        cells = self.columns[index]
        cells = cells.astype(str) if cells.dtype.kind in "OS" else cells
        texts = cells.astype(str)
        distinct = list(dict.fromkeys(texts.tolist()))
        if missing := missing_labels(distinct, self.notation):
            raise ValueError(
                f"{self._describe(index, np.isin(texts, missing))}, which marks a missing label. "
                "Drop the row, or rename the class."
            )
        if cells.dtype.kind == "U" and (pair := two_spellings(distinct, self.notation)):
            first = int((texts == pair[0]).argmax())
            raise ValueError(
                f"{self._describe(index, texts == pair[1])}, and {self._place(first)}, has the "
                f"same label spelled {pair[0]!r}. Spell it one way or, if these are two "
                "classes, rename one."
            )
        return cells

    def _numbers(self, index: int) -> np.ndarray:
        cells = self.columns[index]
        is_numeric = cells.dtype.kind in "biuf"
        values = cells if is_numeric else self.notation.numbers(list(map(str, cells)))
        if (is_wrong := ~np.isfinite(values)).any():
            remedy = "Fill in missing values, and encode text as numbers."
            if self.lines is not None:
                remedy = readings(cell := cells[is_wrong.argmax()]) or remedy
                if re.search(r"\d[;\t|]-?\d", cell):
                    remedy = "If the cells are split in the wrong places, set separator."
                elif self.notation.thousands:
                    remedy += " A thousands separator must stand between groups of three digits."
            raise ValueError(
                f"{self._describe(index, is_wrong)}, where a finite number is needed. {remedy}"
            )
        return values

    def _describe(self, index: int, is_meant: np.ndarray) -> str:
        cell = str(self.columns[index][row := int(is_meant.argmax())])
        found = repr(cell) if cell else "an empty cell"
        return f"{self.where(row)}, column {self.names[index]!r} has {found}"

    def _place(self, row: int) -> str:
        line = "" if self.lines is None else f"line {self.lines[row]}, "
        return f"{line}data row {self.row_numbers[row]}"

    def _indices(self, columns: Sequence[Column]) -> list[int]:
        if not columns:
            raise ValueError(f"{self.path} has no column left to use. It has {self._listed}.")
        indices = list(map(self._index, columns))
        if len(set(indices)) < len(indices):
            raise ValueError(
                f"{self.path} must have a column of its own for each of {list(columns)}. It has "
                f"{self._listed}."
            )
        return indices

    def _index(self, column: Column) -> int:
        names, count = list(enumerate(self.names)), len(self.names)
        if isinstance(column, int):
            found = [column % count] if -count <= column < count else []
        elif not (found := [index for index, name in names if name == column]):
            found = [index for index, name in names if name.casefold() == column.strip().casefold()]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {column!r}. Rename them.")
        if not found:
            is_text = self.lines is not None
            remedy = LAYOUT_REMEDY if is_text else "A config may give a position: -1 is the last."
            raise ValueError(
                f"{self.path} has no column {column!r}. It has {self._listed}. {remedy}"
            )
        return found[0]

    @property
    def _listed(self) -> str:
        return f"{', '.join(map(repr, self.names)):.300}"
