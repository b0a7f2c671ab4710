"""Maps and sums over rows whose working memory, gradient included, does not grow with the rows.

The backward pass recomputes each tile instead of storing it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from .. import devices


def map_rows(
    function: Callable[[Any], Array], rows: PyTree[Array], row_cost: int
) -> Shaped[Array, "n ..."]:
    """`vmap(function)(rows)` in tiles, given how many numbers one row's work holds."""
    # XLA's CPU loops are fastest on one cached row at a time.
    tile = devices.by_platform(cpu=2**14, accelerator=2**24)
    if len(jax.tree.leaves(rows)[0]) * row_cost <= tile:
        return jax.vmap(function)(rows)
    rows_per_tile = tile // row_cost if tile >= 16 * row_cost else None
    function = jax.checkpoint(function, prevent_cse=False)
    return devices.on_each_device(
        lambda rows: jax.lax.map(function, rows, batch_size=rows_per_tile), rows
    )


def gram_tile_rows(columns: int) -> int:
    """How many rows of a Gram matrix to hold at once."""
    return max(1, devices.by_platform(cpu=2**20, accelerator=2**26) // max(columns, 1))


def map_tiles(function: Callable[..., Array], size: int, *arrays: Array) -> Shaped[Array, "n ..."]:
    """A row-wise `function` of `arrays`, on `size` rows at a time."""
    if len(arrays[0]) <= size:
        return function(*arrays)
    whole, rest = _in_tiles(size, arrays)
    mapped = jax.lax.map(lambda tile: jax.checkpoint(function)(*tile), whole)
    mapped = jax.lax.collapse(mapped, 0, 2)
    return jnp.concatenate([mapped, function(*rest)]) if len(rest[0]) else mapped


def sum_tiles(function: Callable[..., PyTree[Array]], size: int, *arrays: Array) -> PyTree[Array]:
    """The sum of `function` over tiles of `size` rows of `arrays`."""
    if len(arrays[0]) <= size:
        return function(*arrays)
    whole, rest = _in_tiles(size, arrays)
    if len(rest[0]):
        total = function(*rest)
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *(x[0] for x in whole)))

    def add(total: Any, tile: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(function)(*tile)), None

    return jax.lax.scan(add, total, whole)[0]


def _in_tiles(size: int, arrays: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
    """The whole tiles, stacked, and the rows left over."""
    count = len(arrays[0]) // size
    whole = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in arrays]
    return whole, [x[count * size :] for x in arrays]
