"""From a regressor and its data to an `Inference`, and to an answer that can be trusted."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array

from ..checks import require_sample_shape
from ..linalg.gram import Scales
from .independent import Independent
from .inference import Exact, Inference, Problem
from .means import mean_values
from .observations import Observations
from .posterior import Posterior
from .precision import least_noise
from .solvers import Iterative
from .sparse import Sparse

_NEGLIGIBLE_NATS = 0.02


@dataclasses.dataclass(frozen=True)
class Question:
    """A method of `Inference`, as a function of a model and its data."""

    method: str
    copies: int

    def __call__(self, model: Any, X: Array, y: Array, observations: Observations) -> Any:
        model = paramax.unwrap(model)
        centers, own = model.centers, model._noise(observations.count_rows(len(X)))
        if own.size > 1 and own.shape != y.shape[1:]:
            raise ValueError(
                f"noise_variance has shape {own.shape}, and a target has shape {y.shape[1:]}. It "
                "must have that shape, or be one number. A noise for each row is known_noise=."
            )
        kernel, is_wide = model.kernel._reduced(), X.real.dtype == jnp.float64
        X = X if centers is None else require_sample_shape(X, centers.shape[1:])
        noise, scales = observations.scales(own, least_noise(kernel, X, centers) if is_wide else 0)
        if (mean := model._prior_mean) is not None:
            y = y - mean_values(mean, X, y.shape[1:])
        kernel = _taking(scales, kernel, X, y, is_sparse=centers is not None)
        inference = self._inference(model, Problem(kernel, X, y, noise, scales))
        answer, asked = getattr(inference, self.method)(), observations.lowest(own)
        added = inference.system.noise - asked
        is_right = self._is_harmless(added, inference) if is_wide else added <= 1e-3 * asked
        unless_wrong = jnp.where(is_right, 1, jnp.nan)
        if not isinstance(answer, Posterior):
            return jax.tree.map(
                lambda x: x * unless_wrong if eqx.is_inexact_array(x) else x, answer
            )
        is_other = own.size > 1 or observations.known_noise is not None
        parts = {"_mean": mean, "_own_noise": own if is_other else None}
        return dataclasses.replace(
            answer, _coefficients=answer._coefficients * unless_wrong, **parts
        )

    def _inference(self, model: Any, problem: Problem) -> Inference:
        if (solver := model._solver) is not None:
            is_rough = self.method == "log_marginal_likelihood"
            tolerance = solver.likelihood_tolerance if is_rough else solver.tolerance
            return Iterative(problem, solver, tolerance)
        if model.centers is None:
            return Exact(problem, self.copies)
        return Sparse(problem, self.copies, model.centers)

    def _is_harmless(self, added: Array, inference: Inference) -> Array:
        """Whether the noise that was `added`, for the sake of the factor, changes nothing."""
        if self.method == "log_marginal_likelihood":
            return inference.likelihood_sensitivity(added) <= _NEGLIGIBLE_NATS
        return inference.keeps_the_fit(added)


def _taking(scales: Scales, kernel: Any, X: Array, y: Array, is_sparse: bool) -> Any:
    """The kernel, in a form whose Gram operator takes these scales."""
    (form := kernel._between(X[:1])).require_targets(y.shape)
    if scales is None or scales.shape[1] == 1:
        return kernel
    # `G ⊗ a` stays such a product if the scales depend on the output alone.
    stays = form.split()[1] is not None and scales.shape == (1, form.shape[2]) and not is_sparse
    return kernel if stays else Independent(kernel, y.shape[1:])
