"""Any function or Equinox module as a link of a chain."""

import inspect
import math
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, Shaped

from .base import Layer


def apply_link(
    link: Any, X: Shaped[Array, "n ..."], key: PRNGKeyArray | None = None
) -> Shaped[Array, "n ..."]:
    """`link` on each sample. Without a key, modules run in inference mode: no dropout."""
    if isinstance(link, Layer):
        return link.apply(X)
    if (size := _vector_size(link)) is not None:
        if math.prod(X.shape[1:]) != size:
            raise ValueError(
                f"This {type(link).__name__} takes {size} numbers, but what comes before it gives "
                f"samples of shape {X.shape[1:]}."
            )
        X = X.reshape(len(X), size)
    with jax.default_matmul_precision("highest"):  # the outputs may feed a Gram matrix
        if key is None:
            return jax.vmap(eqx.nn.inference_mode(link))(X)
        if "key" not in inspect.signature(link).parameters:
            return jax.vmap(link)(X)
        return jax.vmap(lambda x, key: link(x, key=key))(X, jax.random.split(key, len(X)))


def _vector_size(module: Any) -> int | None:
    """The input size of modules that, given a matrix, would broadcast their bias in silence."""
    if isinstance(module, eqx.nn.Sequential | eqx.nn.MLP) and module.layers:
        return _vector_size(module.layers[0])
    if isinstance(module, eqx.nn.Linear) and module.in_features != "scalar":
        return module.in_features
    return None
