import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn import gaussian_process as sk
from sklearn.kernel_ridge import KernelRidge
from support import reference
from support.reference import assert_close, check_derivatives, normal, with_eigenvalues
from support.samples import matrix_kernel, small_model

import deepkernel as dk
from deepkernel import gp, kernels
from deepkernel.gp import sparse
from deepkernel.linalg.cholesky import inverse_from_factor

KEY = jax.random.key(0)
SCALES = np.array([0.8, 1.5, 2.0])


def smooth(X, rng):
    return np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * normal(rng, len(X))


def test_agrees_with_scikit_learn(tolerance, rng):
    X, X_new = normal(rng, 300, 3), normal(rng, 20, 3)
    y = np.stack([smooth(X, rng), X[:, 2]], axis=1)
    kernel = 2.0 * sk.kernels.Matern(SCALES, nu=2.5) + sk.kernels.WhiteKernel(0.1)
    expected = sk.GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, y)
    model = gp.GaussianProcess(kernels.Matern52(SCALES, 2.0), noise_variance=0.1)
    posterior = model.condition(X, y)

    mean, std = expected.predict(X_new, return_std=True)
    assert_close(posterior.mean_and_variance(X_new, include_noise=True), [mean, std**2], tolerance)
    assert_close(posterior.mean_and_variance(X_new)[1], std**2 - 0.1, tolerance)
    covariance = expected.predict(X_new, return_cov=True)[1][..., 0]
    assert_close(posterior.mean_and_covariance(X_new, include_noise=True)[1], covariance, tolerance)

    value, slopes = expected.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    ours, gradient = jax.value_and_grad(lambda m: m.log_marginal_likelihood(X, y))(model)
    lengthscale, variance, noise = jax.tree.leaves(gradient)  # in logarithms, as scikit-learn's are
    assert_close(ours, value, tolerance)
    assert_close(np.r_[variance, lengthscale, noise], slopes, tolerance)


def test_ridge_is_the_gp_mean_and_scikit_learns(rng):
    X = normal(rng, 50, 3)
    y = smooth(X, rng)
    ridge = gp.KernelRidge(kernels.RBF(), ridge=1e-2).condition(X, y).predict(X[:9])
    assert_close(ridge, KernelRidge(0.5, kernel="rbf", gamma=0.5).fit(X, y).predict(X[:9]), 1e-5)
    assert_close(ridge, gp.GaussianProcess(kernels.RBF(), 0.5).condition(X, y).predict(X[:9]), 1e-6)


def dense_gp(formula, X, Y, X_new, centers, noise):
    """Mean, covariance, log likelihood or its bound, and leave-one-out residuals by refitting."""

    def gram(A, B):
        if centers is None:
            return reference.gram(formula, A, B)
        inner = np.linalg.solve(
            reference.gram(formula, centers), reference.gram(formula, centers, B)
        )
        return reference.gram(formula, A, centers) @ inner

    def gain(A, B):
        return gram(A, B) @ np.linalg.inv(gram(B, B) + noise * np.eye(3 * len(B)))

    stacked, total = Y.reshape(3 * len(X), -1), gram(X, X) + noise * np.eye(3 * len(X))
    energy = np.trace(stacked.conj().T @ np.linalg.solve(total, stacked)).real
    lost = np.trace(reference.gram(formula, X) - gram(X, X)).real / noise
    energy += stacked.shape[1] * (np.linalg.slogdet(total)[1] + lost)
    likelihood = (
        -energy - Y.size * np.log(np.pi)
        if np.iscomplexobj(Y)
        else -(energy + Y.size * np.log(2 * np.pi)) / 2
    )
    others = [np.arange(len(X)) != i for i in range(len(X))]
    residuals = [
        Y[i] - gain(X[[i]], X[rows]) @ np.concatenate(Y[rows]) for i, rows in enumerate(others)
    ]
    covariance = reference.gram(formula, X_new) - gain(X_new, X) @ gram(X, X_new)
    return (gain(X_new, X) @ stacked).reshape(len(X_new), 3, -1), covariance, likelihood, residuals


@pytest.mark.parametrize("name", ["separable", "sum"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("is_complex", [False, True])
def test_algebra_valued_kernels_match_dense_block_matrices(
    name, is_sparse, is_complex, x64, rng, monkeypatch
):
    monkeypatch.setattr(sparse, "_PILOT_ROWS", 3)
    monkeypatch.setattr(dk.linalg, "tile_rows", lambda columns, **_: 3)
    kernel, formula = matrix_kernel(name, is_complex)
    X, X_new, centers = (normal(rng, n, 3, 3, is_complex=is_complex) for n in (7, 2, 4))
    Y, centers = normal(rng, 7, 3, 2, is_complex=is_complex), centers if is_sparse else None

    @eqx.filter_jit
    def answers(model):
        posterior = model.condition(X, Y)
        closed_forms = model.log_marginal_likelihood(X, Y), model.leave_one_out_residuals(X, Y)
        return (
            *posterior.mean_and_covariance(X_new),
            *closed_forms,
            posterior.mean_and_variance(X_new)[1],
        )

    *ours, variance = answers(gp.GaussianProcess(kernel, 0.3, centers=centers))
    expected = dense_gp(formula, X, Y, X_new, centers, 0.3)
    for value, target in zip(ours, expected, strict=True):
        assert_close(value, target, 1e-9)
    assert_close(variance, np.diag(expected[1]).real.reshape(2, 3, 1).repeat(2, axis=2), 1e-9)


def test_the_sparse_bound_is_below_the_likelihood_and_meets_it_at_all_centers(rng):
    X = normal(rng, 60, 3)
    y, kernel = smooth(X, rng), kernels.Matern32(SCALES)
    exact = scipy.stats.multivariate_normal(
        cov=sk.kernels.Matern(SCALES)(X) + 0.1 * np.eye(60)
    ).logpdf(y)
    few, every = (
        gp.GaussianProcess(kernel, centers=X[:m]).log_marginal_likelihood(X, y) for m in (20, 60)
    )
    assert few < exact - 1
    assert_close(every, exact, 1e-3)


@pytest.mark.rounding
@pytest.mark.slow
def test_the_sparse_form_keeps_a_small_noise_over_many_rows_in_float32(rng):
    X = rng.uniform(-3, 3, 100_000)
    y = np.sin(X) + 1e-3**0.5 * normal(rng, len(X))

    def measure():
        model = gp.GaussianProcess(kernels.RBF(), 1e-3, centers=dk.frozen(np.linspace(-3, 3, 20)))
        value, gradient = jax.jit(jax.value_and_grad(gp.negative_log_marginal_likelihood))(
            model, (X, y)
        )
        posterior = model.condition(X, y)
        return (
            value,
            posterior.noise_variance,
            posterior.predict(X[:50]),
            jax.tree.leaves(dk.partition(gradient)[0]),
        )

    *narrow, slopes = measure()
    with jax.enable_x64():
        *expected, expected_slopes = jax.device_get(measure())
    for value, target in zip(narrow, expected, strict=True):
        assert_close(value, target, 2e-3)
    np.testing.assert_allclose(slopes, expected_slopes, atol=0.01)  # nats a sample


def test_a_noise_that_float32_cannot_hold_is_kept(rng):
    X = normal(rng, 200, 2) * [1, 300]
    posterior = gp.GaussianProcess(kernels.Linear(), 0.01).condition(X, X[:, 0])
    covariance = np.linalg.inv(np.eye(2) + X.T @ X / 0.01)  # of the weights
    assert_close(posterior.mean_and_variance(X)[1], ((X @ covariance) * X).sum(axis=1), 1e-4)
    assert_close(posterior.noise_variance, 0.01, 1e-6)


def test_minibatches_need_no_memory_for_the_whole(rng):
    X = normal(rng, 2_000_000)
    result = dk.fit(
        gp.GaussianProcess(kernels.RBF()), X, np.sin(X), batch_size=32, steps=20, key=KEY
    )
    assert result.model.noise_variance < 0.1


def test_a_separable_solve_never_forms_the_block_matrix():
    model = gp.KernelRidge(kernels.Separable(kernels.RBF(), a=np.eye(7)))
    X = jax.ShapeDtypeStruct((100, 7, 7), jnp.float32)
    text = jax.jit(lambda m, X: m.condition(X, X).coefficients).lower(model, X).as_text()
    assert "700x700" not in text
    assert "100x7x100" not in text


@pytest.mark.parametrize("name", ["scalar", "identity_a", "product"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_gradients_and_hessians_of_every_objective(name, is_sparse, x64, rng):
    kernel = {
        "scalar": kernels.Matern52(np.full((3, 3), 3.0)),
        "identity_a": kernels.Separable(kernels.RBF(3.0), a=np.eye(3)),  # all eigenvalues tie
        "product": matrix_kernel("product")[0],
    }[name]
    X, y, X_new, y_new = normal(rng, 4, 6, 3, 3)
    centers = normal(rng, 3, 3, 3) if is_sparse else None

    def objectives(model):
        posterior = model.condition(X, y)
        variance = posterior.mean_and_variance(X_new)[1].mean()
        likelihood = model.log_marginal_likelihood(X, y) / y.size
        return (
            likelihood + model.leave_one_out_error(X, y) + posterior.loss(X_new, y_new) + variance
        )

    check_derivatives(objectives, gp.GaussianProcess(kernel, centers=centers), rng)


def test_ridge_derivatives_with_complex_parameters(x64, rng):
    X, y = normal(rng, 2, 6, 3, 3, is_complex=True)
    for name in ("separable", "polynomial"):
        model = gp.KernelRidge(matrix_kernel(name, True)[0], 0.1)
        check_derivatives(lambda m: m.leave_one_out_error(X, y), model, rng)


def test_jax_hessian_of_the_likelihood_in_the_noise(x64, rng):
    X, y = normal(rng, 2, 8)
    inverse = np.linalg.inv(sk.kernels.RBF()(X[:, None]) + 0.3 * np.eye(8))
    expected = np.sum(inverse**2) / 2 - y @ np.linalg.matrix_power(inverse, 3) @ y
    hessian = jax.hessian(
        lambda noise: gp.GaussianProcess(kernels.RBF(), noise).log_marginal_likelihood(X, y)
    )
    assert_close(hessian(0.3), expected, 1e-9)


def test_large_inverses_are_built_by_halves(x64, rng):
    matrix = with_eigenvalues(rng, np.linspace(1, 9, 803), is_complex=True)
    assert_close(
        jax.jit(lambda m: inverse_from_factor(jnp.linalg.cholesky(m)))(matrix),
        np.linalg.inv(matrix),
        1e-10,
    )


def test_draws_have_the_right_moments(rng):
    X, y, X_new = normal(rng, 6), normal(rng, 6, 2), np.array([0.0, 0.5, 0.5, 3.0])
    model = gp.GaussianProcess(kernels.RBF())
    posterior = model.condition(X, y)
    mean, covariance = posterior.mean_and_covariance(X_new)
    draws = np.asarray(posterior.sample(X_new, 20_000, key=KEY))
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.03)
    assert_close(np.cov(draws.reshape(-1, 8).T), np.kron(covariance, np.eye(2)), 0.04)
    prior = model.sample(X_new, 20_000, key=KEY)
    assert_close(np.cov(np.asarray(prior).T), sk.kernels.RBF()(X_new[:, None]), 0.04)


@pytest.mark.parametrize("centers", [None, np.linspace(-1, 1, 20).repeat(2)])
@pytest.mark.rounding
def test_duplicates_and_almost_no_noise(centers):
    X = np.linspace(-1, 1, 50).repeat(6)
    posterior = gp.GaussianProcess(kernels.RBF(), 1e-12, centers=centers).condition(X, np.sin(X))
    mean, variance = posterior.mean_and_variance(X)
    assert_close(mean, np.sin(X), 5e-3)
    assert 0 <= variance.min() <= variance.max() < 1e-3
    assert np.isfinite(posterior.sample(X, key=KEY)).all()


@pytest.mark.parametrize("kind", [gp.GaussianProcess, gp.KernelRidge])
@pytest.mark.parametrize("num_centers", [None, 15])
@pytest.mark.slow
def test_fit_learns_which_input_is_irrelevant(kind, num_centers, tmp_path, rng):
    X, X_new = normal(rng, 2, 300, 3)
    y, held_out = smooth(X, rng), (X_new, smooth(X_new, rng))
    model = kind.from_data(X, kernels.RBF(), num_centers=num_centers, key=KEY)
    result = dk.fit(model, X, y, steps=400, check_every=200, validation=held_out, key=KEY)
    # Judged by predictions: moving the centers can ignore an input as a long lengthscale does.
    predict = result.model.condition(X, y).predict
    effects = [np.std(predict(X_new) - predict(X_new * (1 - axis))) for axis in np.eye(3)]
    assert effects[2] < effects[0] / 10
    assert result.validation["value"][-1] < result.validation["value"][0] / 3
    saved = result.model, result.model.condition(X, y)
    dk.save(tmp_path / "gp", saved)
    model, posterior = dk.load(tmp_path / "gp")
    assert eqx.tree_equal((model, posterior.predict(X_new)), (saved[0], predict(X_new)))
    # A file holds no factor, and the one that is computed again may differ in its last digits.
    assert_close(posterior.mean_and_variance(X_new)[1], saved[1].mean_and_variance(X_new)[1], 1e-6)


def test_deep_kernel_learning_through_rkhm_layers(x64, rng):
    X = normal(rng, 10, 3)
    layers = reference.perturbed(small_model(X, widths=(3, 2)), rng)
    model, y = gp.GaussianProcess.from_data(X, kernels.RBF().compose(layers)), smooth(X, rng)
    plain = gp.GaussianProcess(model.kernel.kernel).log_marginal_likelihood(layers.predict(X), y)
    assert_close(model.log_marginal_likelihood(X, y), plain, 1e-9)
    check_derivatives(lambda m: m.log_marginal_likelihood(X, y), model, rng, order=1)


def test_a_solve_beyond_memory_is_refused_at_once():
    X, model = np.zeros(2_000_000, np.float32), gp.GaussianProcess(kernels.RBF())
    calls = [
        model.condition,
        model.log_marginal_likelihood,
        lambda X, y: dk.fit(model, X, y, key=KEY),
    ]
    for call in calls:
        with pytest.raises(MemoryError, match=r"2,000,000×2,000,000.*000.0 GB.*centers="):
            call(X, X)


class Indefinite(kernels.Kernel):
    def evaluate(self, x, y):
        return 1 - jnp.sum((x - y) ** 2)


def test_bad_input_is_named(rng):
    X, model = normal(rng, 9, 3), gp.GaussianProcess(kernels.RBF())
    posterior = model.condition(X, X[:, 0])
    for call in (posterior.predict, posterior.mean_and_variance, posterior.mean_and_covariance):
        with pytest.raises(ValueError, match=r"\(3,\).*\(9, 2\)"):
            call(X[:, :2])
    with pytest.raises(TypeError, match="condition"):
        model.predict(X)
    with pytest.raises(TypeError, match="gp.leave_one_out_error"):
        dk.fit(model, X, X, objective=dk.Objective(), key=KEY)
    with pytest.raises(ValueError, match="9 samples and y has 8"):
        model.condition(X, X[1:])
    with pytest.raises(ValueError, match=r"\(n, 2\) or \(n, 2, k\)"):
        gp.KernelRidge(kernels.Separable(kernels.RBF(), np.eye(2))).condition(X, X)
    for kernel in (Indefinite(), kernels.Separable(Indefinite(), np.eye(3))):
        with pytest.raises(dk.NumericalError, match="positive definite"):
            gp.GaussianProcess(kernel).condition(X, X)
