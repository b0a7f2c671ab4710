"""The evidence lower bound of a `VariationalGP`, and natural-gradient steps on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .. import linalg
from ..checks import as_samples, is_traced
from ..linalg.cholesky import with_derivative
from ..parameters import compiled
from ..protocol import Place, SelfStepping
from .whitened import Distribution, each_latent, solve

_PEAK_RATE, _RATE_AT_A_ROW_PER_CENTER = 0.5, 0.15
_LEAST_SHARE = 1e-12  # of a step, at which halving it ends


class Rows(NamedTuple):
    y: Array
    counts: Float[Array, "n ..."]  # of each target: its weight, or zero if it is missing


class NegativeELBO(SelfStepping):
    """Minus the evidence lower bound per row, estimated on a batch.

    Under `fit`, the distribution over the centers' values takes natural-gradient steps, and the
    optimizer moves the rest. Called by your own code, it is a plain function to differentiate.

    Args:
        natural_rate: The size of those steps, from 0 to 1, or an Optax schedule. By default it
            follows the batch size, and falls over the run.
    """

    natural_rate: Any = None

    def __check_init__(self) -> None:
        rate = self.natural_rate
        if not (rate is None or callable(rate) or is_traced(rate) or 0 < rate <= 1):
            raise ValueError(f"natural_rate must be above 0 and at most 1; got {rate}.")

    def __call__(
        self, model: Any, batch: Any, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, ""], dict[str, Array]]:
        """The value, and its terms `"loss"` and `"divergence"`."""
        model = eqx.tree_at(_pull, _checked(model), replace_fn=jax.lax.stop_gradient)
        return compiled(_terms, *_arguments(model, batch, None))[:2]

    def _owned(self, model: Any) -> list[Array]:
        return jax.tree.leaves(_checked(model)._distribution)

    def _stepped(self, model: Any, batch: Any, place: Place) -> Any:
        arguments = _arguments(model, batch, place.rows)
        value, terms, marginals = compiled(_terms, *arguments)
        rate, (*_, rows, total) = self.natural_rate, arguments
        if rate is None:
            rate = _default_rate(len(rows.y), len(marginals.features), total, place)
        rate = rate(place.step) if callable(rate) else rate
        stepped = compiled(_natural_step, model, rows, marginals, total / len(rows.y), rate)
        return value, terms, jax.tree.leaves(stepped)


def _pull(model: Any) -> list[Any]:
    return jax.tree.leaves(model._distribution.pull)


def _checked(model: Any) -> Any:
    if not hasattr(model, "_marginals"):
        raise TypeError(f"NegativeELBO is for a gp.VariationalGP; got a {type(model).__name__}.")
    return model


def _arguments(model: Any, batch: Any, counted_rows: Any) -> tuple[Any, Array, Rows, Any]:
    total = counted_rows if _checked(model).num_data is None else model.num_data
    if total is None:
        raise ValueError(
            "The bound weighs a batch against the whole data set, whose size is not known here. "
            "Build the VariationalGP with num_data=, the number of training rows."
        )
    X = as_samples(batch[0], "X")
    model._check_rows(batch)
    return model, X, jax.tree.map(lambda x: jnp.asarray(x, X.dtype), model._rows(batch)), total


def _terms(model: Any, X: Array, rows: Rows, total: Any) -> tuple[Array, dict[str, Array], Any]:
    marginals = model._marginals(X)
    loss = -counted(model.likelihood._expected_log_density, rows, *marginals[:2]).mean()
    penalty = model._distribution.divergence(marginals.weights) / total
    return loss + penalty, {"loss": loss, "divergence": penalty}, marginals


def counted(function: Callable[..., Array], rows: Rows, mean: Array, variance: Array) -> Array:
    """For each row, the sum of `function` of its targets and their latent values."""
    values = rows.counts * jax.vmap(function)(rows.y, mean, variance)
    return jnp.where(rows.counts == 0, 0, values).reshape(len(values), -1).sum(axis=1)


def _default_rate(batch_size: int, size: int, total: Any, place: Place) -> Array:
    """The distribution averages over about `1/rate` batches. A short memory follows the kernel as
    it moves, and a long one is less noisy.
    """
    rate = min(_PEAK_RATE, _RATE_AT_A_ROW_PER_CENTER * batch_size / size)
    if place.steps is not None:
        rate = rate * (1 + jnp.cos(jnp.pi * place.step / place.steps)) / 2
    return jnp.where(batch_size >= total, jnp.where(place.step == 0, 1, _PEAK_RATE), rate)


def _natural_step(model: Any, rows: Rows, marginals: Any, copies: Any, rate: Any) -> Distribution:
    """The precision moves toward the batch's curvature, and the mean takes a Newton step under it.

    Each is halved while it does harm, as where the likelihood is not log-concave or is steep.
    """
    mean, variance, uncertain, features, weights, whitening = marginals

    def expected(mean: Array, variance: Array) -> Array:
        return copies * counted(model.likelihood._expected_log_density, rows, mean, variance)

    slopes = jax.grad(lambda *both: expected(*both).sum(), (0, 1))(mean, variance)
    slope, bend = (x.reshape(features.shape[1], -1).T for x in slopes)
    ascent = linalg.matmul(features, slope.T) - weights

    def one(factor: Array, bend: Array, ascent: Array) -> tuple[Array, Array]:
        wanted = linalg.matmul(-2 * features * bend[None], features.T)
        factor, taken = _toward(jnp.tril(factor), wanted, rate)
        return factor, taken * solve(factor, ascent)

    factors, step = each_latent(one, model._distribution.factors, bend, ascent.T)
    change = linalg.matmul(step, features).T.reshape(mean.shape)
    before = expected(mean, variance)

    def harms(share: Array) -> Array:
        gain = (expected(mean + share * change, variance) - before).sum()
        cost = share * (step.T * (weights + share * step.T / 2)).sum()
        rounding = jnp.finfo(mean.dtype).eps * jnp.abs(before).sum()
        return ~(gain - cost >= -rounding) & (share > _LEAST_SHARE)

    share = jax.lax.while_loop(harms, lambda share: share / 2, jnp.ones((), mean.dtype))
    weights, typical = weights + share * step.T, uncertain.mean()
    # Where the batch misses every center, the jitter bounds the pull.
    least = model.jitter * jnp.diagonal(whitening.matrix).mean()
    return Distribution(factors, weights, whitening.values(weights), 1 / (typical + least))


def _toward(factor: Array, curvature: Array, rate: Any) -> tuple[Array, Array]:
    """The factor of a precision on the way to `I + curvature`, and the rate that gives it."""
    precision = linalg.matmul(factor, factor.T)
    change = rate * (jnp.eye(len(factor), dtype=factor.dtype) + curvature - precision)
    start, direction, pivots = jax.lax.stop_gradient((precision, change, jnp.diagonal(factor)))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix = start + state[0] / 2 * direction
        return state[0] / 2, jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)

    def is_sound(factor: Array) -> Array:
        return jnp.all(jnp.diagonal(factor) >= jnp.abs(pivots) / 2)

    def fails(state: tuple[Array, Array]) -> Array:
        return ~is_sound(state[1]) & (state[0] > _LEAST_SHARE)

    first = jnp.full((), 2, factor.dtype), jnp.zeros_like(start)
    share, found = jax.lax.while_loop(fails, attempt, first)
    moved = with_derivative(precision + share * change, found)
    return jnp.where(is_sound(found), moved, factor), share * rate
