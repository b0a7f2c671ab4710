"""Sampling without replacement, at a cost that does not grow with the population.

A permutation is a Feistel network, so no entry depends on another and nothing is stored. It acts
on a power of four, and an index that lands beyond the population walks on until it returns.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

_ROUNDS = 8


def round_keys(key: PRNGKeyArray) -> UInt32[Array, " rounds"]:
    """What picks a permutation."""
    return jax.random.bits(key, (_ROUNDS,), jnp.uint32)


def shuffled_indices(
    key: PRNGKeyArray, size: int, count: int, start: int | Int[Array, ""] = 0
) -> Int[Array, " count"]:
    """Entries `start` to `start + count` of the permutation of `range(size)` that `key` picks."""
    keys = round_keys(key)

    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, moving = state
        moved = jax.lax.fori_loop(0, _ROUNDS, lambda at, x: _round(x, keys[at], size), index)
        index = jnp.where(moving, moved, index)
        return index, index >= size

    first = (start + jnp.arange(count)).astype(jnp.uint32)
    indices, _ = jax.lax.while_loop(lambda state: state[1].any(), walk, (first, first < size))
    return indices.astype(jnp.int32)


def shuffled_on_host(
    keys: UInt32[np.ndarray, "k rounds"], size: int, places: Int[np.ndarray, "k count"]
) -> Int[np.ndarray, "k count"]:
    """The entries at `places` of several of the same permutations. No size compiles anything."""
    indices, moving = places.astype(np.uint32).ravel(), np.arange(places.size)
    while len(moving):
        moved = indices[moving]
        for key in keys.T[:, moving // places.shape[1]]:
            moved = _round(moved, key, size)
        indices[moving], moving = moved, moving[moved >= size]
    return indices.reshape(places.shape).astype(np.intp)


def _round(index: Any, key: Any, size: int) -> Any:
    half_bits = max(2, -(-(size - 1).bit_length() // 2))
    mask = np.uint32((1 << half_bits) - 1)
    left, right = index >> half_bits, index & mask
    bits = right + key
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return (right << half_bits) | (left ^ ((bits ^ (bits >> 16)) & mask))
