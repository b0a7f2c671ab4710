"""Conditioning on data, exactly or through centers. Ridge and GPs differ only in the noise."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg.systems import CholeskySystem, System, factorize, rounding_error
from .covariance import Covariance
from .posterior import Posterior

_CHUNK = 4096  # samples whose features are held at once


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
    def _energy(self) -> Float[Array, ""]:
        """`y* S⁻¹ y + log det S`, summed over the columns of `y`."""

    def log_marginal_likelihood(self) -> Float[Array, ""]:
        if any(
            map(jnp.iscomplexobj, jax.tree.leaves((self.y, self.system)))
        ):  # a circular complex Gaussian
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

    def _coefficients(self) -> Array:
        return self.system.solve(self.prior.stacked(self.y)).reshape(self.y.shape)

    def _energy(self) -> Array:
        fit = (self.y.conj() * self._coefficients()).sum().real
        return fit + self._columns * self.system.log_determinant()


class Sparse(Inference):
    """Ridge regression on the features `V = L⁻¹ k(centers, X)`, where `L L*` is the centers' Gram.

    The likelihood becomes Titsias's collapsed lower bound. Memory does not grow with the samples.
    """

    centers: Inexact[Array, "m ..."]
    center_factor: Inexact[Array, "M M"]
    projected_targets: Inexact[Array, "M p k"]
    unexplained: Float[Array, ""]  # tr(G − V*V)

    def __init__(self, prior: Covariance, X: Array, y: Array, noise: Array, centers: Array) -> None:
        self.prior, self.X, self.y, self.centers = prior, X, y, centers
        gram = prior.kernel.gram(centers)
        jitter = rounding_error(len(gram), gram.dtype) * jnp.diagonal(gram).real.mean()
        factor = self.center_factor = CholeskySystem.of(gram, jitter).factor

        def moments(X: Array, y: Array) -> tuple[Array, ...]:
            features = _features(prior, centers, factor, X)
            own = jnp.trace(prior.diagonal_blocks(X), axis1=1, axis2=2).real
            explained = (
                linalg.squared_modulus(features).reshape(len(features), len(X), -1).sum((0, 2))
            )
            return (
                linalg.matmul(features, linalg.adjoint(features)),
                linalg.einsum("il,lpk->ipk", features, prior.stacked(y)),
                (own - explained).sum(),
            )

        second_moment, self.projected_targets, self.unexplained = _sum_chunks(moments, X, y)
        self.system = factorize(second_moment, prior.a, noise)

    def posterior(self) -> Posterior:
        coefficients = linalg.solve_upper(
            self.center_factor, self.system.solve(self.projected_targets)
        )
        coefficients = coefficients.reshape(len(self.centers), *self.y.shape[1:])
        return Posterior(self.prior, self.centers, coefficients, self.system, self.center_factor)

    def leave_one_out_residuals(self) -> Array:
        prior, weights = self.prior, self.system.solve(self.projected_targets)

        def residuals(X: Array, y: Array) -> Array:
            features = _features(prior, self.centers, self.center_factor, X)
            leverage = prior.times_a(self.system.quadratic_forms(prior.by_sample(features)))
            fitted = prior.times_a(linalg.einsum("il,ipk->lpk", features.conj(), weights))
            return self._solve_blocks(
                jnp.eye(prior.size)[None] - leverage, prior.stacked(y) - fitted
            )

        whole, rest = _in_chunks(self.X, self.y)
        parts = [] if rest is None else [residuals(*rest)]
        if whole is not None:
            mapped = jax.lax.map(jax.checkpoint(lambda chunk: residuals(*chunk)), whole)
            parts.insert(0, jax.lax.collapse(mapped, 0, 2))
        return jnp.concatenate(parts)

    def _energy(self) -> Array:
        prior, noise, projected = self.prior, self.system.noise, self.projected_targets
        explained = (projected.conj() * prior.times_a(self.system.solve(projected))).sum().real
        fit = (linalg.squared_modulus(self.y).sum() - explained) / noise
        spare_rows = (len(self.X) - len(self.centers)) * prior.size
        log_determinant = self.system.log_determinant() + spare_rows * jnp.log(noise)
        penalty = self.unexplained * (1 if prior.a is None else jnp.trace(prior.a).real) / noise
        return fit + self._columns * (log_determinant + penalty)


def _features(prior: Covariance, centers: Array, factor: Array, X: Array) -> Inexact[Array, "M N"]:
    return linalg.solve_lower(factor, linalg.adjoint(prior.kernel.gram(X, centers)))


def _in_chunks(*arrays: Array) -> tuple[Any, Any]:
    """The whole chunks, stacked, and the rows left over. Either may be None."""
    count = len(arrays[0]) // _CHUNK
    whole = tuple(x[: count * _CHUNK].reshape(count, _CHUNK, *x.shape[1:]) for x in arrays)
    rest = tuple(x[count * _CHUNK :] for x in arrays)
    return whole if count else None, rest if len(rest[0]) else None


def _sum_chunks(function: Any, X: Array, y: Array) -> tuple[Array, ...]:
    whole, rest = _in_chunks(X, y)
    if rest is None:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, X[:1], y[:1]))
    else:
        total = function(*rest)

    def add(total: Any, chunk: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(function)(*chunk)), None

    return total if whole is None else jax.lax.scan(add, total, whole)[0]
