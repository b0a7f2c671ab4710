"""Groups that are given by their invariants and words: `κ(s(x), s(y))·Σ_w w(x) w(y)*`."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg.words import Words
from ..parameters import frozen, positive
from .base import Shape, Symmetry

_NEGLIGIBLE = 1e-5  # of the largest: an invariant or a word that only rounding moves


class ContinuousGroup(Symmetry):
    """Its equivariant functions are `Σ_w g_w(invariants(x))·words(x)[w]`.

    A subclass defines those two methods, each of one sample.
    """

    _has_words: ClassVar[bool] = True
    _reach: ClassVar[float] = 5.0  # the words carry most of the variation

    @abc.abstractmethod
    def invariants(self, x: Inexact[Array, "..."]) -> Float[Array, " s"]:
        """Real numbers that the group leaves unchanged."""

    @abc.abstractmethod
    def words(self, x: Inexact[Array, "..."]) -> Inexact[Array, "W ..."]:
        """Arrays that the group transforms as it does an output, stacked along axis 0."""

    def output_shape(self, shape: Shape) -> Shape:
        return jax.eval_shape(lambda: self.words(jnp.zeros(shape))).shape[1:]

    def _importance(self, count: int) -> Any:
        """Each word's share of the outputs, before training."""
        return jnp.ones(count)

    def _span(self, x: Array) -> Inexact[Array, "r ..."] | None:
        """Orthonormal outputs that span the words, if they are fewer than an output's entries."""
        return None

    def _metric_for(self, X: Array) -> Any:
        invariants = jax.lax.stop_gradient(self._features(X, None))
        spreads = invariants.std(axis=0)
        return frozen(1 / _unless_negligible(spreads, jnp.abs(invariants).max()))

    def _features(self, X: Array, metric: Any) -> Array:
        invariants = jax.vmap(self.invariants)(X)
        return invariants if metric is None else invariants * _fitting(metric, invariants, X)[None]

    def _scales_for(self, X: Array) -> Any:
        words = jax.lax.stop_gradient(self._words(X, None))
        sizes = jnp.sqrt(linalg.squared_modulus(words).mean(axis=(0, 2)))
        shares = self._importance(len(sizes))
        shares = shares / jnp.linalg.norm(shares)
        return positive((shares / _unless_negligible(sizes, sizes.max())).astype(sizes.dtype))

    def _words(self, X: Array, scales: Any) -> Inexact[Array, "n W d"]:
        words = jax.vmap(self.words)(X)
        words = words.reshape(*words.shape[:2], math.prod(words.shape[2:]))
        return words if scales is None else words * _fitting(scales, words, X)[None, :, None]

    def _invariant(self, kernel: Any, X: Array, Z: Array | None, metric: Any) -> Array:
        features = self._features
        return kernel._gram(features(X, metric), None if Z is None else features(Z, metric))

    def _equivariant(
        self, kernel: Any, X: Array, Z: Array | None, metric: Any, scales: Any
    ) -> Words:
        left = self._words(X, scales)
        right = left if Z is None else self._words(Z, scales)
        span = jax.vmap(self._span)(X) if Z is None else None
        return Words(
            left.mT,
            right.conj(),
            self._invariant(kernel, X, Z, metric),
            outputs=self.output_shape(X.shape[1:]),
            span=None if span is None else jax.lax.collapse(span, 2).mT,
        )

    def _check_lengthscale(self, values: Any, name: str, shape: Shape | None) -> None:
        if values.ndim > 1 or shape not in (None, values.shape):
            count = "" if shape is None else f"the {shape[0]} "
            raise ValueError(
                f"A {name} for each coordinate would break the symmetry, so the scalar kernel sees "
                f"only invariants. Give one number, or one for each of {count}invariants."
            )

    def _coefficient_shape(self, X: Array, channels: int | None) -> Shape:
        if channels is not None:
            raise ValueError(f"A layer with {type(self).__name__} has no channels. Leave them out.")
        return jax.eval_shape(lambda x: self.words(x), X[0]).shape[:1]

    def _combined(self, values: Array, X: Array, scales: Any) -> Array:
        outputs = linalg.einsum("iw,iwa->ia", values, self._words(X, scales))
        return outputs.reshape(len(X), *self.output_shape(X.shape[1:]))

    def _as_outputs(self, X: Array) -> Array | None:
        return None

    def _as_matrices(self, coefficients: Array, shape: Shape) -> Array:
        return jax.vmap(jnp.diag)(coefficients)

    def _as_blocks(self, coefficients: Array, shape: Shape) -> Array:
        return coefficients.T[..., None]


def _unless_negligible(sizes: Array, largest: Array) -> Array:
    return jnp.where(sizes > _NEGLIGIBLE * largest, sizes, jnp.where(largest > 0, largest, 1))


def _fitting(scales: Array, values: Array, X: Array) -> Array:
    if len(scales) != values.shape[1]:
        raise ValueError(
            f"This kernel was set up for samples of another shape or dtype than {X.shape[1:]} and "
            f"{X.dtype}. Give from_data samples like these."
        )
    return scales
