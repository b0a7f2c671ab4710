"""One seed of one variant."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ..checks import NumericalError
from ..parameters import partition
from ..serialization import save
from ..training import Progress, TrainingDiverged, TrainingInterrupted, fit
from .config.run import FIT_KEYS, RunConfig
from .diagnostics import diagnose
from .folder import RunFolder, TrialFiles, write_json
from .task import Task

_WATCHED_ROWS = 4096  # at each check; scoring more would take longer than the steps between


@dataclass(frozen=True)
class Trial:
    metrics: dict[str, Any]
    curves: dict[str, np.ndarray]  # "step", and the scores at each check
    spectrum: np.ndarray | None


def set_up(config: RunConfig, seed: int) -> tuple[Task, Any, tuple[np.ndarray, np.ndarray], Any]:
    """The task, the starting model, its training data and the key to train with."""
    task = Task.load(config, seed)
    model_key, fit_key = jax.random.split(jax.random.key(seed))
    model = config.model.build(task.inputs.apply(task.data.X_train), task.output_size, model_key)
    config.objective.build(task.data.is_classification)  # refuses a loss that does not suit it
    return task, model, task.encoded(task.data.X_train, task.data.y_train, model), fit_key


def run_trial(
    config: RunConfig,
    optimizer: optax.GradientTransformation,
    seed: int,
    folder: RunFolder,
    files: TrialFiles,
) -> Trial:
    """Train, save and measure, or do what is left of that after an earlier start."""
    notes_path = folder.claim(files.notes)
    notes: dict[str, Any] = {"checks": {}, "seconds": 0.0}
    if notes_path.exists():
        notes = json.loads(notes_path.read_text(encoding="utf-8"))
    if "metrics" not in notes or not folder.owns(files.model):
        notes |= _train(config, optimizer, seed, folder, files, notes)
        write_json(notes_path, notes)
    folder.remove(files.checkpoint, files.partial)
    spectrum = notes["spectrum"] and np.array(notes["spectrum"])
    return Trial(notes["metrics"], _curves(notes["checks"]), spectrum)


def _train(
    config: RunConfig,
    optimizer: optax.GradientTransformation,
    seed: int,
    folder: RunFolder,
    files: TrialFiles,
    notes: dict[str, Any],
) -> dict[str, Any]:
    """Test rows are scored along the way, and steer nothing."""
    training, report = config.training, config.report
    started = time.perf_counter() - notes["seconds"]
    task, model, (X, y), fit_key = set_up(config, seed)
    checks, notes_path = dict(notes["checks"]), folder.claim(files.notes)
    watched = task.sampled(_WATCHED_ROWS)

    def score(progress: Progress) -> None:
        with suppress(NumericalError):  # the next step reports it, and keeps the last good model
            checks[str(progress.step)] = watched.scores(progress.model, report.metric)
        write_json(notes_path, {"checks": checks, "seconds": time.perf_counter() - started})

    score(Progress(0, model, {}))
    try:
        result = fit(
            model,
            X,
            y,
            key=fit_key,
            objective=config.objective.build(task.data.is_classification),
            optimizer=optimizer,
            validation=task.validation and task.encoded(*task.validation, model),
            callbacks=[score],
            checkpoint=folder.claim(files.checkpoint),
            **training.model_dump(include=set(FIT_KEYS.split())),
        )
    except (TrainingDiverged, TrainingInterrupted) as stop:
        kept = folder.claim(files.partial)
        save(kept, task.predictor(stop.result.model))
        stop.reason += f" The last good model is in {kept}."
        raise
    save(folder.claim(files.model), task.predictor(result.model))

    rows = np.random.default_rng(seed).permutation(len(X))[: report.pf_samples]
    norms, spectrum = diagnose(result.model, X[rows], report.pf_ridge)
    trainable = jax.tree.leaves(partition(result.model)[0])
    matched = {f"gap_at_{level:g}": _gap_at(level, _curves(checks)) for level in report.gap_at}
    metrics = {
        "seed": seed,
        "data": task.description,
        **task.scores(result.model, report.metric),
        **{name: gap for name, gap in matched.items() if gap is not None},
        **norms,
        "parameters": sum(leaf.size for leaf in trainable),
        "steps": int(result.state.step),
        "seconds": time.perf_counter() - started,
    }
    eigenvalues = None if spectrum is None else spectrum.tolist()
    return {"checks": checks, "metrics": metrics, "spectrum": eigenvalues}


def _curves(checks: dict[str, dict[str, float]]) -> dict[str, np.ndarray]:
    rows = [{"step": int(step), **scores} for step, scores in checks.items()]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _gap_at(level: float, curves: dict[str, np.ndarray]) -> float | None:
    """The gap where the training error first falls to `level`, if it does between two checks."""
    errors, gaps = curves["train_error"], curves["gap"]
    after = int(np.argmax(errors <= level))
    if after == 0:
        return None
    pair = [after, after - 1]
    return float(np.interp(level, errors[pair], gaps[pair]))
