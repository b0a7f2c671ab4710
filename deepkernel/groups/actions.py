"""How a finite group moves samples, and the basis that splits its algebra into blocks."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg.bases import Basis, Stacks
from .representations import Table, closure, irreducible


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
        return closure(self.generators, self.signs)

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
        return irreducible(self.generators, self.signs)


def _contracted(indices: str, constants: np.ndarray, values: Array) -> Array:
    return linalg.einsum(indices, constants.astype(np.finfo(values.dtype).dtype), values)
