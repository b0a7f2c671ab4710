"""How a target depends on the latent function's value."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from jaxtyping import Array, Float

from ..checks import on_host, require_count, require_labels
from ..parameters import Extensible, Positive, positive, positive_scalar, value_of
from . import quadrature

# Where a rate is e¹² times its count, the density is below exp(−10⁵). From there on its logarithm
# falls as a parabola, so that a step that overshoots can be taken back.
_STEEPEST = 12.0


class Likelihood(Extensible):
    """A subclass defines `log_density(y, f)`, and for `predict` also `mean(f)`. Its arrays train.

    Methods take one sample, and act on each of its outputs. If a target depends on several latent
    values, a subclass sets `num_latents`, and `f` is then a vector of as many.
    """

    num_latents = None

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array) -> Array:
        """`log p(y | f)`."""

    def mean(self, f: Array) -> Array:
        """The mean of `y`, given `f`."""
        raise self._lacks("mean")

    def variance(self, f: Array) -> Array:
        """The variance of `y`, given `f`."""
        raise self._lacks("variance")

    def _lacks(self, name: str) -> Exception:
        return TypeError(
            f"{type(self).__name__} does not say what the {name} of y is. Define {name}(f) in it, "
            "or read the latent function from model.latent()."
        )

    def _check_targets(self, y: np.ndarray) -> None:
        """Raise for one that it cannot give."""

    def _check_variance(self) -> None:
        """Raise if `y` has none."""

    # The rest is for one sample, whose latent values are normal and independent.

    def _expected_log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._average(lambda f: self._checked(y, f), mean, variance, is_fine=False)

    def _log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        if self.num_latents is None:
            return quadrature.log_average(lambda f: self._checked(y, f), mean, variance)
        nodes = quadrature.spread_nodes(len(mean), is_fine=True)[0].astype(mean.dtype)
        logs = jax.vmap(lambda z: self._checked(y, mean + jnp.sqrt(variance) * z))(nodes)
        return special.logsumexp(logs) - np.log(len(nodes))

    def _mean_of_y(self, mean: Array, variance: Array) -> Array:
        if type(self).mean is _AboutTheLatent.mean:
            return mean
        return self._average(self.mean, mean, variance, is_fine=True)

    def _variance_of_y(self, mean: Array, variance: Array) -> Array:
        center = self._mean_of_y(mean, variance)

        def spread(f: Array) -> Array:
            return self.variance(f) + (self.mean(f) - center) ** 2

        return self._average(spread, mean, variance, is_fine=True)

    def _average(
        self, function: Callable[[Array], Array], mean: Array, variance: Array, is_fine: bool
    ) -> Array:
        is_joint = self.num_latents is not None
        rule = quadrature.spread_nodes(len(mean), is_fine) if is_joint else quadrature.grid(is_fine)
        return quadrature.average(function, mean, variance, *rule)

    def _checked(self, y: Array, f: Array) -> Array:
        logs = jnp.asarray(self.log_density(y, f))
        if self.num_latents is None and logs.shape != y.shape:
            raise ValueError(
                f"{type(self).__name__}.log_density gave shape {logs.shape} for a target of shape "
                f"{y.shape}. It must give a number for each output, and its parameters must be "
                "numbers or have a target's shape."
            )
        return logs if self.num_latents is None else logs.sum()


class _AboutTheLatent(Likelihood):
    def mean(self, f: Array) -> Array:
        return f


class Gaussian(_AboutTheLatent):
    """`y = f + noise`. The variance is one number, or one for each output."""

    _noise_variance: Positive
    noise_variance = value_of("_noise_variance")

    def __init__(self, noise_variance: Any = 0.1) -> None:
        self._noise_variance = positive(noise_variance, "noise_variance")

    def log_density(self, y: Array, f: Array) -> Array:
        return stats.norm.logpdf(*jnp.broadcast_arrays(y, f, jnp.sqrt(self.noise_variance)))

    def variance(self, f: Array) -> Array:
        return jnp.broadcast_to(self.noise_variance, f.shape)


class StudentT(_AboutTheLatent):
    """`y = f + scale·t`, whose heavy tails keep stray targets from bending the fit.

    With at most 2 degrees of freedom, `y` has no finite variance.
    """

    _scale: Positive
    _degrees_of_freedom: Positive
    scale = value_of("_scale")
    degrees_of_freedom = value_of("_degrees_of_freedom")

    def __init__(self, scale: Any = 0.3, degrees_of_freedom: Any = 4.0) -> None:
        self._scale = positive(scale, "scale")
        self._degrees_of_freedom = positive(degrees_of_freedom, "degrees_of_freedom")

    def log_density(self, y: Array, f: Array) -> Array:
        nu, scale = self.degrees_of_freedom, self.scale
        constant = special.betaln(nu / 2, 0.5) + jnp.log(nu) / 2 + jnp.log(scale)
        return -constant - (nu + 1) / 2 * jnp.log1p(((y - f) / scale) ** 2 / nu)

    def variance(self, f: Array) -> Array:
        nu = self.degrees_of_freedom
        return jnp.broadcast_to(self.scale**2 * nu / jnp.maximum(nu - 2, 0), f.shape)

    def _check_variance(self) -> None:
        if (nu := on_host(self.degrees_of_freedom)) is not None and (nu <= 2).any():
            raise ValueError(
                f"With {nu.min():.3g} degrees of freedom, y has no finite variance. Use "
                "latent().mean_and_variance, or train with degrees_of_freedom=dk.frozen(4.0)."
            )


class Heteroscedastic(Likelihood):
    """`y = f[0] + noise`, whose variance `noise_variance·exp(f[1])` changes with the inputs."""

    _noise_variance: Positive
    noise_variance = value_of("_noise_variance")
    num_latents = 2
    _bypassed: ClassVar = {"log_density": "subclass Likelihood"}

    def __init__(self, noise_variance: Any = 0.1) -> None:
        self._noise_variance = positive_scalar(noise_variance, "noise_variance")

    def log_density(self, y: Array, f: Array) -> Array:
        return stats.norm.logpdf(y, f[0], jnp.sqrt(self.variance(f)))

    def mean(self, f: Array) -> Array:
        return f[0]

    def variance(self, f: Array) -> Array:
        return self.noise_variance * jnp.exp(f[1])

    def _check_targets(self, y: np.ndarray) -> None:
        _require_one_output(y, self)

    def _expected_log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        squares, typical = (y - mean[0]) ** 2 + variance[0], self.variance(mean)
        return -(jnp.log(2 * jnp.pi * typical) + squares * jnp.exp(variance[1] / 2) / typical) / 2

    def _log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        def given(level: Array) -> Array:
            total = variance[0] + self.noise_variance * jnp.exp(level)
            return stats.norm.logpdf(y, mean[0], jnp.sqrt(total))

        return quadrature.log_average(given, mean[1], variance[1])

    def _variance_of_y(self, mean: Array, variance: Array) -> Array:
        return variance[0] + self.variance(mean + variance / 2)


class Bernoulli(Likelihood):
    """`y` is 1 with probability `sigmoid(f)`, and else 0."""

    def log_density(self, y: Array, f: Array) -> Array:
        logs = jax.nn.log_sigmoid((2 * y - 1) * f)
        return logs + jnp.where((y == 0) | (y == 1), 0, jnp.nan)

    def mean(self, f: Array) -> Array:
        return jax.nn.sigmoid(f)

    def variance(self, f: Array) -> Array:
        return jax.nn.sigmoid(f) * jax.nn.sigmoid(-f)

    def _check_targets(self, y: np.ndarray) -> None:
        _require((y == 0) | (y == 1), y, "Bernoulli takes 0 and 1. For more classes, use Softmax.")


class Poisson(Likelihood):
    """`y` is a count, with the rate `exp(f)`."""

    def log_density(self, y: Array, f: Array) -> Array:
        # About the count's own logarithm, so that large terms do not cancel at each node.
        peak = jnp.log(jnp.maximum(y, 1))
        excess = jnp.minimum(f - peak, _STEEPEST)
        beyond = f - peak - excess
        growth = jnp.expm1(excess) + math.exp(_STEEPEST) * (beyond + beyond**2 / 2)
        return y * (f - peak) - jnp.maximum(y, 1) * growth + _log_poisson_at_its_peak(y)

    def mean(self, f: Array) -> Array:
        return jnp.exp(f)

    def variance(self, f: Array) -> Array:
        return jnp.exp(f)

    def _variance_of_y(self, mean: Array, variance: Array) -> Array:
        if type(self) is not Poisson:
            return super()._variance_of_y(mean, variance)
        rate = jnp.exp(mean + variance / 2)  # squares at the outer nodes would overflow
        return rate + rate**2 * jnp.expm1(variance)

    def _check_targets(self, y: np.ndarray) -> None:
        _require((y >= 0) & (y % 1 == 0), y, "Poisson takes counts: 0, 1, 2 and so on.")


class Softmax(Likelihood):
    """`y` is a class from 0 to `num_classes − 1`, with a latent function for each.

    Its mean and variance are those of the one-hot label, so `predict` gives probabilities.
    """

    num_classes: int = eqx.field(static=True)
    num_latents = property(lambda self: self.num_classes)

    def __init__(self, num_classes: int) -> None:
        self.num_classes = require_count(num_classes, "num_classes")
        if num_classes < 2:
            raise ValueError("num_classes must be at least 2.")

    def log_density(self, y: Array, f: Array) -> Array:
        matches = y.reshape(()) == jnp.arange(self.num_classes)
        return jnp.where(matches.any(), (matches * f).sum(), jnp.nan) - special.logsumexp(f)

    def mean(self, f: Array) -> Array:
        return jax.nn.softmax(f)

    def variance(self, f: Array) -> Array:
        return self.mean(f) * (1 - self.mean(f))

    def _check_targets(self, y: np.ndarray) -> None:
        _require_one_output(y, self)
        require_labels(y.ravel(), self.num_classes)


def _log_poisson_at_its_peak(y: Array) -> Float[Array, "..."]:
    """At the rate `max(y, 1)`. Stirling's series keeps the digits of a large count."""
    rate = jnp.maximum(y, 1)
    series = -jnp.log(2 * jnp.pi * rate) / 2 - 1 / (12 * rate) + 1 / (360 * rate**3)
    direct = y * jnp.log(rate) - rate - special.gammaln(y + 1)
    return jnp.where(y > 50, series, jnp.where(y >= 0, direct, jnp.nan))


def _require_one_output(y: np.ndarray, likelihood: Likelihood) -> None:
    if y.size != len(y):
        name = type(likelihood).__name__
        raise ValueError(f"{name} takes one number for each sample; y has shape {y.shape}.")


def _require(is_right: np.ndarray, y: np.ndarray, rule: str) -> None:
    if not is_right.all():
        place = tuple(np.argwhere(~is_right)[0])
        raise ValueError(f"The target in row {place[0]} is {y[place]:g}, but {rule}")
