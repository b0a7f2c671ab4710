"""Known noise, noise for each output, missing targets and padding, against one dense system."""

import jax
import numpy as np
import optax
import pytest
from scipy import linalg, stats
from support.reference import assert_close, gram, rbf

import deepkernel as dk
from deepkernel import gp, kernels, symmetries

KEY = jax.random.key(0)
A = np.array([[1.0, 0.6], [0.6, 2.0]])
SWAP = np.array([[0.0, 1.0], [1.0, 0.0]])
KERNELS = {
    "scalar": (lambda: kernels.RBF(), lambda x, z: rbf()(x, z) * np.eye(2)),
    "separable": (lambda: kernels.Separable(kernels.RBF(), A), lambda x, z: rbf()(x, z) * A),
    "equivariant": (
        lambda: kernels.Equivariant(kernels.RBF(), symmetries.Shifts()),
        lambda x, z: rbf()(x, z) * np.eye(2) + rbf()(x, z[::-1]) * SWAP,
    ),
}


def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), rng.normal(size=(3, 2))


def options(case):
    rng, cells = np.random.default_rng(1), np.arange(18).reshape(9, 2) % 5 != 1
    return {
        "rows": (0.1, {"known_noise": rng.uniform(size=9), "observed": np.arange(9) != 4}),
        "outputs": (np.array([0.05, 0.4]), {}),
        "cells": (
            np.array([0.05, 0.4]),
            {"known_noise": rng.uniform(size=(9, 2)), "observed": cells},
        ),
    }[case]


def dense(formula, X, y, new, Z, noise, known_noise=0.0, observed=True):
    """The likelihood, the mean and covariance at `new`, and the leave-one-out residuals."""
    known, seen = (np.broadcast_to(np.transpose(x), (2, 9)).T for x in (known_noise, observed))
    K, cross, lost = gram(formula, X), gram(formula, new, X), np.zeros(18)
    if Z is not None:
        weights = np.linalg.solve(gram(formula, Z), gram(formula, Z, X))
        lost, K = np.diag(K - gram(formula, X, Z) @ weights), gram(formula, X, Z) @ weights
        cross = gram(formula, new, Z) @ weights
    variances, seen, y = (known + noise).ravel(), seen.ravel(), y.ravel()
    system = K + np.diag(variances)
    kept, cross = system[np.ix_(seen, seen)], cross[:, seen]
    likelihood = stats.multivariate_normal(cov=kept).logpdf(y[seen])
    residuals = np.zeros(18)
    for row in range(9):
        own = np.arange(18) // 2 == row
        solved = np.linalg.solve(system[np.ix_(seen & ~own, seen & ~own)], y[seen & ~own])
        residuals[own & seen] = y[own & seen] - K[np.ix_(own & seen, seen & ~own)] @ solved
    return (
        likelihood - (lost / variances)[seen].sum() / 2,
        (cross @ np.linalg.solve(kept, y[seen])).reshape(3, 2),
        gram(formula, new) - cross @ np.linalg.solve(kept, cross.T),
        residuals.reshape(9, 2),
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "case", "is_sparse"),
    [
        ("scalar", "cells", False),
        slow("scalar", "rows", False),
        slow("scalar", "rows", True),
        slow("scalar", "cells", True),
        slow("separable", "rows", False),
        slow("separable", "outputs", False),
        slow("separable", "cells", False),
        slow("separable", "rows", True),
        slow("separable", "outputs", True),
        slow("equivariant", "rows", False),
        slow("equivariant", "rows", True),
        slow("equivariant", "cells", False),
    ],
)
def test_results_match_one_dense_system(name, case, is_sparse, x64, path):
    (X, y, new), (build, formula), (noise, given) = data(), KERNELS[name], options(case)
    Z = X[:4] + 0.1 if is_sparse else None
    likelihood, mean, covariance, residuals = dense(formula, X, y, new, Z, noise, **given)
    y = np.where(np.transpose(given.get("observed", True)), y.T, np.nan).T
    model = gp.GaussianProcess(build(), noise, centers=Z)
    assert_close(model.log_marginal_likelihood(X, y, **given), likelihood, 1e-8)
    assert_close(model.leave_one_out_residuals(X, y, **given), residuals, 1e-8)
    dk.save(path, model.condition(X, y, **given))
    posterior, noisy = dk.load(path), covariance + np.diag(np.broadcast_to(noise, (3, 2)).ravel())
    ours = posterior.mean_and_variance(new, include_noise=True)
    assert_close(ours, (mean, np.diag(noisy).reshape(3, 2)), 1e-8)
    joint = posterior.mean_and_covariance(new, include_noise=True)[1]
    assert_close(np.kron(joint, np.eye(6 // len(joint))), noisy, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_draws_have_each_outputs_own_covariance(is_sparse):
    (X, y, new), (noise, given) = data(), options("cells")
    Z = X[:4] + 0.1 if is_sparse else None
    _, mean, covariance, _ = dense(KERNELS["scalar"][1], X, y, new, Z, noise, **given)
    posterior = gp.GaussianProcess(kernels.RBF(), noise, centers=Z).condition(X, y, **given)
    keys = jax.random.split(KEY, 4000)
    functions = jax.vmap(lambda key: posterior.draw(key=key, num_features=16)(new))(keys)
    for draws in (functions, posterior.sample(new, 4000, key=KEY)):
        np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.06)
        np.testing.assert_allclose(np.cov(draws.reshape(-1, 6).T), covariance, atol=0.07)


@pytest.mark.slow
def test_derivatives_in_both_noises_match_differences(x64):
    (X, y, new), (noise, given) = data(), options("cells")

    def ours(t):
        model = gp.GaussianProcess(kernels.RBF(t[0]), t[1] * noise)
        known = t[2] * given["known_noise"]
        return model.log_marginal_likelihood(X, y, known_noise=known, observed=given["observed"])

    def theirs(t):
        known = t[2] * given["known_noise"]
        formula = lambda x, z: rbf(t[0])(x, z) * np.eye(2)  # noqa: E731
        return dense(formula, X, y, new, None, t[1] * noise, known, given["observed"])[0]

    expected = [(theirs(1 + h) - theirs(1 - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_close(jax.jit(jax.grad(ours))(np.ones(3)), expected, 1e-7)


@pytest.mark.slow
def test_exact_targets_beside_noisy_ones_keep_their_noise():
    X = np.linspace(0, 3, 12)
    y, known = np.sin(3 * X), np.tile([0.0, 1.0], 6)
    model = gp.GaussianProcess(kernels.RBF(0.5), dk.frozen(1e-16))
    K = gram(rbf(0.5), X)
    expected = K @ linalg.solve(K + np.diag(known), y + known)
    assert_close(model.condition(X, y + known, known_noise=known).predict(X), expected, 1e-4)


@pytest.mark.slow
def test_ridge_with_missing_rows_is_ridge_without_them():
    (X, y, new), seen = data(), np.arange(9) % 3 > 0
    K = gram(rbf(), X[seen]) + 6 * 0.05 * np.eye(6)
    posterior = gp.KernelRidge(kernels.RBF(), 0.05).condition(X, y, observed=seen)
    assert_close(
        posterior.predict(new), gram(rbf(), new, X[seen]) @ np.linalg.solve(K, y[seen]), 1e-5
    )
    assert posterior.centers.shape == posterior.coefficients.shape == (9, 2)


@pytest.mark.slow
def test_fit_learns_each_outputs_noise_and_validates_on_what_was_observed(rng):
    X = rng.uniform(-3, 3, (250, 1))
    y = np.sin(X) + [0.1, 0.5] * rng.normal(size=(250, 2))
    seen = rng.uniform(size=y.shape) < 0.8
    y = np.where(seen, y, np.nan)
    result = dk.fit(
        gp.GaussianProcess(kernels.RBF(), np.full(2, 0.1)),
        X[:200],
        y[:200],
        extras={"observed": seen[:200]},
        validation=(X[200:], y[200:], {"observed": seen[200:]}),
        optimizer=optax.adam(0.1),
        steps=60,
        key=KEY,
    )
    np.testing.assert_allclose(result.model.noise_variance**0.5, [0.1, 0.5], rtol=0.15)
    outputs = result.model.condition(X[:200], y[:200], observed=seen[:200]).predict(X[200:])
    assert_close(result.validation["value"][-1], np.nanmean((outputs - y[200:]) ** 2), 1e-4)
    start = gp.GaussianProcess(kernels.RBF(), np.full(2, 0.1))
    first = start.log_marginal_likelihood(X[:200], y[:200], observed=seen[:200])
    assert_close(result.history["loss"][0], -first / 200, 1e-4)


@pytest.mark.slow
def test_a_batch_with_no_target_counts_for_nothing():
    (X, y, _), extras = data(), {"observed": np.arange(9) < 2, "known_noise": np.ones(9)}
    for model in (gp.GaussianProcess(kernels.RBF()), gp.KernelRidge(kernels.RBF())):
        result = dk.fit(model, X, y, extras=extras, batch_size=3, steps=3, key=KEY)
        assert np.abs(result.history["loss"]).min() < 1e-6 < result.history["loss"].max()


@pytest.mark.slow
def test_padding_is_hidden_from_closures_gradients_and_subclasses():
    class Doubled(gp.GaussianProcess):
        def log_marginal_likelihood(self, X, y):
            return super().log_marginal_likelihood(X, 2 * y)

    (X, y, _), model = data(), gp.GaussianProcess(kernels.RBF())
    posterior = model.condition(X, y)
    assert_close(jax.jit(lambda: posterior.centers + 0)(), X, 1e-6)
    slopes = jax.grad(lambda posterior: posterior.predict(X).sum())(posterior)
    assert_close(slopes.kernel.variance, posterior.predict(X).sum(), 1e-4)
    loss = dk.fit(Doubled(kernels.RBF()), X, y, steps=1, key=KEY).history["loss"][0]
    assert_close(loss, -model.log_marginal_likelihood(X, 2 * y) / 9, 1e-5)


def test_bad_noise_masks_and_batches_are_named():
    (X, y, _), model = data(), gp.GaussianProcess(kernels.RBF())
    gaps = np.where(np.arange(9)[:, None] == 2, np.nan, y)
    cases = [
        (y, {"known_noise": -np.ones(9)}, "variances, finite and zero or positive, and row 0"),
        (y, {"known_noise": gaps**2}, "row 2 does not"),
        (y, {"known_noise": np.ones(2)}, "for each row, or for each entry"),
        (y, {"observed": np.arange(9)}, "must hold True"),
        (y, {"observed": np.zeros(9, bool)}, "No target is observed"),
        (gaps, {"observed": np.arange(9) != 3}, "nan in row 2"),
    ]
    for targets, given, message in cases:
        with pytest.raises(ValueError, match=message):
            model.condition(X, targets, **given)
    with pytest.raises(ValueError, match="A noise for each row is known_noise="):
        gp.GaussianProcess(kernels.RBF(), np.ones(9)).condition(X, y)
    with pytest.raises(ValueError, match="takes no weights"):
        dk.fit(model, X, y, sample_weight=np.ones(9), key=KEY)
    sparse = gp.GaussianProcess(kernels.RBF(), centers=X[:2])
    for arguments, size in (((X, y), 4), (([(X, y)],), None)):
        with pytest.raises(ValueError, match=r"gp\.VariationalGP"):
            dk.fit(sparse, *arguments, batch_size=size, key=KEY)
