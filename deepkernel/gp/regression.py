"""Kernel ridge and Gaussian process regression: two readings of one computation."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import checks, linalg, losses
from ..checks import as_samples, on_host, require_count, require_sample_shape
from ..kernels import Kernel
from ..kernels.precision import can_widen, precisely
from ..kernels.symmetric import symmetric_parts
from ..linalg.memory import GRADIENT_COPIES, SOLVE_COPIES, require_memory
from ..parameters import Positive, compiled, is_fixed, positive_scalar, value_of
from ..programs import is_outermost
from ..rkhm import Expansion
from ..rkhm.closed_form import ClosedFormModel, OnCenters
from . import objectives
from .draws import gaussian_draws
from .iterative import ridge_coefficients
from .means import checked_mean, with_mean
from .observations import (
    IS_OWN,
    MOST_PADDED,
    Observations,
    among,
    mask_of,
    padded,
    require_observed,
)
from .posterior import NOT_FINITE, Posterior
from .precision import float32_resolves, least_noise, solved
from .question import Question
from .solvers import ConjugateGradients

_TINY = 1e-30
_NOTHING_KNOWN = Observations(None, None)


class Regressor(OnCenters, ClosedFormModel):
    """A kernel, and for the sparse form its centers.

    Targets may have any shape. With a kernel of `d×d` values they are `(n, d)` or `(n, d, k)`.
    """

    @abc.abstractmethod
    def _noise(self, samples: Any) -> Array: ...

    @abc.abstractmethod
    def _noise_parameter(self) -> Any: ...

    @property
    def _solver(self) -> Any:
        return None

    def condition(
        self, X: Any, y: Any, *, known_noise: Any = None, observed: Any = None
    ) -> Posterior:
        """The posterior. Both options have an entry for each row, or for each entry of `y`.

        Args:
            known_noise: Variances, which are added to the model's own.
            observed: False where a target is missing. There `y` may hold NaN.
        """
        posterior, count = self._answer("posterior", "model", X, y, known_noise, observed)
        if self._solver is not None:
            self._solver._require_converged(posterior.convergence, self._solver.tolerance)
        if count is not None and self._centers is None:
            posterior = dataclasses.replace(posterior, _count=jax.device_put(np.float32(count)))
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

    def leave_one_out_residuals(
        self, X: Any, y: Any, *, known_noise: Any = None, observed: Any = None
    ) -> Inexact[Array, "n ..."]:
        """Each target less its prediction from all other rows, at the same noise and centers.

        It is zero for a missing target.
        """
        data = X, y, known_noise, observed
        residuals, count = self._answer("leave_one_out_residuals", "array", *data)
        residuals = residuals if count is None else jax.device_put(np.asarray(residuals)[:count])
        return self._resolved(residuals, X)

    def leave_one_out_error(
        self, X: Any, y: Any, *, known_noise: Any = None, observed: Any = None
    ) -> Float[Array, ""]:
        """The mean square of the observed targets' residuals."""
        data = X, y, known_noise, observed
        return self._resolved(self._answer("leave_one_out_error", "number", *data)[0], X)

    def _answer(
        self, method: str, result: str, X: Any, y: Any, known_noise: Any, observed: Any
    ) -> tuple[Any, int | None]:
        """A method of `Inference`, and the number of rows if they were padded."""
        X = checks.checked_samples(X, "X")
        y = checks.checked_samples(checks.without_gaps(y, observed), "y")
        checks.require_paired(X, y)
        observations, count = Observations.checked(y, known_noise, observed), None
        require_observed(observations.observed)
        if self._is_worth_padding(len(X)) and is_outermost():
            count, ((X, y, filled), is_own) = len(X), padded((X, y, observations))
            mask = among(filled.observed, is_own).reshape(len(X), -1)
            observations = Observations(filled.known_noise, mask)
        question = Question(method, SOLVE_COPIES if result == "model" else GRADIENT_COPIES)
        result = result if self._solver is None or result == "model" else "array"
        return solved(question, self, X, y, observations, result=result), count

    def _is_worth_padding(self, rows: int) -> bool:
        """Then a data set that grows compiles seldom."""
        is_cheap = isinstance(self.kernel, Kernel) and not symmetric_parts(self.kernel)
        return rows <= MOST_PADDED and is_cheap and self._solver is None

    def _padded(self, batch: Any, objective: Any) -> Any:
        built_in = objectives.negative_log_marginal_likelihood, objectives.leave_one_out_error
        is_known = type(self) in (GaussianProcess, KernelRidge) and any(
            objective is x for x in built_in
        )
        if not is_known or not self._is_worth_padding(len(batch[0])):
            return batch
        (X, y, keywords), is_own = padded(self._as_arguments(batch))
        return X, y, keywords | {IS_OWN: is_own}

    def _as_arguments(self, batch: Any) -> tuple[Any, Any, dict[str, Any]]:
        keywords = batch[2] if batch[2:] else {}
        if not isinstance(keywords, Mapping) or set(keywords) - {"known_noise", "observed", IS_OWN}:
            raise ValueError(
                'A closed-form model takes no weights, and only the extras "known_noise" and '
                '"observed". For a row that counts less, give more known noise.'
            )
        if (is_own := (keywords := dict(keywords)).pop(IS_OWN, None)) is not None:
            keywords["observed"] = among(keywords.get("observed"), is_own)
        return batch[0], batch[1], keywords

    def _check_minibatches(self) -> None:
        if self._centers is not None:
            raise ValueError(
                "The sparse form would take each batch for the whole data set, and fit a worse "
                "model. Pass all rows as arrays with no batch_size, which takes little memory, or "
                "train a gp.VariationalGP by minibatches."
            )

    def _default_score(self, training: Callable[[], Any], batch: Any) -> Any:
        X, y, extras = *batch[:2], batch[2] if batch[2:] else {}
        if not extras.keys() & {"known_noise", "observed"}:
            return None
        mask = mask_of(y, self._as_arguments(batch)[2].get("observed", np.ones(len(y))))
        require_observed(mask)
        outputs = self._predictor(training)(X)
        errors = linalg.squared_modulus(outputs - losses.aligned_targets(outputs, y))
        return errors.reshape(len(y), -1).mean(where=mask)

    def _resolved(self, values: Array, X: Any) -> Array:
        known = on_host(values)
        if known is not None and not np.isfinite(known).all():
            noise, least = on_host(self._noise(len(X)).min()), on_host(self._least_noise(X))
            if noise is not None and least is not None and noise < least < np.inf:
                raise checks.NumericalError(
                    f"Even float64 cannot resolve a noise variance of {noise:.3g} beside this "
                    f"kernel's values. Raise it (for ridge, n·ridge) above {least:.2g}, or center "
                    "and scale the data and lower the kernel's variance."
                )
        return self.kernel._finite(values, NOT_FINITE)

    def _least_noise(self, X: Any) -> Array:
        return compiled(_least_noise, self, as_samples(X, "X"))

    def _float32_suffices(self, X: Array, observations: Observations = _NOTHING_KNOWN) -> Any:
        centers, kernel = self.centers, paramax.unwrap(self.kernel)._reduced()
        if self._solver is not None and can_widen((self.kernel, self._prior_mean), X):
            return False  # only its products with the Gram matrix can do without float64
        if centers is not None:
            X = require_sample_shape(X, centers.shape[1:])
            require_memory(len(centers), X.dtype, SOLVE_COPIES, "Use fewer centers.")
        noise = self._noise(observations.count_rows(len(X))).min()
        return float32_resolves(observations.lowest(noise), kernel, X, centers)

    def _kept_resolvable(self, X: Any) -> tuple[Self, Any]:
        """On exact targets, the likeliest noise is zero. One that trains stops short of that."""
        parameter = self._noise_parameter()
        if eqx.is_array(parameter) or is_fixed(parameter):
            return self, 0
        least = jnp.maximum(self._least_noise(X), _TINY)
        shortfall = jnp.log(least) - jnp.log(self._noise(len(X)))
        lifted = paramax.unwrap(parameter) * jnp.exp(jnp.maximum(shortfall + 0.1, 0))
        model = eqx.tree_at(lambda model: model._noise_parameter(), self, lifted)
        return model, 2 * (jnp.maximum(shortfall + 1, 0) ** 2).mean()


class GaussianProcess(Regressor):
    """A Gaussian process with Gaussian noise. With `centers`, its sparse form.

    Args:
        noise_variance: One number, or an array in the shape of a target.
        mean: Any function or module of one sample, and zero by default. Its arrays train.
        solver: `ConjugateGradients`, for more rows than a Cholesky factor has room for.
    """

    _noise_variance: Positive
    mean: Any = None
    solver: ConjugateGradients | None = None
    noise_variance = value_of("_noise_variance")
    default_objective: ClassVar[Any] = staticmethod(objectives.negative_log_marginal_likelihood)

    def __init__(
        self,
        kernel: Any,
        noise_variance: Any = 0.1,
        *,
        centers: Any = None,
        mean: Any = None,
        solver: ConjugateGradients | None = None,
    ) -> None:
        super().__init__(kernel, centers)
        is_scalar = np.ndim(paramax.unwrap(noise_variance)) == 0
        self._noise_variance = Positive(noise_variance, "noise_variance", is_scalar)
        wanted = "gp.ConjugateGradients(key=key)"
        checks.require_type(solver, ConjugateGradients | None, "solver", wanted)
        if solver is not None and centers is not None:
            raise ValueError("An iterative solver is for the exact form. Leave the centers out.")
        self.mean, self.solver = checked_mean(mean), solver

    @property
    def _prior_mean(self) -> Any:
        return self.mean

    @property
    def _solver(self) -> Any:
        return self.solver

    def _noise(self, samples: Any) -> Array:
        return self.noise_variance

    def _noise_parameter(self) -> Positive:
        return self._noise_variance

    def log_marginal_likelihood(
        self, X: Any, y: Any, *, known_noise: Any = None, observed: Any = None
    ) -> Any:
        """`log p(y | X)`, or in the sparse form Titsias's lower bound on it.

        With an iterative solver it is an `Estimate`. The options are those of `condition`.
        """
        data = X, y, known_noise, observed
        likelihood = self._answer("log_marginal_likelihood", "number", *data)[0]
        if (solver := self.solver) is not None:
            solver._require_converged(likelihood.convergence, solver.likelihood_tolerance)
        self._resolved(likelihood if solver is None else likelihood.value, X)
        return likelihood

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

    def _noise(self, samples: Any) -> Array:
        return samples * self.ridge

    def _noise_parameter(self) -> Positive:
        return self._ridge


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
    if noise.size > 1:
        raise ValueError("solve_iteratively needs one noise for all outputs. Use condition.")
    require_memory(len(centers), X.dtype, GRADIENT_COPIES, "Use fewer centers.")
    X, columns = require_sample_shape(X, centers.shape[1:]), y.reshape(len(y), -1)
    coefficients = ridge_coefficients(
        kernel, X, columns, centers, noise.reshape(()), tolerance, max_passes
    )
    return Expansion(kernel, centers, coefficients.reshape(len(centers), *y.shape[1:]))
