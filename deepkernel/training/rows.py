"""A data set's columns, checked."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..checks import (
    as_samples,
    checked_samples,
    is_traced,
    on_host,
    require_paired,
    require_type,
    require_unmasked,
    without_gaps,
    working_dtype,
)
from ..programs import size_class

Extras = dict[str, Any]  # further arrays with an entry for each row, by the loss's keywords


def as_batch(X: Any, y: Any, extras: Extras) -> tuple[Any, ...]:
    return (X, y, extras) if extras else (X, y)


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
        given = extras if isinstance(extras, Mapping) else {"weights": extras}
        y = _column(without_gaps(y, given.get("observed")), f"{prefix}y")
        require_paired(X, y, prefix)
        extras = {
            name: (_column if name == "weights" else _extra)(x, prefix + name)
            for name, x in given.items()
            if x is not None
        }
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
        dtypes = working_dtype(X.dtype), _kept_dtype(y), jax.tree.map(_own_dtype, extras)
        return cls(X, y, extras, as_batch(*dtypes))

    @classmethod
    def weighted(cls, X: Any, y: Any, weights: Any, extras: Any) -> "Rows":
        """A whole data set."""
        require_type(
            extras, Mapping | None, "extras", 'a dict of arrays, such as {"limit": limits}'
        )
        if weights is not None and "weights" in (extras or ()):
            raise ValueError('sample_weight is the extra "weights". Give only one of them.')
        return cls.checked(X, y, {"weights": weights, **(extras or {})}).normalized()

    def normalized(self, prefix: str = "") -> "Rows":
        """With any weights scaled to a mean of 1."""
        if (weights := self.extras.get("weights")) is None:
            return self
        if not is_traced(weights) and not (weights := np.asarray(weights, float)).any():
            raise ValueError(
                f"The {prefix}weights are all zero, which leaves no row to learn from."
            )
        extras = self.extras | {"weights": weights / weights.mean()}
        return self._replace(
            extras=extras, dtypes=(*self.dtypes[:2], jax.tree.map(_own_dtype, extras))
        )

    @property
    def columns(self) -> tuple[Any, ...]:
        return as_batch(self.X, self.y, self.extras)

    def mapped(self, function: Callable[..., Any], *others: "Rows") -> "Rows":
        """With `function` of each column, and of the same column of `others`."""
        X, y, extras = jax.tree.map(function, *(rows[:3] for rows in (self, *others)))
        return Rows(X, y, extras, self.dtypes)

    def take(self, rows: Any = slice(None)) -> tuple[Any, ...]:
        """Those rows as a batch."""
        return jax.tree.map(lambda x, t: x[rows].astype(t, copy=False), self.columns, self.dtypes)


def _column(values: Any, name: str) -> Any:
    return jnp.asarray(values) if is_traced(values) else _kept_on_device(values, name)


def _extra(values: Any, name: str) -> Any:
    """The library computes nothing with it, so it may hold NaN or infinity."""
    if is_traced(values) or isinstance(values, Array):
        return jnp.atleast_1d(jnp.asarray(values))
    require_unmasked(values, name)
    if (values := np.atleast_1d(values)).dtype.kind not in "biufc":
        raise ValueError(f"{name} must hold numbers, not {values.dtype}. Encode it as numbers.")
    if values.dtype.kind in "iu" and (values.astype(_own_dtype(values)) != values).any():
        raise ValueError(f"{name} has integers beyond {_own_dtype(values)}. Number them from 0.")
    return values


def _own_dtype(values: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(values.dtype.type)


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
