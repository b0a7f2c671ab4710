"""Linear algebra that knows nothing of kernels."""

from .basics import adjoint, einsum, large_matmul, matmul, safe_sqrt, squared_modulus
from .cholesky import least_jitter, solve_lower, solve_upper, unwhiten
from .eigen import generalized_top_eigenvalue, operator_norm, top_eigenvalue
from .float64 import in_float64, in_one_precision
from .operators import GramOperator, Hermitian, Matrix, to_dense
from .tiling import gram_tile_rows, map_rows, map_tiles, sum_tiles

__all__ = [
    "GramOperator",
    "Hermitian",
    "Matrix",
    "adjoint",
    "einsum",
    "generalized_top_eigenvalue",
    "gram_tile_rows",
    "in_float64",
    "in_one_precision",
    "large_matmul",
    "least_jitter",
    "map_rows",
    "map_tiles",
    "matmul",
    "operator_norm",
    "safe_sqrt",
    "solve_lower",
    "solve_upper",
    "squared_modulus",
    "sum_tiles",
    "to_dense",
    "top_eigenvalue",
    "unwhiten",
]
