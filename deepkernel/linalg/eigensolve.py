"""Finding the top eigenvector of `A u = λ B u`, and judging whether it can be trusted."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact

from .basics import eigenpairs, matmul
from .cholesky import vector_solvers
from .gram import Dense, Gram
from .iterative import conjugate_gradients
from .lanczos import ACCEPTED_RESIDUAL, lanczos

EIGH_LIMIT = 96  # rows up to which a full eigendecomposition is faster than Lanczos
FACTOR_LIMIT = 4096  # rows up to which a matrix-free operator is made dense

_MAX_TRUE_RESIDUAL = 3e-2  # holds rounding noise too, which moves λ only to second order
_MAX_NOISE = 0.1  # rounding error of B over its least eigenvalue


class Hermitian(eqx.Module):
    """`scale·gram + shift·I`, without a copy of the matrix. No `gram` means the identity."""

    gram: Gram | None
    scale: Any
    shift: Any

    def __init__(self, gram: Any = None, scale: Any = 1.0, shift: Any = 0.0) -> None:
        self.gram = Dense(gram) if eqx.is_array(gram) else gram
        self.scale, self.shift = scale, shift

    def mv(self, vector: Inexact[Array, " n"]) -> Inexact[Array, " n"]:
        product = vector if self.gram is None else self.gram.mv(vector)
        return self.scale * product + self.shift * vector

    def dense(self, size: int, dtype: Any) -> Inexact[Array, "n n"]:
        identity = jnp.eye(size, dtype=dtype)
        matrix = identity if self.gram is None else self.gram.dense()
        return self.scale * matrix + self.shift * identity

    def mean_diagonal(self) -> Any:
        mean = 1 if self.gram is None else self.gram.diagonal().real.mean()
        return self.scale * mean + self.shift


def find_top_eigenvector(
    a: Hermitian, b: Hermitian
) -> tuple[Inexact[Array, " n"], Bool[Array, ""]]:
    """The top eigenvector, and whether it converged and the dtype resolves `b`."""
    grams = [side.gram for side in (a, b) if side.gram is not None]
    products = [jax.eval_shape(lambda gram=gram: gram.mv(gram.diagonal())) for gram in grams]
    size, dtype = products[0].size, jnp.result_type(*products)
    # Any generic vector serves. A fixed one keeps this a function of its arguments alone.
    start = jnp.asarray(np.random.default_rng(0).normal(size=size), dtype)

    if b.gram is None:
        vector, residual = _search(a.mv, start)
        return vector, residual <= ACCEPTED_RESIDUAL

    if b.gram.is_dense or size <= FACTOR_LIMIT:
        factor = jax.lax.linalg.cholesky(b.dense(size, dtype), symmetrize_input=False)
        lower, upper = vector_solvers(factor)

        def solve(vector: Array) -> Array:
            return upper(lower(vector))

        whitened, residual = _search(lambda vector: lower(a.mv(upper(vector))), start)
        vector = upper(whitened)
    else:

        def solve(vector: Array) -> Array:
            return solve_iteratively(b.mv, vector)

        vector, residual = lanczos(
            lambda vector: solve(a.mv(vector)), start, _tolerance(dtype), metric=b.mv
        )

    a_vector, b_vector = a.mv(vector), b.mv(vector)
    energy = _dot(vector, b_vector)
    value = _dot(vector, a_vector) / energy
    error = (a_vector - value * b_vector) / jnp.where(value == 0, 1, value)
    converged = (residual <= ACCEPTED_RESIDUAL) & (
        _dot(error, solve(error)) <= _MAX_TRUE_RESIDUAL**2 * energy
    )
    eps = max(float(jnp.finfo(product.dtype).eps) for product in products)
    return vector, converged & _is_resolved(b, solve, start, eps)


def solve_iteratively(
    matvec: Callable[[Array], Array], rhs: Inexact[Array, " n"]
) -> Inexact[Array, " n"]:
    limits = _tolerance(rhs.dtype) / 10, 4 * len(rhs)
    return conjugate_gradients(lambda at: (at.residual, matvec(at.direction)), rhs, *limits)[0]


def _tolerance(dtype: Any) -> float:
    return 1e-10 if jnp.finfo(dtype).bits == 64 else 1e-4


def _dot(u: Array, v: Array) -> Array:
    return matmul(u.conj(), v).real


def _search(apply: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    if len(start) > EIGH_LIMIT:
        return lanczos(apply, start, _tolerance(start.dtype))
    matrix = jax.vmap(apply, out_axes=1)(jnp.eye(len(start), dtype=start.dtype))
    _, vectors = eigenpairs(matrix)
    return vectors[:, -1], jnp.zeros((), start.real.dtype)


def _is_resolved(
    b: Hermitian, solve: Callable[[Array], Array], probe: Array, eps: float
) -> Bool[Array, ""]:
    """Whether rounding the entries leaves even the least eigenvalue of `b` nearly intact."""
    # Independent errors in n×n entries have an operator norm near √n times their size.
    least_resolved = eps * len(probe) ** 0.5 * b.mean_diagonal() / _MAX_NOISE

    def inverse_iteration(_: Array, vector: Array) -> Array:
        return least_resolved * solve(vector / jnp.linalg.norm(vector))

    def least_eigenvalue_is_resolved() -> Array:
        return jnp.linalg.norm(jax.lax.fori_loop(0, 4, inverse_iteration, probe)) <= 1

    return jax.lax.cond(
        b.shift >= least_resolved, lambda: jnp.array(True), least_eigenvalue_is_resolved
    )
