import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator
from support import reference
from support.reference import assert_close, normal

import deepkernel as dk
from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor, calibration, exact
from deepkernel.estimators.kriging import LocalKriging

QUICK = {"depth": 2, "members": 2, "steps": np.int64(100)}
NOISE = np.array([0.1, 300.0])


def table(rows, seed):
    """Timestamps that float32 would merge, a tiny column and an idle one; two scales of target."""
    u = np.random.default_rng(seed).uniform(-1, 1, size=(rows, 3))
    frame = pd.DataFrame(u * [30, 1e-6, 1] + [1.7e9, 0, 0], columns=["time", "tiny", "idle"])
    truth = np.column_stack([np.sin(3 * u[:, 0]) + u[:, 1], 1e9 + 1e3 * u[:, 1]])
    return frame, truth, truth + NOISE * np.random.default_rng(seed + 1).normal(size=truth.shape)


@pytest.fixture(scope="module")
def regressor():
    X, _, y = table(400, seed=0)
    return DeepRKHMRegressor(**QUICK).fit(X, y)


def test_the_regressor_is_accurate_and_calibrated_in_the_datas_units(regressor):
    X, truth, y = table(2000, seed=2)
    mean, std = regressor.predict(X, return_std=True)
    assert np.all(np.sqrt(np.mean((mean - truth) ** 2, axis=0)) < 0.6 * NOISE)
    np.testing.assert_allclose(np.mean(abs(y - mean) < 1.96 * std, axis=0), 0.95, atol=0.04)
    far = regressor.predict(X[:1] + [1e4, 0, 0], return_std=True)[1]
    np.testing.assert_allclose(far[0], table(400, seed=0)[2].std(axis=0))


def test_intervals_allow_for_a_gap_where_training_had_none(regressor):
    X, _, y = table(500, seed=2)
    lower, upper = regressor.predict_interval(X.assign(tiny=np.nan), 0.9)
    assert np.all(np.mean((lower < y) & (y < upper), axis=0) > 0.8)


def test_a_regressor_survives_pickle_and_save(regressor, tmp_path):
    X = table(9, seed=2)[0]
    dk.save(tmp_path / "model", regressor)
    for copy in (pickle.loads(pickle.dumps(regressor)), dk.load(tmp_path / "model")):
        np.testing.assert_array_equal(copy.predict(X, True), regressor.predict(X, True))
    np.testing.assert_array_equal(copy.predict(X.iloc[:, ::-1]), regressor.predict(X))
    with pytest.raises(ValueError, match="no column 'idle'"):
        copy.predict(X.iloc[:, :2])
    with pytest.raises(TypeError, match="has been fitted"):
        dk.save(tmp_path / "model", DeepRKHMRegressor())


def test_pf_norms_are_the_networks(regressor):
    network, X = regressor.networks_[1], regressor._pf_rows
    steps, kernel = jax.device_get(network.chain[0].steps), network.chain[-1].kernel.kernel
    ramps = np.clip((X[:, steps.columns] - steps.starts) * steps.slopes, 0, 1)
    features = reference.wide(np.hstack([ramps - steps.means, X]))
    last = Matern(np.asarray(kernel.lengthscale), nu=1.5)(reference.wide(network.activations(X)[2]))
    expected = reference.pf_norm(features @ features.T, last * float(kernel.variance))
    assert regressor.pf_norms_.shape == (2, 2)
    assert_close(regressor.pf_norm_[1], expected, 3e-2)


def test_importances_follow_the_columns_that_matter(regressor):
    u = (regressor.model_.inputs.invert(regressor._pf_rows.astype(float)) - [1.7e9, 0, 0]) / [
        30,
        1e-6,
        1,
    ]
    other, variances = np.roll(u, 1, axis=0), table(400, seed=0)[2].var(axis=0)
    time = np.mean((np.sin(3 * u[:, 0]) - np.sin(3 * other[:, 0])) ** 2) / variances[0]
    tiny = np.mean((u[:, 1] - other[:, 1]) ** 2) * ([1, 1e6] / variances).sum()
    expected = np.array([time, tiny, 0]) / (time + tiny)
    np.testing.assert_allclose(regressor.feature_importances_, expected, atol=0.05)


def test_threads_predict_side_by_side(regressor):
    X = table(600, seed=2)[0]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(regressor.predict, [X] * 4))
    np.testing.assert_array_equal(results, [regressor.predict(X)] * 4)


@pytest.mark.slow
def test_the_classifier_takes_text_labels_and_is_calibrated(rng, tmp_path):
    X = rng.normal(size=(3400, 3))
    chance = special.expit(3 * X[:, 0] - 1)
    y = pd.Series(list(np.where(rng.random(3400) < chance, "yes", "no")), dtype=object)
    classifier = DeepRKHMClassifier(**QUICK).fit(jnp.asarray(X[:400]), y[:400])
    assert np.abs(classifier.predict_proba(X[400:])[:, 1] - chance[400:]).mean() < 0.06
    dk.save(tmp_path / "model", classifier)
    np.testing.assert_array_equal(dk.load(tmp_path / "model").predict(X), classifier.predict(X))


@pytest.mark.slow
def test_constant_targets_and_inputs(rng):
    X = rng.normal(size=(400, 3))
    mean, std = DeepRKHMRegressor(**QUICK).fit(X, np.full(400, 7.0)).predict(X, True)
    assert (np.abs(mean - 7).max() < 1e-3, std.max() < 1e-2) == (True, True)
    mean, std = DeepRKHMRegressor(**QUICK).fit(0 * X, X[:, 0]).predict(0 * X[:1], True)
    np.testing.assert_allclose([mean[0], std[0]], [0, 1], atol=0.25)


@pytest.mark.parametrize("argument", [{"depth": 0}, {"steps": 2.5}, {"norm_weight": -1}])
def test_a_wrong_argument_is_named(argument):
    with pytest.raises((ValueError, TypeError), match=next(iter(argument))):
        DeepRKHMRegressor(**argument).fit(np.eye(3), np.arange(3))


@pytest.mark.parametrize("count", [3, 90, 5000])
def test_local_kriging_is_a_gp_on_the_nearest_rows(count, rng):
    points, X = 500 + normal(rng, count, 3), 500 + normal(rng, 4, 3)
    residuals, search = normal(rng, count, 2), NearestNeighbors(n_neighbors=min(24, count))
    nearby = LocalKriging(*map(jnp.asarray, (points, residuals, 0.7))).predict(X)
    distances, neighbors = search.fit(points).kneighbors(X)
    assert_close(nearby.distance, distances[:, :4].mean(axis=1), 1e-3)
    assert_close(nearby.squared_residual, (residuals[neighbors] ** 2).mean(axis=1), 1e-5)
    for index, rows in enumerate(neighbors):
        process = GaussianProcessRegressor(Matern(0.7, "fixed", nu=0.5), alpha=0.1)
        mean, std = process.fit(points[rows], residuals[rows]).predict(X[[index]], True)
        assert_close(nearby.residual[index], mean[0], 1e-3)
        assert_close(nearby.variance[index], std[0, 0] ** 2, 1e-3)


@pytest.mark.parametrize(("family", "nu"), [(exact.SMOOTH, 2.5), (exact.ROUGH, 0.5)])
def test_the_exact_layer_is_a_gp_with_less_noise_on_heavier_rows(family, nu, rng):
    (X, new), y, weights = normal(rng, 2, 41, 3), normal(rng, 41, 1), rng.uniform(0.5, 2, 41)
    process = exact.Process(family, X, y, weights, np.array([0, 1, 1]))
    logs, kernel = np.log([0.2, 1.3, 2.0]), Matern([1.3, 2.0, 2.0], "fixed", nu=nu)

    def expected(rows):
        return GaussianProcessRegressor(kernel, alpha=0.2 / weights[rows]).fit(X[rows], y[rows])

    coefficients, (held_out,) = process.solved(logs, [np.arange(7)])
    assert_close(held_out[:, 0], expected(slice(7, None)).predict(X[:7]), 1e-6)
    layer = process.layer(logs, coefficients)
    assert_close(layer.apply(new)[:, 0], expected(slice(None)).predict(new), 1e-4)
    slope = optimize.approx_fprime(logs, lambda logs: process.cost(logs)[0], 1e-6)
    assert_close(process.cost(logs)[1], slope, 1e-4)


def test_calibration_recovers_known_parameters(rng):
    terms, noise = np.column_stack([np.ones(50_000), rng.random((50_000, 2))]), normal(rng, 50_000)
    known, ones = np.array([0.5, 2.0, 0.0]), np.ones(50_000)
    found = calibration.mean_weights(terms, terms @ known + noise, np.ones(3), ones)
    assert_close(found, known, 0.03)
    found = calibration.variance_weights(terms, noise * np.sqrt(terms @ known), ones)
    assert_close(found, known, 0.05)
    scores, biases = normal(rng, 50_000, 3), np.array([1.0, 0.0, -1.0])
    labels = np.eye(3)[(2 * scores + biases + rng.gumbel(size=scores.shape)).argmax(axis=1)]
    found = calibration.logit_weights(scores[..., None], labels, np.ones(1), np.zeros(3), ones)
    assert_close(np.hstack(found), [2, *biases], 0.03)


def test_intervals_cover_their_share_under_heavy_tails(rng):
    errors = rng.standard_t(1.5, size=20_000)
    variance = calibration.variance_weights(np.ones((20_000, 1)), errors, np.ones(20_000))[0]
    assert 0.935 < np.mean(abs(errors) < 1.96 * variance**0.5) < 0.965


@pytest.mark.slow
def test_the_seed_alone_decides_the_fit_also_in_float64(x64):
    X, _, y = table(40, seed=0)
    fits = [DeepRKHMRegressor(**QUICK, random_state=seed).fit(X, y) for seed in (0, 0, 1)]
    first, again, other = (fit.predict(X) for fit in fits)
    assert fits[0].networks_[1].layers[1].centers.dtype == np.float64
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)


@pytest.mark.slow
def test_in_a_pipeline_and_a_grid_search():
    X, _, y = table(200, seed=0)
    pipeline = make_pipeline(StandardScaler(), DeepRKHMRegressor(**QUICK))
    search = GridSearchCV(pipeline, {"deeprkhmregressor__norm_weight": [0.5, 2]}, cv=2)
    assert search.fit(X, y[:, 0]).best_score_ > 0.9


@pytest.mark.slow
def test_defaults_on_few_rows_with_mostly_irrelevant_inputs():
    X, y = datasets.make_friedman1(2000, n_features=40, noise=1, random_state=0)
    assert DeepRKHMRegressor().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.9


@pytest.mark.slow
def test_the_default_classifier_matches_an_svc_on_digits(optimized):
    X, X_test, y, y_test = train_test_split(*datasets.load_digits(return_X_y=True), random_state=0)
    ours, theirs = (m.fit(X, y).score(X_test, y_test) for m in (DeepRKHMClassifier(), SVC()))
    assert ours >= theirs


@pytest.mark.slow
@pytest.mark.parametrize("cls", [DeepRKHMRegressor, DeepRKHMClassifier])
def test_every_check_of_scikit_learn(cls, request):
    options = {} if request.config.getoption("full_defaults") else {"members": 2, "steps": 100}
    results = check_estimator(cls(**options), on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] != "passed"} == {}
