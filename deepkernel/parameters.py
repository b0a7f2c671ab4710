"""Constrained and frozen parameters.

A parameter is a Paramax wrapper in a module's tree. Optimizers see its unconstrained arrays, and
`paramax.unwrap` gives its value.
"""

import abc
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Inexact, PyTree

from . import linalg
from .checks import as_inexact, on_host
from .printing import Printable
from .programs import SizedProgram

_LOG_LIMIT = 40.0  # the square of such a value, and of its reciprocal, is finite in float32


class Extensible(Printable):
    """A class that users subclass.

    `init=False` tells a type checker what Equinox does anyway: the constructor is inherited.
    """

    # Public methods that the library goes around, and what to write in place of an override.
    _bypassed: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, init: bool = True) -> None:
        super().__init_subclass__()
        for name in () if "_bypassed" in vars(cls) else cls._bypassed.keys() & vars(cls).keys():
            remedy = cls._bypassed[name]
            raise TypeError(f"Training would ignore {cls.__name__}.{name}. Instead, {remedy}.")

    def _with(self, **fields: Any) -> Self:
        """A copy with other fields, for which no constructor runs."""
        vars(changed := copy.copy(self)).update(fields)
        return changed


class Parameter(paramax.AbstractUnwrappable[Array]):
    @abc.abstractmethod
    def holding(self, value: Any, name: str) -> "Parameter":
        """A parameter under the same constraint, with another value."""


class Positive(Parameter):
    """A positive array, trained through its logarithm so that every step is relative."""

    log_value: Float[Array, "..."] | paramax.NonTrainable
    is_scalar: bool = eqx.field(static=True)

    def __init__(self, value: Any, name: str = "The value", is_scalar: bool = False) -> None:
        array = as_inexact(_thawed(value))
        if is_scalar and array.ndim:
            raise ValueError(f"{name} must be one number; got shape {array.shape}.")
        known = on_host(array)
        low, high = math.exp(-_LOG_LIMIT), math.exp(_LOG_LIMIT)
        if jnp.iscomplexobj(array) or (
            known is not None and not np.all((low <= known) & (known <= high))
        ):
            raise ValueError(f"{name} must be positive, from {low:.0e} to {high:.0e}; got {known}.")
        self.log_value = _frozen_like(value, jnp.log(array))
        self.is_scalar = is_scalar

    def unwrap(self) -> Array:
        return _bounded_exp(paramax.unwrap(self.log_value))

    def holding(self, value: Any, name: str) -> "Positive":
        return Positive(value, name, self.is_scalar)


class Unset(Positive):
    """A positive parameter that was left out: 1, until `from_data` gives it a value."""

    def __init__(self) -> None:
        super().__init__(1.0)


class PositiveDefinite(Parameter):
    """A matrix `(U D)(U D)*`, with `U` unit lower triangular and `D` positive diagonal."""

    lower: Inexact[Array, "d d"] | paramax.NonTrainable
    log_diagonal: Float[Array, " d"] | paramax.NonTrainable

    def __init__(self, value: Any) -> None:
        matrix = as_inexact(_thawed(value))
        if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
            raise ValueError(f"a must be a square matrix; got shape {matrix.shape}.")
        factor = jnp.linalg.cholesky(matrix)
        known = on_host(matrix)
        if known is not None and not (
            np.allclose(known, known.conj().T, atol=1e-5 * np.abs(known).max())
            and np.linalg.eigvalsh(known)[0] > np.finfo(known.dtype).eps * np.abs(known).max()
        ):
            raise ValueError(
                "a must be Hermitian and positive definite. For any b, b* b + εI is such a matrix."
            )
        diagonal = jnp.diagonal(factor).real
        self.lower = _frozen_like(value, jnp.tril(factor / diagonal[None], -1))
        self.log_diagonal = _frozen_like(value, jnp.log(diagonal))

    def unwrap(self) -> Array:
        def compose(lower: Array, log_diagonal: Array) -> Array:
            unit = jnp.tril(lower, -1) + jnp.eye(len(lower), dtype=lower.dtype)
            factor = unit * _bounded_exp(2 * log_diagonal)[None] ** 0.5
            return linalg.matmul(factor, linalg.adjoint(factor))

        arrays = paramax.unwrap((self.lower, self.log_diagonal))
        return jnp.vectorize(compose, signature="(d,d),(d)->(d,d)")(*arrays)

    def holding(self, value: Any, name: str) -> "PositiveDefinite":
        return PositiveDefinite(value)


class InUnits(Parameter):
    """An array trained in multiples of a fixed unit, so one step size suits data of any scale."""

    multiples: Inexact[Array, "..."] | paramax.NonTrainable
    unit: paramax.NonTrainable

    def __init__(self, value: Any, unit: Float[Array, ""]) -> None:
        self.multiples = _frozen_like(value, as_inexact(_thawed(value)) / unit)
        self.unit = paramax.NonTrainable(unit)

    def unwrap(self) -> Array:
        multiples, unit = paramax.unwrap((self.multiples, self.unit))
        return multiples * jnp.expand_dims(unit, tuple(range(unit.ndim, multiples.ndim)))

    def holding(self, value: Any, name: str) -> Self:
        return type(self)(value, paramax.unwrap(self.unit))


def positive(value: Any, name: str = "The value") -> Positive:
    """Keep `value` positive under any optimizer. It may be `frozen`."""
    return Positive(value, name)


def positive_scalar(value: Any, name: str) -> Positive:
    return Positive(value, name, is_scalar=True)


def unconstrained(value: Any) -> Inexact[Array, "..."] | paramax.NonTrainable:
    """`value` as an array, still frozen if it was."""
    return _frozen_like(value, as_inexact(_thawed(value)))


def value_of(field: str) -> Any:
    """A property that reads a constrained or frozen field as its value."""
    return property(lambda self: paramax.unwrap(getattr(self, field)))


def frozen(value: PyTree) -> PyTree:
    """Keep a number, an array, or all arrays of a module out of training."""
    is_numeric = eqx.is_array_like(value) or (
        isinstance(value, list | tuple)
        and all(np.isscalar(leaf) for leaf in jax.tree.leaves(value))
    )
    return paramax.non_trainable(as_inexact(value) if is_numeric else value)


def partition(model: PyTree) -> tuple[PyTree, PyTree]:
    """Split into trainable arrays and the rest; `eqx.combine` joins them.

    Frozen arrays are among the rest, where not even weight decay reaches them.
    """
    return eqx.partition(model, eqx.is_inexact_array, is_leaf=_is_frozen)


def replace(tree: PyTree, where: Callable[[Any], Any], value: Any) -> PyTree:
    """A copy of `tree` with `value` at `where(tree)`, constrained and frozen like the old one.

    If `where` gives a tuple, so does `value`. Works under `jit`, `grad` and `vmap`.
    """
    return exchanged(tree, where, value, successor)


def successor(old: Any, value: Any, name: str) -> Any:
    """`value`, constrained and frozen like `old`."""
    if isinstance(old, Parameter):
        new = old.holding(value, name)
    elif _is_frozen(old) or eqx.is_inexact_array(old):
        new = unconstrained(value)
    else:
        return value
    return frozen(new) if is_fixed(old) else new


def exchanged(
    tree: PyTree, where: Callable[[Any], Any], value: Any, make: Callable[[Any, Any, str], Any]
) -> PyTree:
    """With `make(parameter, value, name)` for the stored parameter that `where` reads."""

    def made(old: Any, value: Any) -> Any:
        return make(_unbox(old), value, getattr(old, "name", ""))

    # In a box a parameter survives the property that would unwrap it, so `where` can point to it.
    def box(path: Any, node: Any) -> Any:
        name = jax.tree_util.keystr(path[-1:], simple=True).lstrip("_")
        return _Box(node, name or "The value") if _is_wrapper(node) else node

    boxed = jax.tree.map_with_path(box, tree, is_leaf=_is_wrapper)

    def is_stored(node: Any) -> bool:
        return any(x is node for x in jax.tree.leaves(boxed, is_leaf=lambda x: x is node))

    target = where(boxed)
    is_several = isinstance(target, tuple | list) and not is_stored(target)
    if not all(map(is_stored, target if is_several else [target])):
        raise ValueError(
            "where must point to a stored part of the tree, not to something computed from it. For "
            "a whole layer use model.chain[j], and for its coefficients, weights."
        )
    if not is_several:
        return _unbox(eqx.tree_at(where, boxed, made(target, value), is_leaf=lambda x: x is None))
    if not isinstance(value, tuple | list) or len(value) != len(target):
        raise ValueError(
            f"where points to {len(target)} parts, so value must be a tuple of as many."
        )
    return _unbox(eqx.tree_at(where, boxed, list(map(made, target, value))))


@SizedProgram
def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function`, which may be a module's method, on unwrapped parameters.

    Values in float64 must not carry the errors of float32, nor any the errors of TF32.
    """
    function, arguments = paramax.unwrap(linalg.in_one_precision((function, arguments)))
    with jax.default_matmul_precision("highest"):
        return function(*arguments)


def is_unset(tree: PyTree) -> bool:
    """Whether a parameter in it was left out."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Unset))
    return any(isinstance(leaf, Unset) for leaf in leaves)


def is_fixed(value: Any) -> bool:
    """Whether `value` is a wrapper with nothing in it that trains."""
    return _is_wrapper(value) and not jax.tree.leaves(partition(value)[0])


@dataclass(frozen=True, eq=False)
class _Box:
    content: Any
    name: str  # for errors


def _unbox(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.content if isinstance(leaf, _Box) else leaf, tree)


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, paramax.AbstractUnwrappable)


def _is_frozen(node: Any) -> bool:
    return isinstance(node, paramax.NonTrainable)


def _thawed(value: Any) -> Any:
    return paramax.unwrap(value) if _is_wrapper(value) else value


def _frozen_like(value: Any, array: Array) -> Array | paramax.NonTrainable:
    return paramax.NonTrainable(array) if is_fixed(value) else array


def _bounded_exp(log_value: Array) -> Array:
    # XLA would rewrite powers of it, and a model would round otherwise once it is unwrapped.
    return jax.lax.optimization_barrier(jnp.exp(jnp.clip(log_value, -_LOG_LIMIT, _LOG_LIMIT)))
