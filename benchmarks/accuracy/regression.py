"""The default regressor beside its peers, on seven UCI sets.

Results are cached in the device's folder in benchmarks/results. A run fits what is missing there,
and the methods named by --rerun, and writes the tables to accuracy.md beside the cache.
"""

import functools
import importlib
from pathlib import Path

import numpy as np

from ..timing import fresh
from ..uci import LARGE, SMALL, load_split, score
from .cache import OURS, cached_scores

METHODS = {
    OURS: "accuracy.regression.ours",
    "CatBoost": "peers.table_models.catboost",
    "RealMLP": "peers.table_models.realmlp",
    "DKL": "peers.gpytorch_models.dkl",
    "DKL, shorter": "peers.gpytorch_models.dkl",
    "exact GP": "peers.gpytorch_models.exact_gp",
    "LightGBM": "peers.point_models.lightgbm",
    "MLP": "peers.point_models.mlp",
    "xRFM": "peers.point_models.xrfm",
    "SVGP": "peers.gpytorch_models.svgp",
    "deep GP": "peers.gpytorch_models.deep_gp",
}
# On small and on large sets. DKL overfits some sets as it goes on, so it gets two budgets.
SECONDS = {"DKL": (10, 60), "DKL, shorter": (3, 30), "SVGP": (10, 30), "deep GP": (10, 30)}


def ours(X, y):
    from deepkernel.estimators import DeepRKHMRegressor

    model = DeepRKHMRegressor(random_state=0).fit(X, y)
    return lambda X: model.predict(X, return_std=True)


def is_too_slow(method, name, split):
    if method == "xRFM":  # minutes at 15,000 rows
        return name in ("kin40k", "protein") or (name in LARGE and split > 0)
    return method == "exact GP" and name in LARGE


def measure(folder, method, name, split):
    module, function = METHODS[method].rsplit(".", 1)
    fit = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    budget = [SECONDS[method][name in LARGE]] if method in SECONDS else []
    return score(lambda X, y: fit(X, y, *budget), *load_split(folder, name, split))


def table(results, splits, key, digits, mark_lowest=True):
    """Means over the splits. An asterisk marks a mean over fewer of them."""
    columns = []
    for name in SMALL + LARGE:
        runs = {m: [results.get(f"{m}/{name}/{s}", {}) for s in splits] for m in METHODS}
        values = {m: [run[key] for run in runs[m] if key in run] for m in METHODS}
        means = {m: np.mean(found) for m, found in values.items() if found}
        cells = {}
        for method, mean in means.items():
            bold = "**" if mark_lowest and mean == min(means.values()) else ""
            partial = r"\*" if len(values[method]) < len(splits) else ""
            cells[method] = f"{bold}{mean:.{digits}f}{bold}{partial}"
        columns.append(cells)
    rows = [[m, *(cells.get(m, "") for cells in columns)] for m in METHODS]
    rows = [[key, *SMALL, *LARGE], ["---"] * 8, *(row for row in rows if any(row[1:]))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(
    uci: Path,
    method: list[str] | None = None,
    rerun: list[str] | None = None,
    split: list[int] | None = None,
    cache: Path | None = None,
):
    if unknown := {*(method or ()), *(rerun or ())} - set(METHODS):
        raise SystemExit(f"There is no method {unknown.pop()!r}. They are {', '.join(METHODS)}.")
    cache, splits = cache or fresh("timing.results_folder") / "accuracy.json", split or [0, 1, 2]
    pairs = [(name, split) for name in SMALL + LARGE for split in splits]
    cases = {m: [pair for pair in pairs if not is_too_slow(m, *pair)] for m in method or METHODS}
    results = cached_scores(functools.partial(measure, uci), cases, rerun or [OURS], cache)
    layout = ("rmse", 4), ("nll", 2), ("coverage", 3, False), ("seconds", 0, False)
    tables = "\n".join(table(results, splits, *columns) for columns in layout)
    cache.with_suffix(".md").write_text(tables)
    print(tables)
