"""Leading eigenpairs of a Gram operator, with derivatives that a tie elsewhere leaves intact."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .bases import WHOLE
from .basics import adjoint, eigenpairs, matmul, one_by_one
from .derivatives import custom_jvp, pushforward, without_derivative
from .eigensolve import FACTOR_LIMIT
from .gram import Dense, Gram
from .iterative import conjugate_gradients
from .systems import linear_solve

# Directions, beyond twice those that are wanted. They cost little beside forming the entries anew.
_SPARE, _SPARE_IF_MATRIX_FREE = 10, 50
_WORTH_ITERATING = 8  # rows for each direction
_MOST_PASSES, _MOST_IF_MATRIX_FREE = 40, 300
_RESIDUAL = 20  # ulps of the largest eigenvalue, which a full decomposition leaves too
_RESIDUAL_IF_MATRIX_FREE = 1e-8


def leading_eigenpairs(
    matrix: Gram | Inexact[Array, "n n"], rank: int
) -> tuple[Float[Array, " rank"], Inexact[Array, "n rank"]]:
    """Largest first. A few of many come by subspace iteration, for which the matrix must be
    positive semidefinite. A large matrix-free operator is never formed, and gives NaN if its
    spectrum falls too slowly for that.
    """
    gram = matrix if isinstance(matrix, Gram) else Dense(matrix)
    if gram.is_dense or (gram.basis is WHOLE and _rows(gram) <= FACTOR_LIMIT):
        gram = Dense(gram.dense())
    fixed = without_derivative(gram)
    if gram.basis is not WHOLE:
        values, vectors = _from_blocks(fixed, rank)
    elif not gram.is_dense:
        is_found, pairs = _iterated(fixed, rank)
        values, vectors = (jnp.where(is_found, part, jnp.nan) for part in pairs)
    elif _rows(gram) >= _WORTH_ITERATING * (2 * rank + _SPARE):
        is_found, pairs = _iterated(fixed, rank)
        values, vectors = jax.lax.cond(
            is_found, lambda: pairs, lambda: _first(rank, *eigenpairs(fixed.dense()))
        )
    else:
        values, vectors = _first(rank, *_decomposed(fixed))
    # Under nested `vmap`s, a derivative rule needs all its arguments batched along the same axes.
    zero = 0 * jax.tree.leaves(fixed)[0].ravel()[0].real
    return _with_derivative(gram, values + zero, vectors + zero)


def _rows(gram: Gram) -> int:
    return gram.shape[0] * gram.shape[2]


def _times(gram: Gram, columns: Array) -> Array:
    return gram._apply(columns.reshape(*gram.shape[1:], -1)).reshape(columns.shape)


def _first(rank: int, values: Array, vectors: Array) -> tuple[Array, Array]:
    return values[::-1][:rank], vectors[:, ::-1][:, :rank]


def _generic(gram: Gram, count: int) -> Array:
    """Any generic columns serve. Fixed ones keep this a function of its arguments alone."""
    dtype = jax.eval_shape(lambda: gram.diagonal()).dtype
    return jnp.asarray(np.random.default_rng(0).normal(size=(_rows(gram), count)), dtype)


def _iterated(gram: Gram, rank: int) -> tuple[Array, tuple[Array, Array]]:
    spare = _SPARE if gram.is_dense else _SPARE_IF_MATRIX_FREE
    start = _generic(gram, min(2 * rank + spare, _rows(gram)))
    tolerance = _RESIDUAL * float(jnp.finfo(start.dtype).eps)
    tolerance = tolerance if gram.is_dense else max(tolerance, _RESIDUAL_IF_MATRIX_FREE)

    def improved(state: tuple[Any, ...]) -> tuple[Any, ...]:
        basis = jnp.linalg.qr(state[0])[0]
        images = _times(gram, basis)
        values, turn = _first(rank, *eigenpairs(matmul(adjoint(basis), images)))
        vectors = matmul(basis, turn)
        residuals = (matmul(images, turn) - vectors * values[None]) / values[0]
        is_over = ~(jnp.linalg.norm(residuals, axis=0).max() > tolerance)  # or NaN, which stays
        return images, state[1] + 1, is_over, (values, vectors)

    state = start, jnp.int32(0), jnp.array(False), (start[0, :rank].real, start[:, :rank])
    most = _MOST_PASSES if gram.is_dense else _MOST_IF_MATRIX_FREE
    *_, is_over, pairs = jax.lax.while_loop(lambda x: ~x[2] & (x[1] < most), improved, state)
    return is_over, pairs


def _decomposed(gram: Gram) -> Any:
    return gram.basis.each(lambda block: one_by_one(eigenpairs)(block.dense()), gram.pieces)


def _largest(gram: Gram, decomposed: Any, rank: int) -> Float[Array, " rank"]:
    values = gram.basis.each(lambda pairs: pairs[0], decomposed, at_once=True)
    return jnp.sort(gram.basis.listed(values))[::-1][:rank]


def _filtered(
    gram: Gram, decomposed: Any, gain: Callable[[Array, Array], Array], columns: Array
) -> Array:
    """Column `j` times a function of the operator: `gain(gap, is_tied)` to eigenvalue `j`."""
    own = _largest(gram, decomposed, columns.shape[1])
    tie = jnp.finfo(own.dtype).eps * jnp.abs(own).max()

    def filtered(part: Array, pairs: tuple[Array, Array]) -> Array:
        (values, axes), flat = pairs, jax.lax.collapse(part, 0, 2)
        gaps = jnp.tile(own, flat.shape[1] // len(own))[None] - values[:, None]
        gains = gain(gaps, jnp.abs(gaps) <= tie)
        return matmul(axes, gains * matmul(adjoint(axes), flat)).reshape(part.shape)

    by_sample = columns.reshape(*gram.shape[1:], -1)
    return gram.basis.mapped(filtered, by_sample, decomposed, at_once=True).reshape(columns.shape)


def _from_blocks(gram: Gram, rank: int) -> tuple[Array, Array]:
    """A block's eigenvalue has several eigenvectors, which projections find in any basis."""
    decomposed = _decomposed(gram)
    vectors = _filtered(gram, decomposed, lambda _, is_tied: is_tied, _generic(gram, rank))
    return _largest(gram, decomposed, rank), jnp.linalg.qr(vectors)[0]


@custom_jvp
def _with_derivative(gram: Gram, values: Array, vectors: Array) -> tuple[Array, Array]:
    return values, vectors


@_with_derivative.def_jvp
def _(primals: tuple[Any, ...], tangents: Any) -> tuple[Any, Any]:
    """An eigenvector turns toward all the others, but for those that it ties with."""
    gram, (values, vectors) = primals[0], _with_derivative(*primals)
    fixed, known, axes = without_derivative((gram, values, vectors))
    size = jnp.where(known.any(), jnp.abs(known).max(), 1)

    def along(X: Array, vectors: Array = vectors) -> Array:
        return (vectors.conj() * X).sum(axis=0, keepdims=True)

    def gap(X: Array) -> Array:
        """`λ − A` on each column, made invertible along its own eigenvector."""
        return X * values[None] - _times(gram, X) + size * vectors * along(X)

    if gram.is_dense or gram.basis is not WHOLE:
        decomposed = _decomposed(fixed)

        def off_own(rhs: Array) -> Array:
            return _filtered(fixed, decomposed, _inverse_gaps, rhs)
    else:

        def off_own(rhs: Array) -> Array:
            return _by_conjugate_gradients(fixed, known, axes, rhs)

    def solve(_: Any, rhs: Array) -> Array:
        own = axes * along(rhs, axes)
        return off_own(rhs - own) + own / size

    force = pushforward(lambda gram: _times(gram, vectors), gram, tangents[0])[1]
    turn = linear_solve(gap, solve, force - vectors * along(force))
    return (values, vectors), (along(force)[0].real, turn)


def _inverse_gaps(gaps: Array, is_tied: Array) -> Array:
    return jnp.where(is_tied, 0, 1 / gaps)


def _by_conjugate_gradients(gram: Gram, values: Array, vectors: Array, rhs: Array) -> Array:
    """`(λ_j − A)⁻¹` on column `j`. That matrix is definite beside the leading eigenvectors."""

    def beside(X: Array) -> Array:
        return X - matmul(vectors, matmul(adjoint(vectors), X))

    def one_pass(at: Any) -> tuple[Array, Array]:
        return at.residual, beside(at.direction * values[None] - _times(gram, at.direction))

    tolerance = float(jnp.finfo(values.dtype).eps) ** 0.5
    rest, is_reached = conjugate_gradients(one_pass, beside(rhs), tolerance, _MOST_IF_MATRIX_FREE)
    gaps = values[None] - values[:, None]
    gains = _inverse_gaps(gaps, jnp.abs(gaps) <= _RESIDUAL_IF_MATRIX_FREE * values[0])
    among = matmul(vectors, gains * matmul(adjoint(vectors), rhs))
    return among + jnp.where(is_reached, rest, jnp.nan)
