"""Pairwise distances that are accurate and never hold an `n×m×D` array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..devices import by_platform
from ..linalg.basics import large_matmul

# With centers within this squared distance of their mean, the matmul form errs by at most a few
# hundred ulps of 1 + r², for any inputs.
_MATMUL_RADIUS = 64.0
_SLOPE_RADIUS = 256.0  # a derivative needs fewer digits, and its other form is slow
_UNROLLED = 16  # with 8, XLA's CPU loop is six times slower
_WORTH_UNROLLING = 2**18  # differences; below that, compiling costs more than it saves
_WORTH_A_BRANCH, _WORTH_A_BRANCH_IN_SLOPES = 2**21, 2**16  # likewise
_GRID = 2.0**-7  # within that radius, sums of products of its multiples are exact in float32


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_sum(
    term: Callable[..., Array],
    X: Inexact[Array, "n D"],
    Z: Array | None,
    weights: Float[Array, " D"],
    *parameters: Array,
) -> Float[Array, "n m"]:
    """`Σ_a weights_a·term(x − z, *parameters)_a`. No `Z` means `X` itself.

    `term` is even, and acts entry by entry. Each parameter has shape `(D, 1)`.
    """
    return _by_coordinates(term, X, X if Z is None else Z, weights, *parameters, unroll=_UNROLLED)


def _by_coordinates(
    term: Callable[..., Array], X: Array, Z: Array, weights: Array, *parameters: Array, unroll: int
) -> Array:
    """An accelerator fuses the whole sum. A CPU does so only for the terms that are unrolled."""

    def summand(x: Array, z: Array, weight: Array, *values: Array) -> Array:
        terms = term(x[:, None] - z[None], *(value[None] for value in values))
        # A gradient, which is not unrolled, multiplies a term that has overflowed by zero.
        return weight * (terms if unroll > 1 else jnp.minimum(terms, jnp.finfo(terms.dtype).max))

    coordinates = X.T, Z.T, weights, *parameters
    if by_platform(cpu=False, accelerator=True):
        return jax.vmap(summand)(*coordinates).sum(axis=0)
    zeros = _zeros(X, Z, weights, *parameters)
    part = summand if unroll > 1 else jax.checkpoint(summand, prevent_cse=False)
    return jax.lax.scan(
        lambda total, each: (total + part(*each), None), zeros, coordinates, unroll=unroll
    )[0]


def _zeros(X: Array, Z: Array, *others: Array) -> Float[Array, "n m"]:
    """Of the type of a sum over these, which under `shard_map` says on what devices it varies."""
    like = jnp.stack([array.sum().real for array in jax.lax.stop_gradient((X, Z, *others))])
    return jnp.zeros_like(like, shape=(len(X), len(Z)))


def _through_weights(
    term: Callable[..., Array], X: Array, Z: Array, values: list[Any], changes: list[Any]
) -> Array:
    """The change of the sum, given those of its weights and parameters, which may be None."""
    moving, fixed = eqx.partition(values, [change is not None for change in changes])

    def total(moving: Any) -> Array:
        return _by_coordinates(term, X, Z, *eqx.combine(moving, fixed), unroll=1)

    return jax.jvp(total, (moving,), (changes,))[1]


@partial(weighted_sum.defjvp, symbolic_zeros=True)
def _(term: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    """One pass for each argument that moves. Each transposes into a running sum over groups of the
    other's rows, which XLA fuses into one loop for each group.
    """
    X, Z, weights, *parameters = primals
    moves = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    dX, dZ, *changes = eqx.filter(tangents, moves)
    slope = jax.grad(lambda differences: term(differences, *parameters).sum())

    def through_rows(rows: Array, change: Array, others: Array) -> Array:
        columns, change = rows.T, (change * weights[None]).T
        size = _UNROLLED if rows.size * len(others) >= _WORTH_UNROLLING else 1
        padded = jnp.pad(others, ((0, -len(others) % size), (0, 0)))

        def to_group(group: Array) -> Array:
            return jnp.stack(
                [(change * slope(columns - z[:, None])).real.sum(axis=0) for z in group]
            )

        groups = padded.reshape(len(padded) // size, size, others.shape[1])
        changes = linalg.map_rows(to_group, groups, size * rows.size)
        return jax.lax.collapse(changes, 0, 2)[: len(others)].T

    value = weighted_sum(term, *primals)
    others = X if Z is None else Z
    total = jnp.zeros_like(value) if dX is None else through_rows(X, dX, others)
    if Z is None:
        total = total + total.T
    elif dZ is not None:
        total = total + through_rows(Z, dZ, X).T
    if jax.tree.leaves(changes):
        through_weights = jax.checkpoint(partial(_through_weights, term))
        total += through_weights(X, others, [weights, *parameters], changes)
    return value, total


def l1(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    return weighted_sum(_modulus, X, Z, 1 / lengthscale)


def squared_by_differences(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, each with a small relative error."""
    return weighted_sum(linalg.squared_modulus, X, Z, lengthscale**-2)


def squared(
    X: Inexact[Array, "n D"], Z: Array | None, lengthscale: Float[Array, " D"]
) -> Float[Array, "n m"]:
    """Squared Euclidean distances, by one matmul wherever that pays and is accurate.

    Entries for coincident points of `X` and `Z` may be slightly off zero, to either side.
    """
    if len(X if Z is None else Z) <= 1 or X.shape[1] <= 2:
        return squared_by_differences(X, Z, lengthscale)
    return _squared(X, Z, lengthscale)


@jax.custom_jvp
def _squared(X: Array, Z: Array | None, lengthscale: Array) -> Array:
    if is_by_differences(X.size * len(X if Z is None else Z)):
        return squared_by_differences(X, Z, lengthscale)
    x, z = _scaled(X, Z, lengthscale)
    return jax.lax.cond(
        _is_spread_out(z, _MATMUL_RADIUS),
        lambda: squared_by_differences(X, Z, lengthscale),
        lambda: _compensated(x) if Z is None else _by_matmul(x, z),
    )


@partial(_squared.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """In the points, the matmul form errs no more than their own rounding does, at any spread.
    So only the lengthscale needs the differences.
    """
    X, Z, lengthscale = primals
    centers = X if Z is None else Z
    moves = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    dX, dZ, stretch = eqx.filter(tangents, moves)
    change = None
    if stretch is not None:
        weights = -2 * (stretch / lengthscale) / lengthscale**2
        if not is_by_differences(X.size * len(centers), _WORTH_A_BRANCH_IN_SLOPES):
            spread_out = _is_spread_out(_scaled(*primals)[1], _SLOPE_RADIUS)
            change = _stretched_if(spread_out, X, centers, weights)
            stretch = jnp.where(spread_out, 0, stretch)
        else:
            change, stretch = _stretched(X, centers, weights), None
    changes = dX, dZ, stretch
    if jax.tree.leaves(changes):
        moving, fixed = eqx.partition(primals, (*moves[:2], stretch is not None))
        by_matmul = jax.jvp(
            lambda moving: _by_matmul(*_scaled(*eqx.combine(moving, fixed))), (moving,), (changes,)
        )[1]
        change = by_matmul if change is None else change + by_matmul
    return _squared(*primals), change  # pyright: ignore


@jax.checkpoint
def _stretched(X: Array, Z: Array, weights: Array) -> Array:
    return _by_coordinates(linalg.squared_modulus, X, Z, weights, unroll=1)


@partial(jax.checkpoint, prevent_cse=False)  # or the forward pass would get a branch too
def _stretched_if(spread_out: Array, X: Array, Z: Array, weights: Array) -> Array:
    return jax.lax.cond(
        spread_out,
        lambda: _by_coordinates(linalg.squared_modulus, X, Z, weights, unroll=1),
        lambda: _zeros(X, Z, weights),
    )


def is_by_differences(count: int, most: int | None = None) -> bool:
    """Whether so many differences cost less than the branch that guards the matmul form.

    A CPU is slow to compile a branch, and at each one an accelerator waits for the host.
    """
    return count <= by_platform(cpu=most or _WORTH_A_BRANCH, accelerator=math.inf)


def _scaled(X: Array, Z: Array | None, lengthscale: Array) -> tuple[Array, Array]:
    """Both sets of points as real vectors, in lengthscales from the mean of the second."""
    origin = jax.lax.stop_gradient(X if Z is None else Z).mean(axis=0, keepdims=True)

    def scaled(samples: Array) -> Array:
        points = (samples - origin) / lengthscale[None]
        return jnp.hstack([points.real, points.imag]) if jnp.iscomplexobj(points) else points

    x = scaled(X)
    return x, x if Z is None else scaled(Z)


def _is_spread_out(z: Array, squared_radius: float) -> Array:
    # One choice for a whole `vmap`, which would otherwise run both branches.
    return eqxi.unvmap_any((z**2).sum(axis=1).max() > squared_radius)


def _by_matmul(x: Array, z: Array) -> Array:
    return _expansion(x, (x**2).sum(axis=1), z, (z**2).sum(axis=1))


def _compensated(x: Array) -> Array:
    """`_by_matmul(x, x)` to an ulp, for a square Gram matrix: factoring it magnifies its errors.

    Distances between the nearest points of a grid are exact, and what they leave out is small.
    """
    coarse = jnp.round(x / _GRID) * _GRID
    fine = x - coarse
    own = (fine * (x + coarse)).sum(axis=1)
    rest = _expansion(jnp.hstack([x, fine]), own, jnp.hstack([fine, coarse]), own)
    return jnp.where(jnp.eye(len(x), dtype=bool), 0, _by_matmul(coarse, coarse) + rest)


def _expansion(x: Array, x_terms: Array, z: Array, z_terms: Array) -> Array:
    """`x_terms[i] + z_terms[l] − 2 x[i]·z[l]` as one product, so that its gradient is two."""
    left = jnp.column_stack([x, x_terms, jnp.ones_like(x_terms)])
    right = jnp.column_stack([-2 * z, jnp.ones_like(z_terms), z_terms])
    return large_matmul(left, right.T)


@jax.custom_jvp
def _modulus(x: Array) -> Array:
    """`|x|` with the symmetric subgradient at 0, where `jnp.abs` takes 1. Pixels often tie."""
    return jnp.abs(x)


@_modulus.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    modulus = _modulus(x)
    if jnp.iscomplexobj(x):
        return modulus, (x.conj() * dx).real / jnp.where(modulus == 0, 1, modulus)
    return modulus, jnp.sign(x) * dx
