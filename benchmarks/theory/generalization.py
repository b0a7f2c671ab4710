"""Does the estimated bound rank trained models by their generalization gap?"""

import itertools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import deepkernel as dk
from deepkernel import algebras, datasets, kernels, losses, regularizers
from deepkernel.training.optimizers import default_optimizer

DEPTHS, NOISES, SEEDS = (1, 2, 3), (0.0, 0.2, 0.5), (0, 1)
# Weights of the RKHM norm and of the PF norm.
PENALTIES = [(0.0, 0.0), (1e-3, 0.0), (1e-2, 0.0), (1e-3, 1e-2), (1e-3, 1e-1)]
TRAINING_ROWS, CENTERS, STEPS = 300, 100, 500
OPTIMIZER = default_optimizer(STEPS)
PREDICTORS = {
    "gap_estimate": "Estimated gap bound",
    "rademacher_estimate": "Estimated Rademacher bound",
    "pf_norm": "PF norm alone",
    "last_norm": "RKHM norm alone",
    "parameters": "Parameter count",
}


def noisy_digits(noise, seed):
    """Test labels are as noisy as training labels: the bound is about one distribution."""
    data, rng = datasets.digits(1 - TRAINING_ROWS / 1797, seed=seed), np.random.default_rng(seed)

    def encode(X, y):
        y = np.where(rng.random(len(y)) < noise, rng.integers(10, size=len(y)), y)
        return X.reshape(len(X), -1) / 16, np.eye(10)[y]

    return encode(data.X_train, data.y_train), encode(data.X_test, data.y_test)


def measure(depth, noise, penalty, seed):
    (X, y), test = noisy_digits(noise, seed)
    model_key, fit_key = jax.random.split(jax.random.key(seed))
    # The bound compares models only under one kernel on the inputs, so kernels stay fixed.
    widths = [64] * (depth - 1) + [10]
    layers = [dk.LayerSpec(dk.frozen(kernels.RBF()), algebras.Diagonal(w)) for w in widths]
    model = dk.DeepRKHM.from_data(X, layers, num_centers=CENTERS, key=model_key)
    terms = {
        "norm": regularizers.RKHMNorm(penalty[0]),
        "pf": regularizers.PerronFrobenius(penalty[1], subsample=64),
    }
    objective = dk.Objective(losses.mse, terms)
    options = {"objective": objective, "optimizer": OPTIMIZER, "steps": STEPS, "batch_size": 100}
    model = dk.fit(model, X, y, key=fit_key, progress=False, **options).model

    estimate = eqx.filter_jit(dk.estimate_bound)(model, X, y)
    errors = [
        losses.operator_norm(model.predict(inputs), targets) for inputs, targets in ((X, y), test)
    ]
    return {
        **{name: float(getattr(estimate, name)) for name in PREDICTORS if name != "parameters"},
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(dk.partition(model)[0])),
        "gap": float(errors[1] - errors[0]),
        "depth": depth,
        "noise": noise,
    }


def rank_correlation(columns, name, within=()):
    """Spearman's ρ with the gap, averaged over the groups of models that agree on `within`."""
    _, group = np.unique(
        [columns[key] for key in within] or [0 * columns["gap"]], axis=1, return_inverse=True
    )
    members = [group == index for index in np.unique(group)]
    varied = [rows for rows in members if np.ptp(columns[name][rows]) > 0]
    values = [spearmanr(columns[name][rows], columns["gap"][rows]).statistic for rows in varied]
    return f"{np.mean(values):.2f}" if values else "constant"


def draw(columns, path):
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name in zip(panels, ("gap_estimate", "last_norm", "parameters"), strict=True):
        for (color, noise), (marker, depth) in itertools.product(
            enumerate(NOISES), zip("o^s", DEPTHS, strict=True)
        ):
            rows = (columns["noise"] == noise) & (columns["depth"] == depth)
            label = f"noise {noise:.0%}, depth {depth}"
            axes.scatter(
                columns[name][rows],
                columns["gap"][rows],
                18,
                f"C{color}",
                marker=marker,
                label=label,
                alpha=0.7,
            )
        axes.set(xlabel=PREDICTORS[name], xscale="linear" if name == "parameters" else "log")
    panels[0].set_ylabel("measured gap, operator-norm loss")
    panels[-1].legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path)


def main(figure_path: Path):
    rows = [
        measure(depth, noise, penalty, seed)
        for depth, noise, penalty, seed in itertools.product(DEPTHS, NOISES, PENALTIES, SEEDS)
        if depth > 1 or penalty[1] == 0  # one layer has no PF norm to penalize
    ]
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    print(f"| Predictor | All {len(rows)} models | At equal noise | At equal noise and depth |")
    print("|---|---|---|---|")
    for name, title in PREDICTORS.items():
        cells = [
            rank_correlation(columns, name, within)
            for within in ((), ["noise"], ["noise", "depth"])
        ]
        print(f"| {title} | {' | '.join(cells)} |")
    for name in ("gap", "gap_estimate"):
        print(f"{name}: {columns[name].min():.2g} to {columns[name].max():.2g}")
    draw(columns, figure_path)
