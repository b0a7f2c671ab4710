"""Finite groups that permute coordinates, and the bases that split their algebras into blocks."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from . import linalg
from .linalg.bases import Basis, Stacks

MOST_ELEMENTS, MOST_COORDINATES = 5040, 4096

Table = tuple[tuple[int, ...], ...]


class Action(Basis):
    """A group that acts on the leading axes of a sample. Any further axes are channels."""

    @property
    @abc.abstractmethod
    def elements(self) -> np.ndarray:
        """What `moved` takes, one for each element."""

    @property
    @abc.abstractmethod
    def generating(self) -> np.ndarray:
        """Those that generate the group."""

    @property
    @abc.abstractmethod
    def orbits(self) -> np.ndarray:
        """For each coordinate, the first one that the group can move it to."""

    @abc.abstractmethod
    def moved(self, element: Any, X: Array) -> Array: ...

    @abc.abstractmethod
    def blocks_of(self, weights: Inexact[Array, "n m G"]) -> Stacks:
        """The blocks `(count, n, p, m, p)` of each `Σ_g weights[i, l, g]·ρ(g)`."""

    def for_values(self, dtype: Any) -> "Action":
        """The basis that suits weights of this dtype."""
        return self

    def over_elements(
        self, function: Callable[..., Array], X: Array, Z: Array
    ) -> Inexact[Array, "n m G"]:
        """`function(X, ρ(g) Z)` for each element."""
        one = jax.checkpoint(lambda g: function(X, self.moved(g, Z)), prevent_cse=False)
        return jnp.moveaxis(jax.lax.map(one, self.elements), 0, -1)

    def squared_distances(
        self, X: Array, Z: Array, lengthscale: Float[Array, " D"], squared: Callable[..., Array]
    ) -> Float[Array, "n m G"]:
        """The same for the squared Euclidean distance, which `squared` gives for flat samples."""

        def between(X: Array, Z: Array) -> Array:
            return squared(*(A.reshape(len(A), len(lengthscale)) for A in (X, Z)), lengthscale)

        return self.over_elements(between, X, Z)

    def tied(self, values: Float[Array, "..."]) -> Float[Array, "..."]:
        """One number for each entry of a sample, averaged over each orbit."""
        flat = values.reshape(len(self.orbits), -1)
        counts = np.bincount(self.orbits)[self.orbits, None].astype(values.dtype)
        sums = jax.ops.segment_sum(flat, self.orbits, len(flat))
        return (sums[self.orbits] / counts).reshape(values.shape)


@dataclasses.dataclass(frozen=True)
class Cyclic(Action):
    """The shifts of a periodic grid. For real matrices, the FFT keeps half of the frequencies."""

    shape: tuple[int, ...]
    is_real: bool = True

    @property
    def elements(self) -> np.ndarray:
        return np.indices(self.shape, np.int32).reshape(len(self.shape), -1).T

    @property
    def generating(self) -> np.ndarray:
        return np.eye(len(self.shape), dtype=np.int32)

    @property
    def orbits(self) -> np.ndarray:
        return np.zeros(math.prod(self.shape), np.int32)

    @property
    def layout(self) -> tuple[tuple[np.ndarray, int, int], ...]:
        last = np.arange(self._spectrum[-1])
        has_conjugate = self.is_real & (2 * last % self.shape[-1] != 0)
        return ((np.broadcast_to(1 + has_conjugate, self._spectrum).ravel(), 1, 1),)

    def for_values(self, dtype: Any) -> "Cyclic":
        return Cyclic(self.shape, np.dtype(dtype).kind != "c")

    def moved(self, element: Any, X: Array) -> Array:
        return jnp.roll(X, element, tuple(range(1, 1 + len(self.shape))))

    def blocks_of(self, weights: Array) -> Stacks:
        return (jnp.moveaxis(self._forward(weights), -1, 0)[:, :, None, :, None],)

    def split(self, values: Array) -> Stacks:
        if self.is_real and jnp.iscomplexobj(values):
            values = jnp.concatenate([values.real, values.imag], axis=2)
        return (self._forward(values.mT, "ortho").transpose(2, 0, 1)[:, :, None],)

    def join(self, pieces: Stacks, like: Array) -> Array:
        values = self._backward(pieces[0][:, :, 0].transpose(1, 2, 0), "ortho").mT
        if self.is_real and jnp.iscomplexobj(like):
            return jax.lax.complex(*jnp.split(values, 2, axis=2))
        return values

    def diagonal(self, blocks: Stacks) -> Array:
        values, size = blocks[0][:, :, 0, 0].real, math.prod(self.shape)
        mean = linalg.matmul((self.layout[0][0] / size).astype(values.dtype), values)
        return jnp.broadcast_to(mean[:, None], (len(mean), size))

    def squared_distances(self, X: Array, Z: Array, lengthscale: Array, squared: Any) -> Array:
        """By one cross-correlation, which cancels, and so takes float64."""
        return linalg.in_float64(self._by_correlation, X, Z, lengthscale)

    def _by_correlation(self, X: Array, Z: Array, lengthscale: Array) -> Array:
        size, real = math.prod(self.shape), Cyclic(self.shape)
        x, z = (A.reshape(len(A), size, len(lengthscale) // size).mT for A in (X, Z))
        origin = jax.lax.stop_gradient(z).mean(axis=(0, 2), keepdims=True)
        x, z = ((A - origin) / lengthscale.reshape(1, size, -1).mT for A in (x, z))
        if jnp.iscomplexobj(x):
            x, z = (jnp.concatenate([A.real, A.imag], axis=1) for A in (x, z))
        spectra = (real._forward(x)[:, None] * real._forward(z).conj()[None]).sum(axis=2)
        squares = (x**2).sum(axis=(1, 2))[:, None] + (z**2).sum(axis=(1, 2))[None]
        return squares[..., None] - 2 * real._backward(spectra)

    @property
    def _spectrum(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] // 2 + 1) if self.is_real else self.shape

    def _forward(self, flat: Array, norm: str | None = None) -> Array:
        transform, axes = (
            jnp.fft.rfftn if self.is_real else jnp.fft.fftn,
            range(-len(self.shape), 0),
        )
        spectrum = transform(flat.reshape(*flat.shape[:-1], *self.shape), None, tuple(axes), norm)
        return spectrum.reshape(*flat.shape[:-1], math.prod(self._spectrum))

    def _backward(self, flat: Array, norm: str | None = None) -> Array:
        transform = jnp.fft.irfftn if self.is_real else jnp.fft.ifftn
        spectrum, axes = flat.reshape(*flat.shape[:-1], *self._spectrum), range(-len(self.shape), 0)
        values = transform(spectrum, self.shape, tuple(axes), norm)
        return values.reshape(*flat.shape[:-1], math.prod(self.shape))


@dataclasses.dataclass(frozen=True)
class Permuting(Action):
    """The group of the maps `x ↦ signs[j]·x[generators[j]]`. Its blocks are real."""

    generators: Table
    signs: Table
    shape: tuple[int, ...]

    @property
    def elements(self) -> np.ndarray:
        return _closure(self.generators, self.signs)

    @property
    def generating(self) -> np.ndarray:
        return np.stack([self.generators, self.signs], axis=1).astype(np.int32)

    @property
    def orbits(self) -> np.ndarray:
        return self.elements[:, 0].min(axis=0)

    @property
    def layout(self) -> tuple[tuple[np.ndarray, int, int], ...]:
        return tuple((np.ones(len(axes), int), *axes.shape[2:]) for axes, _ in self._irreducible)

    def moved(self, element: Any, X: Array) -> Array:
        flat = X.reshape(len(X), len(element[0]), math.prod(X.shape[1:]) // len(element[0]))
        return (element[1].astype(X.dtype)[None, :, None] * flat[:, element[0]]).reshape(X.shape)

    def blocks_of(self, weights: Array) -> Stacks:
        return tuple(
            _contracted("bgpq,ilg->biplq", matrices, weights) for _, matrices in self._irreducible
        )

    def split(self, values: Array) -> Stacks:
        parts = (_contracted("bapq,iak->bipqk", axes, values) for axes, _ in self._irreducible)
        return tuple(jax.lax.collapse(part, 3) for part in parts)

    def join(self, pieces: Stacks, like: Array) -> Array:
        terms = [
            _contracted("bapq,bipqk->iak", axes, part.reshape(*part.shape[:3], q, like.shape[2]))
            for (axes, _), (_, _, q), part in zip(
                self._irreducible, self.layout, pieces, strict=True
            )
        ]
        return jax.tree.reduce(jnp.add, terms)

    def diagonal(self, blocks: Stacks) -> Array:
        terms = [
            _contracted("bapr,btpr->ta", np.einsum("bapq,barq->bapr", axes, axes), stack.real)
            for (axes, _), stack in zip(self._irreducible, blocks, strict=True)
        ]
        return jax.tree.reduce(jnp.add, terms)

    @property
    def _irreducible(self) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        return _irreducible(self.generators, self.signs)


def _contracted(indices: str, constants: np.ndarray, values: Array) -> Array:
    return linalg.einsum(indices, constants.astype(np.finfo(values.dtype).dtype), values)


def checked_generators(generators: Any, signs: Any) -> tuple[Table, Table]:
    """Refuses what generates no group, or one that is too large."""
    rows = [np.asarray(row) for row in generators] if np.iterable(generators) else []
    size = rows[0].size if rows else 0
    if not size or not all(
        row.shape == (size,) and row.dtype.kind in "iu" and (np.sort(row) == np.arange(size)).all()
        for row in rows
    ):
        raise ValueError(
            "generators must be a list of permutations, each with the integers from 0 to d − 1 "
            f"once, as in [[1, 2, 0]]; got {generators!r:.80}."
        )
    if size > MOST_COORDINATES:
        raise ValueError(
            f"A group permutes at most {MOST_COORDINATES:,} coordinates; got {size:,}."
        )
    signs = [1] * len(rows) if signs is None else signs
    given = [np.asarray(row) for row in signs] if np.iterable(signs) else []
    if len(given) != len(rows) or not all(
        row.shape in ((), (size,)) and np.isin(row, (1, -1)).all() for row in given
    ):
        raise ValueError(
            f"signs must list, for each of {len(rows)} generators, 1 or −1, or {size} of those; "
            f"got {signs!r:.80}."
        )
    tables = (
        tuple(tuple(row.tolist()) for row in rows),
        tuple(tuple(np.broadcast_to(row, size).astype(int).tolist()) for row in given),
    )
    _closure(*tables)
    return tables


@functools.lru_cache(maxsize=32)
def _closure(generators: Table, signs: Table) -> np.ndarray:
    """Each element's permutation and signs, `(G, 2, d)`, with the identity first."""
    size = len(generators[0])
    found = [np.stack([np.arange(size), np.ones(size)]).astype(np.int32)]
    seen, pairs = {found[0].tobytes()}, np.stack([generators, signs], axis=1).astype(np.int32)
    for element in found:  # which grows
        for order, sign in pairs:
            product = np.stack([element[0, order], sign * element[1, order]])
            if product.tobytes() not in seen:
                seen.add(product.tobytes())
                found.append(product)
        if len(found) > MOST_ELEMENTS:
            raise ValueError(
                f"These generators give over {MOST_ELEMENTS:,} elements, and a kernel sums over "
                "them all. Use a subgroup, or for the shifts of a grid, symmetries.Shifts."
            )
    return np.stack(found)


@functools.lru_cache(maxsize=8)
def independent_elements(generators: Table, signs: Table) -> tuple[np.ndarray, np.ndarray]:
    """The first elements whose matrices span the group's, and the inverse of their Gram matrix."""
    orders, flips = _closure(generators, signs).swapaxes(0, 1)
    chosen, inverse = [], np.zeros((0, 0))
    for index, (order, flip) in enumerate(zip(orders, flips, strict=True)):
        overlaps = ((orders[chosen] == order) * flips[chosen] * flip).sum(axis=1)
        weights = inverse @ overlaps
        if (rest := len(order) - overlaps @ weights) > 1e-6:
            chosen.append(index)
            column = np.append(weights, -1)
            inverse = np.pad(inverse, (0, 1)) + np.outer(column, column) / rest
    return np.array(chosen), inverse


@functools.lru_cache(maxsize=8)
def _irreducible(generators: Table, signs: Table) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """For each stack, its axes `(count, d, p, q)` and the elements' matrices `(count, G, p, p)`.

    A generic symmetric matrix that commutes with the group has irreducible eigenspaces. Saved
    weights are in these axes, so nothing here may depend on an eigensolver's choices.
    """
    orders, flips = _closure(generators, signs).swapaxes(0, 1)
    size, random = orders.shape[1], np.random.RandomState(0)  # NumPy never changes this stream
    generic = random.standard_normal((size, size))
    commuting = sum(
        np.outer(s, s) * generic[np.ix_(o, o)] for o, s in zip(orders, flips, strict=True)
    )
    values, vectors = np.linalg.eigh(commuting + np.transpose(commuting))
    edges = np.flatnonzero(np.diff(values) > 1e-11 * np.abs(values).max()) + 1

    kinds: list[tuple[np.ndarray, list[np.ndarray]]] = []  # the matrices, and each copy's axes
    for space in np.split(vectors, edges, axis=1):
        p = space.shape[1]
        axes = space @ _nearest_orthogonal(space.T @ generic[:, :p])
        matrices = axes.T @ (flips[..., None] * axes[orders])
        for first, copies in kinds:
            if first.shape == matrices.shape and np.allclose(
                np.einsum("gaa->g", first), np.einsum("gaa->g", matrices), atol=1e-6
            ):
                intertwiner = (matrices @ generic[:p, :p] @ first.mT).sum(axis=0)
                copies.append(axes @ _nearest_orthogonal(intertwiner))
                break
        else:
            kinds.append((matrices, [axes]))

    stacks: dict[tuple[int, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
    for matrices, copies in kinds:
        axes = np.stack(copies, axis=-1)
        stacks.setdefault(axes.shape, []).append((axes, matrices))
    return tuple(
        (np.stack([axes for axes, _ in blocks]), np.stack([matrices for _, matrices in blocks]))
        for blocks in stacks.values()
    )


def _nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right
