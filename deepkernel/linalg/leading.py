"""Leading eigenpairs of a Hermitian matrix, with derivatives that a tie elsewhere leaves intact."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .basics import adjoint, eigenpairs, matmul, one_by_one
from .derivatives import custom_jvp
from .systems import linear_solve

_SPARE = 10  # directions, beyond twice those that are wanted
_WORTH_ITERATING = 8  # rows for each direction
_MOST_PASSES = 40
_RESIDUAL = 20  # ulps of the largest eigenvalue, which a full decomposition leaves too


def leading_eigenpairs(
    matrix: Inexact[Array, "n n"], rank: int
) -> tuple[Float[Array, " rank"], Inexact[Array, "n rank"]]:
    """Largest first. A few of many come by subspace iteration, if the spectrum falls fast enough,
    and for that the matrix must be positive semidefinite.
    """
    fixed = jax.lax.stop_gradient(matrix)
    is_large = len(matrix) >= _WORTH_ITERATING * (2 * rank + _SPARE)
    values, vectors = (
        _iterated(fixed, rank) if is_large else _first(rank, *one_by_one(eigenpairs)(fixed))
    )
    # Under nested `vmap`s, a derivative rule needs all its arguments batched along the same axes.
    zeros = 0 * fixed[:, :rank]
    return _with_derivative(matrix, values + zeros[0].real, vectors + zeros)


def _first(rank: int, values: Array, vectors: Array) -> tuple[Array, Array]:
    return values[::-1][:rank], vectors[:, ::-1][:, :rank]


def _iterated(matrix: Array, rank: int) -> tuple[Array, Array]:
    def improved(state: tuple[Any, ...]) -> tuple[Any, ...]:
        basis = jnp.linalg.qr(state[0])[0]
        images = matmul(matrix, basis)
        values, turn = _first(rank, *eigenpairs(matmul(adjoint(basis), images)))
        vectors = matmul(basis, turn)
        residuals = (matmul(images, turn) - vectors * values[None]) / values[0]
        is_found = (
            jnp.linalg.norm(residuals, axis=0).max() <= _RESIDUAL * jnp.finfo(values.dtype).eps
        )
        return images, state[1] + 1, is_found, (values, vectors)

    # Any generic start serves. A fixed one keeps this a function of its arguments alone.
    start = np.random.default_rng(0).normal(size=(len(matrix), 2 * rank + _SPARE))
    start = jnp.asarray(start, matrix.dtype)
    state = start, jnp.int32(0), jnp.array(False), (start[0, :rank].real, start[:, :rank])
    *_, is_found, pairs = jax.lax.while_loop(
        lambda state: ~state[2] & (state[1] < _MOST_PASSES), improved, state
    )
    return jax.lax.cond(is_found, lambda: pairs, lambda: _first(rank, *eigenpairs(matrix)))


@custom_jvp
def _with_derivative(matrix: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    return values, vectors


@_with_derivative.def_jvp
def _(primals: tuple[Array, ...], tangents: Any) -> tuple[Any, Any]:
    """An eigenvector turns toward all the others, so this takes the whole decomposition."""
    matrix, (values, vectors) = primals[0], _with_derivative(*primals)
    others, axes = _first(len(matrix), *one_by_one(eigenpairs)(jax.lax.stop_gradient(matrix)))
    gaps = others[None, : len(values)] - others[:, None]
    size = jnp.abs(others).max()
    gaps += size * jnp.eye(*gaps.shape, dtype=gaps.dtype)
    tied = jnp.abs(gaps) <= jnp.finfo(gaps.dtype).eps * size  # these have no derivative

    def along(X: Array) -> Array:
        return (vectors.conj() * X).sum(axis=0, keepdims=True)

    def gap(X: Array) -> Array:
        """`λ − A` on each column, made invertible along its own eigenvector."""
        return X * values[None] - matmul(matrix, X) + size * vectors * along(X)

    def solve(_: Any, rhs: Array) -> Array:
        return matmul(axes, jnp.where(tied, 0, 1 / gaps) * matmul(adjoint(axes), rhs))

    force = matmul(tangents[0], vectors)
    turn = linear_solve(gap, solve, force - vectors * along(force))
    return (values, vectors), (along(force)[0].real, turn)
