"""With JAX's default precision, a closed form gives the model's answer or says that it cannot."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.stats
from scipy.special import expit
from sklearn import gaussian_process as sk
from sklearn.gaussian_process import kernels as skk
from support.reference import assert_close, normal

import deepkernel as dk
from deepkernel import gp, kernels, linalg

pytestmark = pytest.mark.rounding

KEY = jax.random.key(0)
YEARS = 1960 + np.arange(300) / 12
LATER = 1985 + np.arange(24) / 12
SERIES = 0.04 * (YEARS - 1960) ** 2 + 3 * np.sin(2 * np.pi * YEARS) - 8
SERIES += 0.19 * np.random.default_rng(0).normal(size=300)
LINE = np.linspace(-2, 2, 300)


def seasonal(trend=67.0, noise=0.0361):
    season = kernels.RBF(90.0, 2.4**2) * kernels.Periodic(1.3, dk.frozen(1.0), dk.frozen(1.0))
    return gp.GaussianProcess(kernels.RBF(trend, 66.0**2) + season, noise)


def seasonal_in_float64(trend=67.0, noise=0.0361, **options):
    season = 2.4**2 * skk.RBF(90.0) * skk.ExpSineSquared(1.3, 1.0, periodicity_bounds="fixed")
    kernel = 66.0**2 * skk.RBF(trend) + season + skk.WhiteKernel(noise)
    options = {"alpha": 0, "optimizer": None, **options}
    return sk.GaussianProcessRegressor(kernel, **options).fit(YEARS[:, None], SERIES)


def rbf(X, Z, variance=1.0):
    return variance * np.exp(-(np.subtract.outer(X, Z) ** 2) / 2)


@pytest.mark.parametrize("transform", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_a_long_trend_with_little_noise(transform):
    @transform
    def answers(model):
        posterior = model.condition(YEARS, SERIES)
        mean, variance = posterior.mean_and_variance(LATER, include_noise=True)
        likelihood = model.log_marginal_likelihood(YEARS, SERIES)
        residuals = model.leave_one_out_residuals(YEARS, SERIES)
        return likelihood, posterior.noise_variance, mean, variance**0.5, residuals

    theirs = seasonal_in_float64()
    inverse = scipy.linalg.cho_solve((theirs.L_, True), np.eye(300))
    expected = (
        theirs.log_marginal_likelihood_value_,
        0.0361,
        *theirs.predict(LATER[:, None], return_std=True),
        theirs.alpha_ / np.diag(inverse),
    )
    for value, target in zip(answers(seasonal()), expected, strict=True):
        assert value.dtype == np.float32
        assert_close(value, target, 1e-4)


def test_two_derivatives_in_either_precision_under_jit():
    def likelihood(noise):
        return gp.GaussianProcess(kernels.RBF(), noise).log_marginal_likelihood(LINE, y)

    y = np.sin(LINE) + 1e-3 * np.random.default_rng(0).normal(size=300)
    both = jax.jit(lambda noise: jax.jvp(jax.grad(likelihood), (noise,), (1.0,)))
    for noise in (0.3, 2e-6):
        inverse = np.linalg.inv(rbf(LINE, LINE) + noise * np.eye(300))
        weights = inverse @ y
        slope = (weights @ weights - np.trace(inverse)) / 2
        curvature = np.sum(inverse**2) / 2 - weights @ inverse @ weights
        np.testing.assert_allclose(both(noise), [slope, curvature], rtol=1e-3)


def test_a_posterior_is_differentiated_and_mapped_in_float64():
    def forecast(trend):
        return seasonal(trend).condition(YEARS, SERIES).predict(LATER)[-1]

    def expected(trend):
        ends = (seasonal_in_float64(trend + h).predict(LATER[-1:, None])[0] for h in (0.1, -0.1))
        return np.subtract(*ends) / 0.2

    slopes = jax.jit(jax.vmap(jax.grad(forecast)))(jnp.array([40.0, 67.0]))
    np.testing.assert_allclose(slopes, [expected(40), expected(67)], rtol=1e-2)


def test_float64_reaches_values_that_a_function_closes_over():
    def difference(scale):
        return linalg.in_float64(lambda x: (x * scale + 1e9) ** 2 - 1e18, jnp.ones(()))

    derivatives = difference, jax.grad(difference), jax.jacfwd(jax.grad(difference))
    np.testing.assert_allclose([f(3.0) for f in derivatives], [6e9, 2e9, 2], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_lbfgs_reaches_the_optimum_of_scikit_learn():
    model = dk.fit(seasonal(), YEARS, SERIES, optimizer=optax.lbfgs(), steps=40, key=KEY).model
    best = seasonal_in_float64(optimizer="fmin_l_bfgs_b").log_marginal_likelihood_value_
    assert best > seasonal_in_float64().log_marginal_likelihood_value_ + 2
    assert model.log_marginal_likelihood(YEARS, SERIES) > best - 0.2


@pytest.mark.parametrize("form", ["exact", "sparse", "separable", "ridge"])
def test_targets_far_from_zero(form):
    y, kernel = 1000 + np.sin(LINE), kernels.RBF(1.0, 1e6)
    model = {
        "exact": gp.GaussianProcess(kernel, 1e-4),
        "sparse": gp.GaussianProcess(kernel, 1e-4, centers=np.linspace(-2.2, 2.2, 25)),
        "separable": gp.GaussianProcess(kernels.Separable(kernel, np.eye(2)), 1e-4),
        "ridge": gp.KernelRidge(kernel, 1e-4 / 300),
    }[form]
    mean, variance = model.condition(LINE, np.c_[y, y]).mean_and_variance(LINE, include_noise=True)
    theirs = sk.GaussianProcessRegressor(1e6 * skk.RBF(), alpha=1e-4, optimizer=None)
    expected, std = theirs.fit(LINE[:, None], y).predict(LINE[:, None], return_std=True)
    np.testing.assert_allclose(mean[:, 0], expected, rtol=0, atol=5e-4)
    np.testing.assert_allclose(variance[:, 0], std**2 + 1e-4, rtol=1e-2)


def test_a_classifier_with_a_large_variance():
    labels = np.sin(3 * LINE) + np.random.default_rng(0).normal(size=300) > 0
    theirs = sk.GaussianProcessClassifier(1e6 * skk.RBF(), optimizer=None)
    theirs.fit(LINE[:, None], labels)
    model = gp.GaussianProcessClassifier(kernels.RBF(1.0, 1e6))
    evidence = model.log_marginal_likelihood(LINE, labels)
    assert_close(evidence, theirs.log_marginal_likelihood_value_, 1e-5)
    probabilities = model.condition(LINE, labels).predict_proba(LINE)
    # scikit-learn's own probabilities come from the step before its last, which here is far off.
    gram, latent = rbf(LINE, LINE, 1e6), np.zeros(300)
    for _ in range(20):
        noise = 1 / (expit(latent) * expit(-latent))
        gain = np.linalg.solve(gram + np.diag(noise), gram).T
        latent = gain @ (latent + noise * (labels - expit(latent)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    spread = np.sqrt(np.diag(gain) * noise)
    expected = expit(latent[:, None] + np.outer(spread, nodes)) @ weights / weights.sum()
    assert_close(probabilities[:, 1], expected, 1e-4)


@pytest.mark.parametrize("case", ["little noise", "seasons", "float32 factor"])
def test_draws_have_the_posteriors_spread_and_no_white_noise(case):
    posterior, X = {
        "little noise": (gp.GaussianProcess(kernels.RBF(), 1e-4), LINE),
        "seasons": (seasonal(), LATER),
        "float32 factor": (gp.GaussianProcess(kernels.RBF(), 1e-2), LINE),
    }[case]
    posterior = posterior.condition(*((YEARS, SERIES) if X is LATER else (LINE, np.sin(LINE))))
    mean, covariance = map(np.asarray, posterior.mean_and_covariance(X))
    draws = np.asarray(posterior.sample(X, 4000, key=KEY)) - mean
    np.testing.assert_allclose(draws.std(axis=0), np.diag(covariance) ** 0.5, rtol=0.06)
    if X is LINE:
        assert np.diff(draws, 2).std() < 0.02 * draws.std()


def test_prior_draws_are_smooth():
    draws = gp.GaussianProcess(kernels.RBF()).sample(LINE, 2000, key=KEY)
    assert_close(np.diff(draws, 2).std(), 3**0.5 * (LINE[1] - LINE[0]) ** 2, 0.05)


def test_no_points_give_no_values():
    none, model = np.zeros(0), gp.GaussianProcess(kernels.RBF())
    posterior = model.condition(LINE, np.c_[LINE, LINE])
    assert model.sample(none, 3, key=KEY).shape == (3, 0)
    assert posterior.sample(none, 3, key=KEY).shape == (3, 0, 2)
    assert [part.shape for part in posterior.mean_and_covariance(none)] == [(0, 2), (0, 0)]
    assert gp.mercer_expansion(kernels.RBF(), LINE, 2).sample(none, 3, key=KEY).shape == (3, 0)


def test_what_float64_cannot_resolve_is_refused(rng):
    noisy, tiny = np.sin(LINE) + 0.1 * normal(rng, 300), gp.GaussianProcess(kernels.RBF(), 1e-17)
    huge = gp.GaussianProcess(kernels.RBF(1.0, 1e12), 1e-4)
    for call, y in [
        (tiny.condition, noisy),
        (tiny.log_marginal_likelihood, np.sin(LINE)),
        (huge.condition, np.sin(LINE)),
    ]:
        with pytest.raises(dk.NumericalError, match="cannot resolve a noise variance.*Raise it"):
            call(LINE, y)
    # Where so little noise is as good as none, there is an answer.
    assert_close(tiny.condition(LINE, np.sin(LINE)).predict(LINE), np.sin(LINE), 1e-5)
    rough = gp.GaussianProcess(kernels.Matern12(), 1e-17).log_marginal_likelihood(LINE, noisy)
    theirs = sk.GaussianProcessRegressor(skk.Matern(nu=0.5), alpha=0, optimizer=None)
    assert_close(rough, theirs.fit(LINE[:, None], noisy).log_marginal_likelihood_value_, 1e-5)


def test_training_on_exact_targets_ends_in_a_model_that_answers():
    X, y = LINE[::6], np.sin(LINE[::6])
    start = gp.GaussianProcess(kernels.RBF())
    model = dk.fit(start, X, y, optimizer=optax.adam(0.3), steps=300, key=KEY).model
    assert model.noise_variance < 1e-11
    assert model.log_marginal_likelihood(X, y) > 500


def test_a_well_conditioned_posterior_stays_in_float32():
    posterior = gp.GaussianProcess(kernels.RBF()).condition(LINE, np.sin(LINE))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(posterior)} == {"float32"}


def test_a_float64_posterior_keeps_its_digits_wherever_it_goes(path):
    def build(noise):
        kernel = kernels.RBF(1.0, 1e6).compose(jnp.positive)
        return gp.GaussianProcess(kernel, noise).condition(LINE, 1000 + np.sin(LINE))

    posterior = gp.GaussianProcess(kernels.RBF(1.0, 1e6), 1e-4).condition(LINE, 1000 + np.sin(LINE))
    dk.save(path, posterior)
    copies = [dk.load(path), pickle.loads(pickle.dumps(posterior)), copy.deepcopy(posterior)]
    copies += [jax.device_get(posterior), jax.jit(lambda posterior: posterior)(posterior)]
    dk.save(path, build(1e-4))
    for other in [*copies, dk.load(path, like=build(1e6))]:
        assert_close(other.mean_and_variance(LINE)[1], posterior.mean_and_variance(LINE)[1], 1e-2)
    mean = rbf(LINE, posterior.centers, 1e6) @ posterior.coefficients
    assert_close(mean, posterior.predict(LINE), 1e-6)


def test_float32_inputs_take_the_precision_of_a_float64_kernel(x64):
    X = LINE.astype(np.float32)
    assert_close(kernels.RBF().gram(X), rbf(X.astype(float), X.astype(float)), 1e-14)
    model, y = gp.GaussianProcess(kernels.RBF(), 1e-6), np.sin(LINE)
    runs = [
        dk.fit(model, points[::6], y[::6], steps=5, key=KEY).model.log_marginal_likelihood(
            points, y
        )
        for points in (X, X.astype(float))
    ]
    assert_close(*runs, 1e-7)


def test_a_periodic_kernel_over_many_periods(rng):
    hours, later = np.sort(rng.choice(40_000, 300, replace=False)), 40_000 + np.arange(24)
    y = np.sin(2 * np.pi * hours / 24) + 0.1 * normal(rng, 300)
    posterior = gp.GaussianProcess(kernels.Periodic(period=24.0), 0.01).condition(hours, y)
    theirs = sk.GaussianProcessRegressor(skk.ExpSineSquared(1, 24), alpha=0.01, optimizer=None)
    mean, std = theirs.fit(hours[:, None], y).predict(later[:, None], return_std=True)
    assert_close(posterior.predict(later), mean, 2e-3)
    assert_close(posterior.mean_and_variance(later)[1], std**2, 1e-2)


def test_the_variance_at_a_center_shows_no_jitter():
    X, centers = np.linspace(-2, 2, 1000), np.linspace(-2, 2, 5)
    posterior = gp.GaussianProcess(kernels.RBF(), 0.013, centers=centers).condition(X, np.sin(X))
    own, cross = rbf(centers, centers), rbf(centers, X)
    expected = np.diag(own @ np.linalg.solve(own + cross @ cross.T / 0.013, own))
    np.testing.assert_allclose(posterior.mean_and_variance(centers)[1], expected, rtol=0.03)


@pytest.mark.parametrize(
    "features",
    [
        lambda x: jnp.cos(x * jax.random.normal(KEY, (3,))),
        lambda x: jax.lax.mul(jnp.float32(2), x),
    ],
    ids=["random", "tied to float32"],
)
def test_a_kernel_with_no_float64_form_stays_itself(features):
    X, kernel = LINE[::10], kernels.RBF().compose(features)
    gram = np.asarray(kernel.gram(X), float)
    expected = scipy.stats.multivariate_normal(cov=gram + 0.1 * np.eye(30)).logpdf(np.sin(X))
    model = gp.GaussianProcess(kernel)
    assert_close(jax.jit(lambda y: model.log_marginal_likelihood(X, y))(np.sin(X)), expected, 1e-4)
    assert_close(np.cov(np.asarray(model.sample(X, 20_000, key=KEY)).T), gram, 0.05)
    with pytest.raises(dk.NumericalError, match="no float64 form"):
        gp.GaussianProcess(kernel, 1e-6).condition(X, np.sin(X))
