"""A Gram operator plus noise, factored once, with closed-form derivatives.

No derivative passes through the factorization unless it has to.
"""

import abc
import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..checks import as_inexact
from ..devices import by_platform
from .basics import adjoint, eigenpairs, einsum, matmul, squared_modulus
from .cholesky import inverse_from_factor, solve_lower, solve_upper, with_derivative
from .derivatives import custom_jvp
from .jitter import jitter
from .tiling import map_rows


def as_columns(
    values: Any, count: int, d: int, shape: tuple[int, ...] = ()
) -> Inexact[Array, "count d k"]:
    """What an operator on `count` samples with `d×d` values can multiply or solve.

    The `d` rows lie along one axis, or along those of the outputs' own `shape`.
    """
    values, wanted = as_inexact(values), (count, d) if d > 1 else (count,)
    has_own_shape = bool(shape) and values.shape[: 1 + len(shape)] == (count, *shape)
    if values.shape[: len(wanted)] != wanted and not has_own_shape:
        remedy = f" In a layer, use an algebra of size {d}." if d > 1 else ""
        raise ValueError(
            f"This kernel's values are {d}×{d}, so {count} centers need an array whose shape "
            f"starts with {wanted}; got {values.shape}.{remedy}"
        )
    return values.reshape(count, d, math.prod(values.shape[1:]) // d)


class System(eqx.Module):
    """`S = G + noise·I`, for `n` samples with `d×d` values.

    A form's own system adds its fields, and defines `_solve` and `log_determinant`.
    """

    n: int = eqx.field(static=True)
    d: int = eqx.field(static=True)
    noise: Float[Array, "..."]

    @abc.abstractmethod
    def _solve(self, rhs: Inexact[Array, "n d k"]) -> Inexact[Array, "n d k"]: ...

    @abc.abstractmethod
    def log_determinant(self) -> Float[Array, ""]:
        """Of the whole `nd×nd` matrix."""

    def solve(self, rhs: Any) -> Inexact[Array, "n ..."]:
        """`S⁻¹ rhs`, for an array that the operator's `apply` would take."""
        return self._solve(as_columns(rhs, self.n, self.d, self._outputs)).reshape(np.shape(rhs))

    def explained(self, cross: Any, groups: int) -> Inexact[Array, "groups B B"]:
        """So many diagonal blocks of `C S⁻¹ C*`, for the Gram operator `C` of new samples."""
        return self._quadratic_forms(adjoint(cross.dense()).reshape(self.n * self.d, groups, -1))

    def inverse_blocks(self) -> Inexact[Array, "n d d"]:
        """The diagonal blocks of `S⁻¹`."""
        rows = self.n * self.d // self._copies
        identity = jnp.eye(rows, dtype=self.noise.dtype)
        return self._quadratic_forms(identity.reshape(rows, self.n, -1))

    @property
    def pieces(self) -> Any:
        """As a Gram operator's."""
        return self

    @property
    def _outputs(self) -> tuple[int, ...]:
        """The outputs' own shape, if they have one."""
        return ()

    def _left_out(self, solution: Inexact[Array, "n d k"]) -> Inexact[Array, "n d k"]:
        """The leave-one-out residuals of the targets whose `solution` this is."""
        return solve_blocks(self.inverse_blocks(), solution)

    def _solve_stacked(self, rhs: Inexact[Array, "N p k"]) -> Inexact[Array, "N p k"]:
        return self._solve(rhs.reshape(self.n, self.d, -1)).reshape(rhs.shape)

    def _quadratic_forms(self, columns: Inexact[Array, "N t b"]) -> Inexact[Array, "t bp bp"]:
        """`(C ⊗ I)* S⁻¹ (C ⊗ I)` for each of the `t` matrices `C` in `columns`."""
        p = self._copies

        def form(matrix: Array) -> Array:
            lifted = jnp.kron(matrix, jnp.eye(p, dtype=matrix.dtype)).reshape(len(matrix), p, -1)
            return einsum("ipb,ipc->bc", lifted.conj(), self._solve_stacked(lifted))

        return map_rows(form, columns.swapaxes(0, 1), len(columns) * (columns.shape[2] * p) ** 2)

    @property
    def _copies(self) -> int:
        """The `p` of `G ⊗ a`."""
        return 1


class CholeskySystem(System):
    matrix: Inexact[Array, "N N"]
    _factor: Inexact[Array, "N N"]  # carries no derivative

    @classmethod
    def of(cls, gram: Array, d: int, noise: Array, limit: Array) -> "CholeskySystem":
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
        return cls(len(gram) // d, d, growth * noise, gram + growth * shift, factor)

    @property
    def factor(self) -> Inexact[Array, "N N"]:
        return with_derivative(self.matrix, self._factor)

    def _solve(self, rhs: Array) -> Array:
        def solve(_: Any, rhs: Array) -> Array:
            return solve_upper(self._factor, solve_lower(self._factor, rhs))

        columns = rhs.reshape(len(self.matrix), -1)
        solution = linear_solve(partial(matmul, self.matrix), solve, columns, self.matrix)
        return solution.reshape(rhs.shape)

    def log_determinant(self) -> Array:
        return _log_determinant(self.matrix, self._factor)

    def _colored(self, normals: Inexact[Array, "n d k"]) -> Inexact[Array, "n d k"]:
        """Standard normals, as draws with this covariance."""
        return matmul(self.factor, normals.reshape(len(self.matrix), -1)).reshape(normals.shape)

    def _quadratic_forms(self, columns: Array) -> Array:
        whitened = solve_lower(self.factor, columns)
        return einsum("itb,itc->tbc", whitened.conj(), whitened)

    def inverse_blocks(self) -> Array:
        inverse = _inverse(self.matrix, self._factor).reshape(self.n, self.d, self.n, self.d)
        return jnp.moveaxis(jnp.diagonal(inverse, axis1=0, axis2=2), -1, 0)


class KroneckerSystem(System):
    """Diagonal in the eigenvectors of `G` and `a`, so it costs `n³ + d³`.

    The eigenvectors carry no derivative: they have none at a repeated eigenvalue, as of `a = I`.
    """

    gram: Inexact[Array, "N N"]
    a: Inexact[Array, "p p"]
    _gram_eigen: tuple[Array, Array]
    _a_eigen: tuple[Array, Array]

    @classmethod
    def of(cls, gram: Array, a: Array, noise: Array) -> "KroneckerSystem":
        def eigen(matrix: Array) -> tuple[Array, Array]:
            values, vectors = eigenpairs(jax.lax.stop_gradient(matrix))
            least = -jitter(len(matrix), matrix.dtype, worst_case=True) * values[-1]
            return jnp.where(values < least, jnp.nan, jnp.maximum(values, 0)), vectors

        return cls(len(gram), len(a), noise, gram, a, eigen(gram), eigen(a))

    def _solve(self, rhs: Array) -> Array:
        (values, basis), (a_values, a_basis) = self._gram_eigen, self._a_eigen
        spectrum = jnp.outer(values, a_values) + jax.lax.stop_gradient(self.noise)

        def both(left: Array, right: Array, x: Array) -> Array:
            return einsum("pq,iqk->ipk", right, einsum("il,lqk->iqk", left, x))

        def solve(_: Any, rhs: Array) -> Array:
            rotated = both(adjoint(basis), adjoint(a_basis), rhs)
            return both(basis, a_basis, rotated / spectrum[..., None])

        parts = self.gram, self.a
        return linear_solve(lambda x: both(*parts, x) + self.noise * x, solve, rhs, *parts)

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

    def explained(self, cross: Any, groups: int) -> Array:
        return cross.mixed(adjoint(cross.mixed(self._quadratic_forms(cross.columns(groups)))))

    @property
    def _copies(self) -> int:
        return self.d


def solve_blocks(blocks: Inexact[Array, "n d d"], values: Array) -> Inexact[Array, "n d k"]:
    if blocks.shape[1] == 1:
        return values / blocks
    # One at a time on a CPU, where batched LAPACK calls that run together can wait forever.
    size = by_platform(cpu=None, accelerator=len(blocks))
    return jax.lax.map(lambda pair: jnp.linalg.solve(*pair), (blocks, values), batch_size=size)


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
