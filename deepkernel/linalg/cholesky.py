"""Cholesky factors of Gram matrices, and solves with them."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact


def cholesky(gram: Inexact[Array, "n n"], jitter: float = 0.0) -> Inexact[Array, "n n"]:
    """Lower `L` with `L L* = gram + jitter·mean(diag gram)·I`, or NaN if `gram` is indefinite.

    The jitter is raised to the factorization's rounding error, so a singular `gram` has a factor.
    """
    size = len(gram)
    scale = jnp.diagonal(gram).real.mean()
    shift = max(jitter, least_jitter(size, gram.dtype)) * jnp.where(scale == 0, 1, scale)
    return jnp.linalg.cholesky(gram + shift * jnp.eye(size, dtype=gram.dtype))


def least_jitter(size: int, dtype: Any) -> float:
    """Enough for duplicate rows, whose rounding errors all have one sign and so add up."""
    return 4 * (size + 8) * float(jnp.finfo(dtype).eps)


def solve_lower(
    factor: Inexact[Array, "n n"], rhs: Inexact[Array, "n *k"]
) -> Inexact[Array, "n *k"]:
    """`L⁻¹ rhs`."""
    return solve_triangular(factor, rhs.reshape(len(rhs), -1), lower=True).reshape(rhs.shape)


def solve_upper(
    factor: Inexact[Array, "n n"], rhs: Inexact[Array, "n *k"]
) -> Inexact[Array, "n *k"]:
    """`L*⁻¹ rhs`."""
    solution = solve_triangular(factor, rhs.reshape(len(rhs), -1), lower=True, trans="C")
    return solution.reshape(rhs.shape)
