"""Cholesky factors of Gram matrices, and solves with them."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from ..devices import by_platform
from .basics import adjoint, matmul
from .derivatives import custom_jvp
from .jitter import jitter

_BLOCKED_FROM, _MATRIX_BLOCKED_FROM = 800, 384  # rows
_BLOCKS = 4


def unwhiten(
    gram: Inexact[Array, "n n"], weights: Inexact[Array, "n *k"], wanted: float, least: Any = None
) -> Inexact[Array, "n *k"]:
    """`L*⁻¹ weights`, where `L L* = gram + jitter·mean(diag gram)·I`; NaN if that is indefinite.

    What is added is raised to `least`.
    """
    size = len(gram)
    scale = gram.ravel()[:: size + 1].real.mean()
    shift = jitter(size, gram.dtype, wanted, worst_case=True) * jnp.where(scale == 0, 1, scale)
    shift = shift if least is None else jnp.maximum(shift, least)
    # The same matrix, in the column-major order that LAPACK takes without a copy.
    matrix = adjoint(gram + shift * jnp.eye(size, dtype=gram.dtype))
    factor = jax.lax.linalg.cholesky(jax.lax.stop_gradient(matrix), symmetrize_input=False)
    return _unwhiten(matrix, factor, weights.reshape(len(weights), -1)).reshape(weights.shape)


@custom_jvp
def _unwhiten(matrix: Array, factor: Array, weights: Array) -> Array:
    return solve_upper(factor, weights)


@_unwhiten.def_jvp
def _(primals: tuple[Array, Array, Array], tangents: Any) -> tuple[Array, Array]:
    matrix, known, weights = primals
    factor = with_derivative(matrix, known)
    change = jnp.zeros_like(weights) if tangents[2] is None else tangents[2]
    if tangents[0] is not None:
        change -= matmul(_relative_change(factor, tangents[0]), weights)
    return _unwhiten(*primals), solve_upper(factor, change)


@custom_jvp
def with_derivative(matrix: Array, factor: Array) -> Array:
    """`factor` itself, with the derivative that it has as the Cholesky factor of `matrix`."""
    return factor


@with_derivative.def_jvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    factor = with_derivative(*primals)
    return factor, matmul(factor, adjoint(_relative_change(factor, tangents[0])))


def _relative_change(factor: Array, change: Array) -> Array:
    """`(L⁻¹ dL)*`, given the change of `L L*`, with no transposed copy between its solves."""
    share = jnp.tri(len(factor), dtype=factor.dtype) - jnp.eye(len(factor), dtype=factor.dtype) / 2
    if len(factor) >= by_platform(cpu=_MATRIX_BLOCKED_FROM, accelerator=math.inf):
        # LAPACK has one core while a deep model trains, and products have them all.
        divided = partial(_divided, _blocks(factor))
        return share.T * divided(adjoint(divided(change)))
    whitened = jax.lax.linalg.triangular_solve(
        factor, solve_lower(factor, change), lower=True, transpose_a=True, conjugate_a=True
    )
    return share.T * adjoint(whitened)


def _blocks(factor: Array) -> list[tuple[slice, Array, Array]]:
    """For each block of rows: the part left of the diagonal, and the inverse of that on it."""
    edges = [len(factor) * block // _BLOCKS for block in range(_BLOCKS + 1)]
    return [
        (
            slice(start, stop),
            factor[start:stop, :start],
            solve_lower(factor[start:stop, start:stop], jnp.eye(stop - start, dtype=factor.dtype)),
        )
        for start, stop in itertools.pairwise(edges)
    ]


def _divided(blocks: list[tuple[slice, Array, Array]], rows: Array) -> Array:
    """`rows·L*⁻¹`, for one row or a matrix."""
    solved, parts = rows[..., :0], jnp.split(rows, [b[0].start for b in blocks[1:]], axis=-1)
    for (_, panel, inverse), part in zip(blocks, parts, strict=True):
        rest = part - matmul(solved, adjoint(panel)) if panel.size else part
        solved = jnp.concatenate([solved, matmul(rest, adjoint(inverse))], axis=-1)
    return solved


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
    blocks = _blocks(factor)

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
