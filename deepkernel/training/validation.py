"""Scoring a model on held-out data."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..checks import NumericalError, require_type
from ..gp.base import ClosedFormModel
from ..losses import aligned_targets
from ..models import predict
from ..objective import Objective
from .batches import Rows
from .core import evaluate


def scorer(
    validation: Any, training: Rows, objective: Any, metric: Any, key: PRNGKeyArray
) -> Callable[[Any], float]:
    require_type(validation, tuple | list, "validation", "a pair (X, y)")
    X, y = map(jnp.asarray, Rows.checked(*validation, prefix="validation ").take())
    if metric is None and isinstance(objective, Objective):
        metric = objective.loss

    def score(model: Any) -> float:
        try:
            if isinstance(model, ClosedFormModel):  # it predicts once it has seen data
                posterior = model.condition(*training.take())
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
