"""Norms of Perron–Frobenius operators, from Gram matrices.

The operator of a map `f` sends `k_in(·, x) c` to `k_out(·, f(x)) c`. On the span of the data its
squared norm is the top generalized eigenvalue of the two Gram matrices.
"""

from typing import Any

import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Float

from .. import linalg
from ..checks import as_inexact, on_host, require_finite
from ..linalg import Dense, Gram, Hermitian
from ..linalg.matrix_free import FromLineax, of_one_size
from ..programs import Program

DEFAULT_RIDGE = 1e-3

UNRESOLVED = (
    "The Perron–Frobenius norm cannot be resolved: with this ridge, the input Gram matrix is "
    "singular to working precision (or a Gram matrix is not finite and positive semidefinite). "
    "Raise ridge, use fewer samples, or enable jax_enable_x64 and compute in float64."
)


def pf_norm(gram_in: Any, gram_out: Any, ridge: Any = DEFAULT_RIDGE) -> Float[Array, ""]:
    """`λ_max(Ĝ_out, Ĝ_in)^½`, where `Ĝ = G + ridge·mean(diag G)·I`.

    Takes arrays, Gram operators or Lineax operators. The value depends strongly on `ridge` and on
    the number of samples, so report both with it. One that the dtype cannot resolve raises
    `NumericalError`, and is NaN under `jit`.
    """
    gram_in, gram_out = _as_gram(gram_in, "gram_in"), _as_gram(gram_out, "gram_out")
    rows_in, rows_out = (gram.shape[0] * gram.shape[2] for gram in (gram_in, gram_out))
    if rows_in != rows_out:
        raise ValueError(
            f"gram_in has {rows_in} rows and gram_out {rows_out}. Both must come from the same "
            "samples, and from kernels with values of one size."
        )
    return require_finite(_ridged_norm(gram_in, gram_out, check_ridge(ridge), False), UNRESOLVED)


def pf_norm_between(
    gram_in: Gram, gram_out: Gram, ridge: Any = DEFAULT_RIDGE, normalized: bool = False
) -> Float[Array, ""]:
    """The norm between two layers, whose widths may differ; NaN where it is unresolved.

    `normalized` first divides each Gram matrix by its mean diagonal.
    """
    grams, matrices, gain = factors_of(gram_in, gram_out, normalized)
    if matrices is not None:
        gain = _matrix_factor(matrices[0], matrices[1], normalized)
    return _ridged_norm(*grams, ridge, normalized) * gain


def factors_of(gram_in: Gram, gram_out: Gram, normalized: bool = False) -> tuple[Any, Any, Any]:
    """The operator as a Kronecker product: a pair of Gram operators of one size, a pair of matrices
    or None, and a gain that stands for matrices of two sizes. In that pair, None is the identity.
    """
    if len({gram_in.shape[2], gram_out.shape[2]} - {1}) == 2:
        gram_in, gram_out = gram_in.scalar_factor(), gram_out.scalar_factor()
    (first, a_in), (second, a_out) = gram_in.split(), gram_out.split()
    grams, matrices = (first, second), (a_in, a_out)
    given = [a for a in matrices if a is not None]
    if not given or any(gram.shape[2] > 1 for gram in grams):
        return of_one_size(gram_in, gram_out), None, 1
    if given[0].shape != given[-1].shape:
        # No pairing of the two spaces' directions is singled out, so take the worst.
        worst = (
            _matrix_factor(given[0], None, normalized),
            _matrix_factor(None, given[1], normalized),
        )
        return grams, None, worst[0] * worst[1]
    return grams, matrices, 1


def check_ridge(ridge: Any) -> Any:
    known = on_host(ridge)
    if known is not None and not (known.ndim == 0 and 0 <= known < np.inf):
        raise ValueError(f"ridge must be one number, zero or positive; got {ridge}.")
    return ridge


@Program
def _ridged_norm(gram_in: Gram, gram_out: Gram, ridge: Any, normalized: bool) -> Array:
    def ridged(gram: Gram) -> Hermitian:
        mean = gram.diagonal().real.mean()
        return Hermitian(gram, 1 / mean, ridge) if normalized else Hermitian(gram, 1, ridge * mean)

    return linalg.safe_sqrt(linalg.generalized_top_eigenvalue(ridged(gram_out), ridged(gram_in)))


def _matrix_factor(a_in: Array | None, a_out: Array | None, normalized: bool) -> Array:
    """`λ_max(a_out, a_in)^½`, where None is the identity of the other's size."""
    sides = Hermitian(a_out), Hermitian(a_in)
    squared = linalg.generalized_top_eigenvalue(*sides)
    if normalized:
        squared = squared * sides[1].mean_diagonal() / sides[0].mean_diagonal()
    return jnp.sqrt(squared)


def _as_gram(gram: Any, name: str) -> Gram:
    gram = FromLineax(gram) if isinstance(gram, lx.AbstractLinearOperator) else gram
    matrix = None if isinstance(gram, Gram) else as_inexact(gram)
    shape = gram.shape[:2] if matrix is None else matrix.shape
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(f"{name} must be a square Gram matrix; got shape {shape}.")
    if matrix is not None and (known := on_host(matrix)) is not None:
        if np.abs(known - known.conj().T).max() > 1e-3 * np.abs(known).max():
            raise ValueError(
                f"{name} is not Hermitian. Use kernel.gram(X), with one set of samples."
            )
        if (np.real(np.diagonal(known)) < 0).any():
            raise ValueError(f"{name} has a negative diagonal entry, so it is not a Gram matrix.")
    return gram if matrix is None else Dense(matrix)
