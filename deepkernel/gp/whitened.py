"""A normal distribution over a function's values at the centers, in whitened coordinates.

The values are `prior mean + L v`, where `L` is the factor of the centers' Gram matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import linalg
from ..linalg.cholesky import whiten, with_derivative

Columns = Float[Array, "M latents"]


class Whitening(NamedTuple):
    """The prior at the centers."""

    matrix: Float[Array, "M M"]
    known_factor: Float[Array, "M M"]  # carries no derivative
    mean: Columns

    @classmethod
    def of(cls, gram: Array, jitter: float, mean: Array) -> "Whitening":
        scale, identity = jnp.diagonal(gram).mean(), jnp.eye(len(gram), dtype=gram.dtype)
        matrix = gram + jitter * jnp.where(scale == 0, 1, scale) * identity
        factor = jax.lax.linalg.cholesky(jax.lax.stop_gradient(matrix), symmetrize_input=False)
        return cls(matrix, factor, mean)

    @property
    def factor(self) -> Float[Array, "M M"]:
        return with_derivative(self.matrix, self.known_factor)


class Distribution(eqx.Module):
    """For each latent function, the Cholesky factor of the precision `P` of `v`, and its mean.

    Were that mean stored as it is, each change of the kernel would move the fitted function, and
    the noise of that in a batch would drown the kernel's gradient. So it is held as the `values`
    at the centers, and as the `coefficients` of the same function. As the kernel changes, it keeps
    to the former where the data has spoken, and to the latter elsewhere, as the optimum does. An
    optimizer moves the `offset` instead of either.
    """

    factors: Float[Array, "latents M M"]
    values: Columns
    coefficients: Columns
    offset: Columns

    @classmethod
    def prior(cls, mean: Columns) -> Self:
        factors = np.tile(np.eye(len(mean), dtype=mean.dtype), (mean.shape[1], 1, 1))
        zeros = np.zeros(mean.shape, mean.dtype)
        return cls(jax.device_put(factors), mean, *jax.device_put([zeros, zeros]))

    @classmethod
    def of(cls, weights: Columns, factors: Array, whitening: Whitening) -> Self:
        """With `weights` as the mean of `v`."""
        factor = whitening.factor
        values = whitening.mean + linalg.matmul(factor, weights)
        return cls(factors, values, linalg.solve_upper(factor, weights), jnp.zeros_like(weights))

    def whitened(self, whitening: Whitening, cross: Float[Array, "M N"]) -> tuple[Columns, Array]:
        """The mean of `v`, and `L⁻¹ cross`. One solve for both shares the factor's derivative."""
        (matrix, factor, mean), count = whitening, len(self.factors)
        columns = [self.values - mean, linalg.matmul(matrix, self.coefficients), cross]
        solved = whiten(matrix, factor, jnp.hstack(columns))
        informed, rough, features = jnp.split(solved, [count, 2 * count], axis=1)
        # `L⁻¹ G c` is `L* c`, which has more digits.
        others = rough + jax.lax.stop_gradient(linalg.matmul(factor.T, self.coefficients) - rough)
        shares = each_latent(solve, self.factors, (others - informed).T).T
        return informed + shares + self.offset, features

    def variances(self, features: Float[Array, "M N"]) -> Float[Array, "N latents"]:
        def variance(factor: Array) -> Array:
            return (linalg.solve_lower(factor, features) ** 2).sum(axis=0)

        return each_latent(variance, self.factors).T

    def divergence(self, weights: Columns) -> Float[Array, ""]:
        """Kullback and Leibler's, from the prior."""
        identity = jnp.eye(len(weights), dtype=weights.dtype)
        logs = jnp.log(jnp.diagonal(self.factors, axis1=1, axis2=2).T ** 2)
        return (self.variances(identity) - 1 + logs + weights**2).sum() / 2


def solve(factor: Array, rhs: Array) -> Array:
    return linalg.solve_upper(factor, linalg.solve_lower(factor, rhs))


def each_latent(function: Callable[..., Any], *stacks: Array) -> Any:
    """One at a time: on a CPU, batched LAPACK calls that run together can wait forever."""
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda x: x[None], function(*(stack[0] for stack in stacks)))
    return jax.lax.map(lambda parts: function(*parts), stacks)
