import errno

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.line import ADAM, KEY, X, least_squares, y

import deepkernel as dk

OPTIONS = {"objective": least_squares, "optimizer": ADAM, "steps": 60, "batch_size": 7}
OPTIONS |= {"check_every": 5, "key": KEY}


def failing_at(step, error):
    def callback(progress):
        if progress.step == step:
            raise error

    return callback


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, SystemExit])
@pytest.mark.parametrize("data", [(X, y), ([(X, y)],)], ids=["arrays", "batches"])
@pytest.mark.parametrize("patience", [None, 4])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, error, data, patience):
    held_out = X, X @ np.linalg.lstsq(X, y)[0] / 3  # best early on
    options = {**OPTIONS, "validation": held_out, "patience": patience}
    whole = dk.fit(jnp.zeros(2), *data, **options)
    # SystemExit stands for a kill: nothing handles it, so only the periodic writes count.
    options |= {
        "checkpoint": tmp_path / "run",
        "checkpoint_seconds": 0 if error is SystemExit else 1e9,
    }
    with pytest.raises(error):
        dk.fit(jnp.zeros(2), *data, callbacks=[failing_at(15, error)], **options)
    for first_steps in ([15], []):  # the second time, the run is over
        seen = []
        again = dk.fit(jnp.zeros(2), *data, callbacks=[seen.append], **options)
        assert [progress.step for progress in seen[:1]] == first_steps
        assert again.stop_reason == whole.stop_reason == ("patience" if patience else "finished")
        assert eqx.tree_equal(
            *((r.model, r.history, r.validation, r.state.optimizer_state) for r in (again, whole))
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 70}, "steps"),
        ({"key": jax.random.key(5)}, "key"),
        ({"y": -y}, "data set"),
        ({"optimizer": optax.adam(2e-2)}, "optimizer"),
        ({"optimizer": optax.sgd(3e-2)}, "optimizer"),
        ({"model": jnp.ones(2)}, "starting model"),
        ({"objective": lambda w, batch, key: 2 * least_squares(w, batch, key=key)}, "objective"),
    ],
)
def test_another_run_neither_resumes_nor_overwrites(tmp_path, change, message):
    options = {"model": jnp.zeros(2), "X": X, "y": y, "checkpoint": tmp_path / "run", **OPTIONS}
    dk.fit(**options)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=f"another .*{message}"):
        dk.fit(**{**options, **change})
    assert (tmp_path / "run").read_bytes() == before


MANY_X = np.random.default_rng(1).normal(size=(5000, 2))
MANY_Y = MANY_X @ [1.0, -2.0]
DIRTY_Y = np.where(np.arange(5000) == 333, -999, MANY_Y)


def in_batches(targets):
    return {"X": list(zip(np.split(MANY_X, 50), np.split(targets, 50), strict=True)), "y": None}


def with_a_late_penalty(weights, batch, *, key):
    return least_squares(weights, batch, key=key) + jnp.maximum(weights[0] - 0.5, 0)


def rates(*values):
    return optax.adam(lambda step: jnp.array(values)[step // 20])


def clipped(norm):
    return optax.chain(optax.clip_by_global_norm(norm), ADAM)


def patient(steps):
    return optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=steps))


def mean_error(outputs, targets):
    return jnp.abs(outputs - targets).mean()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"y": DIRTY_Y}, {}, "data set"),
        (in_batches(DIRTY_Y), in_batches(MANY_Y), "data set"),
        ({"validation": (MANY_X, DIRTY_Y)}, {"validation": (MANY_X, MANY_Y)}, "validation set"),
        ({"optimizer": rates(0.03, 0.02, 0)}, {"optimizer": rates(0.03, 0.01, 0)}, "optimizer"),
        ({}, {"optimizer": optax.adam(3.01e-2)}, "optimizer"),
        (
            {"optimizer": optax.adamw(3e-2, weight_decay=1e-5)},
            {"optimizer": optax.adamw(3e-2, weight_decay=2e-5)},
            "optimizer",
        ),
        ({"optimizer": clipped(1.0)}, {"optimizer": clipped(5.0)}, "optimizer"),
        ({"optimizer": patient(20)}, {"optimizer": patient(400)}, "optimizer"),
        ({}, {"objective": with_a_late_penalty}, "objective"),
        ({}, {"model": jnp.array([0, 1e-4])}, "starting model"),
    ],
)
def test_a_run_that_differs_slightly_or_late_is_another_run(path, first, second, message):
    options = {**OPTIONS, "model": jnp.zeros(2), "X": MANY_X, "y": MANY_Y, "checkpoint": path}
    dk.fit(**{**options, **first})
    with pytest.raises(ValueError, match=f"with another {message}\\."):
        dk.fit(**{**options, **second})


def test_another_metric_is_another_run(path):
    model = eqx.nn.Linear(2, "scalar", key=KEY)
    options = {"steps": 10, "validation": (X, y), "patience": 2, "checkpoint": path, "key": KEY}
    dk.fit(model, X, y, metric=lambda *pair: -mean_error(*pair), **options)
    with pytest.raises(ValueError, match="another metric"):
        dk.fit(model, X, y, metric=mean_error, **options)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.noisy_sgd(0.01, key=0),
        optax.MultiSteps(ADAM, 2).gradient_transformation(),
    ],
)
def test_a_run_resumes_under_an_optimizer_with_other_counters(path, optimizer):
    options = {**OPTIONS, "optimizer": optimizer, "batch_size": None, "checkpoint": path}
    first, again = (dk.fit(jnp.zeros(2), X, y, **options).model for _ in range(2))
    np.testing.assert_array_equal(first, again)


def test_a_run_that_a_callback_ended_stays_ended_and_knows_its_learning_rate(path):
    options = {
        **OPTIONS,
        "checkpoint": path,
        "check_every": 1,
        "callbacks": [lambda p: p.step >= 4],
    }
    slow, fast = (optax.adam(optax.linear_schedule(0, rate, 10)) for rate in (0.01, 0.02))
    for _ in range(2):
        result = dk.fit(jnp.zeros(2), X, y, **{**options, "optimizer": slow})
        assert (result.state.step, result.stop_reason) == (4, "callback")
    with pytest.raises(ValueError, match="optimizer"):
        dk.fit(jnp.zeros(2), X, y, **{**options, "optimizer": fast})


def test_a_full_disk_keeps_the_checkpoint_and_the_work(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(progress):
        if progress.step == 20:
            monkeypatch.setattr("os.fsync", no_space)

    options = {**OPTIONS, "checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.raises(OSError, match="No space.*run") as caught:
        dk.fit(jnp.zeros(2), X, y, callbacks=[fill_disk], **options)
    assert caught.value.result.state.step == 20
    assert len(dk.load(tmp_path / "run")["history"]["loss"]) == 15
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_checkpoints_arrays_are_found_by_path(path):
    def objective(model, batch, *, key):
        return least_squares(model["a"] + 2 * model["b"], batch, key=key)

    options = {**OPTIONS, "objective": objective}
    start = {"a": jnp.zeros(2), "b": jnp.ones(2)}
    result = dk.fit(start, X, y, checkpoint=path, **options)
    last = dk.load(path)["last"]
    np.testing.assert_array_equal(last["params.b"], result.model["b"])
    np.testing.assert_array_equal(
        last["optimizer_state.0.mu.a"], result.state.optimizer_state[0].mu["a"]
    )


def test_a_model_that_trains_a_posteriors_arrays_resumes(path):
    def objective(model, batch, *, key):
        return dk.losses.mse(model[0].predict(batch[0]), batch[1])

    model = [dk.gp.GaussianProcess(dk.kernels.RBF()).condition(X[:5], y[:5])]
    options = {**OPTIONS, "objective": objective, "checkpoint": path}
    assert eqx.tree_equal(*(dk.fit(model, X, y, **options).model for _ in range(2)))
