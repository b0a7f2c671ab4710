"""Small kernels and models."""

import jax
import numpy as np

import deepkernel as dk
from deepkernel import algebras, kernels

from . import reference
from .reference import normal, with_eigenvalues


class Outer(kernels.MatrixKernel):
    def evaluate(self, x, y):
        return x @ y.conj().T


def matrix_kernel(name, is_complex=False):
    """A kernel with 3×3 values, and its formula."""
    rng = np.random.default_rng(1)
    a, b, c = normal(rng, 3, 3, 3, is_complex=is_complex) / 2
    definite = with_eigenvalues(rng, [0.5, 1.0, 3.0], is_complex)
    scalar, kappa = kernels.RBF(3.0), reference.rbf(3.0)

    def u(x):
        return c @ x @ b @ x @ a

    match name:
        case "identity":
            return kernels.Separable(scalar), lambda x, y: kappa(x, y) * np.eye(3)
        case "separable":
            return kernels.Separable(scalar, a=definite), lambda x, y: kappa(x, y) * definite
        case "product":
            kernel = kernels.MatrixProduct(scalar, a=a)
            return kernel, lambda x, y: kappa(x @ a, y @ a) * x @ y.conj().T
        case "polynomial":
            return kernels.MatrixPolynomial([a, b, c]), lambda x, y: u(x).conj().T @ u(y)
        case "sum":
            (left, f), (right, g) = (matrix_kernel(n, is_complex) for n in ("product", "separable"))
            kernel = scalar + left + 2.0 * right
            return kernel, lambda x, y: kappa(x, y) * np.eye(3) + f(x, y) + 2 * g(x, y)
    return Outer(), lambda x, y: x @ y.conj().T


def small_model(X, widths=(3, 1), **options):
    specs = [dk.LayerSpec(kernels.Matern52(), algebras.Diagonal(width)) for width in widths]
    return dk.DeepRKHM.from_data(X, specs, key=jax.random.key(0), **{"num_centers": 6, **options})
