"""Choosing an expansion's centers, and the units that they train in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..checks import as_inexact, is_traced, require_count, require_key, working_dtype
from ..parameters import InUnits, frozen
from ..programs import ONCE, Program
from ..sampling import round_keys, shuffled_indices, shuffled_on_host


def random_centers(X: Any, count: int, key: Any) -> Inexact[Array, "m ..."]:
    """At most `count` of the checked inputs. Only they go to the device."""
    require_key(key)
    count = min(require_count(count, "num_centers"), len(X))
    keys = Program(round_keys, ONCE)(key)
    if is_traced((X, keys)):
        return as_inexact(X)[shuffled_indices(key, len(X), count)]
    rows = shuffled_on_host(np.asarray(keys)[None], len(X), np.arange(count)[None])[0]
    return jax.device_put(np.asarray(X)[rows].astype(working_dtype(X.dtype)))


def as_centers(points: Array, trains: bool = True) -> InUnits:
    return InUnits(points if trains else frozen(points), unit_of(points))


def unit_of(X: Inexact[Array, "n ..."]) -> Float[Array, ""]:
    """The spread of the coordinates, as a power of two so that scaling by it is exact."""
    spread = jnp.sqrt(jnp.var(jax.lax.stop_gradient(X), axis=0).mean())
    exponent = jnp.round(jnp.log2(jnp.where(spread > 0, spread, 1)))
    return jnp.ldexp(jnp.ones_like(spread), exponent.astype(int))
