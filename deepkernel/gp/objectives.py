"""Closed-form objectives, for `fit`."""

import math
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..rkhm.closed_form import ClosedFormModel, unweighted


def negative_log_marginal_likelihood(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """Per sample, so that one learning rate suits any number of them."""
    model, penalty = _kept_resolvable(model, batch)
    return penalty - model.log_marginal_likelihood(*batch) / len(batch[0])


def leave_one_out_error(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The mean square of the leave-one-out residuals."""
    model, penalty = _kept_resolvable(model, batch)
    return penalty + model.leave_one_out_error(*batch)


def _kept_resolvable(model: Any, batch: Any) -> tuple[Any, Any]:
    if not isinstance(model, ClosedFormModel):
        return model, 0
    model, penalty = model._kept_resolvable(unweighted(batch)[0])
    return model, penalty * math.prod(np.shape(batch[1])[1:])  # each output pulls at the noise
