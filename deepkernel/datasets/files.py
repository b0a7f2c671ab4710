"""Users' own files, by their endings."""

import csv
import io
import itertools
import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..atomic import replacing
from ..checks import require_choice
from .tables import Table

_ENDINGS = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".npy", ".npz")
_FORMULA = re.compile(r"(?![+-]?\d+([.,]\d*)?\Z)\s*[=+\-@]")


def read_table(path: Path, **text_options: Any) -> Table:
    """Any file but a `.npz`, which holds arrays and no one table."""
    ending = path.suffix.lower()
    require_choice(ending, _ENDINGS, f"The ending of {path}")
    if ending == ".npy":
        return Table.from_array(path, read_array(path, ""))
    if ending == ".parquet":
        return Table.from_parquet(path)
    return Table.from_text(path, **text_options)


def read_array(path: Path, name: str) -> np.ndarray:
    """The array in a `.npy` file, or the one called `name` in a `.npz` file."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if name in loaded:
                return loaded[name]
            names = ", ".join(loaded.files)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a whole .npy or .npz file of plain arrays. Write it with numpy.save "
            "or numpy.savez, without object arrays."
        ) from error
    raise ValueError(f"{path} has no array named {name!r}. It has: {names}.")


def write_predictions(
    path: Path, predictions: np.ndarray, more: Mapping[str, np.ndarray] | None = None
) -> None:
    """A `.npy` array, or a `.csv` table with one row for each prediction and `more` columns."""
    if path.suffix.lower() == ".npy":
        with replacing(path) as file:
            np.save(file, predictions)
        return
    parts = {"prediction": predictions, **(more or {})}
    names = [
        "_".join([name, *map(str, index)])
        for name, part in parts.items()
        for index in np.ndindex(part.shape[1:])
    ]
    cells = (part.reshape(len(part), math.prod(part.shape[1:])).tolist() for part in parts.values())
    rows = [map(_inert, itertools.chain(*row)) for row in zip(*cells, strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows([names, *rows])
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a label such as =A1, and shows it as text after an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
