"""Gram operators that multiply without forming their matrix, and the bridge to Lineax."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Inexact

from .basics import einsum, matmul, squared_modulus
from .blocks import share_blocks
from .gram import Dense, Gram
from .tiling import map_rows


class Sandwich(Gram):
    """The blocks `scalar[i, l]·left[i] right[l]`. No `scalar` means ones."""

    left: Inexact[Array, "n d p"]
    right: Inexact[Array, "m p d"]
    scalar: Inexact[Array, "n m"] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.left), len(self.right), self.left.shape[1]

    def _apply(self, coefficients: Array) -> Array:
        inner = matmul(self.right, coefficients)
        if self.scalar is None:
            return einsum("iap,pk->iak", self.left, inner.sum(axis=0))
        return matmul(self.left, einsum("il,lpk->ipk", self.scalar, inner))

    def dense(self) -> Array:
        def row(parts: tuple[Array, Any]) -> Array:
            blocks = einsum("ap,lpb->alb", parts[0], self.right)
            return blocks if parts[1] is None else parts[1][None, :, None] * blocks

        n, m, d = self.shape
        return map_rows(row, (self.left, self.scalar), m * d * d).reshape(n * d, m * d)

    def diagonal(self) -> Array:
        scalar = 1 if self.scalar is None else jnp.diagonal(self.scalar)[:, None]
        return (scalar * squared_modulus(self.left).sum(axis=2)).ravel().astype(self.left.dtype)


class Combination(Gram):
    """`scale` times the sum of `terms`."""

    terms: tuple[Gram, ...]
    scale: Any = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.terms[0].shape

    @property
    def value_shape(self) -> tuple[int, ...]:
        return max((term.value_shape for term in self.terms), key=len)

    def _apply(self, coefficients: Array) -> Array:
        return self._total(lambda term: term._apply(coefficients))

    def dense(self) -> Array:
        return self._total(lambda term: term.dense())

    def diagonal(self) -> Array:
        return self._total(lambda term: term.diagonal())

    def _total(self, part: Callable[[Gram], Array]) -> Array:
        return self.scale * functools.reduce(operator.add, map(part, self.terms))


def combination(*terms: Gram, scale: Any = 1) -> Gram:
    """A sum of scalar Gram matrices, or of blocks in one basis, is cheaper than its terms."""
    total = Combination(of_one_size(*terms), scale)
    if share_blocks(*total.terms):
        return jax.tree.map(lambda *stacks: scale * sum(stacks[1:], stacks[0]), *total.terms)
    return Dense(total.dense()) if total.shape[2] == 1 else total


def of_one_size(*grams: Gram) -> tuple[Gram, ...]:
    """The same operators, where a scalar `G` beside `d×d` blocks becomes `G ⊗ I`."""
    size, *others = sorted({gram.shape[2] for gram in grams} - {1}) or [1]
    if others:
        raise ValueError(
            f"These kernels must have values of one size; got {size} and {others[0]}. Only a "
            "scalar kernel, which stands for κ·I, fits any size."
        )
    widest = next(gram for gram in grams if gram.shape[2] == size)
    return tuple(x if x.shape[2] == size else widest.repeated(x.dense()) for x in grams)


class GramOperator(lx.FunctionLinearOperator):
    """A square Gram operator as a Lineax operator on flat vectors."""

    diagonal: Inexact[Array, " n"]

    def __init__(self, gram: Gram) -> None:
        dtype = jnp.result_type(diagonal := gram.diagonal(), jax.eval_shape(gram.mv, diagonal))
        tags = [lx.positive_semidefinite_tag, *[lx.symmetric_tag] * (dtype.kind != "c")]
        super().__init__(lambda x: gram.mv(x), jax.ShapeDtypeStruct(diagonal.shape, dtype), tags)
        self.diagonal = diagonal.astype(dtype)

    def mv(self, vector: Any) -> Inexact[Array, " n"]:
        return _in_dtype(self.fn, self.diagonal.dtype, jnp.asarray(vector))


lx.diagonal.register(GramOperator)(lambda operator: operator.diagonal)


class FromLineax(Gram):
    operator: lx.AbstractLinearOperator

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.operator.out_size(), self.operator.in_size(), 1

    def mv(self, vector: Array) -> Array:
        return _in_dtype(self.operator.mv, self.operator.in_structure().dtype, vector)

    def _apply(self, coefficients: Array) -> Array:
        return jax.vmap(self.mv, 1, 1)(coefficients[:, 0])[:, None]

    def dense(self) -> Array:
        return self.operator.as_matrix()

    def diagonal(self) -> Array:
        return lx.diagonal(self.operator)


def _in_dtype(matvec: Callable[[Array], Array], dtype: Any, vector: Array) -> Array:
    """A Lineax operator takes vectors of one dtype only."""
    if jnp.iscomplexobj(vector) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return matvec(vector.real.astype(dtype)) + 1j * matvec(vector.imag.astype(dtype))
    return matvec(vector.astype(dtype))
