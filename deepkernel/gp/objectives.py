"""Closed-form objectives, for `fit`."""

import math
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..rkhm.closed_form import ClosedFormModel
from .observations import IS_OWN
from .solvers import Estimate


def negative_log_marginal_likelihood(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Any:
    """Per sample, so that one learning rate suits any number of them.

    With an iterative solver, it also gives terms that say how far that converged.
    """
    model, penalty, data, keywords = _prepared(model, batch)
    likelihood = model.log_marginal_likelihood(*data, **keywords)
    count = np.sum(batch[2][IS_OWN]) if batch[2:] and IS_OWN in batch[2] else len(batch[0])
    if not isinstance(likelihood, Estimate):
        return penalty - likelihood / count
    terms = {"standard_error": likelihood.standard_error / count} | vars(likelihood.convergence)
    return penalty - likelihood.value / count, terms


def leave_one_out_error(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The mean square of the leave-one-out residuals."""
    model, penalty, data, keywords = _prepared(model, batch)
    return penalty + model.leave_one_out_error(*data, **keywords)


def _prepared(model: Any, batch: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The model for a step, its penalty, and the batch as arguments."""
    if not isinstance(model, ClosedFormModel):
        return model, 0, batch, {}
    X, y, keywords = model._as_arguments(batch)
    model, penalty = model._kept_resolvable(X)
    return model, penalty * math.prod(np.shape(y)[1:]), (X, y), keywords  # each output pulls
