"""Convolutional layers: one kernel expansion applied to every patch of an image."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..checks import require_count
from ..kernels import PatchMean, Separable
from .base import Spec
from .pointwise import PointwiseLayer, pointwise_spec
from .spec import Initializer, LayerSpec


class PatchLayer(PointwiseLayer):
    """`f(x)_p = expansion(patch_p x)`, then the mean over each `pool×pool` window.

    Images `(H, W)` or `(H, W, channels)` become `(H', W', channels')`. Shifting the image by
    `stride·pool` pixels shifts the output by one. Its norm is the expansion's.
    """

    size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    pool: int = eqx.field(static=True)

    @property
    def input_kernel(self) -> Separable:
        """The kernel on whole images that the Perron–Frobenius diagnostic uses."""
        return Separable(_patch_mean(self))

    def _apply(self, X: Array) -> Array:
        patches = _patch_mean(self).patches(X)
        rows, columns = (length // self.pool for length in patches.shape[1:3])
        if min(rows, columns) == 0:
            raise ValueError(
                f"These images have {patches.shape[1]}×{patches.shape[2]} patches, too few for "
                f"pool={self.pool}. Use smaller patches, strides or pools, or fewer layers."
            )
        patches = patches[:, : rows * self.pool, : columns * self.pool]
        values = self.expansion._apply(jax.lax.collapse(patches, 0, 3))
        windows = values.reshape(len(patches), rows, self.pool, columns, self.pool, -1)
        return windows.mean(axis=(2, 4))


class PatchSpec(Spec):
    """A patch layer for `DeepRKHM.from_data` to build. Its centers are patches, and train freely.

    Args:
        kernel: A scalar kernel on flattened patches.
        channels: The number of outputs at each position.
        size: The side of a patch. Patches stay inside the image.
        stride: The step between patches.
        pool: The side of the pooling windows. Positions that do not fill one are dropped.
        num_centers: How many patches to take as centers.
        whiten, init, jitter: As in `LayerSpec`.
    """

    expansion: LayerSpec
    size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    pool: int = eqx.field(static=True)
    num_centers: int = eqx.field(static=True)

    def __init__(
        self,
        kernel: Any,
        channels: int,
        *,
        size: int = 5,
        stride: int = 1,
        pool: int = 2,
        num_centers: int = 64,
        whiten: bool = True,
        init: Initializer | float | None = None,
        jitter: float = 1e-3,
    ) -> None:
        self.size, self.stride = require_count(size, "size"), require_count(stride, "stride")
        self.pool = require_count(pool, "pool")
        self.num_centers = require_count(num_centers, "num_centers")
        self.expansion = pointwise_spec(kernel, channels, whiten=whiten, init=init, jitter=jitter)

    def build(
        self, centers: Array, *, is_last: bool, own_centers: bool, key: PRNGKeyArray
    ) -> PatchLayer:
        patches = jax.lax.collapse(_patch_mean(self).patches(centers), 0, 3)
        pick_key, build_key = jax.random.split(key)
        # Most patches of most images are blank, so draw them in proportion to their contrast.
        by_channel = patches.reshape(len(patches), self.size**2, -1)
        contrast = by_channel.var(axis=1).mean(axis=1) + jnp.finfo(patches.dtype).tiny
        count = min(self.num_centers, len(patches))
        chosen = jax.random.choice(pick_key, patches, (count,), replace=False, p=contrast)
        expansion = self.expansion.build(chosen, is_last=False, own_centers=True, key=build_key)
        return PatchLayer(expansion, self.size, self.stride, self.pool)


def _patch_mean(layer: Any) -> PatchMean:
    return PatchMean(layer.expansion.kernel.kernel, layer.size, layer.stride)
