"""Kernel ridge and Gaussian process regression: two readings of one computation."""

import abc
import warnings
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg
from ..checks import (
    as_samples,
    on_host,
    paired_samples,
    require_count,
    require_finite,
    require_key,
    require_sample_shape,
)
from ..kernels import Kernel
from ..layers.spec import unit_of
from ..linalg.memory import require_memory
from ..models.building import choose_centers
from ..parameters import InUnits, Positive, frozen, is_fixed, positive_scalar, value_of
from . import objectives
from .base import GRADIENT_COPIES, SOLVE_COPIES, ClosedFormModel, checked_kernel
from .covariance import Covariance, gaussian_draws
from .inference import Exact, Inference
from .iterative import ridge_coefficients
from .posterior import NOT_FINITE, Expansion, Posterior
from .sparse import Sparse


class Regressor(ClosedFormModel):
    """A kernel, and for the sparse form its centers.

    Targets may have any shape. With a kernel of `d×d` values they are `(n, d)` or `(n, d, k)`.
    """

    _centers: InUnits | None
    centers = value_of("_centers")

    def __init__(self, kernel: Any, centers: Any) -> None:
        self.kernel = checked_kernel(kernel)
        if centers is None:
            self._centers = None
        else:
            points = as_samples(paramax.unwrap(centers), "centers")
            self._centers = InUnits(
                frozen(points) if is_fixed(centers) else points, unit_of(points)
            )

    @classmethod
    def from_data(
        cls,
        X: Any,
        kernel: Any,
        *,
        num_centers: int | None = None,
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> Self:
        """Set each lengthscale that was left out from `X`, one per coordinate.

        With `num_centers` and a key, take that many samples as centers. `options` go to the
        constructor.
        """
        X = as_samples(X, "X")
        if num_centers is not None:
            require_key(key)
            assert key is not None
            options["centers"] = choose_centers(X, "propagated", num_centers, key)
        return super().from_data(X, kernel, **options)

    @abc.abstractmethod
    def _noise(self, samples: int) -> Array: ...

    def condition(self, X: Any, y: Any) -> Posterior:
        posterior = self._infer("posterior", X, y, SOLVE_COPIES)
        self._finite(posterior.coefficients, NOT_FINITE)
        _warn_of_raised_noise(self._noise(len(X)), posterior.noise_variance, y)
        return posterior

    def solve_iteratively(
        self, X: Any, y: Any, *, tolerance: float = 1e-4, max_passes: int = 100
    ) -> Expansion:
        """The mean of `condition`, by preconditioned conjugate gradients: for many centers.

        A pass over the data costs `nm`, where `condition` costs `nm²`. `tolerance` is the error
        of the fitted values, relative to their size. It needs centers and a scalar kernel.
        """
        if self._centers is None or not isinstance(self.kernel, Kernel):
            raise ValueError("solve_iteratively needs centers and a scalar kernel. Use condition.")
        X, y = paired_samples(X, y)
        mean = _iterate(self, X, y, tolerance, require_count(max_passes, "max_passes"))
        message = (
            f"Conjugate gradients did not reach {tolerance:g} in {max_passes} passes. Raise the "
            "ridge or noise, tolerance or max_passes, or enable jax_enable_x64."
        )
        require_finite(mean.coefficients, message)
        return mean

    def leave_one_out_residuals(self, X: Any, y: Any) -> Inexact[Array, "n ..."]:
        """Each target less its prediction from all the others, at the same noise and centers."""
        residuals = self._infer("leave_one_out_residuals", X, y, GRADIENT_COPIES)
        return self._finite(residuals, NOT_FINITE)

    def leave_one_out_error(self, X: Any, y: Any) -> Float[Array, ""]:
        """The mean square of those residuals."""
        return linalg.squared_modulus(self.leave_one_out_residuals(X, y)).mean()

    def _infer(self, question: str, X: Any, y: Any, copies: int) -> Any:
        return _answer(self, question, *paired_samples(X, y), copies)


class GaussianProcess(Regressor):
    """A zero-mean Gaussian process with Gaussian noise. With `centers`, its sparse form."""

    _noise_variance: Positive
    noise_variance = value_of("_noise_variance")
    default_objective = staticmethod(objectives.negative_log_marginal_likelihood)

    def __init__(self, kernel: Any, noise_variance: Any = 0.1, *, centers: Any = None) -> None:
        super().__init__(kernel, centers)
        self._noise_variance = positive_scalar(noise_variance, "noise_variance")

    def _noise(self, samples: int) -> Array:
        return self.noise_variance

    def log_marginal_likelihood(self, X: Any, y: Any) -> Float[Array, ""]:
        """`log p(y | X)`, or in the sparse form Titsias's lower bound on it."""
        return self._finite(
            self._infer("log_marginal_likelihood", X, y, GRADIENT_COPIES), NOT_FINITE
        )

    def sample(self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray) -> Array:
        """Draws from the prior: `(num_samples, n)`, or `(num_samples, n, d)` for `d×d` values."""
        X = as_samples(X, "X")
        prior = Covariance.of(self.kernel, X)
        require_memory(len(X) * prior.size, X.dtype, SOLVE_COPIES, "Draw from a mercer_expansion.")
        gram = prior.lifted(prior.kernel.gram(X)[None])[0]
        draws = gaussian_draws(gram, jnp.diagonal(gram).real.mean(), 1, num_samples, key)
        shape = (len(X), prior.size) if prior.size > 1 else (len(X),)
        return self._finite(draws.reshape(-1, *shape), NOT_FINITE)


class KernelRidge(Regressor):
    """Minimizes `(1/n) Σ_i ‖f(x_i) − y_i‖_F² + ridge·tr⟨f,f⟩`, exactly or over `centers`.

    That is the mean of the Gaussian process with noise variance `n·ridge`.
    """

    _ridge: Positive
    ridge = value_of("_ridge")
    default_objective = staticmethod(objectives.leave_one_out_error)

    def __init__(self, kernel: Any, ridge: Any = 1e-3, *, centers: Any = None) -> None:
        super().__init__(kernel, centers)
        self._ridge = positive_scalar(ridge, "ridge")

    def _noise(self, samples: int) -> Array:
        return samples * self.ridge


def _warn_of_raised_noise(asked: Any, used: Any, y: Any) -> None:
    asked, used, y = map(on_host, (asked, used, y))
    if asked is None or used is None or y is None:
        return
    if 0 < 1e-2 * np.mean(np.abs(y.astype(complex)) ** 2) < used - asked:
        warnings.warn(
            f"{used.dtype} cannot resolve the noise variance {asked:.3g} beside this kernel's "
            f"values, so {used:.3g} is used. Standardize inputs and targets, or enable "
            "jax_enable_x64.",
            RuntimeWarning,
            stacklevel=3,
        )


@eqx.filter_jit
def _answer(model: Regressor, question: str, X: Array, y: Array, copies: int) -> Any:
    centers, noise = model.centers, model._noise(len(X))
    prior = Covariance.of(model.kernel, X)
    inference: Inference
    if centers is None:
        remedy = "Use the sparse form: pass centers=, or num_centers= to from_data."
        require_memory(len(X) * prior.block, X.dtype, copies, remedy)
        inference = Exact(prior, X, y, noise)
    else:
        require_memory(len(centers) * prior.block, X.dtype, copies, "Use fewer centers.")
        inference = Sparse(prior, require_sample_shape(X, centers.shape[1:]), y, noise, centers)
    return getattr(inference, question)()


@eqx.filter_jit
def _iterate(model: Regressor, X: Array, y: Array, tolerance: float, max_passes: int) -> Expansion:
    centers, prior = model.centers, Covariance.of(model.kernel, X)
    assert isinstance(prior.kernel, Kernel)
    require_memory(len(centers), X.dtype, GRADIENT_COPIES, "Use fewer centers.")
    X, noise = require_sample_shape(X, centers.shape[1:]), model._noise(len(X))
    coefficients = ridge_coefficients(
        prior.kernel, X, y.reshape(len(y), -1), centers, noise, tolerance, max_passes
    )
    return Expansion(prior, centers, coefficients.reshape(len(centers), *y.shape[1:]))
