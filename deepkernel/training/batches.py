"""The rows that each step trains on, and how they reach the device."""

import array
import collections
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray

from .. import devices
from ..checks import (
    is_traced,
    require_count,
)
from ..programs import ONCE, Program
from ..sampling import round_keys, shuffled_indices, shuffled_on_host
from .rows import Rows
from .streams import equal_batches, joined, repeated

_WINDOW_BYTES = 2**26


class Whole(eqx.Module):
    """All rows at every step: a batch, whose rows of weight zero may only fill it up to a size."""

    batch: tuple[Any, ...]

    @classmethod
    def of(cls, batch: tuple[Any, ...]) -> Self:
        return cls(jax.tree.map(lambda x: x if is_traced(x) else jax.device_put(x), batch))

    @property
    def X(self) -> Array:
        return self.batch[0]

    def at(self, step: Array) -> tuple[Any, ...]:
        return self.batch

    def drawn(self, first: Array, steps: int, batch_size: int, key: PRNGKeyArray) -> "Drawn":
        def rows_at(step: Array) -> Array:
            epoch, start = _place_of(step, len(self.X), batch_size)
            shuffle = _epoch_key(key, epoch)
            places = shuffled_indices(shuffle, len(self.X), batch_size, start)
            weights = _weights_of(self.batch)
            if weights is None:
                return places
            return _in_proportion(jnp.cumsum(weights), places, round_keys(shuffle)[0])

        return Drawn(self, jax.vmap(rows_at)(first + jnp.arange(steps)), first)


class Drawn(eqx.Module):
    """All rows, and which of them the steps from `first` on take."""

    whole: Whole
    rows: Int[Array, "steps batch"]
    first: Int[Array, ""]

    def at(self, step: Array) -> tuple[Array, ...]:
        rows = self.rows[jnp.minimum(step - self.first, len(self.rows) - 1)]
        return _as_drawn(jax.tree.map(lambda column: column[rows], self.whole.batch))


class Window(eqx.Module):
    """The batches of the steps from `first` on, stacked."""

    batches: tuple[Any, ...]
    first: Int[np.ndarray, ""]

    def at(self, step: Array) -> tuple[Array, ...]:
        index = jnp.minimum(step - self.first, len(self.batches[0]) - 1)
        return jax.tree.map(lambda column: column[index], self.batches)


Batches = Whole | Drawn | Window


def _weights_of(batch: tuple[Any, ...]) -> Any:
    return batch[2].get("weights") if batch[2:] else None


def _in_proportion(totals: Any, places: Any, bits: Any) -> Any:
    """The rows at `places` of an epoch that holds each as often as its weight, on average.

    Weighting within a small batch would not do: its mean, and the clipping of its gradient, both
    take back what a heavy row adds. `totals` are the running sums, and `bits` are random.
    """
    offsets = ((bits >> 8) + 0.5) / 2**24
    shares = (places + offsets) / len(totals)
    last = (totals < totals[-1]).sum()  # rounding must not reach the weightless rows after it
    return totals.searchsorted(shares * totals[-1], side="right").clip(max=last)


def _as_drawn(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rows that were drawn by their weights count once each. The derivative in those remains."""
    if (weights := _weights_of(batch)) is None:
        return batch
    ones = weights / jax.lax.stop_gradient(weights) if is_traced(weights) else np.ones_like(weights)
    return *batch[:2], batch[2] | {"weights": ones}


def _place_of(step: Any, size: int, batch_size: int) -> tuple[Any, Any]:
    """The epoch, and the place in its shuffle. The rows that do not fill a batch are left out."""
    epoch, batch = divmod(step, size // batch_size)
    return epoch, batch * batch_size


def _epoch_key(key: PRNGKeyArray, epoch: Array) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.split(key)[0], epoch)


def _shuffles(key: PRNGKeyArray, epochs: Array) -> Array:
    return jax.vmap(lambda epoch: round_keys(_epoch_key(key, epoch)))(epochs)


def rows_per_step(batch_size: int | None, size: int) -> int | None:
    """None for all of them."""
    rows = size if batch_size is None else require_count(batch_size, "batch_size")
    return rows if rows < size else None


class Feed:
    """`fit`'s data. `rows` are all of it, or the first batch of an iterable.

    `check` raises if the model cannot train on the rows that it is given, so many at a time. `pad`
    may fill a full batch up to its size class, so that a few rows more compile nothing.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        batch_size: int | None,
        mesh: Mesh | None,
        check: Callable[[Rows, int], None],
        pad: Callable[[tuple[Any, ...]], tuple[Any, ...]],
        weights: Any = None,
        extras: Any = None,
    ) -> None:
        self.mesh, self.stream = mesh, None
        self._whole: tuple[Any, ...] = ()
        self._position = 0  # of the stream, in batches
        self._digests = array.array("I", [0])  # of the batches before each step
        if y is None:
            if weights is not None or extras is not None:
                raise ValueError(
                    "With an iterable, give weights or extras as each batch's third entry."
                )
            stream = equal_batches(repeated(X, lambda rows: check(rows, len(rows.X))), batch_size)
            self.rows = next(stream)
            self.stream, self.batch_size = itertools.chain([self.rows], stream), len(self.rows.X)
        else:
            self.rows = Rows.weighted(X, y, weights, extras)
            self.batch_size = rows_per_step(batch_size, len(self.rows.X))
            if (size := self.batch_size) is None:
                self._whole = pad(self.rows.take())
                size = len(self._whole[0])
            check(self.rows, size)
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
            data = devices.replicate(Whole.of(self._whole), self.mesh)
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

        weights, columns = _weights_of(self.rows.columns), self.rows
        totals = None if weights is None else np.cumsum(weights)
        if weights is not None:
            columns = columns._replace(extras=_as_drawn(columns.columns)[2])
        # Drawn a window early, so that the draw does not wait behind the steps on the device.
        drawn = zip(edges, map(draw, edges), strict=True)
        for (first, (shuffles, places)), (last, _) in itertools.pairwise(drawn):
            rows = shuffled_on_host(np.asarray(shuffles), size, places)
            if totals is not None:
                rows = _in_proportion(totals, rows, np.asarray(shuffles)[:, :1])
            yield self._window(columns, rows, first), last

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
        rows = joined(batches)
        indices = np.arange(length * len(batches[0].X)).reshape(length, -1) % len(rows.X)
        return self._window(rows, indices, first)

    def _window(self, rows: Rows, indices: np.ndarray, first: int) -> Window:
        def stacked(column: np.ndarray, dtype: np.dtype) -> Array:
            def read(part: slice) -> np.ndarray:
                return column[indices[:, part]].astype(dtype, copy=False)

            return devices.distribute(read, (*indices.shape, *column.shape[1:]), 1, self.mesh)

        return Window(jax.tree.map(stacked, rows.columns, rows.dtypes), np.array(first, np.int32))
