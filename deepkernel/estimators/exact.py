"""One layer in closed form: a Gaussian process, which is hard to beat on few or noisy rows."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .. import algebras, gp, kernels
from ..layers import KernelLayer
from ..models import Scaler
from ..parameters import replace
from ..training import fit

_TUNING_ROWS = 512
_STEPS = 50
_SPREAD_PRIOR = 0.25  # precision of the log lengthscales around their mean
_OPTIMIZER = optax.flatten(optax.adam(optax.cosine_decay_schedule(0.2, _STEPS, alpha=0.1)))


def choose_scaler(X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"]) -> Scaler:
    """A scale for each input or, if that makes `y` far likelier, one for them all.

    The second suits inputs with one unit, such as pixels, where the first blows up the rare ones.
    """
    own = Scaler.from_data(X)
    if X.shape[1] <= 16:  # few enough for training to find each one's scale
        return own
    deviation = np.sqrt(X.var(axis=0).mean()) or 1.0
    shared = dataclasses.replace(own, scale=np.full_like(own.scale, deviation))
    rows, prior = slice(_TUNING_ROWS), _prior(X.shape[1])
    evidence = [
        prior.log_marginal_likelihood(s.apply(X[rows]).astype(y.dtype), y[rows])
        for s in (own, shared)
    ]
    return shared if evidence[1] > evidence[0] + 0.01 * y[rows].size else own


def tuned_process(
    X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"], key: PRNGKeyArray, *, isotropic: bool
) -> gp.GaussianProcess:
    """The likeliest hyperparameters on a subsample, with one lengthscale or one for each input."""
    rows = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(X))[
        :_TUNING_ROWS
    ]
    objective = _NegativeLogPosterior(jnp.asarray(isotropic))
    options = {"optimizer": _OPTIMIZER, "steps": _STEPS, "progress": False, "key": key}
    return fit(_prior(X.shape[1]), X[rows], y[rows], objective=objective, **options).model


def exact_layer(process: gp.GaussianProcess, X: Array, y: Array) -> KernelLayer:
    """The posterior mean."""
    algebra = algebras.Diagonal(y.shape[1])
    kernel = kernels.Separable(process.kernel, algebra=algebra)
    return KernelLayer(kernel, algebra, process.condition(X, y).coefficients, X)


def _prior(inputs: int) -> gp.GaussianProcess:
    lengthscale = np.full(inputs, 2 * math.sqrt(inputs))
    return gp.GaussianProcess(kernels.Matern52(lengthscale), 0.2)  # pyright: ignore


class _NegativeLogPosterior(eqx.Module):
    isotropic: Bool[Array, ""]  # an array, so that both kinds share a compilation

    def __call__(self, model: gp.GaussianProcess, batch: Any, *, key: Any = None) -> Array:
        logs = jnp.log(model.kernel.lengthscale)
        logs = jnp.where(self.isotropic, logs.mean(), logs)  # equal slopes keep them equal
        model = replace(model, lambda model: model.kernel.lengthscale, jnp.exp(logs))
        prior = _SPREAD_PRIOR * ((logs - logs.mean()) ** 2).sum() / 2
        return prior / len(batch[1]) - model.log_marginal_likelihood(*batch) / batch[1].size
