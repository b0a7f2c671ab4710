"""Draws the figures of docs/dynamics.md: python examples/transfer_operators.py [FOLDER]"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import deepkernel as dk
from deepkernel import algebras, datasets, kernels, transfer

KEY = jax.random.key(0)


def damped_rotation(path):
    """Its eigenvalues are `z^j conj(z)^k`."""
    z, states = 0.9 * np.exp(0.5j), np.random.default_rng(0).normal(size=(50_000, 2)) @ [1, 1j]
    for t in range(1, len(states)):
        states[t] += z * states[t - 1]
    X, Y = transfer.pairs(np.column_stack([states.real, states.imag]))
    model = transfer.TransferOperator.from_data(
        X, kernels.RBF(), rank=10, num_centers=200, canonical=True, key=KEY
    )
    figure = Figure(figsize=(4.4, 4.2), dpi=110, layout="constrained")
    fitted, axes = model.condition(X, Y), figure.subplots()
    exact = np.array([z**j * z.conj() ** k for j in range(4) for k in range(4 - j)])
    axes.scatter(exact.real, exact.imag, 130, "none", edgecolors="black", label="closed form")
    fitted.plot(axes, label="estimate").legend(loc=(0.15, 0.44))
    figure.savefig(path)
    return np.abs(np.asarray(fitted.eigenvalues)[:, None] - exact[None]).min(axis=0).max()


def hidden_prinz(path):
    x, rng = datasets.prinz(20_000, seed=0), np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(10, 10)))[0]
    frames = np.column_stack([x, x.std() * rng.normal(size=(len(x), 9))]) @ rotation
    X, Y = transfer.pairs(frames)
    layers = [dk.LayerSpec(kernels.RBF(), algebras.Diagonal(4))] * 2
    deep = kernels.RBF().compose(dk.DeepRKHM.from_data(X, layers, num_centers=32, key=KEY))
    fixed = transfer.TransferOperator.from_data(X, kernels.RBF(), num_centers=200, key=KEY)
    learned = transfer.TransferOperator.from_data(X, deep, num_centers=32, key=KEY)
    learned = dk.fit(learned, X, Y, batch_size=256, steps=300, key=KEY).model

    figure, rates = Figure(figsize=(9.5, 4.8), dpi=110, layout="constrained"), []
    panels = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=(3, 1.2))
    grid, shown = np.linspace(-1.1, 1.1, 400), slice(None, None, 8)
    for (top, bottom), name, model in zip(
        panels.T, ("Fixed", "Learned"), (fixed, learned), strict=True
    ):
        fitted = model.condition(X, Y)
        rates.append(1 / np.asarray(fitted.timescales(0.01))[1:])
        for values, rate in zip(
            fitted.eigenfunctions(frames[shown]).real.T[1:], rates[-1], strict=True
        ):
            top.scatter(x[shown], values, 2, alpha=0.6, label=f"rate {rate:.1f}")
        top.set(title=f"{name} kernel", ylim=(-3.2, 4.2))
        top.legend(ncols=3, markerscale=4, loc="upper center", columnspacing=0.8)
        bottom.fill_between(
            grid, datasets.prinz_potential(grid), color="lightgray", edgecolor="gray"
        )
        bottom.set(xlabel="hidden coordinate", ylim=(0, 5))
    panels[0, 0].set(ylabel="eigenfunction")
    panels[1, 0].set(ylabel="potential")
    figure.savefig(path)
    return rates


def main(folder):
    return damped_rotation(Path(folder, "unit_disk.png")), hidden_prinz(Path(folder, "prinz.png"))


if __name__ == "__main__":
    print(main(sys.argv[1] if sys.argv[1:] else "."))
