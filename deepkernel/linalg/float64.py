"""Computing in float64 while `jax_enable_x64` is off, under any JAX transformation.

JAX's own scope is not enough: derivative rules, batching rules and lowering run after it has
closed, and would round to float32. So the function stays one primitive, whose rules reopen it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, PyTree

from ..programs import SizedProgram

Flat = Callable[..., Sequence[Any]]  # from arrays to a list of them


def in_float64(function: Callable[..., Any], *arguments: Any, rounded: bool = True) -> Any:
    """`function` of `arguments` in 64 bits. Results are `rounded` to JAX's default precision."""
    if jax.enable_x64.value:
        return function(*widened(arguments))
    with jax.enable_x64():
        flat, arrays, unflatten = _flattened(_widening(function, rounded), arguments)
    return unflatten(_bind(flat, *arrays))


compiled_in_float64 = SizedProgram(in_float64)


def in_float64_unless(
    float32_suffices: Bool[Array, ""], function: Callable[..., Any], *arguments: Any
) -> Float[Array, ""]:
    """A real number, in the precision that is chosen at run time.

    Each branch takes its own gradient. Differentiating the choice instead would make the fast
    branch store, and fill with zeros, all that the other's backward pass needs.
    """
    narrow, first, _ = _flattened(lambda *values: function(*narrowed(values)), arguments)
    with jax.enable_x64():
        wide, second, _ = _flattened(_widening(function, True), arguments)

    def branches(transform: Callable[[Flat], Flat], choice: Array, *arrays: Array) -> Any:
        return jax.lax.cond(
            choice,
            transform(lambda *arrays: narrow(*arrays[: len(first)])),
            lambda *arrays: _bind(transform(lambda *arrays: wide(*arrays[len(first) :])), *arrays),
            *arrays,
        )

    @jax.custom_jvp
    def chosen(choice: Array, *arrays: Array) -> Array:
        return branches(lambda flat: flat, choice, *arrays)[0]

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        changes = {i: t for i, t in enumerate(tangents[1:]) if _is_change(t)}

        def with_gradient(flat: Flat) -> Flat:
            both = jax.value_and_grad(lambda *arrays: flat(*arrays)[0], tuple(changes))
            return lambda *arrays: jax.tree.leaves(both(*arrays))

        value, *slopes = branches(with_gradient, *primals)
        terms = ((s * t).sum().real for s, t in zip(slopes, changes.values(), strict=True))
        return value, sum(terms, jnp.zeros_like(value))

    chosen.defjvp(rule, symbolic_zeros=True)
    # One choice for a whole `vmap`, which would otherwise run both branches.
    return chosen(eqxi.unvmap_all(float32_suffices), *first, *second)


def widened(tree: PyTree) -> PyTree:
    """Its float and complex arrays in 64 bits, on the device."""
    with jax.enable_x64():
        return _cast(tree, 64)


def narrowed(tree: PyTree) -> PyTree:
    return _cast(tree, 32)


def rounded(array: Any) -> Any:
    """In JAX's default precision."""
    return compiled_in_float64(jnp.positive, array) if is_widened(array) else array


def is_widened(tree: PyTree) -> bool:
    """Whether it holds JAX arrays of more digits than JAX now computes with."""
    return any(
        isinstance(leaf, Array)
        and eqx.is_inexact_array(leaf)
        and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype
        for leaf in jax.tree.leaves(tree)
    )


def in_one_precision(tree: PyTree) -> PyTree:
    """Its float and complex arrays, each with the digits of the most precise."""
    bits = {jnp.finfo(x.dtype).bits for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)}
    return _cast(tree, 64 if jax.enable_x64.value else 32) if 64 in bits else tree


def _cast(tree: PyTree, bits: int) -> PyTree:
    def cast(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        dtype = np.dtype(f"complex{2 * bits}" if jnp.iscomplexobj(leaf) else f"float{bits}")
        return leaf.astype(dtype) if isinstance(leaf, Array) else jax.device_put(leaf.astype(dtype))

    return jax.tree.map(cast, tree)


def _widening(function: Callable[..., Any], rounded: bool) -> Callable[..., Any]:
    return lambda *values: _cast(function(*widened(values)), 32 if rounded else 64)


def _flattened(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Flat, list[Any], Callable[[Sequence[Any]], Any]]:
    """`function`, traced once; its arrays, with the traced ones that it closes over; and the way
    from its flat results to their tree.
    """
    jaxpr, shapes, rest = eqx.filter_make_jaxpr(function)(*arguments)
    closed_over = {i: x for i, x in enumerate(jaxpr.consts) if isinstance(x, Tracer)}
    constants = [None if isinstance(x, Tracer) else x for x in jaxpr.consts]
    program, places = jaxpr.jaxpr, list(closed_over)

    def flat(*arrays: Any) -> Sequence[Any]:
        filled = _with(constants, places, arrays[: len(places)])
        return jax.core.eval_jaxpr(program, filled, *arrays[len(places) :])  # pyright: ignore

    def unflatten(results: Sequence[Any]) -> Any:
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), results), rest)

    arrays = jax.tree.leaves(eqx.filter(arguments, eqx.is_array))
    return flat, [*closed_over.values(), *arrays], unflatten


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, others, strict=True))
    return [changes.get(place, value) for place, value in enumerate(values)]


def _is_change(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero | SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _bind(flat: Flat, *arrays: Any) -> Sequence[Any]:
    # A Python number would change its dtype inside the scope.
    arrays = tuple(jnp.asarray(x) if isinstance(x, int | float | complex) else x for x in arrays)
    with jax.enable_x64():
        traced = jax.make_jaxpr(flat)(*arrays)

    def function(*arrays: Any) -> Sequence[Any]:
        with jax.enable_x64():
            return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *arrays)  # pyright: ignore

    return _primitive.bind(*arrays, function=function, results=tuple(traced.out_avals))


def _lowering(context: Any, *operands: Any, function: Flat, results: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _jvp(primals: Any, tangents: Any, *, function: Flat, results: Any) -> tuple[Any, Any]:
    """Two primitives: the function with what its derivative needs, and that linear map."""
    changes = {i: tangent for i, tangent in enumerate(tangents) if _is_change(tangent)}
    moved = [i for i, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.inexact)]
    places, structures = list(changes), []

    def with_residuals(*arrays: Any) -> list[Any]:
        def of_moving(*moving: Any) -> tuple[list[Any], Sequence[Any]]:
            values = function(*_with(arrays, places, moving))
            return [values[i] for i in moved], values

        _, linear, values = jax.linearize(of_moving, *(arrays[i] for i in places), has_aux=True)
        residuals, structure = jax.tree.flatten(linear)
        structures.append(structure)
        return [*values, *residuals]

    def derivative(*arrays: Any) -> Sequence[Any]:
        return jax.tree.unflatten(structures[0], arrays[len(places) :])(*arrays[: len(places)])

    both = _bind(with_residuals, *primals)
    values, residuals = both[: len(results)], both[len(results) :]
    zeros = [ad.Zero(result.to_tangent_aval()) for result in results]
    return values, _with(zeros, moved, _bind(derivative, *changes.values(), *residuals))


def _transpose(cotangents: Any, *operands: Any, function: Flat, results: Any) -> list[Any]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, cotangent in enumerate(cotangents) if _is_change(cotangent)]
    shapes, blank = [operands[i].aval for i in linear], [None] * len(operands)

    def transposed(*arrays: Any) -> Sequence[Any]:
        def of_linear(*moving: Any) -> list[Any]:
            values = function(*_with(_with(blank, known, arrays[: len(known)]), linear, moving))
            return [values[i] for i in used]

        return jax.linear_transpose(of_linear, *shapes)(list(arrays[len(known) :]))

    if not used:
        return blank
    arrays = [*(operands[i] for i in known), *(cotangents[i] for i in used)]
    return _with(blank, linear, _bind(transposed, *arrays))


def _batched(axis: Any, arrays: Any, axes: Any, *, function: Flat, results: Any) -> tuple[Any, Any]:
    if all(place is None for place in axes):
        return _primitive.bind(*arrays, function=function, results=results), [None] * len(results)
    return _bind(jax.vmap(function, tuple(axes)), *arrays), [0] * len(results)


_primitive = Primitive("in_float64")
_primitive.multiple_results = True
_primitive.def_impl(lambda *arrays, function, results: function(*arrays))
_primitive.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(_primitive, _lowering)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batched
