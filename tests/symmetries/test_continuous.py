"""Rotations, conjugation, and a group from outside the package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support.groups import continuous
from support.reference import assert_close, check_derivatives, normal, perturbed

import deepkernel as dk
from deepkernel import gp, kernels, symmetries

SLOW = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("vector", "points", "real", "complex", "complex hermitian")
]


def process(case, X=None):
    kernel = kernels.Equivariant(kernels.Matern52(), case.symmetry)
    return gp.GaussianProcess.from_data(case.X if X is None else X, kernel, noise_variance=0.01)


@pytest.mark.parametrize("name", ["matrix", *SLOW])
def test_the_kernel_is_positive_definite_and_its_functions_equivariant(name, rng, x64):
    case = continuous(name, rng, 6)
    kernel, X = perturbed(process(case), rng).kernel, case.X
    gram = np.asarray(kernel.gram(X))
    assert_close(gram, gram.conj().T, 1e-12)
    assert np.linalg.eigvalsh(gram)[0] > -1e-12 * gram.max()
    c = normal(rng, 6, *kernel.symmetry.output_shape(X.shape[1:]))
    values = kernel.apply(X, X, c)
    assert_close(values.ravel(), gram @ c.ravel(), 1e-10)
    assert_close(kernel.apply(case.on_inputs(X), X, c), case.on_outputs(np.asarray(values)), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hermitian", "vector"])
def test_a_gp_matches_dense_formulas(name, rng, x64, path):
    case = continuous(name, rng, 7)
    X, new, model = case.X[:5], case.X[5:], process(case)
    Y = normal(rng, 5, *case.symmetry.output_shape(X.shape[1:]))
    d, gram = Y[0].size, np.asarray(model.kernel.gram(case.X))
    K, cross, prior = gram[: 5 * d, : 5 * d], gram[5 * d :, : 5 * d], gram[5 * d :, 5 * d :]
    inverse = np.linalg.inv(noisy := K + 0.01 * np.eye(5 * d))
    blocks = np.einsum("iaib->iab", inverse.reshape(5, d, 5, d))
    left_out = np.linalg.solve(blocks, (inverse @ Y.ravel()).reshape(5, d, 1))

    dk.save(path, model.condition(X, Y))
    mean, variance = dk.load(path).mean_and_variance(new)
    assert_close(mean, (cross @ inverse @ Y.ravel()).reshape(2, *Y.shape[1:]), 1e-8)
    assert_close(variance.ravel(), np.diag(prior - cross @ inverse @ cross.T), 1e-8)
    likelihood = stats.multivariate_normal(cov=noisy).logpdf(Y.ravel())
    assert_close(model.log_marginal_likelihood(X, Y), likelihood, 1e-8)
    assert_close(model.leave_one_out_residuals(X, Y), left_out.reshape(Y.shape), 1e-8)
    check_derivatives(lambda m: m.log_marginal_likelihood(X, Y), model, rng, order=1)


@pytest.mark.slow
def test_derivatives_in_the_input_are_right_where_eigenvalues_tie(rng, x64):
    case = continuous("hermitian", rng, 4)
    kernel, c, probe = process(case).kernel, normal(rng, 4, 3, 3), normal(rng, 3, 3)

    def value(change):
        x = jnp.diag(jnp.array([1.0, 1.0, 2.0])) + change + change.T
        return (kernel.apply(x[None], case.X, c)[0] * probe).sum()

    check_derivatives(value, jnp.zeros((3, 3)), rng)


@pytest.mark.slow
def test_it_learns_the_square_root_of_a_matrix(rng, optimized):
    b = normal(rng, 140, 3, 6)
    values, vectors = np.linalg.eigh(X := b @ b.mT / 6)
    Y = vectors * np.sqrt(values)[:, None] @ vectors.mT
    kernel = kernels.Equivariant(kernels.Matern52(), symmetries.Conjugation())
    model = gp.GaussianProcess.from_data(X[:40], kernel)
    fitted = dk.fit(model, X[:40], Y[:40], key=jax.random.key(0)).model.condition(X[:40], Y[:40])
    assert np.linalg.norm(fitted.predict(X[40:]) - Y[40:]) < 0.02 * np.linalg.norm(
        Y[40:] - Y.mean(0)
    )
    with pytest.raises(dk.NumericalError, match="hermitian=False"):
        fitted.predict(b[:, :, :3])


@pytest.mark.slow
def test_the_unit_of_length_changes_nothing(rng):
    case = continuous("points", rng, 5)
    meters, plain = (process(case, unit * case.X).kernel.gram(unit * case.X) for unit in (1e-10, 1))
    assert_close(meters, plain, 1e-4)


@pytest.mark.slow
def test_hermitian_centers_and_samples_have_derivatives(rng, x64):
    X = continuous("hermitian", rng, 4).X
    kernel = kernels.Equivariant(kernels.RBF(), symmetries.Conjugation())
    model = gp.GaussianProcess.from_data(X, kernel, num_centers=2, key=jax.random.key(0))

    def likelihood(change):
        moved = dk.replace(model, lambda m: m.centers, model.centers + change + change.mT)
        exact = gp.GaussianProcess(model.kernel).leave_one_out_error(moved.centers, X[2:])
        return exact + moved.log_marginal_likelihood(X, X @ X)

    check_derivatives(likelihood, jnp.zeros((2, 3, 3)), rng, order=1)


def test_a_new_symmetry_is_one_class(rng):
    class Phase(symmetries.ContinuousGroup):
        def invariants(self, x):
            return jnp.abs(x) ** 2

        def words(self, x):
            return jnp.diag(x)

    X, Z = normal(rng, 2, 1, 2, is_complex=True)
    scalar = np.exp(-np.sum((abs(X) ** 2 - abs(Z) ** 2) ** 2) / 18)
    gram = kernels.Equivariant(kernels.RBF(3.0), Phase()).gram(X, Z)
    assert_close(gram, scalar * np.diag(X[0] * Z[0].conj()), 1e-5)


@pytest.mark.parametrize(
    ("symmetry", "lengthscale", "X", "y", "message"),
    [
        (symmetries.Conjugation(), 1.0, (2, 3, 4), (2, 3, 4), "needs square matrices"),
        (symmetries.Conjugation(), np.ones((3, 3)), (2, 3, 3), (2, 3, 3), "break the symmetry"),
        (symmetries.Rotations(), np.ones(3), (2, 4, 3), (2, 3, 3), "break the symmetry"),
        (symmetries.Rotations(), 1.0, (2, 9), (2, 3, 3), r"shape \(points, 3\)"),
        (symmetries.Rotations("vector"), 1.0, (2, 3, 3), (2, 3, 3), r"outputs of shape \(3,\)"),
    ],
)
def test_what_breaks_the_symmetry_is_refused(symmetry, lengthscale, X, y, message):
    def call():
        kernel = kernels.Equivariant(kernels.RBF(lengthscale), symmetry)
        gp.KernelRidge(kernel).condition(np.ones(X), np.ones(y))

    with pytest.raises(ValueError, match=message):
        call()
