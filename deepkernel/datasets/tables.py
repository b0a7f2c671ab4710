"""Users' tables: named columns, read by DuckDB, and cells that are never guessed at."""

import glob
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import duckdb
import numpy as np

Column = str | int
Decimal = Literal[".", ","]

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_LAYOUT_REMEDY = (
    "Every row needs as many cells as the header. If there is a title above that, set skip_rows."
)
_PANDAS_INDEX = "__index_level_"


@dataclass(frozen=True)
class Table:
    """Names match whatever their letter case and the spaces around them."""

    path: Path
    names: list[str]
    columns: list[np.ndarray]
    row_numbers: np.ndarray  # as messages give them
    decimal: Decimal = "."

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
        names, cells = _query(path, path, "read_parquet(?, hive_partitioning = false)")
        return cls(path, names, list(cells.T), 1 + np.arange(len(cells)))

    @classmethod
    def from_text(
        cls,
        path: Path,
        decimal: Decimal = ".",
        encoding: str = "utf-8",
        skip_rows: int = 0,
        drop_blank_rows: bool = True,
    ) -> Self:
        """A row of empty cells between others is dropped, or else is a row of missing values."""
        cells = _text_cells(path, encoding, skip_rows)
        is_filled = cells != ""
        rows = np.flatnonzero(is_filled.any(axis=1))
        if len(rows) < 2:
            raise ValueError(f"{path} needs a header and at least one row. {_LAYOUT_REMEDY}")
        if cells.shape[1] == 1 or not drop_blank_rows:
            rows = np.arange(rows[0], rows[-1] + 1)
        header, *_ = cells = cells[rows][:, is_filled.any(axis=0)]
        return cls(path, list(header), list(cells[1:].T), rows[1:] - rows[0], decimal)

    def names_of(self, columns: Sequence[Column]) -> list[str]:
        self._require_header([self.names[self._index(c)] for c in columns if isinstance(c, int)])
        return [self.names[self._index(column)] for column in columns]

    def names_besides(self, columns: Sequence[Column]) -> list[str]:
        taken = [self._index(column) for column in columns]
        names = [
            name
            for index, name in enumerate(self.names)
            if index not in taken and not name.startswith(_PANDAS_INDEX)
        ]
        if "" in names:
            raise ValueError(
                f"Column {self.names.index('') + 1} of {self.path} has no name. Name it, or list "
                f"the features. The columns are {self._listed}. {_LAYOUT_REMEDY}"
            )
        self._require_header(names)
        return names

    def _require_header(self, names: list[str]) -> None:
        """For columns taken by position, where a first row of data could pass for the header."""
        is_numbering = self.names == list(map(str, range(len(self.names))))
        if names and not is_numbering and all(np.isfinite(self._number(name)) for name in names):
            raise ValueError(
                f"The first row of {self.path} holds numbers. Add a header row or, if it is one, "
                "list the columns by name."
            )

    def numbers(self, columns: Sequence[Column]) -> np.ndarray:
        """A matrix of finite numbers."""
        if not columns:
            raise ValueError(f"{self.path} has no column left to use. It has {self._listed}.")
        indices = list(map(self._index, columns))
        if len(set(indices)) < len(indices):
            raise ValueError(
                f"{self.path} must have a column of its own for each of {list(columns)}. It has "
                f"{self._listed}."
            )
        return np.stack(list(map(self._numbers, indices)), axis=1)

    def labels(self, column: Column) -> np.ndarray:
        index = self._index(column)
        cells = self.columns[index]
        cells = cells.astype(str) if cells.dtype.kind in "OS" else cells
        self._refuse(
            index,
            np.isin(np.char.lower(cells.astype(str)), _MISSING),
            "which marks a missing label. Drop the row, or rename the class.",
        )
        return cells

    def _numbers(self, index: int) -> np.ndarray:
        cells = self.columns[index]
        values = cells if cells.dtype.kind in "biuf" else np.array(list(map(self._number, cells)))
        other = "." if self.decimal == "," else ","
        self._refuse(
            index,
            ~np.isfinite(values),
            "where a finite number is needed. Fill in missing values, and encode text as numbers. "
            f'If the decimal mark is "{other}", set decimal to that. Remove thousands separators.',
        )
        return values

    def _number(self, cell: Any) -> float:
        text = str(cell)
        if "_" in text or (self.decimal == "," and "." in text):
            return np.nan
        try:
            return float(text.replace(self.decimal, "."))
        except ValueError:
            return np.nan

    def _refuse(self, index: int, is_wrong: np.ndarray, reason: str) -> None:
        if is_wrong.any():
            row = int(is_wrong.argmax())
            cell = str(self.columns[index][row])
            raise ValueError(
                f"{self.path}, data row {self.row_numbers[row]}, column {self.names[index]!r} has "
                f"{repr(cell) if cell else 'an empty cell'}, {reason}"
            )

    def _index(self, column: Column) -> int:
        if isinstance(column, int):
            found = (
                [column % len(self.names)] if -len(self.names) <= column < len(self.names) else []
            )
        else:
            found = [index for index, name in enumerate(self.names) if name == column] or [
                index
                for index, name in enumerate(self.names)
                if name.casefold() == column.strip().casefold()
            ]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {column!r}. Rename them.")
        if not found:
            is_text = self.path.suffix.lower() not in (".npy", ".npz", ".parquet")
            remedy = _LAYOUT_REMEDY if is_text else "A config may give a position: -1 is the last."
            raise ValueError(
                f"{self.path} has no column {column!r}. It has {self._listed}. {remedy}"
            )
        return found[0]

    @property
    def _listed(self) -> str:
        return f"{', '.join(map(repr, self.names)):.300}"


def _text_cells(path: Path, encoding: str, skip_rows: int) -> np.ndarray:
    # The header is read as a row, since DuckDB would rename columns that share a name. Left to
    # choose what to skip, it would drop rows of data to make the rest fit.
    options = "header = false, all_varchar = true, comment = '', quote = '\"', escape = '\"'"
    options += ", hive_partitioning = false, sample_size = -1, skip = ?"
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "table.csv")
        try:
            text = path.read_text(encoding)  # DuckDB knows few encodings
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f'{path} is not {encoding} text ({error}). Set encoding, to "cp1252" for a '
                'Western CSV from Excel or to "utf-16" for its Unicode text.'
            ) from error
        plain.write_bytes(re.sub(r"(?m)^ +$", "", text).encode())
        cells = _query(path, plain, f"read_csv(?, {options})", skip_rows)[1]
    for row, line in enumerate(cells):
        for cell in (cell for cell in line if "\n" in cell):
            if max(map(cell.count, ",;\t|")) >= len(line) - 1:
                raise ValueError(
                    f"{path}, data row {row}, has a quoted cell that seems to swallow other rows: "
                    f"{cell!r:.80}. Remove the stray quote, or the line breaks in the cell."
                )
    return cells


def _query(path: Path, file: Path, source: str, *arguments: Any) -> tuple[list[str], np.ndarray]:
    """The column names, and each cell as stripped text. `file` holds what `path` does."""
    name = glob.escape(str(file.resolve(strict=True)))  # neither a pattern nor a URL
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            query = f"SELECT coalesce(trim(COLUMNS(*)::VARCHAR), '') FROM {source}"
            columns = database.execute(query, [name, *arguments]).fetchnumpy()
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].replace(name, str(path))
        remedy = "" if file is path else f" {_LAYOUT_REMEDY} Quotes must come in pairs."
        raise ValueError(f"{path} cannot be read as a table ({cause}).{remedy}") from error
    return list(columns), np.stack(list(columns.values()), axis=1)
