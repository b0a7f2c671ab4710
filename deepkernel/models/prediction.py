"""Running a model on any number of samples, in fixed memory and with few compilations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, PRNGKeyArray, Shaped

from ..checks import NumericalError, as_samples, host_samples, is_traced, require_sample_shape
from ..layers import apply_link

_CHUNK_SIZES = (16, 128, 1024)


@eqx.filter_jit
def prepared(model: Any) -> Any:
    """`model` with the work that does not depend on the inputs done once."""
    return model.expanded() if hasattr(model, "expanded") else paramax.unwrap(model)


@eqx.filter_jit
def forward(model: Any, X: Array, key: PRNGKeyArray | None = None) -> Shaped[Array, "n ..."]:
    """A prepared model on one batch: a `DeepRKHM`, or any module of one sample."""
    return model.forward(X, key=key) if hasattr(model, "forward") else apply_link(model, X, key)


def predict(
    model: Any, X: Any, sample_shape: tuple[int, ...] | None = None
) -> Shaped[Array, "n ..."]:
    """The outputs for samples along axis 0, computed in chunks."""
    X = as_samples(X, "X") if is_traced(X) else host_samples(X, "X")
    if sample_shape is not None:
        X = require_sample_shape(X, sample_shape)
    model = prepared(model)
    if is_traced((model, X)):
        return _predict_traced(model, jnp.asarray(X))
    size = next((size for size in _CHUNK_SIZES if size >= len(X)), _CHUNK_SIZES[-1])
    # Padding and joining in NumPy: in JAX, each new length would compile them again.
    chunks = []
    for start in range(0, max(len(X), 1), size):
        rows = X[start : start + size]
        padding = [(0, size - len(rows))] + [(0, 0)] * (X.ndim - 1)
        padded = np.pad(rows, padding, mode="edge" if len(rows) else "constant")
        chunks.append(np.asarray(forward(model, jax.device_put(padded)))[: len(rows)])
    outputs = np.concatenate(chunks)
    if not np.isfinite(outputs).all():
        raise NumericalError(
            f"The prediction for row {np.argwhere(~np.isfinite(outputs))[0, 0]} is not finite. "
            "Check that the row is on the training data's scale, that the model's parameters are "
            "finite, and that its kernels are positive definite."
        )
    return jax.device_put(outputs)


def _predict_traced(model: Any, X: Array) -> Array:
    size = _CHUNK_SIZES[-1]
    if len(X) <= size:
        return forward(model, X)
    padded = jnp.pad(X, [(0, -len(X) % size)] + [(0, 0)] * (X.ndim - 1), mode="edge")
    chunks = padded.reshape(-1, size, *X.shape[1:])
    outputs = jax.lax.map(jax.checkpoint(lambda chunk: forward(model, chunk)), chunks)
    return jax.lax.collapse(outputs, 0, 2)[: len(X)]
