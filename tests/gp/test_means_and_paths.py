import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel
from support.reference import assert_close, check_derivatives, perturbed
from support.samples import small_model

import deepkernel as dk
from deepkernel import gp, kernels

KEY = jax.random.key(0)
X, NEW = np.split(np.random.default_rng(0).normal(size=(16, 2)), [12])
y = np.sin(X[:, 0]) + 3
pytestmark = pytest.mark.slow


def means(rng):
    deep = perturbed(small_model(X), rng)
    return {
        "constant": (gp.ConstantMean(3.0), lambda X: np.full(len(X), 3.0)),
        "linear": (gp.LinearMean([1.0, -2.0], 3.0), lambda X: X @ [1, -2] + 3),
        "function": (lambda x: jnp.cos(x[1]), lambda X: np.cos(X[:, 1])),
        "deep": (deep, lambda X: np.asarray(deep.predict(X))[:, 0]),
    }


@pytest.mark.parametrize(
    ("name", "noise"), [("constant", 0.1), ("linear", 1e-5), ("function", 0.1), ("deep", 1e-5)]
)
def test_a_mean_against_the_dense_formulas(name, noise, rng):
    mean, formula = means(rng)[name]
    model = gp.GaussianProcess(kernels.RBF(0.5), noise, mean=mean)
    covariance = rbf_kernel(X, gamma=2) + noise * np.eye(12)
    expected = formula(NEW) + rbf_kernel(NEW, X, gamma=2) @ np.linalg.solve(
        covariance, y - formula(X)
    )
    posterior = model.condition(X, y)
    assert_close(posterior.predict(NEW), expected, 1e-4)
    assert_close(posterior.sample(NEW, 4000, key=KEY).mean(axis=0), expected, 0.03)
    assert_close(model.sample(NEW, 4000, key=KEY).mean(axis=0) - formula(NEW) + 1, np.ones(4), 0.06)
    density = stats.multivariate_normal(formula(X), covariance).logpdf(y)
    assert_close(model.log_marginal_likelihood(X, y), density, 1e-4)


def test_a_mean_for_each_output_in_the_sparse_form(path):
    Y, offsets = np.column_stack([y, -y]), np.array([3.0, -3.0])
    plain = gp.GaussianProcess(kernels.RBF(), centers=X[:5]).condition(X, Y - offsets)
    model = gp.GaussianProcess(kernels.RBF(), centers=X[:5], mean=gp.ConstantMean(offsets))
    dk.save(path, model.condition(X, Y))
    mean, variance = dk.load(path).mean_and_variance(NEW)
    assert_close(mean, np.asarray(plain.predict(NEW)) + offsets, 1e-5)
    assert_close(variance, plain.mean_and_variance(NEW)[1], 1e-5)


def test_a_linear_mean_trains_to_generalized_least_squares(x64, rng):
    kernel, noise = dk.frozen(kernels.RBF(1.0)), dk.frozen(0.1)
    model = gp.GaussianProcess.from_data(X, kernel, noise_variance=noise, mean=gp.LinearMean())
    check_derivatives(lambda model: model.log_marginal_likelihood(X, y), model, rng)
    mean = dk.fit(model, X, y, optimizer=optax.lbfgs(), steps=20, key=KEY).model.mean
    design = np.column_stack([X - X.mean(axis=0), np.ones(12)])
    solved = np.linalg.solve(rbf_kernel(X, gamma=0.5) + 0.1 * np.eye(12), design)
    assert_close([*mean.weights, mean.bias], np.linalg.solve(solved.T @ design, solved.T @ y), 1e-6)


def test_a_trend_for_each_output_in_calendar_years():
    years = np.linspace(1970, 1990, 40)
    Y = np.outer(years - 1980, [0.2, -0.2]) + 0.1 * np.sin(7 * years)[:, None]
    model = gp.GaussianProcess.from_data(
        years, dk.frozen(kernels.RBF(0.1, 0.01)), mean=gp.LinearMean(bias=[0, 0])
    )
    model = dk.fit(model, years, Y, steps=300, key=KEY).model
    assert_close(model.condition(years, Y).predict([2000.0]), [[4, -4]], 0.02)


def test_a_mean_that_is_tied_to_float32():
    def mean(x):
        return jax.lax.add(x[0], np.float32(3))

    model = gp.GaussianProcess(kernels.RBF(), mean=mean)
    assert np.isfinite(dk.fit(model, X, y, steps=2, key=KEY).history["loss"]).all()
    assert model.sample(NEW, key=KEY).shape == model.condition(X, y).draw(key=KEY)(NEW)[None].shape


def test_means_that_do_not_fit():
    def conditioned(mean):
        return gp.GaussianProcess(kernels.RBF(), mean=mean).condition(X, y)

    calls = {
        "must be a function": lambda: conditioned(3.0),
        "such as gp.ConstantMean": lambda: conditioned(gp.ConstantMean),
        "needs weights": lambda: conditioned(gp.LinearMean()),
        "3 weights, for 2 inputs": lambda: conditioned(gp.LinearMean(np.ones(3))),
        "a target has shape": lambda: conditioned(lambda x: x),
        "mean of zero": lambda: conditioned(gp.ConstantMean()).integrate(gp.GaussianMeasure()),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


KERNELS = {
    "rough": lambda: kernels.Matern12(2.0) + 0.5 * kernels.Laplacian([1.0, 3.0]),
    "matern": lambda: kernels.Matern32(0.8, 2.0) * kernels.Matern52(1.5),
    "mixtures": lambda: kernels.RationalQuadratic(0.7, alpha=0.6) + 9 * kernels.Heat(0.4),
    "periodic": lambda: kernels.Periodic([0.8, 1.5], period=[2.0, 0.7]) + kernels.Constant(0.3),
    "products": lambda: kernels.Polynomial(2, 0.5, 3.0) + kernels.Linear(2.0).on(1),
    "waves": lambda: kernels.SpectralMixture(
        [1, 0.5], [[0.2, 0.4], [0.7, 0.1]], np.full((2, 2), 2)
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_random_features_have_the_kernels_covariance(name):
    kernel = dk.unwrap(KERNELS[name]())
    features = np.asarray(jax.jit(lambda: kernel._random(jnp.array(X), KEY, 200_000))(), float)
    assert_close(features @ features.T / 200_000, kernel.gram(X), 0.015)


@pytest.mark.parametrize("centers", [None, X[:5]], ids=["exact", "sparse"])
def test_paths_have_the_posteriors_moments(centers):
    model = gp.GaussianProcess(kernels.RBF(), 0.3, centers=centers, mean=gp.ConstantMean(3.0))
    posterior, keys = model.condition(X, y), jax.random.split(KEY, 20_000)
    values = jax.jit(
        lambda keys: jax.lax.map(lambda key: posterior.draw(key=key, num_features=16)(NEW), keys)
    )(keys)
    mean, covariance = posterior.mean_and_covariance(NEW)
    assert_close(values.mean(axis=0), mean, 0.006)
    assert_close(np.cov(values.T), covariance, 0.04)


def test_a_path_is_one_differentiable_function(path):
    posterior = gp.GaussianProcess(kernels.Matern52(), 1e-8).condition(X, np.column_stack([y, -y]))
    f, many = posterior.draw(key=KEY), np.concatenate([NEW, np.zeros((3000, 2))])
    assert_close(f(X)[:, 0], y, 2e-4)
    assert_close(f(many)[:4], f(NEW), 1e-6)
    assert np.abs(posterior.draw(key=jax.random.key(1))(NEW) - f(NEW)).max() > 0.1
    dk.save(path, f)
    for other in (dk.load(path), pickle.loads(pickle.dumps(f)), eqx.filter_jit(f)):
        assert_close(other(NEW), f(NEW), 1e-5)
    slopes, step = jax.grad(lambda X: f(X)[:, 0].sum())(NEW), np.array([2e-3, 0])
    assert_close(slopes[:, 0], (f(NEW + step) - f(NEW - step))[:, 0] / 4e-3, 2e-3)


class Sharper(kernels.RBF):
    def _profile(self, separation):
        return jnp.exp(-separation)


@pytest.mark.parametrize("kernel", [Sharper(), kernels.RBF() + kernels.White()])
def test_a_kernel_without_features_is_refused(kernel):
    with pytest.raises(TypeError, match="no random features"):
        gp.GaussianProcess(kernel).condition(X, y).draw(key=KEY)
