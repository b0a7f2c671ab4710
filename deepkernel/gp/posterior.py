"""A kernel model conditioned on data."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import checks, chunks, figures, linalg, losses
from ..kernels import Kernel
from ..kernels.precision import precisely
from ..linalg.float64 import is_widened, rounded
from ..linalg.memory import SOLVE_COPIES, require_memory
from ..rkhm import Expansion, Measure
from ..rkhm.expansion import for_users
from .draws import gaussian_draws
from .independent import shared_kernel
from .means import with_mean
from .paths import Path, drawn_path
from .precision import own_blocks, recomputed

NOT_FINITE = (
    "The result is not finite: the kernel must be finite and positive definite here, and any mean "
    "finite."
)
_IN_CHUNKS = "mean_and_variance works in chunks."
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

    Its predictions add the model's prior mean to that. Outputs have the shape of the training
    targets' samples.
    """

    _noise: Float[Array, ""]
    _system: Any
    # The sparse form's `CenterBasis`, and the moment of the training samples' features in it. For
    # a Gram operator in blocks, each is a tuple of stacks.
    _basis: Any = None
    _moment: Any = None
    _mean: Any = None  # the prior's
    _scales: Any = None  # of the exact form's rows, which give each of them the noise `_noise`
    _own_noise: Any = None  # the model's, if that is another
    _count: Any = None  # of the centers, if the rest only fill them up. A float, for grad.
    _solver: Any = None
    _convergence: Any = None

    centers = property(lambda self: self._unpadded(self._centers))
    coefficients = property(lambda self: self._unpadded(self._coefficients))

    @property
    def noise_variance(self) -> Float[Array, "..."]:
        """The model's noise variance, or `n·ridge`."""
        return rounded(self._new_noise)

    @property
    def convergence(self) -> Any:
        """How far an iterative solver got, or None for a factor."""
        return jax.tree.map(rounded, self._convergence)

    @property
    def _new_noise(self) -> Array:
        return self._noise if self._own_noise is None else self._own_noise

    def _unpadded(self, array: Any) -> Any:
        if self._count is None or checks.is_traced((array, self._count)):
            return for_users(array)
        rows = np.asarray(array).take(
            np.arange(int(np.asarray(self._count).max())), np.ndim(self._count)
        )
        return rows if is_widened(array) else jax.device_put(rows)  # JAX would compile the cut

    @property
    def _function(self) -> Expansion:
        if self._mean is None:
            return super()._function
        return _AboutAMean(self.kernel, self._centers, self._coefficients, self._mean)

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

    def draw(self, *, key: PRNGKeyArray, num_features: int = 2048) -> Path:
        """One function, which can be evaluated and differentiated at any points.

        Its prior part is a sum of `num_features` random features. Over keys, its mean and
        covariance are the posterior's at any number of them. It needs a scalar kernel, and
        real data.
        """
        checks.require_key(key)
        if (
            not isinstance(shared_kernel(self.kernel), Kernel)
            or jnp.iscomplexobj(self._coefficients)
            or jnp.iscomplexobj(self._centers)
        ):
            raise ValueError("draw needs a scalar kernel and real data. Otherwise, use sample.")
        count = checks.require_count(num_features, "num_features")
        return self._precisely(drawn_path, key, count, rounded=False)

    def integrate(self, measure: Measure) -> tuple[Array, Array]:
        """The mean and variance of `∫ f dν`, for a scalar kernel."""
        if not isinstance(self.kernel, Kernel):
            raise ValueError(
                "Quadrature needs a scalar kernel. Several outputs can share one, if they also "
                "share their noise and their missing rows."
            )
        if self._mean is not None:
            raise ValueError(
                "Quadrature needs a prior mean of zero. Subtract yours from the targets."
            )
        mean, variance = self._precisely(_integral, measure)
        return mean, checks.require_finite(variance, NOT_FINITE)

    def loss(self, X: Any, y: Any) -> Float[Array, ""]:
        """The mean squared error on held-out data."""
        return losses.mse(self.predict(X), y)

    def plot(self, X: Any, axes: Any = None, *, include_noise: bool = False, **style: Any) -> Any:
        """Draw the mean and its 95% interval at inputs of one coordinate, and return the axes."""
        if math.prod(self._centers.shape[1:]) != 1 or jnp.iscomplexobj(self._coefficients):
            raise ValueError(
                "plot needs real outputs, and inputs of one coordinate. For a slice through more, "
                "draw the results of mean_and_variance yourself."
            )
        return figures.band(
            X, *self.mean_and_variance(X, include_noise=include_noise), axes, **style
        )

    def _precisely(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        posterior = self._on_device()
        parts = posterior.kernel, posterior._mean
        return precisely(parts, self._centers, function, posterior, *arguments, **options)

    def _points(self, X: Any) -> Array:
        return checks.require_sample_shape(checks.with_all_digits(X, "X"), self._centers.shape[1:])

    def _cross(self, X: Array) -> linalg.Gram:
        return self.kernel._between(X, self._centers).scaled(None, self._scales)

    def _remaining(self, prior: Inexact[Array, "t B B"], cross: linalg.Gram) -> Array:
        """The posterior covariance of `t` groups of functionals, each with its `prior` block.

        `cross` is their Gram operator against the centers.
        """
        if self._basis is None:
            return prior - self._system.explained(cross, len(prior))
        form = cross.stored()
        features, explained = self._basis.features(form.columns(len(prior)))
        uncertain = self._noise * form.mixed(self._system._quadratic_forms(features))
        return prior - form.lifted(explained) + uncertain

    def _by_block(self, function: Callable[..., Any], priors: Any, cross: linalg.Gram) -> Any:
        """`function` of each block's own posterior, its prior and its Gram operator."""

        def one(system: Any, basis: Any, prior: Any, cross: linalg.Gram) -> Any:
            return function(dataclasses.replace(self, _system=system, _basis=basis), prior, cross)

        return cross.basis.each(one, self._system.pieces, self._basis, priors, cross.pieces)

    def _completed(self) -> Self:
        """With the factorization, which files leave out."""
        return recomputed(self, "_system", factored, batch_axes=self._noise.ndim)


class _AboutAMean(Expansion):
    mean: Any

    def _values(self, X: Array) -> Array:
        return with_mean(super()._values(X), self.mean, X)


def rows_for_moments(kernel: Any, centers: Array) -> int:
    return max(1, linalg.tile_rows(len(centers), for_moments=True) // kernel._pair_cost(centers))


def factored(posterior: Posterior) -> linalg.System:
    kernel, centers, scales = posterior.kernel, posterior._centers, posterior._scales
    if (solver := posterior._solver) is not None:
        return solver._system(kernel, centers, posterior._noise, scales, solver.tolerance)
    gram = kernel._between(centers).scaled(scales, scales)
    require_memory(gram.factor_rows, posterior._noise.dtype, SOLVE_COPIES, "Use a larger device.")
    if posterior._moment is None:
        return gram._factor(posterior._noise)

    def factor(block: linalg.Gram, moment: Array) -> linalg.System:
        return block.stored().holding(moment)._factor(posterior._noise, scale=0.0)

    return gram.system_of(gram.basis.each(factor, gram.pieces, posterior._moment))


def _variance(posterior: Posterior, include_noise: bool, X: Array) -> Array:
    rows = rows_for_moments(posterior.kernel, posterior._centers)
    variance = jnp.maximum(linalg.map_tiles(partial(_diagonal, posterior), rows, X), 0)
    shape = posterior._coefficients.shape[1:]
    columns = math.prod(shape) // variance.shape[1]
    noise = include_noise * posterior._new_noise.reshape(1, -1)
    return (jnp.repeat(variance, columns, axis=1) + noise).reshape(len(X), *shape)


def _diagonal(posterior: Posterior, X: Array) -> Float[Array, "t d"]:
    cross = posterior._cross(X)
    priors = own_blocks(posterior.kernel, X, lambda gram: gram.dense())
    return cross.basis.diagonal(posterior._by_block(Posterior._remaining, priors, cross))


def _joint_covariance(posterior: Posterior, X: Array, include_noise: bool) -> Array:
    if len(X) == 0:
        return jnp.zeros((0, 0), posterior._coefficients.dtype)
    covariance = _joint(posterior, X, include_noise)
    require_memory(len(X) * covariance.shape[2], X.dtype, SOLVE_COPIES, _IN_CHUNKS)
    return covariance.dense()


def _joint(posterior: Posterior, X: Array, include_noise: bool) -> linalg.Gram:
    def remaining(posterior: Posterior, prior: linalg.Gram, cross: linalg.Gram) -> linalg.Gram:
        require_memory(len(X) * prior.shape[2], X.dtype, SOLVE_COPIES, _IN_CHUNKS)
        covariance = posterior._remaining(prior.dense()[None], cross)[0]
        lift = -jnp.minimum(jnp.diagonal(covariance).real, 0)
        covariance = (covariance + linalg.adjoint(covariance)) / 2 + jnp.diag(lift)
        return linalg.Dense(covariance, prior.shape[2])

    prior = posterior.kernel._between(X)
    require_memory(prior.factor_rows, X.dtype, SOLVE_COPIES, _IN_CHUNKS)
    joint = prior.of_pieces(posterior._by_block(remaining, prior.pieces, posterior._cross(X)))
    if not include_noise:
        return joint
    identity = joint.blockwise(lambda x: jnp.eye(len(x), dtype=x.dtype), at_once=True)
    noise = identity.scaled(posterior._new_noise.reshape(1, -1), None)
    return joint.blockwise(jnp.add, noise, at_once=True)


def _draws(
    posterior: Posterior, X: Array, include_noise: bool, count: int, key: Array, dtype: Any
) -> Array:
    if len(X) == 0:
        coefficients = posterior._coefficients
        return jnp.zeros((count, 0, *coefficients.shape[1:]), coefficients.dtype)
    mean, covariance = posterior._function._values(X), _joint(posterior, X, include_noise)
    return gaussian_draws(
        mean, covariance, posterior.kernel._between(X).largest_variance, count, key, dtype
    )


def _integral(posterior: Posterior, measure: Measure) -> tuple[Array, Array]:
    kernel, centers = posterior.kernel, posterior._centers
    cross = linalg.Dense(measure.kernel_mean(kernel, centers).conj()[None])
    mean, cross = cross.apply(posterior._coefficients)[0], cross.scaled(None, posterior._scales)
    prior = measure.kernel_integral(kernel, centers).reshape(1, 1, 1)
    variance = posterior._remaining(prior, cross).real.reshape(())
    return mean, jnp.full(mean.shape, jnp.maximum(variance, 0))
