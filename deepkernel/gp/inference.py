"""Conditioning on data. Ridge and GPs differ only in the noise."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..linalg import squared_modulus
from ..linalg.systems import System, factorize
from .covariance import Covariance
from .posterior import Posterior

_PROBES = 4


class Inference(eqx.Module):
    """What follows from one factorization."""

    prior: Covariance
    X: Inexact[Array, "n ..."]
    y: Inexact[Array, "n ..."]
    system: System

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
    def _energy(self) -> Float[Array, ""]:
        """`y* S⁻¹ y + log det S`, summed over the columns of `y`."""

    def log_marginal_likelihood(self) -> Float[Array, ""]:
        is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves((self.y, self.system))))
        if is_complex:  # a circular complex Gaussian
            return -self._energy() - self.y.size * jnp.log(jnp.pi)
        return -(self._energy() + self.y.size * jnp.log(2 * jnp.pi)) / 2

    @property
    def _columns(self) -> int:
        return self.prior.stacked(self.y).shape[-1]

    def _solve_blocks(self, blocks: Array, values: Array) -> Array:
        values = values.reshape(len(blocks), self.prior.size, -1)
        solved = values / blocks if self.prior.size == 1 else jnp.linalg.solve(blocks, values)
        return solved.reshape(-1, *self.y.shape[1:])


class Exact(Inference):
    def __init__(self, prior: Covariance, X: Array, y: Array, noise: Array) -> None:
        self.prior, self.X, self.y = prior, X, y
        self.system = factorize(prior.kernel.gram(X), prior.a, noise)

    def posterior(self) -> Posterior:
        return Posterior(self.prior, self.X, self._coefficients(), self.system, None)

    def leave_one_out_residuals(self) -> Array:
        return self._solve_blocks(
            self.system.inverse_blocks(self.prior.block), self._coefficients()
        )

    def fit_sensitivity(self, added: Array) -> Array:
        return squared_modulus(added * self._coefficients()).mean()

    def likelihood_sensitivity(self, added: Array) -> Array:
        shape = (*self.prior.stacked(self.y).shape[:2], _PROBES)
        probes = jnp.asarray(np.random.default_rng(0).normal(size=shape))
        inverse_trace = (probes * self.system.solve(probes)).real.sum() / _PROBES
        return added * (self._columns * inverse_trace + squared_modulus(self._coefficients()).sum())

    def _coefficients(self) -> Array:
        return self.system.solve(self.prior.stacked(self.y)).reshape(self.y.shape)

    def _energy(self) -> Array:
        fit = (self.y.conj() * self._coefficients()).sum().real
        return fit + self._columns * self.system.log_determinant()
