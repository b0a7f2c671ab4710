"""Closed-form objectives, for `fit`."""

from typing import Any

from jaxtyping import Array, Float, PRNGKeyArray


def negative_log_marginal_likelihood(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """Per sample, so that one learning rate suits any number of them."""
    if not hasattr(model, "log_marginal_likelihood"):
        raise TypeError(f"{type(model).__name__} has no likelihood. Use a GaussianProcess.")
    return -model.log_marginal_likelihood(*batch) / len(batch[0])


def leave_one_out_error(
    model: Any, batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The mean square of the leave-one-out residuals."""
    return model.leave_one_out_error(*batch)
