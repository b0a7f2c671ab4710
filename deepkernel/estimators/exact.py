"""One layer in closed form: a Gaussian process, which is hard to beat on few or noisy rows."""

import dataclasses
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .. import algebras, gp, kernels
from ..gp.observations import padded
from ..layers import KernelLayer
from ..models import Scaler, Warp
from ..parameters import replace
from ..training import fit
from .tails import LONE_SHARE, evening_warp

_TUNING_ROWS = 512
_MOST_TRIALS = 32  # columns that are tried without their warp
_FARTHEST = 10  # standard deviations
_STEPS = 50
_SPREAD_PRIOR = 0.25  # precision of the log lengthscales around their mean
_OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.2, _STEPS, alpha=0.1))


def choose_scaler(X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"]) -> Scaler:
    """A scale for each input, after a warp of those with far values. Each choice gives way to
    another that makes `y` far likelier.

    The plain values suit a target that grows with them. One scale for all inputs suits those with
    one unit, such as pixels, where a scale for each blows up the rare ones.
    """
    rows = slice(_TUNING_ROWS)

    def likelier(usual: Scaler, other: Scaler, lengthscales: tuple[float, ...] = (2,)) -> Scaler:
        evidence = [
            max(
                _evidence(_prior(X.shape[1], lengthscale), *_padded(inputs, y[rows]))
                for lengthscale in lengthscales
            )
            for inputs in (training_inputs(scaler, X[rows], y.dtype) for scaler in (usual, other))
        ]
        return other if evidence[1] > evidence[0] + 0.01 * y[rows].size else usual

    warp = evening_warp(X)
    for column in () if warp is None else warp.columns[:_MOST_TRIALS]:
        assert warp is not None
        others = warp.columns != column
        fewer = jax.tree.map(operator.itemgetter(others), warp) if others.any() else None
        # What a warp uncovers may be too fine for a long lengthscale to see.
        warp = likelier(_standardizing(X[rows], warp), _standardizing(X[rows], fewer), (2, 1)).warp
    own = _standardizing(X, warp)
    if X.shape[1] <= 16:  # few enough for training to find each one's scale
        return own
    deviation = np.sqrt(np.mean((own.scale * own.apply(X).std(axis=0)) ** 2)) or 1.0
    return likelier(own, dataclasses.replace(own, scale=np.full_like(own.scale, deviation)))


def _standardizing(X: np.ndarray, warp: Warp | None) -> Scaler:
    if warp is None:
        return Scaler.from_data(X)
    X = warp.apply(X)
    # A logarithm still leaves the farthest cells too far to have a say in the scale.
    low, high = np.quantile(
        X[:, warp.columns], [LONE_SHARE, 1 - LONE_SHARE], axis=0, method="inverted_cdf"
    )
    margin = np.where(high > low, high - low, np.inf)
    X[:, warp.columns] = np.clip(X[:, warp.columns], low - margin, high + margin)
    return dataclasses.replace(Scaler.from_data(X), warp=warp)


def training_inputs(scaler: Scaler, X: np.ndarray, dtype: Any) -> np.ndarray:
    """Scaled, with the farthest warped cells drawn in, lest they spread a network's centers."""
    X = scaler.apply(X)
    if scaler.warp is not None:
        X[:, scaler.warp.columns] = np.clip(X[:, scaler.warp.columns], -_FARTHEST, _FARTHEST)
    return X.astype(dtype)


def tuned_process(
    X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"], key: PRNGKeyArray, *, isotropic: bool
) -> gp.GaussianProcess:
    """The likeliest hyperparameters on a subsample, with one lengthscale or one for each input."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    rows = rng.permutation(len(X))[:_TUNING_ROWS]
    objective = _NegativeLogPosterior(jnp.asarray(isotropic))
    options = {"optimizer": _OPTIMIZER, "steps": _STEPS, "progress": False, "key": key}
    *data, extras = _padded(X[rows], y[rows])
    return fit(_prior(X.shape[1]), *data, extras=extras, objective=objective, **options).model


def exact_layer(process: gp.GaussianProcess, X: np.ndarray, y: np.ndarray) -> KernelLayer:
    """The posterior mean. The centers that fill it up to its size class have no weight."""
    algebra, (X, y, extras) = algebras.Diagonal(y.shape[1]), _padded(X, y)
    kernel = kernels.Separable(process.kernel, algebra=algebra)
    weights = process.condition(X, y, **extras).coefficients
    return KernelLayer(kernel, algebra, weights, jax.device_put(X))


def _padded(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Filled up to a coarse size class with rows that are not observed."""
    (X, y), is_own = padded((X, y), per_doubling=4)
    return X, y, {"observed": is_own}


def _evidence(process: gp.GaussianProcess, X: Any, y: Any, extras: dict[str, Any]) -> Array:
    return process.log_marginal_likelihood(X, y, **extras)


def _prior(inputs: int, lengthscale: float = 2) -> gp.GaussianProcess:
    lengthscales = np.full(inputs, lengthscale * math.sqrt(inputs))
    return gp.GaussianProcess(kernels.Matern52(lengthscales), 0.2)


class _NegativeLogPosterior(eqx.Module):
    isotropic: Bool[Array, ""]  # an array, so that both kinds share a compilation

    def __call__(self, model: gp.GaussianProcess, batch: Any, *, key: Any = None) -> Array:
        logs = jnp.log(model.kernel.lengthscale)
        logs = jnp.where(self.isotropic, logs.mean(), logs)  # equal slopes keep them equal
        model = replace(model, lambda model: model.kernel.lengthscale, jnp.exp(logs))
        prior = _SPREAD_PRIOR * ((logs - logs.mean()) ** 2).sum() / 2
        return (prior - _evidence(model, *batch) / batch[1].shape[1]) / batch[2]["observed"].sum()
