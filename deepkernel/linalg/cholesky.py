"""Cholesky factors of Gram matrices, and solves with them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from .basics import adjoint, matmul

_BLOCKED_FROM = 800  # rows
_BLOCKS = 4


def cholesky(gram: Inexact[Array, "n n"], jitter: float = 0.0) -> Inexact[Array, "n n"]:
    """Lower `L` with `L L* = gram + jitter·mean(diag gram)·I`, or NaN if `gram` is indefinite.

    The jitter is raised to the factorization's rounding error, so a singular `gram` has a factor.
    """
    size = len(gram)
    scale = jnp.diagonal(gram).real.mean()
    shift = max(jitter, least_jitter(size, gram.dtype)) * jnp.where(scale == 0, 1, scale)
    return jnp.linalg.cholesky(gram + shift * jnp.eye(size, dtype=gram.dtype))


def least_jitter(size: int, dtype: Any) -> float:
    """Enough for duplicate rows, whose rounding errors all have one sign and so add up."""
    return 4 * (size + 8) * float(jnp.finfo(dtype).eps)


def solve_lower(
    factor: Inexact[Array, "n n"], rhs: Inexact[Array, "n *k"]
) -> Inexact[Array, "n *k"]:
    """`L⁻¹ rhs`."""
    return solve_triangular(factor, rhs.reshape(len(rhs), -1), lower=True).reshape(rhs.shape)


def solve_upper(
    factor: Inexact[Array, "n n"], rhs: Inexact[Array, "n *k"]
) -> Inexact[Array, "n *k"]:
    """`L*⁻¹ rhs`."""
    solution = solve_triangular(factor, rhs.reshape(len(rhs), -1), lower=True, trans="C")
    return solution.reshape(rhs.shape)


def vector_solvers(
    factor: Inexact[Array, "n n"],
) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """`solve_lower` and `solve_upper` for an iteration that calls them on one vector at a time.

    A triangular solve with one vector is several times slower than a product, so a large factor's
    diagonal blocks are inverted once.
    """
    if len(factor) < _BLOCKED_FROM:
        return partial(solve_lower, factor), partial(solve_upper, factor)
    edges = [len(factor) * block // _BLOCKS for block in range(_BLOCKS + 1)]
    blocks = [
        (
            slice(start, stop),
            factor[start:stop, :start],
            solve_lower(factor[start:stop, start:stop], jnp.eye(stop - start, dtype=factor.dtype)),
        )
        for start, stop in itertools.pairwise(edges)
    ]

    def lower(rhs: Array) -> Array:
        solved = rhs[:0]
        for rows, panel, inverse in blocks:
            solved = jnp.concatenate([solved, matmul(inverse, rhs[rows] - matmul(panel, solved))])
        return solved

    def upper(rhs: Array) -> Array:
        rhs, parts = rhs.conj(), []
        for rows, panel, inverse in reversed(blocks):
            parts.append(matmul(rhs[rows], inverse))
            rhs = rhs[: rows.start] - matmul(parts[-1], panel)
        return jnp.concatenate(parts[::-1]).conj()

    return lower, upper


def inverse_from_factor(factor: Inexact[Array, "n n"]) -> Inexact[Array, "n n"]:
    """`(L L*)⁻¹`, by halves: under a third of the work of solving against the identity."""
    if len(factor) < _BLOCKED_FROM:
        return solve_upper(factor, solve_lower(factor, jnp.eye(len(factor), dtype=factor.dtype)))
    half = len(factor) // 2
    first, second = factor[:half, :half], inverse_from_factor(factor[half:, half:])
    regression = solve_upper(first, adjoint(factor[half:, :half]))
    corner = -matmul(regression, second)
    top = inverse_from_factor(first) - matmul(corner, adjoint(regression))
    return jnp.block([[top, corner], [adjoint(corner), second]])
