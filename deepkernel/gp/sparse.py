"""Conditioning through centers, in memory that does not grow with the samples."""

from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg import adjoint, einsum, matmul
from ..linalg.derivatives import custom_jvp
from ..linalg.memory import require_memory
from .inference import Inference
from .posterior import CenterBasis, Posterior
from .precision import center_system, variances

_PILOT_ROWS = 4096


class Sparse(Inference):
    """Ridge regression on features `V` with `V*V = G(X, Z) G(Z, Z)⁻¹ G(Z, X)`, for `k = G ⊗ a`.

    The likelihood becomes Titsias's collapsed lower bound. Sums over all samples would drown the
    noise in their rounding error, so a pilot fit on a few samples chooses coordinates in which
    `VV*` is nearly diagonal and the targets nearly explained. In exact arithmetic it does nothing.
    """

    centers: Inexact[Array, "m ..."]
    gram: linalg.Dense  # of the centers
    basis: CenterBasis
    moment: Inexact[Array, "M M"]  # VV*
    misfit: Float[Array, ""]  # the ridge objective at `weights`
    unexplained: Float[Array, ""]  # tr(G − V*V)

    def __init__(
        self, kernel: Any, X: Array, y: Array, noise: Array, copies: int, Z: Array
    ) -> None:
        self.gram = gram = kernel._between(Z).stored()
        super().__init__(kernel, X, y, gram.shape[2])
        require_memory(gram.factor_rows, X.dtype, copies, "Use fewer centers.")
        self.centers, system = Z, center_system(gram.matrix)
        rotation, pilot = _pilot(kernel, X, y, noise, Z, system.factor)
        self.basis = CenterBasis(system.factor, rotation)
        axes = _fixed_axes(system, rotation)

        def moments(X: Array, y: Array) -> tuple[Array, ...]:
            cross, features, explained = self._features(X)
            residuals = gram.stacked(y) - self._fitted(features, pilot)
            explained = jax.lax.stop_gradient(jnp.trace(explained, axis1=1, axis2=2).real)
            own = variances(kernel, X).sum(axis=1)
            return (
                matmul(features, adjoint(features)),
                einsum("il,lpk->ipk", features, residuals),
                linalg.squared_modulus(residuals).sum(),
                (own - explained).sum() - _change_in_explained(*axes, cross),
            )

        sums = linalg.sum_tiles(moments, linalg.tile_rows(len(Z), for_moments=True), X, y)
        self.moment, correlation, squares, self.unexplained = sums
        # Cholesky's errors follow each diagonal entry's own size.
        scale = jnp.diagonal(system.matrix).real.mean()
        self.system = gram.holding(self.moment)._factor(noise, scale=scale)
        slope = correlation - self.system.noise * pilot
        step = self.system._solve_stacked(slope)
        self.weights = pilot + step
        penalty = self.system.noise * self._inner(pilot, pilot)
        self.misfit = squares + penalty - self._inner(slope, step)

    def posterior(self) -> Posterior:
        c = self.basis.coefficients(self.weights).reshape(len(self.centers), *self.y.shape[1:])
        noise, system = self.system.noise, self.system
        return Posterior(self.kernel, self.centers, c, noise, system, self.basis, self.moment)

    def leave_one_out_residuals(self) -> Array:
        def residuals(X: Array, y: Array) -> Array:
            features = self._features(X)[1]
            by_sample = features.reshape(len(features), len(X), -1)
            leverage = self.gram.mixed(self.system._quadratic_forms(by_sample))
            errors = self.gram.stacked(y) - self._fitted(features, self.weights)
            return self._solve_blocks(jnp.eye(self.size)[None] - leverage, errors)

        size = linalg.tile_rows(len(self.centers), for_moments=True)
        return linalg.map_tiles(residuals, size, self.X, self.y)

    def fit_sensitivity(self, added: Array) -> Array:
        return added * self._inner(self.weights, self.weights) / self.y.size

    def likelihood_sensitivity(self, added: Array) -> Array:
        return added / self.system.noise * self.y.size

    def _features(self, X: Array) -> tuple[Array, Inexact[Array, "M N"], Inexact[Array, "n b b"]]:
        """`G(Z, X)`, `V`, and the diagonal blocks of `V*V`."""
        cross = self.kernel._between(X, self.centers).stored().columns(len(X))
        features, explained = self.basis.features(cross)
        return cross.reshape(len(cross), -1), features.reshape(len(cross), -1), explained

    def _fitted(self, features: Array, weights: Array) -> Inexact[Array, "N p k"]:
        return self.gram.mixed(einsum("il,ipk->lpk", features.conj(), weights))

    def _inner(self, left: Array, right: Array) -> Array:
        return (left.conj() * self.gram.mixed(right)).sum().real

    def _energy(self) -> Array:
        noise, spare_rows = self.system.noise, (len(self.X) - len(self.centers)) * self.size
        log_determinant = self.system.log_determinant() + spare_rows * jnp.log(noise)
        penalty = self.unexplained * self.gram.weight / noise
        return self.misfit / noise + self._columns * (log_determinant + penalty)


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


def _pilot(*arguments: Any) -> tuple[Inexact[Array, "M M"], Inexact[Array, "M p k"]]:
    """The principal axes of the features of evenly spaced samples, and their weights on them."""
    kernel, X, y, noise, centers, factor = paramax.unwrap(paramax.non_trainable(arguments))
    stride = -(-len(X) // _PILOT_ROWS)
    cross = kernel._between(X[::stride], centers).stored()
    features = linalg.solve_lower(factor, adjoint(cross.matrix))
    moment = matmul(features, adjoint(features))
    axes = adjoint(jnp.linalg.eigh(moment)[1])
    correlation = einsum("il,lpk->ipk", features, cross.stacked(y[::stride]))
    weights = cross.holding(moment)._factor(noise / stride)._solve_stacked(correlation)
    return axes, einsum("il,lpk->ipk", axes, weights)
