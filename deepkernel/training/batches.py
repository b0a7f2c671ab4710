"""The rows that each step trains on, and how they reach the device."""

import array
import collections
import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    on_host,
    require_count,
    require_no_dates,
    require_paired,
    require_type,
    working_dtype,
)
from ..programs import ONCE, Program, size_class
from ..sampling import round_keys, shuffled_indices, shuffled_on_host

_WINDOW_BYTES = 2**26
_MOST_PADDED = 8192  # rows; beyond, steps on the padding would cost more than compiling


Extras = dict[str, Any]  # further arrays with an entry for each row, by the loss's keywords


def _batch(X: Any, y: Any, extras: Extras) -> tuple[Any, ...]:
    return (X, y, extras) if extras else (X, y)


class Whole(eqx.Module):
    """All rows at every step: a batch, whose rows of weight zero may only fill it up to a size."""

    batch: tuple[Any, ...]

    @property
    def X(self) -> Array:
        return self.batch[0]

    def at(self, step: Array) -> tuple[Any, ...]:
        return self.batch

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
        return jax.tree.map(lambda column: column[rows], self.whole.batch)


class Window(eqx.Module):
    """The batches of the steps from `first` on, stacked."""

    batches: tuple[Any, ...]
    first: Int[np.ndarray, ""]

    def at(self, step: Array) -> tuple[Array, ...]:
        index = jnp.minimum(step - self.first, len(self.batches[0]) - 1)
        return jax.tree.map(lambda column: column[index], self.batches)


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
    """Checked inputs, targets and extras, where and as the caller holds them."""

    X: Any
    y: Any
    extras: Extras
    dtypes: tuple[Any, ...]  # to compute in, laid out as a batch

    @classmethod
    def checked(cls, X: Any, y: Any, extras: Any = None, *, prefix: str = "") -> "Rows":
        """`extras` are a dict, or the weights."""
        X = as_samples(X, "X") if is_traced(X) else _kept_on_device(X, f"{prefix}X")
        y = _column(y, f"{prefix}y")
        require_paired(X, y, prefix)
        given = extras if isinstance(extras, Mapping) else {"weights": extras}
        extras = {name: _column(x, prefix + name) for name, x in given.items() if x is not None}
        for name, column in extras.items():
            if len(column) != len(X) or (name == "weights" and column.ndim > 1):
                raise ValueError(
                    f"{prefix}{name} must have one entry for each of the {len(X)} rows; got shape "
                    f"{column.shape}."
                )
        if (weights := on_host(extras.get("weights", 0))) is not None and (weights < 0).any():
            row = np.argmax(weights < 0)
            raise ValueError(
                f"{prefix}weights must be zero or positive; row {row} has {weights[row]}."
            )
        dtypes = working_dtype(X.dtype), _kept_dtype(y), jax.tree.map(_kept_dtype, extras)
        return cls(X, y, extras, _batch(*dtypes))

    @classmethod
    def weighted(cls, X: Any, y: Any, weights: Any, extras: Any, prefix: str = "") -> "Rows":
        """A whole data set, with its weights scaled to a mean of 1."""
        require_type(
            extras, Mapping | None, "extras", 'a dict of arrays, such as {"limit": limits}'
        )
        if weights is not None and "weights" in (extras or ()):
            raise ValueError('sample_weight is the extra "weights". Give only one of them.')
        rows = cls.checked(X, y, {"weights": weights, **(extras or {})}, prefix=prefix)
        if (weights := rows.extras.get("weights")) is None:
            return rows
        if not is_traced(weights) and not (weights := np.asarray(weights, float)).any():
            raise ValueError(
                f"The {prefix}weights are all zero, which leaves no row to learn from."
            )
        extras = rows.extras | {"weights": weights / weights.mean()}
        return rows._replace(
            extras=extras, dtypes=(*rows.dtypes[:2], jax.tree.map(_kept_dtype, extras))
        )

    @property
    def columns(self) -> tuple[Any, ...]:
        return _batch(self.X, self.y, self.extras)

    def mapped(self, function: Callable[..., Any], *others: "Rows") -> "Rows":
        """With `function` of each column, and of the same column of `others`."""
        X, y, extras = jax.tree.map(function, *(rows[:3] for rows in (self, *others)))
        return Rows(X, y, extras, self.dtypes)

    def take(self, rows: Any = slice(None)) -> tuple[Any, ...]:
        """Those rows as a batch."""
        return jax.tree.map(lambda x, t: x[rows].astype(t, copy=False), self.columns, self.dtypes)

    def whole(self, padded: bool = False) -> Whole:
        batch = with_weightless_rows(*self.take()) if padded else self.take()
        return Whole(jax.tree.map(lambda x: x if is_traced(x) else jax.device_put(x), batch))


def _column(values: Any, name: str) -> Any:
    return jnp.asarray(values) if is_traced(values) else _kept_on_device(values, name)


def _kept_dtype(values: Any) -> np.dtype:
    """Small integers keep their kind, since an objective may index with them."""
    is_index = values.dtype.kind in "biu" and (
        is_traced(values)
        or max(-int(np.asarray(values).min()), int(np.asarray(values).max())) < 2**24
    )
    return (
        jax.dtypes.canonicalize_dtype(values.dtype.type)
        if is_index
        else working_dtype(values.dtype)
    )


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
        weights: Any = None,
        extras: Any = None,
    ) -> None:
        self.mesh, self.stream, self._padded = mesh, None, False
        self._position = 0  # of the stream, in batches
        self._digests = array.array("I", [0])  # of the batches before each step
        if y is None:
            if weights is not None or extras is not None:
                raise ValueError(
                    "With an iterable, give weights or extras as each batch's third entry."
                )
            stream = _equal_batches(_repeated(X, lambda rows: check(rows, len(rows.X))), batch_size)
            self.rows = next(stream)
            self.stream, self.batch_size = itertools.chain([self.rows], stream), len(self.rows.X)
        else:
            self.rows = Rows.weighted(X, y, weights, extras)
            self.batch_size = rows_per_step(batch_size, len(self.rows.X))
            size = len(self.rows.X)
            self._padded = padded and size <= _MOST_PADDED and not self.rows.extras
            check(self.rows, self.batch_size or (size_class(size) if self._padded else size))
        if devices.by_platform(cpu=True, accelerator=mesh is not None):  # else they are cut there
            self.rows = self.rows.mapped(np.asarray)
        if mesh is not None and (self.batch_size or 0) % mesh.size:
            raise ValueError(
                f"A batch of {self.batch_size} rows cannot be shared by {mesh.size} devices. Make "
                f"batch_size a multiple of {mesh.size}."
            )

    def steps_per_window(self, wanted: int) -> int:
        if self.batch_size is None:
            return wanted
        batch_bytes = sum(
            part.nbytes for part in jax.tree.leaves(self.rows.take(slice(self.batch_size)))
        )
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
            content = b"".join(column.tobytes() for column in jax.tree.leaves(rows.columns))
            self._digests.append(zlib.crc32(content, self._digests[-1]))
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

        return Window(jax.tree.map(stacked, rows.columns, rows.dtypes), np.array(first, np.int32))


def _equal_batches(batches: Iterator[Rows], batch_size: int | None) -> Iterator[Rows]:
    """The rows of `batches` in their order, cut into one size, so that one step is compiled."""
    waiting: list[Rows] = []
    size = None if batch_size is None else require_count(batch_size, "batch_size")
    for rows in batches:
        waiting.append(rows)
        size = size or len(rows.X)
        if sum(len(rows.X) for rows in waiting) >= size:
            rows = _joined(waiting)
            used = len(rows.X) - len(rows.X) % size
            for start in range(0, used, size):
                yield rows.mapped(operator.itemgetter(slice(start, start + size)))
            waiting = [rows.mapped(operator.itemgetter(slice(used, None))).mapped(np.copy)]


def _repeated(batches: Any, check: Callable[[Rows], None]) -> Iterator[Rows]:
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


def _joined(parts: list[Rows]) -> Rows:
    def widest(*dtypes: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))

    rows = parts[0].mapped(lambda *columns: np.concatenate(columns), *parts[1:])
    return rows._replace(dtypes=jax.tree.map(widest, *(part.dtypes for part in parts)))
