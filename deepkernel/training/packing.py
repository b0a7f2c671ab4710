"""Small parameters end to end. XLA compiles each line of an optimizer once for every array."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..checks import is_traced

_SMALL = 2**16  # numbers; a larger array is not worth copying


class _Layout(NamedTuple):
    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: PyTree[Array]) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def groups(self) -> list[list[int]]:
        """The places of the leaves that share each array."""
        groups: dict[Any, list[int]] = {}
        for place, leaf in enumerate(self.leaves):
            groups.setdefault(leaf.dtype.name if leaf.size <= _SMALL else place, []).append(place)
        return list(groups.values())


class Packed(eqx.Module):
    """A tree of arrays as fewer. NumPy joins and cuts concrete ones, and compiles nothing."""

    arrays: tuple[Any, ...]
    layout: _Layout = eqx.field(static=True)

    @classmethod
    def of(cls, tree: PyTree[Array]) -> Self:
        leaves, layout = jax.tree.leaves(tree), _Layout.of(tree)

        def joined(parts: list[Any]) -> Any:
            if is_traced(parts):
                return jnp.concatenate([part.ravel() for part in parts])
            whole = np.concatenate([np.asarray(part).ravel() for part in parts])
            return jax.device_put(whole, _place(parts[0]))

        groups = ([leaves[place] for place in group] for group in layout.groups)
        return cls(tuple(joined(parts) if parts[1:] else parts[0] for parts in groups), layout)

    @property
    def tree(self) -> PyTree[Array]:
        leaves: list[Any] = list(self.layout.leaves)
        for array, group in zip(self.arrays, self.layout.groups, strict=True):
            shapes, parts = [leaves[place].shape for place in group], [array]
            if group[1:]:
                edges = list(itertools.accumulate(map(math.prod, shapes[:-1])))
                cut = (
                    jnp.split(array, edges)
                    if is_traced(array)
                    else np.split(np.array(array), edges)
                )
                parts = [part.reshape(shape) for part, shape in zip(cut, shapes, strict=True)]
                parts = parts if is_traced(array) else jax.device_put(parts, _place(array))
            for place, part in zip(group, parts, strict=True):
                leaves[place] = part
        return jax.tree.unflatten(self.layout.structure, leaves)


def _place(array: Any) -> Any:
    """The devices that its owner has put a whole copy on, if any."""
    is_placed = isinstance(array, Array) and array.committed and array.is_fully_replicated
    return array.sharding if is_placed else None


def packed_like(params: PyTree[Array], tree: PyTree[Array]) -> PyTree[Array]:
    """`tree`, with each part packed that is laid out like `params`."""
    layout = _Layout.of(params)

    def is_alike(part: Any) -> bool:
        return jax.tree.structure(part) == layout.structure and _Layout.of(part) == layout

    return jax.tree.map(lambda x: Packed.of(x) if is_alike(x) else x, tree, is_leaf=is_alike)


def unpacked(tree: PyTree) -> PyTree:
    def is_packed(part: Any) -> bool:
        return isinstance(part, Packed)

    return jax.tree.map(lambda x: x.tree if is_packed(x) else x, tree, is_leaf=is_packed)


def unpacking(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer` for packed parameters, which it gets to see apart."""
    update: Any = eqx.Partial(_update, optimizer)
    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _update(
    optimizer: Any,
    gradient: Packed,
    state: Any,
    params: Packed,
    *,
    value: Array,
    grad: Packed,
    value_fn: Callable[[Any], Array],
) -> tuple[Packed, Any]:
    update, slopes = optax.with_extra_args_support(optimizer).update, gradient.tree
    updates, state = update(slopes, state, params.tree, value=value, grad=slopes, value_fn=value_fn)
    return Packed.of(optax.tree.cast_like(updates, slopes)), state
