"""A transfer operator that has been estimated: its spectrum and its forecasts."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .. import checks, chunks, figures, linalg
from ..checks import checked_samples, is_traced, require_count, require_sample_shape
from ..linalg.basics import phases
from ..linalg.float64 import compiled_in_float64
from ..linalg.general_eigen import general_eigenpairs
from ..rkhm import EmpiricalMeasure, Expansion, Measure
from ..rkhm.expansion import Precise, for_users, on_device

_NEARLY_ALL = 0.9
_UNSEEN = 1e-6  # a variance, for functions that vanish on the held-out pairs


class Forecast(eqx.Module):
    """An observable one lag on, as `baseline + basis(x)·weights`."""

    weights: Inexact[Array, "rank ..."]
    baseline: Inexact[Array, "..."]

    @classmethod
    def of(cls, weights: Any, mean: Any, constant: Any, shape: tuple[int, ...]) -> Self:
        """From the regression of an observable and of the constant, and the observable's mean.

        The basis holds the constant only nearly, and an offset in the data would magnify that
        error. So the mean is taken out, unless the basis lacks the constant, as a linear one does.
        """
        if constant is None:
            baseline = _arrays(mean).zeros_like(mean, shape=weights.shape[1:])
        else:
            baseline = mean * _holds_constant(constant)
            weights = weights - constant * baseline[None]
        return cls(weights.reshape(len(weights), *shape), baseline.reshape(shape))


def _holds_constant(constant: Any) -> Any:
    return (abs(constant) ** 2).sum() > _NEARLY_ALL


class Dynamics(Precise):
    """What `TransferOperator.condition` gives. It keeps none of the pairs but its centers.

    `basis` is an `Expansion` with `rank` columns, which span the observables that it can advance.
    Under a kernel with `d×d` values each function has `d` entries, on the axes before the last.
    """

    basis: Expansion
    _dual: Inexact[Array, "m ... rank"]  # the coefficients of E[basis(x) | y]
    _matrix: Inexact[Array, "rank rank"]  # the Koopman operator in that basis
    _variance: Inexact[Array, "rank rank"]  # the basis's; with the ridge it would be I
    _constant: Inexact[Array, "rank 1"] | None  # the function 1 in that basis, for a scalar kernel
    _forecast: Forecast | None
    reversible: bool = eqx.field(static=True)

    @property
    def eigenvalues(self) -> Inexact[Array, " rank"]:
        """By falling modulus. They are complex, unless the model is reversible."""
        return jnp.asarray(self._spectrum()[0])

    def timescales(self, lag: Any = 1.0) -> Float[Array, " rank"]:
        """`−lag/log|λ|`, the time in which each mode decays by a factor e, in the unit of `lag`.

        It is infinite for a mode that does not decay. The constant's is the first, and huge.
        """
        modulus = abs(self._spectrum()[0])
        xp, decays = _arrays(modulus), modulus < 1
        with np.errstate(divide="ignore"):
            times = -1 / xp.log(xp.where(decays, modulus, 0.5))
        return jnp.where(decays, checks.nonnegative(lag, "lag", strictly=True) * times, jnp.inf)

    def eigenfunctions(self, X: Any) -> Inexact[Array, "n ... rank"]:
        """The Koopman operator's: `E[g(y) | x] = λ g(x)`. In training, `mean |g|² = 1`."""
        return self._combined(self.basis._coefficients, self._spectrum()[1], X)

    def left_eigenfunctions(self, X: Any) -> Inexact[Array, "n ... rank"]:
        """The Perron–Frobenius operator's, as densities relative to that of the training states.

        There `mean conj(l_i) g_j = δ_ij`. The first is the stationary density.
        """
        values, _, inverse = self._spectrum()
        return self._combined(self._dual, (inverse / values[:, None]).conj().T, X)

    @property
    def modes(self) -> Inexact[Array, "rank ..."]:
        """The forecast after `t` steps is `baseline + Σ_j λ_j^t g_j(x) modes[j]`."""
        values, _, inverse = self._spectrum()
        return jnp.asarray(_times(inverse / values[:, None], for_users(self._observable().weights)))

    @property
    def baseline(self) -> Inexact[Array, "..."]:
        """The observable's mean in training, or zero if `basis` lacks the constant."""
        return jnp.asarray(for_users(self._observable().baseline))

    def predict(self, X: Any, steps: int = 1) -> Inexact[Array, "n ..."]:
        """The expected state, or the expected observable, `steps` lags after each of `X`."""
        forecast = self._observable()
        weights = _times(self._power(steps), for_users(forecast.weights))
        return self._combined(self.basis._coefficients, weights, X, forecast.baseline)

    def observing(self, X: Any, values: Any) -> Self:
        """The same operator, whose `predict` and `modes` concern another observable.

        `values[i]` is that observable one lag after `X[i]`, such as `g(Y)` for pairs `(X, Y)`.
        """
        X, values = self._states(X), checked_samples(values, "values")
        if len(X) != len(values) or len(X) == 0:
            raise ValueError(f"X has {len(X)} states, so values needs as many; got {len(values)}.")
        if values.shape[1 : 1 + len(self._value_shape)] != self._value_shape:
            raise ValueError(
                f"Under this kernel an observable's shape starts with {self._value_shape}; got "
                f"{values.shape[1:]}. For one number a state, use a scalar kernel."
            )
        variance, correlation, of_one, mean = self._means(_with_values, X, values)
        xp, own = _arrays((variance, self._variance)), for_users(self._variance)
        weights, constant = (
            xp.linalg.solve(variance + xp.eye(len(own)) - own, x) for x in (correlation, of_one)
        )
        shape = values.shape[1 + len(self._value_shape) :]
        forecast = Forecast.of(weights, mean, None if self._value_shape else constant, shape)
        return dataclasses.replace(self, _forecast=forecast)._on_device()

    def evolve(self, start: Any, steps: int = 1) -> Expansion:
        """The distribution `steps` lags after `start`, which is a `Measure` or samples of one.

        The result's `predict` gives its density relative to that of the training states, so on
        those it gives weights. At a finite rank it can dip below zero. It needs a scalar kernel.
        """
        if self._value_shape:
            raise ValueError("A distribution needs a scalar kernel, such as kernels.Invariant.")
        if not isinstance(start, Measure):
            start = EmpiricalMeasure(self._states(start))
        return compiled_in_float64(
            _evolved, self._on_device(), start, self._power(steps), rounded=False
        )

    def residuals(self, X: Any, Y: Any) -> Float[Array, " rank"]:
        """`‖g(Y) − λ g(X)‖/‖g(X)‖` for each eigenpair, on pairs that were held out.

        Noise alone gives `(1 − |λ|²)^½` in equilibrium. One well above that is spurious.
        """
        first, second, cross = self._covariances(X, Y)
        values, vectors, _ = self._spectrum()

        def along(matrix: Any) -> Any:
            return (vectors.conj() * _times(matrix, vectors)).sum(axis=0)

        squares = (along(second) - 2 * values.conj() * along(cross)).real / along(first).real
        return linalg.safe_sqrt(jnp.asarray(squares + abs(values) ** 2))

    def vamp_score(self, X: Any, Y: Any) -> Float[Array, ""]:
        """The VAMP-2 score of these functions on held-out pairs. It is at most the rank."""
        first, second, cross = self._covariances(X, Y)
        xp = _arrays(cross)
        first, second = (x + _UNSEEN * xp.eye(len(x)) for x in (first, second))
        terms = xp.linalg.solve(first, cross) * xp.linalg.solve(second, cross.conj().T).T
        return jnp.asarray(terms.sum().real)

    def plot(self, axes: Any = None, **style: Any) -> Any:
        """Draw the eigenvalues in the unit disk, on Matplotlib axes, and return those."""
        return figures.unit_disk(self.eigenvalues, axes, **style)

    # What is rank×rank is computed on the host, unless it is traced, and compiles nothing.

    def _spectrum(self) -> tuple[Any, Any, Any]:
        """The eigenvalues, the eigenvectors and their inverse."""
        values, vectors, inverse = general_eigenpairs(for_users(self._matrix), self.reversible)
        squares = (vectors.conj() * _times(for_users(self._variance), vectors)).real.sum(axis=0)
        scales = phases(vectors) / squares[None] ** 0.5
        return values, vectors * scales, inverse / scales.T

    def _power(self, steps: int) -> Any:
        matrix, steps = for_users(self._matrix), require_count(steps, "steps")
        with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
            return _arrays(matrix).linalg.matrix_power(matrix, steps - 1)

    def _observable(self) -> Forecast:
        if self._forecast is None:
            raise ValueError(
                f"This kernel forecasts observables of shape {self._value_shape}, which the states "
                "do not have. Name one with observing(X, values), or use a scalar kernel."
            )
        return self._forecast

    @property
    def _value_shape(self) -> tuple[int, ...]:
        return self._dual.shape[1:-1]

    def _states(self, X: Any) -> Any:
        return require_sample_shape(checked_samples(X, "X"), self.basis._centers.shape[1:])

    def _combined(self, coefficients: Array, weights: Any, X: Any, baseline: Any = None) -> Array:
        functions = dataclasses.replace(self.basis, _coefficients=coefficients)
        function = on_device(eqx.Partial(_combination, functions, weights, baseline))
        return chunks.predict(function, X, functions._centers.shape[1:])

    def _covariances(self, X: Any, Y: Any) -> tuple[Any, ...]:
        return self._means(_with_later, *map(self._states, checked_pairs(X, Y)))

    def _means(self, function: Any, *arrays: Any) -> tuple[Any, ...]:
        basis = self.basis._on_device()
        rows = linalg.tile_rows(len(basis._centers) * basis.kernel._pair_cost(basis._centers))
        means = chunks.mean_in_float64(eqx.Partial(function, basis), rows, *arrays)
        return tuple(map(for_users, means))


def checked_pairs(X: Any, Y: Any) -> tuple[Any, Any]:
    X, Y = checked_samples(X, "X"), checked_samples(Y, "Y")
    if len(X) != len(Y) or len(X) == 0:
        raise ValueError(
            f"X has {len(X)} states and Y has {len(Y)}. Each row of Y must be the state one lag "
            "after that row of X, as transfer.pairs gives them."
        )
    return X, require_sample_shape(Y, X.shape[1:], "Y")


def _arrays(values: Any) -> Any:
    return jnp if is_traced(values) else np


def _times(matrix: Any, values: Any) -> Any:
    """The product along the first axis of `values`."""
    with jax.default_matmul_precision("highest"):
        return _arrays((matrix, values)).tensordot(matrix, values, 1)


def _combination(functions: Expansion, weights: Array, baseline: Any, X: Array) -> Array:
    values = _times(functions._values(X), weights)
    return values if baseline is None else values + jnp.broadcast_to(baseline, values.shape)


def _mean_product(shares: Array, left: Array, right: Array) -> Array:
    left = left.reshape(len(left), -1, left.shape[-1]).conj() * shares[:, None, None]
    return linalg.einsum("iar,iak->rk", left, right.reshape(*left.shape[:2], -1))


def _with_values(basis: Expansion, shares: Array, X: Array, values: Array) -> tuple[Array, ...]:
    now = basis._values(X)
    products = (_mean_product(shares, now, x) for x in (now, values, jnp.ones_like(now[..., 0])))
    return *products, _times(shares, values).ravel()


def _with_later(basis: Expansion, shares: Array, X: Array, Y: Array) -> tuple[Array, ...]:
    now, later = jnp.split(basis._values(jnp.concatenate([X, Y])), 2)
    sides = (now, now), (later, later), (now, later)
    return tuple(_mean_product(shares, *pair) for pair in sides)


def _evolved(dynamics: Dynamics, start: Measure, power: Array) -> Expansion:
    basis = dynamics.basis
    means = _times(start.kernel_mean(basis.kernel, basis._centers).conj(), basis._coefficients)
    means, constant = _times(means, power), dynamics._constant
    mass = jnp.where(_holds_constant(constant), _times(means, constant)[0], 1)  # which would leak
    coefficients = _times(dynamics._dual, (means / mass).conj())
    return dataclasses.replace(basis, _coefficients=coefficients)
