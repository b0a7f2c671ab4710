"""Preconditioned conjugate gradients, for each column of a right-hand side."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact

from .basics import einsum


class Search(NamedTuple):
    solution: Array
    direction: Array
    residual: Array
    distance: Array  # from the solution, squared, as the preconditioner estimates it
    size: Array  # the solution's, in the same measure
    passes: Array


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
        return Search(
            search.solution + length * search.direction,
            descent - ratio(dot(descent, turn), curvature) * search.direction,
            residual,
            dot(descent, residual),
            jnp.where(search.size == 0, dot(descent, residual), search.size),
            search.passes + 1,
        )

    def goes_on(search: Search) -> Array:
        return (search.distance > tolerance**2 * search.size).any() & (search.passes < max_passes)

    direction = precondition(start)
    size = dot(direction, start)
    first = Search(jnp.zeros_like(start), direction, start, 1 + size, size, jnp.zeros((), int))
    last = jax.lax.while_loop(goes_on, step, first)
    return last.solution, last.distance <= tolerance**2 * last.size
