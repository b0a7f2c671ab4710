import pickle

import jax
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as sk
from support import reference
from support.reference import assert_close, check_derivatives

import deepkernel as dk
from deepkernel import gp, kernels


def test_constant_white_and_columns(rng, path):
    X, Z = rng.normal(size=(2, 6, 4))
    kernel = kernels.Constant(0.5) + kernels.White(0.25) + kernels.RBF([1.0, 2.0]).on([0, -2])
    expected = sk.ConstantKernel(0.5) + sk.WhiteKernel(0.25) + sk.RBF([1.0, 2.0])
    dk.save(path, kernel)
    for other in (dk.load(path), pickle.loads(pickle.dumps(kernel))):
        assert_close(other.gram(X), expected(X[:, ::2]), 1e-6)
        assert_close(other.gram(X, Z), expected(X[:, ::2], Z[:, ::2]), 1e-6)
    assert_close(kernel.diag(X), np.full(6, 1.75), 1e-6)


@pytest.mark.slow
def test_copies_of_a_row_share_white_noise():
    assert kernels.White(1.0).gram([1.0, 2.0, 1.0]).tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 1]]


@pytest.mark.slow
def test_white_noise_knows_a_row_in_either_precision(rng):
    X, y = rng.normal(size=(2, 9))
    posterior = gp.GaussianProcess(kernels.White(), 1e-6).condition(X, y)
    assert_close(posterior.predict(X.astype(np.float32)), y, 1e-5)


@pytest.mark.slow
def test_lengthscales_come_from_a_kernels_own_columns(rng):
    X = rng.normal(size=(50, 2)) * [1, 1000]
    kernel = gp.GaussianProcess.from_data(X, kernels.RBF().on(0)).kernel
    distances = np.abs(X[:, :1] - X[:, 0])
    assert_close(kernel.kernel.lengthscale, [np.median(distances[distances > 0])], 1e-4)


@pytest.mark.parametrize("columns", [[], [True, False], ["age"], [0.0], [[0]]])
def test_columns_are_positions(columns):
    with pytest.raises(ValueError, match="positions of columns"):
        kernels.RBF().on(columns)


def test_a_column_that_the_samples_lack():
    with pytest.raises(ValueError, match="on column 3, but the samples have 3"):
        kernels.RBF().on([0, 3]).gram(np.eye(3))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_the_spectral_mixture(shape, rng, x64):
    X, (f, scales), w = rng.normal(size=(7, 3)), rng.uniform(0.3, 2, (2, *shape)), [0.5, 2.0]

    def formula(x, y):
        parts = (
            np.exp(-(((x - y) / b) ** 2) / 2) * np.cos(2 * np.pi * a * (x - y))
            for a, b in zip(f, scales, strict=True)
        )
        return sum(weight * part.prod() for weight, part in zip(w, parts, strict=True))

    kernel = kernels.SpectralMixture(w, f, scales)
    assert_close(kernel.gram(X), reference.gram(formula, X), 1e-12)
    assert np.linalg.eigvalsh(kernel.gram(X))[0] > 0
    check_derivatives(lambda kernel: kernel.gram(X).sum(), kernel, rng)


@pytest.mark.slow
def test_a_spectral_mixture_extrapolates_two_waves(rng):
    def signal(t):
        return np.sin(2 * np.pi * 0.031 * t) + 0.5 * np.cos(2 * np.pi * 0.12 * t)

    t, future = np.sort(rng.uniform(1000, 1200, 200)), np.linspace(1200, 1240, 50)
    y = signal(t) + 0.05 * rng.normal(size=200)
    kernel = kernels.SpectralMixture.from_data(t, y, num_components=2)
    np.testing.assert_allclose(kernel.frequencies.ravel(), [0.031, 0.12], atol=1e-3)
    model = dk.fit(gp.GaussianProcess(kernel), t, y, steps=300, key=jax.random.key(0)).model
    assert np.abs(model.condition(t, y).predict(future) - signal(future)).max() < 0.1
