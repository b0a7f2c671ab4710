import sys
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.line import ADAM, KEY, X, fit_line, least_squares, y
from support.reference import assert_close, check_derivatives, normal
from support.samples import small_model
from threadpoolctl import threadpool_info, threadpool_limits

import deepkernel as dk
from deepkernel import algebras, devices, kernels, losses, regularizers, training


def test_full_batch_steps_are_gradient_descent():
    weights, values = np.zeros(2), []
    for _ in range(7):
        values.append(np.mean((X @ weights - y) ** 2))
        weights -= 0.1 * 2 * X.T @ (X @ weights - y) / len(X)
    result = fit_line(steps=7, check_every=3)
    assert_close(result.model, weights, 1e-5)
    assert_close(result.history["loss"], values, 1e-5)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.polyak_sgd(0.05), optax.adafactor(0.1)])
def test_any_optax_optimizer(optimizer):
    best = np.linalg.lstsq(X, y)[1][0] / len(X)
    assert_close(fit_line(optimizer=optimizer, steps=300).history["loss"][-1], best, 1e-2)


def test_each_epoch_visits_rows_once_in_a_new_order():
    def rows(weights, batch, *, key):
        return weights.sum(), {"rows": batch[1]}

    state = training.init(jnp.zeros(1), ADAM, key=KEY)
    options = {"objective": rows, "optimizer": ADAM, "batch_size": 20}
    first, second = training.run(state, X, np.arange(60), steps=6, **options)[1]["rows"].reshape(
        2, 60
    )
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(60))
    assert first.tolist() != second.tolist()


def test_the_key_alone_decides_the_result():
    first, again = (fit_line(steps=20, batch_size=7, check_every=n).model for n in (20, 3))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, fit_line(steps=20, batch_size=7, key=jax.random.key(2)).model)
    on_device = jnp.asarray(X), jnp.asarray(y)  # where `run` keeps its data
    options = {"objective": least_squares, "optimizer": optax.sgd(0.1), "batch_size": 7}
    part, whole = (dk.fit(jnp.zeros(2), *on_device, steps=n, key=KEY, **options) for n in (12, 20))
    rest = training.run(part.state, *on_device, steps=8, **options)[0]
    np.testing.assert_array_equal(rest.model, whole.model)
    assert_close(whole.model, first, 1e-6)


def test_numpy_integers_serve_as_counts():
    counts = {"steps": 6, "batch_size": 7, "check_every": 2}
    result = fit_line(**{name: np.int64(count) for name, count in counts.items()})
    np.testing.assert_array_equal(result.model, fit_line(**counts).model)
    assert len(small_model(X, (1,), num_centers=np.int64(5)).centers) == 5


def test_short_last_batches_and_dispatches_trace_once():
    traces = []

    def counted(weights, batch, *, key):
        traces.append(batch[0].shape)
        return least_squares(weights, batch, key=key)

    fit_line(objective=counted, optimizer=ADAM, steps=23, batch_size=7, check_every=5)
    assert traces == [(7, 2)]


def test_a_deep_model_learns_at_any_input_scale():
    options = {"optimizer": ADAM, "steps": 300, "key": KEY}
    for scale in (1.0, 1e-4, 1e4):
        result = dk.fit(small_model(scale * X, num_centers=20), scale * X, y, **options)
        assert np.mean((result.model.predict(scale * X)[:, 0] - y) ** 2) < 0.02 * y.var()


def test_complex_parameters_descend(rng):
    inputs = normal(rng, 20, 2, 2, is_complex=True)
    spec = dk.LayerSpec(kernels.RBF(), algebras.Circulant(2, dtype=complex))
    model = dk.DeepRKHM.from_data(inputs, [spec], key=KEY)
    targets = 1j * inputs[:, :1, :1] * np.eye(2)
    history = dk.fit(model, inputs, targets, steps=200, key=KEY).history
    assert history["loss"][-1] < 0.1 * history["loss"][0]


def test_frozen_parameters_are_untouched_by_weight_decay():
    spec = dk.LayerSpec(kernels.RBF(dk.frozen(0.7)), algebras.Diagonal(2))
    head = dk.frozen(eqx.nn.Linear(2, 1, key=KEY))
    model = dk.DeepRKHM.from_data(X, [spec], centers=dk.frozen(X[:5]), head=head, key=KEY)
    trained = dk.fit(
        model, X, y, optimizer=optax.adamw(0.1, weight_decay=0.5), steps=5, key=KEY
    ).model
    for read in (lambda m: m.layers[0].kernel.kernel.lengthscale, lambda m: (m.centers, m.head)):
        assert eqx.tree_equal(read(trained), read(model))
    assert trained.layers[0].kernel.kernel.variance != 1


def test_an_ensemble_and_a_sweep_in_one_call():
    def train(key, weight):
        specs = [dk.LayerSpec(kernels.RBF(), algebras.Diagonal(w)) for w in (2, 1)]
        model = dk.DeepRKHM.from_data(X, specs, num_centers=6, key=key)
        objective = dk.Objective(regularizers={"norm": regularizers.RKHMNorm(weight)})
        state = training.init(model, ADAM, key=key)
        return training.run(
            state, X, y, objective=objective, optimizer=ADAM, steps=30, batch_size=20
        )

    keys, weights = jax.random.split(KEY, 2), jnp.array([0.0, 1.0])
    states, histories = jax.jit(jax.vmap(train))(keys, weights)
    assert_close(
        histories["objective"][1], jax.jit(train)(keys[1], weights[1])[1]["objective"], 1e-3
    )
    norms = jax.jit(jax.vmap(lambda model: model.layers[-1].norm()))(states.model)
    assert norms[1] < norms[0] / 2


def test_gradient_through_training_steps(x64, rng):
    first = dk.LayerSpec(dk.frozen(kernels.RBF()), algebras.Diagonal(2), init=0.5)
    specs = [first, dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1), init=0.5)]
    model = dk.DeepRKHM.from_data(X, specs, num_centers=4, key=KEY)
    optimizer = optax.sgd(0.01)

    def held_out_error(weight):
        objective = dk.Objective(regularizers={"pf": regularizers.PerronFrobenius(weight)})
        state = training.init(model, optimizer, key=KEY)
        state, _ = training.run(
            state, X[:8], y[:8], objective=objective, optimizer=optimizer, steps=3
        )
        return losses.mse(state.model.predict(X[8:]), y[8:])

    check_derivatives(held_out_error, jnp.array(0.1), rng, order=1)


def test_early_stopping_returns_the_best_model():
    target = np.linalg.lstsq(X, y)[0] / 2  # passed halfway to the optimum
    result = fit_line(validation=(X, X @ target), patience=3, check_every=1)
    best = np.argmin(result.validation["value"])
    assert result.stop_reason == "patience"
    assert len(result.history["loss"]) == result.validation["step"][best] + 3
    assert_close(
        np.mean((X @ (result.model - target)) ** 2), result.validation["value"][best], 1e-3
    )


def test_validation_scores_the_loss_without_regularizers():
    objective = dk.Objective(regularizers={"extra": lambda model, batch, key: jnp.array(100.0)})
    linear = eqx.nn.Linear(2, 1, key=KEY)
    result = dk.fit(linear, X, y, objective=objective, steps=4, validation=(X[:9], y[:9]), key=KEY)
    error = np.mean((jax.vmap(result.model)(X[:9])[:, 0] - y[:9]) ** 2)
    assert_close(result.validation["value"][-1], error, 1e-5)
    assert_close(result.history["objective"], result.history["loss"] + 100, 1e-6)


def test_a_users_loss_and_metric_never_broadcast():
    def mine(predictions, targets):
        return jnp.mean((predictions - targets) ** 2)

    linear, options = eqx.nn.Linear(2, 1, key=KEY), {"steps": 3, "validation": (X, y), "key": KEY}
    expected = dk.fit(linear, X, y, **options)
    result = dk.fit(linear, X, y, objective=dk.Objective(mine), metric=mine, **options)
    assert_close(result.history["loss"], expected.history["loss"], 1e-6)
    assert_close(result.validation["value"], expected.validation["value"], 1e-6)


def test_early_stopping_keeps_a_start_that_training_only_harms():
    np.testing.assert_array_equal(fit_line(validation=(X, 0 * y), patience=1).model, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": losses.mse}, r"dk.Objective\(losses.mse\)"),
        ({"optimizer": optax.adam}, r"optax.adam\(1e-2\)"),
        ({"validation": X}, "a pair"),
        ({"callbacks": print}, "a list"),
        ({"key": 0}, "jax.random.key"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(options, message):
    with pytest.raises(TypeError, match=message):
        fit_line(**options)


def test_callbacks_and_the_progress_bar(capsys):
    seen = []
    callbacks = [lambda report: report.step >= 20, lambda report: seen.append(report.step)]
    result = fit_line(check_every=10, callbacks=callbacks, progress=True)
    assert (seen, result.stop_reason) == ([10, 20], "callback")
    assert "/1000" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupt_or_a_failing_callback_keeps_the_work(error):
    def interrupt(report):
        raise error

    with pytest.raises(error) as caught:
        fit_line(check_every=10, callbacks=[interrupt])
    np.testing.assert_array_equal(caught.value.result.model, fit_line(steps=10).model)


@pytest.mark.parametrize(("steps", "check_every"), [(9, 2), (9, 3), (9, 9), (3, 9)])
def test_divergence_names_the_step_and_keeps_the_last_good_model(steps, check_every):
    def cliff(x, batch, *, key):
        return -x + 0 * jnp.sqrt(2.5 - x)

    options = {"steps": steps, "check_every": check_every, "key": KEY}
    with pytest.raises(training.TrainingDiverged, match="step 3") as caught:
        dk.fit(jnp.zeros(()), X, y, objective=cliff, optimizer=optax.sgd(1.0), **options)
    assert caught.value.result.model == 2
    np.testing.assert_array_equal(caught.value.result.history["loss"], [0, -1, -2])


def test_an_unresolved_pf_norm_is_reported_by_name():
    objective = dk.Objective(regularizers={"pf": regularizers.PerronFrobenius(ridge=0.0)})
    with pytest.raises(dk.NumericalError, match="step 0: the term 'pf'.*ridge"):
        dk.fit(small_model(X), np.ones((9, 2)), y[:9], objective=objective, steps=2, key=KEY)


def test_bad_input_is_named():
    linear = eqx.nn.Linear(2, 3, key=KEY)
    labels = np.where(np.arange(60) == 41, 3, 0)
    for targets, options, message in [
        (np.where(np.arange(60) == 7, np.nan, y), {}, "y has the value nan in row 7"),
        (y[:50], {}, "60 samples and y has 50"),
        (y, {"patience": 2}, "validation="),
        (1j * np.ones((60, 3)), {}, "dtype=complex"),
        (y, {"batch_size": 0}, "batch_size"),
        (labels, {"objective": dk.Objective(losses.cross_entropy)}, "row 41"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.fit(linear, X, targets, steps=2, key=KEY, **options)


@pytest.mark.parametrize(
    ("answer", "stops"),
    [(7, False), ("done", False), (jnp.ones(()), False), (np.False_, False), ([True], False)]
    + [(True, True), (np.True_, True), (jnp.ones(()) > 0, True)],
)
def test_only_a_boolean_true_stops_a_run(answer, stops):
    result = fit_line(steps=4, check_every=2, callbacks=[lambda progress: answer])
    assert result.state.step == (2 if stops else 4)


def test_fit_says_what_to_use_instead():
    for call in [
        jax.grad(lambda rate: fit_line(optimizer=optax.sgd(rate), steps=2).model.sum()),
        jax.grad(lambda scale: dk.fit(scale * jnp.ones(2), X, y, key=KEY).model.sum()),
        jax.jit(lambda _: fit_line(steps=2).model),
    ]:
        with pytest.raises(TypeError, match="dk.training.run"):
            call(0.1)
    result = fit_line(steps=2)
    for given in (result, result.state):
        with pytest.raises(TypeError, match=r"\.model.*dk.training.run"):
            dk.fit(given, X, y, key=KEY)


def test_a_notebook_gets_a_bar_without_widgets(monkeypatch, capsys):
    fit_line(steps=2)
    assert capsys.readouterr().err == ""
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=object()))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    fit_line(steps=2)
    assert "0/2" in capsys.readouterr().err


def test_overlapping_runs_give_blas_its_threads_back(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    first, second = devices.undivided_cores(), devices.undivided_cores()
    with threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__(), first.__exit__()
        assert threads() == {1}
        second.__exit__()
        assert threads() == {2}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process its cores")
def test_cores_are_counted_by_affinity(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {3, 5, 8})
    assert devices.usable_cores() == 3


def test_a_users_module_may_have_a_method_that_estimators_have():
    class Line(eqx.nn.Linear):
        def get_params(self):
            return self.weight

    result = dk.fit(Line(2, "scalar", key=KEY), X, y, optimizer=ADAM, steps=5, key=KEY)
    assert result.history["loss"][-1] < result.history["loss"][0]
