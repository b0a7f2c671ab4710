"""Classification as heat flow: give each labeled point a temperature, let it spread, read the sign.

Kernel ridge picks the temperatures. Its penalty, the RKHS norm, keeps them small. Without it they
grow huge and nearly cancel, to fit every mislabeled point.

python examples/heat_flow.py heat_flow.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

from deepkernel import gp, kernels

FINAL_TIME = 0.04
TIMES = FINAL_TIME * np.array([0.02, 0.1, 0.4, 1.0])
RIDGES = {"no regularization": 1e-12, "ridge 0.01": 1e-2}


def moons(count, seed):
    X, labels = make_moons(count, noise=0.3, random_state=seed)
    return X, 2.0 * labels - 1


def main(figure_path):
    (X, y), test = moons(80, seed=0), moons(2000, seed=1)
    columns, rows = np.meshgrid(np.linspace(-1.8, 2.8, 160), np.linspace(-1.4, 1.9, 115))
    grid = np.stack([columns.ravel(), rows.ravel()], axis=1)
    figure = Figure(figsize=(11, 4.5), dpi=100, layout="constrained")
    accuracies = []
    for panels, (name, ridge) in zip(figure.subplots(2, len(TIMES)), RIDGES.items(), strict=True):
        fitted = gp.KernelRidge(kernels.Heat(FINAL_TIME), ridge).condition(X, y)
        temperatures = np.asarray(fitted.coefficients)
        for axes, time in zip(panels, TIMES, strict=True):
            heat = (np.asarray(kernels.Heat(time).gram(grid, X)) @ temperatures).reshape(rows.shape)
            limit = np.quantile(np.abs(heat), 0.97)
            axes.pcolormesh(columns, rows, heat, cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.scatter(*X.T, 12, y, cmap="RdBu_r", edgecolors="black", linewidths=0.5)
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"t = {time:g}, colors span ±{limit:.2g}", fontsize=10)
        panels[-1].contour(columns, rows, heat, [0], colors="black", linewidths=1)
        scores = [np.mean(np.sign(fitted.predict(x)) == labels) for x, labels in ((X, y), test)]
        panels[0].set_ylabel(f"{name}\ntrain {scores[0]:.0%}, test {scores[1]:.0%}")
        accuracies.append(scores)
    figure.savefig(figure_path)
    return accuracies


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "heat_flow.png")
