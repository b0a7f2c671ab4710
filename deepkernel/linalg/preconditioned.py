"""A Gram matrix plus noise that is never stored: solves by conjugate gradients, and an estimate
of the log determinant.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .basics import einsum, matmul
from .derivatives import custom_jvp, pushforward, without_derivative
from .float64 import narrowed
from .gram import Dense
from .iterative import Search, mean_logarithm, searched
from .systems import System, linear_solve
from .tiling import symmetric_product

Columns = Float[Array, "n _"]


class Tiled(eqx.Module):
    """`scales·matrix(X, X)·scales + noise·I`. Sums across tiles keep the digits of `X`."""

    matrix: Callable[[Array, Array], Array]
    X: Float[Array, "n ..."]
    scales: Float[Array, "#n 1"]
    noise: Float[Array, ""]
    float32_suffices: Bool[Array, ""]  # within a tile

    def times(self, columns: Columns) -> Columns:
        return self.scales * _product(self, self.scales * columns) + self.noise * columns


@eqx.filter_checkpoint  # or each branch would fill in what the other's gradient needs
def _product(gram: Tiled, columns: Columns) -> Columns:
    matrix, X = narrowed((gram.matrix, gram.X))
    return jax.lax.cond(
        gram.float32_suffices,
        lambda: symmetric_product(matrix, X, columns),
        lambda: symmetric_product(gram.matrix, gram.X, columns),
    )


class LowRank(eqx.Module):
    """`V V* + noise·I`, where `V V*` lies below the Gram matrix. So the residuals that it
    measures bound the errors.
    """

    features: Float[Array, "n rank"]
    inner: System

    def __init__(self, features: Array, noise: Array) -> None:
        self.features = features
        self.inner = Dense(matmul(features.T, features))._factor(noise, scale=0.0)

    def solve(self, rhs: Columns) -> Columns:
        weights = self.inner.solve(matmul(rhs.T, self.features).T)
        return (rhs - matmul(self.features, weights)) / self.inner.noise

    def log_determinant(self) -> Float[Array, ""]:
        n, rank = self.features.shape
        return self.inner.log_determinant() + (n - rank) * jnp.log(self.inner.noise)

    def draws(self, key: PRNGKeyArray, count: int) -> Columns:
        n, rank = self.features.shape
        normals = jax.random.normal(key, (n + rank, count), jnp.float32).astype(self.features.dtype)
        return matmul(self.features, normals[n:]) + jnp.sqrt(self.inner.noise) * normals[:n]


class IterativeSystem(System):
    """A solve that falls short of the tolerance gives NaN."""

    operator: Tiled
    preconditioner: LowRank
    tolerance: float = eqx.field(static=True)
    max_passes: int = eqx.field(static=True)

    def solution(self, rhs: Columns, records: bool = False) -> tuple[Columns, Search]:
        """With implicit derivatives, and the search that found it."""
        search = without_derivative(self)._search(jax.lax.stop_gradient(rhs), records)
        return _as_solution(self, rhs, self._found(search)), search

    def energy(
        self, targets: Columns, key: PRNGKeyArray, probes: int
    ) -> tuple[Float[Array, ""], Float[Array, ""], Search]:
        """`y* S⁻¹ y + log det S` over the columns, its standard error, and the one search for both.

        The preconditioner's determinant is exact, and random probes estimate the rest.
        """
        fixed, count = without_derivative(self.preconditioner), targets.shape[1]
        draws = fixed.draws(key, probes)
        duals = fixed.solve(draws)
        lengths = jnp.sqrt((draws * duals).sum(axis=0, keepdims=True) / self.n)
        rhs = jnp.hstack([targets, draws / lengths])
        solution, search = self.solution(rhs, records=True)
        logs = count * (fixed.log_determinant() + self.n * mean_logarithm(search)[count:])
        value = (targets * self._found(search)[:, :count]).sum() + logs.mean()
        duals = duals / lengths * (count / probes)
        value = _as_energy(self.operator, targets, solution, duals, jax.lax.stop_gradient(value))
        return value, logs.std(ddof=1) / probes**0.5, search

    def log_determinant(self) -> Array:
        raise TypeError("Without a factor, a determinant is an estimate. Use energy.")

    def _solve(self, rhs: Array) -> Array:
        fixed = without_derivative(self)

        def solve(_: Any, rhs: Array) -> Array:
            return fixed._found(fixed._search(rhs))

        columns = rhs.reshape(self.n, -1)
        solution = linear_solve(lambda x: self.operator.times(x), solve, columns, self.noise)
        return solution.reshape(rhs.shape)

    def _quadratic_forms(self, columns: Array) -> Array:
        return einsum("itb,itc->tbc", columns, self._solve(columns))

    def _search(self, rhs: Columns, records: bool = False) -> Search:
        def one_pass(at: Search) -> tuple[Array, Array]:
            return at.residual, self.operator.times(at.direction)

        limits = self.tolerance, self.max_passes
        # Targets from the model have the size n. An offset must not excuse a larger error.
        return searched(one_pass, rhs, *limits, self.preconditioner.solve, records, float(self.n))

    def _found(self, search: Search) -> Columns:
        return jnp.where(search.error.max() <= self.tolerance, search.solution, jnp.nan)


@custom_jvp
def _as_solution(system: IterativeSystem, rhs: Columns, known: Columns) -> Columns:
    return known


@_as_solution.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    system, solution = primals[0], _as_solution(*primals)
    change = pushforward(
        lambda pair: pair[1] - pair[0].times(solution),
        (system.operator, primals[1]),
        (tangents[0].operator, tangents[1]),
    )[1]
    return solution, system._solve(change)


@custom_jvp
def _as_energy(operator: Tiled, y: Columns, solution: Columns, duals: Columns, known: Any) -> Any:
    return known


@_as_energy.def_jvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """One more pass gives `−α* dS α` and the probes' `tr S⁻¹ dS`."""
    operator, y, solution, duals, _ = primals
    weights = solution[:, : y.shape[1]]

    def stand_in(pair: tuple[Tiled, Array]) -> Array:
        products = pair[0].times(jnp.hstack([-weights, duals]))
        return 2 * (weights * pair[1]).sum() + (solution * products).sum()

    return _as_energy(*primals), pushforward(stand_in, (operator, y), tuple(tangents[:2]))[1]
