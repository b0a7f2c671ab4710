"""Preconditioned conjugate gradients, for each column of a right-hand side."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .basics import einsum


class Search(NamedTuple):
    solution: Array
    direction: Array
    residual: Array
    distance: Array  # from the solution, squared, as the preconditioner estimates it
    size: Array  # the solution's, in the same measure
    passes: Array
    record: Any  # each pass's step length, and the share of the last direction in the next

    @property
    def error(self) -> Array:
        """The distance, relative to the size."""
        return jnp.sqrt(jnp.maximum(self.distance, 0) / jnp.where(self.size == 0, 1, self.size))


def conjugate_gradients(
    one_pass: Callable[[Search], tuple[Array, Array]],
    start: Inexact[Array, "n *k"],
    tolerance: float,
    max_passes: int,
    precondition: Callable[[Array], Array] = lambda residual: residual,
) -> tuple[Inexact[Array, "n *k"], Bool[Array, "1 *k"]]:
    """The solution of `H x = b`, and whether it was reached.

    `one_pass` gives the residual `b − H solution` and `H direction`. It may return the search's
    own residual, and then `start` is `b`. Or it takes the true one, so that no rounding adds up,
    and then `start` may be zero.
    """
    last = searched(one_pass, start, tolerance, max_passes, precondition)
    return last.solution, last.distance <= tolerance**2 * last.size


def searched(
    one_pass: Callable[[Search], tuple[Array, Array]],
    start: Inexact[Array, "n *k"],
    tolerance: float,
    max_passes: int,
    precondition: Callable[[Array], Array],
    records: bool = False,
    largest: float = math.inf,
) -> Search:
    """Where `conjugate_gradients` ends. A size counts as at most `largest`."""

    def dot(left: Array, right: Array) -> Array:
        return einsum("i...,i...->...", left.conj(), right).real[None]

    def ratio(above: Array, below: Array) -> Array:
        return jnp.where(below == 0, 0, above / below)

    def step(search: Search) -> Search:
        residual, turn = one_pass(search)
        curvature = dot(search.direction, turn)
        length = ratio(dot(search.direction, residual), curvature)
        residual = residual - length * turn
        descent = precondition(residual)
        share, record = -ratio(dot(descent, turn), curvature), search.record
        return Search(
            search.solution + length * search.direction,
            descent + share * search.direction,
            residual,
            dot(descent, residual),
            jnp.where(search.size == 0, dot(descent, residual), search.size),
            search.passes + 1,
            record.at[search.passes].set(jnp.concatenate([length, share])) if records else None,
        )

    def goes_on(search: Search) -> Array:
        return (search.distance > tolerance**2 * search.size).any() & (search.passes < max_passes)

    direction = precondition(start)
    size = jnp.minimum(dot(direction, start), largest)
    record = jnp.zeros((max_passes, 2, *size.shape[1:]), size.dtype) if records else None
    first = jnp.zeros_like(start), direction, start, 1 + size, size, jnp.zeros((), int), record
    return jax.lax.while_loop(goes_on, step, Search(*first))


def mean_logarithm(search: Search) -> Float[Array, " k"]:
    """`u* log(A) u` for the preconditioned matrix `A ⪰ I` and each unit right-hand side `u`.

    The record holds Lanczos's tridiagonal matrix `T`. Its resolvent at `−t` is a continued
    fraction, and `log λ = ∫ 1/(1 + t) − 1/(λ + t) dt`.
    """
    lengths, shares = search.record[:, 0], search.record[:, 1]
    shifts = jnp.exp(jnp.arange(-24, 48, 0.5, dtype=lengths.dtype))[:, None]

    def from_the_next(tail: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        length, share = (part[None] for part in row)
        # In this form nothing is subtracted. An infinite tail ends the fraction.
        return jnp.where(length > 0, shifts + 1 / (length + share / tail), jnp.inf), None

    end = jnp.full((len(shifts), lengths.shape[1]), jnp.inf, lengths.dtype)
    pivots = jax.lax.scan(from_the_next, end, (lengths, shares), reverse=True)[0]
    return (shifts / (1 + shifts) - shifts / pivots).sum(axis=0) / 2
