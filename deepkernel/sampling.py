"""Sampling without replacement, at a cost that does not grow with the population."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

_ROUNDS = 8


def shuffled_indices(
    key: PRNGKeyArray, size: int, count: int, start: int | Int[Array, ""] = 0
) -> Int[Array, " count"]:
    """Entries `start` to `start + count` of the permutation of `range(size)` that `key` picks.

    The permutation is a Feistel network, so no entry depends on another and nothing is stored.
    """
    half_bits = max(2, -(-(size - 1).bit_length() // 2))
    mask = jnp.uint32((1 << half_bits) - 1)
    round_keys = jax.random.bits(key, (_ROUNDS,), jnp.uint32)

    def permute(index: UInt32[Array, " count"]) -> UInt32[Array, " count"]:
        def one_round(step: Array, index: Array) -> Array:
            left, right = index >> half_bits, index & mask
            return (right << half_bits) | (left ^ (_scramble(right + round_keys[step]) & mask))

        return jax.lax.fori_loop(0, _ROUNDS, one_round, index)

    # The network permutes a power of four; indices that land beyond `size` walk on until they
    # return.
    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, moving = state
        index = jnp.where(moving, permute(index), index)
        return index, index >= size

    first = (start + jnp.arange(count)).astype(jnp.uint32)
    indices, _ = jax.lax.while_loop(lambda state: state[1].any(), walk, (first, first < size))
    return indices.astype(jnp.int32)


def _scramble(bits: UInt32[Array, " count"]) -> UInt32[Array, " count"]:
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)
