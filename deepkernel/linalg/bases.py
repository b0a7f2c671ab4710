"""Bases of a kernel's outputs, in which its Gram operator falls apart into independent blocks.

A stack holds the blocks of one size along axis 0.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from ..devices import by_platform

Stacks = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Whole:
    """No change of basis: there is one block, which stands in no stack."""

    def each(self, function: Callable[..., Any], *pieces: Any, at_once: bool = False) -> Any:
        return function(*pieces)

    def split(self, values: Array) -> Any:
        return values

    def join(self, pieces: Any, like: Array) -> Array:
        return pieces

    def mapped(
        self, function: Callable[..., Array], values: Array, *pieces: Any, at_once: bool = False
    ) -> Array:
        return function(values, *pieces)

    def listed(self, values: Any) -> Array:
        return values

    def total(self, terms: Any, *, by_copy: bool) -> Array:
        return terms

    def diagonal(self, blocks: Any) -> Array:
        return jnp.diagonal(blocks, axis1=1, axis2=2).real


WHOLE = Whole()


class Basis(abc.ABC):
    """Orthonormal coordinates for outputs of one `shape`. It is hashable, and holds no JAX array.

    A stack has `count` blocks of size `p`, and each of those acts on `q` copies of its space.
    """

    shape: tuple[int, ...]

    @property
    @abc.abstractmethod
    def layout(self) -> tuple[tuple[np.ndarray, int, int], ...]:
        """For each stack: how many blocks each stands for (itself, and a conjugate that is left
        out), then `p` and `q`.
        """

    @abc.abstractmethod
    def split(self, values: Inexact[Array, "n d k"]) -> Stacks:
        """Arrays of shape `(count, n, p, columns)`."""

    @abc.abstractmethod
    def join(self, pieces: Stacks, like: Array) -> Inexact[Array, "n d k"]:
        """The reverse, for values with the columns and dtype of `like`."""

    @abc.abstractmethod
    def diagonal(self, blocks: Stacks) -> Float[Array, "t d"]:
        """Of `t` Hermitian matrices, from their blocks `(count, t, p, p)`."""

    def scales(self, scales: Float[Array, "#n 1"]) -> Stacks:
        """Each block's part of these factors on the outputs."""
        return tuple(jnp.broadcast_to(scales, (len(x), *scales.shape)) for x, *_ in self.layout)

    def each(self, function: Callable[..., Any], *pieces: Any, at_once: bool = False) -> Stacks:
        """`function` of each block's entries in `pieces`, which are stacks or None.

        Only a function that factors and solves nothing may run `at_once` on a CPU. There, batched
        LAPACK calls wait for XLA's own threads, and as many of them as cores wait forever.
        """
        stacks = ([None] * len(self.layout) if each is None else each for each in pieces)
        results: list[Any] = []
        for entries in zip(*stacks, strict=True):
            if at_once or by_platform(cpu=False, accelerator=True):
                results.append(jax.vmap(function)(*entries))
            else:
                entries = after(results[-1], entries) if results else entries
                results.append(jax.lax.map(lambda entry: function(*entry), entries))
        return tuple(results)

    def mapped(
        self, function: Callable[..., Array], values: Array, *pieces: Any, at_once: bool = False
    ) -> Array:
        """`function` of each block's part of `values`, and of its entries in `pieces`."""
        return self.join(self.each(function, self.split(values), *pieces, at_once=at_once), values)

    def listed(self, values: Stacks) -> Float[Array, " all"]:
        """Each block's row of numbers, as often as that block stands in the whole matrix."""
        rows = zip(values, self.layout, strict=True)
        return jnp.concatenate([jnp.repeat(x, n * q, axis=0).ravel() for x, (n, _, q) in rows])

    def total(self, terms: Stacks, *, by_copy: bool) -> Float[Array, ""]:
        """The sum of a number for each block, over the whole matrix."""
        counts = (pairs * (q if by_copy else 1) for pairs, _, q in self.layout)
        sums = [(x * n.astype(x.dtype)).sum() for x, n in zip(terms, counts, strict=True)]
        return jax.tree.reduce(jnp.add, sums)


@dataclasses.dataclass(frozen=True)
class Coordinates(Basis):
    """The outputs' own coordinates, with a block for each column of so many `rows`."""

    shape: tuple[int, ...]
    rows: int

    @property
    def layout(self) -> tuple[tuple[np.ndarray, int, int], ...]:
        return ((np.ones(math.prod(self.shape) // self.rows, int), self.rows, 1),)

    def split(self, values: Array) -> Stacks:
        return (jnp.moveaxis(values.reshape(len(values), self.rows, -1, values.shape[2]), 2, 0),)

    def join(self, pieces: Stacks, like: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(pieces[0], 0, 2), 1, 3)

    def diagonal(self, blocks: Stacks) -> Array:
        entries = jnp.diagonal(blocks[0], axis1=2, axis2=3).real
        return jax.lax.collapse(jnp.moveaxis(entries, 0, 2), 1)

    def scales(self, scales: Array) -> Stacks:
        scales = jnp.broadcast_to(scales, (len(scales), math.prod(self.shape)))
        return (self.split(scales[..., None])[0][..., 0],)


def after(earlier: Any, arrays: Any) -> Any:
    """The same arrays, which XLA must wait for: a user's `vmap` makes batched calls of any loop."""
    zero = 0 * jax.tree.leaves(earlier)[0].ravel()[:1].real.sum()
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), arrays)
