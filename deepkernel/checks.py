"""Checks on values. They raise on the host, and pass over traced values."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Inexact

_NUMBERS_AT_ONCE = 2**20
_DROP = "It must have no NaN or inf: drop the row, impute the value or rescale the data."


class NumericalError(ArithmeticError):
    """A result that the floating-point type cannot resolve."""


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def on_host(value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, or None while `jit` or `vmap` hides it."""
    if isinstance(value, Tracer):
        value = jax.lax.stop_gradient(value)  # a bare `grad` still knows its values
    return None if is_traced(value) else np.asarray(value)


def require_finite(value: Array, message: str) -> Array:
    """Return `value`, or raise `NumericalError` if it is known to hold NaN or infinity."""
    known = on_host(value)
    if known is not None and not np.isfinite(known).all():
        raise NumericalError(message)
    return value


def require_choice(value: Any, choices: Collection[Any], name: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_count(value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return int(value)


def as_inexact(values: Any) -> Inexact[Array, "..."]:
    """A strongly typed float or complex array. Integers become floats, so they cannot wrap."""
    array = jnp.asarray(values)
    return array.astype(working_dtype(array.dtype))


def nonnegative(value: Any, name: str, strictly: bool = False) -> Array:
    array = as_inexact(value)
    if (known := on_host(array)) is None:
        return jnp.where(array > 0 if strictly else array >= 0, array, jnp.nan)
    if not np.all((known > 0 if strictly else known >= 0) & np.isfinite(known)):
        raise ValueError(f"{name} must be {'' if strictly else 'zero or '}positive; got {value}.")
    return array


def shares(weights: Any, count: int) -> Array:
    """One weight for each of `count` samples, scaled to sum to 1."""
    weights = nonnegative(weights, "weights")
    if weights.shape != (count,) or count == 0:
        raise ValueError(f"Expected a weight for each of {count} samples; got {weights.shape}.")
    weights = weights / jax.lax.stop_gradient(weights.max())  # their sum must not overflow
    return require_finite(
        weights / weights.sum(), f"The weights are all zero, or beyond {weights.dtype}."
    )


def as_samples(values: Any, name: str) -> Inexact[Array, "n ..."]:
    """Samples along axis 0, checked and ready to compute with."""
    if not is_traced(values):
        return jax.device_put(host_samples(values, name))
    values = jnp.asarray(values)
    if values.ndim and values.size and _can_merge(values.dtype):
        return jnp.where(_is_merged_when_cast(values), jnp.nan, as_inexact(values))
    return as_inexact(values)


def with_all_digits(values: Any, name: str) -> Inexact[Array, "n ..."]:
    """The same in 64 bits, even while `jax_enable_x64` is off. Traced ones stay as they are."""
    if is_traced(values):
        return as_samples(values, name)
    given = checked_samples(values, name)
    with jax.enable_x64():
        return jax.device_put(given.astype(complex if np.iscomplexobj(given) else float))


def _can_merge(dtype: Any) -> bool:
    """Whether integers of this dtype have more digits than the floats that they become."""
    return dtype.kind in "iu" and dtype.itemsize >= working_dtype(dtype).itemsize


def _is_merged_when_cast(integers: Array) -> Array:
    """`require_distinct_when_cast` for traced integers."""
    floats = as_inexact(integers)
    rounded = floats.astype(integers.dtype)
    error = as_inexact((jnp.maximum(rounded, integers) - jnp.minimum(rounded, integers)).max(0))

    def is_coarse() -> Array:
        gaps = as_inexact(jnp.diff(jnp.sort(integers, axis=0), axis=0))
        too_close = (gaps > 0) & (gaps < 10 * error[None])
        return (2 * too_close.sum(axis=0) > (gaps > 0).sum(axis=0)).any()

    return jax.lax.cond(error.any(), is_coarse, lambda: jnp.zeros((), bool))


def host_samples(values: Any, name: str) -> np.ndarray:
    """Checked samples on the host, in the dtype that JAX will compute in."""
    given = checked_samples(values, name)
    return given.astype(working_dtype(given.dtype), copy=False)


def checked_samples(values: Any, name: str) -> Any:
    """Samples that survive a cast to the working dtype, not yet cast, so that none is copied."""
    if is_traced(values):
        return as_samples(values, name)
    given = require_numbers(values, name)
    dtype = working_dtype(given.dtype)
    if dtype.itemsize < given.itemsize:
        _require_finite_rows(given, dtype, f"{name}, cast to {dtype},")
    require_distinct_when_cast(given, name)
    return given


def require_unmasked(values: Any, name: str) -> None:
    """Converting a masked array would bring back what lies under its mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        row = np.argwhere(np.atleast_1d(values.mask))[0, 0]
        raise ValueError(f"{name} has a masked value in row {row}. Drop the row, or fill it in.")


def require_no_dates(values: Any, name: str) -> None:
    """In an array or in any column of a frame. A date is a number only given a start and a unit."""
    columns = {name: getattr(values, "dtype", None)}
    if hasattr(values, "columns") and hasattr(values, "dtypes"):
        names = (f"Column {column!r} of {name}" for column in values.columns)
        columns = dict(zip(names, values.dtypes, strict=True))
    if any(str(dtype) in ("object", "category") for dtype in columns.values()) and values.shape:
        first = np.asarray(values[:1], object).ravel()  # such a column shows its kind by its cells
        kinds = [type(cell).__name__ for cell in first]
        columns |= dict(zip(columns, kinds, strict=False))
    for what, dtype in columns.items():
        if str(dtype).lower().startswith(("date", "time", "duration", "period")):
            raise ValueError(
                f"{what} must hold numbers, not {dtype}. Count from a fixed start, as in "
                '(dates - start) / np.timedelta64(1, "D").'
            )


def require_numbers(values: Any, name: str, remedy: str = _DROP) -> np.ndarray:
    """`values` as an array, if it holds finite numbers along an axis of samples."""
    require_unmasked(values, name)
    require_no_dates(values, name)
    values = np.asarray(values)
    if values.dtype.kind in "OSUMm":
        raise ValueError(f"{name} must hold numbers, not {values.dtype}. Encode it as numbers.")
    if values.ndim == 0:
        raise ValueError(f"{name} needs its samples along axis 0, but it is a single number.")
    _require_finite_rows(values, values.dtype, name, remedy)
    return values


def _require_finite_rows(
    values: np.ndarray, dtype: np.dtype, name: str, remedy: str = _DROP
) -> None:
    stride = max(1, _NUMBERS_AT_ONCE // max(1, values[:1].size))
    for start in range(0, len(values), stride):
        with np.errstate(over="ignore"):
            rows = values[start : start + stride].astype(dtype, copy=False)
        finite = np.isfinite(rows)
        if not finite.all():
            where = np.unravel_index(np.argmin(finite), finite.shape)
            raise ValueError(
                f"{name} has the value {rows[where]} in row {start + where[0]}. {remedy}"
            )


def working_dtype(dtype: Any) -> np.dtype:
    """The float or complex dtype that JAX computes on such values in."""
    if not jnp.issubdtype(dtype.type, jnp.inexact):
        return jnp.result_type(float)
    return jax.dtypes.canonicalize_dtype(np.float32 if dtype.itemsize < 4 else dtype.type)


def require_distinct_when_cast(values: np.ndarray, name: str) -> None:
    """Refuse columns, such as timestamps, whose offset takes up the digits that tell rows apart."""
    dtype = working_dtype(values.dtype)
    if values.size == 0 or values.dtype.kind not in "iuf" or values.dtype == dtype:
        return
    values = values.reshape(len(values), -1)
    low, high = values.min(axis=0).astype(float), values.max(axis=0).astype(float)
    size, spread = np.maximum(-low, high), high - low
    rounding = size * np.finfo(dtype).eps / 2
    varies = spread > 1e-12 * size
    for column in np.flatnonzero(varies & (rounding > np.minimum(1e-3 * spread, 1.0))):
        distinct = np.unique(values[:, column]).astype(float)
        error = np.abs(distinct.astype(dtype) - distinct).max()
        spacing = np.median(np.diff(distinct))
        is_chance = len(distinct) < 16 and error < 1e-4  # a few values that happen to be close
        if error > 0.1 * spacing and not is_chance:
            raise ValueError(
                f"Column {column} of {name} has values {spacing:.3g} apart near "
                f"{size[column]:.6g}, which {dtype} cannot tell apart. Subtract the column's mean "
                "in float64 first, or enable jax_enable_x64."
            )


def require_sample_shape(X: Any, shape: tuple[int | None, ...], name: str = "X") -> Any:
    """`X` with samples of `shape`, where None is any length. Scalars and vectors of length 1 pass
    for each other.
    """
    if len(shape) == X.ndim - 1:
        shape = tuple(n if x is None else x for x, n in zip(shape, X.shape[1:], strict=True))
    if X.shape[1:] != shape and {X.shape[1:], shape} != {(), (1,)}:
        hint = f" For one sample, pass {name}[None]." if X.shape == shape else ""
        raise ValueError(
            f"Expected samples of shape {shape} along axis 0, but {name} has shape {X.shape}, so "
            f"its samples have shape {X.shape[1:]}.{hint}"
        )
    return X.reshape(len(X), *shape)


def require_type(value: Any, kind: Any, name: str, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}; got {value!r:.80}.")


def require_key(key: Any) -> None:
    require_type(key, Array | np.ndarray, "key", "a JAX key, such as jax.random.key(0)")


def require_labels(labels: np.ndarray, classes: int) -> None:
    wrong = np.flatnonzero(~np.isin(labels, np.arange(classes)))
    if len(wrong):
        raise ValueError(
            f"The label in row {wrong[0]} is {labels[wrong[0]]:g}, but the model has {classes} "
            f"classes. Labels must be integers from 0 to {classes - 1}."
        )


def without_gaps(values: Any, observed: Any) -> Any:
    """With zero for each NaN or infinity in a row or an entry that is not `observed`."""
    if observed is None:
        return values
    if np.shape(observed) not in (shape := np.shape(values), shape[:1], (*shape[:1], 1)):
        return values
    arrays: Any = jnp if is_traced((values, observed)) else np
    require_unmasked(values, "y")
    values, observed = arrays.asarray(values), arrays.asarray(observed)
    if values.dtype.kind not in "fc":
        return values
    if observed.shape != shape:
        observed = observed.reshape(-1, *[1] * (values.ndim - 1))
    return arrays.where((observed != 0) | arrays.isfinite(values), values, 0)


def require_paired(X: Any, y: Any, prefix: str = "") -> None:
    if len(X) != len(y) or len(X) == 0:
        raise ValueError(
            f"{prefix}X has {len(X)} samples and {prefix}y has {len(y)}. Both need the same "
            "number, at least one, along axis 0."
        )


def paired_samples(X: Any, y: Any) -> tuple[Inexact[Array, "n ..."], Inexact[Array, "n ..."]]:
    X, y = as_samples(X, "X"), as_samples(y, "y")
    require_paired(X, y)
    return X, y
