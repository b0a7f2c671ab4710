"""Conditioning on data. Ridge and GPs differ only in the noise."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..linalg import Gram, System, squared_modulus
from ..linalg.memory import require_memory
from .posterior import Posterior

_PROBES = 4


class Inference(eqx.Module):
    """What follows from one factorization."""

    kernel: Any
    X: Inexact[Array, "n ..."]
    y: Inexact[Array, "n ..."]
    size: int = eqx.field(static=True)  # of the kernel's values
    system: System
    weights: Inexact[Array, "..."]  # the solution of that system

    def __init__(self, kernel: Any, X: Array, y: Array, gram: Gram) -> None:
        gram.require_targets(y.shape)
        self.kernel, self.X, self.y, self.size = kernel, X, y, gram.shape[2]

    @abc.abstractmethod
    def posterior(self) -> Posterior: ...

    @abc.abstractmethod
    def leave_one_out_residuals(self) -> Inexact[Array, "n ..."]: ...

    @abc.abstractmethod
    def fit_sensitivity(self, added: Array) -> Float[Array, ""]:
        """The mean squared change of the fitted values, were the noise less by `added`."""

    @abc.abstractmethod
    def likelihood_sensitivity(self, added: Array) -> Float[Array, ""]:
        """The change of the log likelihood, likewise."""

    def leave_one_out_error(self) -> Float[Array, ""]:
        return squared_modulus(self.leave_one_out_residuals()).mean()

    @abc.abstractmethod
    def _misfit(self) -> Float[Array, ""]:
        """`y* S⁻¹ y`, summed over the columns of `y`."""

    @abc.abstractmethod
    def _complexity(self) -> Float[Array, ""]:
        """`log det S`, which each column of `y` pays."""

    def log_marginal_likelihood(self) -> Float[Array, ""]:
        energy = self._misfit() + self._columns * self._complexity()
        if jnp.iscomplexobj(self.weights):  # a circular complex Gaussian
            return -energy - self.y.size * jnp.log(jnp.pi)
        return -(energy + self.y.size * jnp.log(2 * jnp.pi)) / 2

    @property
    def _columns(self) -> int:
        return self.y[0].size // self.size

    def _as_columns(self, values: Array) -> Inexact[Array, "n d k"]:
        return values.reshape(-1, self.size, self._columns)


class Exact(Inference):
    def __init__(self, kernel: Any, X: Array, y: Array, noise: Array, copies: int) -> None:
        gram = kernel._between(X)
        super().__init__(kernel, X, y, gram)
        remedy = "Use the sparse form: pass centers=, or num_centers= to from_data."
        require_memory(gram.factor_rows, X.dtype, copies, remedy)
        self.system = gram._factor(noise)
        self.weights = self.system._solve(self._as_columns(y)).reshape(y.shape)

    def posterior(self) -> Posterior:
        return Posterior(self.kernel, self.X, self.weights, self.system.noise, self.system)

    def leave_one_out_residuals(self) -> Array:
        return self.system._left_out(self._as_columns(self.weights)).reshape(self.y.shape)

    def fit_sensitivity(self, added: Array) -> Array:
        return squared_modulus(added * self.weights).mean()

    def likelihood_sensitivity(self, added: Array) -> Array:
        shape = (len(self.y), self.size, _PROBES)
        probes = jnp.asarray(np.random.default_rng(0).normal(size=shape))
        inverse_trace = (probes * self.system.solve(probes)).real.sum() / _PROBES
        return added * (self._columns * inverse_trace + squared_modulus(self.weights).sum())

    def _misfit(self) -> Array:
        return (self.y.conj() * self.weights).sum().real

    def _complexity(self) -> Array:
        return self.system.log_determinant()
