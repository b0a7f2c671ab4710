"""A normal distribution over a function's values at the centers, in whitened coordinates.

The values are `prior mean + L v`, where `L` is the factor of the centers' Gram matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import linalg
from ..linalg.cholesky import with_derivative
from ..linalg.systems import linear_solve

Columns = Float[Array, "M latents"]


class Whitening(NamedTuple):
    """The prior at the centers."""

    matrix: Float[Array, "M M"]
    factor: Float[Array, "M M"]
    mean: Columns

    @classmethod
    def of(cls, gram: Array, jitter: float, mean: Array) -> "Whitening":
        scale, identity = jnp.diagonal(gram).mean(), jnp.eye(len(gram), dtype=gram.dtype)
        matrix = gram + jitter * jnp.where(scale == 0, 1, scale) * identity
        return cls(matrix, with_derivative(matrix, _fixed_factor(matrix)), mean)

    def values(self, weights: Columns) -> Columns:
        return self.mean + linalg.matmul(self.factor, weights)


class Distribution(eqx.Module):
    """For each latent function, the Cholesky factor of the precision of `v`, and its mean.

    Were that mean just the `weights`, each change of the kernel would move the fitted function,
    and the noise of that in a batch would drown the kernel's gradient. So it is drawn back to the
    `values` at the centers, as if those were observed with the precision `pull`.
    """

    factors: Float[Array, "latents M M"]
    weights: Columns
    values: Columns
    pull: Float[Array, ""]

    @classmethod
    def prior(cls, size: int, latents: int, dtype: Any) -> Self:
        factors = np.tile(np.eye(size, dtype=dtype), (latents, 1, 1))
        zeros = np.zeros((size, latents), dtype)
        return cls(*jax.device_put([factors, zeros, zeros, np.zeros((), dtype)]))

    def mean(self, whitening: Whitening) -> Columns:
        matrix, factor, _ = whitening
        system = jnp.eye(len(matrix), dtype=matrix.dtype) + self.pull * matrix
        drift, fixed = (
            self.pull * (self.values - whitening.values(self.weights)),
            _fixed_factor(system),
        )
        drift = linear_solve(partial(linalg.matmul, system), lambda _, x: solve(fixed, x), drift)
        return self.weights + linalg.matmul(drift.T, factor).T

    def variances(self, features: Float[Array, "M N"]) -> Float[Array, "N latents"]:
        return (linalg.matmul(self._roots(), features[None]) ** 2).sum(axis=1).T

    def divergence(self, weights: Columns) -> Float[Array, ""]:
        """Kullback and Leibler's, from the prior."""
        logs = jnp.log(jnp.diagonal(self.factors, axis1=1, axis2=2) ** 2)
        return ((self._roots() ** 2).sum(axis=1) - 1 + logs + weights.T**2).sum() / 2

    def _roots(self) -> Float[Array, "latents M M"]:
        """Of the covariance. Products with them are several times faster than solves."""
        identity = jnp.eye(len(self.weights), dtype=self.factors.dtype)
        return each_latent(lambda factor: linalg.solve_lower(factor, identity), self.factors)


def _fixed_factor(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(jax.lax.stop_gradient(matrix).T, symmetrize_input=False)


def solve(factor: Array, rhs: Array) -> Array:
    return linalg.solve_upper(factor, linalg.solve_lower(factor, rhs))


def each_latent(function: Callable[..., Any], *stacks: Array) -> Any:
    """One at a time: on a CPU, batched LAPACK calls that run together can wait forever."""
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda x: x[None], function(*(stack[0] for stack in stacks)))
    return jax.lax.map(lambda parts: function(*parts), stacks)
