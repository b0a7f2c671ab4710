"""Maps and sums over rows whose working memory, gradient included, does not grow with the rows.

The backward pass recomputes each tile instead of storing it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from .. import devices
from .basics import matmul

_CACHED = 2**14  # numbers
_TILE_COLUMNS, _SQUARE_TILE = 4096, 880
_HELD_WHOLE = 2  # tiles; a smaller product is not worth computing twice


def map_rows(
    function: Callable[[Any], Array], rows: PyTree[Array], row_cost: int
) -> Shaped[Array, "n ..."]:
    """`vmap(function)(rows)` in tiles, given how many numbers one row's work holds."""
    work = len(jax.tree.leaves(rows)[0]) * row_cost
    if work <= _CACHED:
        return jax.vmap(function)(rows)
    # XLA's CPU loops are fastest on one cached row at a time.
    tile = devices.by_platform(cpu=_CACHED, accelerator=2**24)
    if work <= tile:
        return jax.checkpoint(jax.vmap(function))(rows)
    rows_per_tile = tile // row_cost if tile >= 16 * row_cost else None
    function = jax.checkpoint(function, prevent_cse=False)
    return devices.on_each_device(
        lambda rows: jax.lax.map(function, rows, batch_size=rows_per_tile), rows
    )


def tile_rows(columns: int, *, for_moments: bool = False) -> int:
    """How many rows of a Gram matrix to hold at once.

    A tile of a sum of `columns×columns` moments must be large beside its own result.
    """
    rows = devices.by_platform(cpu=2**20, accelerator=2**26) // max(columns, 1)
    return max(rows, _TILE_COLUMNS if for_moments else 1)


def map_tiles(function: Callable[..., Any], size: int, *arrays: Array) -> Any:
    """A row-wise `function` of `arrays`, on `size` rows at a time."""
    if len(arrays[0]) <= size:
        return function(*arrays)
    whole, rest = _in_tiles(size, arrays)
    mapped = jax.lax.map(jax.checkpoint(lambda tile: function(*tile)), whole)
    mapped = jax.lax.collapse(mapped, 0, 2)
    return jnp.concatenate([mapped, function(*rest)]) if len(rest[0]) else mapped


def sum_tiles(function: Callable[..., PyTree[Array]], size: int, *arrays: Array) -> PyTree[Array]:
    """The sum of `function` over tiles of `size` rows of `arrays`."""
    if len(arrays[0]) <= size:
        return function(*arrays)
    whole, rest = _in_tiles(size, arrays)

    def of_tile(tile: Any) -> Any:  # JAX would hash a `function` that is a module
        return function(*tile)

    if len(rest[0]):
        total = function(*rest)
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, [x[0] for x in whole]))

    def add(total: Any, tile: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(of_tile)(tile)), None

    return jax.lax.scan(add, total, whole)[0]


def mean_tiles(function: Callable[..., PyTree[Array]], size: int, *arrays: Array) -> PyTree[Array]:
    """The same for a `function` that takes first each row's share of the whole."""
    count = len(arrays[0])
    return sum_tiles(function, size, jnp.full(count, 1 / count, arrays[0].real.dtype), *arrays)


def tiled_product(
    product: Callable[..., Array], X: Array, Z: Array | None, c: Array, cost: int = 1
) -> Array:
    """`product(X, Z, c)`, which sums over the rows of `Z` and `c`. No `Z` means `X` itself.

    Each pair of rows takes `cost` numbers.
    """
    # Over a mesh, tiles can make devices exchange rows, so there they wait until memory needs them.
    count = devices.device_count()
    if len(X) <= _HELD_WHOLE * tile_rows(cost * len(c)) * (1 if count == 1 else 8 * count):
        return product(X, Z, c)
    centers, columns = X if Z is None else Z, min(len(c), _TILE_COLUMNS)

    def rows(X: Array) -> Array:
        return sum_tiles(lambda Z, c: product(X, Z, c), columns, centers, c)

    return devices.on_each_device(lambda X: map_tiles(rows, tile_rows(cost * columns), X), X)


def symmetric_product(
    matrix: Callable[[Array, Array], Array], X: Array, c: Shaped[Array, "n k"]
) -> Shaped[Array, "n k"]:
    """`matrix(X, X) c` for a real symmetric matrix. Each tile also stands for its mirror image."""
    count = -(-len(X) // devices.by_platform(cpu=_SQUARE_TILE, accelerator=8192))
    size, rows = 16 * -(-len(X) // (16 * count)), len(X)
    X = X[np.arange(count * size) % rows].reshape(count, size, *X.shape[1:])
    c = jnp.pad(c, ((0, count * size - rows), (0, 0))).reshape(count, size, -1)

    @jax.checkpoint
    def products(X: Array, Z: Array, left: Array, right: Array) -> tuple[Array, Array]:
        tile = matrix(X, Z)
        return matmul(tile, right.astype(tile.dtype)), matmul(left.astype(tile.dtype).T, tile).T

    def add(total: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        upper, lower = products(X[i], X[j], c[i], c[j])
        return total.at[i].add(upper).at[j].add(jnp.where(i == j, 0, lower)), None

    pairs = jnp.asarray(np.column_stack(np.triu_indices(count)))
    total = jax.lax.scan(add, jnp.zeros_like(c), pairs)[0]
    return jax.lax.collapse(total, 0, 2)[:rows]


def _in_tiles(size: int, arrays: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
    """The whole tiles, stacked, and the rows left over."""
    count = len(arrays[0]) // size
    whole = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in arrays]
    return whole, [x[count * size :] for x in arrays]
