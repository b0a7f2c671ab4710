"""The default estimators beside CatBoost and RealMLP, on ten tables as users have them.

Results are cached in the device's folder in benchmarks/results. A run fits what is missing there,
and the methods named by --rerun.
"""

import functools
from pathlib import Path

import numpy as np

from ..tables import NAMES, load_split, score
from ..timing import fresh
from .cache import OURS, cached_scores

PEERS = "CatBoost", "RealMLP"


def ours(X, y, classify):
    from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor

    model = (DeepRKHMClassifier if classify else DeepRKHMRegressor)().fit(X, y)
    return model.predict_proba if classify else model.predict


def measure(folder, method, name, split):
    from ..peers import table_models

    fit = ours if method == OURS else getattr(table_models, method.lower())
    return score(fit, name, *load_split(folder, name, split))


def main(
    folder: Path,
    rerun: list[str] | None = None,
    name: list[str] | None = None,
    split: list[int] | None = None,
    cache: Path | None = None,
):
    names, splits, methods = name or NAMES, split or [0, 1, 2], (OURS, *PEERS)
    cases = dict.fromkeys(methods, [(name, split) for name in names for split in splits])
    cache = cache or fresh("timing.results_folder") / "tables.json"
    results = cached_scores(functools.partial(measure, folder), cases, rerun or [OURS], cache)
    print(f"| Table | {' | '.join(methods)} | Over the better peer | CPU seconds |")
    print("|---" * 6 + "|")
    ratios = []
    for table in names:
        losses, seconds = (
            [np.mean([results[f"{m}/{table}/{s}"][key] for s in splits]) for m in methods]
            for key in ("loss", "cpu_seconds")
        )
        ratios.append(losses[0] / min(losses[1:]))
        cells = [f"**{x:.4f}**" if x == min(losses) else f"{x:.4f}" for x in losses]
        times = "; ".join(f"{x:.0f}" for x in seconds)
        print(f"| {table} | {' | '.join(cells)} | {ratios[-1]:.3f} | {times} |")
    print(f"Geometric mean {np.exp(np.mean(np.log(ratios))):.3f}")
