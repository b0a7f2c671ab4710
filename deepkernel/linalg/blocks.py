"""The Gram operator that is held as independent blocks, and its system."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .bases import Basis, Stacks
from .basics import einsum
from .cholesky import unwhiten
from .gram import Dense, Gram, Scales
from .jitter import jitter as least_jitter
from .systems import System


class Blocks(Gram):
    """Its `pieces` are stacks of `Dense` operators, whose methods work only inside `basis.each`."""

    _pieces: Stacks
    _basis: Basis = eqx.field(static=True)
    is_real: bool = eqx.field(static=True)  # as a matrix, whatever its blocks are

    @classmethod
    def of(cls, stacks: Stacks, basis: Basis, is_real: bool) -> "Blocks":
        """From arrays of shape `(count, n, p, m, p)`."""

        def dense(block: Array) -> Dense:
            n, p, m, _ = block.shape
            return Dense(block.reshape(n * p, m * p), p)

        return cls(basis.each(dense, stacks, at_once=True), basis, is_real)

    @property
    def basis(self) -> Basis:
        return self._basis

    @property
    def pieces(self) -> Stacks:
        return self._pieces

    def of_pieces(self, pieces: Stacks) -> "Blocks":
        return dataclasses.replace(self, _pieces=pieces)

    @property
    def shape(self) -> tuple[int, int, int]:
        (_, rows, columns), p = self.pieces[0].matrix.shape, self.pieces[0].block
        return rows // p, columns // p, math.prod(self.basis.shape)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.basis.shape

    def _apply(self, coefficients: Array) -> Array:
        def product(part: Array, block: Dense) -> Array:
            return einsum("iplq,lqk->ipk", _by_sample(block), part)

        return self.basis.mapped(product, coefficients, self.pieces, at_once=True)

    def dense(self) -> Array:
        n, m, d = self.shape
        identity = jnp.eye(d, dtype=self._dtype)[None]

        def product(part: Array, block: Dense) -> Array:
            products = einsum("iplq,qk->ilpk", _by_sample(block), part[0])
            return jax.lax.collapse(products, 0, 2)

        blocks = self.basis.mapped(product, identity, self.pieces, at_once=True)
        return blocks.reshape(n, m, d, d).swapaxes(1, 2).reshape(n * d, m * d)

    def diagonal(self) -> Array:
        own = self._at_once(lambda block: einsum("ipiq->ipq", _by_sample(block)))
        return self.basis.diagonal(own).ravel().astype(self._dtype)

    def _factor(self, noise: Any = 0.0, **options: Any) -> System:
        # The transform leaves the largest block's rounding errors in all the others.
        options = {"scale": self.largest_variance} | options
        return self.system_of(self.basis.each(lambda x: x._factor(noise, **options), self.pieces))

    def _scaled(self, rows: Scales, columns: Scales) -> Gram:
        parts = (None if x is None else self.basis.scales(x) for x in (rows, columns))
        return self.of_pieces(self.basis.each(Dense._scaled, self.pieces, *parts, at_once=True))

    def system_of(self, pieces: Stacks) -> System:
        noise = jnp.concatenate([system.noise for system in pieces]).max(axis=0)
        return BlockSystem(self.shape[0], self.shape[2], noise, self.basis, pieces)

    def unwhiten(self, weights: Any, jitter: float) -> Array:
        rows = self._size() * max(piece.block for piece in self.pieces)
        rounding = least_jitter(rows, self._dtype, worst_case=True) * self.largest_variance
        least = jnp.maximum(jitter * self.diagonal().real.mean(), rounding)

        def solve(part: Array, block: Dense) -> Array:
            return unwhiten(block.matrix, jax.lax.collapse(part, 0, 2), 0.0, least).reshape(
                part.shape
            )

        solved = self.basis.mapped(solve, self._columns(weights), self.pieces)
        return solved.reshape(np.shape(weights))

    def repeated(self, matrix: Array) -> Gram:
        if jnp.iscomplexobj(matrix) and self.is_real:
            return super().repeated(matrix)

        def like(block: Dense) -> Dense:
            identity = jnp.eye(block.block, dtype=block.matrix.dtype)
            return block.holding(jnp.kron(matrix, identity))

        return self.of_pieces(self._at_once(like))

    def representative(self) -> Dense:
        size = max(piece.block for piece in self.pieces)
        return Dense(self.largest_variance * jnp.eye(size, dtype=self._dtype), size)

    @property
    def largest_variance(self) -> Array:
        return jnp.concatenate(self._at_once(lambda block: block.largest_variance)).max()

    @property
    def factor_rows(self) -> int:
        size = sum(piece.matrix.size * piece.matrix.dtype.itemsize for piece in self.pieces)
        return math.isqrt(size // self._dtype.itemsize)

    def _at_once(self, function: Any) -> Stacks:
        return self.basis.each(function, self.pieces, at_once=True)

    @property
    def _dtype(self) -> np.dtype:
        dtype = self.pieces[0].matrix.dtype
        return np.finfo(dtype).dtype if self.is_real else dtype


def _by_sample(block: Dense) -> Array:
    n, m, p = block.shape
    return block.matrix.reshape(n, p, m, p)


def share_blocks(*grams: Gram) -> bool:
    """Whether they are all held as blocks of one kind."""
    return isinstance(grams[0], Blocks) and len(set(map(jax.tree.structure, grams))) == 1


class BlockSystem(System):
    basis: Basis = eqx.field(static=True)
    _pieces: Stacks

    @property
    def pieces(self) -> Stacks:
        return self._pieces

    @property
    def _outputs(self) -> tuple[int, ...]:
        return self.basis.shape

    def _solve(self, rhs: Array) -> Array:
        return self.basis.mapped(lambda part, system: system._solve(part), rhs, self.pieces)

    def log_determinant(self) -> Array:
        logs = self.basis.each(lambda system: system.log_determinant(), self.pieces)
        return self.basis.total(logs, by_copy=True)

    def _left_out(self, solution: Array) -> Array:
        return self.basis.mapped(lambda x, system: system._left_out(x), solution, self.pieces)

    def _colored(self, normals: Array) -> Array:
        return self.basis.mapped(lambda x, system: system._colored(x), normals, self.pieces)
