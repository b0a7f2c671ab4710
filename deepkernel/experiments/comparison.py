"""Every variant and seed of a config, and the folder that reports them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import plots
from ..config import RunConfig
from ..training import TrainingDiverged
from .trial import Trial, run_trial, set_up

_OUTPUTS = (
    "metrics.json",
    "model*.safetensors",
    "models/*-seed*.safetensors",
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

    The report is rewritten after each trial. One that diverges is listed under `"failures"`, and
    the others still run.
    """
    stale = {path for pattern in _OUTPUTS for path in folder.glob(pattern)}
    if stale and not overwrite:
        raise FileExistsError(
            f"{folder} holds an earlier run. Use another --out, or --overwrite to delete all of it."
        )
    for name, config in list(configs.items())[1:]:  # refuse a late variant before any training
        try:
            set_up(config, config.seed)
        except ValueError as error:
            raise ValueError(f"Variant {name}: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    trials: dict[str, list[Trial]] = {}
    failures: list[str] = []
    for name, config in configs.items():
        optimizer = config.training.build_optimizer()  # shared, so that seeds share a compilation
        for seed in range(config.seed, config.seed + (seeds or config.seeds)):
            is_first = not trials and not failures
            path = folder / ("model" if is_first else f"models/{name}-seed{seed}")
            try:
                trial = run_trial(config, optimizer, seed, path.with_suffix(".safetensors"))
            except TrainingDiverged as stop:
                failures.append(f"{name}, seed {seed}: {stop.reason}")
                stale.discard(path.with_suffix(".partial.safetensors"))
            else:
                stale.discard(path.with_suffix(".safetensors"))
                trial.metrics["model"] = f"{path.relative_to(folder).as_posix()}.safetensors"
                trials.setdefault(name, []).append(trial)
                announce(name, trial.metrics)
            if trials:  # only now is there something to replace the earlier run with
                while stale:
                    stale.pop().unlink()
                summary = {**_summarize(trials, configs), "failures": failures}
                (folder / "metrics.json").write_text(json.dumps(summary, indent=2) + "\n")
                _draw(trials, config, folder)
    return {**(_summarize(trials, configs) if trials else {"variants": {}}), "failures": failures}


def _summarize(trials: dict[str, list[Trial]], configs: dict[str, RunConfig]) -> dict[str, Any]:
    """Each variant's runs, mean and deviation, with the first variant's means at the top."""
    variants = {}
    for name, runs in trials.items():
        rows = [run.metrics for run in runs]
        shared = [key for key in rows[0] if all(key in row for row in rows)]
        columns = {
            key: np.array([row[key] for row in rows])
            for key in shared
            if key not in ("seed", "model", "pf_unavailable")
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
        plots.gaps(curves, error, 2 * max(config.report.gap_at)).savefig(folder / "gap.png")
    spectra = {
        name: [run.spectrum for run in runs if run.spectrum is not None]
        for name, runs in trials.items()
    }
    plots.spectra(spectra).savefig(folder / "spectrum.png")
