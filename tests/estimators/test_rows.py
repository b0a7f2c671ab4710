"""The estimators on rows that repeat, on far values, and on many rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from support.reference import assert_close

import deepkernel as dk
from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor
from deepkernel.estimators.copies import group_copies
from deepkernel.estimators.rows import TrainingRows
from deepkernel.estimators.tails import evening_warp, stray_targets


def sample(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, size=(rows, 4))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.normal(size=rows)


(X, y), (X_new, y_new) = sample(500, 0), sample(2000, 1)


def changed(values, place, value):
    values = values.copy()
    values[place] = value
    return values


def count(inputs, targets):
    return group_copies(inputs.astype(float), targets.astype(float)[:, None]).max() + 1


def test_copies_are_found_in_any_form(rng):
    twice, targets = np.tile(X, (2, 1)), np.tile(y, 2)
    assert count(X, y) == 500
    assert count(twice, targets) == count(twice, targets > 0) == 500
    assert count(twice, rng.normal(size=1000)) == 500  # measured again
    assert count(np.r_[X, X.astype(np.float32)], targets) == 500
    assert count(np.r_[X, X.round(5)], targets) == 500
    assert count(np.r_[X, X.round(2)], np.r_[y, y.round(2)]) == 500
    jittered = twice + 0.01 * rng.normal(size=twice.shape)
    assert 495 <= count(jittered, targets > 0) <= 500  # the closest distinct rows may merge too
    assert count(np.c_[twice, np.arange(1000)], targets > 0) == 500
    assert count(np.c_[twice, np.arange(1000)], rng.normal(size=1000)) == 1000  # a later visit
    assert count(X[:, :1], np.sin(X[:, 0])) == count(X[:, :2], X[:, 0] > 0) == 500  # just dense
    assert count(twice.round(1), targets > 0) == len(np.unique(X.round(1), axis=0))
    assert count(np.tile(X[:20, :1], (10, 1)), np.tile(y[:20], 10)) == 20


def test_levels_that_repeat_by_chance_keep_their_counts(rng):
    bits, levels = rng.integers(0, 2, size=(500, 10)), rng.integers(0, 100, size=500)
    assert count(bits, y > 0) == count(bits[:, :3], bits[:, 0] ^ bits[:, 1]) == 500
    assert count(np.eye(100)[levels], y[levels]) == count(X[levels % 5], y) == 500
    assert count(np.tile(bits[:, :6], (2, 1)), np.tile(y, 2)) == 500  # these are copies too


def test_copies_become_the_unique_rows_and_repeats_their_mean():
    rows = TrainingRows.of(X.repeat(3, axis=0), y.repeat(3)[:, None], has_strays=True)
    rows, order = rows.taken(np.argsort(rows.X[:, 0])), np.argsort(X[:, 0])
    np.testing.assert_array_equal(np.c_[rows.X, rows.y, rows.single_y], np.c_[X, y, y][order])
    rows = TrainingRows.of(np.r_[X, X], np.r_[y - 1, y + 1][:, None], has_strays=True)
    rows = rows.taken(np.argsort(rows.X[:, 0]))
    assert_close(np.c_[rows.y, abs(rows.single_y - rows.y)], np.c_[y[order], np.ones(500)], 1e-12)


def test_whole_weights_are_copies_in_any_order(rng):
    counts, order = rng.integers(1, 4, size=500), rng.permutation(500)
    weighted = TrainingRows.of(X[order], y[order, None], 1.0 * counts[order], has_strays=True)
    copied = TrainingRows.of(X.repeat(counts, 0), y.repeat(counts)[:, None], has_strays=True)
    np.testing.assert_array_equal(np.column_stack(weighted[:4]), np.column_stack(copied[:4]))
    weights = weighted.weights[np.argsort(weighted.X[:, 0])]
    assert_close(weights, counts[np.argsort(X[:, 0])] / counts.mean(), 1e-12)


def test_weights_and_categories_do_not_mislead_the_search_for_copies(rng):
    bits, weights = 1.0 * rng.integers(2, size=(120, 8)), 1.0 * rng.integers(1, 7, size=120)
    assert len(TrainingRows.of(bits[:, :7], bits[:, 7:], weights, has_strays=False).X) == 120
    product = 1.0 * rng.integers(40, size=500)
    with_brand = np.c_[product, product % 4], y[:, None]
    assert len(TrainingRows.of(*with_brand, has_strays=False, categories=[0]).X) == 500
    named = np.tile(np.c_[np.arange(500), X], (2, 1)), np.tile(y, 2)[:, None]
    assert len(TrainingRows.of(*named, has_strays=False, categories=[0]).X) == 500


def test_strays_are_told_from_heavy_tails_and_rare_peaks(rng):
    neighbors = sorted(np.argsort(np.linalg.norm(X - X[0], axis=1))[:3].tolist())
    cases = [([3], 9999), ([499], -50), (list(range(100)), -500), (neighbors, -999)]
    for places, value in [*cases, ([0, 1, 2, 3, 4], [12, 25, 60, 150, 999])]:
        assert np.flatnonzero(stray_targets(X, changed(y, places, value))).tolist() == places
    twice = TrainingRows.of(np.r_[X, X], np.tile(changed(y, 3, 9999), 2)[:, None], has_strays=True)
    assert twice.ignored.tolist() == [3, 503]
    peak = np.linalg.norm(X - 1, axis=1) < 1
    for targets in (y, np.exp(2 * y), rng.standard_cauchy(500), y + 1000 * peak, 1.0 * peak):
        assert not stray_targets(X, targets).any()


def test_a_warp_evens_out_crowded_columns_alone():
    assert evening_warp(np.c_[X, y, y > 2, np.ones(500)]) is None
    crowded = np.c_[X[:, 0], np.exp(3 * X[:, 1]), changed(X[:, 2], 0, 9999)]
    warp = evening_warp(crowded)
    assert warp.columns.tolist() == [1, 2]
    for column in (1, 2):
        assert np.corrcoef(warp.apply(crowded)[1:, column], X[1:, column])[0, 1] > 0.99
    np.testing.assert_allclose(warp.invert(warp.apply(crowded)), crowded, rtol=1e-9)


def test_a_closed_form_refuses_dates_by_name():
    frame = pd.DataFrame({"size": y, "day": pd.date_range("2020-01-01", periods=500)})
    days = frame.assign(day=frame["day"].dt.date)
    cases = [(frame, "Column 'day'"), (days, "Column 'day'"), (frame[["day"]].to_numpy(), "X must")]
    for inputs, message in cases:
        with pytest.raises(ValueError, match=f"{message}.*fixed start"):
            dk.gp.KernelRidge(dk.kernels.RBF()).condition(inputs, y)


def scores(inputs, targets, new=X_new, new_targets=y_new):
    mean, std = DeepRKHMRegressor().fit(inputs, targets).predict(new, return_std=True)
    errors = mean - new_targets
    return np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * std)


@pytest.mark.slow
def test_defaults_on_a_bootstrap_sample(rng):
    rows = rng.integers(0, 500, size=500)
    error, coverage = scores(X[rows], y[rows])
    assert error < 1.05 * scores(X[np.unique(rows)], y[np.unique(rows)])[0]
    assert 0.9 < coverage < 0.98
    classifier = DeepRKHMClassifier().fit(X[rows], y[rows] > 0)
    assert log_loss(y_new > 0, classifier.predict_proba(X_new)) < 0.35  # a coin has 0.69


@pytest.mark.slow
def test_defaults_on_far_values():
    clean = scores(X, y)[0]
    assert scores(changed(X, (7, 0), 9999), y)[0] < 1.15 * clean
    assert scores(X, changed(y, 3, 9999))[0] < 1.25 * clean
    assert scores(np.exp(3 * X), y, np.exp(3 * X_new))[0] < 0.45
    # A target that grows with a heavy-tailed input, and has a standard deviation of 12.
    heavy, new = np.exp(2 * X[:, :1]), np.exp(2 * X_new[:, :1])
    assert scores(np.c_[heavy, X], heavy[:, 0] + y, np.c_[new, X_new], new[:, 0] + y_new)[0] < 0.6


@pytest.mark.slow
def test_a_warped_model_saves_and_predicts_in_fixed_memory(path):
    labels = np.arange(500) % 100
    classifier = DeepRKHMClassifier(depth=1, members=1, steps=20).fit(np.exp(3 * X), labels)
    dk.save(path, classifier)
    assert classifier.model_.inputs.warp is not None
    np.testing.assert_array_equal(dk.load(path).predict_proba(X), classifier.predict_proba(X))

    def beyond_the_output(predict, rows):
        inputs = np.resize(X, (rows, 4)).astype(np.float32)
        tracemalloc.start()
        size, peak = predict(inputs).nbytes, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - size

    for predict in (classifier.predict, classifier.predict_proba):
        assert beyond_the_output(predict, 16_000) < 1.1 * beyond_the_output(predict, 6144)
