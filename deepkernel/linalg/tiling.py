"""Row-wise maps whose working memory, gradient included, does not grow with the rows."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PyTree, Shaped

_CPU_TILE = 2**14  # numbers; XLA's CPU loops are fastest on one cached row at a time
_ACCELERATOR_TILE = 2**24


def map_rows(
    function: Callable[[Any], Array], rows: PyTree[Array], row_cost: int
) -> Shaped[Array, "n ..."]:
    """`vmap(function)(rows)` in tiles, given how many numbers one row's work holds.

    The backward pass recomputes each tile instead of storing it.
    """
    tile = _CPU_TILE if jax.default_backend() == "cpu" else _ACCELERATOR_TILE
    if len(jax.tree.leaves(rows)[0]) * row_cost <= tile:
        return jax.vmap(function)(rows)
    rows_per_tile = tile // row_cost if tile >= 16 * row_cost else None
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), rows, batch_size=rows_per_tile)
