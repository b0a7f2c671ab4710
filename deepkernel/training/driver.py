"""`fit`: progress, validation, early stopping, callbacks and errors around the pure core."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from .. import devices
from ..checks import NumericalError, require_count, require_key, require_type
from ..objective import Objective, require_keywords
from ..protocol import Model, as_model
from .batches import Feed
from .checkpoints import Checkpoint
from .core import checked_objective, init, require_model, require_untraced
from .dispatch import Dispatcher
from .goal import Goal
from .log import Log
from .optimizers import LEARNING_RATE, default_optimizer
from .progress import progress_bar
from .results import FitResult, Progress, TrainingInterrupted
from .rows import Rows, with_weightless_rows
from .validation import EarlyStopping, scorer

_ROWS_FOR_SHAPES = 1024
_MOST_PADDED = 8192  # rows; beyond, steps on the padding would cost more than compiling


def fit(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    key: PRNGKeyArray,
    objective: Callable[..., Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
    batch_size: int | None = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    validation: tuple[Any, ...] | None = None,
    metric: Callable[[Array, Array], Any] | None = None,
    patience: int | None = None,
    check_every: int = 50,
    callbacks: Sequence[Callable[[Progress], Any]] = (),
    progress: bool | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
) -> FitResult:
    """Train `model` on `(X, y)`. The same key gives the same result.

    Args:
        X, y: Arrays, which may be memory-mapped. Without `y`, an iterable of `(X, y)` batches.
        key: Shuffles the batches and feeds the objective.
        objective: A function of `(model, batch, key=)` that returns a value, or a value and a dict
            of terms. By default the model's `default_objective`, or else mean squared error.
        optimizer: Any Optax optimizer. By default clipped Adam, with warm-up and cosine decay.
        batch_size: Rows per step; all of them by default.
        sample_weight: One for each row. Batches are drawn in proportion to them, and with no
            `batch_size` the loss gets them as `weights=`.
        extras: Further arrays with an entry for each row, which the loss gets by their names.
        validation: Held-out `(X, y)`, scored at the start and at every check. A third entry holds
            their weights, or a dict of their extras.
        metric: The score, a function of `(predictions, targets)` where lower is better. By default
            the objective's loss, without regularizers.
        patience: Stop after this many checks without a better score, and return the best model.
        check_every: Steps between checks. It does not change the steps.
        callbacks: Called with a `Progress` at every check. One that returns a boolean true
            stops the run, and any other value is ignored.
        progress: Whether to show a bar; by default, only on a terminal or in a notebook.
        mesh: Devices that share each batch's rows. Every process passes the same arguments.
        checkpoint: A file that keeps the run. If it exists, the run goes on from it.
        checkpoint_seconds: The least time between two writes of that file.

    Raises:
        TrainingDiverged: A step was not finite. Its `result` has the last good model.
        TrainingInterrupted: On Ctrl-C. Its `result` has the work so far.
    """
    steps, check_every = require_count(steps, "steps"), require_count(check_every, "check_every")
    patience = None if patience is None else require_count(patience, "patience")
    if validation is None and (patience is not None or metric is not None):
        raise ValueError("patience and metric need held-out data: pass validation=(X, y).")
    require_type(callbacks, Sequence, "callbacks", "a list of functions")
    require_model(model)
    require_key(key)
    require_untraced((model, None if y is None else (X, y), key, objective, validation))
    require_untraced((sample_weight, extras))
    is_default, objective = objective is None, checked_objective(objective, model)
    check = functools.partial(_check_rows, model, objective, key)
    pad = functools.partial(_padded, model, objective)
    feed = Feed(X, y, batch_size, devices.row_mesh(mesh), check, pad, sample_weight, extras)
    if is_default and feed.batch_size is not None:
        as_model(model)._check_minibatches()
    goal = Goal.of(objective, model, len(feed.rows.X) if feed.stream is None else None, steps)
    if conditions_on_data := as_model(model).conditions_on_data:
        _check_conditioning(model, feed, validates=validation is not None)
    if optimizer is None:
        optimizer = default_optimizer(steps, as_model(model)._learning_rate(steps) or LEARNING_RATE)
    score = None if validation is None else scorer(validation, feed.rows, objective, metric, key)
    start = init(model, optimizer, key=key)
    require_untraced(start)
    log = Log(start, EarlyStopping(start), patience)
    if score is not None:
        log = log.validated(score(model))
        if math.isnan(log.stopping.scores[0]):
            raise NumericalError("The starting model's validation score is NaN. Check the metric.")
    dispatcher = Dispatcher(feed, goal, optimizer, check_every, steps)
    file = None
    if checkpoint is not None:
        file = Checkpoint(checkpoint, checkpoint_seconds, log, dispatcher, steps, validation, score)
        log = file.resume()
    bar = progress_bar(log.step, steps, progress)
    # A closed form spends its time in LAPACK, which then gains from its threads.
    with bar, nullcontext() if conditions_on_data else devices.undivided_cores():

        def show(report: Progress) -> None:
            bar.set_postfix(report.metrics, refresh=False)
            bar.update(report.step - bar.n)

        return _train(log, dispatcher, steps, score, [show, *callbacks], file)


def _train(
    log: Log,
    dispatcher: Dispatcher,
    steps: int,
    score: Callable[[Any], float] | None,
    callbacks: Sequence[Callable[[Progress], Any]],
    file: Checkpoint | None,
) -> FitResult:
    if log.stop_reason is not None:
        return log.result(log.stop_reason)
    checked = log  # as of the last check that ran to its end
    try:
        for outcome in dispatcher.outcomes(log.state, steps):
            log = log.recorded(*outcome)
            if log.step % dispatcher.check_every and log.step < steps:
                continue
            recent = log.history(len(checked.chunks))
            metrics = {name: float(row.mean()) for name, row in recent.items()}
            model = log.state.model
            if score is not None:
                log = log.validated(score(model))
                metrics["validation"] = log.stopping.scores[log.step]
            report = Progress(log.step, model, metrics)
            asked = any([_is_true(callback(report)) for callback in callbacks])  # noqa: C419 (all must run)
            if asked or log.is_out_of_patience or log.step == steps:
                reason = "patience" if log.is_out_of_patience else "finished"
                state, terms = dispatcher.one_more(log.state)  # none has tried the last update
                if not np.isfinite(terms["objective"][0]):
                    log.recorded(state, terms)
                log = dataclasses.replace(log, stop_reason="callback" if asked else reason)
            checked = log
            if file is not None and (file.is_due or log.stop_reason):
                file.write(log)
            if log.stop_reason:
                break
    except (Exception, KeyboardInterrupt) as error:
        if file is not None:
            with suppress(OSError):  # the earlier file is whole, and `result` has the work
                file.write(checked)
        if isinstance(error, KeyboardInterrupt):
            message = f"Stopped after step {log.step}."
            raise TrainingInterrupted(message, log.result("interrupted")) from None
        if log.step and not hasattr(error, "result"):
            vars(error)["result"] = log.result("error")
            error.add_note(f"This exception's result holds the {log.step} steps taken so far.")
        raise
    return log.result(log.stop_reason or "finished")


def _is_true(answer: Any) -> bool:
    """Not just truthy: a callback may pass on what a logger returned, such as a count."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.dtype(bool)
    return is_boolean and np.size(answer) == 1 and bool(answer)


def _padded(model: Any, objective: Any, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(objective, Objective) and objective._ignores_weightless_rows:
        is_worth_it = len(batch) == 2 and len(batch[0]) <= _MOST_PADDED
        return with_weightless_rows(*batch) if is_worth_it else batch
    return as_model(model)._padded(batch, objective)


def _check_rows(model: Any, objective: Any, key: Any, rows: Rows, per_step: int) -> None:
    as_model(model)._check_rows(rows.columns)
    if isinstance(objective, Objective):
        X, y, *_ = rows.take(slice(_ROWS_FOR_SHAPES))
        require_keywords(objective.loss, rows.extras, "loss")
        batch = jax.ShapeDtypeStruct((per_step, *X.shape[1:]), X.dtype)
        y = rows.y if rows.y.size == len(rows.y) else y
        extras = rows.take(slice(len(y)))[2:] if rows.extras else ()
        objective.check_data(model, batch, y, *extras, key=key)


def _check_conditioning(model: Model, feed: Feed, validates: bool) -> None:
    """Refuse wrong shapes, wrong labels and a lack of memory before the first step."""
    if validates and feed.stream is not None:
        raise ValueError("To validate a closed-form model, pass its data as arrays X and y.")
    seen = feed.rows.take(slice(None if validates else feed.batch_size))
    seen = model._padded(seen, model.default_objective)
    eqx.filter_eval_shape(model._predictor, lambda: jax.tree.map(np.asarray, seen))
