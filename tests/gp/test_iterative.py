import jax
import numpy as np
import optax
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from support.reference import assert_close

import deepkernel as dk
from deepkernel import gp, kernels
from deepkernel.linalg import tiling

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
X, NEW = np.split(np.random.default_rng(0).normal(size=(305, 3)), [300])
y = np.sin(X[:, :2]) + 0.2 * np.random.default_rng(1).normal(size=(300, 2))
KNOWN, SEEN = np.linspace(0, 0.1, 300), np.arange(300) % 10 > 0


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_SQUARE_TILE", 112)


def model(t=(1.0, 0.05, 0.3), key=KEY, **options):
    solver = gp.ConjugateGradients(key=key, **{"rank": 32} | options)
    return gp.GaussianProcess(kernels.RBF(t[0]), t[1], mean=gp.ConstantMean(t[2]), solver=solver)


def dense(t):
    cross = np.exp(-cdist(np.vstack([X[SEEN], NEW]), X[SEEN], "sqeuclidean") / (2 * t[0] ** 2))
    system, cross = cross[:-5] + np.diag(t[1] + KNOWN[SEEN]), cross[-5:]
    likelihood = stats.multivariate_normal(cov=system).logpdf(y[SEEN].T - t[2]).sum()
    weights = np.linalg.solve(system, cross.T)
    return likelihood, t[2] + weights.T @ (y[SEEN] - t[2]), 1 - (cross * weights.T).sum(axis=1)


def test_the_posterior_matches_a_dense_one_and_says_how_far_it_converged(path):
    _, mean, variance = dense((1.0, 0.05, 0.3))
    dk.save(path, model(tolerance=1e-5).condition(X, y, known_noise=KNOWN, observed=SEEN))
    posterior = dk.load(path)
    assert_close(posterior.mean_and_variance(NEW), (mean, np.tile(variance, (2, 1)).T), 1e-4)
    assert 0 < posterior.convergence.residual <= 1e-5
    assert 5 < posterior.convergence.passes < 100


def test_an_offset_does_not_loosen_the_tolerance():
    gram = np.exp(-cdist(X, X, "sqeuclidean") / 2)
    expected = gram @ np.linalg.solve(gram + 0.05 * np.eye(300), y + 300)
    errors = model((1.0, 0.05, 0.0)).condition(X, y + 300).predict(X) - expected
    assert np.abs(errors).max() < 0.01


def test_estimates_scatter_about_the_likelihood_by_their_standard_error():
    def value(t, key):
        estimate = model(t, key).log_marginal_likelihood(X, y, known_noise=KNOWN, observed=SEEN)
        return estimate.value, estimate.standard_error

    both, t = jax.jit(jax.value_and_grad(value, has_aux=True)), np.array([1.0, 0.05, 0.3])
    results = [both(t, key) for key in jax.random.split(KEY, 100)]
    (values, errors), slopes = jax.tree.map(lambda *x: np.stack(x), *results)
    expected = np.array([(dense(t + h)[0] - dense(t - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)])
    assert abs(values.mean() - dense(t)[0]) < 3 * errors.mean() / 10
    assert values.std() == pytest.approx(errors.mean(), rel=0.25)
    assert (np.abs(slopes.mean(axis=0) - expected) < 0.4 * slopes.std(axis=0) + 1e-2).all()


def test_second_derivatives_and_those_of_predictions(x64):
    def results(t):
        process = model((t, 0.05, 0.3), probes=400, tolerance=1e-8, likelihood_tolerance=1e-5)
        given = {"known_noise": KNOWN, "observed": SEEN}
        mean = process.condition(X, y, **given).predict(NEW)[0, 0]
        return process.log_marginal_likelihood(X, y, **given).value, mean

    values = np.array(
        [(r[0], r[1][0, 0]) for r in (dense((t, 0.05, 0.3)) for t in (0.999, 1, 1.001))]
    )
    ours = jax.jit(jax.jacfwd(jax.jacfwd(results)))(1.0)
    np.testing.assert_allclose(ours, np.diff(values, 2, axis=0)[0] / 1e-6, rtol=0.03)


def test_fit_reaches_the_exact_optimum_and_records_the_residuals():
    options = {"optimizer": optax.adam(0.1), "steps": 50, "key": KEY}
    result = dk.fit(model(), X, y, **options)
    start = gp.GaussianProcess(kernels.RBF(1.0), 0.05, mean=gp.ConstantMean(0.3))
    best, ours = dk.fit(start, X, y, **options).model, result.model
    assert ours.noise_variance == pytest.approx(float(best.noise_variance), rel=0.03)
    assert ours.kernel.lengthscale == pytest.approx(float(best.kernel.lengthscale), rel=0.05)
    assert (result.history["residual"] <= 1e-2).all()


def test_a_solve_that_falls_short_gives_no_number():
    short = model(max_passes=2)
    for method in (short.condition, short.log_marginal_likelihood):
        with pytest.raises(dk.NumericalError, match=r"residual of [.\d]+ in 2 passes"):
            method(X, y)
    estimate = jax.jit(lambda: short.log_marginal_likelihood(X, y))()
    assert np.isnan(estimate.value)
    assert estimate.convergence.residual > 1e-2
    with pytest.raises(ValueError, match="needs a factor"):
        short.leave_one_out_error(X, y)
