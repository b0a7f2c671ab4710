"""Finite groups, whose kernel is `Σ_g κ(x, ρ(g) y) ρ(g)`."""

import abc
import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..algebras import Algebra, Circulant, GroupAlgebra
from ..checks import on_host, require_choice
from ..groups import Action, Cyclic, Permuting, Table, checked_generators
from ..linalg import Gram
from ..linalg.blocks import Blocks
from ..parameters import positive
from .base import Shape, Symmetry


class FiniteGroup(Symmetry):
    _has_words: ClassVar[bool] = False

    @abc.abstractmethod
    def _action(self, shape: Shape) -> Action: ...

    @abc.abstractmethod
    def algebra(self, shape: Shape) -> Algebra:
        """The C*-algebra that the kernel's values lie in, for samples of `shape`."""

    def output_shape(self, shape: Shape) -> Shape:
        return self._action(shape).shape

    def _metric_for(self, X: Array) -> Any:
        """A gain for each irreducible block, which commutes with the group."""
        layout = self._action(X.shape[1:]).layout
        return tuple(positive(jnp.ones(len(pairs), X.real.dtype)) for pairs, _, _ in layout)

    def _features(self, X: Array, metric: Any) -> Array:
        action = self._action(X.shape[1:])
        if metric is None:
            return X
        if [len(gains) for gains in metric] != [len(pairs) for pairs, _, _ in action.layout]:
            raise ValueError(f"This kernel was set up for another grid than {action.shape}.")
        return action.mapped(jnp.multiply, self._as_outputs(X), metric, at_once=True).reshape(
            X.shape
        )

    def _weights(self, kernel: Any, X: Array, Z: Array | None, metric: Any) -> Array:
        x = self._features(X, metric)
        z = x if Z is None else self._features(Z, metric)
        return kernel._over_group(self._action(X.shape[1:]), x, z)

    def _invariant(self, kernel: Any, X: Array, Z: Array | None, metric: Any) -> Array:
        return self._weights(kernel, X, Z, metric).sum(axis=-1)

    def _equivariant(
        self, kernel: Any, X: Array, Z: Array | None, metric: Any, scales: Any
    ) -> Gram:
        weights = self._weights(kernel, X, Z, metric)
        action = self._action(X.shape[1:]).for_values(weights.dtype)
        return Blocks.of(action.blocks_of(weights), action, not jnp.iscomplexobj(weights))

    def _check_lengthscale(self, values: Any, name: str, shape: Shape | None) -> None:
        if not self._is_shared(values, values.shape if shape is None else shape):
            raise ValueError(
                f"This {name} would break the symmetry. Give one number, or an array in the shape "
                "of a sample that is equal on all coordinates that the group exchanges."
            )

    def _is_shared(self, values: Any, shape: Shape) -> bool:
        """Whether there is one for each entry of a sample, and if known, one for each orbit."""
        try:
            orbits = self._action(shape).orbits
        except ValueError:
            return False
        if values.size != math.prod(shape) or (known := on_host(values)) is None:
            return values.size == math.prod(shape)
        by_coordinate = known.reshape(len(orbits), -1)
        return np.allclose(by_coordinate, by_coordinate[orbits], rtol=1e-4, atol=0)

    def _terms(self, shape: Shape) -> int:
        return len(self._action(shape).elements)

    def _failure(self) -> str:
        return (
            "Under a finite group, the scalar kernel must not change when the group moves both of "
            "its arguments, or it breaks the symmetry: use one of distances or inner products."
        )

    def _forms(self, shape: Shape) -> tuple[str, str]:
        form = f"a grid of shape {self.output_shape(shape)}"
        return form, form

    def _coefficient_shape(self, X: Array, channels: int | None) -> Shape:
        return self.output_shape(X.shape[1:]) + (() if channels is None else (channels,))

    def _as_outputs(self, X: Array) -> Array:
        return self._columns(X, X.shape[1:])

    def _as_matrices(self, coefficients: Array, shape: Shape) -> Array:
        return self._columns(coefficients, shape)

    def _as_blocks(self, coefficients: Array, shape: Shape) -> Array:
        return jax.lax.collapse(self._columns(coefficients, shape), 0, 2)[None]

    def _columns(self, values: Array, shape: Shape) -> Array:
        size = math.prod(self.output_shape(shape))
        return values.reshape(len(values), size, math.prod(values.shape[1:]) // size)


class Shifts(FiniteGroup):
    """The cyclic shifts of a periodic grid of `dims` axes, 1 or 2. One more axis holds channels.

    Without `dims`, a sample is a signal `(d,)`, an image `(h, w)`, or `(h, w, channels)`. So
    signals `(d, channels)` need `Shifts(1)`.
    """

    dims: int | None = eqx.field(static=True)

    def __init__(self, dims: int | None = None) -> None:
        require_choice(dims, (None, 1, 2), "dims")
        self.dims = dims and int(dims)

    def algebra(self, shape: Shape) -> Algebra:
        grid = self.output_shape(shape)
        if len(grid) == 1:
            return Circulant(grid[0])
        index = np.arange(math.prod(grid)).reshape(grid)
        return GroupAlgebra([np.roll(index, 1, axis).ravel().tolist() for axis in (0, 1)])

    def _action(self, shape: Shape) -> Cyclic:
        dims = self.dims or min(len(shape), 2)
        if not 1 <= dims <= len(shape) <= dims + 1 or 0 in shape:
            wanted = {None: "(d,), (h, w)", 1: "(d,)", 2: "(h, w)"}[self.dims]
            raise ValueError(
                f"This shift symmetry needs samples of shape {wanted}, or with a last axis of "
                f"channels; got samples of shape {shape}. Samples lie along axis 0."
            )
        return Cyclic(shape[:dims])

    def _coefficient_shape(self, X: Array, channels: int | None) -> Shape:
        if channels is not None and self.dims is None and X.ndim == 2:
            raise ValueError(
                "Signals with channels would pass for images. Use Shifts(1) in every layer."
            )
        return super()._coefficient_shape(X, channels)

    def _as_matrices(self, coefficients: Array, shape: Shape) -> Array:
        """Each signal is the first column of a circulant matrix."""
        action = self._action(shape)
        shifted = jax.vmap(action.moved, (0, None))(action.elements, coefficients)
        columns = jax.vmap(lambda c: self._columns(c, shape), out_axes=2)(shifted)
        return jax.lax.collapse(columns, 2)

    def _as_blocks(self, coefficients: Array, shape: Shape) -> Array:
        action, columns = (
            Cyclic(self.output_shape(shape), False),
            self._columns(coefficients, shape),
        )
        return math.sqrt(columns.shape[1]) * action.split(columns)[0][:, :, 0]


class Permutations(FiniteGroup):
    """The group that the maps `x ↦ signs[j]·x[generators[j]]` generate, on inputs and outputs.

    It permutes the leading axes of a sample that hold `d` coordinates, in row-major order. Any
    further axes are channels. It may have up to 5,040 elements and 4,096 coordinates.

    Args:
        generators: Permutations of the integers from 0 to `d − 1`.
        signs: For each generator 1 or −1, or one of those for each coordinate.
    """

    generators: Table = eqx.field(static=True)
    signs: Table = eqx.field(static=True)

    def __init__(self, generators: Any, signs: Any = None) -> None:
        self.generators, self.signs = checked_generators(generators, signs)

    def algebra(self, shape: Shape = ()) -> Algebra:
        return GroupAlgebra(self.generators, self.signs)

    def _action(self, shape: Shape) -> Permuting:
        size, sizes = len(self.generators[0]), list(itertools.accumulate(shape, np.multiply))
        if size not in sizes:
            raise ValueError(
                f"This symmetry permutes {size} coordinates, which the leading axes of a sample "
                f"must hold; got samples of shape {shape}."
            )
        return Permuting(self.generators, self.signs, shape[: sizes.index(size) + 1])
