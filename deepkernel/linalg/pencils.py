"""Leading eigenvectors and singular vectors in the metric of another Gram operator."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .bases import after
from .basics import adjoint, matmul
from .cholesky import solve_lower, solve_upper
from .gram import Gram
from .leading import leading_eigenpairs

Pairs = tuple[Float[Array, " rank"], Inexact[Array, "m d rank"]]


def shifted(gram: Gram, shift: Any) -> Gram:
    """`G + shift·I`."""
    return gram.blockwise(lambda x: x + shift * jnp.eye(len(x), dtype=x.dtype), at_once=True)


class Metric(eqx.Module):
    """A positive definite operator, by its Cholesky factor. Those beside it share its blocks."""

    factor: Gram

    def __init__(self, gram: Gram) -> None:
        self.factor = gram.blockwise(lambda x: jax.lax.linalg.cholesky(x, symmetrize_input=False))

    @classmethod
    def in_turn(cls, first: Gram, second: Gram) -> tuple["Metric", "Metric"]:
        """Under `vmap`, two factorizations that ran at once could wait for each other forever."""
        return (metric := cls(first)), cls(after(metric, second))

    def solve(self, columns: Inexact[Array, "m d k"]) -> Inexact[Array, "m d k"]:
        return self._divided(lambda factor, x: solve_upper(factor, solve_lower(factor, x)), columns)

    def eigenpairs(self, gram: Gram, rank: int) -> Pairs:
        """The leading ones of `G c = λ M c`, with `c* M c = I`."""

        def whitened(matrix: Array, factor: Array) -> Array:
            return solve_lower(factor, adjoint(solve_lower(factor, matrix)))

        return self._leading(gram.blockwise(whitened, self.factor), rank)

    def singular_pairs(self, cross: Gram, right: "Metric", rank: int) -> Pairs:
        """Those of `cross·right⁻¹·cross*`, which would lose its digits if it were formed."""

        def whitened(matrix: Array, left: Array, right: Array) -> Array:
            half = solve_lower(left, adjoint(solve_lower(right, adjoint(matrix))))
            return matmul(half, adjoint(half))

        return self._leading(cross.blockwise(whitened, self.factor, right.factor), rank)

    def _leading(self, whitened: Gram, rank: int) -> Pairs:
        values, vectors = leading_eigenpairs(whitened, rank)
        return values, self._divided(solve_upper, vectors.reshape(*whitened.shape[1:], rank))

    def _divided(self, solve: Callable[[Array, Array], Array], columns: Array) -> Array:
        def divided(part: Array, factor: Gram) -> Array:
            return solve(factor.dense(), jax.lax.collapse(part, 0, 2)).reshape(part.shape)

        return self.factor.basis.mapped(divided, columns, self.factor.pieces)
