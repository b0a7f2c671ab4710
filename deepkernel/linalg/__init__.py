"""Gram operators and their solvers. Nothing here knows of kernels."""

from .basics import adjoint, einsum, matmul, safe_sqrt, squared_modulus
from .cholesky import solve_lower, solve_upper
from .eigen import generalized_top_eigenvalue, operator_norm, top_eigenvalue
from .eigensolve import Hermitian
from .float64 import in_float64, in_one_precision
from .gram import Dense, Gram, Kronecker
from .systems import System
from .tiling import map_rows, map_tiles, mean_tiles, sum_tiles, tile_rows

__all__ = ["Dense", "Gram", "Kronecker", "System", "safe_sqrt"]
