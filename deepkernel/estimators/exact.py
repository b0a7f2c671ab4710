"""A single layer in closed form: a Gaussian process, which is hard to beat on few rows.

It is solved by SciPy, which compiles nothing and so can work while the networks compile.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, optimize

from .. import algebras, kernels
from ..layers import KernelLayer
from ..programs import size_class
from .blend import ExactLayer, Ranks

_TUNING_ROWS, _ENOUGH_ROWS = 640, 400
_EVALUATIONS = 25
_SPREAD_PRIOR = 0.25  # precision of the log lengthscales around their mean
_LEAST_NOISE = 3e-5  # of the variance; with less, predictions in float32 would be noisy


class Family(NamedTuple):
    kernel: type[kernels.Stationary]
    profile: Callable[[np.ndarray], np.ndarray]  # of the distance r
    slope: Callable[[np.ndarray], np.ndarray]  # −profile′(r)/r


_ROOT = math.sqrt(5)
SMOOTH = Family(
    kernels.Matern52,
    lambda r: (1 + r * (_ROOT + 5 / 3 * r)) * np.exp(-_ROOT * r),
    lambda r: 5 / 3 * (1 + _ROOT * r) * np.exp(-_ROOT * r),
)
ROUGH = Family(kernels.Matern12, lambda r: np.exp(-r), lambda r: np.exp(-r) / np.maximum(r, 1e-3))


class Process(NamedTuple):
    """Its `logs` are those of the noise's share, and then of a lengthscale for each source."""

    family: Family
    X: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n k"]
    weights: Float[np.ndarray, " n"]
    sources: Int[np.ndarray, " d"]

    def on(self, rows: np.ndarray | slice) -> "Process":
        return self._replace(X=self.X[rows], y=self.y[rows], weights=self.weights[rows])

    def start(self, reach: float = 2) -> np.ndarray:
        lengthscale = reach * math.sqrt(self.X.var(axis=0).sum()) or 1
        return np.log([0.1, *[lengthscale] * (self.sources.max() + 1)])

    def cost(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood of one target, at the likeliest variance, and its slope."""
        points, distances, inverse, log_determinant = self._inverted(logs)
        coefficients = inverse @ self.y
        fit = float(np.vdot(coefficients, self.y)) + 1e-12
        excess = (inverse - coefficients @ coefficients.T * (len(points) / fit)) / 2
        noise = math.exp(logs[0]) * np.diagonal(excess) @ (1 / self.weights)
        excess *= self.family.slope(distances)
        np.fill_diagonal(excess, 0)
        by_input = 2 * (excess.sum(axis=1) @ points**2 - (points * (excess @ points)).sum(axis=0))
        value = (len(points) * math.log(fit) + log_determinant) / 2
        return value, np.array([noise, *np.bincount(self.sources, by_input)])

    def tuned(self) -> np.ndarray:
        def posterior(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, slope = self.cost(logs)
            spread = np.array([0, *(logs[1:] - logs[1:].mean())])
            return value + _SPREAD_PRIOR * spread @ spread / 2, slope + _SPREAD_PRIOR * spread

        start = self.start()
        bounds = [(math.log(_LEAST_NOISE), 7), *((log - 7, log + 5) for log in start[1:])]
        scale = 4 / len(self.X)  # which makes the first step about as long as is needed
        return optimize.minimize(
            lambda logs: tuple(scale * part for part in posterior(logs)),
            start,
            jac=True,
            bounds=bounds,
            options={"maxfun": _EVALUATIONS, "ftol": 1e-4},
        ).x

    def solved(self, logs: np.ndarray, held: Sequence[np.ndarray]) -> tuple[np.ndarray, list]:
        """The coefficients, and each fold's predictions from the other rows, by one inverse."""
        inverse = self._inverted(logs)[2]
        coefficients = inverse @ self.y
        errors = (np.linalg.solve(inverse[np.ix_(x, x)], coefficients[x]) for x in held)
        return coefficients, [self.y[x] - error for x, error in zip(held, errors, strict=True)]

    def layer(self, logs: np.ndarray, coefficients: np.ndarray) -> KernelLayer:
        """The posterior mean. The centers that fill it up to its size class have no weight."""
        algebra = algebras.Diagonal(self.y.shape[1])
        kernel = self.family.kernel(np.exp(logs[1:])[self.sources])
        padding = (0, size_class(len(self.X), per_doubling=4) - len(self.X)), (0, 0)
        arrays = jax.device_put([np.pad(x, padding) for x in (coefficients, self.X)])
        return KernelLayer(kernels.Separable(kernel, algebra=algebra), algebra, *arrays)

    def _inverted(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        wide = (self.X - self.X.mean(axis=0)) / np.exp(logs[1:])[self.sources]
        squares = (wide**2).sum(axis=1, keepdims=True)
        left = np.hstack([-2 * wide, squares, np.ones_like(squares)])
        distances = (left @ np.hstack([wide, left[:, :-3:-1]]).T).astype(self.X.dtype)
        np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
        np.minimum(distances, 12, out=distances)  # what lies beyond would only underflow, slowly
        factor, invert = linalg.get_lapack_funcs(("potrf", "potri"), [distances])
        noise = np.maximum(math.exp(logs[0]) / self.weights, _LEAST_NOISE)
        while True:
            gram = self.family.profile(distances)
            np.fill_diagonal(gram, 1 + noise)
            root, failure = factor(gram.T, overwrite_a=True)
            if not failure:
                break
            noise = 4 * noise
        log_determinant = 2 * float(np.log(np.diagonal(root)).sum(dtype=float))
        inverse = invert(root, overwrite_c=True)[0]
        return (
            wide.astype(self.X.dtype),
            distances,
            inverse + np.triu(inverse, 1).T,
            log_determinant,
        )


def exact_layer(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray, sources: np.ndarray | None, held: list
) -> tuple[ExactLayer, list[np.ndarray]]:
    """A layer, and its predictions for each of the `held` sets of rows from the other rows.

    It is smooth, with a lengthscale for each source. Without `sources`, which suits classes, it has
    a single lengthscale, and is rough and on the inputs' ranks if that is likelier.
    """
    own = np.zeros(X.shape[1], int) if sources is None else sources
    # Its Gram matrix is so near to singular that float32 would spoil the coefficients.
    process, ranks = Process(SMOOTH, X.astype(float), y, weights, own), None
    if sources is None:
        ranking = Ranks.from_data(X)
        rough = Process(ROUGH, ranking.apply(X).astype(X.dtype), y, weights, own)
        trials = (x.on(slice(_TUNING_ROWS)) for x in (rough, process))
        if np.argmin([trial.cost(trial.tuned())[0] for trial in trials]) == 0:
            process, ranks = rough, ranking
    everything = np.arange(len(process.X))
    spare = np.delete(everything, np.concatenate(held))
    # Many lengthscales would overfit the held-out rows. Two numbers cannot.
    if len(spare) >= _ENOUGH_ROWS or not process.sources.any():
        logs = process.on((spare if process.sources.any() else everything)[:_TUNING_ROWS]).tuned()
        coefficients, predictions = process.solved(logs, held)
    else:
        each = [process.on(np.delete(everything, x)[:_ENOUGH_ROWS]).tuned() for x in held]
        predictions = [process.solved(x, [rows])[1][0] for x, rows in zip(each, held, strict=True)]
        coefficients = process.solved(logs := np.mean(each, axis=0), [])[0]
    return ExactLayer(process.layer(logs, coefficients), ranks), predictions
