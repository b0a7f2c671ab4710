"""Any function or Equinox module as a link of a chain."""

import inspect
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
    if _takes_vectors(link):
        X = X.reshape(len(X), -1)
    if key is None:
        return jax.vmap(eqx.nn.inference_mode(link))(X)
    if "key" not in inspect.signature(link).parameters:
        return jax.vmap(link)(X)
    return jax.vmap(lambda x, key: link(x, key=key))(X, jax.random.split(key, len(X)))


def _takes_vectors(module: Any) -> bool:
    """Given a matrix, these would multiply it and broadcast their bias without complaint."""
    if isinstance(module, eqx.nn.Sequential):
        return len(module) > 0 and _takes_vectors(module[0])
    if isinstance(module, eqx.nn.Linear):
        return module.in_features != "scalar"
    return isinstance(module, eqx.nn.MLP) and module.in_size != "scalar"
