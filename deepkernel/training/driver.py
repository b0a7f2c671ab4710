"""`fit`: progress, validation, early stopping, callbacks and errors around the pure core."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from ..checks import NumericalError, require_count, require_type
from ..losses import aligned_targets
from ..models import predict
from ..objective import Objective
from .core import State, advance, checked_data, checked_objective, evaluate, init
from .log import Log
from .results import FitResult, Progress, TrainingInterrupted


def fit(
    model: Any,
    X: Any,
    y: Any,
    *,
    key: PRNGKeyArray,
    objective: Callable[..., Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
    batch_size: int | None = None,
    validation: tuple[Any, Any] | None = None,
    metric: Callable[[Array, Array], Any] | None = None,
    patience: int | None = None,
    check_every: int = 50,
    callbacks: Sequence[Callable[[Progress], Any]] = (),
    progress: bool | None = None,
) -> FitResult:
    """Train `model` on `(X, y)`. The same key gives the same result.

    Args:
        key: Shuffles the batches and feeds the objective.
        objective: A function of `(model, batch, key=)` that returns a value, or a value and a dict
            of terms. By default the model's `default_objective`, or else mean squared error.
        optimizer: Any Optax optimizer. By default clipped Adam, with warm-up and cosine decay.
        batch_size: Rows per step; all of them by default.
        validation: Held-out `(X, y)`, scored at the start and at every check.
        metric: The score, a function of `(predictions, targets)` where lower is better. By default
            the objective's loss, without regularizers.
        patience: Stop after this many checks without a better score, and return the best model.
        check_every: Steps per dispatch, and so between checks. It does not change the steps.
        callbacks: Called with a `Progress` at every check. One that returns True stops the run.
        progress: Whether to show a bar; by default, only on a terminal or in a notebook.

    Raises:
        TrainingDiverged: A step was not finite. Its `result` has the last good model.
        TrainingInterrupted: On Ctrl-C. Its `result` has the work so far.
    """
    require_count(steps, "steps")
    require_count(check_every, "check_every")
    if patience is not None:
        require_count(patience, "patience")
    if validation is None and (patience is not None or metric is not None):
        raise ValueError("patience and metric need held-out data: pass validation=(X, y).")
    data = checked_data(X, y, batch_size)
    require_type(callbacks, Sequence, "callbacks", "a list of functions")
    objective = checked_objective(objective, model)
    optimizer = default_optimizer(steps) if optimizer is None else optimizer
    if isinstance(objective, Objective):
        objective.check_data(model, *data)
    elif hasattr(model, "condition"):
        # Refuse wrong shapes, wrong labels and a lack of memory now.
        seen = [np.asarray(part)[: batch_size if validation is None else None] for part in data]
        eqx.filter_eval_shape(lambda: model.condition(*seen))
    score = None if validation is None else _scorer(validation, data, objective, metric, key)
    log = Log(init(model, optimizer, key=key), patience)
    if score is not None and math.isnan(log.validate(score(model))):
        raise NumericalError("The starting model's validation score is NaN. Check the metric.")

    def advance_to(step: int) -> tuple[State, dict[str, np.ndarray]]:
        stride, until = min(check_every, steps), jax.device_put(np.int32(step))
        state, terms = advance(log.state, data, objective, optimizer, batch_size, stride, until)
        return state, jax.device_get(terms)

    reason, hidden = "finished", None if progress is None else not progress
    try:
        with tqdm(total=steps, unit="step", disable=hidden, leave=False) as bar:
            while log.step < steps and reason == "finished":
                metrics = log.record(*advance_to(steps))
                if score is not None:
                    metrics["validation"] = log.validate(score(log.state.model))
                bar.set_postfix(metrics, refresh=False)
                bar.update(log.step - bar.n)
                report = Progress(log.step, log.state.model, metrics)
                if any([callback(report) for callback in callbacks]):  # noqa: C419 (all must run)
                    reason = "callback"
                elif log.is_out_of_patience:
                    reason = "patience"
        # No step has evaluated the last update yet.
        state, terms = advance_to(log.step + 1)
        if not np.isfinite(terms["objective"][0]):
            log.record(state, terms)
    except KeyboardInterrupt:
        raise TrainingInterrupted(
            f"Stopped after step {log.step}.", log.result("interrupted")
        ) from None
    except Exception as error:
        if log.step and not hasattr(error, "result"):
            vars(error)["result"] = log.result("error")
            error.add_note(f"This exception's result holds the {log.step} steps taken so far.")
        raise
    return log.result(reason)


def default_optimizer(steps: int, learning_rate: float = 2e-2) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(warmup_cosine(learning_rate, steps))
    )


def warmup_cosine(peak: float, steps: int) -> optax.Schedule:
    """A linear rise over the first 5% of the steps, then a cosine decay to zero."""
    return optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps)


def _scorer(
    validation: tuple[Any, Any],
    data: tuple[Array, Array],
    objective: Any,
    metric: Any,
    key: PRNGKeyArray,
) -> Callable[[Any], float]:
    require_type(validation, tuple | list, "validation", "a pair (X, y)")
    X, y = checked_data(*validation, None, prefix="validation ")
    if metric is None and isinstance(objective, Objective):
        metric = objective.loss

    def score(model: Any) -> float:
        try:
            if hasattr(model, "condition"):  # a closed-form model predicts once it has seen data
                posterior = model.condition(*data)
                if metric is None:
                    return float(posterior.loss(X, y))
                is_classifier = hasattr(posterior, "predict_proba")  # a metric takes logits
                outputs = (
                    jnp.log(posterior.predict_proba(X)) if is_classifier else posterior.predict(X)
                )
            elif metric is None:
                return float(eqx.filter_jit(evaluate)(objective, model, (X, y), key)[0])
            else:
                outputs = predict(model, X)
            return float(metric(outputs, aligned_targets(outputs, y)))
        except NumericalError:
            return math.nan  # if the model is at fault, the next step says so and keeps the work

    return score
