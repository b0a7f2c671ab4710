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
