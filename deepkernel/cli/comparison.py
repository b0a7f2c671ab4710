"""Every variant and seed of a config, and the folder that reports them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..atomic import replacing
from ..datasets import Dataset
from ..training import TrainingDiverged
from . import plots
from .config import RunConfig
from .folder import RunFolder, claimed, trial_files, write_json
from .trial import Trial, run_trial, set_up


def run_experiment(
    configs: dict[str, RunConfig],
    path: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    announce: Callable[[str, dict[str, Any]], None] = lambda variant, metrics: None,
) -> dict[str, Any]:
    """Run the trials, and return what `metrics.json` holds.

    The report is rewritten after each trial. One that diverges is listed under `"failures"`, and
    the others still run.
    """
    resolved = {}
    for name, config in configs.items():  # a bad config is refused before anything is touched
        try:
            data = set_up(config, config.seed)[0].data
        except ValueError as error:
            raise ValueError(f"Variant {name}: {error}" if len(configs) > 1 else error) from error
        resolved[name] = {**config.as_json(), "data_digest": _digest(data)}
    trials: dict[str, list[Trial]] = {}
    summary: dict[str, Any] = {"variants": {}, "failures": []}
    with claimed(path, resolved, resume=resume, overwrite=overwrite) as folder:
        for name, config in configs.items():
            optimizer = config.training.build_optimizer()  # seeds share it, and so a compilation
            for seed in range(config.seed, config.seed + config.seeds):
                files = trial_files(resolved, name, seed)
                try:
                    trial = run_trial(config, optimizer, seed, folder, files)
                except TrainingDiverged as stop:
                    summary["failures"].append(f"{name}, seed {seed}: {stop.reason}")
                else:
                    trial.metrics["model"] = files.model
                    trials.setdefault(name, []).append(trial)
                    announce(name, trial.metrics)
                    summary |= _summarize(trials, configs)
                    _draw(trials, config, folder)
                write_json(folder.claim("metrics.json"), summary)
    return summary


def _digest(data: Dataset) -> str:
    digest = hashlib.sha256()
    for array in (data.X_train, data.y_train, data.X_test, data.y_test):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _summarize(trials: dict[str, list[Trial]], configs: dict[str, RunConfig]) -> dict[str, Any]:
    """Each variant's runs, mean and deviation, with the first variant's means at the top."""
    variants = {}
    for name, runs in trials.items():
        rows = [run.metrics for run in runs]
        shared = [key for key in rows[0] if all(key in row for row in rows)]
        columns = {
            key: np.array([row[key] for row in rows])
            for key in shared
            if key not in ("seed", "data", "model", "pf_unavailable")
        }
        ddof = min(1, len(rows) - 1)
        variants[name] = {
            "mean": {key: column.mean(axis=0).tolist() for key, column in columns.items()},
            "std": {key: column.std(axis=0, ddof=ddof).tolist() for key, column in columns.items()},
            "runs": rows,
            "config": configs[name].as_json(),
        }
    return {**next(iter(variants.values()))["mean"], "variants": variants}


def _draw(trials: dict[str, list[Trial]], config: RunConfig, folder: RunFolder) -> None:
    curves = {name: [run.curves for run in runs] for name, runs in trials.items()}
    is_classification = "test_accuracy" in next(iter(curves.values()))[0]
    error = "error rate" if is_classification else config.report.metric.replace("_", " ") + " loss"
    spectra = {
        name: [run.spectrum for run in runs if run.spectrum is not None]
        for name, runs in trials.items()
    }
    figures = {"training": plots.training_curves(curves, error), "spectrum": plots.spectra(spectra)}
    if config.report.gap_at:
        figures["gap"] = plots.gaps(curves, error, 2 * max(config.report.gap_at))
    for name, figure in figures.items():
        with replacing(folder.claim(f"{name}.png")) as file:
            figure.savefig(file, format="png")
