import jax
import numpy as np
import pytest
from scipy import integrate, special, stats
from sklearn import gaussian_process as sk
from sklearn.metrics import log_loss
from support.reference import assert_close, check_derivatives, normal

import deepkernel as dk
from deepkernel import gp, kernels
from deepkernel.gp.classification import _expected_sigmoid

KEY = jax.random.key(0)


def labeled(rng, n, classes):
    X = normal(rng, n, 2)
    return X, np.digitize(
        X.prod(axis=1) + 0.2 * normal(rng, n), np.linspace(-1, 1, classes + 1)[1:-1]
    )


@pytest.mark.parametrize(("classes", "variance"), [(2, 0.5), (2, 300.0), (3, 4.0)])
def test_agrees_with_scikit_learn(classes, variance, tolerance, rng):
    (X, y), X_new = labeled(rng, 120, classes), normal(rng, 30, 2)
    kernel = variance * sk.kernels.RBF(1.2)
    expected = sk.GaussianProcessClassifier(kernel, optimizer=None).fit(X, y)
    model = gp.GaussianProcessClassifier(kernels.RBF(1.2, variance), classes)
    posterior = model.condition(X, y)
    # scikit-learn approximates the last integral, to about this accuracy.
    assert_close(posterior.predict_proba(X_new), expected.predict_proba(X_new), 1e-3)
    np.testing.assert_array_equal(posterior.predict(X_new), expected.predict(X_new))
    evidence = expected.log_marginal_likelihood() * (1 if classes == 2 else classes)
    assert_close(model.log_marginal_likelihood(X, y), evidence, 10 * tolerance)


@pytest.mark.parametrize("deviation", [1e-3, 0.9, 1.1, 40.0])
def test_the_logistic_gaussian_integral(deviation, x64):
    def integrand(z):
        return special.expit(1.5 + deviation * z) * stats.norm.pdf(z)

    expected = integrate.quad(integrand, -9, 9, points=[0], limit=200)[0]
    assert_close(
        _expected_sigmoid(np.full((1, 1), 1.5), np.full((1, 1), deviation)), [[expected]], 1e-9
    )


def test_derivatives_pass_through_the_mode(x64, rng):
    (X, y), held_out = labeled(rng, 12, 3), labeled(rng, 5, 3)
    model = gp.GaussianProcessClassifier(kernels.RBF([1.0, 2.0], 3.0), 3)
    check_derivatives(
        lambda m: m.log_marginal_likelihood(X, y) + m.condition(X, y).loss(*held_out), model, rng
    )


def test_fit_raises_the_evidence_and_names_bad_labels(rng):
    X, y = labeled(rng, 60, 2)
    model = gp.GaussianProcessClassifier(kernels.RBF(5.0))
    result = dk.fit(
        model, X, y, steps=200, validation=labeled(rng, 60, 2), check_every=200, key=KEY
    )
    assert result.history["loss"][-1] < result.history["loss"][0] - 0.05
    assert result.validation["value"][-1] < result.validation["value"][0] - 0.05
    for call in (model.condition, lambda X, y: dk.fit(model, X, y, key=KEY)):
        with pytest.raises(ValueError, match="is -1.*from 0 to 1"):
            call(X, 2 * y - 1)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_sign_decides_where_probabilities_round_to_a_tie(classes, rng):
    y = np.arange(12) % classes
    X = 0.1 * normal(rng, 12, 20) + y[:, None]
    model = gp.GaussianProcessClassifier(kernels.Heat(1.0), classes)
    np.testing.assert_array_equal(model.condition(X, y).predict(X), y)
    np.testing.assert_array_equal(jax.jit(lambda y: model.condition(X, y).predict(X))(y - 1), -1)


def test_a_validation_metric_gets_logits(rng):
    data, model = labeled(rng, 20, 2), gp.GaussianProcessClassifier(kernels.RBF())
    result = dk.fit(model, *data, steps=1, validation=data, metric=dk.losses.cross_entropy, key=KEY)
    assert_close(
        result.validation["value"][0],
        log_loss(data[1], model.condition(*data).predict_proba(data[0])),
        1e-5,
    )


def test_heat_is_a_gaussian_density_whose_times_add(rng):
    X = normal(rng, 5, 3)
    assert_close(kernels.Heat(0.3).gram(X)[0], stats.multivariate_normal(X[0], 0.6).pdf(X), 1e-6)
    grid, step = np.linspace(-12, 12, 481, retstep=True)
    first, second = (np.asarray(kernels.Heat(t).gram(X[:, 0], grid)) for t in (0.3, 0.5))
    assert_close(first.sum(axis=1) * step, np.ones(5), 1e-5)
    assert_close(first @ second.T * step, kernels.Heat(0.8).gram(X[:, 0]), 1e-5)


@pytest.mark.parametrize("time", [1e-3, 1.0])
def test_heat_never_silently_leaves_the_range(time, rng):
    X = time**0.5 * normal(rng, 4, 784) / 28
    for kernel in (kernels.Heat(time), 2.0 * kernels.Heat(time)):
        with pytest.raises(dk.NumericalError, match="normalized=False"):
            kernel.gram(X)
    with pytest.raises(dk.NumericalError, match="normalized=False"):
        gp.GaussianProcessClassifier(kernels.Heat(time)).condition(X, [0, 1, 0, 1])
    assert_close(
        kernels.Heat(time, normalized=False).gram(X), sk.kernels.RBF((2 * time) ** 0.5)(X), 1e-5
    )
