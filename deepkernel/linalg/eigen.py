"""Top eigenvalues with first and second derivatives that never differentiate an eigensolver.

With `u` the top eigenvector of `A u = λ B u`, `dλ = u*(dA − λ dB)u / u*Bu`: exact at a simple
eigenvalue and a finite subgradient at a tie. Only a second derivative asks for `du`, which takes
one projected linear solve.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ..programs import Program
from .basics import adjoint, eigenpairs, matmul, safe_sqrt
from .blocks import share_blocks
from .cholesky import solve_lower
from .derivatives import custom_jvp, pushforward, without_derivative
from .eigensolve import FACTOR_LIMIT, Hermitian, find_top_eigenvector, solve_iteratively
from .gram import Gram


def top_eigenvalue(matrix: Gram | Array | None) -> Float[Array, ""]:
    """The largest eigenvalue of a positive semidefinite matrix. None is the identity."""
    return generalized_top_eigenvalue(Hermitian(matrix), Hermitian())


@Program
def generalized_top_eigenvalue(a: Hermitian, b: Hermitian) -> Float[Array, ""]:
    """`max u*Au / u*Bu` for `A ⪰ 0` and `B ≻ 0`, or NaN where the dtype cannot resolve it."""
    if a.gram is None and b.gram is None:
        return jnp.asarray(a.mean_diagonal() / b.mean_diagonal())
    grams = [side.gram for side in (a, b) if side.gram is not None]
    if share_blocks(*grams):

        def top(in_a: Any, in_b: Any) -> Array:
            sides = Hermitian(in_a, a.scale, a.shift), Hermitian(in_b, b.scale, b.shift)
            return generalized_top_eigenvalue(*sides)

        pieces = (None if side.gram is None else side.gram.pieces for side in (a, b))
        return jnp.concatenate(grams[0].basis.each(top, *pieces)).max()
    vector, trusted = find_top_eigenvector(*without_derivative((a, b)))
    return _eigenvalue((a, b), jnp.where(trusted, vector, jnp.nan))


def operator_norm(matrix: Inexact[Array, "*batch p q"]) -> Float[Array, "*batch"]:
    """The largest singular value."""

    def norm(matrix: Array) -> Array:
        largest = jax.lax.stop_gradient(jnp.abs(matrix).max())
        scaled = matrix / jnp.where(largest == 0, 1, largest)  # squares must not overflow
        return largest * safe_sqrt(top_eigenvalue(matmul(adjoint(scaled), scaled)))

    return jnp.vectorize(norm, signature="(p,q)->()")(matrix)


_Pencil = tuple[Hermitian, Hermitian]


def _quotient(pencil: _Pencil, vector: Array) -> Array:
    a, b = pencil
    return matmul(vector.conj(), a.mv(vector)).real / matmul(vector.conj(), b.mv(vector)).real


@custom_jvp
def _eigenvalue(pencil: _Pencil, vector: Array) -> Array:
    return _quotient(pencil, vector)


@_eigenvalue.def_jvp
def _(primals: tuple[_Pencil, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    pencil, found = primals
    vector = _eigenvector(pencil, found)
    value, change = pushforward(lambda pencil: _quotient(pencil, vector), pencil, tangents[0])
    return value, change


@custom_jvp
def _eigenvector(pencil: _Pencil, found: Array) -> Array:
    """`found` itself, with the derivative that it has as an eigenvector of `pencil`."""
    return found


@_eigenvector.def_jvp
def _(primals: tuple[_Pencil, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    pencil, found = primals
    a, b = pencil
    vector = _eigenvector(pencil, found)
    value = _quotient(pencil, vector)
    _, force = pushforward(
        lambda pencil: pencil[0].mv(vector) - value * pencil[1].mv(vector), pencil, tangents[0]
    )
    # Lengths of the eigenvector are immaterial, so only the part of `force` off it counts.
    b_vector = b.mv(vector)
    energy = matmul(vector.conj(), b_vector).real
    force = force - b_vector * (matmul(vector.conj(), force) / energy)

    def gap(x: Array) -> Array:
        """`λB − A`, made definite along the eigenvector."""
        along = b_vector * (matmul(b_vector.conj(), x) / energy)
        return value * (b.mv(x) + along) - a.mv(x)

    def solve(_: Any, rhs: Array) -> Array:
        return _solve_off_ties(gap, b, value, rhs)

    change = jax.lax.custom_linear_solve(
        gap, force, solve, transpose_solve=lambda _, rhs: solve(None, rhs.conj()).conj()
    )
    return vector, change


def _solve_off_ties(gap: Any, b: Hermitian, value: Array, rhs: Array) -> Array:
    """`gap⁻¹ rhs`. Directions tied with the top eigenvalue have no derivative, and stay finite."""
    size, dtype = len(rhs), rhs.dtype
    tie = 32 * jnp.finfo(dtype).eps * value
    if size > FACTOR_LIMIT:
        return solve_iteratively(lambda x: gap(x) + tie * b.mv(x), rhs)
    identity = jnp.eye(size, dtype=dtype)
    whiten = solve_lower(jnp.linalg.cholesky(b.dense(size, dtype)), identity)
    whitened = matmul(whiten, jax.vmap(gap, 0, 1)(whiten.conj()))
    gaps, directions = eigenpairs(whitened)
    # Rounding shows in how far the computed matrix is from Hermitian.
    tie = jnp.maximum(tie, 4 * jnp.abs(whitened - adjoint(whitened)).max())
    directions = matmul(adjoint(whiten), directions)
    inverse_gaps = jnp.where(gaps > tie, 1 / gaps, 0)
    return matmul(directions, inverse_gaps * matmul(adjoint(directions), rhs))
