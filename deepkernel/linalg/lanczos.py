"""The top eigenvector by thick-restart Lanczos. Not differentiable: see `eigen`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .basics import matmul, safe_sqrt

ACCEPTED_RESIDUAL = 1e-3
_BASIS = 20
_KEPT = 10
_MAX_CYCLES = 60


class _Krylov(NamedTuple):
    basis: Array  # orthonormal rows; those not yet computed are zero
    projected: Array  # the operator in that basis, upper triangle
    residual: Array
    cycle: Array
    value: Array
    gain: Array  # of the value in the last cycle, relative to it


def lanczos(
    apply: Callable[[Array], Array],
    start: Inexact[Array, " n"],
    tolerance: float,
    metric: Callable[[Array], Array] = lambda vector: vector,
) -> tuple[Inexact[Array, " n"], Float[Array, ""]]:
    """The top eigenvector of `apply` and its residual relative to the eigenvalue.

    `apply` must be positive semidefinite in the inner product `u* metric(v)`.
    """
    eps = jnp.finfo(start.dtype).eps

    def length(vector: Array) -> Array:
        largest = jnp.abs(vector).max()
        scaled = vector / jnp.where(largest == 0, 1, largest)  # squares must not overflow
        return largest * safe_sqrt(matmul(scaled.conj(), metric(scaled)).real)

    def extend(step: Array, state: _Krylov) -> _Krylov:
        vector = apply(state.basis[step])
        column = jnp.zeros(_BASIS + 1, start.dtype)
        overlap = column
        for _ in range(2):  # one pass loses orthogonality
            overlap = matmul(state.basis.conj(), metric(vector))
            vector, column = vector - matmul(overlap, state.basis), column + overlap
        remainder = length(vector)
        # An invariant subspace (at once, for a multiple of the identity) already holds the answer.
        # A remainder no larger than the second pass's correction is rounding, and not orthogonal.
        exhausted = remainder <= eps * jnp.abs(column).max() + 2 * jnp.abs(overlap).sum()
        return state._replace(
            basis=state.basis.at[step + 1].set(jnp.where(exhausted, 0, vector / remainder)),
            projected=state.projected.at[:, step].set(column[:_BASIS]),
            residual=jnp.where(exhausted, 0, remainder),
        )

    def cycle(state: _Krylov) -> _Krylov:
        state = jax.lax.fori_loop(jnp.where(state.cycle == 0, 0, _KEPT), _BASIS, extend, state)
        upper = jnp.triu(state.projected, 1)
        values, vectors = jnp.linalg.eigh(jnp.triu(state.projected) + upper.T.conj())
        values, vectors = values[::-1][:_KEPT], vectors[:, ::-1][:, :_KEPT]
        # The zero operator has no preferred direction, and must not pick a zero row.
        vectors = jnp.where(values[0] == 0, jnp.eye(_BASIS, _KEPT, dtype=start.dtype), vectors)
        kept = jnp.concatenate([matmul(vectors.T, state.basis[:_BASIS]), state.basis[_BASIS:]])
        residual = state.residual * jnp.abs(vectors[-1, 0])
        return _Krylov(
            basis=jnp.pad(kept, ((0, _BASIS - _KEPT), (0, 0))),
            projected=jnp.diag(jnp.pad(values, (0, _BASIS - _KEPT))).astype(start.dtype),
            residual=jnp.where(residual == 0, 0, residual / jnp.abs(values[0])),
            cycle=state.cycle + 1,
            value=values[0],
            gain=1 - state.value / values[0],
        )

    first = _Krylov(
        basis=jnp.pad((start / length(start))[None], ((0, _BASIS), (0, 0))),
        projected=jnp.zeros((_BASIS, _BASIS), start.dtype),
        residual=jnp.full((), jnp.inf, start.real.dtype),
        cycle=jnp.zeros((), int),
        value=jnp.zeros((), start.real.dtype),
        gain=jnp.ones((), start.real.dtype),
    )

    def unfinished(state: _Krylov) -> Array:
        # In a crowd of eigenvalues the value settles long before any one eigenvector stands out.
        settled = (state.residual <= ACCEPTED_RESIDUAL) & (state.gain <= 100 * eps)
        return (state.residual > tolerance) & ~settled & (state.cycle < _MAX_CYCLES)

    last = jax.lax.while_loop(unfinished, cycle, first)
    return last.basis[0], last.residual
