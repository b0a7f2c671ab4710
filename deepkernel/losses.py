"""Losses: functions of `(predictions, targets)`, with samples along axis 0.

Each also takes `weights`, one for each sample, and then averages in proportion to them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from . import checks, linalg
from .checks import as_inexact, as_samples, is_traced, on_host, require_labels, working_dtype
from .programs import Program

__all__ = ["cross_entropy", "log_mse", "mse", "operator_norm", "trace"]


def operator_norm(predictions: Any, targets: Any, weights: Any = None) -> Float[Array, ""]:
    """`‖mean_i r_i* r_i‖` for residuals of shape `(n, d, d)`, or `(n, d)` for diagonal ones."""
    residuals = _residuals(predictions, targets)
    if residuals.ndim > 3:
        raise ValueError(f"The operator norm needs matrices or diagonals; got {residuals.shape}.")
    if residuals.ndim < 3:
        return _weighted(linalg.squared_modulus(residuals), weights).mean(axis=0).max()
    return _top_moment(residuals, _weighted(residuals, weights))


@Program
def _top_moment(residuals: Array, weighted: Array) -> Array:
    left, right = (jax.lax.collapse(rows, 0, 2) for rows in (residuals, weighted))
    return linalg.top_eigenvalue(linalg.matmul(linalg.adjoint(left), right) / len(residuals))


def trace(predictions: Any, targets: Any, weights: Any = None) -> Float[Array, ""]:
    """`tr mean_i r_i* r_i`: the summed square of the vvRKHS, averaged over samples."""
    residuals = _residuals(predictions, targets)
    return _weighted(linalg.squared_modulus(residuals), weights).sum() / len(residuals)


def mse(predictions: Any, targets: Any, weights: Any = None) -> Float[Array, ""]:
    """The squared error, averaged over samples and entries."""
    return _weighted(linalg.squared_modulus(_residuals(predictions, targets)), weights).mean()


def log_mse(predictions: Any, targets: Any, weights: Any = None) -> Float[Array, ""]:
    """`½ log mse`: the Gaussian negative log likelihood with its noise profiled out."""
    error = mse(predictions, targets, weights)
    floor = math.sqrt(jnp.finfo(error.dtype).tiny)  # a perfect fit keeps two finite derivatives
    return jnp.log(error + floor) / 2


def cross_entropy(logits: Any, targets: Any, weights: Any = None) -> Float[Array, ""]:
    """Mean cross-entropy of `(n, classes)` logits against class indices or probabilities.

    A single logit is the log odds of class 1 against class 0.
    """
    logits, known = as_inexact(logits), on_host(targets)
    targets = as_inexact(targets) if is_traced(targets) else as_samples(targets, "targets")
    if logits.ndim == 1 or logits.shape[1:] == (1,):
        logits = jnp.pad(logits.reshape(-1, 1), ((0, 0), (1, 0)))
    count = len(logits)
    if logits.ndim != 2 or targets.shape not in (logits.shape, (count,), (count, 1)):
        raise ValueError(
            "cross_entropy takes logits of shape (n, classes), and n class indices or as many "
            f"probabilities as logits; got {logits.shape} and {targets.shape}. For logits, end the "
            "model in a layer over Diagonal(classes), or in a head."
        )
    if targets.shape != logits.shape:
        if known is not None:
            require_labels(known.ravel(), logits.shape[1])
        matches = targets.reshape(count, 1) == jnp.arange(logits.shape[1])[None]
        targets = jnp.where(matches.any(axis=1, keepdims=True), matches, jnp.nan)
    logs = jnp.where(targets == 0, 0, targets * jax.nn.log_softmax(logits))
    return -_weighted(logs, weights).sum() / count


def aligned_targets(predictions: Any, targets: Any) -> Any:
    """`targets` in the predictions' shape if both have one number a sample, so none broadcasts."""
    if jnp.iscomplexobj(targets) and not jnp.iscomplexobj(predictions):
        raise ValueError(
            "The targets are complex and the outputs real. Give the algebras dtype=complex."
        )
    one_per_sample = all(
        array.ndim > 0 and array.size == len(array) == predictions.size
        for array in (predictions, targets)
    )
    return targets.reshape(predictions.shape) if one_per_sample else targets


def is_built_in(loss: Any) -> bool:
    """Those of this package ignore a row of weight zero. Another's may count it."""
    return getattr(loss, "__globals__", {}).get("__name__", "").startswith("deepkernel.")


def _weighted(rows: Inexact[Array, "n ..."], weights: Any) -> Inexact[Array, "n ..."]:
    """Each row times its weight, with the weights scaled to a mean of 1."""
    if weights is None:
        return rows
    weights = checks.shares(weights, len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    return rows * (len(rows) * weights)


def _residuals(predictions: Any, targets: Any) -> Inexact[Array, "n ..."]:
    """Values that a cast would round are subtracted before it, or else must survive it."""
    given = predictions, targets
    if not is_traced(given) and any(map(_is_rounded, given)):
        predictions, targets = (
            np.asarray(values, complex if np.iscomplexobj(values) else float) for values in given
        )
    elif all(isinstance(x, Array) and x.dtype.kind in "iu" for x in given):
        # Their shared part goes first, entry by entry.
        targets = aligned_targets(predictions, targets)
        shared = jnp.minimum(predictions, targets) if predictions.shape == targets.shape else 0
        predictions, targets = as_inexact(predictions - shared), as_inexact(targets - shared)
    else:
        predictions, targets = _cast(predictions, "predictions"), _cast(targets, "targets")
    targets = aligned_targets(predictions, targets)
    if predictions.ndim == 0 or predictions.shape != targets.shape:
        raise ValueError(
            f"The predictions have shape {predictions.shape} and the targets {targets.shape}. "
            "Reshape the targets, or change the last layer to match them: its algebra, or under a "
            "symmetry its dims, channels or outputs."
        )
    return as_inexact(predictions - targets)


def _is_rounded(values: Any) -> bool:
    dtype = values.dtype if isinstance(values, Array) else np.asarray(values).dtype
    return dtype != working_dtype(dtype)


def _cast(values: Any, name: str) -> Array:
    needs_a_check = is_traced(values) or _is_rounded(values)
    return as_samples(values, name) if needs_a_check else as_inexact(values)
