"""Kernels of `x − y`. In the formulas, `r` is the Euclidean norm of `(x − y)/lengthscale`."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .. import devices, linalg
from ..groups import Action
from ..parameters import Positive, positive, positive_scalar, value_of
from . import distances, matern
from .lengthscale import LengthscaleKernel, per_coordinate
from .random_features import normals, student, waves

_FORM = ("_apply", "_operator", "_gram", "_correlation")  # a subclass may have its own


class Stationary(LengthscaleKernel, init=False):
    """`variance·profile(r²)`, on fast and accurate distances. A subclass defines `_profile`.

    `r` is the Euclidean norm of `(x − y)/lengthscale`, and rounding can take `r²` slightly below 0.
    """

    @abc.abstractmethod
    def _profile(self, separation: Float[Array, "n m"], /) -> Float[Array, "n m"]: ...

    def _separation(self, X: Array, Z: Array | None, lengthscale: Array) -> Float[Array, "n m"]:
        return distances.squared(X, Z, lengthscale)

    def _correlation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        return self._profile(self._separation(X, Z, lengthscale))

    def _over_group(self, action: Action, X: Array, Z: Array) -> Array:
        if not self._inherits(*_FORM, "_separation"):
            return super()._over_group(action, X, Z)
        lengthscale = per_coordinate(self._tied(action).lengthscale, X.shape[1:], "lengthscale")
        squared = action.squared_distances(X, Z, lengthscale, distances.squared)
        profile = self._profile(jax.lax.collapse(squared, 1)).reshape(squared.shape)
        return self.variance * profile

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Float[Array, "size count"]:
        """Draws from the spectrum, for inputs that are measured in lengthscales."""
        return super()._random_features(jnp.zeros(0), key, count)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        lengthscale = per_coordinate(self.lengthscale, X.shape[1:], "lengthscale")
        spectrum_key, phase_key = jax.random.split(key)
        frequencies = self._frequencies(spectrum_key, len(lengthscale), count)
        return waves(X, frequencies / lengthscale[:, None], self.variance, phase_key)

    def _inherits(self, *names: str) -> bool:
        return all(getattr(type(self), name) is getattr(Stationary, name) for name in names)

    def _stacks(self, rows: int, Z: Array) -> bool:
        is_whole = devices.device_count() == 1 and rows <= linalg.tile_rows(len(Z))
        # Only differences make a part of a matrix as accurate as a factor needs it.
        return self._inherits(*_FORM) and is_whole and distances.is_by_differences(rows * Z.size)


class RBF(Stationary, init=False):
    """`variance·exp(−r²/2)`."""

    def _profile(self, separation: Array) -> Array:
        return jnp.exp(-_nonnegative(separation) / 2)

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        return normals(key, size, count)


class Matern12(Stationary, init=False):
    """`variance·exp(−r)`."""

    def _separation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        # The cusp would turn the matmul form's rounding error into its square root.
        return distances.squared_by_differences(X, Z, lengthscale)

    def _profile(self, separation: Array) -> Array:
        return matern.one_half(separation)

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        return student(key, 1, size, count)


class Matern32(Stationary, init=False):
    """`variance·(1 + √3 r)·exp(−√3 r)`."""

    def _profile(self, separation: Array) -> Array:
        return matern.three_halves(3 * separation)

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        return student(key, 3, size, count)


class Matern52(Stationary, init=False):
    """`variance·(1 + √5 r + 5r²/3)·exp(−√5 r)`."""

    def _profile(self, separation: Array) -> Array:
        return matern.five_halves(5 * separation)

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        return student(key, 5, size, count)


class RationalQuadratic(Stationary):
    """`variance·(1 + r²/2α)^−α`."""

    _alpha: Positive
    alpha = value_of("_alpha")

    def __init__(self, lengthscale: Any = None, variance: Any = 1.0, alpha: Any = 1.0) -> None:
        super().__init__(lengthscale, variance)
        self._alpha = positive_scalar(alpha, "alpha")

    def _profile(self, separation: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(_nonnegative(separation) / (2 * self.alpha)))

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        alpha, keys = self.alpha.astype(jnp.float32), jax.random.split(key)
        precisions = jax.random.gamma(keys[0], alpha, (1, count), jnp.float32) / alpha
        return linalg.safe_sqrt(precisions) * normals(keys[1], size, count)


class Laplacian(Stationary, init=False):
    """`variance·exp(−Σ_a |x_a − y_a|/lengthscale_a)`, on the L1 distance."""

    def _separation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        if self.lengthscale.size == 1:  # outside the sum, its gradient needs no pass of its own
            return distances.l1(X, Z, jnp.ones_like(lengthscale)) / lengthscale[0]
        return distances.l1(X, Z, lengthscale)

    def _distance(self, X: Array) -> Array:
        return distances.l1(X, X, jnp.ones(X.shape[1]))

    def _profile(self, separation: Array) -> Array:
        return jnp.exp(-separation)

    def _frequencies(self, key: PRNGKeyArray, size: int, count: int) -> Array:
        return student(key, 1, 1, size * count).reshape(size, count)


class Periodic(Stationary):
    """`variance·exp(−2 Σ_a sin²(π(x_a − y_a)/period_a)/lengthscale_a²)`, for real inputs."""

    _period: Positive
    period = value_of("_period")

    def __init__(self, lengthscale: Any = None, variance: Any = 1.0, period: Any = 1.0) -> None:
        super().__init__(lengthscale, variance)
        self._period = positive(period, "period")

    def _separation(self, X: Array, Z: Array | None, lengthscale: Array) -> Array:
        """The squared chord between points wound onto unit circles."""
        if jnp.iscomplexobj(X):
            raise ValueError("Periodic needs real inputs. Compose it with a map to real numbers.")
        period = per_coordinate(self.period.ravel(), X.shape[1:], "period")[:, None]

        def squared_chord(difference: Array, period: Array) -> Array:
            turns = difference / period
            return 4 * jnp.sin(jnp.pi * (turns - jnp.round(turns))) ** 2

        return distances.weighted_sum(squared_chord, X, Z, lengthscale**-2, period)

    def _distance(self, X: Array) -> Array:
        return linalg.safe_sqrt(self._separation(X, X, jnp.ones(X.shape[1])))

    def _profile(self, separation: Array) -> Array:
        return jnp.exp(-separation / 2)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        """Each harmonic's weight is the chance of that difference between two Poisson counts."""
        scale, period = (
            per_coordinate(value, X.shape[1:], name)[:, None]
            for value, name in ((self.lengthscale, "lengthscale"), (self.period.ravel(), "period"))
        )
        keys, rate = (
            jax.random.split(key),
            jax.lax.stop_gradient(0.5 / scale**2).astype(jnp.float32),
        )
        up, down = jax.random.poisson(keys[0], rate[None], (2, len(scale), count), jnp.int32)
        return waves(X, 2 * jnp.pi * (up - down) / period, self.variance, keys[1])


def _nonnegative(squared: Array) -> Array:
    """Clamps away rounding error and overflow, and leaves the derivatives at 0 alone."""
    squared = jnp.minimum(squared, 1e19)
    return squared - jax.lax.stop_gradient(jnp.minimum(squared, 0))
