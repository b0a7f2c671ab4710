"""A kernel model conditioned on data."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg, losses
from ..checks import (
    require_count,
    require_finite,
    require_key,
    require_sample_shape,
    with_all_digits,
)
from ..linalg.memory import require_memory
from ..linalg.systems import System
from ..models import predict
from .covariance import Covariance
from .draws import gaussian_draws
from .precision import Conditioned, for_users, precisely, rounded
from .quadrature import Measure

NOT_FINITE = "The result is not finite: the kernel must be finite and positive definite here."
_TOO_NARROW = (
    f"{NOT_FINITE} Or the posterior is narrower than float64 resolves beside the prior: center the "
    "targets and lower the kernel's variance, or raise the noise."
)


class CenterBasis(eqx.Module):
    """An orthonormal basis for the span of the centers, in the sparse form."""

    factor: Inexact[Array, "M M"]  # of the centers' Gram matrix
    rotation: Inexact[Array, "M M"]

    def features(self, cross: Inexact[Array, "M t b"]) -> tuple[Array, Inexact[Array, "t b b"]]:
        """Coordinates of the functionals with these columns of `G`, and their Gram blocks."""
        whitened = linalg.solve_lower(self.factor, cross)
        explained = linalg.einsum("itb,itc->tbc", whitened.conj(), whitened)
        return linalg.einsum("il,ltb->itb", self.rotation, whitened), explained

    def coefficients(self, weights: Inexact[Array, "M p k"]) -> Inexact[Array, "M p k"]:
        return linalg.solve_upper(
            self.factor, linalg.einsum("li,lpk->ipk", self.rotation.conj(), weights)
        )


class _Mean(Conditioned):
    prior: Covariance
    _centers: Inexact[Array, "m ..."]
    _coefficients: Inexact[Array, "m ..."]

    centers = property(lambda self: for_users(self._centers))
    coefficients = property(lambda self: for_users(self._coefficients))


class Posterior(_Mean):
    """The expansion `Σ_i k(·, centers[i]) coefficients[i]`, and the uncertainty around it.

    Outputs have the shape of the training targets' samples.
    """

    system: System
    basis: CenterBasis | None

    @property
    def noise_variance(self) -> Float[Array, ""]:
        """The model's noise variance, or `n·ridge`."""
        return rounded(self.system.noise)

    def predict(self, X: Any) -> Inexact[Array, "n ..."]:
        """The mean, in chunks."""
        return Expansion(self.prior, self._centers, self._coefficients).predict(X)

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean and each output's variance, in chunks. The variance is never negative."""
        variance = _Variance(self._on_device(), include_noise)
        return self.predict(X), predict(variance, X, self._centers.shape[1:])

    def mean_and_covariance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean, and the covariance that all columns of the output share.

        It is `(n, n)` for a scalar kernel, and `(nd, nd)` for one with `d×d` values.
        """
        covariance = self._precisely(_joint_covariance, self._points(X), include_noise)
        return self.predict(X), require_finite(covariance, NOT_FINITE)

    def sample(
        self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray, include_noise: bool = False
    ) -> Inexact[Array, "num_samples n ..."]:
        """Joint draws at `X`."""
        require_key(key)
        options = include_noise, require_count(num_samples, "num_samples"), key
        draws = self._precisely(_draws, self._points(X), *options, jnp.result_type(float))
        return require_finite(draws, _TOO_NARROW)

    def integrate(self, measure: Measure) -> tuple[Array, Array]:
        """The mean and variance of `∫ f dν`, for a scalar kernel."""
        if self.prior.size > 1:
            raise ValueError("Quadrature needs a scalar kernel. Several outputs can share one.")
        mean, variance = self._precisely(_integral, measure)
        return mean, require_finite(variance, NOT_FINITE)

    def _precisely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        posterior = self._on_device()
        return precisely(posterior.prior.kernel, self._centers, function, posterior, *arguments)

    def _points(self, X: Any) -> Array:
        return require_sample_shape(with_all_digits(X, "X"), self._centers.shape[1:])

    def loss(self, X: Any, y: Any) -> Float[Array, ""]:
        """The mean squared error on held-out data."""
        return losses.mse(self.predict(X), y)

    def remaining(
        self, prior: Inexact[Array, "t b b"], cross: Inexact[Array, "M t b"]
    ) -> Inexact[Array, "t bp bp"]:
        """The posterior covariance of `t` groups of functionals.

        `prior` is each group's own block of `G`, and `cross` its columns against the centers.
        """
        lifted, times_a = self.prior.lifted, self.prior.times_a
        if self.basis is None:
            return lifted(prior) - times_a(times_a(self.system.quadratic_forms(cross)))
        features, explained = self.basis.features(cross)
        uncertain = self.system.noise * times_a(self.system.quadratic_forms(features))
        return lifted(prior - explained) + uncertain


class Expansion(_Mean):
    """`Σ_i k(·, centers[i]) coefficients[i]`: a posterior's mean alone."""

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Inexact[Array, "n ..."]:
        """The values at `X`, in chunks."""
        return predict(self._on_device(), X, self._centers.shape[1:], mesh=mesh)

    def forward(self, X: Array, *, key: None = None) -> Array:
        return _mean(self, X)


def _mean(model: _Mean, X: Array) -> Array:
    prior, coefficients = model.prior, model._coefficients
    gram = prior.kernel.gram(X, model._centers)
    mean = prior.times_a(linalg.einsum("il,lpk->ipk", gram, prior.stacked(coefficients)))
    return mean.reshape(len(X), *coefficients.shape[1:])


class _Variance(eqx.Module):
    posterior: Posterior
    include_noise: bool

    def forward(self, X: Array, *, key: None = None) -> Array:
        posterior, prior = self.posterior, self.posterior.prior
        cross = prior.by_sample(linalg.adjoint(prior.kernel.gram(X, posterior.centers)))
        blocks = posterior.remaining(prior.diagonal_blocks(X), cross)
        variance = jnp.maximum(jnp.diagonal(blocks, axis1=1, axis2=2).real, 0)
        variance += self.include_noise * posterior.noise_variance
        shape = posterior.coefficients.shape[1:]
        return jnp.repeat(variance, math.prod(shape) // prior.size, axis=1).reshape(len(X), *shape)


def _joint_covariance(posterior: Posterior, X: Array, include_noise: bool) -> Array:
    require_memory(len(X) * posterior.prior.size, X.dtype, 3, "mean_and_variance works in chunks.")
    if len(X) == 0:
        return jnp.zeros((0, 0), posterior._coefficients.dtype)
    kernel = posterior.prior.kernel
    cross = linalg.adjoint(kernel.gram(X, posterior.centers))
    covariance = posterior.remaining(kernel.gram(X)[None], cross[:, None])[0]
    lift = include_noise * posterior.noise_variance - jnp.minimum(jnp.diagonal(covariance).real, 0)
    return (covariance + linalg.adjoint(covariance)) / 2 + jnp.diag(lift)


def _draws(
    posterior: Posterior, X: Array, include_noise: bool, count: int, key: Array, dtype: Any
) -> Array:
    if len(X) == 0:
        coefficients = posterior._coefficients
        return jnp.zeros((count, 0, *coefficients.shape[1:]), coefficients.dtype)
    mean, covariance = _mean(posterior, X), _joint_covariance(posterior, X, include_noise)
    prior = posterior.prior.lifted(posterior.prior.diagonal_blocks(X))
    scale = jnp.diagonal(prior, axis1=1, axis2=2).real.mean()
    draws = gaussian_draws(mean.reshape(len(covariance), -1), covariance, scale, count, key, dtype)
    return draws.reshape(count, *mean.shape)


def _integral(posterior: Posterior, measure: Measure) -> tuple[Array, Array]:
    kernel, centers = posterior.prior.kernel, posterior._centers
    cross = measure.kernel_mean(kernel, centers).reshape(len(centers), 1, 1)
    scale = 1 if posterior.prior.a is None else posterior.prior.a[0, 0]
    mean = scale * linalg.einsum("i,i...->...", cross.ravel().conj(), posterior._coefficients)
    prior = measure.kernel_integral(kernel, centers).reshape(1, 1, 1)
    variance = posterior.remaining(prior, cross).real.reshape(())
    return mean, jnp.full(mean.shape, jnp.maximum(variance, 0))
