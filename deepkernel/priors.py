"""Priors on hyperparameters. `fit` adds them to its objective."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jax.scipy import stats
from jaxtyping import Array, Float, PyTree

from .checks import nonnegative, require_finite, require_type
from .parameters import Extensible, Parameter, exchanged, frozen, is_fixed, successor, value_of
from .protocol import as_module

__all__ = ["Gamma", "LogNormal", "Normal", "log_density"]


class Normal(Extensible):
    """A normal distribution, for each entry of a parameter."""

    _mean: Any
    _deviation: Any
    mean = value_of("_mean")
    deviation = value_of("_deviation")

    def __init__(self, mean: Any = 0.0, deviation: Any = 1.0) -> None:
        self._mean, self._deviation = frozen(mean), _positive(deviation, "deviation")

    def __call__(self, value: Array) -> Array:
        return stats.norm.logpdf(*jnp.broadcast_arrays(value, self.mean, self.deviation))


class LogNormal(Normal, init=False):
    """The value's logarithm is normal, with this mean and deviation."""

    def __call__(self, value: Array) -> Array:
        return jnp.subtract(*jnp.broadcast_arrays(super().__call__(jnp.log(value)), jnp.log(value)))


class Gamma(Extensible):
    """A gamma distribution, whose mean is `concentration / rate`."""

    _concentration: Any
    _rate: Any
    concentration = value_of("_concentration")
    rate = value_of("_rate")

    def __init__(self, concentration: Any, rate: Any) -> None:
        self._concentration = _positive(concentration, "concentration")
        self._rate = _positive(rate, "rate")

    def __call__(self, value: Array) -> Array:
        return stats.gamma.logpdf(
            *jnp.broadcast_arrays(value, self.concentration, 0, 1 / self.rate)
        )


class WithPrior(Parameter):
    parameter: Any
    prior: Any

    def unwrap(self) -> Array:
        return paramax.unwrap(self.parameter)

    def holding(self, value: Any, name: str) -> "WithPrior":
        return WithPrior(successor(self.parameter, value, name), self.prior)


def with_prior(model: PyTree, where: Callable[[Any], Any], prior: Any) -> PyTree:
    """A copy of `model` in which the parameter at `where(model)` has a prior.

    `prior` is one from `dk.priors`, or any function from the parameter's value to its log density.
    If `where` gives a tuple, so does `prior`.
    """

    def attached(parameter: Any, prior: Any, name: str) -> WithPrior:
        if isinstance(prior, type):
            raise TypeError(f"prior must be an instance, such as {prior.__name__}(0, 1).")
        require_type(prior, Callable, "prior", "a log density, such as dk.priors.LogNormal(0, 1)")
        parameter = parameter.parameter if _has_prior(parameter) else parameter
        value = paramax.unwrap(parameter)
        require_type(value, Array, "What where points to", "one parameter, such as a lengthscale")
        message = f"The prior's log density is not finite at the present value of {name or 'it'}."
        if (logs := require_finite(jnp.asarray(prior(value)), message)).size > value.size:
            raise ValueError(f"The prior has shape {logs.shape}, and its parameter {value.shape}.")
        return WithPrior(parameter, frozen(as_module(prior)))

    return exchanged(model, where, prior, attached)


def log_density(model: PyTree) -> Float[Array, ""]:
    """The sum of the log priors of the parameters that train."""
    terms = (jnp.sum(part.prior(part.unwrap())) for part in with_priors(model))
    return sum(terms, jnp.zeros(()))


def with_priors(model: PyTree) -> list[WithPrior]:
    parts = jax.tree.leaves(model, is_leaf=_has_prior)
    return [part for part in parts if _has_prior(part) and not is_fixed(part)]


def _has_prior(node: Any) -> bool:
    return isinstance(node, WithPrior)


def _positive(value: Any, name: str) -> Any:
    return frozen(nonnegative(value, name, strictly=True))
