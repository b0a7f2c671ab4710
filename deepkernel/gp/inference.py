"""Conditioning on data. Ridge and GPs differ only in the noise."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..linalg import System, squared_modulus
from ..linalg.gram import Scales
from ..linalg.memory import require_memory
from .posterior import Posterior
from .precision import is_negligible

_PROBES = 4


class Problem(NamedTuple):
    """Times its scale, each target has the same noise. A missing one has the scale zero."""

    kernel: Any
    X: Inexact[Array, "n ..."]
    y: Inexact[Array, "n ..."]  # less the prior mean
    noise: Float[Array, ""]
    scales: Scales


class Inference(eqx.Module):
    """What follows from one system, whose rows and targets are scaled."""

    problem: Problem
    size: int = eqx.field(static=True)  # of the kernel's values
    system: System

    def __init__(self, problem: Problem) -> None:
        self.problem, self.size = problem, problem.kernel._between(problem.X[:1]).shape[2]

    @abc.abstractmethod
    def posterior(self) -> Posterior: ...

    @abc.abstractmethod
    def log_marginal_likelihood(self) -> Any: ...

    @abc.abstractmethod
    def _left_out(self) -> Inexact[Array, "n ..."]:
        """The leave-one-out residuals of the scaled targets."""

    @abc.abstractmethod
    def fit_sensitivity(self, added: Array) -> Float[Array, ""]:
        """The summed squared change of the fitted values, were the noise less by `added`."""

    @abc.abstractmethod
    def likelihood_sensitivity(self, added: Array) -> Float[Array, ""]:
        """The change of the log likelihood, likewise."""

    def keeps_the_fit(self, added: Array) -> Array:
        change = jnp.maximum(added, self.fit_sensitivity(added) / self._count)
        return is_negligible(change, self.problem.y, self._scales > 0) | (self._count == 0)

    def leave_one_out_residuals(self) -> Inexact[Array, "n ..."]:
        is_observed = self._scales > 0
        return is_observed * self._left_out() / jnp.where(is_observed, self._scales, 1)

    def leave_one_out_error(self) -> Float[Array, ""]:
        return squared_modulus(self.leave_one_out_residuals()).sum() / jnp.maximum(self._count, 1)

    def _log_density(self, energy: Array, is_complex: bool) -> Float[Array, ""]:
        """From `y* S⁻¹ y + log det S` over the columns. A missing target adds its noise to that."""
        if self.problem.scales is not None:
            energy -= jnp.log(jnp.where(self._scales > 0, self._scales**2, self.system.noise)).sum()
        if is_complex:  # a circular complex Gaussian
            return -energy - self._count * jnp.log(jnp.pi)
        return -(energy + self._count * jnp.log(2 * jnp.pi)) / 2

    @property
    def _scales(self) -> Float[Array, "n ..."]:
        """In the shape of the targets."""
        y, scales = self.problem.y, self.problem.scales
        scales = jnp.ones((1, 1), y.real.dtype) if scales is None else scales
        return jnp.broadcast_to(scales, (len(y), y[0].size)).reshape(y.shape)

    @property
    def _count(self) -> Any:
        """Of the observed targets."""
        y = self.problem.y
        return y.size if self.problem.scales is None else (self._scales > 0).sum(dtype=y.real.dtype)

    def _scaled(self, values: Array) -> Array:
        return values if self.problem.scales is None else self._scales * values

    @property
    def _columns(self) -> int:
        return self.problem.y[0].size // self.size

    def _as_columns(self, values: Array) -> Inexact[Array, "n d k"]:
        return values.reshape(-1, self.size, self._columns)


class Exact(Inference):
    weights: Inexact[Array, "n ..."]  # the solution of the system

    def __init__(self, problem: Problem, copies: int) -> None:
        super().__init__(problem)
        kernel, X, y, noise, scales = problem
        gram = kernel._between(X).scaled(scales, scales)
        remedy = "Pass centers=, or num_centers= to from_data, or give a GP an iterative solver=."
        require_memory(gram.factor_rows, X.dtype, copies, remedy)
        self.system = gram._factor(noise)
        self.weights = self.system._solve(self._as_columns(self._scaled(y))).reshape(y.shape)

    def posterior(self) -> Posterior:
        (kernel, X, *_, scales), system = self.problem, self.system
        coefficients = self._scaled(self.weights)
        return Posterior(kernel, X, coefficients, system.noise, system, _scales=scales)

    def log_marginal_likelihood(self) -> Array:
        misfit = (self._scaled(self.problem.y).conj() * self.weights).sum().real
        energy = misfit + self._columns * self.system.log_determinant()
        return self._log_density(energy, jnp.iscomplexobj(self.weights))

    def _left_out(self) -> Array:
        return self.system._left_out(self._as_columns(self.weights)).reshape(self.weights.shape)

    def fit_sensitivity(self, added: Array) -> Array:
        return squared_modulus(added * self._scaled(self.weights)).sum()

    def likelihood_sensitivity(self, added: Array) -> Array:
        shape = (len(self.weights), self.size, _PROBES)
        probes = self._as_columns(self._scales)[..., :1] * np.random.default_rng(0).normal(
            size=shape
        )
        inverse_trace = (probes * self.system._solve(probes)).real.sum() / _PROBES
        squares = squared_modulus(self._scaled(self.weights)).sum()
        return added * (self._columns * inverse_trace + squares)
