"""Conditioning through centers, in memory that does not grow with the samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg import adjoint, einsum, matmul
from ..linalg.bases import WHOLE
from ..linalg.basics import eigenpairs
from ..linalg.derivatives import custom_jvp, without_derivative
from ..linalg.memory import require_memory
from ..linalg.systems import solve_blocks
from .inference import Inference, Problem
from .posterior import CenterBasis, Posterior, rows_for_moments
from .precision import center_system, own_blocks

_PILOT_ROWS = 4096


class Sparse(Inference):
    """Ridge regression on features `V` with `V*V = G(X, Z) G(Z, Z)⁻¹ G(Z, X)`, for `k = G ⊗ a`.

    The likelihood becomes Titsias's collapsed lower bound. Sums over all samples would drown the
    noise in their rounding error, so a pilot fit on a few samples chooses coordinates in which
    `VV*` is nearly diagonal and the targets nearly explained. In exact arithmetic it does nothing.
    """

    centers: Inexact[Array, "m ..."]
    basis: Any = eqx.field(static=True)  # of the outputs. Each of its blocks is fitted on its own.
    fits: Any

    def __init__(self, problem: Problem, copies: int, Z: Array) -> None:
        super().__init__(problem)
        kernel, X, _, noise, _ = problem
        gram = kernel._between(Z)
        require_memory(gram.factor_rows, X.dtype, copies, "Use fewer centers.")
        self.centers, self.basis = Z, (basis := gram.basis)
        rows = max(_PILOT_ROWS // kernel._pair_cost(X), min(_PILOT_ROWS, 2 * len(Z)))
        stride, scale = -(-len(X) // rows), None if basis is WHOLE else gram.largest_variance
        few = (x[::stride] for x in self._rows)
        fixed, centers, fixed_noise, *few = without_derivative((kernel, Z, noise, *few))
        pilot = partial(_Pilot.of, fixed_noise / stride, scale)
        pilots = basis.each(pilot, gram.pieces, *self._by_block(fixed, centers, *few))

        def moments(X: Array, y: Array, *scales: Array) -> Any:
            own = own_blocks(kernel, X, lambda gram: jnp.trace(gram.stored().matrix).real, *scales)
            return basis.each(
                _Pilot.moments, pilots, *self._by_block(kernel, Z, X, y, *scales), own
            )

        sums = linalg.sum_tiles(moments, self._tile_rows, *self._rows)
        self.fits = basis.each(lambda pilot, sums: pilot.fit(noise, *sums), pilots, sums)
        self.system = gram.system_of(self._each(lambda fit: fit.system))

    def posterior(self) -> Posterior:
        sparse = self._each(lambda fit: fit.basis), self._each(lambda fit: fit.moment)
        coefficients = self._joined(self.basis.each(_Fit.coefficients, self.fits))
        kernel, system = self.problem.kernel, self.system
        return Posterior(kernel, self.centers, coefficients, system.noise, system, *sparse)

    def log_marginal_likelihood(self) -> Array:
        def complexity(fit: _Fit) -> Array:
            spare = (len(self.problem.X) - len(self.centers)) * fit.gram.shape[2]
            log_determinant = fit.system.log_determinant() + spare * jnp.log(fit.system.noise)
            return log_determinant + fit.unexplained * fit.gram.weight / fit.system.noise

        misfits = self._each(lambda fit: fit.misfit / fit.system.noise)
        energy = self._columns * self.basis.total(
            self.basis.each(complexity, self.fits), by_copy=True
        )
        energy += self.basis.total(misfits, by_copy=False)
        return self._log_density(energy, jnp.iscomplexobj(self.posterior()._coefficients))

    def _left_out(self) -> Array:
        def residuals(*rows: Array) -> Array:
            parts = self._by_block(self.problem.kernel, self.centers, *rows)
            return self._joined(self.basis.each(_Fit.left_out, self.fits, *parts))

        return linalg.map_tiles(residuals, self._tile_rows, *self._rows)

    def fit_sensitivity(self, added: Array) -> Array:
        squares = self._each(lambda fit: fit.inner(fit.weights, fit.weights))
        return added * self.basis.total(squares, by_copy=False)

    def likelihood_sensitivity(self, added: Array) -> Array:
        return added / self.system.noise * (self._scales**2).sum()

    @property
    def _rows(self) -> tuple[Array, ...]:
        """The samples, the scaled targets, and any scales."""
        _, X, y, _, scales = self.problem
        if scales is None:
            return X, y
        return X, self._scaled(y), jnp.broadcast_to(scales, (len(X), scales.shape[1]))

    def _by_block(self, kernel: Any, Z: Array, X: Array, y: Array, scales: Any = None) -> Any:
        cross = kernel._between(X, Z).scaled(scales, None)
        return cross.pieces, self.basis.split(self._as_columns(y))

    @property
    def _tile_rows(self) -> int:
        return rows_for_moments(self.problem.kernel, self.centers)

    def _each(self, function: Callable[["_Fit"], Any]) -> Any:
        return self.basis.each(function, self.fits, at_once=True)

    def _joined(self, pieces: Any) -> Array:
        y = self.problem.y
        return self.basis.join(pieces, self._as_columns(y)).reshape(-1, *y.shape[1:])


class _Weights(eqx.Module):
    """A function in the span of one block's centers."""

    gram: linalg.Dense  # of the centers
    basis: CenterBasis
    weights: Inexact[Array, "M p k"]

    def features(self, cross: linalg.Gram) -> tuple[Array, Inexact[Array, "M N"], Array]:
        """`G(Z, X)`, `V`, and the diagonal blocks of `V*V`."""
        columns = cross.stored().columns(cross.shape[0])
        features, explained = self.basis.features(columns)
        return columns.reshape(len(columns), -1), features.reshape(len(columns), -1), explained

    def residuals(self, features: Array, y: Array) -> Inexact[Array, "N p k"]:
        fitted = self.gram.mixed(einsum("il,ipk->lpk", features.conj(), self.weights))
        return self.gram.stacked(y) - fitted

    def inner(self, left: Array, right: Array) -> Array:
        return (left.conj() * self.gram.mixed(right)).sum().real


class _Fit(_Weights):
    system: linalg.System
    moment: Inexact[Array, "M M"]  # VV*
    misfit: Float[Array, ""]  # the ridge objective at `weights`
    unexplained: Float[Array, ""]  # tr(G − V*V)

    def coefficients(self) -> Inexact[Array, "m d k"]:
        return self.basis.coefficients(self.weights).reshape(*self.gram.shape[1:], -1)

    def left_out(self, cross: linalg.Gram, y: Inexact[Array, "n d k"]) -> Array:
        features = self.features(cross)[1]
        by_sample = features.reshape(len(features), len(y), -1)
        leverage = self.gram.mixed(self.system._quadratic_forms(by_sample))
        errors = self.residuals(features, y).reshape(y.shape)
        return solve_blocks(jnp.eye(y.shape[1])[None] - leverage, errors)


class _Pilot(_Weights):
    """The fit to a few samples, in the principal axes of their features."""

    axes: tuple[Array, Array]
    scale: Float[Array, ""]

    @classmethod
    def of(cls, noise: Array, scale: Any, gram: Any, cross: Any, y: Array) -> "_Pilot":
        """The centers' rounding errors are relative to `scale`, if not to their own diagonal."""
        gram, cross = gram.stored(), cross.stored()
        system = center_system(gram.matrix, scale)
        features = linalg.solve_lower(jax.lax.stop_gradient(system.factor), adjoint(cross.matrix))
        moment = matmul(features, adjoint(features))
        rotation = adjoint(eigenpairs(moment)[1])
        correlation = einsum("il,lpk->ipk", features, cross.stacked(y))
        weights = cross.holding(moment)._factor(noise)._solve_stacked(correlation)
        basis, weights = (
            CenterBasis(system.factor, rotation),
            einsum("il,lpk->ipk", rotation, weights),
        )
        size = jnp.diagonal(system.matrix).real.mean()
        return cls(gram, basis, weights, _fixed_axes(system, rotation), size)

    def moments(self, cross: linalg.Gram, y: Array, own: Float[Array, " n"]) -> tuple[Array, ...]:
        columns, features, explained = self.features(cross)
        residuals = self.residuals(features, y)
        explained = jax.lax.stop_gradient(jnp.trace(explained, axis1=1, axis2=2).real)
        return (
            matmul(features, adjoint(features)),
            einsum("il,lpk->ipk", features, residuals),
            linalg.squared_modulus(residuals).sum(),
            (own - explained).sum() - _change_in_explained(*self.axes, columns),
        )

    def fit(
        self, noise: Array, moment: Array, correlation: Array, squares: Array, unexplained: Array
    ) -> _Fit:
        # Cholesky's errors follow each diagonal entry's own size.
        system = self.gram.holding(moment)._factor(noise, scale=self.scale)
        slope = correlation - system.noise * self.weights
        step = system._solve_stacked(slope)
        penalty = system.noise * self.inner(self.weights, self.weights)
        misfit = squares + penalty - self.inner(slope, step)
        return _Fit(self.gram, self.basis, self.weights + step, system, moment, misfit, unexplained)


def _fixed_axes(system: Any, rotation: Array) -> tuple[Array, Array]:
    """Principal axes that whiten the centers' matrix `A` and do not move, and `A⁻¹` along them."""
    fixed, rotation = jax.lax.stop_gradient((system.factor, rotation))
    axes = adjoint(linalg.solve_upper(fixed, adjoint(rotation)))
    change = system.matrix - jax.lax.stop_gradient(system.matrix)
    change = matmul(matmul(axes, change), adjoint(axes))
    return axes, jnp.linalg.inv(jnp.eye(len(change), dtype=change.dtype) + change)


@custom_jvp
def _change_in_explained(axes: Array, inverse: Array, cross: Array) -> Array:
    """Zero, with the derivatives of `tr C* A⁻¹ C`. They nearly cancel the prior's and are then
    divided by the noise, so they are taken along fixed axes, free of a solve's rounding.
    """
    return jnp.zeros((), cross.real.dtype)


@_change_in_explained.def_jvp
def _(primals: tuple[Array, ...], tangents: Any) -> tuple[Array, Array]:
    def explained(inverse: Array, cross: Array) -> Array:
        features = matmul(primals[0], cross)
        return (features.conj() * matmul(inverse, features)).real.sum()

    pairs = zip(primals[1:], tangents[1:], strict=True)
    changes = tuple(jnp.zeros_like(x) if change is None else change for x, change in pairs)
    return _change_in_explained(*primals), jax.jvp(explained, tuple(primals[1:]), changes)[1]
