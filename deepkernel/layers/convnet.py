"""A small convolutional network, the baseline that kernel layers are compared with."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


class ConvNet(eqx.Module):
    """LeNet's body and a head: convolutions, each followed by ReLU and 2×2 max pooling.

    It takes one image, of shape `(H, W)` or `(H, W, channels[0])`. `save` and `load` know it.
    """

    filters: tuple[Float[Array, "size size _ _"], ...]
    biases: tuple[Float[Array, " _"], ...]
    head: Any

    def __init__(
        self, channels: Sequence[int], size: int = 5, head: Any = None, *, key: PRNGKeyArray
    ) -> None:
        shapes = [(size, size, *pair) for pair in itertools.pairwise(channels)]
        keys = jax.random.split(key, len(shapes))
        self.filters = tuple(map(jax.nn.initializers.he_uniform(), keys, shapes))
        self.biases = tuple(jnp.zeros(count) for count in channels[1:])
        self.head = head

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        x = jnp.atleast_3d(x)
        for filters, bias in zip(self.filters, self.biases, strict=True):
            if min(x.shape[:2]) <= len(filters):
                raise ValueError(f"A {x.shape[:2]} image is too small for this many convolutions.")
            options = (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x[None], filters, *options)[0]
            rows, columns = x.shape[0] // 2, x.shape[1] // 2
            windows = x[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, -1)
            x = jax.nn.relu(windows.max(axis=(1, 3)) + bias[None, None])
        return x if self.head is None else self.head(x)
