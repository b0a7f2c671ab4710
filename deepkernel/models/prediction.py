"""Running a model on any number of samples, in fixed memory and with few compilations."""

import itertools
from collections.abc import Callable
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
    working_dtype,
)
from ..layers import apply_link


@eqx.filter_jit
def prepared(model: Any) -> Any:
    """`model` with the work that does not depend on the inputs done once."""
    return model.expanded() if hasattr(model, "expanded") else paramax.unwrap(model)


@eqx.filter_jit
def forward(model: Any, X: Array, key: PRNGKeyArray | None = None) -> Shaped[Array, "n ..."]:
    """A prepared model on one batch: a `DeepRKHM`, or any module of one sample."""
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
        return linalg.map_tiles(lambda rows: forward(model, rows), sizes[-1], as_inexact(X))
    sizes = [size * (1 if mesh is None else mesh.size) for size in sizes]
    size = next((size for size in sizes if size >= len(X)), sizes[-1])
    function = eqx.Partial(forward if mesh is None else _forward_on, devices.replicate(model, mesh))
    return jax.device_put(in_chunks(function, X, size, mesh))


@eqx.filter_jit
def _forward_on(model: Any, X: Array, mesh: Mesh) -> Array:
    with devices.tracing_on(mesh):
        return devices.joined(forward(model, X))


def in_chunks(function: Callable[..., Any], X: Any, size: int, mesh: Mesh | None = None) -> Any:
    """A compiled function of `size` rows, on any number of them. Its results come as NumPy."""

    def launch(start: int) -> Any:
        # Padding and joining in NumPy: in JAX, each new length would compile them again.
        rows = X[start : start + size].astype(working_dtype(X.dtype), copy=False)
        padding = [(0, size - len(rows))] + [(0, 0)] * (X.ndim - 1)
        padded = np.pad(rows, padding, mode="edge" if len(rows) else "constant")
        chunk = devices.distribute(padded.__getitem__, padded.shape, 0, mesh)
        return function(chunk) if mesh is None else function(chunk, mesh)

    # Each chunk is launched before the one before it is fetched, so the device does not idle.
    launched = itertools.chain(map(launch, range(0, max(len(X), 1), size)), [None])
    chunks = [jax.tree.map(np.array, chunk) for chunk, _ in itertools.pairwise(launched)]
    return jax.tree.map(lambda *parts: _checked(np.concatenate(parts)[: len(X)]), *chunks)


def _checked(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise NumericalError(
            f"The prediction for row {np.argwhere(~np.isfinite(outputs))[0, 0]} is not finite. "
            "Check that the row is on the training data's scale, that the model's parameters are "
            "finite, and that its kernels are positive definite."
        )
    return outputs
