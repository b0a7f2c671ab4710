import jax
import numpy as np
import optax
import pytest
from scipy import optimize, stats
from support.reference import assert_close, gram, rbf

import deepkernel as dk
from deepkernel import gp, kernels, priors

KEY = jax.random.key(0)
X = np.linspace(-2, 2, 7)


def believing(model):
    def where(model):
        return model.kernel.lengthscale, model.noise_variance, model.mean.value

    return dk.with_prior(
        model, where, (priors.Gamma(3, 6), priors.LogNormal(-2, 0.5), priors.Normal(1, 0.2))
    )


def log_prior(lengthscale, noise, mean):
    scale = stats.gamma.logpdf(lengthscale, 3, scale=1 / 6)
    return (
        scale + stats.lognorm.logpdf(noise, 0.5, scale=np.exp(-2)) + stats.norm.logpdf(mean, 1, 0.2)
    )


def start():
    return gp.GaussianProcess(kernels.RBF(0.7, dk.frozen(1.0)), 0.2, mean=gp.ConstantMean(0.5))


def test_priors_outlast_replacing_saving_and_from_data(path):
    dk.save(path, dk.replace(believing(start()), lambda model: model.noise_variance, 0.3))
    assert_close(priors.log_density(dk.load(path)), log_prior(0.7, 0.3, 0.5), 1e-5)
    assert priors.log_density(dk.frozen(believing(start()))) == 0
    kernel = dk.with_prior(kernels.RBF(), lambda kernel: kernel.lengthscale, lambda x: -x)
    adapted = gp.GaussianProcess.from_data(X, kernel)
    assert_close(priors.log_density(adapted), -4 / 3, 1e-5)  # the median distance
    with pytest.raises(TypeError, match="one parameter"):
        dk.with_prior(start(), lambda model: model.kernel, priors.Normal())
    with pytest.raises(dk.NumericalError, match="not finite at the present value"):
        dk.with_prior(gp.ConstantMean(-1.0), lambda mean: mean.value, priors.Gamma(2, 1))
    with pytest.raises(ValueError, match="which an iterable does not tell"):
        dk.fit(believing(start()), [(X, X)], key=KEY)


@pytest.mark.slow
def test_fit_finds_the_posterior_mode():
    def posterior(t):
        covariance = gram(rbf(t[0]), X) + t[1] * np.eye(7)
        return stats.multivariate_normal(cov=covariance).logpdf(np.sin(X) - t[2]) + log_prior(*t)

    best = optimize.minimize(lambda t: -posterior(t), [0.7, 0.2, 0.5], bounds=[(0.01, 9)] * 3)
    result = dk.fit(believing(start()), X, np.sin(X), optimizer=optax.lbfgs(), steps=30, key=KEY)
    model = result.model
    assert_close([model.kernel.lengthscale, model.noise_variance, model.mean.value], best.x, 2e-3)
    assert_close(result.history["objective"][-1], best.fun / 7, 1e-4)
    assert_close(result.history["prior"][0], -log_prior(0.7, 0.2, 0.5) / 7, 1e-4)
