"""A first layer for tables: a piecewise-linear function of each column."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .. import linalg
from ..checks import host_samples, require_choice, require_count, require_key, require_sample_shape
from ..kernels import Linear, Separable
from ..parameters import InUnits, frozen, value_of
from ..programs import size_class
from .base import Layer
from .kernel_layer import NORM_KINDS, checked_apply

_SAMPLED_ROWS = 20_000
_MOST_STEPS = 1536  # in all columns together
_REPEATS, _REPEATED_SHARE = 5, 0.97  # such a column holds amounts or codes, which matter exactly
_WEIGHT_PACE, _SKIP_PACE = 0.04, 0.03  # of the other layers', since each has many more terms


class Steps(eqx.Module):
    """Ramps that each rise by 1 between two knots of one column, less their means."""

    columns: Int[Array, " steps"]
    starts: Float[Array, " steps"]
    slopes: Float[Array, " steps"]  # 0 for those that only fill up a size class
    means: Float[Array, " steps"]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " steps"]:
        return jnp.clip((x[self.columns] - self.starts) * self.slopes, 0, 1) - self.means


class ColumnLayer(Layer):
    """`f(x) = Σ_a f_a(x_a) + x·skip`, where each `f_a` is piecewise linear, with vector values.

    `f_a` is an expansion in the Brownian kernel on the ranks of column `a`'s knots. That kernel
    whitens in closed form, to a step between each two knots, so nothing is factored. Put the layer
    that `from_data` gives first in a chain.
    """

    _steps: Any
    _weights: Any
    _skip: Any

    _is_bounded: ClassVar[bool] = False
    steps = value_of("_steps")
    weights = value_of("_weights")
    skip = value_of("_skip")

    @classmethod
    def from_data(cls, X: Any, width: int, *, num_knots: int = 32, key: PRNGKeyArray) -> Self:
        """The layer with `width` outputs, for standardized inputs of shape `(n, d)`.

        Each column gets `num_knots` knots, or if nearly all its values repeat, one at each of up to
        eight times as many values. With many columns there are fewer. It starts as a linear map.
        """
        X, width = host_samples(X, "X"), require_count(width, "width")
        if X.ndim != 2 or X.size == 0 or np.iscomplexobj(X):
            raise ValueError(f"A ColumnLayer takes real numbers of shape (n, d); got {X.shape}.")
        require_key(key)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        X = X[np.sort(rng.permutation(len(X))[:_SAMPLED_ROWS])]
        tallies = [np.unique(column, return_counts=True) for column in X.T]
        steps = _steps(tallies, require_count(num_knots, "num_knots"))
        skip = _starting_skip(X, np.array([len(values) > 2 for values, _ in tallies]), width, rng)
        weights = np.zeros((len(steps.columns), width), X.dtype)
        paces = jax.device_put(list(np.array([_WEIGHT_PACE, _SKIP_PACE], X.dtype)))
        return cls(frozen(steps), *map(InUnits, (weights, skip.astype(X.dtype)), paces))

    @property
    def input_kernel(self) -> Separable:
        """The sum of the columns' kernels, and the skip's."""
        return Separable(Linear(1.0).compose(self.steps) + Linear(1.0))

    def apply(self, X: Any) -> Float[Array, "n width"]:
        return checked_apply(self, X)

    def squared_norm(self, kind: str = "operator") -> Float[Array, ""]:
        """Of the functions of the columns, with values in `Diagonal(width)`."""
        require_choice(kind, NORM_KINDS, "The kind of norm")
        squares = (self.weights**2).sum(axis=0)
        return squares.max() if kind == "operator" else squares.sum()

    def variation(self) -> Float[Array, ""]:
        """The sum of the steps' heights, each times its step's deviation on the data.

        As a penalty it leaves most of each function flat, and a few jumps sharp.
        """
        means, heights = self.steps.means, jnp.sqrt((self.weights**2).sum(axis=1) + 2.5e-6)
        return (jnp.sqrt(means * (1 - means)) * heights).sum()

    def _apply(self, X: Array) -> Array:
        X = require_sample_shape(X, self.skip.shape[:1])
        return linalg.matmul(jax.vmap(self.steps)(X), self.weights) + linalg.matmul(X, self.skip)


def _steps(tallies: list[tuple[np.ndarray, np.ndarray]], num_knots: int) -> Steps:
    """From each column's distinct values and their counts."""
    knots = [_knots(*tally, num_knots) for tally in tallies]
    if num_knots > 2 and sum(len(own) - 1 for own in knots) > _MOST_STEPS:
        return _steps(tallies, max(2, num_knots * 3 // 4))
    parts, dtype = [], knots[0].dtype
    for column, (own, (values, counts)) in enumerate(zip(knots, tallies, strict=True)):
        slopes = 1 / np.maximum(np.diff(own), np.finfo(dtype).tiny ** 0.25)
        means = counts @ np.clip((values[:, None] - own[:-1]) * slopes, 0, 1) / counts.sum()
        parts.append([np.full(len(slopes), column), own[:-1], slopes, means])
    table = np.hstack(parts)
    table = np.pad(table, ((0, 0), (0, size_class(max(1, len(table.T)), 2) - len(table.T))))
    return Steps(*jax.device_put((table[0].astype(np.int32), *table[1:].astype(dtype))))


def _knots(values: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """Spread half by rows and half by distinct values, so that a common value leaves some over."""
    are_exact = counts[counts >= _REPEATS].sum() > _REPEATED_SHARE * counts.sum()
    if len(values) <= (8 * most if are_exact and most > 8 else most):
        return values
    places = (counts.cumsum() - counts / 2) / counts.sum() + np.linspace(0, 1, len(values))
    return values[np.unique(places.searchsorted(np.linspace(places[0], places[-1], most)))]


def _starting_skip(
    X: np.ndarray, is_graded: np.ndarray, width: int, rng: np.random.Generator
) -> Float[np.ndarray, "d width"]:
    """Each column that is more than a flag gets an output of its own, if there are enough."""
    if X.shape[1] <= width:
        return np.eye(X.shape[1], width)
    skip, graded = rng.normal(size=(X.shape[1], width)) * 0.3 / width**0.5, X[:, is_graded]
    if graded.shape[1] <= width:
        skip[is_graded] = np.eye(graded.shape[1], width)
    else:  # random axes, which lean to the principal ones
        graded = graded - graded.mean(axis=0)
        skip[is_graded] = np.linalg.qr(graded.T @ (graded @ skip[is_graded]))[0]
    return skip
