"""Scalar and algebra-valued positive definite kernels."""

from .base import Composed, Kernel, Product, Scaled, Sum
from .dot_product import Linear, Polynomial
from .heat import Heat
from .matrix_base import (
    MatrixKernel,
    MatrixScaled,
    MatrixSum,
    Separable,
    as_matrix_kernel,
    of_one_size,
)
from .matrix_features import MatrixPolynomial, MatrixProduct
from .patches import PatchMean
from .stationary import RBF, Laplacian, Matern12, Matern32, Matern52, Periodic, RationalQuadratic

__all__ = [
    "RBF",
    "Composed",
    "Heat",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "MatrixKernel",
    "MatrixPolynomial",
    "MatrixProduct",
    "MatrixScaled",
    "MatrixSum",
    "PatchMean",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "Separable",
    "Sum",
    "as_matrix_kernel",
    "of_one_size",
]
