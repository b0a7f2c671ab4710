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

TIED_TO_FLOAT32 = (
    "the kernel's own code fixes a dtype, calls out of JAX or draws random numbers, so it has no "
    "float64 form. Keep such arrays as fields of an Equinox module, or enable jax_enable_x64."
)


def precisely(
    kernel: Any, X: Array, function: Callable[..., Any], *arguments: Any, rounded: bool = True
) -> Any:
    """In float64, if `kernel` can be evaluated so on samples like `X`."""
    if can_widen(kernel, X):
        return compiled_in_float64(function, *arguments, rounded=rounded)
    return compiled(function, *arguments)


def can_widen(kernel: Any, X: Any) -> bool:
    """Whether it is the same function in float64. A user's code may be tied to float32, call out
    of JAX, or draw random numbers, which differ with the dtype.
    """
    if jax.enable_x64.value or is_widened(kernel):
        return True
    return _can_widen(kernel, jax.ShapeDtypeStruct((2, *X.shape[1:]), X.dtype))


@Program
def _can_widen(kernel: Any, samples: jax.ShapeDtypeStruct) -> bool:
    with jax.enable_x64():
        kernel, X = widened((kernel, jnp.zeros(samples.shape, samples.dtype)))
        try:
            program = jax.make_jaxpr(lambda X: kernel._reduced()._between(X).stored().matrix)(X)
        except TypeError:
            return False
    return not re.search(r"\b(random_bits|threefry2x32|pure_callback)\b", str(program))
