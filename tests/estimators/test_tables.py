"""The estimators on tables as users have them, with weights, groups and skewed targets."""

import signal
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from support.reference import assert_close

import deepkernel as dk
from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor, crew
from deepkernel.estimators.columns import Categories, Dates, Examples, Numbers, column_for
from deepkernel.estimators.frames import Frame

QUICK = {"depth": 1, "members": 2, "steps": 200}


def cells(values):
    return Frame.of(pd.DataFrame({"a": values})).columns[0]


@pytest.mark.parametrize(
    ("values", "kind", "codes"),
    [
        (["1.5", "", "N/A", " 2"], Numbers, [1.5, np.nan, np.nan, 2]),
        (pd.array([True, None, False]), Numbers, [1, np.nan, 0]),
        (pd.array([3, None], "Int64"), Numbers, [3, np.nan]),
        (pd.to_timedelta(["1min", None]), Numbers, [60, np.nan]),
        (["1970-01-02", None, "1970-01-01T01:00+01:00"], Dates, [86_400, np.nan, 0]),
        (pd.to_datetime(["1970-01-01 02:00"]).tz_localize("Etc/GMT-1"), Dates, [3600]),
        (["b", None, "a", "b"], Categories, [2, 0, 1, 2]),
        (["Zu\u0308rich", "Z\u00fcrich"], Categories, [0, 0]),
        (["01234", "20095", "01234"], Categories, [0, 1, 0]),
        ([np.nan, np.nan], Categories, [np.nan, np.nan]),
        (pd.Categorical([10, 2, 10]), Categories, [0, 1, 0]),
        (pd.Categorical(["1.1", "1.10", "2"]), Categories, [0, 1, 2]),
    ],
)
def test_each_kind_of_column_is_read(values, kind, codes):
    column = column_for(own := cells(values))
    assert type(column) is kind
    np.testing.assert_array_equal(column.codes(own), codes)


@pytest.mark.parametrize(
    ("others", "stray", "message"),
    [
        ("{}", "twelve", "a finite number"),
        ("{}", "1,200", "a plain number"),
        ("2026-01-{:02}", "3 April 2026", "a date"),
        ("2026-01-{:02}", "03/04/2026", "a date"),
    ],
)
def test_a_stray_cell_is_refused_with_its_row(others, stray, message):
    values = [stray if day == 8 else others.format(day) for day in range(1, 29)]
    with pytest.raises(ValueError, match=f"row 7, column 'a' has '{stray}'.*{message}"):
        DeepRKHMRegressor().fit(pd.DataFrame({"a": values}), np.arange(28))


def test_a_levels_mean_target_leaves_out_its_own_fold(rng):
    levels, y, folds = rng.integers(20, size=300), rng.normal(size=(300, 1)), np.arange(300) % 10
    column = Categories.of(own := cells([f"level {level}" for level in levels]))
    features = column.fitted(column.codes(own), Examples(y, np.ones(300), folds, 8))[1]
    others = (levels[:, None] == levels) & (folds[:, None] != folds)
    is_flagged = features[:, :8].any(axis=1)
    assert_close(features[:, 8], ~is_flagged * (others @ y[:, 0]) / (others.sum(axis=1) + 10), 1e-9)


def shops(rows, seed):
    """A target that needs each column: a gap, a flag, a weekday, a few levels and many."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(size=150)
    size, shop, day = rng.normal(size=rows), *rng.integers([[150], [700]], size=(2, rows))
    is_gap, is_open = rng.random((2, rows)) < 0.3
    color = rng.choice(["red", "green", "blue"], rows)
    columns = {
        "size": [None if gap else x for gap, x in zip(is_gap, size.tolist(), strict=True)],
        "shop": [f"shop {number}" for number in shop],
        "day": (np.datetime64("2024-01-01") + day.astype("m8[D]")).tolist(),
        "open": is_open.tolist(),
        "color": color.tolist(),
    }
    parts = np.where(is_gap, 2, size), effects[shop], 2 * (day % 7 > 4), is_open, color == "red"
    return columns, np.sum(parts, axis=0)


@pytest.mark.slow
def test_frames_with_every_kind_of_column(path):
    (columns, y), (new, y_new) = shops(2000, 1), shops(500, 2)
    model = DeepRKHMRegressor(**QUICK).fit(pd.DataFrame(columns), y)
    expected = model.predict(pd.DataFrame(new))
    assert np.sqrt(np.mean((expected - y_new) ** 2)) < 0.45  # the least that one column explains
    dk.save(path, model)
    typed = pl.DataFrame(new).with_columns(pl.col("color").cast(pl.Categorical))
    np.testing.assert_array_equal(dk.load(path).predict(typed[:, ::-1]), expected)
    unseen = pd.DataFrame(new).assign(shop="a new one")
    assert 0.8 < np.sqrt(np.mean((model.predict(unseen) - y_new) ** 2)) < 1.2  # the shops' spread


@pytest.mark.slow
def test_many_levels_do_not_give_away_held_out_targets(rng):
    X = pd.DataFrame(
        {"a": [f"level {x}" for x in rng.integers(75, size=490)], "b": rng.random(490)}
    )
    assert DeepRKHMRegressor(**QUICK).fit(X, rng.normal(size=490)).held_out_scores_["r2"] < 0.2


@pytest.mark.slow
def test_a_wide_sparse_matrix(rng):
    topic = rng.integers(2, size=600)
    words = np.c_[rng.integers(20, size=(600, 3)) + 20 * topic[:, None], rng.permutation(600) + 40]
    X = sparse.csr_array((np.ones(2400), (np.arange(2400) // 4, words.ravel())), (600, 50_000))
    model = DeepRKHMClassifier(**QUICK).fit(X[:400], topic[:400])
    assert model.score(X[400:], topic[400:]) > 0.95
    assert model.feature_importances_[:40].sum() > 0.5


@pytest.mark.slow
def test_weights_move_the_fit_as_they_move_a_mean(rng):
    X, is_heavy = rng.normal(size=(400, 2)), np.arange(400) % 2 == 0
    weights = np.where(is_heavy, 0.9, 0.1)
    mean = DeepRKHMRegressor(**QUICK).fit(X, is_heavy + X[:, 0], weights).predict(X[::-1] + 0.1)
    assert np.mean(mean - X[::-1, 0] - 0.1) == pytest.approx(0.9, abs=0.05)
    plain, weighted = (
        DeepRKHMClassifier(**QUICK, class_weight=factors).fit(X, X[:, 0] > is_heavy)
        for factors in (None, {True: 4})
    )
    odds = [np.divide(*model.predict_proba(X).T) for model in (plain, weighted)]
    np.testing.assert_allclose(odds[0] / odds[1], 4)


@pytest.mark.slow
def test_groups_make_the_held_out_score_that_of_new_groups(rng):
    patient = np.arange(400) // 5
    X = rng.normal(size=(80, 2))[patient] + 0.03 * rng.normal(size=(400, 2))
    y = rng.normal(size=80)[patient] + 0.3 * rng.normal(size=400)
    mixed, apart = (
        DeepRKHMRegressor(**QUICK).fit(X, y, groups=groups).held_out_scores_["r2"]
        for groups in (None, [f"patient {number}" for number in patient])
    )
    assert (mixed > 0.5, apart < 0.3) == (True, True)


@pytest.mark.slow
def test_quantiles_hold_on_a_skewed_target(rng):
    X = rng.uniform(-1, 1, size=(6000, 2))
    y, levels = np.exp(X[:, 0] + 0.8 * rng.normal(size=6000)), [0.05, 0.5, 0.95]
    model = DeepRKHMRegressor(**QUICK | {"members": 6}).fit(X[:2000], y[:2000])
    quantiles = model.predict_quantiles(X[2000:], levels)
    for side in (X[2000:, 0] < 0, X[2000:, 0] > 0):
        shares = (y[2000:, None] < quantiles)[side].mean(axis=0)
        np.testing.assert_allclose(shares, levels, atol=0.05)
    truth = np.exp(X[2000:, :1] + 0.8 * stats.norm.ppf(levels))
    np.testing.assert_allclose(np.median(quantiles / truth, axis=0), 1, atol=0.2)
    assert_close(np.transpose(model.predict_interval(X[2000:], 0.9)), quantiles[:, ::2], 1e-9)


@pytest.mark.slow
def test_a_bar_shows_and_ctrl_c_leaves_no_work_behind(rng, monkeypatch, capsys):
    advance, steps, others = crew.Crew.advance, [], set(threading.enumerate())

    def interrupting(self, count):
        advance(self, count)
        steps.append(count)
        if len(steps) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(crew.Crew, "advance", interrupting)
    model = DeepRKHMRegressor(depth=1, members=2, steps=10**5, progress=True)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    with pytest.raises(KeyboardInterrupt):
        model.fit(X := rng.normal(size=(400, 2)), X[:, 0])
    signal.signal(signal.SIGINT, before)
    workers = [x for x in set(threading.enumerate()) - others if not x.daemon]
    for worker in workers:
        worker.join(60)
    assert len(steps) < 200  # of 2,000 checks
    assert "/200000" in capsys.readouterr().err
    assert not hasattr(model, "model_")
