"""The default regressor beside its peers, on seven UCI sets.

Results are cached in the device's folder in benchmarks/results. A run fits what is missing there,
and the methods named by --rerun, and writes the tables to accuracy.md beside the cache.
"""

import importlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np

from ..timing import fresh
from ..uci import LARGE, SMALL, load_split, score

OURS = "deepkernel"
METHODS = {
    OURS: "accuracy.regression.ours",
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


def measure(method, folder, name, split):
    module, function = METHODS[method].rsplit(".", 1)
    fit = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    budget = [SECONDS[method][name in LARGE]] if method in SECONDS else []
    scores = score(lambda X, y: fit(X, y, *budget), *load_split(folder, name, split))
    return {**scores, "cores": joblib.cpu_count()}


def run(folder, methods, rerun, splits, cache):
    results = json.loads(cache.read_text()) if cache.exists() else {}
    for method in methods:
        cases = [
            (name, split)
            for name in SMALL + LARGE
            for split in splits
            if not is_too_slow(method, name, split)
            and (method in rerun or f"{method}/{name}/{split}" not in results)
        ]
        # A new process for each of our fits, so that every one pays for its compilation.
        context, tasks = multiprocessing.get_context("spawn"), 1 if method == OURS else None
        with ProcessPoolExecutor(1, context, max_tasks_per_child=tasks) as pool:
            for name, split in cases:
                try:
                    scores = pool.submit(measure, method, folder, name, split).result()
                except ModuleNotFoundError as error:
                    print(f"{method} is skipped: {error}")
                    break
                results[f"{method}/{name}/{split}"] = scores
                print(method, name, split, {k: round(v, 4) for k, v in scores.items()}, flush=True)
                cache.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    return results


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
    results = run(uci, method or METHODS, rerun or [OURS], splits, cache)
    layout = ("rmse", 4), ("nll", 2), ("coverage", 3, False), ("seconds", 0, False)
    tables = "\n".join(table(results, splits, *columns) for columns in layout)
    cache.with_suffix(".md").write_text(tables)
    print(tables)
