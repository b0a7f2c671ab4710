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
    as_samples,
    checked_samples,
    is_traced,
    require_count,
    require_no_dates,
    require_paired,
    working_dtype,
)
from ..programs import ONCE, Program, size_class
from ..sampling import round_keys, shuffled_indices, shuffled_on_host

_WINDOW_BYTES = 2**26
_MOST_PADDED = 8192  # rows; beyond, steps on the padding would cost more than compiling


class Whole(eqx.Module):
    """All rows at every step. Those of weight zero only fill them up to a size."""

    X: Array
    y: Array
    weights: Array | None = None

    def at(self, step: Array) -> tuple[Array, ...]:
        return (self.X, self.y) if self.weights is None else (self.X, self.y, self.weights)

    def drawn(self, first: Array, steps: int, batch_size: int, key: PRNGKeyArray) -> "Drawn":
        def rows_at(step: Array) -> Array:
            epoch, start = _place_of(step, len(self.X), batch_size)
            return shuffled_indices(_epoch_key(key, epoch), len(self.X), batch_size, start)

        return Drawn(self, jax.vmap(rows_at)(first + jnp.arange(steps)), first)


class Drawn(eqx.Module):
    """All rows, and which of them the steps from `first` on take."""

    whole: Whole
    rows: Int[Array, "steps batch"]
    first: Int[Array, ""]

    def at(self, step: Array) -> tuple[Array, ...]:
        rows = self.rows[jnp.minimum(step - self.first, len(self.rows) - 1)]
        return self.whole.X[rows], self.whole.y[rows]


class Window(eqx.Module):
    """The batches of the steps from `first` on, stacked."""

    X: Array
    y: Array
    first: Int[np.ndarray, ""]

    def at(self, step: Array) -> tuple[Array, ...]:
        index = jnp.minimum(step - self.first, len(self.X) - 1)
        return self.X[index], self.y[index]


Batches = Whole | Drawn | Window


def _place_of(step: Any, size: int, batch_size: int) -> tuple[Any, Any]:
    """The epoch, and the place in its shuffle. The rows that do not fill a batch are left out."""
    epoch, batch = divmod(step, size // batch_size)
    return epoch, batch * batch_size


def _epoch_key(key: PRNGKeyArray, epoch: Array) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.split(key)[0], epoch)


def _shuffles(key: PRNGKeyArray, epochs: Array) -> Array:
    return jax.vmap(lambda epoch: round_keys(_epoch_key(key, epoch)))(epochs)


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

    def whole(self, padded: bool = False) -> Whole:
        parts: Any = with_weightless_rows(*self.take()) if padded else self.take()
        placed: list[Any] = [part if is_traced(part) else jax.device_put(part) for part in parts]
        return Whole(*placed)


def with_weightless_rows(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both filled up to their size class with copies, and weights that leave those out."""
    X, y, places = np.asarray(X), np.asarray(y), np.arange(size_class(len(X)))
    return X[places % len(X)], y[places % len(X)], (places < len(X)).astype(X.real.dtype)


def _kept_on_device(given: Any, name: str) -> Any:
    checked = checked_samples(given, name)
    return given if isinstance(given, Array) else checked


def rows_per_step(batch_size: int | None, size: int) -> int | None:
    """None for all of them."""
    rows = size if batch_size is None else require_count(batch_size, "batch_size")
    return rows if rows < size else None


class Feed:
    """`fit`'s data. `rows` are all of it, or the first batch of an iterable.

    `check` raises if the model cannot train on the rows that it is given, so many at a time. A full
    batch that is `padded` grows to its size class, so that a few rows more compile nothing.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        batch_size: int | None,
        mesh: Mesh | None,
        check: Callable[[Rows, int], None],
        padded: bool = False,
    ) -> None:
        self.mesh, self.stream, self._padded = mesh, None, False
        self._position = 0  # of the stream, in batches
        self._digests = array.array("I", [0])  # of the batches before each step
        if y is None:
            stream = _equal_batches(_repeated(X, lambda rows: check(rows, len(rows.X))), batch_size)
            self.rows = next(stream)
            self.stream, self.batch_size = itertools.chain([self.rows], stream), len(self.rows.X)
        else:
            self.rows = Rows.checked(X, y)
            self.batch_size = rows_per_step(batch_size, len(self.rows.X))
            size = len(self.rows.X)
            self._padded = padded and size <= _MOST_PADDED
            check(self.rows, self.batch_size or (size_class(size) if self._padded else size))
        if devices.by_platform(cpu=True, accelerator=mesh is not None):  # else they are cut there
            self.rows = self.rows._replace(X=np.asarray(self.rows.X), y=np.asarray(self.rows.y))
        if mesh is not None and (self.batch_size or 0) % mesh.size:
            raise ValueError(
                f"A batch of {self.batch_size} rows cannot be shared by {mesh.size} devices. Make "
                f"batch_size a multiple of {mesh.size}."
            )

    def steps_per_window(self, wanted: int) -> int:
        if self.batch_size is None:
            return wanted
        batch_bytes = sum(part.nbytes for part in self.rows.take(slice(self.batch_size)))
        return max(1, min(wanted, _WINDOW_BYTES // batch_bytes))

    def windows(
        self, edges: list[int], length: int, key: PRNGKeyArray
    ) -> Iterator[tuple[Any, int]]:
        """What the steps between each two `edges` train on, with room for `length` steps, and the
        step at which it ends.
        """
        if self.batch_size is None:
            data = devices.replicate(self.rows.whole(self._padded), self.mesh)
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
        size, batch_size = len(self.rows.X), self.batch_size

        def draw(first: int) -> tuple[Array, np.ndarray]:
            epochs, starts = _place_of(first + np.arange(length, dtype=np.int32), size, batch_size)
            return Program(_shuffles, ONCE)(key, epochs), starts[:, None] + np.arange(batch_size)

        # Drawn a window early, so that the draw does not wait behind the steps on the device.
        drawn = zip(edges, map(draw, edges), strict=True)
        for (first, (shuffles, places)), (last, _) in itertools.pairwise(drawn):
            rows = shuffled_on_host(np.asarray(shuffles), size, places)
            yield self._window(self.rows, rows, first), last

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
