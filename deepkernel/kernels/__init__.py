"""Scalar and algebra-valued positive definite kernels."""

from .base import Composed, GramKernel, Kernel, Product, Scaled, Sum
from .columnwise import Columnwise
from .dot_product import Linear, Polynomial
from .heat import Heat
from .lengthscale import LengthscaleKernel
from .matrix import (
    MatrixKernel,
    MatrixScaled,
    MatrixSum,
    Separable,
    StructuredKernel,
    as_matrix_kernel,
)
from .matrix_features import MatrixPolynomial, MatrixProduct
from .patches import PatchMean
from .simple import Constant, White
from .spectral import SpectralMixture
from .stationary import (
    RBF,
    Laplacian,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    Stationary,
)
from .symmetric import Equivariant, Invariant

__all__ = [
    "RBF",
    "Columnwise",
    "Composed",
    "Constant",
    "Equivariant",
    "GramKernel",
    "Heat",
    "Invariant",
    "Kernel",
    "Laplacian",
    "LengthscaleKernel",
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
    "SpectralMixture",
    "Stationary",
    "StructuredKernel",
    "Sum",
    "White",
    "as_matrix_kernel",
]
