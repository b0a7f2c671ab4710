"""One seed of one variant."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from ..checks import NumericalError
from ..config import RunConfig
from ..parameters import partition
from ..serialization import save
from ..training import Progress, TrainingDiverged, TrainingInterrupted, fit
from .diagnostics import diagnose
from .task import Task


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
    return task, model, task.encoded(task.data.X_train, task.data.y_train, model), fit_key


def run_trial(
    config: RunConfig, optimizer: optax.GradientTransformation, seed: int, model_path: Path
) -> Trial:
    """Train, save and measure. Test rows are scored along the way, and steer nothing."""
    started, training, report = time.perf_counter(), config.training, config.report
    task, model, (X, y), fit_key = set_up(config, seed)
    checks: list[dict[str, float]] = []

    def score(progress: Progress) -> None:
        with suppress(NumericalError):  # the next step reports it, and keeps the last good model
            checks.append({"step": progress.step, **task.scores(progress.model, report.metric)})

    score(Progress(0, model, {}))
    try:
        result = fit(
            model,
            X,
            y,
            key=fit_key,
            objective=config.objective.build(task.data.is_classification),
            optimizer=optimizer,
            steps=training.steps,
            batch_size=training.batch_size,
            validation=task.validation and task.encoded(*task.validation, model),
            patience=training.patience,
            check_every=training.check_every,
            callbacks=[score],
        )
    except (TrainingDiverged, TrainingInterrupted) as stop:
        kept = model_path.with_suffix(".partial.safetensors")
        save(kept, task.predictor(stop.result.model))
        stop.reason += f" The last good model is in {kept}."
        raise
    save(model_path, task.predictor(result.model))

    rows = np.random.default_rng(seed).permutation(len(X))[: report.pf_samples]
    norms, spectrum = diagnose(result.model, X[rows], report.pf_ridge)
    trainable = jax.tree.leaves(partition(result.model)[0])
    curves = {name: np.array([check[name] for check in checks]) for name in checks[0]}
    matched = {f"gap_at_{level:g}": _gap_at(level, curves) for level in report.gap_at}
    metrics = {
        "seed": seed,
        **task.scores(result.model, report.metric),
        **{name: gap for name, gap in matched.items() if gap is not None},
        **norms,
        "parameters": sum(leaf.size for leaf in trainable),
        "steps": int(result.state.step),
        "seconds": time.perf_counter() - started,
    }
    return Trial(metrics, curves, spectrum)


def _gap_at(level: float, curves: dict[str, np.ndarray]) -> float | None:
    """The gap where the training error first falls to `level`, if it does between two checks."""
    errors, gaps = curves["train_error"], curves["gap"]
    after = int(np.argmax(errors <= level))
    if after == 0:
        return None
    pair = [after, after - 1]
    return float(np.interp(level, errors[pair], gaps[pair]))
