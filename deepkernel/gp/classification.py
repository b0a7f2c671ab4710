"""Gaussian process classification with a logistic link, by Laplace's approximation."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int

from .. import chunks, linalg, losses
from ..checks import as_samples, is_traced, on_host, require_count, require_labels
from ..kernels.base import Kernel, require_scalar_kernel
from ..linalg.float64 import rounded
from ..linalg.memory import GRADIENT_COPIES, SOLVE_COPIES, require_memory
from ..parameters import compiled
from ..rkhm.closed_form import ClosedFormModel, unweighted
from ..rkhm.expansion import Expansion, Precise
from . import objectives
from .precision import float32_resolves, recomputed, solved

_MAX_NEWTON_STEPS = 100
_LEAST_NOISE = 4.0  # one over the logistic likelihood's greatest curvature
_UNRESOLVED = (
    "Newton's method did not find the posterior's mode. Check that the kernel is positive definite "
    "and finite on these inputs, or lower its variance."
)


class ClassifierPosterior(Precise):
    """One latent function for two classes, and one for each class against the rest for more."""

    kernel: Kernel
    inputs: Float[Array, "n ..."]
    coefficients: Float[Array, "latents n"]
    root_precisions: Float[Array, "latents n"]
    factors: Float[Array, "latents n n"]

    def predict_proba(self, X: Any) -> Float[Array, "n classes"]:
        """Class probabilities, averaged over the latent uncertainty. Each row sums to 1."""
        return chunks.predict(self._on_device()._probabilities, X, self.inputs.shape[1:])

    def predict(self, X: Any) -> Int[Array, " n"]:
        """The most probable class. Under `jit`, −1 stands for a result that is not finite."""
        labels = chunks.predict(self._on_device()._decisions, X, self.inputs.shape[1:])
        if is_traced(labels):
            return jnp.nan_to_num(labels, nan=-1).astype(int)
        return jax.device_put(np.asarray(labels).astype(int))  # JAX would compile for each length

    def loss(self, X: Any, y: Any) -> Float[Array, ""]:
        """The cross-entropy on held-out data."""
        return losses.cross_entropy(jnp.log(self.predict_proba(X)), y)

    def _probabilities(self, X: Array) -> Float[Array, "n classes"]:
        cross, prior = self.kernel._between(X, self.inputs), compiled(self.kernel._diag, X)
        mean = cross.apply(self.coefficients.T).T
        columns = self.root_precisions[..., None] * cross.dense().T[None]
        whitened = jax.vmap(linalg.solve_lower)(self.factors, columns)
        deviation = linalg.safe_sqrt(prior[None] - (whitened**2).sum(axis=1))
        if len(mean) == 1:
            mean, deviation = jnp.concatenate([-mean, mean]), jnp.tile(deviation, (2, 1))
        probabilities = _expected_sigmoid(mean, deviation).T
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _decisions(self, X: Array) -> Float[Array, " n"]:
        """Where the kernel is small, probabilities round to a tie that the latent means break."""
        mean = Expansion(self.kernel, self.inputs, self.coefficients.T)._values(X)
        labels = mean[:, 0] > 0
        if mean.shape[1] > 1:
            probabilities, tie = self._probabilities(X), 4 * jnp.finfo(mean.dtype).eps
            is_top = probabilities >= probabilities.max(axis=1, keepdims=True) - tie
            labels = jnp.where(is_top, mean, -jnp.inf).argmax(axis=1)
        return jnp.where(jnp.isfinite(mean).all(axis=1), labels, jnp.nan)

    def _completed(self) -> Self:
        """With the factors, which files leave out."""
        return recomputed(self, "factors", _factors, batch_axes=self.coefficients.ndim - 2)


class GaussianProcessClassifier(ClosedFormModel):
    """A classifier for labels `0` to `num_classes − 1`. All classes share the scalar kernel."""

    num_classes: int = eqx.field(static=True)
    default_objective: ClassVar[Any] = staticmethod(objectives.negative_log_marginal_likelihood)
    default_metric: ClassVar[Any] = staticmethod(losses.cross_entropy)

    def __init__(self, kernel: Any, num_classes: int = 2) -> None:
        self.kernel = require_scalar_kernel(kernel)
        self.num_classes = require_count(num_classes, "num_classes")
        if num_classes < 2:
            raise ValueError("num_classes must be at least 2.")

    def condition(self, X: Any, y: Any) -> ClassifierPosterior:
        posterior = solved(_posterior, self, X, self._labels(y), result="model")
        self.kernel._finite(rounded(posterior.coefficients), _UNRESOLVED)
        return posterior

    def log_marginal_likelihood(self, X: Any, y: Any) -> Float[Array, ""]:
        """Laplace's approximation to `log p(y | X)`, summed over the latent functions."""
        evidence = solved(_evidence, self, X, self._labels(y), result="number")
        return self.kernel._finite(evidence, _UNRESOLVED)

    def _labels(self, y: Any) -> Any:
        known, labels = on_host(y), as_samples(y, "y")
        if labels.size != len(labels):
            raise ValueError(f"y must hold one class index a sample; got shape {labels.shape}.")
        if known is not None:
            require_labels(known.ravel(), self.num_classes)
        return labels

    def _float32_suffices(self, X: Array) -> Array:
        return float32_resolves(_LEAST_NOISE, self.kernel, X)

    def _predictor(self, training: Callable[[], Any]) -> Callable[[Any], Array]:
        posterior = self.condition(*unweighted(training()))
        return lambda X: jnp.log(posterior.predict_proba(X))  # a metric takes logits


def _posterior(model: GaussianProcessClassifier, X: Array, y: Array) -> ClassifierPosterior:
    return _laplace(model, X, y, SOLVE_COPIES)[0]


def _evidence(model: GaussianProcessClassifier, X: Array, y: Array) -> Array:
    return _laplace(model, X, y, GRADIENT_COPIES)[1]


def _laplace(
    model: GaussianProcessClassifier, X: Array, y: Array, copies: int
) -> tuple[ClassifierPosterior, Array]:
    latents = 1 if model.num_classes == 2 else model.num_classes
    remedy = "Use KernelRidge with centers= on one-hot targets, or a DeepRKHM."
    require_memory(len(X), X.dtype, copies * latents, remedy)
    kernel = paramax.unwrap(model.kernel)
    gram = kernel._between(X).dense()
    matches = y.reshape(1, -1) == jnp.arange(model.num_classes)[:, None]
    targets = jnp.where(matches.any(axis=0, keepdims=True), matches, jnp.nan).astype(gram.dtype)
    *parts, evidence = jax.lax.map(lambda row: _binary_laplace(gram, row), targets[-latents:])
    return ClassifierPosterior(kernel, X, *parts), evidence.sum()


def _factors(posterior: ClassifierPosterior) -> Array:
    gram, roots = posterior.kernel._between(posterior.inputs).dense(), posterior.root_precisions
    require_memory(len(gram), gram.dtype, SOLVE_COPIES * len(roots), "Use a larger device.")
    return jax.lax.map(lambda root: _system(gram, root).factor, roots)


def _binary_laplace(gram: Array, targets: Array) -> tuple[Array, Array, Array, Array]:
    coefficients = _find_mode(jax.lax.stop_gradient(gram), jax.lax.stop_gradient(targets))
    # Newton's method converges quadratically, so two steps from the mode carry the mode's first
    # three derivatives.
    for _ in range(2):
        coefficients = coefficients + _newton_step(gram, targets, coefficients)
    root, system = _curvature(gram, linalg.matmul(gram, coefficients))
    evidence = _log_joint(gram, targets, coefficients) - system.log_determinant() / 2
    return coefficients, root, system.factor, evidence


def _log_joint(gram: Array, targets: Array, coefficients: Array) -> Array:
    latent = linalg.matmul(gram, coefficients)
    return (jax.nn.log_sigmoid((2 * targets - 1) * latent) - coefficients * latent / 2).sum()


def _curvature(gram: Array, latent: Array) -> tuple[Array, Any]:
    root = jnp.exp((jax.nn.log_sigmoid(latent) + jax.nn.log_sigmoid(-latent)) / 2)
    return root, _system(gram, root)


def _system(gram: Array, root: Array) -> Any:
    """`I + W^½ K W^½`. Its eigenvalues are at least 1 however singular `K` is: no jitter."""
    return linalg.Dense(jnp.outer(root, root) * gram)._factor(1.0, scale=0.0, headroom=0.0)


def _newton_step(gram: Array, targets: Array, coefficients: Array) -> Array:
    latent = linalg.matmul(gram, coefficients)
    root, system = _curvature(gram, latent)
    residual = targets - jax.nn.sigmoid(latent) - coefficients
    return residual - root * system.solve(root * linalg.matmul(gram, residual))


class _Search(NamedTuple):
    coefficients: Array
    promised_gain: Array
    steps: Array


def _find_mode(gram: Array, targets: Array) -> Array:
    """Newton's method with a line search. NaN if it does not converge."""
    lengths = 0.5 ** jnp.arange(12, dtype=gram.dtype)
    tolerance = jnp.finfo(gram.dtype).eps ** 0.5

    def improve(search: _Search) -> _Search:
        start = search.coefficients
        step = _newton_step(gram, targets, start)
        residual = targets - jax.nn.sigmoid(linalg.matmul(gram, start)) - start
        gain = jnp.abs(linalg.matmul(residual, linalg.matmul(gram, step)))
        candidates = start[None] + jnp.outer(lengths, step)
        scores = jax.vmap(lambda candidate: _log_joint(gram, targets, candidate))(candidates)
        # Near the mode the whole step is right, and rounding would decide between the scores.
        best = jnp.where(gain < 0.1, 0, scores.argmax())
        return _Search(candidates[best], gain, search.steps + 1)

    search = jax.lax.while_loop(
        lambda search: (search.promised_gain > tolerance) & (search.steps < _MAX_NEWTON_STEPS),
        improve,
        _Search(jnp.zeros_like(targets), jnp.full((), jnp.inf, gram.dtype), jnp.zeros((), int)),
    )
    return jnp.where(search.promised_gain <= tolerance, search.coefficients, jnp.nan)


def _expected_sigmoid(mean: Array, deviation: Array) -> Array:
    """`P(f + t > 0)` for Gaussian `f` and logistic `t`, summed over the narrower of the two.

    The trapezoid rule converges exponentially there, at any deviation.
    """
    z, t = np.linspace(-8, 8, 65), np.linspace(-30, 30, 121)
    z_weights, t_weights = np.exp(-(z**2) / 2), np.cosh(t / 2) ** -2
    mean, deviation = mean[..., None], deviation[..., None]
    z, t = (jnp.asarray(nodes[None, None], mean.dtype) for nodes in (z, t))
    narrow = linalg.matmul(jax.nn.sigmoid(mean + deviation * z), z_weights / z_weights.sum())
    spread = jnp.maximum(deviation, 0.5)
    wide = linalg.matmul(jax.scipy.special.ndtr((mean + t) / spread), t_weights / t_weights.sum())
    return jnp.where(deviation[..., 0] < 1, narrow, wide)
