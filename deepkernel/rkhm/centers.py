"""Choosing an expansion's centers, and the units that they train in."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..checks import as_inexact, is_traced, require_count, require_key, working_dtype
from ..parameters import InUnits, frozen
from ..sampling import shuffled_indices


def random_centers(X: Any, count: int, key: Any) -> Inexact[Array, "m ..."]:
    """At most `count` of the checked inputs. Only they go to the device."""
    require_key(key)
    count = min(require_count(count, "num_centers"), len(X))
    rows = eqx.filter_jit(shuffled_indices)(key, len(X), count)
    if is_traced((X, rows)):
        return as_inexact(X)[rows]
    return jax.device_put(np.asarray(X)[np.asarray(rows)].astype(working_dtype(X.dtype)))


def as_centers(points: Array, trains: bool = True) -> InUnits:
    return InUnits(points if trains else frozen(points), unit_of(points))


def unit_of(X: Inexact[Array, "n ..."]) -> Float[Array, ""]:
    """The spread of the coordinates, as a power of two so that scaling by it is exact."""
    spread = jnp.sqrt(jnp.var(jax.lax.stop_gradient(X), axis=0).mean())
    exponent = jnp.round(jnp.log2(jnp.where(spread > 0, spread, 1)))
    return jnp.ldexp(jnp.ones_like(spread), exponent.astype(int))
