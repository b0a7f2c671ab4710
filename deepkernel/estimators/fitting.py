"""The members of a blend, each fitted without some rows that it is then weighed on."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ..checks import host_samples
from ..models import DeepRKHM, Scaler
from ..training.validation import EarlyStopping
from .blend import Estimates, Member, outputs_and_views
from .exact import choose_scaler, exact_layer, training_inputs, tuned_process
from .kriging import LocalKriging
from .recipe import SMALL_DATA, Recipe

_HELD_SHARE = 10  # a member holds out one row in so many
_MOST_HELD = 1500
_REMEMBERED_ROWS = 100_000
_SPACINGS_PER_LENGTHSCALE = 2.5


class Fitted(NamedTuple):
    members: tuple[Member, ...]
    inputs: Scaler
    held_rows: np.ndarray
    estimates: Estimates  # at those rows, each by the member that held it out

    @property
    def even_weights(self) -> Float[np.ndarray, " terms"]:
        """The plain mean of the models, with no correction."""
        member = self.members[0]
        is_model = np.array([1, *[0] * len(member.corrections), *[1] * len(member.exact)])
        return is_model / is_model.sum()


def fit_members(
    X: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n k"], recipe: Recipe, seed: int
) -> Fitted:
    """For raw inputs and standardized targets."""
    order = np.random.default_rng(seed).permutation(len(X))
    X, y = X[order], host_samples(y[order], "y")
    inputs = choose_scaler(X, y)
    X = training_inputs(inputs, X, y.dtype)

    count = max(1, min(len(X) // max(recipe.members, _HELD_SHARE), _MOST_HELD))
    held = np.arange(recipe.members * count).reshape(recipe.members, count) % len(X)
    members = _trained(X, y, held, recipe, jax.random.key(seed))
    each = [member.estimates(X[rows]) for member, rows in zip(members, held, strict=True)]
    estimates = jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float), *each)
    return Fitted(members, inputs, order[held.ravel()], estimates)


def _trained(
    X: np.ndarray, y: np.ndarray, held: np.ndarray, recipe: Recipe, key: jax.Array
) -> tuple[Member, ...]:
    keys = jax.random.split(key, len(held))
    kept = [np.delete(np.arange(len(X)), rows) for rows in held]
    runs = recipe.train_all([(X[rows], y[rows], key) for rows, key in zip(kept, keys, strict=True)])
    # All stop at one step, since the rows that one member holds out are too few to tell the best.
    stopping = EarlyStopping()
    for check, networks in enumerate(zip(*runs, strict=True)):
        pairs = zip(networks, held, strict=True)
        errors = [np.mean((outputs_and_views(f, X[rows])[0] - y[rows]) ** 2) for f, rows in pairs]
        stopping = stopping.scored(check, networks, float(np.sum(errors)))

    # Three numbers cannot overfit, so these are tuned once, where lengthscales by input are not.
    isotropic = None
    if len(X) <= SMALL_DATA:
        isotropic = tuned_process(X[kept[0]], y[kept[0]], key, isotropic=True)
    members = []
    for network, rows, held_rows, key in zip(stopping.best, kept, held, keys, strict=True):
        data, exact = (X[rows], y[rows]), ()
        if isotropic is not None:
            processes = tuned_process(*data, key, isotropic=False), isotropic
            exact = tuple(exact_layer(process, *data) for process in processes)
        members.append(Member(network, _corrections(network, *data, X[held_rows]), exact))
    return tuple(members)


def _corrections(
    network: DeepRKHM, X: np.ndarray, y: np.ndarray, new_X: np.ndarray
) -> tuple[LocalKriging, ...]:
    """Their lengthscales follow the distance from new rows to the nearest training rows."""
    X, y = X[-_REMEMBERED_ROWS:], y[-_REMEMBERED_ROWS:]
    outputs, views = outputs_and_views(network, X)
    residuals, one = jax.device_put((y - outputs, np.ones((), outputs.dtype)))
    unscaled = tuple(LocalKriging(jax.device_put(view), residuals, one) for view in views)
    spacings = np.median(Member(network, unscaled).estimates(new_X[:256]).distances, axis=0)
    lengthscales = np.maximum(_SPACINGS_PER_LENGTHSCALE * spacings, 1e-3).astype(one.dtype)
    return tuple(
        dataclasses.replace(kriging, lengthscale=jax.device_put(lengthscale))
        for kriging, lengthscale in zip(unscaled, lengthscales, strict=True)
    )
