"""Any kernel as `G ⊗ a`, the form that the solvers take."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..kernels import MatrixKernel, Separable
from ..kernels.common import AbstractKernel


class Covariance(eqx.Module):
    """`kernel` gives `G`, with `block` rows a sample. Only a separable kernel has an `a`."""

    kernel: AbstractKernel
    a: Inexact[Array, "p p"] | None
    block: int = eqx.field(static=True)

    @classmethod
    def of(cls, kernel: AbstractKernel, X: Array) -> Self:
        kernel = paramax.unwrap(kernel)
        if isinstance(kernel, Separable):
            return cls(kernel.kernel, kernel.a, 1)
        return cls(kernel, None, kernel.value_size(X) if isinstance(kernel, MatrixKernel) else 1)

    @property
    def p(self) -> int:
        return 1 if self.a is None else len(self.a)

    @property
    def size(self) -> int:
        """How many of a sample's outputs are correlated with each other."""
        return self.block * self.p

    def stacked(self, y: Inexact[Array, "n ..."]) -> Inexact[Array, "N p k"]:
        if self.size > 1 and y.shape[1:2] != (self.size,):
            raise ValueError(
                f"This kernel's values are {self.size}×{self.size}, so y must have shape "
                f"(n, {self.size}) or (n, {self.size}, k); got {y.shape}."
            )
        return y.reshape(len(y) * self.block, self.p, math.prod(y.shape[1:]) // self.size)

    def by_sample(self, gram: Inexact[Array, "N columns"]) -> Inexact[Array, "N t block"]:
        return gram.reshape(len(gram), -1, self.block)

    def diagonal_blocks(self, X: Array) -> Inexact[Array, "n block block"]:
        return self.kernel.diag(X).reshape(len(X), self.block, self.block)

    def lifted(self, blocks: Inexact[Array, "t b b"]) -> Inexact[Array, "t bp bp"]:
        """Each block `⊗ a`."""
        return blocks if self.a is None else jax.vmap(jnp.kron, (0, None))(blocks, self.a)

    def times_a(self, values: Inexact[Array, "t bp k"]) -> Inexact[Array, "t bp k"]:
        """`(I ⊗ a)·values`."""
        if self.a is None:
            return values
        split = values.reshape(-1, self.p, values.shape[-1])
        return linalg.einsum("pq,iqk->ipk", self.a, split).reshape(values.shape)
