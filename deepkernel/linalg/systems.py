"""Solves with `S = G ⊗ a + noise·I`, factored once, with closed-form derivatives.

A right-hand side has shape `(N, p, k)`: `N` rows of `G`, `p` rows of `a` (1 without it), `k`
columns. No derivative passes through the factorization unless it has to.
"""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .basics import adjoint, einsum, matmul, squared_modulus
from .cholesky import inverse_from_factor, least_jitter, solve_lower, solve_upper, with_derivative
from .derivatives import custom_jvp
from .tiling import map_rows


class System(eqx.Module):
    noise: eqx.AbstractVar[Float[Array, ""]]

    @abc.abstractmethod
    def solve(self, rhs: Inexact[Array, "N p k"]) -> Inexact[Array, "N p k"]: ...

    @abc.abstractmethod
    def log_determinant(self) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def quadratic_forms(self, columns: Inexact[Array, "N t b"]) -> Inexact[Array, "t bp bp"]:
        """`(C ⊗ I)* S⁻¹ (C ⊗ I)` for each of the `t` matrices `C` in `columns`."""

    @abc.abstractmethod
    def inverse_blocks(self, size: int) -> Inexact[Array, "n bp bp"]:
        """The diagonal blocks of `S⁻¹`, each over `size` rows of `G`."""


def factorize(
    gram: Inexact[Array, "N N"],
    a: Array | None,
    noise: Float[Array, ""],
    scale: Array | None = None,
) -> System:
    """The system, with its noise raised to the rounding error of `G ⊗ a` if it is below that.

    That error is relative to `scale`, by default the size of the diagonal.
    """
    diagonal = jnp.diagonal(gram).real.mean() * (1 if a is None else jnp.trace(a).real)
    least = rounding_error(len(gram), gram.dtype) * (diagonal if scale is None else scale)
    noise = jnp.maximum(noise, least)
    return CholeskySystem.of(gram, noise) if a is None else KroneckerSystem.of(gram, a, noise)


def rounding_error(size: int, dtype: Any) -> float:
    """The operator norm of independent rounding errors in a Gram matrix of unit diagonal."""
    return 2 * size**0.5 * float(jnp.finfo(dtype).eps)


class CholeskySystem(System):
    matrix: Inexact[Array, "N N"]
    _factor: Inexact[Array, "N N"]  # carries no derivative
    noise: Float[Array, ""]

    @classmethod
    def of(cls, gram: Array, noise: Array, scale: Array | None = None) -> "CholeskySystem":
        """`scale` is the size that `gram`'s rounding errors are relative to, if not its own."""
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        fixed_gram, fixed_noise = jax.lax.stop_gradient((gram, noise))
        scale = jnp.diagonal(gram).real.mean() if scale is None else scale
        limit = least_jitter(len(gram), gram.dtype) * jax.lax.stop_gradient(scale)

        # Duplicate rows can need more than the usual rounding error. Beyond `limit` the matrix is
        # indefinite, and the factor stays NaN.
        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            growth = jnp.maximum(1, 4 * state[0])
            shifted = fixed_gram + growth * fixed_noise * identity
            return growth, jax.lax.linalg.cholesky(shifted, symmetrize_input=False)

        def failed(state: tuple[Array, Array]) -> Array:
            growth, factor = state
            can_grow = (fixed_noise > 0) & (growth * fixed_noise < limit)
            return (growth == 0) | (jnp.isnan(factor[-1, -1]) & can_grow)

        start = jnp.zeros_like(fixed_noise), jnp.zeros_like(fixed_gram + fixed_noise)
        growth, factor = jax.lax.while_loop(failed, attempt, start)
        return cls(gram + growth * noise * identity, factor, growth * noise)

    @property
    def factor(self) -> Inexact[Array, "N N"]:
        return with_derivative(self.matrix, self._factor)

    def solve(self, rhs: Array) -> Array:
        def solve(_: Any, rhs: Array) -> Array:
            return solve_upper(self._factor, solve_lower(self._factor, rhs))

        return linear_solve(
            lambda x: einsum("il,lpk->ipk", self.matrix, x), solve, rhs, self.matrix
        )

    def log_determinant(self) -> Array:
        return _log_determinant(self.matrix, self._factor)

    def quadratic_forms(self, columns: Array) -> Array:
        whitened = solve_lower(self.factor, columns)
        return einsum("itb,itc->tbc", whitened.conj(), whitened)

    def inverse_blocks(self, size: int) -> Array:
        count = len(self.matrix) // size
        inverse = _inverse(self.matrix, self._factor).reshape(count, size, count, size)
        return jnp.moveaxis(jnp.diagonal(inverse, axis1=0, axis2=2), -1, 0)


class KroneckerSystem(System):
    """Diagonal in the eigenvectors of `G` and `a`, so it costs `N³ + p³`.

    The eigenvectors carry no derivative: they have none at a repeated eigenvalue, as of `a = I`.
    """

    gram: Inexact[Array, "N N"]
    a: Inexact[Array, "p p"]
    noise: Float[Array, ""]
    _gram_eigen: tuple[Array, Array]
    _a_eigen: tuple[Array, Array]

    @classmethod
    def of(cls, gram: Array, a: Array, noise: Array) -> "KroneckerSystem":
        def eigen(matrix: Array) -> tuple[Array, Array]:
            values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
            is_indefinite = values < -least_jitter(len(matrix), matrix.dtype) * values[-1]
            return jnp.where(is_indefinite, jnp.nan, jnp.maximum(values, 0)), vectors

        return cls(gram, a, noise, eigen(gram), eigen(a))

    def solve(self, rhs: Array) -> Array:
        (values, basis), (a_values, a_basis) = self._gram_eigen, self._a_eigen
        spectrum = jnp.outer(values, a_values) + jax.lax.stop_gradient(self.noise)

        def both(left: Array, right: Array, x: Array) -> Array:
            return einsum("pq,iqk->ipk", right, einsum("il,lqk->iqk", left, x))

        def solve(_: Any, rhs: Array) -> Array:
            rotated = both(adjoint(basis), adjoint(a_basis), rhs)
            return both(basis, a_basis, rotated / spectrum[..., None])

        return linear_solve(
            lambda x: both(self.gram, self.a, x) + self.noise * x, solve, rhs, self.gram, self.a
        )

    def log_determinant(self) -> Array:
        """Expanded around the eigenvectors, which makes the first two derivatives exact."""

        def rotated(matrix: Array, values: Array, basis: Array) -> tuple[Array, Array]:
            change = matmul(adjoint(basis), matmul(matrix - jax.lax.stop_gradient(matrix), basis))
            diagonal = jnp.diagonal(change)
            return values + diagonal.real, squared_modulus(change - jnp.diag(diagonal))

        values, couplings = rotated(self.gram, *self._gram_eigen)
        a_values, a_couplings = rotated(self.a, *self._a_eigen)
        spectrum = jnp.outer(values, a_values) + self.noise
        rows, columns = a_values[None] / spectrum, values[:, None] / spectrum
        second_order = (couplings * matmul(rows, rows.T)).sum()
        second_order += (a_couplings * matmul(columns.T, columns)).sum()
        return jnp.log(spectrum).sum() - second_order / 2

    def quadratic_forms(self, columns: Array) -> Array:
        p = len(self.a)

        def form(matrix: Array) -> Array:
            lifted = jnp.kron(matrix, jnp.eye(p, dtype=matrix.dtype)).reshape(len(matrix), p, -1)
            return einsum("ipb,ipc->bc", lifted.conj(), self.solve(lifted))

        return map_rows(form, columns.swapaxes(0, 1), len(columns) * (columns.shape[2] * p) ** 2)

    def inverse_blocks(self, size: int) -> Array:
        count = len(self.gram)
        return self.quadratic_forms(jnp.eye(count, dtype=self.gram.dtype).reshape(count, -1, size))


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
