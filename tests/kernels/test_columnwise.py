import jax
import numpy as np
import pytest
from scipy.linalg import block_diag
from support.reference import assert_close, normal

import deepkernel as dk
from deepkernel import algebras, gp, kernels


def rbf(X, Z, lengthscales):
    return np.exp(-(((X[:, None] - Z) / lengthscales) ** 2) / 2)


def test_each_column_has_a_process_of_its_own(rng):
    (X, y), new = normal(rng, 2, 9, 2), normal(rng, 4, 2)
    kernel, scales = kernels.Columnwise([kernels.RBF(0.5), kernels.RBF(2.0)]), [0.5, 2.0]
    assert_close(kernel(X[0], X[1]), np.diag(rbf(X, X, scales)[0, 1]), 1e-5)
    gram = block_diag(*rbf(X, X, scales).transpose(2, 0, 1)) + 0.1 * np.eye(18)
    weights = np.linalg.solve(gram, y.T.ravel()).reshape(2, 9)
    expected = np.einsum("tna,an->ta", rbf(new, X, scales), weights)
    assert_close(gp.GaussianProcess(kernel, 0.1).condition(X, y).predict(new), expected, 1e-4)
    with pytest.raises(ValueError, match=r"\(n, 2\)"):
        kernel.gram(np.ones((3, 4)))


def test_a_layer_gives_each_column_a_lengthscale_and_a_function(rng):
    X, spec = normal(rng, 9, 2) * [1, 50], kernels.Columnwise(kernels.RBF())
    spec = dk.LayerSpec(spec, algebras.Diagonal(2), init=1.0)
    layer = dk.DeepRKHM.from_data(X, [spec], key=jax.random.key(0)).layers[0]
    scales = np.ravel(layer.kernel.kernel.lengthscale)
    assert 15 < scales[1] / scales[0] < 150
    expected = (rbf(X, np.asarray(layer.centers), scales) * np.asarray(layer.coefficients)).sum(1)
    assert_close(layer.apply(X), expected, 1e-3)
