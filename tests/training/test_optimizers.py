import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.line import KEY, X, fit_line, y
from support.reference import assert_close

import deepkernel as dk
from deepkernel.training.optimizers import is_blind_to_shapes, shared, warmup_cosine

OPTIMIZERS = {
    "adamw": (optax.adamw(0.05, weight_decay=0.1), True),
    "clipped": (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9)), True),
    "masked": (
        optax.adamw(0.05, weight_decay=1.0, mask={"a": True, "b": False, "c": False}),
        False,
    ),
    "lamb": (optax.lamb(0.05), False),
    "by_block": (optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.1)), False),
    "flattened": (optax.flatten(optax.adam(0.05)), False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_packed_parameters_train_as_in_a_plain_loop(name):
    optimizer, is_blind = OPTIMIZERS[name]
    params = {"a": jnp.ones(2), "b": jnp.full((), 3.0), "c": jnp.full((300, 300), 0.5)}

    def objective(params, batch, *, key=None):
        outputs = batch[0] @ params["a"] + params["b"] + params["c"].mean()
        return jnp.mean((outputs - batch[1]) ** 2)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(objective)(params, (X, y)), state, params)
        return optax.apply_updates(params, updates), state

    options = {"objective": objective, "optimizer": optimizer, "steps": 6, "check_every": 4}
    result, expected = dk.fit(params, X, y, **options, key=KEY), (params, optimizer.init(params))
    for _ in range(6):
        expected = step(*expected)
    actual = result.model, result.state.optimizer_state
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), actual, expected)
    assert is_blind_to_shapes(optimizer.update) == is_blind


def test_only_optimizers_of_the_same_numbers_are_shared():
    assert shared(optax.adam(0.123)) is shared(optax.adam(0.123))
    others = optax.adam(0.124), optax.adam(0.123, b1=0.8), optax.adam(0.123, nesterov=True)
    assert all(shared(other) is other for other in others)


def test_a_users_schedule_is_read_again_for_a_new_optimizer():
    rates = [0.0]

    def schedule(step):
        return rates[0]

    assert not fit_line(optimizer=optax.sgd(schedule), steps=2).model.any()
    rates[0] = 0.1
    assert_close(
        fit_line(optimizer=optax.sgd(schedule), steps=2).model, fit_line(steps=2).model, 1e-6
    )


@pytest.mark.parametrize("steps", [1, 19, 1000])
def test_the_default_schedule_is_optaxs(steps):
    counts = jnp.arange(steps + 2)
    expected = optax.warmup_cosine_decay_schedule(0.0, 0.3, steps // 20, steps)(counts)
    assert_close(warmup_cosine(0.3, np.array(steps))(counts), expected, 1e-6)


@pytest.mark.parametrize("rate", [np.array([[0.1, 0.0]]), lambda step: jnp.array([[0.1, 0.0]])])
def test_a_rate_for_each_column_broadcasts(rate):
    def objective(params, batch, *, key):
        return params[0].sum() + params[1].sum()

    start, options = (
        [jnp.zeros((1, 2)), jnp.zeros((3, 2))],
        {"optimizer": optax.sgd(rate), "steps": 1},
    )
    model = dk.fit(start, X, y, objective=objective, **options, key=KEY).model
    assert_close(model[1], [[-0.1, 0]] * 3, 1e-6)


def test_an_optimizer_whose_parts_have_changed_since_is_not_shared():
    def staged(boundaries):
        return optax.sgd(optax.join_schedules([optax.constant_schedule(0.1)] * 2, boundaries))

    boundaries = [7]
    shared(staged(boundaries))
    boundaries[0] = 8
    assert shared(later := staged([7])) is later


def test_moments_may_have_a_dtype_of_their_own():
    narrow, wide = (optax.adam(0.1, mu_dtype=dtype) for dtype in (jnp.bfloat16, None))
    assert_close(*(fit_line(optimizer=adam, steps=3).model for adam in (narrow, wide)), 1e-2)
