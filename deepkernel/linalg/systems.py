"""A Gram operator plus noise, factored once, with closed-form derivatives.

No derivative passes through the factorization unless it has to.
"""

import abc
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .basics import adjoint, einsum, matmul, squared_modulus
from .cholesky import inverse_from_factor, solve_lower, solve_upper, with_derivative
from .derivatives import custom_jvp
from .jitter import jitter
from .tiling import map_rows


class System(eqx.Module):
    """`S = G + noise·I`. A form's own system defines `solve` and `log_determinant`."""

    noise: eqx.AbstractVar[Float[Array, "..."]]

    @abc.abstractmethod
    def solve(self, rhs: Inexact[Array, "n ..."]) -> Inexact[Array, "n ..."]:
        """`S⁻¹ rhs`, for a right-hand side that the operator's `apply` would take."""

    @abc.abstractmethod
    def log_determinant(self) -> Float[Array, ""]:
        """Of the whole `nd×nd` matrix."""

    def explained(self, cross: Any, groups: int) -> Inexact[Array, "groups B B"]:
        """The diagonal blocks of `C S⁻¹ C*`, for the Gram operator `C` of new samples."""
        form = cross.stored()
        return form.mixed(form.mixed(self.quadratic_forms(form.columns(groups))))

    def inverse_blocks(self, n: int, d: int) -> Inexact[Array, "n d d"]:
        """The diagonal blocks of `S⁻¹`."""
        rows = n * d // self._copies
        return self.quadratic_forms(jnp.eye(rows, dtype=self.noise.dtype).reshape(rows, n, -1))

    def quadratic_forms(self, columns: Inexact[Array, "N t b"]) -> Inexact[Array, "t bp bp"]:
        """`(C ⊗ I)* S⁻¹ (C ⊗ I)` for each of the `t` matrices `C` in `columns`."""
        p = self._copies

        def form(matrix: Array) -> Array:
            lifted = jnp.kron(matrix, jnp.eye(p, dtype=matrix.dtype)).reshape(len(matrix), p, -1)
            return einsum("ipb,ipc->bc", lifted.conj(), self.solve(lifted))

        return map_rows(form, columns.swapaxes(0, 1), len(columns) * (columns.shape[2] * p) ** 2)

    @property
    def _copies(self) -> int:
        """The rows of `S` for each row of the stored form's matrix."""
        return 1


class CholeskySystem(System):
    matrix: Inexact[Array, "N N"]
    _factor: Inexact[Array, "N N"]  # carries no derivative
    noise: Float[Array, "..."]

    @classmethod
    def of(cls, gram: Array, noise: Array, limit: Array) -> "CholeskySystem":
        by_row = jnp.broadcast_to(noise.reshape(-1, 1), (noise.size, len(gram) // noise.size))
        shift = by_row.reshape(-1, 1) * jnp.eye(len(gram), dtype=gram.dtype)
        fixed_gram, fixed_shift = jax.lax.stop_gradient((gram, shift))
        least, limit = jax.lax.stop_gradient((noise.min(), limit))

        # Duplicate rows can need more than the usual rounding error. Beyond `limit` the matrix is
        # indefinite, and the factor stays NaN.
        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            growth = jnp.maximum(1, 4 * state[0])
            shifted = fixed_gram + growth * fixed_shift
            return growth, jax.lax.linalg.cholesky(shifted, symmetrize_input=False)

        def failed(state: tuple[Array, Array]) -> Array:
            growth, factor = state
            can_grow = (least > 0) & (growth * least < limit)
            return (growth == 0) | (jnp.isnan(factor[-1, -1]) & can_grow)

        start = jnp.zeros_like(least), jnp.zeros_like(fixed_gram + least)
        growth, factor = jax.lax.while_loop(failed, attempt, start)
        return cls(gram + growth * shift, factor, growth * noise)

    @property
    def factor(self) -> Inexact[Array, "N N"]:
        return with_derivative(self.matrix, self._factor)

    def solve(self, rhs: Array) -> Array:
        def solve(_: Any, rhs: Array) -> Array:
            return solve_upper(self._factor, solve_lower(self._factor, rhs))

        columns = rhs.reshape(len(self.matrix), -1)
        solution = linear_solve(partial(matmul, self.matrix), solve, columns, self.matrix)
        return solution.reshape(rhs.shape)

    def log_determinant(self) -> Array:
        return _log_determinant(self.matrix, self._factor)

    def quadratic_forms(self, columns: Array) -> Array:
        whitened = solve_lower(self.factor, columns)
        return einsum("itb,itc->tbc", whitened.conj(), whitened)

    def inverse_blocks(self, n: int, d: int) -> Array:
        inverse = _inverse(self.matrix, self._factor).reshape(n, d, n, d)
        return jnp.moveaxis(jnp.diagonal(inverse, axis1=0, axis2=2), -1, 0)


class KroneckerSystem(System):
    """`G ⊗ a + I` with `G` in units of the noise, which is diagonal in their eigenvectors.

    The eigenvectors carry no derivative: they have none at a repeated eigenvalue, as of `a = I`.
    """

    gram: Inexact[Array, "N N"]
    a: Inexact[Array, "p p"]
    noise: Float[Array, "..."]
    _gram_eigen: tuple[Array, Array]
    _a_eigen: tuple[Array, Array]

    @classmethod
    def of(cls, gram: Array, a: Array, noise: Array) -> "KroneckerSystem":
        def eigen(matrix: Array) -> tuple[Array, Array]:
            values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
            least = -jitter(len(matrix), matrix.dtype, worst_case=True) * values[-1]
            return jnp.where(values < least, jnp.nan, jnp.maximum(values, 0)), vectors

        root = jnp.sqrt(noise).reshape(-1, 1)
        gram = gram / root / root.T
        return cls(gram, a, noise, eigen(gram), eigen(a))

    def solve(self, rhs: Array) -> Array:
        (values, basis), (a_values, a_basis) = self._gram_eigen, self._a_eigen
        spectrum = jnp.outer(values, a_values) + 1

        def both(left: Array, right: Array, x: Array) -> Array:
            return einsum("pq,iqk->ipk", right, einsum("il,lqk->iqk", left, x))

        def solve(_: Any, rhs: Array) -> Array:
            rotated = both(adjoint(basis), adjoint(a_basis), rhs)
            return both(basis, a_basis, rotated / spectrum[..., None])

        root, parts = jnp.sqrt(self.noise).reshape(-1, 1, 1), (self.gram, self.a)
        columns = rhs.reshape(len(self.gram), len(self.a), -1) / root
        solution = linear_solve(lambda x: both(*parts, x) + x, solve, columns, *parts)
        return (solution / root).reshape(rhs.shape)

    def log_determinant(self) -> Array:
        """Expanded around the eigenvectors, which makes the first two derivatives exact."""

        def rotated(matrix: Array, values: Array, basis: Array) -> tuple[Array, Array]:
            change = matmul(adjoint(basis), matmul(matrix - jax.lax.stop_gradient(matrix), basis))
            diagonal = jnp.diagonal(change)
            return values + diagonal.real, squared_modulus(change - jnp.diag(diagonal))

        values, couplings = rotated(self.gram, *self._gram_eigen)
        a_values, a_couplings = rotated(self.a, *self._a_eigen)
        spectrum = jnp.outer(values, a_values) + 1
        rows, columns = a_values[None] / spectrum, values[:, None] / spectrum
        second_order = (couplings * matmul(rows, rows.T)).sum()
        second_order += (a_couplings * matmul(columns.T, columns)).sum()
        return jnp.log(spectrum * self.noise.reshape(-1, 1)).sum() - second_order / 2

    @property
    def _copies(self) -> int:
        return len(self.a)


def linear_solve(matvec: Any, solve: Any, rhs: Array, *matrices: Array) -> Array:
    """`solve(None, rhs)`, with the derivatives of the Hermitian system `matvec(x) = rhs`."""
    rhs = rhs.astype(jnp.result_type(rhs, *matrices))
    return jax.lax.custom_linear_solve(
        matvec, rhs, solve, lambda _, x: solve(None, x.conj()).conj()
    )


@custom_jvp
def _log_determinant(matrix: Array, factor: Array) -> Array:
    return 2 * jnp.log(jnp.diagonal(factor).real).sum()


@_log_determinant.def_jvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    return _log_determinant(*primals), (_inverse(*primals).conj() * tangents[0]).sum().real


@custom_jvp
def _inverse(matrix: Array, factor: Array) -> Array:
    return inverse_from_factor(factor)


@_inverse.def_jvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -matmul(inverse, matmul(tangents[0], inverse))
