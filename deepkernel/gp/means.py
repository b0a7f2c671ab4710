"""Prior means. Any function or module of one sample is one too."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..parameters import Extensible, InUnits, frozen, unconstrained, value_of
from ..protocol import as_model, as_module


class ConstantMean(Extensible):
    """One number, or an array in the shape of a target. It trains unless it is `frozen`."""

    _value: Any
    value = value_of("_value")

    def __init__(self, value: Any = 0.0) -> None:
        self._value = unconstrained(value)

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        return self.value


class LinearMean(Extensible):
    """`(x − origin)·weights + bias` of the flattened sample.

    `weights` are `(inputs,)`, or `(inputs, outputs)` with a `bias` for each output. If they are
    left out, `from_data` starts them at zero, and puts the origin at the samples' mean.
    """

    _weights: Any
    _bias: Any
    _origin: Any
    weights = value_of("_weights")
    bias = value_of("_bias")
    origin = value_of("_origin")

    def __init__(self, weights: Any = None, bias: Any = 0.0) -> None:
        self._weights = None if weights is None else unconstrained(weights)
        self._bias, self._origin = unconstrained(bias), frozen(0.0)

    def adapted_to(self, X: Array) -> Self:
        """With weights that train in the units of the samples `X`, if it had none."""
        if self._weights is not None:
            return self
        X, outputs = jax.lax.stop_gradient(X.reshape(len(X), -1)), jnp.shape(self.bias)
        spread = X.std(axis=0).reshape(-1, *[1] * len(outputs))
        unit = jnp.broadcast_to(1 / jnp.where(spread > 0, spread, 1), (X.shape[1], *outputs))
        weights = InUnits(jnp.zeros_like(unit, X.dtype), unit)
        return self._with(_weights=weights, _origin=frozen(X.mean(axis=0)))

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        if self._weights is None:
            raise ValueError(
                "LinearMean needs weights. Give them, or build the model by from_data."
            )
        weights = jnp.atleast_1d(self.weights)
        if len(weights) != jnp.size(x):
            raise ValueError(f"LinearMean has {len(weights)} weights, for {jnp.size(x)} inputs.")
        slope = linalg.einsum("i,i...->...", jnp.ravel(x) - self.origin, weights)
        return jnp.add(*jnp.broadcast_arrays(slope, self.bias))


def checked_mean(mean: Any) -> Any:
    if mean is not None and (isinstance(mean, type) or not callable(mean)):
        raise TypeError(f"mean must be a function, such as gp.ConstantMean(); got {mean!r:.80}.")
    return None if mean is None else as_module(mean)


def with_mean(values: Inexact[Array, "n ..."], mean: Any, X: Array) -> Inexact[Array, "n ..."]:
    return values if mean is None else values + mean_values(mean, X, values.shape[1:])


def mean_values(mean: Any, X: Array, shape: tuple[int, ...]) -> Inexact[Array, "n ..."]:
    """In the `shape` of a target. One number for each sample serves all outputs."""
    values = jnp.asarray(as_model(paramax.unwrap(mean)).expanded().forward(X))
    if math.prod(values.shape[1:]) == 1:
        return jnp.broadcast_to(values.reshape(len(X), *[1] * len(shape)), (len(X), *shape))
    if values.shape[1:] != shape:
        raise ValueError(
            f"The mean gives values of shape {values.shape[1:]}, and a target has shape {shape}. "
            "It must give that shape, or one number."
        )
    return values
