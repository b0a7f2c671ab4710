"""Prior means. Any function or module of one sample is one too."""

import math
from typing import Any, Self

import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..parameters import Extensible, unconstrained, value_of
from ..protocol import as_model


class ConstantMean(Extensible):
    """One number, or an array in the shape of a target. It trains unless it is `frozen`."""

    _value: Any
    value = value_of("_value")

    def __init__(self, value: Any = 0.0) -> None:
        self._value = unconstrained(value)

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        return self.value


class LinearMean(Extensible):
    """`x·weights + bias` of the flattened sample, with weights `(inputs,)` or `(inputs, outputs)`.

    Weights that are left out are zero, and `from_data` gives them one value for each input.
    """

    _weights: Any
    _bias: Any
    weights = value_of("_weights")
    bias = value_of("_bias")

    def __init__(self, weights: Any = None, bias: Any = 0.0) -> None:
        self._weights = None if weights is None else unconstrained(weights)
        self._bias = unconstrained(bias)

    def adapted_to(self, X: Array) -> Self:
        """With a weight for each coordinate of the samples `X`, if it had none."""
        if self._weights is not None:
            return self
        return self._with(_weights=jnp.zeros(math.prod(X.shape[1:]), X.dtype))

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        if self._weights is None:
            raise ValueError(
                "LinearMean needs weights. Give them, or build the model by from_data."
            )
        weights = jnp.atleast_1d(self.weights)
        if len(weights) != jnp.size(x):
            raise ValueError(f"LinearMean has {len(weights)} weights, for {jnp.size(x)} inputs.")
        slope = linalg.einsum("i,i...->...", jnp.ravel(x), weights)
        return jnp.add(*jnp.broadcast_arrays(slope, self.bias))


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
