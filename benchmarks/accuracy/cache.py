"""Scores that are kept in a file, so that a run measures only what is missing there."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import joblib

OURS = "deepkernel"


def cached_scores(measure, cases, rerun, cache):
    """`cases` has the `(name, split)` pairs for each method, and `measure` takes all three."""
    results = json.loads(cache.read_text()) if cache.exists() else {}
    for method, pairs in cases.items():
        # A new process for each of our fits, so that every one pays for its compilation.
        context, tasks = multiprocessing.get_context("spawn"), 1 if method == OURS else None
        with ProcessPoolExecutor(1, context, max_tasks_per_child=tasks) as pool:
            for name, split in pairs:
                if (key := f"{method}/{name}/{split}") in results and method not in rerun:
                    continue
                try:
                    scores = pool.submit(measure, method, name, split).result()
                except ModuleNotFoundError as error:
                    print(f"{method} is skipped: {error}")
                    break
                results[key] = {**scores, "cores": joblib.cpu_count()}
                print(key, {k: round(v, 4) for k, v in scores.items()}, flush=True)
                cache.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    return results
