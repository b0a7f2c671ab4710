"""What is known about each target: whether it was observed, and with how much noise."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..programs import size_class

IS_OWN = "_is_own"  # the extra that tells a batch's rows from its padding
MOST_PADDED = 1024  # rows; beyond, the work on the padding would cost more than compiling


class Observations(eqx.Module):
    """Each array has one column, or one for each output."""

    known_noise: Float[Array, "n #outputs"] | None
    observed: Bool[Array, "n #outputs"] | None

    @classmethod
    def checked(cls, y: Any, known_noise: Any, observed: Any) -> Self:
        observed = None if observed is None else mask_of(y, observed)
        if known_noise is None:
            return cls(None, observed)
        arrays: Any = jnp if checks.is_traced((known_noise, observed)) else np
        if np.ndim(known_noise) == 0:
            known_noise = arrays.full(len(y), known_noise)
        noise = _by_row(known_noise, y, "known_noise").astype(jnp.result_type(float))
        is_right = (noise >= 0) & (noise < np.inf)
        is_wrong = ~is_right if observed is None else ~is_right & observed
        if (known := checks.on_host(is_wrong)) is not None and known.any():
            raise ValueError(
                f"known_noise must hold variances, finite and zero or positive, and row "
                f"{np.argwhere(known)[0, 0]} does not. Leave a target out by observed=."
            )
        is_read = is_wrong.any(axis=1, keepdims=True) if noise.shape[1] == 1 else is_wrong
        return cls(arrays.where(is_right, noise, arrays.where(is_read, np.nan, 0)), observed)

    def count_rows(self, rows: int) -> Any:
        """Of so many, those with a target."""
        return rows if self.observed is None else jnp.maximum(self.observed.any(axis=1).sum(), 1)

    def _variances(self, noise: Array) -> Float[Array, "#n #outputs"]:
        """With the model's own `noise`. That of a missing target is infinite."""
        total = noise.reshape(1, -1) + (0 if self.known_noise is None else self.known_noise)
        return total if self.observed is None else jnp.where(self.observed, total, jnp.inf)

    def lowest(self, noise: Array) -> Float[Array, ""]:
        """Of the targets' variances. A minibatch may have none."""
        lowest = self._variances(noise).min()
        return jnp.where(lowest == jnp.inf, noise.min(), lowest)

    def scales(self, noise: Array, least: Any) -> tuple[Array, Float[Array, "#n #outputs"] | None]:
        """The lowest variance, and the factor that gives each target that one. Variances are
        raised to `least`, and a missing target's factor is zero.
        """
        if noise.size == 1 and self.known_noise is None:
            mask = None if self.observed is None else self.observed.astype(noise.dtype)
            return jnp.maximum(noise.reshape(()), least), mask
        total = jnp.maximum(self._variances(noise), least)
        lowest, is_missing = (
            jax.lax.stop_gradient(jnp.maximum(self.lowest(noise), least)),
            total == jnp.inf,
        )
        scales = jnp.sqrt(lowest / jnp.where(is_missing, lowest, total))
        return lowest, jnp.where(is_missing, 0, scales)


def mask_of(y: Any, observed: Any) -> Bool[Array, "n #outputs"]:
    mask = _by_row(observed, y, "observed")
    if (known := checks.on_host(mask)) is not None and not np.isin(known, (0, 1)).all():
        raise ValueError("observed must hold True for each target that is known, and else False.")
    return mask != 0


def require_observed(mask: Any) -> None:
    if mask is not None and (known := checks.on_host(mask)) is not None and not known.any():
        raise ValueError("No target is observed. Set observed to True where a target is known.")


def _by_row(values: Any, y: Any, name: str) -> Any:
    checks.require_unmasked(values, name)
    values, shape = (jnp if checks.is_traced(values) else np).asarray(values), np.shape(y)
    if values.shape not in (shape, shape[:1], (*shape[:1], 1)) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} needs a real number for each row, or for each entry of y, whose shape is "
            f"{shape}; got {values.dtype} of shape {values.shape}."
        )
    return values.reshape(len(values), math.prod(values.shape[1:]))


def padded(columns: Any, per_doubling: int = 16) -> tuple[Any, Bool[np.ndarray, " n"]]:
    """Each array filled up to its size class with copies, and which rows are its own."""
    count = len(jax.tree.leaves(columns)[0])
    places = np.arange(size_class(count, per_doubling))
    return jax.tree.map(lambda x: np.asarray(x)[places % count], columns), places < count


def among(observed: Any, is_own: Any) -> Any:
    """A mask that also leaves the padding out."""
    if observed is None:
        return is_own
    return (observed != 0) & is_own.reshape(-1, *[1] * (observed.ndim - 1))
