"""The rows that each step trains on, and how they reach the device."""

import array
import collections
import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray

from .. import devices
from ..checks import (
    as_inexact,
    as_samples,
    checked_samples,
    is_traced,
    require_count,
    require_no_dates,
    require_paired,
    working_dtype,
)
from ..sampling import shuffled_indices

_WINDOW_BYTES = 2**26


class Resident(eqx.Module):
    """All rows on the device, where each step draws its batch."""

    X: Array
    y: Array
    batch_size: int | None = eqx.field(static=True)

    def at(self, step: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        if self.batch_size is None:
            return self.X, self.y
        rows = _rows_at(step, key, len(self.X), self.batch_size)
        return self.X[rows], self.y[rows]


class Window(eqx.Module):
    """The batches of the steps from `first` on, stacked."""

    X: Array
    y: Array
    first: Int[np.ndarray, ""]

    def at(self, step: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        index = jnp.minimum(step - self.first, len(self.X) - 1)
        return self.X[index], self.y[index]


def _rows_at(step: Array, key: PRNGKeyArray, size: int, batch_size: int) -> Int[Array, " batch"]:
    """Each epoch is a new shuffle, less the rows that do not fill a batch."""
    epoch, position = jnp.divmod(step, size // batch_size)
    epoch_key = jax.random.fold_in(jax.random.split(key)[0], epoch)
    return shuffled_indices(epoch_key, size, batch_size, position * batch_size)


@eqx.filter_jit
def _window_rows(first: Any, key: PRNGKeyArray, size: int, batch_size: int, steps: int) -> Array:
    return jax.vmap(lambda step: _rows_at(step, key, size, batch_size))(first + jnp.arange(steps))


class Rows(NamedTuple):
    """Checked inputs and targets, where and as the caller holds them."""

    X: Any
    y: Any
    target_dtype: np.dtype

    @classmethod
    def checked(cls, X: Any, y: Any, prefix: str = "") -> "Rows":
        X = as_samples(X, "X") if is_traced(X) else _kept_on_device(X, f"{prefix}X")
        y = jnp.asarray(y) if is_traced(y) else _kept_on_device(y, f"{prefix}y")
        require_paired(X, y, prefix)
        # Small integers keep their kind, since an objective may index with them.
        is_index = y.dtype.kind in "biu" and (
            is_traced(y) or max(-int(np.asarray(y).min()), int(np.asarray(y).max())) < 2**24
        )
        dtype = jax.dtypes.canonicalize_dtype(y.dtype.type) if is_index else working_dtype(y.dtype)
        return cls(X, y, dtype)

    def take(self, rows: Any = slice(None)) -> tuple[Any, Any]:
        """Those rows, in the dtypes to compute in."""
        X = self.X[rows].astype(working_dtype(self.X.dtype), copy=False)
        return X, self.y[rows].astype(self.target_dtype, copy=False)

    def resident(self, batch_size: int | None) -> Resident:
        X, y = self.take()
        return Resident(as_inexact(X), jnp.asarray(y), _rows_per_step(batch_size, len(X)))


def _kept_on_device(given: Any, name: str) -> Any:
    checked = checked_samples(given, name)
    return given if isinstance(given, Array) else checked


def _rows_per_step(batch_size: int | None, size: int) -> int | None:
    """None for all of them."""
    rows = size if batch_size is None else require_count(batch_size, "batch_size")
    return rows if rows < size else None


class Feed:
    """`fit`'s data. `rows` are all of it, or the first batch of an iterable.

    `check` raises if the model cannot train on the rows that it is given.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        batch_size: int | None,
        mesh: Mesh | None,
        check: Callable[[Rows], None],
    ) -> None:
        self.mesh, self.stream = mesh, None
        self._position = 0  # of the stream, in batches
        self._digests = array.array("I", [0])  # of the batches before each step
        if y is None:
            stream = _equal_batches(_repeated(X, check), batch_size)
            self.rows = next(stream)
            self.stream, self.batch_size = itertools.chain([self.rows], stream), len(self.rows.X)
        else:
            self.rows = Rows.checked(X, y)
            self.batch_size = _rows_per_step(batch_size, len(self.rows.X))
            check(self.rows)
        is_whole = self.batch_size is None or isinstance(self.rows.X, Array)
        self.is_resident = self.stream is None and is_whole
        if not self.is_resident:
            self.rows = self.rows._replace(y=np.asarray(self.rows.y))
        if mesh is not None and (self.batch_size or 0) % mesh.size:
            raise ValueError(
                f"A batch of {self.batch_size} rows cannot be shared by {mesh.size} devices. Make "
                f"batch_size a multiple of {mesh.size}."
            )

    def steps_per_window(self, wanted: int) -> int:
        if self.is_resident:
            return wanted
        batch_bytes = sum(part.nbytes for part in self.rows.take(slice(self.batch_size)))
        return max(1, min(wanted, _WINDOW_BYTES // batch_bytes))

    def windows(
        self, edges: list[int], length: int, key: PRNGKeyArray
    ) -> Iterator[tuple[Any, int]]:
        """What the steps between each two `edges` train on, with room for `length` steps, and the
        step at which it ends.
        """
        if self.is_resident:
            data = devices.replicate(self.rows.resident(self.batch_size), self.mesh)
            return ((data, last) for last in edges[1:])
        if self.stream is None:
            return self._from_arrays(edges, length, key)
        self.skip_to(edges[0])
        return self._from_stream(self.stream, edges, length)

    def skip_to(self, step: int) -> None:
        if self.stream is not None:
            collections.deque(itertools.islice(self.stream, step - self._position), maxlen=0)
            self._position = step

    def keep_digests(self) -> None:
        """Checksum an iterable's batches as they pass."""

        def recorded(rows: Rows) -> Rows:
            self._digests.append(zlib.crc32(rows.X.tobytes() + rows.y.tobytes(), self._digests[-1]))
            return rows

        if self.stream is not None:
            self.stream = map(recorded, self.stream)

    def digest_until(self, step: int) -> int | None:
        return None if self.stream is None else self._digests[step]

    def fork(self, last: int) -> Self:
        """A feed of the same batches, up to step `last`."""
        other = copy.copy(self)
        if self.stream is not None:
            batches = list(itertools.islice(self.stream, last - self._position))
            self.stream, other.stream = itertools.chain(batches, self.stream), iter(batches)
        return other

    def _from_arrays(self, edges: list[int], length: int, key: PRNGKeyArray) -> Iterator[Any]:
        assert self.batch_size is not None
        sizes = len(self.rows.X), self.batch_size, length
        drawn = (_window_rows(np.array(first, np.int32), key, *sizes) for first in edges)
        # Drawn a window early, so that the draw does not wait behind the steps on the device.
        for (first, rows), (last, _) in itertools.pairwise(zip(edges, drawn, strict=True)):
            yield self._window(self.rows, np.asarray(rows), first), last

    def _from_stream(self, stream: Iterator[Rows], edges: list[int], length: int) -> Iterator[Any]:
        for first, last in itertools.pairwise(edges):
            batches: list[Rows] = []
            try:
                batches.extend(itertools.islice(stream, last - first))
            except Exception:
                if batches:  # those before the bad one still train
                    yield self._stacked(batches, length, first), first + len(batches)
                raise
            yield self._stacked(batches, length, first), last

    def _stacked(self, batches: list[Rows], length: int, first: int) -> Window:
        rows = _joined(batches)
        indices = np.arange(length * len(batches[0].X)).reshape(length, -1) % len(rows.X)
        return self._window(rows, indices, first)

    def _window(self, rows: Rows, indices: np.ndarray, first: int) -> Window:
        def stacked(column: np.ndarray, dtype: np.dtype) -> Array:
            def read(part: slice) -> np.ndarray:
                return column[indices[:, part]].astype(dtype, copy=False)

            return devices.distribute(read, (*indices.shape, *column.shape[1:]), 1, self.mesh)

        X, y = stacked(rows.X, working_dtype(rows.X.dtype)), stacked(rows.y, rows.target_dtype)
        return Window(X, y, np.array(first, np.int32))


def _equal_batches(batches: Iterator[Rows], batch_size: int | None) -> Iterator[Rows]:
    """The rows of `batches` in their order, cut into one size, so that one step is compiled."""
    waiting: list[Rows] = []
    size = None if batch_size is None else require_count(batch_size, "batch_size")
    for rows in batches:
        waiting.append(rows)
        size = size or len(rows.X)
        if sum(len(rows.X) for rows in waiting) >= size:
            X, y, dtype = _joined(waiting)
            used = len(X) - len(X) % size
            for start in range(0, used, size):
                yield Rows(X[start : start + size], y[start : start + size], dtype)
            waiting = [Rows(X[used:].copy(), y[used:].copy(), dtype)]


def _repeated(batches: Any, check: Callable[[Rows], None]) -> Iterator[Rows]:
    if hasattr(batches, "shape") or not isinstance(batches, Iterable):
        raise TypeError("fit needs X and y, or one iterable of (X, y) batches.")
    count, shapes, names, low, high = 0, None, [], np.inf, -np.inf
    while True:
        before = count
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise TypeError(f"Without y, each item must be a pair (X, y); got {batch!r:.80}.")
            for part, name in zip(batch, "Xy", strict=True):
                require_no_dates(part, f"Batch {count}'s {name}")
            copies = (np.array(part, subok=True) for part in batch)  # a loader may reuse its buffer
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


def _joined(parts: list[Rows]) -> Rows:
    X, y, dtypes = zip(*parts, strict=True)
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))
    return Rows(np.concatenate(X), np.concatenate(y), dtype)
