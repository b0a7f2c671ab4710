import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats
from support.reference import assert_close, gram, perturbed, rbf

import deepkernel as dk
from deepkernel import algebras, gp, kernels

KEY = jax.random.key(0)
X = np.linspace(-3, 3, 12)
NEW = np.array([-2.2, 0.1, 3.5])
K = gram(rbf(0.8), X)


def fixed(likelihood, kernel=None, **options):
    """With the centers at the data, and only the distribution over their values to train."""
    kernel, likelihood = dk.frozen((kernel or kernels.RBF(0.8), likelihood))
    return gp.VariationalGP(kernel, centers=dk.frozen(X), likelihood=likelihood, **options)


def exact(system, cross, y, prior):
    covariance = prior - cross @ np.linalg.solve(system, cross.T)
    return (
        stats.multivariate_normal(cov=system).logpdf(y),
        cross @ np.linalg.solve(system, y),
        covariance,
    )


def test_with_the_centers_at_the_data_the_optimum_is_the_exact_process(tolerance):
    y, tolerance = np.sin(X) + 2, max(10 * tolerance, 1e-7)
    start = fixed(gp.Gaussian(0.1), mean=dk.frozen(gp.ConstantMean(2.0)))
    model = dk.fit(start, X, y, steps=2, key=KEY).model
    likelihood, mean, covariance = exact(
        K + 0.1 * np.eye(12), gram(rbf(0.8), NEW, X), y - 2, gram(rbf(0.8), NEW)
    )
    variance = np.diag(covariance) + 0.1
    assert_close(model.elbo(X, y), likelihood, tolerance)
    assert_close(model.mean_and_variance(NEW), (mean + 2, variance), tolerance)
    assert_close(model.latent().mean_and_covariance(NEW)[1], covariance, tolerance)
    densities = stats.norm.logpdf(1, mean + 2, variance**0.5)
    assert_close(model.log_predictive_density(NEW, np.ones(3)), densities, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("a", [np.eye(2), np.array([[1.0, 0.7], [0.7, 2.0]])])
def test_so_it_is_for_outputs_with_their_own_noise_gaps_and_weights(a, rng, x64):
    y, seen, weights = (
        rng.normal(size=(12, 2)),
        rng.uniform(size=(12, 2)) < 0.7,
        rng.uniform(size=12),
    )
    noise, weights = np.array([0.1, 0.3]), weights / weights.mean()
    options = {"kernel": kernels.Separable(kernels.RBF(0.8), a)} if a[0, 1] else {"num_outputs": 2}
    start, data = fixed(gp.Gaussian(noise), **options), (X, np.where(seen, y, np.nan))
    model = dk.fit(start, *data, sample_weight=weights, extras={"observed": seen}, steps=2, key=KEY)
    system = np.kron(K, a) + np.diag((noise / weights[:, None]).ravel())
    kept, cross = seen.ravel(), np.kron(gram(rbf(0.8), NEW, X), a)
    _, mean, covariance = exact(
        system[np.ix_(kept, kept)], cross[:, kept], y[seen], np.kron(gram(rbf(0.8), NEW), a)
    )
    assert_close(model.model.predict(NEW), mean.reshape(3, 2), 1e-6)
    assert_close(model.model.latent().mean_and_covariance(NEW)[1], covariance, 1e-6)


class Laplace(gp.Likelihood):
    def log_density(self, y, f):
        return -jnp.log(jnp.cosh(y - f)) - jnp.log(jnp.pi)


STRAY = np.where(np.arange(12) == 5, 3.0, np.sin(X))
OTHERS = {
    "bernoulli": (gp.Bernoulli(), lambda y, f: special.log_expit((2 * y - 1) * f), X > 1),
    "poisson": (
        gp.Poisson(),
        lambda y, f: y * f - np.exp(f) - special.gammaln(y + 1),
        np.round(np.exp(2 * X + 1)),
    ),
    "student": (gp.StudentT(0.3, 3.0), lambda y, f: stats.t.logpdf(y, 3, f, 0.3), STRAY),
    "own": (Laplace(), lambda y, f: stats.hypsecant.logpdf(y - f), STRAY),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_natural_steps_reach_the_optimum_of_a_dense_bound(name):
    likelihood, log_density, y = OTHERS[name]
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    factor = np.linalg.cholesky(K)

    def bound(values):
        """The optimal precision is the prior's plus a diagonal."""
        mean, precision = (
            factor @ values[:12],
            np.eye(12) + factor.T * np.sinh(values[12:]) @ factor,
        )
        if np.linalg.eigvalsh(precision)[0] <= 0:
            return -1e6
        covariance = np.linalg.inv(precision)
        f = mean[:, None] + np.sqrt(np.diag(factor @ covariance @ factor.T))[:, None] * nodes
        penalty = (
            np.trace(covariance) - 12 + values[:12] @ values[:12] + np.linalg.slogdet(precision)[1]
        )
        return (log_density(y[:, None] * 1.0, f) @ weights).sum() / weights.sum() - penalty / 2

    best = optimize.minimize(lambda values: -bound(values), np.r_[np.zeros(12), np.ones(12)])
    model = dk.fit(fixed(likelihood), X, y, steps=100, key=KEY).model
    assert model.elbo(X, y) == pytest.approx(-best.fun, abs=0.02)
    assert_close(model.latent().predict(X), factor @ best.x[:12], 5e-3)
    if name == "own":
        with pytest.raises(TypeError, match=r"Define mean\(f\)"):
            model.predict(X)


@pytest.mark.slow
def test_the_bound_has_exact_derivatives_and_any_optimizer_finds_its_optimum(rng, x64):
    y = np.sin(X)
    free = gp.VariationalGP(kernels.RBF(), centers=X[::3], mean=gp.ConstantMean(), num_data=24)
    params, rest = dk.partition(
        eqx.tree_at(lambda x: x._distribution.pull, perturbed(free, rng, 0.1), jnp.array(2.0))
    )
    flat, unravel = jax.flatten_util.ravel_pytree(params)
    value = jax.jit(lambda flat: eqx.combine(unravel(flat), rest).elbo(X, y))
    slopes = [(value(flat + h) - value(flat - h)) / 2e-6 for h in 1e-6 * np.eye(len(flat))]
    assert_close(jax.jit(jax.grad(value))(flat), slopes, 1e-6)

    def own(model, batch, *, key):
        return gp.NegativeELBO()(model, batch)

    start = fixed(gp.Gaussian(0.1), num_data=12)
    model = dk.fit(start, X, y, objective=own, optimizer=optax.lbfgs(), steps=300, key=KEY).model
    expected = stats.multivariate_normal(cov=K + 0.1 * np.eye(12)).logpdf(y)
    assert_close(model.elbo(X, y), expected, 1e-4)


@pytest.mark.slow
def test_a_gradient_passes_through_natural_steps(x64):
    def after_training(noise):
        start = gp.VariationalGP(kernels.RBF(), centers=X[::3], likelihood=gp.Gaussian(noise))
        state = dk.training.init(start, optimizer := optax.sgd(0.1), key=KEY)
        state, _ = dk.training.run(state, X, np.sin(X), optimizer=optimizer, steps=4, batch_size=6)
        return state.model.predict(NEW)[0]

    both = jax.jit(jax.value_and_grad(after_training))
    slope = (both(0.3 + 1e-6)[0] - both(0.3 - 1e-6)[0]) / 2e-6
    assert_close(both(0.3)[1], slope, 1e-5)


@pytest.mark.slow
def test_minibatches_and_streams_reach_the_collapsed_bound(rng, optimized, tolerance):
    inputs = rng.uniform(-3, 3, 2000)
    y = np.sin(2 * inputs) + 0.2 * rng.normal(size=2000)
    stream = list(zip(np.split(inputs, 20), np.split(y, 20), strict=True))
    for data, options in (((inputs, y), {}), ((stream,), {"num_data": 2000})):
        start = gp.VariationalGP.from_data(
            inputs[:500], kernels.RBF(), num_centers=16, key=KEY, **options
        )
        model = dk.fit(start, *data, batch_size=100, key=KEY).model
        noise = model.likelihood.noise_variance
        collapsed = gp.GaussianProcess(model.kernel, noise, centers=model.centers)
        assert 0 < collapsed.log_marginal_likelihood(inputs, y) - model.elbo(inputs, y) < 3
        assert noise**0.5 == pytest.approx(0.2, rel=0.05)


@pytest.mark.slow
def test_softmax_on_deep_features_finds_the_class_probabilities(rng, optimized, path):
    inputs = rng.normal(size=(3000, 2))
    truth = special.softmax(
        2 * np.column_stack([inputs.prod(axis=1), inputs[:, 0], 0 * inputs[:, 0]]), 1
    )
    y = (rng.uniform(size=(3000, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    layers = [dk.LayerSpec(kernels.RBF(), algebras.Diagonal(2))] * 2
    kernel = kernels.RBF().compose(dk.DeepRKHM.from_data(inputs, layers, num_centers=16, key=KEY))
    start = gp.VariationalGP.from_data(
        inputs, kernel, likelihood=gp.Softmax(3), num_centers=16, key=KEY
    )
    held_out = inputs[2500:], y[2500:]
    result = dk.fit(start, inputs[:2500], y[:2500], batch_size=128, validation=held_out, key=KEY)
    dk.save(path, result.model)
    probabilities = np.asarray(dk.load(path).predict(held_out[0]))
    assert np.abs(probabilities - truth[2500:]).mean() < 0.04
    loss = -np.log(probabilities[np.arange(500), held_out[1]]).mean()
    assert result.validation["value"][-1] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_the_variance_grows_to_an_offset_and_a_short_refit_does_no_harm(rng, optimized):
    inputs = rng.normal(size=1000)
    y, options = (
        np.sin(2 * inputs) + 300 + 0.1 * rng.normal(size=1000),
        {"batch_size": 128, "key": KEY},
    )
    start = gp.VariationalGP.from_data(inputs, kernels.Matern52(), num_centers=32, key=KEY)
    model = dk.fit(start, inputs, y, steps=300, **options).model
    for fitted in (model, dk.fit(model, inputs, y, steps=1, **options).model):
        assert np.std(fitted.predict(inputs) - np.sin(2 * inputs)) < 0.06


@pytest.mark.slow
def test_gaps_never_reach_a_likelihood_that_has_no_zero():
    class LogNormal(gp.Likelihood):
        def log_density(self, y, f):
            return -((jnp.log(y) - f) ** 2) / 2 - jnp.log(y)

    seen = np.arange(12) % 3 > 0
    y, extras = np.where(seen, np.exp(X), np.nan), {"observed": seen}
    model = dk.fit(fixed(LogNormal()), X, y, extras=extras, steps=2, key=KEY).model
    expected = K[:, seen] @ np.linalg.solve(K[np.ix_(seen, seen)] + np.eye(8), X[seen])
    assert_close(model.latent().predict(X), expected, 1e-3)


def test_bad_targets_and_settings_are_named():
    cases = [
        (gp.Bernoulli(), -np.ones(12), "row 0 is -1, but Bernoulli takes 0 and 1"),
        (gp.Poisson(), X**2, "Poisson takes counts"),
        (gp.Softmax(3), np.arange(12), "row 3 is 3, but the model has 3 classes"),
        (gp.Gaussian(), np.ones((12, 2)), "num_outputs="),
    ]
    for likelihood, y, message in cases:
        with pytest.raises(ValueError, match=message):
            dk.fit(fixed(likelihood), X, y, key=KEY)
    with pytest.raises(ValueError, match="num_data="):
        dk.fit(fixed(gp.Gaussian()), [(X, X)], key=KEY)
    with pytest.raises(ValueError, match="Give only one of them"):
        fixed(gp.Softmax(3), num_outputs=2)
