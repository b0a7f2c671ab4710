"""The Rademacher bound against Monte Carlo, as the output matrices grow."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from deepkernel import bounds, kernels

SIZES = np.array([2, 4, 8, 16, 32, 64])
SAMPLES, DRAWS = 100, 200


def monte_carlo(gram, columns, rng):
    """Over the unit ball, the supremum for given signs σ is `tr(σᵀKσ)^½ / n`."""
    draws = (rng.choice([-1.0, 1.0], size=(len(gram), columns)) for _ in range(DRAWS))
    return np.mean([np.sqrt(np.sum(signs * (gram @ signs))) for signs in draws]) / len(gram)


def main(figure_path: Path):
    rng = np.random.default_rng(0)
    gram = np.asarray(kernels.RBF(2.0).gram(rng.normal(size=(SAMPLES, 5))), float)
    figure = Figure(figsize=(5.5, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    print("| Space | Monte Carlo over bound | Exponent of d, Monte Carlo | Of the bound |")
    print("|---|---|---|---|")
    for name, columns in {"RKHM": SIZES, "vvRKHS": SIZES**2}.items():
        traces = columns * np.trace(gram)
        bound = np.asarray(
            bounds.rademacher_bound(pf_norm=1, last_norm=1, input_trace=traces, n=SAMPLES)
        )
        measured = np.array([monte_carlo(gram, count, rng) for count in columns])
        slopes = [np.polyfit(np.log(SIZES), np.log(values), 1)[0] for values in (measured, bound)]
        ratios = measured / bound
        print(
            f"| {name} | {ratios.min():.3f} to {ratios.max():.3f} "
            f"| {slopes[0]:.2f} | {slopes[1]:.2f} |"
        )
        (line,) = axes.loglog(SIZES, bound, label=f"{name}, bound")
        axes.plot(SIZES, measured, "o", color=line.get_color(), label=f"{name}, Monte Carlo")
    axes.set_xticks(SIZES, SIZES)
    axes.set_xticks([], minor=True)
    axes.set(xlabel="d, for d×d outputs", ylabel="Rademacher complexity of the unit ball")
    axes.legend()
    figure.savefig(figure_path)
