"""Comparing images patch by patch."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from ..checks import require_count
from .base import GramKernel, Kernel, require_scalar_kernel


class PatchMean(GramKernel):
    """`mean_p kernel(patch_p x, patch_p y)`, for images of shape `(H, W)` or `(H, W, channels)`.

    The patches are the `size×size` windows inside the image, `stride` pixels apart.
    """

    kernel: Kernel
    size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __init__(self, kernel: Kernel, size: int, stride: int = 1) -> None:
        self.kernel = require_scalar_kernel(kernel)
        self.size = require_count(size, "The patch size")
        self.stride = require_count(stride, "stride")

    def patches(self, X: Inexact[Array, "n ..."]) -> Inexact[Array, "n rows columns D"]:
        """Each patch, flattened in the order row, column, channel."""
        if X.ndim not in (3, 4) or min(X.shape[1:3]) < self.size:
            raise ValueError(
                f"Patches of size {self.size} need images of shape (H, W) or (H, W, channels), at "
                f"least that high and wide; got samples of shape {X.shape[1:]}."
            )
        X = X[..., None] if X.ndim == 3 else X

        def windows(X: Array, axis: int) -> Array:
            span = X.shape[axis] - self.size + 1
            shifts = [
                jax.lax.slice_in_dim(X, start, start + span, self.stride, axis)
                for start in range(self.size)
            ]
            return jnp.concatenate(shifts, axis=-1)

        return windows(windows(X, axis=2), axis=1)

    def _inputs_of_parts(self, X: Array) -> Array:
        return jax.lax.collapse(self.patches(X), 0, 3)

    def _gram(self, X: Array, Z: Array | None) -> Array:
        def by_position(images: Array) -> Array:
            return jax.lax.collapse(self.patches(images), 1, 3).swapaxes(0, 1)

        pairs = by_position(X), None if Z is None else by_position(Z)
        gram = jax.checkpoint(lambda X, Z: self.kernel._gram(X, Z), prevent_cse=False)
        like = jax.eval_shape(gram, *jax.tree.map(lambda patches: patches[0], pairs))
        total, _ = jax.lax.scan(
            lambda total, pair: (total + gram(*pair), None),
            jnp.zeros(like.shape, like.dtype),
            pairs,
        )
        return total / len(pairs[0])
