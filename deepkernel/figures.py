"""Small figures that objects draw of themselves. Matplotlib is imported when the first is drawn."""

import importlib
from typing import Any

import numpy as np


def axes_or_new(axes: Any, size: tuple[float, float] = (5.5, 3.6)) -> Any:
    if axes is not None:
        return axes
    pyplot = importlib.import_module("matplotlib.pyplot")
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def singular_values(values: Any, axes: Any, **style: Any) -> Any:
    axes = axes_or_new(axes)
    axes.plot(np.arange(1, len(values) + 1), np.asarray(values), **{"marker": "."} | style)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set(xlabel="index", ylabel="singular value", yscale="log")
    return axes


def unit_disk(eigenvalues: Any, axes: Any, **style: Any) -> Any:
    axes, values = axes_or_new(axes, (4.2, 4.0)), np.asarray(eigenvalues)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    axes.plot(np.real(circle), np.imag(circle), color="gray", linewidth=0.8)
    axes.scatter(np.real(values), np.imag(values), **{"zorder": 2} | style)
    axes.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    return axes


def history(terms: dict[str, np.ndarray], validation: dict[str, np.ndarray], axes: Any) -> Any:
    axes, shown = axes_or_new(axes), {name: row for name, row in terms.items() if row.ndim == 1}
    if set(shown) == {"loss", "objective"} and np.array_equal(shown["loss"], shown["objective"]):
        del shown["objective"]
    for name, values in shown.items():
        axes.plot(values, linewidth=0.8, label=name)
    if validation:
        axes.plot(validation["step"], validation["value"], "k.-", label="validation")
    low, high = axes.dataLim.intervaly
    axes.set(xlabel="step", yscale="log" if 0 < 20 * low < high else "linear")
    axes.legend()
    return axes


def band(x: Any, mean: Any, variance: Any, axes: Any, **style: Any) -> Any:
    """A line for each output, in its 95% interval."""
    axes, order = axes_or_new(axes), np.argsort(x := np.asarray(x).ravel())
    means, variances = (np.asarray(A).reshape(len(x), -1)[order].T for A in (mean, variance))
    for mean, width in zip(means, 1.96 * np.sqrt(variances), strict=True):
        (line,) = axes.plot(x[order], mean, **style)
        axes.fill_between(
            x[order], mean - width, mean + width, color=line.get_color(), alpha=0.2, lw=0
        )
    return axes
