"""Kernel ridge and Gaussian process regression: two readings of one computation."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import checks
from ..checks import as_samples, on_host, require_count, require_sample_shape
from ..kernels import Kernel
from ..kernels.precision import precisely
from ..linalg.memory import GRADIENT_COPIES, SOLVE_COPIES, require_memory
from ..parameters import Positive, compiled, is_fixed, positive_scalar, value_of
from ..protocol import as_module
from ..rkhm import Expansion
from ..rkhm.closed_form import OnCenters
from . import objectives
from .draws import gaussian_draws
from .inference import Exact, Inference
from .iterative import ridge_coefficients
from .means import mean_values, with_mean
from .posterior import NOT_FINITE, Posterior
from .precision import float32_resolves, is_negligible, least_noise, solved
from .sparse import Sparse

_NEGLIGIBLE_NATS = 0.02
_TINY = 1e-30


class Regressor(OnCenters):
    """A kernel, and for the sparse form its centers.

    Targets may have any shape. With a kernel of `d×d` values they are `(n, d)` or `(n, d, k)`.
    """

    @abc.abstractmethod
    def _noise(self, samples: int) -> Array: ...

    @abc.abstractmethod
    def _noise_parameter(self) -> Positive: ...

    def condition(self, X: Any, y: Any) -> Posterior:
        posterior = solved(_Question("posterior", SOLVE_COPIES), self, X, y, result="model")
        self._resolved(posterior.coefficients, X)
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
        if self._prior_mean is not None:
            raise ValueError("solve_iteratively needs a mean of zero. Subtract yours from y.")
        iterate = eqx.Partial(_iterate, tolerance, require_count(max_passes, "max_passes"))
        mean = solved(iterate, self, X, y, result="model")
        message = (
            f"Conjugate gradients did not reach {tolerance:g} in {max_passes} passes. Raise the "
            "ridge or noise, tolerance or max_passes, or enable jax_enable_x64."
        )
        checks.require_finite(mean.coefficients, message)
        return mean

    def leave_one_out_residuals(self, X: Any, y: Any) -> Inexact[Array, "n ..."]:
        """Each target less its prediction from all the others, at the same noise and centers."""
        return self._infer("leave_one_out_residuals", X, y, "array")

    def leave_one_out_error(self, X: Any, y: Any) -> Float[Array, ""]:
        """The mean square of those residuals."""
        return self._infer("leave_one_out_error", X, y, "number")

    def _infer(self, method: str, X: Any, y: Any, result: str) -> Array:
        question = _Question(method, GRADIENT_COPIES)
        return self._resolved(solved(question, self, X, y, result=result), X)

    def _resolved(self, values: Array, X: Any) -> Array:
        known = on_host(values)
        if known is not None and not np.isfinite(known).all():
            noise, least = on_host(self._noise(len(X))), on_host(self._least_noise(X))
            if noise is not None and least is not None and noise < least < np.inf:
                raise checks.NumericalError(
                    f"Even float64 cannot resolve a noise variance of {noise:.3g} beside this "
                    f"kernel's values. Raise it (for ridge, n·ridge) above {least:.2g}, or center "
                    "and scale the data and lower the kernel's variance."
                )
        return self.kernel._finite(values, NOT_FINITE)

    def _least_noise(self, X: Any) -> Array:
        return compiled(_least_noise, self, as_samples(X, "X"))

    def _float32_suffices(self, X: Array) -> Array:
        centers = self.centers
        if centers is not None:
            X = require_sample_shape(X, centers.shape[1:])
            require_memory(len(centers), X.dtype, SOLVE_COPIES, "Use fewer centers.")
        return float32_resolves(
            self._noise(len(X)), paramax.unwrap(self.kernel)._reduced(), X, centers
        )

    def _kept_resolvable(self, X: Any) -> tuple[Self, Any]:
        """On exact targets, the likeliest noise is zero. One that trains stops short of that."""
        parameter = self._noise_parameter()
        if not isinstance(parameter, Positive) or is_fixed(parameter):
            return self, 0
        least = jnp.maximum(self._least_noise(X), _TINY)
        shortfall = jnp.log(least) - jnp.log(self._noise(len(X)))
        lifted = paramax.unwrap(parameter.log_value) + jnp.maximum(shortfall + 0.1, 0)
        model = eqx.tree_at(lambda model: model._noise_parameter().log_value, self, lifted)
        return model, 2 * jnp.maximum(shortfall + 1, 0) ** 2


class GaussianProcess(Regressor):
    """A Gaussian process with Gaussian noise. With `centers`, its sparse form.

    `mean` is any function or module of one sample, and zero by default. Its arrays train.
    """

    _noise_variance: Positive
    mean: Any = None
    noise_variance = value_of("_noise_variance")
    default_objective: ClassVar[Any] = staticmethod(objectives.negative_log_marginal_likelihood)

    def __init__(
        self, kernel: Any, noise_variance: Any = 0.1, *, centers: Any = None, mean: Any = None
    ) -> None:
        super().__init__(kernel, centers)
        self._noise_variance = positive_scalar(noise_variance, "noise_variance")
        is_function = callable(mean) and not isinstance(mean, type)
        if mean is not None and not is_function:
            raise TypeError(
                f"mean must be a function, such as gp.ConstantMean(); got {mean!r:.80}."
            )
        self.mean = None if mean is None else as_module(mean)

    @property
    def _prior_mean(self) -> Any:
        return self.mean

    def _noise(self, samples: int) -> Array:
        return self.noise_variance

    def _noise_parameter(self) -> Positive:
        return self._noise_variance

    def log_marginal_likelihood(self, X: Any, y: Any) -> Float[Array, ""]:
        """`log p(y | X)`, or in the sparse form Titsias's lower bound on it."""
        return self._infer("log_marginal_likelihood", X, y, "number")

    def sample(self, X: Any, num_samples: int = 1, *, key: PRNGKeyArray) -> Array:
        """Draws from the prior: `(num_samples, n)`, or `(num_samples, n, d)` for `d×d` values."""
        checks.require_key(key)
        options = require_count(num_samples, "num_samples"), key, jnp.result_type(float)
        X, parts = checks.with_all_digits(X, "X"), (self.kernel, self.mean)
        draws = precisely(parts, X, _prior_draws, *parts, X, *options)
        return self.kernel._finite(draws, NOT_FINITE)


class KernelRidge(Regressor):
    """Minimizes `(1/n) Σ_i ‖f(x_i) − y_i‖_F² + ridge·tr⟨f,f⟩`, exactly or over `centers`.

    That is the mean of the Gaussian process with noise variance `n·ridge`.
    """

    _ridge: Positive
    ridge = value_of("_ridge")
    default_objective: ClassVar[Any] = staticmethod(objectives.leave_one_out_error)

    def __init__(self, kernel: Any, ridge: Any = 1e-3, *, centers: Any = None) -> None:
        super().__init__(kernel, centers)
        self._ridge = positive_scalar(ridge, "ridge")

    def _noise(self, samples: int) -> Array:
        return samples * self.ridge

    def _noise_parameter(self) -> Positive:
        return self._ridge


@dataclasses.dataclass(frozen=True)
class _Question:
    """A method of `Inference`, as a function of a model and its data."""

    method: str
    copies: int

    def __call__(self, model: Regressor, X: Array, y: Array) -> Any:
        model = paramax.unwrap(model)
        centers, asked = model.centers, model._noise(len(X))
        kernel, is_wide = model.kernel._reduced(), X.real.dtype == jnp.float64
        noise = jnp.maximum(asked, _least_noise(model, X)) if is_wide else asked
        X = X if centers is None else require_sample_shape(X, centers.shape[1:])
        if (mean := model._prior_mean) is not None:
            y = y - mean_values(mean, X, y.shape[1:])
        if centers is None:
            inference = Exact(kernel, X, y, noise, self.copies)
        else:
            inference = Sparse(kernel, X, y, noise, self.copies, centers)
        answer = getattr(inference, self.method)()
        added = inference.system.noise - asked
        is_right = self._is_harmless(added, inference) if is_wide else added <= 1e-3 * asked
        unless_wrong = jnp.where(is_right, 1, jnp.nan)
        if isinstance(answer, Posterior):
            coefficients = answer._coefficients * unless_wrong
            return dataclasses.replace(answer, _coefficients=coefficients, _mean=mean)
        return answer * unless_wrong

    def _is_harmless(self, added: Array, inference: Inference) -> Array:
        """Whether the noise that was `added`, for the sake of the factor, changes nothing."""
        if self.method == "log_marginal_likelihood":
            return inference.likelihood_sensitivity(added) <= _NEGLIGIBLE_NATS
        return is_negligible(jnp.maximum(added, inference.fit_sensitivity(added)), inference.y)


def _least_noise(model: Regressor, X: Array) -> Array:
    return least_noise(model.kernel._reduced(), X, model.centers)


def _prior_draws(
    kernel: Any, prior_mean: Any, X: Array, count: int, key: PRNGKeyArray, dtype: Any
) -> Array:
    gram = paramax.unwrap(kernel)._reduced()._between(X)
    if len(X) == 0:
        return jnp.zeros((count, 0, *gram.value_shape), X.dtype)
    covariance = gram.blockwise(jnp.positive, at_once=True)
    require_memory(covariance.factor_rows, X.dtype, SOLVE_COPIES, "Draw from a mercer_expansion.")
    mean = with_mean(jnp.zeros((len(X), *gram.value_shape)), prior_mean, X)
    return gaussian_draws(mean, covariance, gram.largest_variance, count, key, dtype)


def _iterate(tolerance: float, max_passes: int, model: Regressor, X: Array, y: Array) -> Expansion:
    kernel, centers, noise = paramax.unwrap(model.kernel), model.centers, model._noise(len(X))
    require_memory(len(centers), X.dtype, GRADIENT_COPIES, "Use fewer centers.")
    X, columns = require_sample_shape(X, centers.shape[1:]), y.reshape(len(y), -1)
    coefficients = ridge_coefficients(kernel, X, columns, centers, noise, tolerance, max_passes)
    return Expansion(kernel, centers, coefficients.reshape(len(centers), *y.shape[1:]))
