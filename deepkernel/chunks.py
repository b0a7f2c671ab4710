"""Running a function of rows on any number of them, in fixed memory and with few compilations."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from . import checks, devices, linalg
from .linalg.float64 import compiled_in_float64, is_widened, widened
from .programs import LARGE, Program, size_class

_MANY_TILES = 16  # from which a program is compiled for speed

Function = Callable[[Any], Any]  # a pytree, such as a module's method, so that it compiles once


def predict(
    function: Function,
    X: Any,
    shape: tuple[int | None, ...] | None = None,
    mesh: Mesh | None = None,
) -> Shaped[Array, "n ..."]:
    """`function` of a user's samples of `shape`, in chunks that are split over `mesh`."""
    X = checks.checked_samples(X, "X")
    X = X if shape is None else checks.require_sample_shape(X, shape)
    if checks.is_traced((function, X)):
        if mesh is not None:
            raise ValueError("Under a JAX transformation, shard X yourself and leave mesh out.")
        X = checks.with_all_digits(X, "X") if is_widened(function) else checks.as_inexact(X)
        return _in_tiles(function, X, _most_rows(), None)
    return jax.device_put(padded_chunks(function, X, devices.row_mesh(mesh)))


def _most_rows() -> int:
    return devices.by_platform(cpu=1024, accelerator=16384)


def _chunk_rows(function: Function, sample_shape: tuple[int, ...]) -> int:
    """By the model alone: no length compiles again, and no row's result depends on the others."""
    numbers = sum(leaf.size for leaf in jax.tree.leaves(function) if eqx.is_array(leaf))
    work, rows = numbers * max(1, math.prod(sample_shape) // 32), _most_rows()
    # Fewer for a large model, where a single row would wait long for its padding.
    while rows > _most_rows() // 8 and rows * work > devices.by_platform(
        cpu=2**25, accelerator=2**33
    ):
        rows //= 2
    return rows


def padded_chunks(
    function: Function, X: Any, mesh: Mesh | None = None, rows: int | None = None
) -> Any:
    """`function`, compiled for one chunk, on any number of rows. Its results come as NumPy."""
    size = (rows or _chunk_rows(function, X.shape[1:])) * (1 if mesh is None else mesh.size)
    is_wide, function = is_widened(function), devices.replicate(function, mesh)
    dtype = np.result_type(X.dtype, np.float64) if is_wide else checks.working_dtype(X.dtype)

    def launch(rows: np.ndarray) -> Any:
        # Padding and joining in NumPy: in JAX, each new length would compile them again.
        padding = [(0, size - len(rows))] + [(0, 0)] * (X.ndim - 1)
        rows = np.pad(rows.astype(dtype, copy=False), padding, "edge" if len(rows) else "constant")
        chunk = devices.distribute(rows.__getitem__, rows.shape, 0, mesh)
        return _in_tiles(function, chunk, size, mesh)

    return in_chunks(launch, X, size)


@Program
def _in_tiles(function: Function, X: Array, size: int, mesh: Mesh | None) -> Any:
    with devices.tracing_on(mesh):
        if is_widened(function):
            return devices.joined(linalg.in_float64(linalg.map_tiles, function, size, X))
        return devices.joined(linalg.map_tiles(function, size, X))


def mean_in_float64(function: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """`linalg.mean_tiles` of checked samples, which go to the device a tile at a time.

    The results stay in float64.
    """
    if checks.is_traced((function, arrays)):
        arrays = tuple(checks.with_all_digits(array, "X") for array in arrays)
        return compiled_in_float64(linalg.mean_tiles, function, size, *arrays, rounded=False)
    count, arrays = len(arrays[0]), tuple(map(np.asarray, arrays))
    size = min(size, size_class(max(count, 256), per_doubling=1))
    add = _added.using(LARGE) if count > _MANY_TILES * size else _added

    def tile(start: int) -> tuple[np.ndarray, ...]:
        rows = np.arange(start, start + size)
        parts = (x[rows % count].astype(np.result_type(x, np.float64)) for x in arrays)
        return (rows < count) / count, *parts

    with jax.enable_x64():
        function = widened(function)
        shapes = eqx.filter_eval_shape(_evaluated, function, *tile(0))
        total = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)
        for rows in map(tile, range(0, count, size)):
            # Waiting for the tile before keeps those that are queued from filling the memory.
            total = add(function, jax.block_until_ready(total), *rows)
    return total


@Program
def _evaluated(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@Program
def _added(function: Callable[..., Any], total: Any, *arguments: Any) -> Any:
    return jax.tree.map(operator.add, total, _evaluated(function, *arguments))


def host_rows(outputs: int) -> int:
    """How many rows the host holds at once, in whole chunks, if each has so many outputs."""
    most = _most_rows()
    return most * max(1, 2**18 // (most * max(outputs, 16)))


def in_chunks(function: Function, X: Any, size: int) -> Any:
    """The trees of arrays that `function` gives for each `size` rows, checked and joined."""

    def launch(start: int) -> tuple[int, Any]:
        try:
            return start, function(X[start : start + size])
        except NotFinite as error:
            raise NotFinite(start + error.args[0], *error.args[1:]) from None

    # Each chunk is launched before the one before it is fetched, so the device does not idle.
    count, wholes = X.shape[0], None
    launched = itertools.chain(map(launch, range(0, max(count, 1), size)), [(0, ())])
    for (start, chunk), _ in itertools.pairwise(launched):
        chunk = jax.tree.map(np.asarray, chunk)
        if wholes is None:
            wholes = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), chunk)
        for whole, part in zip(jax.tree.leaves(wholes), jax.tree.leaves(chunk), strict=True):
            part = whole[start : start + size] = part[: count - start]
            if part.dtype.kind != "U" and not np.isfinite(part).all():
                raise NotFinite(start + np.argwhere(~np.isfinite(part))[0, 0])
    return wholes


class NotFinite(checks.NumericalError):
    """Its arguments are the row, and a remedy if one is known."""

    def __str__(self) -> str:
        advice = self.args[1:] or [
            "Check that the row is on the training data's scale, that the model's parameters are "
            "finite, and that its kernels are positive definite."
        ]
        return " ".join([f"The prediction for row {self.args[0]} is not finite.", *advice])
