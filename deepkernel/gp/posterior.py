"""A kernel model conditioned on data."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg, losses
from ..checks import as_samples, require_finite, require_sample_shape
from ..linalg.memory import require_memory
from ..linalg.systems import System
from ..models import predict
from .covariance import Covariance, gaussian_draws
from .quadrature import Measure

NOT_FINITE = "The result is not finite: the kernel must be finite and positive definite here."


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


class Posterior(eqx.Module):
    """The expansion `Σ_i k(·, centers[i]) coefficients[i]`, and the uncertainty around it.

    Outputs have the shape of the training targets' samples.
    """

    prior: Covariance
    centers: Inexact[Array, "m ..."]
    coefficients: Inexact[Array, "m ..."]
    system: System
    basis: CenterBasis | None

    @property
    def noise_variance(self) -> Float[Array, ""]:
        """The noise that was used: the model's, or the Gram matrix's rounding error if larger."""
        return self.system.noise

    def predict(self, X: Any) -> Inexact[Array, "n ..."]:
        """The mean, in chunks."""
        return Expansion(self.prior, self.centers, self.coefficients).predict(X)

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean and each output's variance, in chunks. The variance is never negative."""
        return self.predict(X), predict(_Variance(self, include_noise), X, self.centers.shape[1:])

    def mean_and_covariance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean, and the covariance that all columns of the output share.

        It is `(n, n)` for a scalar kernel, and `(nd, nd)` for one with `d×d` values.
        """
        X = require_sample_shape(as_samples(X, "X"), self.centers.shape[1:])
        require_memory(len(X) * self.prior.size, X.dtype, 3, "mean_and_variance works in chunks.")
        return self.predict(X), require_finite(
            _joint_covariance(self, X, include_noise), NOT_FINITE
        )

    def sample(
        self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray, include_noise: bool = False
    ) -> Inexact[Array, "num_samples n ..."]:
        """Joint draws at `X`."""
        mean, covariance = self.mean_and_covariance(X, include_noise=include_noise)
        prior = self.prior.lifted(self.prior.diagonal_blocks(X))
        scale = jnp.diagonal(prior, axis1=1, axis2=2).real.mean()
        draws = gaussian_draws(covariance, scale, mean.size // len(covariance), num_samples, key)
        return require_finite(mean[None] + draws.reshape(-1, *mean.shape), NOT_FINITE)

    def integrate(self, measure: Measure) -> tuple[Array, Array]:
        """The mean and variance of `∫ f dν`, for a scalar kernel."""
        if self.prior.size > 1:
            raise ValueError("Quadrature needs a scalar kernel. Several outputs can share one.")
        cross = measure.kernel_mean(self.prior.kernel, self.centers)
        mean = linalg.einsum("i,i...->...", cross.conj(), self.coefficients)
        prior = measure.kernel_integral(self.prior.kernel, self.centers).reshape(1, 1, 1)
        variance = self.remaining(prior, cross[:, None, None]).real.reshape(())
        return mean, require_finite(jnp.full(mean.shape, jnp.maximum(variance, 0)), NOT_FINITE)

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


class Expansion(eqx.Module):
    """`Σ_i k(·, centers[i]) coefficients[i]`: a posterior's mean alone."""

    prior: Covariance
    centers: Inexact[Array, "m ..."]
    coefficients: Inexact[Array, "m ..."]

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Inexact[Array, "n ..."]:
        """The values at `X`, in chunks."""
        return predict(self, X, self.centers.shape[1:], mesh=mesh)

    def forward(self, X: Array, *, key: None = None) -> Array:
        gram, stacked = (
            self.prior.kernel.gram(X, self.centers),
            self.prior.stacked(self.coefficients),
        )
        mean = self.prior.times_a(linalg.einsum("il,lpk->ipk", gram, stacked))
        return mean.reshape(len(X), *self.coefficients.shape[1:])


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


@eqx.filter_jit
def _joint_covariance(posterior: Posterior, X: Array, include_noise: bool) -> Array:
    kernel = posterior.prior.kernel
    cross = linalg.adjoint(kernel.gram(X, posterior.centers))
    covariance = posterior.remaining(kernel.gram(X)[None], cross[:, None])[0]
    lift = include_noise * posterior.noise_variance - jnp.minimum(jnp.diagonal(covariance).real, 0)
    return (covariance + linalg.adjoint(covariance)) / 2 + jnp.diag(lift)
