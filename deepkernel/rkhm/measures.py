"""Probability measures, and the integrals of a kernel that `Posterior.integrate` needs."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..checks import as_inexact, as_samples, nonnegative, on_host, shares
from ..kernels import RBF, MatrixKernel, Scaled, Sum
from ..kernels.common import AbstractKernel
from ..kernels.lengthscale import per_coordinate


class Measure(eqx.Module):
    """A probability measure that kernels can be integrated against."""

    @abc.abstractmethod
    def kernel_mean(self, kernel: AbstractKernel, X: Array) -> Inexact[Array, "n ..."]:
        """`∫ k(x_i, z) dν(z)` for each sample: a number, or a matrix if the kernel's values are."""

    @abc.abstractmethod
    def kernel_integral(self, kernel: AbstractKernel, X: Array) -> Inexact[Array, "..."]:
        """`∬ k dν dν`, on the space of the samples `X`."""


class EmpiricalMeasure(Measure):
    """Weighted points, for any kernel. The weights are equal by default, and scaled to sum to 1."""

    points: Inexact[Array, "m ..."]
    weights: Float[Array, " m"]

    def __init__(self, points: Any, weights: Any = None) -> None:
        self.points = as_samples(points, "points")
        count = len(self.points)
        self.weights = shares(np.ones(count) if weights is None else weights, count)

    def kernel_mean(self, kernel: AbstractKernel, X: Array) -> Array:
        X = as_samples(X, "X")
        size = (kernel.value_size(X),) if isinstance(kernel, MatrixKernel) else ()

        def mean(x: Array) -> Array:
            blocks = kernel.gram(x[None], self.points).reshape(*size, len(self.points), *size)
            return linalg.einsum("alb,l->ab" if size else "l,l->", blocks, self.weights)

        return linalg.map_rows(mean, X, self.points.size)

    def kernel_integral(self, kernel: AbstractKernel, X: Array) -> Array:
        total = linalg.einsum("l,l...->...", self.weights, self.kernel_mean(kernel, self.points))
        return total if total.ndim else total.real


class _ClosedForm(Measure):
    """A measure with closed forms for `RBF`, and so for sums and multiples of it."""

    @abc.abstractmethod
    def _unit_mean(self, lengthscale: Array, X: Array) -> Array: ...

    @abc.abstractmethod
    def _unit_integral(self, lengthscale: Array, X: Array) -> Array: ...

    def kernel_mean(self, kernel: AbstractKernel, X: Array) -> Array:
        return _over_terms(self._unit_mean, kernel, as_samples(X, "X"))

    def kernel_integral(self, kernel: AbstractKernel, X: Array) -> Array:
        return _over_terms(self._unit_integral, kernel, as_samples(X, "X"))


class GaussianMeasure(_ClosedForm):
    """For `RBF`. `covariance` is one variance, one per coordinate, or a matrix."""

    mean: Float[Array, "..."]
    covariance: Float[Array, "..."]

    def __init__(self, mean: Any = 0.0, covariance: Any = 1.0) -> None:
        self.mean, self.covariance = as_inexact(mean), as_inexact(covariance)
        known = on_host(self.covariance)
        if known is not None and not _is_covariance(known):
            raise ValueError("covariance must be nonnegative, or a positive semidefinite matrix.")

    def _unit_mean(self, lengthscale: Array, X: Array) -> Array:
        factor = self._widened(lengthscale, 1)
        offsets = X.reshape(len(X), -1) - _coordinates(self.mean, X, "mean")[None]
        squared = (linalg.solve_lower(factor, (offsets / lengthscale[None]).T) ** 2).sum(axis=0)
        return jnp.exp(-squared / 2 - jnp.log(jnp.diagonal(factor)).sum())

    def _unit_integral(self, lengthscale: Array, X: Array) -> Array:
        return jnp.exp(-jnp.log(jnp.diagonal(self._widened(lengthscale, 2))).sum())

    def _widened(self, lengthscale: Array, times: int) -> Array:
        """The Cholesky factor of `I + times·covariance`, in lengthscales."""
        covariance, size = self.covariance, len(lengthscale)
        if covariance.shape not in ((), (size,), (size, size)):
            raise ValueError(f"covariance has shape {covariance.shape}, for {size} coordinates.")
        if covariance.ndim < 2:
            covariance = jnp.diag(jnp.broadcast_to(covariance, size))
        scaled = covariance / jnp.outer(lengthscale, lengthscale)
        return jnp.linalg.cholesky(jnp.eye(size) + times * scaled)


class UniformMeasure(_ClosedForm):
    """For `RBF`: the uniform distribution on a box. Multiply by its volume for a plain integral."""

    low: Float[Array, "..."]
    high: Float[Array, "..."]

    def __init__(self, low: Any = 0.0, high: Any = 1.0) -> None:
        self.low, self.high = jnp.broadcast_arrays(as_inexact(low), as_inexact(high))
        nonnegative(self.high - self.low, "high − low", strictly=True)

    def _unit_mean(self, lengthscale: Array, X: Array) -> Array:
        low, high = _coordinates(self.low, X, "low"), _coordinates(self.high, X, "high")
        scale = math.sqrt(2) * lengthscale

        def mean(x: Array) -> Array:
            start, width = (low - x) / scale, (high - low) / scale
            wide = math.sqrt(math.pi) / 2 * (erf((high - x) / scale) - erf(start)) / width
            # Over a narrow box those two cancel, and a Gauss rule is exact to rounding.
            nodes, weights = np.polynomial.legendre.leggauss(6)
            points = start[:, None] + width[:, None] * (nodes[None] + 1) / 2
            narrow = linalg.matmul(jnp.exp(-(points**2)), weights / 2)
            return jnp.where(width < 0.2, narrow, wide).prod()

        return jax.vmap(mean)(X.reshape(len(X), -1))

    def _unit_integral(self, lengthscale: Array, X: Array) -> Array:
        width = _coordinates(self.high - self.low, X, "high") / (math.sqrt(2) * lengthscale)
        return (jnp.expm1(-(width**2)) / width**2 + math.sqrt(math.pi) * erf(width) / width).prod()


def _over_terms(unit: Callable[[Array, Array], Array], kernel: AbstractKernel, X: Array) -> Array:
    if isinstance(kernel, Sum):
        return _over_terms(unit, kernel.left, X) + _over_terms(unit, kernel.right, X)
    if isinstance(kernel, Scaled):
        return kernel.scale * _over_terms(unit, kernel.kernel, X)
    if type(kernel) is not RBF or jnp.iscomplexobj(X):
        raise ValueError(
            "This measure has a closed form only for RBF on real inputs. Otherwise, pass draws "
            "from it as an EmpiricalMeasure."
        )
    return kernel.variance * unit(_coordinates(kernel.lengthscale, X, "lengthscale"), X)


def _coordinates(value: Array, X: Array, name: str) -> Array:
    return per_coordinate(value, X.shape[1:], name)


def _is_covariance(value: np.ndarray) -> bool:
    if value.ndim < 2:
        return bool(np.all(value >= 0))
    if value.ndim > 2 or len(value) != value.shape[1] or not np.allclose(value, value.T):
        return False
    return bool(np.linalg.eigvalsh(value)[0] >= -1e-6 * np.abs(value).max())
