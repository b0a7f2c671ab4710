"""Eigenpairs of a small matrix that need not be Hermitian.

The host finds them, since not every device has such a solver.
"""

from functools import partial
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
    return (_traced if is_traced(matrix) else _on_host)(matrix, is_hermitian)


def _on_host(matrix: Any, is_hermitian: bool) -> tuple[np.ndarray, ...]:
    matrix = np.asarray(matrix)
    is_finite = np.isfinite(matrix).all()
    wide = np.where(is_finite, matrix, 0).astype(np.result_type(matrix, np.float64))
    values, vectors = (np.linalg.eigh if is_hermitian else np.linalg.eig)(wide)
    order = np.lexsort((-values.imag, -np.abs(values)))
    parts = values[order], vectors[:, order], np.linalg.pinv(vectors[:, order], rtol=0)
    shapes = _shapes(matrix, is_hermitian)
    pairs = zip(parts, shapes, strict=True)
    return tuple(np.where(is_finite, part, np.nan).astype(like.dtype) for part, like in pairs)


def _shapes(matrix: Any, is_hermitian: bool) -> tuple[jax.ShapeDtypeStruct, ...]:
    dtype = matrix.dtype if is_hermitian else np.result_type(matrix.dtype, np.complex64)
    values = jax.ShapeDtypeStruct(
        matrix.shape[:1], np.finfo(dtype).dtype if is_hermitian else dtype
    )
    return values, *[jax.ShapeDtypeStruct(matrix.shape, dtype)] * 2


@custom_jvp
def _traced(matrix: Any, is_hermitian: bool) -> tuple[Any, ...]:
    solve, shapes = partial(_on_host, is_hermitian=is_hermitian), _shapes(matrix, is_hermitian)
    return jax.pure_callback(solve, shapes, matrix, vmap_method="sequential")


@_traced.def_jvp
def _(primals: tuple[Any, bool], tangents: Any) -> tuple[Any, Any]:
    values, vectors, inverse = found = _traced(*primals)
    change = matmul(inverse, matmul(tangents[0], vectors))
    gaps = values[None] - values[:, None]
    is_tied = jnp.abs(gaps) <= 8 * jnp.finfo(gaps.dtype).eps * jnp.abs(values[0])
    turn = jnp.where(is_tied, 0, change / jnp.where(is_tied, 1, gaps))
    slopes = jnp.diagonal(change).real if primals[1] else jnp.diagonal(change)
    return found, (slopes, matmul(vectors, turn), -matmul(turn, inverse))
