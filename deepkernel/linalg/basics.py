"""Elementary operations, at full precision and with finite derivatives."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Inexact

from ..devices import by_platform

# Nearly every product here is later subtracted or factored, which TF32 on a GPU would corrupt.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

_WORTH_A_COPY = 2**18  # multiplications


@jax.custom_jvp
def large_matmul(
    left: Inexact[Array, "n m"], right: Inexact[Array, "m k"]
) -> Inexact[Array, "n k"]:
    """`matmul`, with a gradient that runs at the forward product's rate."""
    return matmul(left, right)


@partial(large_matmul.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """The gradient of `right` is `leftᵀ g`, and XLA's CPU product is three times slower with a
    transposed left operand. The barriers make it copy the smaller of the two instead.
    """
    (left, right), (d_left, d_right) = primals, tangents
    copied, changes = jax.lax.optimization_barrier, []
    if not isinstance(d_left, SymbolicZero):
        changes.append(matmul(d_left, right))
    if not isinstance(d_right, SymbolicZero):
        least = by_platform(cpu=_WORTH_A_COPY, accelerator=math.inf)
        if right.shape[1] == 1 or left.size * right.shape[1] < least:
            changes.append(matmul(left, d_right))
        elif right.shape[1] < len(right):
            changes.append(copied(matmul(copied(d_right.T), left.T)).T)
        else:
            changes.append(matmul(copied(left.T).T, copied(d_right)))
    return large_matmul(left, right), sum(changes[1:], changes[0])


@jax.custom_jvp
def scaled(values: Inexact[Array, "*shape"], factor: Float[Array, ""]) -> Inexact[Array, "*shape"]:
    """`factor·values` for a positive factor, with a gradient that needs only the product."""
    return factor * values


@partial(scaled.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    factor, product = primals[1], scaled(*primals)
    changes = [] if isinstance(tangents[0], SymbolicZero) else [factor * tangents[0]]
    if not isinstance(tangents[1], SymbolicZero):
        changes.append(product * (tangents[1] / factor))
    return product, jax.tree.reduce(jnp.add, changes)


def eigenpairs(matrix: Inexact[Array, "n n"]) -> tuple[Float[Array, " n"], Inexact[Array, "n n"]]:
    """`jnp.linalg.eigh`. What is not finite gives NaN, where an accelerator's solver may raise."""
    if by_platform(cpu=True, accelerator=False):
        return tuple(jnp.linalg.eigh(matrix))  # pyright: ignore
    is_finite = jnp.isfinite(matrix).all()
    pairs = jnp.linalg.eigh(jnp.where(is_finite, matrix, 0))
    return jnp.where(is_finite, pairs[0], jnp.nan), jnp.where(is_finite, pairs[1], jnp.nan)


def one_by_one(function: Any) -> Any:
    """On a CPU, `vmap` loops over it: batched LAPACK calls that run together can wait forever."""
    return by_platform(cpu=jax.custom_batching.sequential_vmap(function), accelerator=function)


def adjoint(matrix: Inexact[Array, "*batch p q"]) -> Inexact[Array, "*batch q p"]:
    return matrix.mT.conj()


def phases(columns: Any) -> Any:
    """The row of factors that make each column's largest entry positive. It may be NumPy's."""
    largest = columns[abs(columns).argmax(axis=0), np.arange(columns.shape[1])][None]
    largest = largest + (largest == 0)
    return abs(largest) / largest


def oriented(columns: Inexact[Array, "n k"]) -> Inexact[Array, "n k"]:
    return columns * phases(columns)


def squared_modulus(x: Inexact[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`|x|²`, smooth at zero."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The root of a squared norm: zero, with a zero subgradient, at or below zero."""
    vanishes = x <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, x)))
