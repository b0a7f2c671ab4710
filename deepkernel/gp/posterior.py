"""A kernel model conditioned on data."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import checks, chunks, linalg, losses
from ..kernels import Kernel
from ..linalg.float64 import rounded
from ..linalg.memory import require_memory
from ..parameters import compiled
from ..rkhm import Expansion, Measure
from .base import SOLVE_COPIES
from .draws import gaussian_draws
from .precision import precisely, recomputed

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
        unrotated = linalg.einsum("li,lpk->ipk", self.rotation.conj(), weights)
        return linalg.solve_upper(self.factor, unrotated)


class Posterior(Expansion):
    """The expansion `Σ_i k(·, centers[i]) coefficients[i]`, and the uncertainty around it.

    Outputs have the shape of the training targets' samples.
    """

    _noise: Float[Array, ""]
    _system: linalg.System
    _basis: CenterBasis | None = None
    _moment: Inexact[Array, "M M"] | None = None  # of the training samples' features in that basis

    @property
    def noise_variance(self) -> Float[Array, ""]:
        """The model's noise variance, or `n·ridge`."""
        return rounded(self._noise)

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean and each output's variance, in chunks. The variance is never negative."""
        variance = eqx.Partial(_variance, self._on_device(), include_noise)
        return self.predict(X), chunks.predict(variance, X, self._centers.shape[1:])

    def mean_and_covariance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean, and the covariance that all columns of the output share.

        It is `(n, n)` for a scalar kernel, and `(nd, nd)` for one with `d×d` values.
        """
        covariance = self._precisely(_joint_covariance, self._points(X), include_noise)
        return self.predict(X), checks.require_finite(covariance, NOT_FINITE)

    def sample(
        self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray, include_noise: bool = False
    ) -> Inexact[Array, "num_samples n ..."]:
        """Joint draws at `X`."""
        checks.require_key(key)
        options = include_noise, checks.require_count(num_samples, "num_samples"), key
        draws = self._precisely(_draws, self._points(X), *options, jnp.result_type(float))
        return checks.require_finite(draws, _TOO_NARROW)

    def integrate(self, measure: Measure) -> tuple[Array, Array]:
        """The mean and variance of `∫ f dν`, for a scalar kernel."""
        if not isinstance(self.kernel, Kernel):
            raise ValueError("Quadrature needs a scalar kernel. Several outputs can share one.")
        mean, variance = self._precisely(_integral, measure)
        return mean, checks.require_finite(variance, NOT_FINITE)

    def loss(self, X: Any, y: Any) -> Float[Array, ""]:
        """The mean squared error on held-out data."""
        return losses.mse(self.predict(X), y)

    def _precisely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        posterior = self._on_device()
        return precisely(posterior.kernel, self._centers, function, posterior, *arguments)

    def _points(self, X: Any) -> Array:
        return checks.require_sample_shape(checks.with_all_digits(X, "X"), self._centers.shape[1:])

    def _remaining(self, prior: Inexact[Array, "t B B"], X: Any) -> Inexact[Array, "t B B"]:
        """The posterior covariance of `t` groups of functionals, each with its `prior` block.

        `X` has their samples, or is their Gram operator against the centers.
        """
        cross = X if isinstance(X, linalg.Gram) else self.kernel._between(X, self._centers)
        if self._basis is None:
            return prior - self._system.explained(cross, len(prior))
        form = cross.stored()
        features, explained = self._basis.features(form.columns(len(prior)))
        uncertain = self._noise * form.mixed(self._system._quadratic_forms(features))
        return prior - form.lifted(explained) + uncertain

    def _completed(self) -> Self:
        """With the factorization, which files leave out."""
        return recomputed(self, "_system", _system, batch_axes=self._noise.ndim)


def _system(posterior: Posterior) -> linalg.System:
    gram = posterior.kernel._between(posterior._centers)
    require_memory(gram.factor_rows, posterior._noise.dtype, SOLVE_COPIES, "Use a larger device.")
    if posterior._moment is None:
        return gram._factor(posterior._noise)
    return gram.stored().holding(posterior._moment)._factor(posterior._noise, scale=0.0)


def _variance(posterior: Posterior, include_noise: bool, X: Array) -> Array:
    prior, shape = compiled(posterior.kernel._diag, X), posterior._coefficients.shape[1:]
    size = prior.shape[-1] if prior.ndim > 1 else 1
    blocks = posterior._remaining(prior.reshape(len(X), size, size), X)
    variance = jnp.maximum(jnp.diagonal(blocks, axis1=1, axis2=2).real, 0)
    variance += include_noise * posterior._noise
    return jnp.repeat(variance, math.prod(shape) // size, axis=1).reshape(len(X), *shape)


def _joint_covariance(posterior: Posterior, X: Array, include_noise: bool) -> Array:
    if len(X) == 0:
        return jnp.zeros((0, 0), posterior._coefficients.dtype)
    prior = posterior.kernel._between(X).dense()
    require_memory(len(prior), X.dtype, SOLVE_COPIES, "mean_and_variance works in chunks.")
    covariance = posterior._remaining(prior[None], X)[0]
    lift = include_noise * posterior._noise - jnp.minimum(jnp.diagonal(covariance).real, 0)
    return (covariance + linalg.adjoint(covariance)) / 2 + jnp.diag(lift)


def _draws(
    posterior: Posterior, X: Array, include_noise: bool, count: int, key: Array, dtype: Any
) -> Array:
    if len(X) == 0:
        coefficients = posterior._coefficients
        return jnp.zeros((count, 0, *coefficients.shape[1:]), coefficients.dtype)
    mean, covariance = posterior._values(X), _joint_covariance(posterior, X, include_noise)
    scale = posterior.kernel._between(X).diagonal().real.mean()
    draws = gaussian_draws(mean.reshape(len(covariance), -1), covariance, scale, count, key, dtype)
    return draws.reshape(count, *mean.shape)


def _integral(posterior: Posterior, measure: Measure) -> tuple[Array, Array]:
    kernel, centers = posterior.kernel, posterior._centers
    cross = linalg.Dense(measure.kernel_mean(kernel, centers).conj()[None])
    mean = cross.apply(posterior._coefficients)[0]
    prior = measure.kernel_integral(kernel, centers).reshape(1, 1, 1)
    variance = posterior._remaining(prior, cross).real.reshape(())
    return mean, jnp.full(mean.shape, jnp.maximum(variance, 0))
