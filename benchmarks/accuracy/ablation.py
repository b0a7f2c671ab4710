"""What each part of the default network contributes: test RMSE on splits 3 to 5.

One network is trained on all training rows and scored at its last step, with no blending. A large
set gets 3,000 steps, and split 3 only.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np

import deepkernel as dk
from deepkernel import regularizers
from deepkernel.estimators import DeepRKHMRegressor
from deepkernel.estimators.recipe import Recipe

from ..timing import results_folder
from ..uci import SMALL, load_split, rmse

SETS = ("concrete", "airfoil", "kin40k")


@dataclasses.dataclass(frozen=True)
class Variant(Recipe):
    whiten: bool = True
    skip: bool = True
    spectrum_weight: float = 0.0

    def layers(self, outputs):
        options = {"whiten": self.whiten, "skip": self.skip}
        return [dk.LayerSpec(s.kernel, s.algebra, **options) for s in super().layers(outputs)]

    def objective(self, rows, outputs):
        objective = super().objective(rows, outputs)
        if not self.spectrum_weight:
            return objective
        spectrum = regularizers.GramSpectrum(self.spectrum_weight, subsample=64)
        return dk.Objective(objective.loss, {**objective.regularizers, "spectrum": spectrum})


CHANGES = {
    "the default: 3 layers, whitening, skips, norm penalty": {},
    "1 layer": {"depth": 1},
    "2 layers": {"depth": 2},
    "4 layers": {"depth": 4},
    "no whitening": {"whiten": False},
    "no skips": {"skip": False},
    "no norm penalty": {"norm_weight": 0.0},
    "plus the PF norm, at 0.02": {"pf_weight": 0.02},
    "plus the paper's Gram term, at 0.001": {"spectrum_weight": 1e-3},
}


def error(uci, name, split, changes):
    (X, y), (X_test, y_test) = load_split(uci, name, split)
    arguments = DeepRKHMRegressor(steps=None if name in SMALL else 3000).get_params() | changes
    key = jax.random.key(arguments.pop("random_state"))
    network = Variant.for_size(*X.shape, **arguments).train(X, y[:, None], key)[-1]
    return rmse(network.predict(X_test), y_test)


def main(uci: Path):
    lines = [f"| Network | {' | '.join(SETS)} |", "|---" * (1 + len(SETS)) + "|"]
    for label, changes in CHANGES.items():
        means = [
            np.mean(
                [
                    error(uci, name, split, changes)
                    for split in ((3, 4, 5) if name in SMALL else (3,))
                ]
            )
            for name in SETS
        ]
        lines.append(f"| {label} | {' | '.join(f'{mean:.4f}' for mean in means)} |")
        print(lines[-1], flush=True)
    (results_folder() / "ablation.md").write_text("\n".join(lines) + "\n")
