"""The layer of an equivariant kernel, whose outputs stay in the data's own shape."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .. import linalg
from ..kernels.matrix import Action
from .kernel_layer import KernelLayer


class EquivariantLayer(KernelLayer, init=False):
    """`f(x) = Σ_i kernel(x, z_i) c_i` for a `kernels.Equivariant`, plus a skip that mixes channels.

    Under a finite group the `c_i` have the outputs' shape. Otherwise the layer is
    `Σ_w g_w(x) w(x)`, and the `c_i` are those of `g`, an expansion in the invariant kernel with an
    output for each word.
    """

    kernel: Any
    algebra: Any

    _is_bounded: ClassVar[bool] = False

    @property
    def output_algebra(self) -> Any:
        return self.algebra

    @property
    def _action(self) -> Action:
        has_words = self.kernel.symmetry._has_words
        return self.kernel._as_invariant() if has_words else self.kernel, lambda c: c

    def _forms(self, shape: tuple[int, ...]) -> tuple[str | None, str | None]:
        return self.kernel.symmetry._forms(shape)

    def _outputs(self, values: Array, X: Array) -> Array:
        symmetry = self.kernel.symmetry
        outputs = symmetry._combined(values, X, self.kernel._scales)
        if self._skip is None:
            return outputs
        skipped = linalg.einsum("iak,kl->ial", symmetry._as_outputs(X), self._skip)
        return outputs + skipped.reshape(outputs.shape)

    def _inner_with(self, values: Array) -> Array:
        left, right = self._both(self.kernel.symmetry._as_matrices, values)
        return linalg.einsum("iak,ial->kl", left.conj(), right)

    def _squared_norm(self, kind: str, gram: linalg.Gram | None) -> Array:
        left, right = self._both(self.kernel.symmetry._as_blocks, self._at_centers(gram))
        blocks = linalg.matmul(linalg.adjoint(left), right)
        if kind == "trace":
            return jnp.trace(blocks, axis1=1, axis2=2).real.sum()
        is_scalar = blocks.shape[1] == 1
        return (blocks.real if is_scalar else jax.lax.map(linalg.operator_norm, blocks)).max()

    def _both(self, form: Any, values: Array) -> tuple[Array, Array]:
        shape = self._centers.shape[1:]
        return form(self._weights, shape), form(values, shape)
