"""Every variant and seed of a config, and the folder that reports them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import plots
from ..config import RunConfig
from .trial import Trial, run_trial

_OUTPUTS = (
    "metrics.json",
    "model*.safetensors",
    "models",
    "training.png",
    "spectrum.png",
    "gap.png",
)


def run_experiment(
    configs: dict[str, RunConfig],
    folder: Path,
    *,
    seeds: int | None = None,
    overwrite: bool = False,
    announce: Callable[[str, dict[str, Any]], None] = lambda variant, metrics: None,
) -> dict[str, Any]:
    """Run the trials, and return what `metrics.json` holds.

    The report is rewritten after each trial, so a later failure loses none of them.
    """
    if not overwrite and any(any(folder.glob(pattern)) for pattern in _OUTPUTS):
        raise FileExistsError(f"{folder} holds an earlier run. Use another --out, or --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    trials: dict[str, list[Trial]] = {}
    summary: dict[str, Any] = {}
    for name, config in configs.items():
        optimizer = config.training.build_optimizer()  # shared, so that seeds share a compilation
        for seed in range(config.seed, config.seed + (seeds or config.seeds)):
            path = folder / (
                f"models/{name}-seed{seed}.safetensors" if trials else "model.safetensors"
            )
            trial = run_trial(config, optimizer, seed, path)
            if not trials:  # only now is there something to replace the earlier run with
                for stale in [*folder.glob("models/*-seed*.safetensors"), *folder.glob("gap.png")]:
                    stale.unlink()
            trials.setdefault(name, []).append(trial)
            announce(name, trial.metrics)
            summary = _summarize(trials, configs)
            (folder / "metrics.json").write_text(json.dumps(summary, indent=2) + "\n")
            _draw(trials, config, folder)
    return summary


def _summarize(trials: dict[str, list[Trial]], configs: dict[str, RunConfig]) -> dict[str, Any]:
    """Each variant's runs, mean and deviation, with the first variant's means at the top."""
    variants = {}
    for name, runs in trials.items():
        rows = [run.metrics for run in runs]
        shared = [key for key in rows[0] if all(key in row for row in rows)]
        columns = {
            key: np.array([row[key] for row in rows])
            for key in shared
            if key not in ("seed", "pf_unavailable")
        }
        ddof = min(1, len(rows) - 1)
        variants[name] = {
            "mean": {key: column.mean(axis=0).tolist() for key, column in columns.items()},
            "std": {key: column.std(axis=0, ddof=ddof).tolist() for key, column in columns.items()},
            "runs": rows,
            "config": configs[name].model_dump(
                mode="json", exclude_none=True, exclude={"variants"}
            ),
        }
    return {**next(iter(variants.values()))["mean"], "variants": variants}


def _draw(trials: dict[str, list[Trial]], config: RunConfig, folder: Path) -> None:
    curves = {name: [run.curves for run in runs] for name, runs in trials.items()}
    is_classification = "test_accuracy" in next(iter(curves.values()))[0]
    error = "error rate" if is_classification else config.report.metric.replace("_", " ") + " loss"
    plots.training_curves(curves, error).savefig(folder / "training.png")
    if config.report.gap_at:
        plots.gaps(curves, error).savefig(folder / "gap.png")
    spectra = {
        name: [run.spectrum for run in runs if run.spectrum is not None]
        for name, runs in trials.items()
    }
    plots.spectra(spectra).savefig(folder / "spectrum.png")
