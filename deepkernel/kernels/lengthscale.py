"""Kernels with a lengthscale, and how it is set from data."""

import abc
import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from ..checks import as_samples
from ..groups import Action
from ..linalg.basics import scaled
from ..parameters import Positive, Unset, is_unset, positive, positive_scalar, replace, value_of
from . import distances
from .base import GramKernel

_MEDIAN_SAMPLES = 256


class LengthscaleKernel(GramKernel):
    """`variance` times a correlation of inputs that are measured in lengthscales.

    `lengthscale` is one number, or one per coordinate. Left out it is 1, and
    `DeepRKHM.from_data` sets it from the data. A subclass defines `_correlation(X, Z, lengthscale)`
    on flat samples, where no `Z` means `X` itself.
    """

    _lengthscale: Positive
    _variance: Positive
    lengthscale = value_of("_lengthscale")
    variance = value_of("_variance")

    def __init__(self, lengthscale: Any = None, variance: Any = 1.0) -> None:
        self._lengthscale = Unset() if lengthscale is None else positive(lengthscale, "lengthscale")
        self._variance = positive_scalar(variance, "variance")

    @abc.abstractmethod
    def _correlation(
        self, X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
    ) -> Inexact[Array, "n m"]: ...

    def _distance(self, X: Inexact[Array, "n D"]) -> Float[Array, "n n"]:
        """The metric in which a lengthscale is a length."""
        return jnp.sqrt(distances.squared_by_differences(X, X, jnp.ones(X.shape[1])))

    def _gram(self, X: Array, Z: Array | None) -> Array:
        lengthscale = per_coordinate(self.lengthscale, X.shape[1:], "lengthscale")
        correlation = self._correlation(_flat(X), None if Z is None else _flat(Z), lengthscale)
        return scaled(correlation, self.variance)

    def _over_group(self, action: Action, X: Array, Z: Array) -> Array:
        return GramKernel._over_group(self._tied(action), action, X, Z)

    def _tied(self, action: Action) -> Self:
        """Each orbit gets one value, and so one gradient, whatever an optimizer has done."""
        return jax.tree.map(lambda x: action.tied(x) if jnp.size(x) > 1 else x, self)

    def _per_coordinate(self) -> list[tuple[str, Array]]:
        fields = [(f.name.lstrip("_"), getattr(self, f.name)) for f in dataclasses.fields(self)]
        return [(name, x) for name, x in paramax.unwrap(fields) if eqx.is_array(x) and x.size > 1]

    @property
    def _skips_blank_rows(self) -> bool:
        return type(self).__module__.startswith("deepkernel.")

    def adapted_to(self, X: Array) -> Self:
        if not is_unset(self._lengthscale):
            return self
        spaced = jax.lax.stop_gradient(as_samples(X[:: -(-len(X) // _MEDIAN_SAMPLES)], "X"))
        distance = paramax.unwrap(self)._distance(_flat(spaced))
        median = jnp.nan_to_num(jnp.nanmedian(jnp.where(distance > 0, distance, jnp.nan)), nan=1.0)
        # One that has been trained since it was left out counts as given.
        start = jnp.where(self.lengthscale == 1, jax.lax.stop_gradient(median), self.lengthscale)
        return replace(self, lambda kernel: kernel.lengthscale, jnp.full(X.shape[1:], start))


def _flat(X: Inexact[Array, "n ..."]) -> Inexact[Array, "n D"]:
    return X.reshape(len(X), math.prod(X.shape[1:]))


def per_coordinate(value: Array, sample_shape: tuple[int, ...], name: str) -> Float[Array, " D"]:
    size = math.prod(sample_shape)
    if value.size != 1 and value.shape not in (sample_shape, (size,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but the samples have shape {sample_shape}. "
            "Give one number, or one per coordinate."
        )
    return jnp.broadcast_to(value.ravel(), (size,))
