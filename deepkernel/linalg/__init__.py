"""Linear algebra that knows nothing of kernels."""

from .basics import adjoint, einsum, matmul, safe_sqrt, squared_modulus
from .cholesky import cholesky, least_jitter, solve_lower, solve_upper
from .eigen import generalized_top_eigenvalue, operator_norm, top_eigenvalue
from .operators import GramOperator, Hermitian, Matrix, to_dense
from .tiling import map_rows

__all__ = [
    "GramOperator",
    "Hermitian",
    "Matrix",
    "adjoint",
    "cholesky",
    "einsum",
    "generalized_top_eigenvalue",
    "least_jitter",
    "map_rows",
    "matmul",
    "operator_norm",
    "safe_sqrt",
    "solve_lower",
    "solve_upper",
    "squared_modulus",
    "to_dense",
    "top_eigenvalue",
]
