"""Evaluating a kernel in float64, where its own code allows that."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..linalg.float64 import compiled_in_float64, is_widened, widened
from ..parameters import compiled
from ..programs import Program
from ..protocol import as_model

TIED_TO_FLOAT32 = (
    "its own code, or a mean's, fixes a dtype, calls out of JAX or draws random numbers, so it has "
    "no float64 form. Keep such arrays as fields of an Equinox module, or enable jax_enable_x64."
)


def precisely(
    parts: Any, X: Array, function: Callable[..., Any], *arguments: Any, rounded: bool = True
) -> Any:
    """In float64, if `parts` can be evaluated so on samples like `X`."""
    if can_widen(parts, X):
        return compiled_in_float64(function, *arguments, rounded=rounded)
    return compiled(function, *arguments)


def can_widen(parts: Any, X: Any) -> bool:
    """Whether a kernel, or a pair of one and a mean or None, is the same function in float64.

    A user's code may be tied to float32, call out of JAX, or draw random numbers, which differ with
    the dtype.
    """
    if jax.enable_x64.value or is_widened(parts):
        return True
    kernel, mean = parts if isinstance(parts, tuple) else (parts, None)
    return _can_widen(kernel, mean, jax.ShapeDtypeStruct((2, *X.shape[1:]), X.dtype))


@Program
def _can_widen(kernel: Any, mean: Any, samples: jax.ShapeDtypeStruct) -> bool:
    def values(X: Array) -> Any:
        means = None if mean is None else as_model(mean).expanded().forward(X)
        return kernel._reduced()._between(X).stored().matrix, means

    with jax.enable_x64():
        kernel, mean, X = widened((kernel, mean, jnp.zeros(samples.shape, samples.dtype)))
        try:
            program = jax.make_jaxpr(values)(X)
        except TypeError:
            return False
    return not re.search(r"\b(random_bits|threefry2x32|pure_callback)\b", str(program))
