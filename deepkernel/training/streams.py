"""A user's iterable of batches, checked and cut to one size."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..checks import (
    require_count,
    require_no_dates,
)
from .rows import Rows


def equal_batches(batches: Iterator[Rows], batch_size: int | None) -> Iterator[Rows]:
    """The rows of `batches` in their order, cut into one size, so that one step is compiled."""
    waiting: list[Rows] = []
    size = None if batch_size is None else require_count(batch_size, "batch_size")
    for rows in batches:
        waiting.append(rows)
        size = size or len(rows.X)
        if sum(len(rows.X) for rows in waiting) >= size:
            rows = joined(waiting)
            used = len(rows.X) - len(rows.X) % size
            for start in range(0, used, size):
                batch = rows.mapped(operator.itemgetter(slice(start, start + size)))
                if not np.any(batch.extras.get("weights", 1)):
                    raise ValueError("A batch's weights are all zero. Leave such rows out.")
                yield batch
            waiting = [rows.mapped(operator.itemgetter(slice(used, None))).mapped(np.copy)]


def repeated(batches: Any, check: Callable[[Rows], None]) -> Iterator[Rows]:
    if hasattr(batches, "shape") or not isinstance(batches, Iterable):
        raise TypeError("fit needs X and y, or one iterable of (X, y) batches.")
    count, shapes, names, low, high = 0, None, [], np.inf, -np.inf
    first_extras = {}
    while True:
        before = count
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise TypeError(
                    f"Without y, each item must be a pair (X, y) or a triple; got {batch!r:.80}."
                )
            for part, name in zip(batch, "Xy", strict=False):
                require_no_dates(part, f"Batch {count}'s {name}")
            copies = map(_copied, batch)  # a loader may reuse its buffer
            rows = Rows.checked(*copies, prefix=f"Batch {count}'s ")
            if count == 0:
                names = list(getattr(batch[0], "columns", ()))
            if list(getattr(batch[0], "columns", ())) != names:
                raise ValueError(
                    f"Batch {count} must have the first one's columns, in order: {names}."
                )
            shapes = shapes or (rows.X.shape[1:], rows.y.shape[1:])
            if (rows.X.shape[1:], rows.y.shape[1:]) != shapes:
                raise ValueError(
                    f"Batch {count} has shapes {rows.X.shape} and {rows.y.shape}, but the first "
                    f"one's samples have shapes {shapes[0]} and {shapes[1]}."
                )
            extras = {name: column.shape[1:] for name, column in rows.extras.items()}
            if (first_extras := extras if count == 0 else first_extras) != extras:
                raise ValueError(
                    f"Batch {count} has extras of shapes {extras} a row, but the first one's are "
                    f"{first_extras}."
                )
            if rows.y.real.min() < low or rows.y.real.max() > high:  # only then is a label new
                low, high = min(low, rows.y.real.min()), max(high, rows.y.real.max())
                check(rows)
            yield rows
            count += 1
        if count == before:
            raise ValueError(
                f"The iterator ran out after {count} batches. Lower steps, or pass an iterable "
                "that can start again, such as a list or a data loader."
            )


def _copied(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {name: _copied(column) for name, column in part.items()}
    return None if part is None else np.array(part, subok=True)


def joined(parts: list[Rows]) -> Rows:
    def widest(*dtypes: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))

    rows = parts[0].mapped(lambda *columns: np.concatenate(columns), *parts[1:])
    return rows._replace(dtypes=jax.tree.map(widest, *(part.dtypes for part in parts)))
