"""Running a model on any number of samples, in fixed memory and with few compilations."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, Shaped

from .. import devices, linalg
from ..checks import (
    NumericalError,
    as_inexact,
    as_samples,
    checked_samples,
    is_traced,
    require_sample_shape,
    with_all_digits,
    working_dtype,
)
from ..layers import apply_link
from ..linalg.float64 import compiled_in_float64, is_widened


@eqx.filter_jit
def prepared(model: Any) -> Any:
    """`model` with the work that does not depend on the inputs done once."""
    return model.expanded() if hasattr(model, "expanded") else paramax.unwrap(model)


@eqx.filter_jit
def forward(model: Any, X: Array, key: PRNGKeyArray | None = None) -> Shaped[Array, "n ..."]:
    """A prepared model on one batch: a `DeepRKHM`, or any module of one sample."""
    if is_widened(model):
        return linalg.in_float64(forward, model, X, key)
    return model.forward(X, key=key) if hasattr(model, "forward") else apply_link(model, X, key)


def predict(
    model: Any, X: Any, sample_shape: tuple[int, ...] | None = None, *, mesh: Mesh | None = None
) -> Shaped[Array, "n ..."]:
    """The outputs for samples along axis 0, computed in chunks that are split over `mesh`."""
    X = as_samples(X, "X") if is_traced(X) else checked_samples(X, "X")
    if sample_shape is not None:
        X = require_sample_shape(X, sample_shape)
    model, mesh = prepared(model), devices.row_mesh(mesh)
    sizes = devices.by_platform(cpu=(16, 128, 1024), accelerator=(128, 1024, 16384))
    if is_traced((model, X)):
        if mesh is not None:
            raise ValueError("Under a JAX transformation, shard X yourself and leave mesh out.")
        if is_widened(model):
            return compiled_in_float64(_in_tiles, model, with_all_digits(X, "X"), sizes[-1])
        return _in_tiles(model, as_inexact(X), sizes[-1])
    sizes = [size * (1 if mesh is None else mesh.size) for size in sizes]
    size = next((size for size in sizes if size >= len(X)), sizes[-1])
    function = eqx.Partial(forward if mesh is None else _forward_on, devices.replicate(model, mesh))
    return jax.device_put(in_chunks(function, X, size, mesh, all_digits=is_widened(model)))


def _in_tiles(model: Any, X: Array, size: int) -> Array:
    return linalg.map_tiles(lambda rows: forward(model, rows), size, X)


@eqx.filter_jit
def _forward_on(model: Any, X: Array, mesh: Mesh) -> Array:
    with devices.tracing_on(mesh):
        return devices.joined(forward(model, X))


def in_chunks(
    function: Callable[..., Any],
    X: Any,
    size: int,
    mesh: Mesh | None = None,
    *,
    all_digits: bool = False,
) -> Any:
    """A compiled function of `size` rows, on any number of them. Its results come as NumPy."""
    dtype = np.result_type(X.dtype, np.float64) if all_digits else working_dtype(X.dtype)

    def launch(start: int) -> Any:
        # Padding and joining in NumPy: in JAX, each new length would compile them again.
        rows = X[start : start + size].astype(dtype, copy=False)
        padding = [(0, size - len(rows))] + [(0, 0)] * (X.ndim - 1)
        padded = np.pad(rows, padding, mode="edge" if len(rows) else "constant")
        chunk = devices.distribute(padded.__getitem__, padded.shape, 0, mesh)
        return function(chunk) if mesh is None else function(chunk, mesh)

    # Each chunk is launched before the one before it is fetched, so the device does not idle.
    launched = itertools.chain(map(launch, range(0, max(len(X), 1), size)), [None])
    return gathered((chunk for chunk, _ in itertools.pairwise(launched)), len(X))


def gathered(chunks: Iterable[Any], count: int) -> Any:
    """The first `count` rows of trees of arrays, checked, holding one chunk at a time."""
    wholes, structure, start = [], None, 0
    for chunk in chunks:
        parts, structure = jax.tree.flatten(chunk)
        parts = [np.asarray(part)[: count - start] for part in parts]
        wholes = wholes or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + len(part)] = _checked(part, start)
        start += len(parts[0])
    assert structure is not None
    return jax.tree.unflatten(structure, wholes)


def _checked(outputs: np.ndarray, first_row: int) -> np.ndarray:
    if outputs.dtype.kind != "U" and not np.isfinite(outputs).all():
        raise NotFinite(first_row + np.argwhere(~np.isfinite(outputs))[0, 0])
    return outputs


class NotFinite(NumericalError):
    """Its one argument is the row."""

    def __str__(self) -> str:
        return (
            f"The prediction for row {self.args[0]} is not finite. Check that the row is on the "
            "training data's scale, that the model's parameters are finite, and that its kernels "
            "are positive definite."
        )
