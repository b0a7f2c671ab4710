"""Choosing an expansion's centers, and the units that they train in."""

import importlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..checks import (
    as_inexact,
    is_traced,
    require_count,
    require_key,
    working_dtype,
)
from ..linalg import Gram
from ..linalg.float64 import widened
from ..parameters import InUnits, frozen
from ..programs import ONCE, Program, size_class
from ..sampling import round_keys, shuffled_indices, shuffled_on_host

_WORTH_THINNING = 128  # centers
_SAMPLES_PER_CLUSTER = 16
_SPANNED = 1e-13  # of the variance


def random_centers(X: Any, count: int, key: Any) -> Inexact[Array, "m ..."]:
    """At most `count` of the checked inputs. Only they go to the device."""
    require_key(key)
    count = min(require_count(count, "num_centers"), len(X))
    keys = Program(round_keys, ONCE)(key)
    if is_traced((X, keys)):
        return as_inexact(X)[shuffled_indices(key, len(X), count)]
    rows = shuffled_on_host(np.asarray(keys)[None], len(X), np.arange(count)[None])[0]
    return jax.device_put(np.asarray(X)[rows].astype(working_dtype(X.dtype)))


def clustered_centers(X: Any, count: int, key: Any) -> Inexact[Array, "m ..."]:
    """Random centers, moved by k-means so that they cover the samples more evenly."""
    count = require_count(count, "num_centers")
    samples = random_centers(X, _SAMPLES_PER_CLUSTER * count, key)
    if is_traced(samples) or len(samples) <= count or jnp.iscomplexobj(samples):
        return samples[:count]
    points = np.asarray(samples, float).reshape(len(samples), -1)
    points = points - (origin := points.mean(axis=0))
    k_means = importlib.import_module("scipy.cluster.vq").kmeans2
    with warnings.catch_warnings(action="ignore"):  # a center without samples stays where it is
        means = origin + k_means(points, points[:count].copy(), minit="matrix")[0]
    return jax.device_put(means.reshape(count, *samples.shape[1:]).astype(samples.dtype))


def spanning_centers(centers: Array, gram: Gram, least: int) -> tuple[Array, Gram]:
    """Of float64 centers, at least so many that span the others to within rounding, and their part
    of the Gram operator. In few dimensions they are few.

    All are kept if they are traced, or if the kernel's values are matrices.
    """
    if is_traced(gram) or gram.shape[2] > 1 or not gram.is_dense or len(centers) < _WORTH_THINNING:
        return centers, gram
    if not np.isfinite(matrix := np.asarray(gram.stored().matrix)).all():
        return centers, gram
    # Imported here, since it would slow down every import of the package.
    pivoted = importlib.import_module("scipy.linalg").get_lapack_funcs("pstrf", [matrix])
    _, order, rank, _ = pivoted(matrix.T, tol=_SPANNED * np.abs(np.diagonal(matrix)).mean())
    kept = np.sort(order[: size_class(max(rank, least), per_doubling=4)] - 1)
    centers, part = widened((np.asarray(centers)[kept], matrix[np.ix_(kept, kept)]))
    return centers, gram.stored().holding(part)


@Program
def as_centers(points: Array, trains: bool = True, pace: float = 1.0) -> InUnits:
    return InUnits(points if trains else frozen(points), pace * unit_of(points))


def unit_of(X: Inexact[Array, "n ..."]) -> Float[Array, ""]:
    """The spread of the coordinates, as a power of two so that scaling by it is exact."""
    spread = jnp.sqrt(jnp.var(jax.lax.stop_gradient(X), axis=0).mean())
    exponent = jnp.round(jnp.log2(jnp.where(spread > 0, spread, 1)))
    return jnp.ldexp(jnp.ones_like(spread), exponent.astype(int))
