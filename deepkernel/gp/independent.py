"""Outputs that share a kernel, and are conditioned each on its own."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .. import linalg
from ..kernels.matrix import StructuredKernel
from ..linalg.bases import Coordinates
from ..linalg.blocks import Blocks


class Independent(StructuredKernel):
    """`kernel` for each column of outputs of one `shape`, as a dense block of its own."""

    kernel: Any
    shape: tuple[int, ...] = eqx.field(static=True)

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        gram = self.kernel._formed(X, Z)
        (n, m, d), matrix = gram.shape, gram.dense()
        basis = Coordinates(self.shape, d)
        stack = jnp.broadcast_to(matrix.reshape(n, d, m, d), (len(basis.layout[0][0]), n, d, m, d))
        return Blocks.of((stack,), basis, not jnp.iscomplexobj(matrix))

    def _apply(self, X: Array, Z: Array | None, coefficients: Array) -> Array:
        return self.kernel._apply(X, Z, coefficients)

    def _pair_cost(self, X: Array) -> int:
        return self.kernel._pair_cost(X)


def shared_kernel(kernel: Any) -> Any:
    return kernel.kernel if isinstance(kernel, Independent) else kernel
