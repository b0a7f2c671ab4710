import math

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.gaussian_process import kernels as sk
from support import reference
from support.reference import assert_close, check_derivatives, normal
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import gp, kernels

KEY = jax.random.key(0)


def rbf_under_a_standard_gaussian(lengthscale, rank, x):
    """Eigenvalues and orthonormal eigenfunctions, from Mehler's formula."""
    a, b = 1 / 4, 1 / (2 * lengthscale**2)
    c = math.sqrt(a**2 + 2 * a * b)
    values = math.sqrt(2 * a / (a + b + c)) * (b / (a + b + c)) ** np.arange(rank)
    functions = [
        np.exp((a - c) * x**2)
        * special.eval_hermite(i, math.sqrt(2 * c) * x)
        * (c / a) ** 0.25
        / math.sqrt(2**i * math.factorial(i))
        for i in range(rank)
    ]
    return values, np.stack(functions, axis=1)


def test_mercer_matches_the_closed_form(tolerance, rng):
    x = np.linspace(-2.05, 2, 9)
    values, functions = rbf_under_a_standard_gaussian(0.8, 5, x)
    nodes, weights = special.roots_hermitenorm(80)
    expansion = gp.mercer_expansion(kernels.RBF(0.8), nodes, 5, weights=weights)
    ours = np.asarray(expansion.eigenfunctions(x))
    assert_close(expansion.eigenvalues, values, tolerance)
    assert_close(ours * np.sign(ours[0] * functions[0]), functions, tolerance)
    assert_close(
        gp.mercer_expansion(kernels.RBF(0.8), normal(rng, 1000), 5).eigenvalues, values, 0.05
    )


def test_mercer_draws_are_functions_with_the_kernels_covariance(rng):
    expansion, x = gp.mercer_expansion(kernels.RBF(), normal(rng, 200)), np.linspace(-1, 1, 4)
    draws = np.asarray(expansion.sample(x, 20_000, key=KEY))
    assert_close(np.cov(draws.T), sk.RBF()(x[:, None]), 0.04)
    assert_close(expansion.sample(x[2:], 20_000, key=KEY), draws[:, 2:], 1e-4)
    with pytest.raises(dk.NumericalError, match="Lower rank"):
        gp.mercer_expansion(kernels.RBF(), expansion.points, 100)


def test_mercer_derivatives_ignore_ties_among_the_discarded(x64, rng):
    points = np.array([0, 0.5, 30, 60, 90])
    check_derivatives(
        lambda k: gp.mercer_expansion(k, points, 1).eigenfunctions([0.9])[0, 0] ** 2,
        kernels.RBF(),
        rng,
    )


def test_a_narrow_box_gives_the_kernels_value():
    mean = gp.UniformMeasure(0.5, 0.50001).kernel_mean(kernels.RBF(0.3), jax.numpy.zeros(1))
    assert_close(mean, [np.exp(-(0.500005**2) / 0.18)], 1e-5)


def product_rule(nodes, weights):
    return np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2), np.outer(
        weights, weights
    ).ravel()


def measure_and_rule(name):
    if name == "uniform":
        points, weights = product_rule(*special.roots_legendre(25))
        return gp.UniformMeasure([0, -1], [1, 2]), points * [0.5, 1.5] + 0.5, weights
    covariance = np.array([[0.5, 0.2], [0.2, 0.4]])
    points, weights = product_rule(*special.roots_hermitenorm(40))
    return (
        gp.GaussianMeasure([1, 0], covariance),
        points @ np.linalg.cholesky(covariance).T + [1, 0],
        weights,
    )


@pytest.mark.parametrize("name", ["uniform", "gaussian"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_closed_forms_match_integrating_the_posterior(name, is_sparse, x64, rng):
    X, y = normal(rng, 2, 8, 2)
    model = gp.GaussianProcess(
        kernels.RBF([0.8, 1.3], 2.0) + 0.5 * kernels.RBF(5.0), centers=X[:4] if is_sparse else None
    )
    posterior, (measure, points, weights) = model.condition(X, y), measure_and_rule(name)
    mean, covariance = posterior.mean_and_covariance(points)
    shares = weights / weights.sum()
    expected = [shares @ mean, np.full(2, shares @ covariance @ shares)]
    assert_close(posterior.integrate(measure), expected, 1e-8)
    assert_close(posterior.integrate(gp.EmpiricalMeasure(points, weights)), expected, 1e-8)


@pytest.mark.parametrize(
    ("function", "measure", "nodes", "exact"),
    [
        (np.cos, gp.GaussianMeasure, np.linspace(-4, 4, 15), math.exp(-0.5)),
        (np.exp, gp.UniformMeasure, np.linspace(0, 1, 10), math.e - 1),
    ],
)
def test_known_integrals_lie_within_their_error_bars(function, measure, nodes, exact):
    posterior = gp.GaussianProcess(kernels.RBF(), 1e-8).condition(nodes, function(nodes))
    mean, variance = posterior.integrate(measure())
    assert abs(mean - exact) < 3 * variance**0.5 < 5e-3


def test_bad_input_is_named():
    posterior = gp.GaussianProcess(kernels.Matern32()).condition([0, 1], [0, 1])
    for call, message in [
        (lambda: posterior.integrate(gp.GaussianMeasure()), "EmpiricalMeasure"),
        (lambda: gp.UniformMeasure(1, 0), "high − low"),
        (lambda: gp.GaussianMeasure(0, [[1, 2], [2, 1]]), "semidefinite"),
        (lambda: gp.EmpiricalMeasure([0, 1], [1]), "each of 2 samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_an_empirical_mean_of_a_matrix_kernel(rng):
    kernel, formula = matrix_kernel("product")
    points, X = normal(rng, 2, 4, 3, 3)
    measure = gp.EmpiricalMeasure(points, [1, 1, 2, 4])
    weights = np.kron(np.array([[1], [1], [2], [4]]) / 8, np.eye(3))
    means = (reference.gram(formula, X, points) @ weights).reshape(4, 3, 3)
    assert_close(measure.kernel_mean(kernel, X), means, 1e-5)
    total = weights.T @ reference.gram(formula, points) @ weights
    assert_close(measure.kernel_integral(kernel, X), total, 1e-5)
