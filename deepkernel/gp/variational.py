"""A Gaussian process with any likelihood, which trains by minibatches."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from .. import checks, chunks, linalg
from ..kernels.precision import precisely
from ..linalg.jitter import jitter
from ..linalg.memory import GRADIENT_COPIES, require_memory
from ..parameters import compiled, partition
from ..protocol import expanded
from ..rkhm.centers import clustered_centers
from ..rkhm.closed_form import OnCenters
from .elbo import NegativeELBO, Rows, counted
from .independent import Independent
from .likelihoods import Gaussian, Likelihood
from .means import checked_mean, with_mean
from .observations import mask_of, require_observed
from .posterior import NOT_FINITE, CenterBasis, Posterior, factored
from .whitened import Distribution, Whitening

_DEFAULT_CENTERS = 256
_LEAST_JITTER = 1e-10
# Logarithms have far to go and take large steps, which would scatter the centers.
_LEARNING_RATE, _CENTERS_PACE = 0.15, 0.25


class Marginals(NamedTuple):
    """The latent values of some samples, and what they follow from."""

    mean: Float[Array, "n ..."]
    variance: Float[Array, "n ..."]
    uncertain: Float[Array, "N latents"]  # the variance's part in the centers' span
    features: Float[Array, "M N"]
    weights: Float[Array, "M latents"]
    whitening: Whitening


class VariationalGP(OnCenters):
    """A normal distribution over the latent function's values at the centers.

    Args:
        centers: Where those values lie. They train unless they are `frozen`.
        likelihood: `gp.Gaussian()` by default.
        mean: The latent function's prior mean, as in `GaussianProcess`.
        num_outputs: For targets of shape `(n, num_outputs)`, which share a scalar kernel.
        num_data: The number of training rows. `fit` counts them itself, unless they come from an
            iterable or the objective is your own.
    """

    likelihood: Likelihood
    mean: Any
    _distribution: Distribution = eqx.field(repr=False)
    num_data: int | None = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True, repr=False)  # of one sample's latent values
    # Fixed, so that the model stays the same function when it is cast to float64.
    jitter: float = eqx.field(static=True, repr=False)
    _at_centers: Any = eqx.field(repr=False)  # once it is expanded

    default_objective: ClassVar[Any] = NegativeELBO()

    def __init__(
        self,
        kernel: Any,
        *,
        centers: Any,
        likelihood: Likelihood | None = None,
        mean: Any = None,
        num_outputs: int | None = None,
        num_data: int | None = None,
    ) -> None:
        super().__init__(kernel, centers, _CENTERS_PACE)
        self.likelihood = Gaussian() if likelihood is None else likelihood
        checks.require_type(self.likelihood, Likelihood, "likelihood", "one such as gp.Poisson()")
        self.mean, self._at_centers = checked_mean(mean), None
        self.num_data = None if num_data is None else checks.require_count(num_data, "num_data")
        if self._centers is None:
            raise ValueError("A VariationalGP needs centers. Build it by from_data, with a key.")
        Z = jax.eval_shape(paramax.unwrap, self._centers)
        form = eqx.filter_eval_shape(_form, self.kernel, Z)
        if any(x.dtype.kind == "c" for x in jax.tree.leaves((form, Z)) if hasattr(x, "dtype")):
            raise ValueError("A VariationalGP needs real inputs and a real kernel.")
        latents, size = self.likelihood.num_latents, len(Z) * form.shape[2]
        if num_outputs is not None:
            checks.require_count(num_outputs, "num_outputs")
        given = [int(x) for x in (latents, num_outputs) if x is not None]
        if len(given) + (form.shape[2] > 1) > 1:
            raise ValueError(
                "A kernel with matrix values, num_outputs and a likelihood of several latent "
                "values each set the number of outputs. Give only one of them."
            )
        self.shape, count = form.value_shape + tuple(given), math.prod(given)
        require_memory(size, Z.dtype, GRADIENT_COPIES * (1 + count), "Use fewer centers.")
        self.jitter = jitter(size, Z.dtype, _LEAST_JITTER, worst_case=True)
        self._distribution = Distribution.prior(size, count, Z.dtype)

    @classmethod
    def from_data(
        cls,
        X: Any,
        kernel: Any,
        *,
        num_centers: int | None = None,
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> Self:
        """Place `num_centers` centers among `X` by k-means, 256 by default, and set each
        lengthscale that was left out from `X`. `options` go to the constructor.
        """
        X = checks.checked_samples(X, "X")
        if "centers" not in options:
            count = _DEFAULT_CENTERS if num_centers is None else num_centers
            options["centers"] = clustered_centers(X, count, key)
        elif num_centers is not None:
            raise ValueError("centers= gives the centers, so leave num_centers out.")
        return super().from_data(X, kernel, **options)

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Float[Array, "n ..."]:
        """The mean of `y`, in chunks. For classes, that is their probabilities."""
        return chunks.predict(expanded(self).forward, X, self._sample_shape, mesh)

    def mean_and_variance(self, X: Any, *, mesh: Mesh | None = None) -> tuple[Array, Array]:
        """Those of `y`, so the likelihood's own scatter is included."""
        self.likelihood._check_variance()
        variance = eqx.Partial(_over_rows, "_variance_of_y", expanded(self))
        variances = chunks.predict(variance, X, self._sample_shape, mesh)
        return self.predict(X, mesh=mesh), variances

    def log_predictive_density(self, X: Any, y: Any, *, observed: Any = None) -> Float[Array, " n"]:
        """`log p(y[i])` for each row, with the latent function averaged out."""
        return self._by_row("_log_predictive_density", X, y, observed)

    def loss(self, X: Any, y: Any, *, observed: Any = None) -> Float[Array, ""]:
        """Minus the mean of that, over the rows that have a target."""
        rows = None if observed is None else mask_of(y, observed).any(axis=1)
        require_observed(rows)
        return -self.log_predictive_density(X, y, observed=observed).mean(where=rows)

    def elbo(self, X: Any, y: Any, *, observed: Any = None) -> Float[Array, ""]:
        """The evidence lower bound, for the whole data set `(X, y)`."""
        expected = self._by_row("_expected_log_density", X, y, observed)
        return expected.sum() - compiled(_divergence, expanded(self))

    def latent(self) -> Posterior:
        """The posterior of the latent function, for its variance, covariance, draws and plot."""
        parts, Z = (self.kernel, self.mean), self.centers
        posterior = precisely(parts, Z, _posterior, self, rounded=False)
        self.kernel._finite(posterior.coefficients, NOT_FINITE)
        return posterior

    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Array:
        return compiled(_over_rows, "_mean_of_y", self, checks.as_samples(X, "X"))

    def expanded(self) -> Self:
        return compiled(_expanded, self)

    @property
    def _prior_mean(self) -> Any:
        return self.mean

    @property
    def _num_data(self) -> Any:
        return self.num_data

    def _learning_rate(self, steps: int) -> float | None:
        arrays = jax.tree.leaves(partition((self.kernel, self.mean, self.likelihood))[0])
        has_a_network = any(array.ndim > 1 for array in arrays)
        return None if has_a_network else _LEARNING_RATE * min(1, max(steps, 10) / 100)

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(paramax.unwrap, self._centers).shape[1:]

    def _by_row(self, method: str, X: Any, y: Any, observed: Any) -> Array:
        X = checks.require_sample_shape(checks.checked_samples(X, "X"), self._sample_shape)
        y = checks.checked_samples(checks.without_gaps(y, observed), "y")
        checks.require_paired(X, y)
        self._check_rows(batch := (X, y, {} if observed is None else {"observed": observed}))
        rows = self._rows(batch)
        # One array, which is what goes through in chunks.
        arrays: Any = jnp if checks.is_traced((X, rows)) else np
        parts = [arrays.asarray(part) for part in (X, *rows)]
        joined = arrays.hstack([part.reshape(len(X), -1) for part in parts])
        shapes = tuple(part.shape[1:] for part in parts)
        return chunks.predict(eqx.Partial(_densities, method, shapes, expanded(self)), joined)

    def _rows(self, batch: Any) -> Rows:
        """The targets in the shape that the likelihood takes, and how much each counts."""
        y, extras = batch[1], batch[2] if batch[2:] else {}
        extras = extras if isinstance(extras, Mapping) else {"weights": extras}
        if others := sorted(set(extras) - {"weights", "observed"}):
            raise ValueError(f'A VariationalGP takes the extra "observed", but not {others}.')
        arrays: Any = jnp if checks.is_traced(batch) else np
        y, is_joint = arrays.asarray(y), self.likelihood.num_latents is not None
        shape = () if is_joint else self.shape
        if y.dtype.kind == "c" or not (is_joint or _is_alike(y.shape[1:], shape)):
            raise ValueError(
                f"This model takes real targets of shape {shape}, and y is {y.dtype} of shape "
                f"{y.shape}. For several outputs, build it with num_outputs=."
            )
        counts = arrays.broadcast_to(1.0, (len(y), math.prod(shape)))
        if "observed" in extras:
            mask = mask_of(y, extras["observed"])
            if mask.shape[1] > counts.shape[1]:
                raise ValueError("Under this likelihood, observed has one entry for each row.")
            counts, flat = counts * mask, y.reshape(len(y), -1)
            # A gap gets a value that the likelihood can give, lest its gradient be NaN.
            seen = arrays.take_along_axis(flat, mask.argmax(axis=0)[None], axis=0)
            filling = arrays.where(mask.any(axis=0, keepdims=True), seen, 1)
            y = arrays.where(mask, flat, filling).reshape(y.shape)
        if "weights" in extras:
            counts = counts * arrays.asarray(extras["weights"])[:, None]
        own = y.shape[1:] if is_joint and y.size > len(y) else shape
        return Rows(y.reshape(len(y), *own), counts.reshape(len(y), *shape))

    def _check_rows(self, batch: Any) -> None:
        checks.require_sample_shape(batch[0][:1], self._sample_shape)
        if not checks.is_traced(batch):
            self.likelihood._check_targets(np.asarray(self._rows(batch).y))

    def _default_score(self, training: Callable[[], Any], batch: Any) -> Any:
        extras = batch[2] if batch[2:] else {}
        counts = np.asarray(self._rows(batch).counts).reshape(len(batch[0]), -1).max(axis=1)
        require_observed(counts)
        logs = self.log_predictive_density(*batch[:2], observed=extras.get("observed"))
        return -np.average(logs, weights=counts)

    def _marginals(self, X: Array) -> Marginals:
        """For an unwrapped model."""
        Z = self.centers
        X = checks.require_sample_shape(X, Z.shape[1:]).astype(Z.dtype)
        kernel, (Z, inputs) = self.kernel._on_features(Z, X)
        whitening, weights = self._at_centers or self._solved(kernel._between(Z))
        features = linalg.solve_lower(whitening.factor, kernel._between(inputs, Z).dense().T)
        prior = jax.vmap(lambda x: kernel._between(x[None]).diagonal())(inputs).ravel()
        unexplained = jnp.maximum(prior - (features**2).sum(axis=0), 0)
        variance = unexplained[:, None] + (uncertain := self._distribution.variances(features))
        least = jnp.finfo(variance.dtype).tiny ** 0.5  # its root must have a derivative
        variance = jnp.maximum(variance, least).reshape(len(X), *self.shape)
        mean = with_mean(linalg.matmul(weights.T, features).T.reshape(variance.shape), self.mean, X)
        return Marginals(mean, variance, uncertain, features, weights, whitening)

    def _solved(self, gram: linalg.Gram) -> tuple[Whitening, Array]:
        """The prior at the centers, and the whitened values' mean."""
        matrix, Z = gram.dense(), self.centers
        mean = with_mean(jnp.zeros((len(Z), *self.shape), Z.dtype), self.mean, Z)
        whitening = Whitening.of(matrix, self.jitter, mean.reshape(len(matrix), -1))
        return whitening, self._distribution.mean(whitening)


def _is_alike(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first == second or {first, second} == {(), (1,)}


def _form(kernel: Any, Z: Array) -> linalg.Gram:
    return kernel._between(Z[:1])


def _divergence(model: VariationalGP) -> Array:
    return model._distribution.divergence(model._at_centers[1])


def _expanded(model: VariationalGP) -> VariationalGP:
    solved = model._solved(model.kernel._between(model.centers))
    return eqx.tree_at(lambda x: x._at_centers, model, solved, is_leaf=lambda x: x is None)


def _over_rows(method: str, model: VariationalGP, X: Array) -> Array:
    return jax.vmap(getattr(model.likelihood, method))(*model._marginals(X)[:2])


def _densities(method: str, shapes: Any, model: VariationalGP, joined: Array) -> Array:
    parts = jnp.split(joined, np.cumsum([math.prod(shape) for shape in shapes[:-1]]), axis=1)
    X, *rows = (x.reshape(len(x), *shape) for x, shape in zip(parts, shapes, strict=True))
    return counted(getattr(model.likelihood, method), Rows(*rows), *model._marginals(X)[:2])


def _posterior(model: VariationalGP) -> Posterior:
    """With a noise of 1, the sparse form's system is the whitened values' precision."""
    model = _expanded(paramax.unwrap(model))
    kernel, Z, ((_, factor, _), weights) = model.kernel, model.centers, model._at_centers
    factors = jnp.tril(model._distribution.factors)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    coefficients = linalg.solve_upper(factor, weights).reshape(len(Z), *model.shape)
    basis, moment = (
        CenterBasis(factor, identity),
        linalg.matmul(factors, factors.mT) - identity[None],
    )
    if model.shape:
        stack = jax.tree.map(lambda x: jnp.broadcast_to(x, moment.shape), basis)
        kernel, parts = Independent(kernel, model.shape), ((stack,), (moment,))
    else:
        parts = basis, moment[0]
    one = jnp.ones((), factor.dtype)
    posterior = Posterior(
        kernel, Z, coefficients, one, None, *parts, model.mean, _own_noise=0 * one
    )
    return dataclasses.replace(posterior, _system=factored(posterior))
