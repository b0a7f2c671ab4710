"""Conditioning through centers, in memory that does not grow with the samples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg.systems import CholeskySystem, factorize
from .covariance import Covariance
from .inference import Inference
from .posterior import CenterBasis, Posterior
from .precision import center_system

_CHUNK = 4096  # samples whose features are held at once


class Sparse(Inference):
    """Ridge regression on features `V` with `V*V = k(X, Z) k(Z, Z)⁻¹ k(Z, X)`.

    The likelihood becomes Titsias's collapsed lower bound. Sums over all samples would drown the
    noise in their rounding error, so a pilot fit on a few samples chooses coordinates in which
    `VV*` is nearly diagonal and the targets nearly explained. In exact arithmetic it does nothing.
    """

    centers: Inexact[Array, "m ..."]
    basis: CenterBasis
    weights: Inexact[Array, "M p k"]
    misfit: Float[Array, ""]  # the ridge objective at `weights`
    unexplained: Float[Array, ""]  # tr(G − V*V)

    def __init__(self, prior: Covariance, X: Array, y: Array, noise: Array, centers: Array) -> None:
        self.prior, self.X, self.y, self.centers = prior, X, y, centers
        system = center_system(prior.kernel.gram(centers))
        factor, scale = system.factor, jnp.diagonal(system.matrix).real.mean()
        rotation, pilot = _pilot(prior, X, y, noise, centers, factor)
        self.basis = CenterBasis(factor, rotation)
        explained_by = _explained_variance(system, rotation)

        def moments(X: Array, y: Array) -> tuple[Array, ...]:
            features, explained = self._features(X)
            residuals = prior.stacked(y) - self._fitted(features, pilot)
            own = jnp.trace(prior.diagonal_blocks(X), axis1=1, axis2=2).real
            explained = jax.lax.stop_gradient(jnp.trace(explained, axis1=1, axis2=2).real)
            moving = explained_by(linalg.adjoint(prior.kernel.gram(X, centers)))
            return (
                linalg.matmul(features, linalg.adjoint(features)),
                linalg.einsum("il,lpk->ipk", features, residuals),
                linalg.squared_modulus(residuals).sum(),
                (own - explained).sum() - (moving - jax.lax.stop_gradient(moving)),
            )

        second_moment, correlation, squares, self.unexplained = linalg.sum_tiles(
            moments, _CHUNK, X, y
        )
        # Cholesky's errors follow each diagonal entry's own size; an eigensolver's, the largest.
        self.system = factorize(second_moment, prior.a, noise, scale if prior.a is None else None)

        def inner(left: Array, right: Array) -> Array:
            return (left.conj() * prior.times_a(right)).sum().real

        slope = correlation - self.system.noise * pilot
        step = self.system.solve(slope)
        self.weights = pilot + step
        self.misfit = squares + self.system.noise * inner(pilot, pilot) - inner(slope, step)

    def posterior(self) -> Posterior:
        coefficients = self.basis.coefficients(self.weights).reshape(
            len(self.centers), *self.y.shape[1:]
        )
        return Posterior(self.prior, self.centers, coefficients, self.system, self.basis)

    def leave_one_out_residuals(self) -> Array:
        prior = self.prior

        def residuals(X: Array, y: Array) -> Array:
            features = self._features(X)[0]
            leverage = prior.times_a(self.system.quadratic_forms(prior.by_sample(features)))
            errors = prior.stacked(y) - self._fitted(features, self.weights)
            return self._solve_blocks(jnp.eye(prior.size)[None] - leverage, errors)

        return linalg.map_tiles(residuals, _CHUNK, self.X, self.y)

    def fit_sensitivity(self, added: Array) -> Array:
        return (
            added * (self.weights.conj() * self.prior.times_a(self.weights)).real.sum()
        ) / self.y.size

    def likelihood_sensitivity(self, added: Array) -> Array:
        return added / self.system.noise * self.y.size

    def _features(self, X: Array) -> tuple[Inexact[Array, "M N"], Inexact[Array, "n b b"]]:
        cross = linalg.adjoint(self.prior.kernel.gram(X, self.centers))
        features, explained = self.basis.features(self.prior.by_sample(cross))
        return features.reshape(cross.shape), explained

    def _fitted(self, features: Array, weights: Array) -> Inexact[Array, "N p k"]:
        return self.prior.times_a(linalg.einsum("il,ipk->lpk", features.conj(), weights))

    def _energy(self) -> Array:
        prior, noise = self.prior, self.system.noise
        spare_rows = (len(self.X) - len(self.centers)) * prior.size
        log_determinant = self.system.log_determinant() + spare_rows * jnp.log(noise)
        penalty = self.unexplained * (1 if prior.a is None else jnp.trace(prior.a).real) / noise
        return self.misfit / noise + self._columns * (log_determinant + penalty)


def _explained_variance(system: CholeskySystem, rotation: Array) -> Callable[[Array], Array]:
    """`C ↦ tr C* A⁻¹ C`, for its derivatives. They nearly cancel the prior's and are then divided
    by the noise, so they are taken along fixed principal axes, free of a solve's rounding.
    """
    fixed, rotation = jax.lax.stop_gradient((system.factor, rotation))
    axes = linalg.adjoint(linalg.solve_upper(fixed, linalg.adjoint(rotation)))
    change = system.matrix - jax.lax.stop_gradient(system.matrix)
    change = linalg.matmul(linalg.matmul(axes, change), linalg.adjoint(axes))
    inverse = jnp.linalg.inv(jnp.eye(len(change), dtype=change.dtype) + change)

    def explained(cross: Array) -> Array:
        features = linalg.matmul(axes, cross)
        return (features.conj() * linalg.matmul(inverse, features)).real.sum()

    return explained


def _pilot(*arguments: Any) -> tuple[Inexact[Array, "M M"], Inexact[Array, "M p k"]]:
    """The principal axes of the features of evenly spaced samples, and their weights on them."""
    prior, X, y, noise, centers, factor = paramax.unwrap(paramax.non_trainable(arguments))
    stride = -(-len(X) // _CHUNK)
    features = linalg.solve_lower(factor, linalg.adjoint(prior.kernel.gram(X[::stride], centers)))
    second_moment = linalg.matmul(features, linalg.adjoint(features))
    axes = linalg.adjoint(jnp.linalg.eigh(second_moment)[1])
    correlation = linalg.einsum("il,lpk->ipk", features, prior.stacked(y[::stride]))
    weights = factorize(second_moment, prior.a, noise / stride).solve(correlation)
    return axes, linalg.einsum("il,lpk->ipk", axes, weights)
