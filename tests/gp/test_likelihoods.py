"""Each likelihood's averages over the latent values, against SciPy's adaptive quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from deepkernel import gp

pytestmark = pytest.mark.slow

CASES = {
    "gaussian": (gp.Gaussian(0.01), lambda f: stats.norm(f, 0.1), 9.0),
    "student": (gp.StudentT(0.5, 3.0), lambda f: stats.t(3, f, 0.5), 6.0),
    "bernoulli": (gp.Bernoulli(), lambda f: stats.bernoulli(special.expit(f)), 0.0),
    "poisson": (gp.Poisson(), lambda f: stats.poisson(np.exp(f)), 3.0),
    "large_count": (gp.Poisson(), lambda f: stats.poisson(np.exp(f)), 20000.0),
}


def averages(likelihood, *arguments):
    def all_four(y, *latent):
        return (
            likelihood._expected_log_density(y, *latent),
            likelihood._log_predictive_density(y, *latent),
            likelihood._mean_of_y(*latent),
            likelihood._variance_of_y(*latent),
        )

    return jax.jit(all_four)(*(jnp.asarray(x, float) for x in arguments))


@pytest.mark.parametrize("name", CASES)
def test_one_latent_value(name):
    (likelihood, given, y), latent = CASES[name], stats.norm(0.5, 1.2)
    f = np.linspace(-14, 15, 58001)
    logs = getattr(given(f), "logpdf", None) or given(f).logpmf
    mean, variance = given(f).stats()

    def average(values):
        return integrate.simpson(latent.pdf(f) * values, x=f)

    expected = (
        average(logs(y)),
        np.log(average(np.exp(logs(y)))),
        average(mean),
        average(variance + (mean - average(mean)) ** 2),
    )
    np.testing.assert_allclose(averages(likelihood, y, 0.5, 1.44), expected, rtol=1e-4)


def test_the_predictive_density_finds_both_peaks_of_a_stray_target():
    y, f = np.arange(4.0, 8.0, 0.25), np.linspace(-9, 12, 200001)
    expected = integrate.simpson(stats.norm.pdf(f) * stats.t.pdf(y[:, None], 4, f, 0.01), x=f)
    ours = averages(gp.StudentT(0.01), y, 0 * y, 1 + 0 * y)[1]
    np.testing.assert_allclose(ours, np.log(expected), atol=1e-3)


def test_several_latent_values():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    mean, variance = np.array([0.3, -1.0, 0.5]), np.array([0.2, 1.0, 0.6])
    for size, likelihood, tolerance in ((3, gp.Softmax(3), 4e-3), (2, gp.Heteroscedastic(2), 1e-4)):
        f = mean[:size] + variance[:size] ** 0.5 * np.stack(np.meshgrid(*[nodes] * size), -1)
        shares = np.prod(np.meshgrid(*[weights / weights.sum()] * size), axis=0).ravel()
        f = f.reshape(-1, size)
        if size == 3:
            logs, center = special.log_softmax(f, 1)[:, 1], shares @ special.softmax(f, 1)
            spread = center * (1 - center)
        else:
            logs, center = stats.norm.logpdf(1, f[:, 0], (2 * np.exp(f[:, 1])) ** 0.5), mean[0]
            spread = shares @ (2 * np.exp(f[:, 1])) + variance[0]
        expected = shares @ logs, np.log(shares @ np.exp(logs)), center, spread
        ours = averages(likelihood, 1, mean[:size], variance[:size])
        np.testing.assert_allclose(np.hstack(ours), np.hstack(expected), tolerance, tolerance)
