"""Figures. Each line is a mean over seeds, in a band from the lowest seed to the highest."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Curves = Mapping[str, np.ndarray]


def training_curves(variants: Mapping[str, Sequence[Curves]], error: str) -> Figure:
    """Training error, test error and their gap, by step."""
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    panels = {
        "train_error": f"Training {error}",
        "test_error": f"Test {error}",
        "gap": "Test − training",
    }
    for axes, (key, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, runs in variants.items():
            steps = min((run["step"] for run in runs), key=len)  # early stopping differs by seed
            _band(axes, steps, [run[key][: len(steps)] for run in runs], name)
        axes.set(title=title, xlabel="step")
        _fit_scale(axes)
    figure.axes[0].legend()
    return figure


def gaps(variants: Mapping[str, Sequence[Curves]], error: str, highest: float) -> Figure:
    """The gap against training error, so that variants can be compared at an equal fit."""
    figure = Figure(figsize=(5.5, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, runs in variants.items():
        best_so_far = [np.minimum.accumulate(run["train_error"]) for run in runs]
        low, high = max(e[-1] for e in best_so_far), min(highest, *(e[0] for e in best_so_far))
        # Only where every seed has been; an empty line keeps the colors of the other figures.
        levels = np.geomspace(max(low, 1e-3 * high), high, 200) if low < high else np.zeros(0)
        gaps = [
            np.interp(levels, e[::-1], run["gap"][::-1])
            for e, run in zip(best_so_far, runs, strict=True)
        ]
        _band(axes, levels, gaps, name)
    axes.set(xlabel=f"training {error}", ylabel="test − training", xscale="log")
    axes.invert_xaxis()
    axes.legend()
    return figure


def spectra(variants: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """Eigenvalues of the last layer's Gram matrix."""
    figure = Figure(figsize=(5.5, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, runs in variants.items():
        if runs:
            _band(axes, np.arange(1, len(runs[0]) + 1), runs, name)
        else:
            axes.plot([], [])  # keeps the colors of the other figures
    axes.set(title="Spectrum of the last layer's Gram matrix", xlabel="rank", ylabel="eigenvalue")
    if any(variants.values()):
        axes.set(xscale="log", yscale="log")
        axes.legend()
    return figure


def _fit_scale(axes: Axes) -> None:
    """Keep the end of training legible beside a start that is orders of magnitude away."""
    low, high = axes.dataLim.intervaly
    settled = min(np.abs(np.asarray(line.get_ydata())[-1]) for line in axes.lines)
    if 0 < 20 * low < high:
        axes.set_yscale("log")
    elif 0 < 100 * settled < max(high, -low):
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(settled)))


def _band(axes: Axes, x: np.ndarray, runs: Sequence[np.ndarray], name: str) -> None:
    values = np.array(runs)
    label = name if len(values) == 1 else f"{name} ({len(values)} seeds)"
    (line,) = axes.plot(x, values.mean(axis=0), label=label, marker="o" if len(x) == 1 else None)
    axes.fill_between(
        x, values.min(axis=0), values.max(axis=0), color=line.get_color(), alpha=0.18, lw=0
    )
    axes.grid(True, alpha=0.3)
