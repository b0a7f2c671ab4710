"""The one rule for what is added to a Gram matrix's diagonal, so that it has a factor."""

from typing import Any

import jax.numpy as jnp


def jitter(size: int, dtype: Any, wanted: float = 0.0, *, worst_case: bool = False) -> float:
    """`wanted`, or else the matrix's rounding error if that is more, relative to the diagonal.

    Independent errors add up as the root of the size. In the `worst_case` rows are duplicates,
    whose errors all have one sign. A factorization that is not tried again must assume that.
    """
    ulps = 4 * (size + 8) if worst_case else 2 * size**0.5
    return max(wanted, ulps * float(jnp.finfo(dtype).eps))
