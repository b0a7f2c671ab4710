import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.reference import assert_close

import deepkernel as dk
from deepkernel import gp, kernels, losses

KEY, X = jax.random.key(0), np.zeros((200, 1))
y, HEAVY = (np.arange(200) < 2) * 1.0, np.where(np.arange(200) < 2, 99, 1)


class Level(eqx.Module):
    value: jax.Array

    def __call__(self, x):
        return self.value


def fit(*data, **options):
    return dk.fit(Level(jnp.zeros(())), *data, **{"key": KEY, "steps": 300} | options)


def test_the_optimum_is_the_weighted_mean():
    result = fit(X, y, sample_weight=HEAVY, validation=(X, y, 1 - y))
    assert_close(result.model.value, 0.5, 1e-3)
    assert_close(result.history["loss"][0], 0.5, 1e-6)
    assert_close(result.validation["value"][-1], 0.25, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "expected"), [(HEAVY, 0.5), (y, 1.0)])
def test_rare_heavy_rows_count_in_full_in_small_batches(weights, expected):
    options = {"batch_size": 8, "steps": 2000, "sample_weight": weights}
    assert_close(fit(X, y, **options).model.value, expected, 0.03)


@pytest.mark.slow
def test_run_draws_the_rows_that_fit_does_and_has_a_gradient_in_the_weights():
    options = {"optimizer": optax.sgd(0.02), "batch_size": 20, "steps": 300}
    start = dk.training.init(Level(jnp.zeros(())), options["optimizer"], key=KEY)

    def level(heavy):
        weights = jnp.where(y > 0, heavy, 1.0)
        return dk.training.run(start, X, y, sample_weight=weights, **options)[0].model.value

    assert_close(level(99.0), fit(X, y, sample_weight=HEAVY, **options).model.value, 1e-3)
    assert_close(jax.grad(level)(99.0), 2 * 198 / 396**2, 0.1)  # of 2h/(2h + 198)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["whole", "batches", "stream", "mesh", "run"])
def test_extras_stay_with_their_rows(source):
    rows = np.arange(200.0)
    extras = {
        "double": np.where(rows == 199, np.inf, 2 * rows),
        "pair": np.column_stack([rows, -rows]).astype(int),
    }

    def loss(outputs, targets, weights, double, pair):
        wrong = (
            abs(jnp.minimum(double, 398) - 2 * targets)
            + abs(pair[:, 1] + targets)
            + abs(weights - (targets / 99.5 if source in ("whole", "stream") else 1))
        )
        return wrong.max() + 0 * outputs.sum()

    options = {"objective": dk.Objective(loss), "steps": 12}
    arrays = {
        "sample_weight": rows,
        "extras": extras,
        "batch_size": None if source == "whole" else 32,
    }
    if source == "stream":
        columns = X, rows, extras | {"weights": rows / 99.5}
        batches = [jax.tree.map(lambda x, i=i: x[i : i + 50], columns) for i in range(0, 200, 50)]
        history = fit(batches, batch_size=32, validation=columns, **options).history
    elif source == "run":
        state = dk.training.init(Level(jnp.zeros(())), optimizer := optax.sgd(0.1), key=KEY)
        history = dk.training.run(state, X, rows, optimizer=optimizer, **options, **arrays)[1]
    else:
        mesh = jax.make_mesh((1,), ("rows",)) if source == "mesh" else None
        history = fit(X, rows, mesh=mesh, **options, **arrays).history
    assert history["loss"].max() < 1e-3


@pytest.mark.slow
def test_a_checkpoint_knows_its_weights(path):
    first = fit(X, y, sample_weight=HEAVY, checkpoint=path)
    assert fit(X, y, sample_weight=HEAVY, checkpoint=path).model.value == first.model.value
    with pytest.raises(ValueError, match="another data set"):
        fit(X, y, sample_weight=HEAVY[::-1], checkpoint=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": HEAVY[1:]}, "one entry for each of the 200 rows"),
        ({"sample_weight": HEAVY[:, None]}, "one entry for each of the 200 rows"),
        ({"sample_weight": y - 1}, "row 2 has -1"),
        ({"sample_weight": 0 * y}, "all zero"),
        ({"sample_weight": np.where(y, np.nan, 1)}, "value nan in row 0"),
        ({"extras": y}, "a dict of arrays"),
        ({"extras": {"limit": y}}, "keywords .'limit'."),
        (
            {"sample_weight": y, "objective": dk.Objective(lambda a, b: losses.mse(a, b))},
            "weights=",
        ),
    ],
)
def test_bad_weights_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(X, y, **options)


def test_weights_are_never_ignored():
    with pytest.raises(ValueError, match="all zero"):
        fit([(X, y, 0 * y)])
    with pytest.raises(TypeError, match="validation metric"):
        fit(X, y, validation=(X, y, HEAVY), metric=lambda a, b: losses.mse(a, b))
    with pytest.raises(ValueError, match="closed-form model takes no weights"):
        dk.fit(gp.GaussianProcess(kernels.RBF()), X, y, sample_weight=HEAVY, key=KEY)
    with pytest.raises(ValueError, match="third entry"):
        fit([(X, y)], sample_weight=HEAVY)
