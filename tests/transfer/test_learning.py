import equinox as eqx
import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from support import systems
from support.reference import assert_close, check_derivatives

import deepkernel as dk
from deepkernel import algebras, datasets, kernels, symmetries, transfer
from deepkernel.transfer import TransferOperator

KEY = jax.random.key(0)
pytestmark = pytest.mark.slow


def one_slow_coordinate(rng, frames):
    return transfer.pairs(systems.linear(rng, np.diag([0.9, 0, 0, 0]), frames))


def test_the_objective_is_the_score_at_a_larger_ridge(rng, x64):
    X, Y = one_slow_coordinate(rng, 401)
    model = TransferOperator(kernels.RBF(1.0), 3, centers=X[:9])
    expected = systems.Regression(lambda *A: rbf_kernel(*A, gamma=0.5), X[:9], X, Y, 3, 0.015)
    assert_close(transfer.negative_vamp_score(model, (X, Y)), -expected.score, 1e-9)
    check_derivatives(lambda model: transfer.negative_vamp_score(model, (X, Y)), model, rng)


@pytest.mark.parametrize("centers", [32, 200])
def test_a_deep_kernel_finds_the_hidden_prinz_potential(centers, rng, optimized):
    x = datasets.prinz(seed=0)
    frames = np.column_stack([x, x.std() * rng.normal(size=(len(x), 9))])
    X, Y = transfer.pairs(frames @ np.linalg.qr(rng.normal(size=(10, 10)))[0])
    layers = [dk.LayerSpec(kernels.RBF(), algebras.Diagonal(4))] * 2
    kernel = kernels.RBF().compose(dk.DeepRKHM.from_data(X, layers, num_centers=32, key=KEY))
    model = TransferOperator.from_data(X, kernel, rank=4, num_centers=centers, key=KEY)
    model = dk.fit(model, X, Y, batch_size=512, steps=300, key=KEY).model
    rates = 1 / model.condition(X, Y).timescales(0.01)[1:]
    np.testing.assert_allclose(rates, [4.235, 21.42, 35.74], rtol=0.12)


@pytest.mark.parametrize("centers", [None, 24])
def test_lengthscales_single_out_the_slow_coordinate(centers, rng):
    (X, Y), held_out = one_slow_coordinate(rng, 500), one_slow_coordinate(rng, 500)
    model = TransferOperator.from_data(X, kernels.RBF(), rank=3, num_centers=centers, key=KEY)
    result = dk.fit(model, X, Y, batch_size=256, steps=150, validation=held_out, key=KEY)
    lengthscale, scores = result.model.kernel.lengthscale, result.validation["value"]
    assert lengthscale[1:].min() > 2 * lengthscale[0]
    assert_close(scores[-1], -result.model.condition(X, Y).vamp_score(*held_out), 1e-4)
    assert scores[-1] < scores[0] - 0.2
    assert result.model.ridge == model.ridge


def test_a_metric_scores_the_forecasts(rng):
    X, Y = one_slow_coordinate(rng, 300)
    model = TransferOperator(kernels.RBF(2.0), 3, centers=X[:12])
    result = dk.fit(model, X, Y, steps=1, validation=(X, Y), metric=dk.losses.mse, key=KEY)
    expected = np.mean((model.condition(X, Y).predict(X) - Y) ** 2)
    assert_close(result.validation["value"][0], expected, 1e-4)
    with pytest.raises(ValueError, match="no weights"):
        dk.fit(model, X, Y, steps=1, validation=(X, Y, X[:, 0] ** 2), key=KEY)


@pytest.mark.parametrize("scale", [0.0, 1e-6])
def test_training_survives_features_that_have_no_rank(scale, rng):
    X, Y = one_slow_coordinate(rng, 300)
    flat = jax.tree.map(lambda x: scale * x, eqx.nn.Linear(4, 2, key=KEY))
    model = TransferOperator(kernels.RBF(1.0).compose(flat), 4, centers=X[np.arange(16) % 8])
    result = dk.fit(model, X, Y, steps=100, validation=(X, Y), key=KEY)
    assert np.isfinite(result.validation["value"]).all()
    assert abs(result.history["loss"][0] + 1) < 0.05
    assert result.history["loss"][-1] < -1.6 or scale == 0  # which is a stationary point


def test_an_equivariant_kernel_trains_and_keeps_its_symmetry(rng):
    shift = np.roll(np.eye(6), 1, axis=0)
    X, Y = transfer.pairs(systems.linear(rng, 0.5 * np.eye(6) + 0.4 * shift, 600))
    kernel = kernels.Equivariant(kernels.RBF(), symmetries.Shifts())
    model = TransferOperator.from_data(X, kernel, rank=3, num_centers=8, key=KEY)
    result = dk.fit(model, X, Y, batch_size=256, steps=100, key=KEY)
    assert result.history["loss"][-20:].mean() < result.history["loss"][:5].mean()
    fitted = result.model.condition(X, Y)
    assert_close(fitted.predict(X[:4] @ shift), fitted.predict(X[:4]) @ shift, 1e-4)
