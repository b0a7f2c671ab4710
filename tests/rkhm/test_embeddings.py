import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel
from support import reference
from support.reference import assert_close, check_derivatives, normal
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import kernels, linalg, rkhm, symmetries

KEY, KERNEL = jax.random.key(0), kernels.RBF(2.0)


def rbf(A, B):
    return rbf_kernel(A, B, gamma=0.125)


def test_the_scalar_mmd_is_the_dense_formula(rng):
    X, Z = rng.normal(size=(30, 3)), rng.normal(size=(20, 3)) + 0.5
    expected = rbf(X, X).mean() + rbf(Z, Z).mean() - 2 * rbf(X, Z).mean()
    assert_close(rkhm.squared_mmd(KERNEL, X, Z), expected, 1e-6)
    within = sum(rbf(A, A)[~np.eye(len(A), dtype=bool)].mean() for A in (X, Z))
    assert_close(rkhm.squared_mmd(KERNEL, X, Z, unbiased=True), within - 2 * rbf(X, Z).mean(), 1e-6)


@pytest.mark.slow
def test_a_small_mmd_of_many_samples_keeps_its_digits(rng):
    X = rng.normal(size=(1500, 3))
    expected = rbf(X, X).mean() + rbf(X + 1e-3, X + 1e-3).mean() - 2 * rbf(X, X + 1e-3).mean()
    assert_close(rkhm.squared_mmd(KERNEL, X, X + 1e-3), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["identity", "separable", "sum", "own"])
def test_algebra_valued_embeddings(name, rng):
    kernel, formula = matrix_kernel(name, is_complex=True)
    X, Z = (normal(rng, n, 3, 3, is_complex=True) for n in (5, 4))

    def mean(A, B):
        return np.mean([formula(a, b) for a in A for b in B], axis=0)

    expected = mean(X, X) + mean(Z, Z) - mean(X, Z) - mean(Z, X)
    assert_close(rkhm.squared_mmd(kernel, X, Z), expected, 1e-5)
    first, second = (rkhm.mean_embedding(kernel, A) for A in (X, Z))
    assert_close(first.predict(Z[:1])[0], mean(Z[:1], X), 1e-5)
    assert_close(first.inner(second), mean(X, Z), 1e-5)
    test = rkhm.mmd_test(kernel, X, Z, key=KEY, num_permutations=9)
    assert_close(test.statistic, np.linalg.norm(expected, 2), 1e-5)


@pytest.mark.slow
def test_an_equivariant_mmd_lies_in_the_groups_algebra(rng):
    kernel = kernels.Equivariant(KERNEL, symmetries.Shifts())
    X, Z = rng.normal(size=(2, 5, 2, 3))
    weights = np.kron(np.repeat([0.2, -0.2], 5), np.eye(6))
    expected = weights @ np.asarray(kernel.gram(np.concatenate([X, Z]))) @ weights.T
    assert_close(rkhm.squared_mmd(kernel, X, Z), expected, 1e-4)


@pytest.mark.slow
def test_a_weighted_embedding(rng):
    X, weights = rng.normal(size=(9, 2)), rng.uniform(size=9)
    embedding, shares = rkhm.mean_embedding(KERNEL, X, weights=weights), weights / weights.sum()
    assert_close(embedding.predict(X + 1), rbf(X + 1, X) @ shares, 1e-5)
    assert_close(embedding.inner(), shares @ rbf(X, X) @ shares, 1e-5)
    with pytest.raises(ValueError, match="one kernel"):
        embedding.inner(rkhm.mean_embedding(kernels.RBF(2.1), X))


@pytest.mark.slow
def test_the_permutation_test_holds_its_level_and_has_power(rng):
    def p_values(draw, shift=0):
        tests = (
            rkhm.mmd_test(
                KERNEL, draw((15, 2)), draw((10, 2)) + shift, key=key, num_permutations=99
            )
            for key in jax.random.split(KEY, 500)
        )
        return np.array([test.p_value for test in tests]) - 1e-6

    null = p_values(rng.standard_normal)
    assert stats.binomtest(int((null <= 0.05).sum()), 500, 0.05).pvalue > 0.01
    assert stats.kstest(null - 0.005, "uniform").pvalue > 0.01
    assert (p_values(lambda shape: 1.0 * (rng.uniform(size=shape) < 0.1)) <= 0.05).mean() < 0.07
    assert (p_values(rng.standard_normal, 1.5) <= 0.05).mean() > 0.9
    assert rkhm.mmd_test(KERNEL, np.ones((15, 2)), np.ones((10, 2)), key=KEY).p_value == 1


@pytest.mark.parametrize("n", [40, *(pytest.param(n, marks=pytest.mark.slow) for n in (600, 4200))])
def test_pca_is_scikit_learns(n, rng):
    X, new = rng.normal(size=(n, 3)) * [2, 1, 0.5], rng.normal(size=(7, 3))
    expected = KernelPCA(3, kernel="rbf", gamma=0.125, random_state=0).fit(X)
    found = rkhm.pca(KERNEL, X, rank=3)
    assert_close(found.transform(new), expected.transform(new), 1e-5)
    assert_close(found.variances, expected.eigenvalues_ / n, 1e-5)
    assert_close(found.components.inner(), np.eye(3), 1e-5)


@pytest.mark.slow
def test_algebra_valued_pca(rng, path):
    (kernel, formula), X = matrix_kernel("sum", True), normal(rng, 8, 3, 3, is_complex=True)
    centering = np.kron(np.eye(8) - 1 / 8, np.eye(3))
    values, vectors = np.linalg.eigh(centering @ reference.gram(formula, X) @ centering)
    dk.save(path, rkhm.pca(kernel, X, rank=2))
    found, expected = dk.load(path), (vectors * np.sqrt(abs(values)))[:, :-3:-1]
    assert_close(found.variances, values[:-3:-1] / 8, 1e-5)
    assert_close(np.abs(found.transform(X)), np.abs(expected).reshape(8, 3, 2), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [True, False])
def test_two_derivatives_of_pca(is_stored, rng, x64, monkeypatch):
    monkeypatch.setattr(linalg.leading, "FACTOR_LIMIT", 4096 if is_stored else 10)
    parts = kernels.RBF(2.0), jax.numpy.array(rng.normal(size=(80 + is_stored, 3)) * [2, 1, 0.5])
    check_derivatives(lambda p: rkhm.pca(*p, rank=2).transform(p[1][:2] + 1).sum(), parts, rng)


@pytest.mark.slow
def test_two_derivatives_of_the_mmd(rng, x64):
    parts = kernels.RBF(2.0), *jax.numpy.array(rng.normal(size=(2, 9, 3)))
    check_derivatives(lambda parts: rkhm.squared_mmd(*parts), parts, rng)


@pytest.mark.slow
def test_large_samples_are_taken_in_tiles():
    X = jax.ShapeDtypeStruct((40_000, 3), np.float32)
    for function in (
        lambda k, X: rkhm.squared_mmd(k, X, 2 * X),
        lambda k, X: rkhm.pca(k, X, rank=2).transform(X[:1]).sum(),
    ):
        program = jax.jit(jax.grad(function)).lower(KERNEL, X).compile()
        assert program.memory_analysis().temp_size_in_bytes < 4e8  # the matrix has 1.3e10


@pytest.mark.slow
def test_bad_input(rng):
    X = rng.normal(size=(6, 2))
    with pytest.raises(dk.NumericalError, match="resolve 2 components"):
        rkhm.pca(kernels.Linear(), X, rank=3)
    calls = {
        "no two samples alike": lambda: rkhm.mmd_test(KERNEL, 1e3 * X, 1e3 * X + 7e3, key=KEY),
        "at most 5 components": lambda: rkhm.pca(KERNEL, X, rank=6),
        "Each needs at least 2": lambda: rkhm.squared_mmd(KERNEL, X, X[:1], unbiased=True),
        "samples of one shape": lambda: rkhm.squared_mmd(KERNEL, X, X[:, :1]),
        "Z has the value nan": lambda: rkhm.mmd_test(KERNEL, X, X * np.nan, key=KEY),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
