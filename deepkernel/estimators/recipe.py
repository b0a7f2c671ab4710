"""The estimators' networks, and how one is trained."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .. import algebras, kernels, losses, regularizers
from ..layers import ColumnLayer, LayerSpec
from ..models import DeepRKHM
from ..objective import Objective
from ..parameters import frozen
from ..programs import SMALL, USUAL, usually
from ..training import Progress, fit
from ..training.optimizers import default_optimizer

SMALL_DATA = 5000  # rows
CHECK_EVERY = 100  # steps
_USUAL_ROWS = 20_000  # beyond, the budget grows
_MANY_CENTERS = 128
_SNAPSHOTS = 20
_AVERAGED_SHARE = 0.15  # of the steps


class Data(NamedTuple):
    """Scaled inputs, with standardized targets or the classes' shares."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    log_shares: np.ndarray | None  # of the classes. A network's outputs are logits, less these.

    def on(self, rows: np.ndarray) -> Self:
        return self._replace(X=self.X[rows], y=self.y[rows], weights=self.weights[rows])


@dataclasses.dataclass(frozen=True)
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
            sizes = {"num_centers": 32, "members": 5, "steps": 600, "batch_size": 64}
        elif rows < 2048:
            sizes = {"num_centers": 48, "members": 4, "steps": 1200, "batch_size": 128}
        elif rows <= SMALL_DATA:
            sizes = {"num_centers": 48, "members": 6, "steps": 1200, "batch_size": 128}
        else:
            growth = math.sqrt(max(1, rows / _USUAL_ROWS))
            steps, batch_size = 1000 * round(6 * growth), 256 * round(math.sqrt(growth))
            sizes = {"num_centers": 96, "members": 4, "steps": steps, "batch_size": batch_size}
        # As Python numbers: JAX would trace the NumPy ones that a grid search passes.
        given = {name: np.asarray(x).tolist() for name, x in given.items() if x is not None}
        return cls(**{"width": min(max(16, inputs), 32), **sizes, **given})

    def train(self, data: Data, seed: int, report: Callable[[int, DeepRKHM | None], bool]) -> None:
        """`report` gets each check's step, and at twenty of them a network. It says when to stop.

        Before the last, the learning rate is still high, so each is a mean of recent parameters.
        """
        # Few rows are repeated, so that all such tables compile the same programs.
        least = max(2 * self.batch_size, self.num_centers)
        X, y, weights, _ = data.on(np.arange(-(-least // len(data.X)) * len(data.X)) % len(data.X))
        checks = -(-self.steps // CHECK_EVERY)
        recent = collections.deque(maxlen=max(1, round(_AVERAGED_SHARE * checks)))

        def check(progress: Progress) -> bool:
            recent.append(progress.model)
            if progress.step == self.steps:
                return report(progress.step, progress.model)
            is_due = progress.step // CHECK_EVERY % -(-checks // _SNAPSHOTS) == 0
            return report(progress.step, jax.tree.map(_mean, *recent) if is_due else None)

        network = self.network(X, y.shape[1], seed)
        usually(SMALL if self.num_centers < _MANY_CENTERS else USUAL)(fit)(
            network,
            X,
            y,
            sample_weight=weights if np.ptp(weights) else None,
            objective=self.objective(data),
            optimizer=default_optimizer(self.steps, self.learning_rate),
            steps=self.steps,
            batch_size=self.batch_size,
            check_every=CHECK_EVERY,
            callbacks=[check],
            progress=False,
            key=jax.random.key(seed),
        )

    def network(self, X: np.ndarray, outputs: int, seed: int) -> DeepRKHM:
        keys = [jax.random.key(seed + at) for at in (1, 2)]
        widths = [self.width] * (self.depth - 1) + [outputs]
        layers = [LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in widths]
        links = [ColumnLayer.from_data(X, self.width, key=keys[0]), *layers]
        network = DeepRKHM.from_data(
            X, links, num_centers=self.num_centers, centers="free", key=keys[1]
        )
        # Trained, the skips overfit.
        inner = (dataclasses.replace(x, _skip=frozen(x._skip)) for x in network.chain[1:-1])
        return dataclasses.replace(network, chain=(network.chain[0], *inner, network.chain[-1]))

    def objective(self, data: Data) -> "_Objective":
        rows, outputs = len(data.X), data.y.shape[1] if data.log_shares is None else 1
        # Many rows of targets can tell the columns that need steps from those that do not.
        variation = 2 if rows > SMALL_DATA and data.log_shares is None else 0.6
        norm = np.array(self.norm_weight / (2 * rows * outputs))
        pf = regularizers.PerronFrobenius(self.pf_weight, subsample=64) if self.pf_weight else None
        return _Objective(data.log_shares, norm, np.array(variation / math.sqrt(rows)), pf)


class _Objective(eqx.Module):
    """Its weights are arrays, so that others compile nothing."""

    log_shares: np.ndarray | None
    norm_weight: np.ndarray
    variation_weight: np.ndarray
    pf: regularizers.PerronFrobenius | None

    def __call__(self, model: DeepRKHM, batch: Any, *, key: PRNGKeyArray) -> Array:
        X, y = batch[:2]  # rows are drawn by their weights, so each counts once
        batch = X, y, {"log_shares": self.log_shares}
        terms = {} if self.pf is None else {"pf": self.pf}
        value = Objective(_loss, terms)(model, batch, key=key if terms else None)[0]
        # The weights are whitened, so their squares sum to the layers' squared norms.
        norms = sum((layer.weights**2).sum() for layer in model.chain)
        return value + self.norm_weight * norms + self.variation_weight * model.chain[0].variation()


def _loss(outputs: Array, targets: Array, log_shares: Array | None) -> Array:
    if log_shares is not None:
        return losses.cross_entropy(outputs + log_shares[None], targets)
    # `log_mse`, with a noise level for each target. The floor stops a rush to fit a constant.
    return jnp.log(((outputs - targets) ** 2).mean(axis=0) + 1e-6).mean() / 2


def _mean(*leaves: Array) -> Array:
    is_fixed = all(leaf is leaves[0] for leaf in leaves) or leaves[0].dtype.kind != "f"
    return leaves[0] if is_fixed else jax.device_put(np.mean(leaves, axis=0))
