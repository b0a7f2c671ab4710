"""Eigenpairs of a small matrix that need not be Hermitian.

The host finds them, since not every device has such a solver.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import is_traced
from .basics import matmul
from .derivatives import custom_jvp


def general_eigenpairs(matrix: Any, is_hermitian: bool) -> tuple[Any, Any, Any]:
    """The eigenvalues by falling modulus, the eigenvectors as columns, and their inverse.

    They are NumPy arrays unless `matrix` is traced. The vectors' scales are arbitrary, so only what
    is blind to those has a derivative.
    """
    if is_traced(matrix):
        return _traced(matrix, is_hermitian)
    return _apart(_on_host(np.asarray(matrix), is_hermitian), matrix, is_hermitian)


def _on_host(matrix: Any, is_hermitian: bool) -> np.ndarray:
    """The eigenvalues as a row, then the other two."""
    is_finite = np.isfinite(matrix).all()
    wide = np.where(is_finite, matrix, 0).astype(np.result_type(matrix, np.float64))
    values, vectors = (np.linalg.eigh if is_hermitian else np.linalg.eig)(wide)
    order = np.lexsort((-np.imag(values), -np.abs(values)))
    parts = values[order], vectors[:, order], np.linalg.pinv(vectors[:, order], rtol=0)
    return np.where(is_finite, np.vstack(parts), np.nan).astype(np.result_type(matrix, 1j))


def _apart(stacked: Any, matrix: Any, is_hermitian: bool) -> tuple[Any, Any, Any]:
    stacked = stacked.real if is_hermitian and matrix.dtype.kind != "c" else stacked
    values, size = stacked[0].real if is_hermitian else stacked[0], len(matrix)
    return values, stacked[1 : 1 + size], stacked[1 + size :]


@custom_jvp
def _traced(matrix: Any, is_hermitian: bool) -> tuple[Any, ...]:
    """Numbers travel as their bits: the host's thread would round them outside `enable_x64`."""
    size, real = len(matrix), matrix.real.dtype

    def solve(bits: Any) -> np.ndarray:
        given: Any = np.asarray(bits).reshape(size, -1).view(np.result_type(real, 1j))
        found = _on_host(given if given.imag.any() else given.real, is_hermitian)
        return np.ascontiguousarray(found).view(np.uint8).reshape(shape)

    shape = 1 + 2 * size, size, 2, real.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.stack([matrix.real, matrix.imag], -1), jnp.uint8)
    bits = jax.pure_callback(
        solve, jax.ShapeDtypeStruct(shape, jnp.uint8), bits, vmap_method="sequential"
    )
    parts = jax.lax.bitcast_convert_type(bits, real)
    return _apart(jax.lax.complex(parts[..., 0], parts[..., 1]), matrix, is_hermitian)


@_traced.def_jvp
def _(primals: tuple[Any, bool], tangents: Any) -> tuple[Any, Any]:
    values, vectors, inverse = found = _traced(*primals)
    change = matmul(inverse, matmul(tangents[0], vectors))
    gaps = values[None] - values[:, None]
    is_tied = jnp.abs(gaps) <= 8 * jnp.finfo(gaps.dtype).eps * jnp.abs(values[0])
    turn = jnp.where(is_tied, 0, change / jnp.where(is_tied, 1, gaps))
    slopes = jnp.diagonal(change).real if primals[1] else jnp.diagonal(change)
    return found, (slopes, matmul(vectors, turn), -matmul(turn, inverse))
