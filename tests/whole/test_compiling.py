"""How large the compiled programs are, and which calls compile none. Nothing here is timed."""

import contextlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.reference import assert_close, normal

import deepkernel as dk
from deepkernel import algebras, gp, kernels, losses, programs, regularizers, training
from deepkernel.estimators import DeepRKHMRegressor
from deepkernel.training import dispatch

KEY = jax.random.key(0)


@contextlib.contextmanager
def compiled_programs():
    names = []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def network(X, widths, centers):
    layers = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in widths]
    return dk.DeepRKHM.from_data(X, layers, num_centers=centers, key=KEY)


def traced_loop(monkeypatch, model, X, **options):
    """What `fit` would compile."""

    class Caught(Exception):
        pass

    def catch(*arguments):
        raise Caught(*arguments)

    monkeypatch.setattr(dispatch, "advance", catch)
    with pytest.raises(Caught) as caught:
        dk.fit(model, X, X[:, 0], batch_size=256, key=KEY, **options)
    arrays, rest = eqx.partition(caught.value.args, eqx.is_array)
    loop = jax.jit(lambda arrays: training.core.advance(*eqx.combine(arrays, rest)))
    return loop.trace(arrays)


def equations(jaxpr):
    inner = (
        part for part in jax.tree.leaves([e.params for e in jaxpr.eqns]) if hasattr(part, "eqns")
    )
    return len(jaxpr.eqns) + sum(map(equations, inner))


def test_the_traced_step_stays_small(rng, monkeypatch):
    X = normal(rng, 300, 8)
    model, norm = network(X, (16, 16, 1), 128), regularizers.RKHMNorm(kind="trace", all_layers=True)
    plain = equations(traced_loop(monkeypatch, model, X).jaxpr)
    objective = dk.Objective(regularizers={"norm": norm})
    assert 500 < plain < 1300
    assert equations(traced_loop(monkeypatch, model, X, objective=objective).jaxpr) < 1.2 * plain


@pytest.mark.parametrize("inputs", [8, 784])
def test_the_default_step_never_waits_for_the_host_on_a_gpu(inputs, rng, monkeypatch, request):
    X = normal(rng, 300, inputs)
    model = network(X, (4, 1), 32)
    request.getfixturevalue("as_on_a_gpu")
    text = traced_loop(monkeypatch, model, X).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"stablehlo\.(?:case|if)\b", text)) == 1
    assert text.count("stablehlo.while") == 1  # over the steps


@pytest.mark.parametrize("kind", [kernels.Matern32, kernels.Laplacian, kernels.Periodic])
def test_a_gpus_gradient_keeps_no_array_of_all_differences(kind, as_on_a_gpu):
    X, kernel = jnp.ones((200, 64)), kind(np.ones(64))
    pullback = jax.eval_shape(lambda *all: jax.vjp(kernels.Kernel.gram, *all)[1], kernel, X, X)
    assert max(residual.size for residual in jax.tree.leaves(pullback)) <= 200 * 200


@pytest.mark.parametrize("batch_size", [None, 50])
def test_fit_and_predict_compile_once(batch_size, rng):
    def use(rows, steps, optimizer=None, as_array=np.asarray):
        X = normal(rng, rows, 3)
        data = as_array(X), as_array(X[:, 0])
        options = {"steps": steps, "batch_size": batch_size, "optimizer": optimizer}
        options["validation"] = X[: rows // 10], X[: rows // 10, 0]
        dk.fit(network(X, (1,), 9), *data, **options, key=KEY).model.predict(X[:steps])

    with compiled_programs() as first:
        use(200, 60), use(200, 60, optax.adamw(optax.cosine_decay_schedule(0.01, 60)))
    with compiled_programs() as later:
        use(200, 60), use(207, 3), use(196, 170, as_array=jax.device_put)
        use(200, 60, optax.adamw(optax.cosine_decay_schedule(0.01, 60)))
    assert first.count("jit(advance)") == 2
    assert later == []


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(40, 41, 47), (300, 301, 306)])
def test_an_estimator_on_a_few_more_rows_compiles_nothing(counts, rng):
    for index, rows in enumerate(counts):
        X = rng.uniform(size=(rows, 3))
        y = np.sin(3 * X[:, 0]) + 0.3 * normal(rng, rows)
        with compiled_programs() as names:
            options = {"depth": 1, "members": 2, "steps": 20, "learning_rate": 0.01 * (1 + index)}
            DeepRKHMRegressor(**options).fit(X, y).predict(X)
        assert bool(names) == (index == 0)


@pytest.mark.parametrize("loss", [losses.log_mse, losses.operator_norm, losses.cross_entropy])
def test_a_full_batch_trains_as_if_it_had_no_padding(loss, rng):
    X, sgd = normal(rng, 37, 2), optax.sgd(0.1)
    model, y = eqx.nn.Linear(2, 2, key=KEY), np.eye(2)[(X[:, 0] > 0).astype(int)]
    options = {"objective": dk.Objective(loss), "optimizer": sgd, "steps": 5}
    result = dk.fit(model, X, y, **options, key=KEY)
    state, history = training.run(training.init(model, sgd, key=KEY), X, y, **options)
    assert_close(result.history["loss"], history["loss"], 1e-5)
    assert_close(result.model.weight, state.model.weight, 1e-5)


def test_a_gradient_through_training_takes_the_root_of_the_memory():
    X, adam = np.ones((64, 40), np.float32), optax.adam(0.01, eps_root=1e-12)

    def kept(steps):
        def trained(model):
            state = training.init(model, adam, key=KEY)
            return training.run(state, X, X, optimizer=adam, steps=steps, batch_size=32)[0].params

        gradient = jax.jit(jax.grad(lambda model: trained(model).weight.sum()))
        program = gradient.lower(eqx.nn.Linear(40, 40, key=KEY)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert kept(10_000) < 12 * kept(100)


def test_an_option_that_xla_lacks_is_left_out():
    double = programs.Program(
        lambda x: 2 * x, (("xla_cpu_has_no_such_option", True), *programs.ONCE)
    )
    assert double(jnp.ones(())) == jax.jit(lambda: double(jnp.ones(())))() == 2


def test_a_kernel_that_tells_one_set_from_two_trains_as_it_predicts(rng):
    class WithNugget(kernels.RBF):
        def _correlation(self, X, Z, lengthscale):
            return super()._correlation(X, Z, lengthscale) + (jnp.eye(len(X)) if Z is None else 0)

    X = normal(rng, 12, 3)
    model = dk.DeepRKHM.from_data(X, [dk.LayerSpec(WithNugget(), algebras.Diagonal(1))], key=KEY)
    assert_close(model.forward(X), model.predict(X), 1e-5)


@pytest.mark.slow
def test_fifty_rounds_on_growing_data_compile_in_two(rng):
    X, rounds = rng.uniform(size=(60, 2)), []
    y, variance = np.sin(5 * X[:, 0]), jax.jit(lambda posterior: posterior.mean_and_variance(X))
    for n in range(10, 60):
        with compiled_programs() as names:
            model, known = (
                gp.GaussianProcess.from_data(X[:n], kernels.RBF()),
                {"known_noise": X[:n, 1]},
            )
            model = dk.fit(model, X[:n], y[:n], extras=known, steps=3, key=KEY).model
            posterior = model.condition(X[:n], y[:n], **known)
            posterior.mean_and_variance(X[:n]), variance(posterior), posterior.draw(key=KEY)(X)
            model.log_marginal_likelihood(X[:n], y[:n]), model.leave_one_out_residuals(X[:n], y[:n])
        rounds += [n] * bool(names)
    assert set(rounds) <= {10, 33}
