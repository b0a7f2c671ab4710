"""A head that `save` and `load` know, so it needs no template."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from ..checks import require_choice

ACTIVATIONS = ("gelu", "relu", "sigmoid", "tanh")


class Dense(eqx.Module):
    """Affine maps through `sizes` on the flattened input, with `activation` between them."""

    weights: tuple[Float[Array, "_ _"], ...]
    biases: tuple[Float[Array, " _"], ...]
    activation: str = eqx.field(static=True)

    def __init__(
        self, sizes: Sequence[int], activation: str = "relu", *, key: PRNGKeyArray
    ) -> None:
        require_choice(activation, ACTIVATIONS, "activation")
        if len(sizes) < 2:
            raise ValueError(f"sizes must run from the input's size to the output's; got {sizes}.")
        initializer = jax.nn.initializers.glorot_uniform()
        shapes = list(itertools.pairwise(sizes))
        keys = jax.random.split(key, len(shapes))
        self.weights = tuple(map(initializer, keys, shapes))
        self.biases = tuple(jnp.zeros(size) for size in sizes[1:])
        self.activation = activation

    def __call__(self, x: Inexact[Array, "..."]) -> Inexact[Array, " outputs"]:
        if x.size != len(self.weights[0]):
            raise ValueError(f"Dense takes {len(self.weights[0])} numbers; got shape {x.shape}.")
        x = x.ravel()
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (getattr(jax.nn, self.activation)(x) if depth else x) @ weight + bias
        return x
