"""The estimators' network, and how it is trained."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .. import algebras, devices, kernels, regularizers
from ..layers import LayerSpec
from ..models import DeepRKHM
from ..objective import Objective
from ..training import fit
from ..training.optimizers import default_optimizer

SMALL_DATA = 4096  # rows
_CHECKS = 20
_AVERAGED = 3


@dataclass(frozen=True)
class Recipe:
    """The estimators' arguments, with each that was left out chosen from the data's size."""

    depth: int
    width: int
    num_centers: int
    members: int
    steps: int
    batch_size: int
    learning_rate: float
    norm_weight: float
    pf_weight: float

    @classmethod
    def for_size(cls, rows: int, inputs: int, **given: Any) -> Self:
        if rows < 64:
            sizes = {"num_centers": 16, "members": 5, "steps": 200, "batch_size": 64}
        elif rows < 512:
            sizes = {"num_centers": 32, "members": 5, "steps": 1000, "batch_size": 64}
        elif rows <= SMALL_DATA:
            sizes = {"num_centers": 64, "members": 5, "steps": 2000, "batch_size": 128}
        else:
            sizes = {"num_centers": 128, "members": 2, "steps": 6000, "batch_size": 256}
        # As Python numbers: JAX would trace the NumPy ones that a grid search passes.
        given = {name: np.asarray(x).tolist() for name, x in given.items() if x is not None}
        return cls(**{"width": min(max(16, inputs), 32), **sizes, **given})

    def train_all(
        self, jobs: list[tuple[np.ndarray, np.ndarray, PRNGKeyArray]]
    ) -> list[list[DeepRKHM]]:
        """`train` on each, side by side: one network's steps are too small to fill two cores."""
        stop = threading.Event()
        x64, device = jax.enable_x64.value, jax.default_device.value  # these are set by thread

        def train(job: Any) -> list[DeepRKHM]:
            with jax.enable_x64(x64), jax.default_device(device):
                return self.train(*job, should_stop=stop.is_set)

        with devices.undivided_cores(), ThreadPoolExecutor(devices.usable_cores()) as pool:
            try:
                return list(pool.map(train, jobs))
            finally:
                stop.set()  # after Ctrl-C or an error, the others need not finish

    def train(
        self,
        X: np.ndarray,
        y: np.ndarray,
        key: PRNGKeyArray,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[DeepRKHM]:
        """A network at evenly spaced steps of its training.

        Before the last, the learning rate is still high, so each is a mean of recent parameters.
        """
        model_key, fit_key = jax.random.split(key)
        layers, snapshots = self.layers(y.shape[1]), []
        fit(
            DeepRKHM.from_data(X, layers, num_centers=self.num_centers, key=model_key),
            X,
            y,
            objective=self.objective(len(X), y.shape[1]),
            optimizer=default_optimizer(self.steps, self.learning_rate),
            steps=self.steps,
            batch_size=self.batch_size,
            check_every=-(-self.steps // _CHECKS),
            callbacks=[lambda progress: snapshots.append(progress.model), lambda _: should_stop()],
            progress=False,
            key=fit_key,
        )
        recent = (snapshots[max(0, end - _AVERAGED) : end] for end in range(1, len(snapshots)))
        return [*(jax.tree.map(_mean, *networks) for networks in recent), snapshots[-1]]

    def layers(self, outputs: int) -> list[LayerSpec]:
        widths = [self.width] * (self.depth - 1) + [outputs]
        return [LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in widths]

    def objective(self, rows: int, outputs: int) -> Objective:
        terms: dict[str, Any] = {}
        if self.norm_weight:
            weight = self.norm_weight / (2 * rows * outputs)
            terms["norm"] = regularizers.RKHMNorm(weight, kind="trace", all_layers=True)
        if self.pf_weight:
            terms["pf"] = regularizers.PerronFrobenius(self.pf_weight, subsample=64)
        return Objective(_profiled_likelihood, terms)


def _mean(*leaves: Array) -> Array:
    return jax.device_put(np.mean(leaves, axis=0))


def _profiled_likelihood(outputs: Array, targets: Array, weights: Array | None = None) -> Array:
    """`log_mse`, with a noise level for each target. The floor stops a rush to fit a constant."""
    errors = jnp.average((outputs - targets) ** 2, axis=0, weights=weights)
    return jnp.log(errors + 1e-6).mean() / 2
