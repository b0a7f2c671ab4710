"""Text files, split into cells by DuckDB, with every row held to the header's length."""

import glob
import gzip
import re
import tempfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

LAYOUT_REMEDY = (
    "If there is a title above the header, set skip_rows. If the cells are split in the wrong "
    "places, set separator."
)

# The header is read as a row, since DuckDB would rename columns that share a name. Left to choose
# what to skip, it would drop rows of data to make the rest fit.
_DIALECT = (
    "header = false, skip = 0, comment = '', quote = '\"', escape = '\"', all_varchar = true, "
    "hive_partitioning = false, parallel = false"
)
_QUOTED_CELL = r'(?<![^,;\t| ])"(?:[^"]|""){0,1000}"'
_SAMPLED_LINES = 1000


@dataclass(frozen=True)
class _Rows:
    """What DuckDB returns, down to the first row that it rejects."""

    separator: str
    cells: np.ndarray  # padded with empty ones, to more columns than the header has
    lengths: np.ndarray
    rejection: str | None  # DuckDB's name for the fault of the next row


def connect() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"autoinstall_known_extensions": False})


def literal_name(file: Path) -> str:
    """A name that DuckDB takes for neither a pattern nor a URL."""
    return glob.escape(str(file.resolve(strict=True)))


def read_cells(
    path: Path,
    *,
    encoding: str,
    skip_rows: int,
    separator: str | None,
    numbers_hold_commas: bool,
    needed: Collection[str | int],
) -> tuple[np.ndarray, np.ndarray]:
    """The stripped cells from the header down, and the line on which each row starts.

    Empty lines are left out, unless there is one column. `needed` has columns known to be filled.
    """
    whole = _decoded(path, encoding) + "\n"
    text = re.sub(r"\A[ \t,;|\n]*\n", "", whole.split("\n", skip_rows)[-1])
    if not text.strip():
        return np.empty((0, 0), object), np.empty(0, int)
    first_line = 1 + whole.count("\n", 0, len(whole) - len(text))
    # A space keeps DuckDB from passing over an empty line, so that lines can be counted. The one
    # added at the end comes back only if every quote is closed.
    text = re.sub(r"\n *(?=\n)", "\n ", text + "\n")
    if separator is None and path.name.lower().endswith((".tsv", ".tsv.gz")):
        separator = "\t"
    rows = _split(path, text, separator, numbers_hold_commas)
    lines = first_line + _line_offsets(rows.cells, line_count := text.count("\n"))
    if rows.rejection is None and lines[-1] < first_line + line_count:
        # The row with the open quote comes back cut short, or not at all.
        start, end = lines[-2:][[0, -1]]
        quotes = "".join(whole.split("\n")[start - 1 : end - 1]).count('"')
        raise _stray_quote(path, start if quotes % 2 else end)
    is_filled = (rows.cells != "").any(axis=1)
    width = int(rows.lengths[is_filled.argmax()]) if is_filled.any() else 0
    if is_filled.any():
        _require_header_length(path, rows, lines, is_filled, needed)
    if rows.rejection == "TOO MANY COLUMNS":
        raise _ragged(path, lines[-1], width + 1, width, rows.separator)
    if rows.rejection == "LINE SIZE OVER MAXIMUM":
        raise ValueError(
            f"{path}, line {lines[-1]}, starts a row of over 2 MB. Close its quote if one is open, "
            "or else save the table as Parquet."
        )
    if rows.rejection is not None:
        raise _stray_quote(path, lines[-1])
    is_empty_line = ~is_filled & (rows.lengths <= 1 + (rows.separator == " "))
    is_kept = ~is_empty_line | (width == 1)
    return rows.cells[is_kept, :width], lines[:-1][is_kept]


def _decoded(path: Path, encoding: str) -> str:
    try:
        # DuckDB knows few encodings.
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding=encoding
        ) as file:
            return str(file.read()).removeprefix("\ufeff")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Save it again.") from error
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f'{path} is not {encoding} text ({error}). Set encoding, to "cp1252" for a '
            'Western CSV from Excel or to "utf-16" for its Unicode text.'
        ) from error


def _split(path: Path, text: str, separator: str | None, numbers_hold_commas: bool) -> _Rows:
    header = next(re.finditer(rf"(?:{_QUOTED_CELL}|.)*", text)).group()
    with tempfile.TemporaryDirectory() as folder, connect() as database:
        if separator is None:
            separator = _sniffed(database, Path(folder), text, header, numbers_hold_commas)
        separator = "\t" if separator in ("tab", r"\t") else separator
        if len(separator) != 1 or separator in '"\r\n':
            raise ValueError(
                f'separator must be one character, such as ";", or "tab"; got {separator!r}.'
            )
        file = Path(folder, "table.csv")
        file.write_bytes(text.encode())
        try:
            return _read(database, file, separator, header.count(separator) + 2)
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(literal_name(file), str(path))
            raise ValueError(
                f"{path} cannot be read as a table ({cause}). Quotes must come in pairs. "
                f"{LAYOUT_REMEDY}"
            ) from error


def _sniffed(
    database: duckdb.DuckDBPyConnection,
    folder: Path,
    text: str,
    header: str,
    numbers_hold_commas: bool,
) -> str:
    """DuckDB's choice, from the first sample in which it finds several columns."""
    top = "\n".join(filter(str.strip, text.split("\n", _SAMPLED_LINES)[:-1]))
    samples = [(top, True), (header, False)]  # ragged rows can hide the separator
    if numbers_hold_commas:
        # No option takes the comma off DuckDB's list, so it first sees two rows without any.
        masked = re.sub(f"{_QUOTED_CELL}|,", "x", top)
        samples.insert(0, ("\n".join(masked.split("\n")[:2]), False))
    query = f"""
        SELECT Delimiter FROM sniff_csv(?, null_padding = ?, {_DIALECT}) WHERE len(Columns) > 1"""
    for index, (sample, allows_short_rows) in enumerate(samples):
        file = folder / f"sample{index}.csv"
        file.write_bytes(f"{sample}\n".encode())
        with suppress(duckdb.Error):
            if found := database.execute(query, [literal_name(file), allows_short_rows]).fetchone():
                return found[0]
    return "\x1f"  # the unit separator, which leaves the lines of a single column whole


def _read(database: duckdb.DuckDBPyConnection, file: Path, separator: str, width: int) -> _Rows:
    # DuckDB drops surplus cells that are empty, so it gets a column to spare. No unquoted cell is
    # a line break, so with that as nullstr, only padding is NULL.
    query = f"""
        SELECT trim(COLUMNS(*)) FROM read_csv(
            ?, delim = ?, columns = ?, nullstr = ?, allow_quoted_nulls = false,
            auto_detect = false, null_padding = true, store_rejects = true, {_DIALECT}
        )"""
    types = {f"cell{index}": "VARCHAR" for index in range(width)}
    columns = database.execute(query, [literal_name(file), separator, types, "\n"]).fetchnumpy()
    query = "SELECT line - 1, error_type FROM reject_errors ORDER BY line LIMIT 1"
    count, rejection = database.execute(query).fetchone() or (None, None)
    padded = np.ma.stack(list(columns.values()), axis=1)[:count]
    return _Rows(separator, padded.filled(""), np.asarray(padded.count(axis=1)), rejection)


def _line_offsets(cells: np.ndarray, line_count: int) -> np.ndarray:
    """How many lines lie above each row, and above the end."""
    spans = np.ones(len(cells), int)
    if len(cells) < line_count:
        spans += np.array(["".join(row).count("\n") for row in cells.tolist()], int)
    return np.concatenate([[0], spans.cumsum()])


def _require_header_length(
    path: Path, rows: _Rows, lines: np.ndarray, is_filled: np.ndarray, needed: Collection[str | int]
) -> None:
    header, *_ = filled = np.flatnonzero(is_filled)
    body, width = filled[1:], int(rows.lengths[header])
    for row in filled[np.diff(lines)[filled] > 1]:
        for cell in rows.cells[row]:
            if "\n" in cell and max(map(cell.count, ",;\t|" + rows.separator)) >= width - 1:
                raise ValueError(
                    f"{path}, line {lines[row]}, data row {np.searchsorted(filled, row)}, has a "
                    f"quoted cell that seems to swallow other rows: {cell!r:.80}. Remove the "
                    "stray quote, or the line breaks in the cell."
                )
    lengths = rows.lengths[body]
    # Some programs end every row but the header with a separator. A row that a stray separator
    # has pushed into an empty last column looks the same, so that column must be a needed one.
    last = {-1, rows.cells[header, width - 1].casefold()} - {""}
    if (
        any((c.strip().casefold() if isinstance(c, str) else c) in last for c in needed)
        and (lengths == width + 1).all()
        and (rows.cells[body, width] == "").all()
    ):
        return
    if (lengths != width).any():
        row = int(body[(lengths != width).argmax()])
        raise _ragged(path, lines[row], rows.lengths[row], width, rows.separator)


def _ragged(path: Path, line: int, length: int, width: int, separator: str) -> ValueError:
    found, remedy = (
        (f"only {length} of the header's {width} cells", "Add the cells that are missing.")
        if length < width
        else (
            f"more cells than the header's {width}",
            f"Put quotes around a cell that holds {separator!r}. If every row has a cell more, "
            "such as a row name or an empty one at the end, give the header an empty one there.",
        )
    )
    return ValueError(
        f"{path}, line {line}, has {found}, when split at {separator!r}. Every row needs as many "
        f"cells as the header. {remedy} {LAYOUT_REMEDY}"
    )


def _stray_quote(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}, has a quote that does not close at the end of its cell. Quotes "
        f"must come in pairs, and one inside a quoted cell is written twice. {LAYOUT_REMEDY}"
    )
