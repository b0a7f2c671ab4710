import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from support import reference
from support.line import KEY, X, fit_line, least_squares, y
from support.reference import assert_close, check_derivatives, normal
from support.samples import matrix_kernel, small_model

import deepkernel as dk
from deepkernel import gp, kernels, losses
from deepkernel.linalg import tiling
from deepkernel.training import batches

SGD = {"objective": least_squares, "optimizer": optax.sgd(0.1), "key": KEY}


def on_disk(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def test_mapped_host_and_device_arrays_train_alike(tmp_path, monkeypatch):
    options = {"steps": 20, "batch_size": 7, "check_every": 6}
    expected = dk.fit(jnp.zeros(2), jnp.asarray(X), jnp.asarray(y), **SGD, **options)
    assert_close(fit_line(**options).model, expected.model, 1e-6)

    monkeypatch.setattr(batches, "_WINDOW_BYTES", 4 * 7 * 3 * 4)  # four steps, between checks
    mapped, checks = (
        (on_disk(tmp_path / "X.npy", X.astype(">f8")), on_disk(tmp_path / "y.npy", y)),
        [],
    )
    result = dk.fit(jnp.zeros(2), *mapped, **SGD, **options, callbacks=[checks.append])
    assert_close(result.history["loss"], expected.history["loss"], 1e-6)
    assert [check.step for check in checks] == [6, 12, 18, 20]
    assert_close(checks[1].metrics["loss"], expected.history["loss"][6:12].mean(), 1e-6)


def test_a_mapped_array_is_never_copied(tmp_path, rng):
    inputs = on_disk(tmp_path / "X.npy", rng.normal(size=(300_000, 32)))

    def use(inputs):
        model = small_model(inputs, (1,))
        dk.fit(model, inputs, inputs[:, 0], steps=2, batch_size=8, **{**SGD, "objective": None})
        model.predict(inputs)

    use(inputs[:2000])  # compiles
    tracemalloc.start()
    use(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs.nbytes / 4


@pytest.mark.parametrize("batch_size", [None, 4])
def test_ragged_batches_are_cut_evenly_and_repeated(batch_size):
    size, weights = batch_size or 25, np.zeros(2)
    for rows in np.arange(9 * size).reshape(9, size) % 60:
        weights -= 0.2 * X[rows].T @ (X[rows] @ weights - y[rows]) / size
    loader = [(X[start : start + 25], y[start : start + 25]) for start in (0, 25, 50)]
    result = dk.fit(jnp.zeros(2), loader, steps=9, batch_size=batch_size, check_every=4, **SGD)
    assert_close(result.model, weights, 1e-5)


def test_a_loader_may_reuse_its_buffer():
    def loader(buffer):
        for start in range(0, 60, 10):
            buffer[:] = X[start : start + 10]
            yield buffer, y[start : start + 10]

    fresh = list(zip(np.split(X, 6), np.split(y, 6), strict=True))
    models = [dk.fit(jnp.zeros(2), b, steps=6, **SGD).model for b in (loader(X[:10].copy()), fresh)]
    np.testing.assert_array_equal(*models)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], "ran out after 4 batches"),
        ([(np.full((60, 2), np.nan), y)], "Batch 4's X has the value nan in row 0"),
        ([(X, np.ma.masked_equal(y, y[5]))], "Batch 4's y has a masked value in row 5"),
        ([(pd.DataFrame(X, columns=["b", "a"]), y)], "first one's columns"),
        ([(X[:, :1], y)], r"Batch 4 has shapes \(60, 1\)"),
    ],
)
def test_a_bad_batch_is_named_and_the_steps_before_it_are_kept(last, message):
    with pytest.raises(ValueError, match=message) as caught:
        dk.fit(jnp.zeros(2), iter([(X, y)] * 4 + last), steps=9, check_every=3, **SGD)
    assert_close(caught.value.result.model, fit_line(steps=4).model, 1e-6)


def test_a_late_label_beyond_the_classes_is_named():
    loader, objective = (
        [(X, np.zeros(60, int)), (X, np.full(60, 3))],
        dk.Objective(losses.cross_entropy),
    )
    with pytest.raises(ValueError, match="is 3, but the model has 3 classes"):
        dk.fit(eqx.nn.Linear(2, 3, key=KEY), loader, objective=objective, steps=2, key=KEY)
    with pytest.raises(TypeError, match="X and y"):
        dk.fit(jnp.zeros(2), X, **SGD)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_COLUMNS", 4)
    monkeypatch.setattr(tiling, "_HELD_WHOLE", 0)
    for module in (tiling, dk.linalg):
        monkeypatch.setattr(module, "tile_rows", lambda columns, **_: 5)


def test_tiled_products_and_their_derivatives(x64, small_tiles, rng):
    inputs, centers, c = normal(rng, 13, 3), normal(rng, 9, 3), normal(rng, 9, 2)
    kernel = kernels.RBF([1.0, 2.0, 3.0])
    gram = reference.gram(reference.rbf(np.array([1, 2, 3])), inputs, centers)
    assert_close(kernel.apply(inputs, centers, c), gram @ c, 1e-12)
    assert_close(kernel.apply(inputs, centers, c[:, 0]), gram @ c[:, 0], 1e-12)
    tree = kernel, *map(jnp.asarray, (inputs, centers, c))
    check_derivatives(lambda tree: (tree[0].apply(*tree[1:]) ** 2).sum(), tree, rng)
    with pytest.raises(ValueError, match="9 centers"):
        kernel.apply(inputs, centers, c[:8])

    (kernel, formula), inputs = matrix_kernel("sum", False)[:2], normal(rng, 11, 3, 3)
    c = normal(rng, 11, 3, 2)
    expected = reference.gram(formula, inputs) @ c.reshape(33, 2)
    assert_close(kernel.apply(inputs, None, c), expected.reshape(c.shape), 1e-10)


def test_a_products_gradient_never_stores_the_gram_matrix():
    def total(kernel, inputs, c):
        return (kernel.apply(inputs, inputs, c) ** 2).sum()

    arguments = kernels.Matern32(), jnp.ones((100_000, 4)), jnp.ones(100_000)
    compiled = jax.jit(jax.grad(total, (0, 1, 2))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000**2 * 4 / 10


@pytest.mark.parametrize("is_complex", [False, True])
def test_conjugate_gradients_solve_the_normal_equations(tolerance, is_complex, rng):
    inputs, noise = normal(rng, 3000, 3), normal(rng, 3000, 3, is_complex=is_complex)
    targets = (np.sin(inputs) + 0.1 * noise) * [1e20, 1e-20, 0]
    centers = inputs[:40]
    cross = np.exp(-cdist(inputs, centers, "sqeuclidean") / 2)
    expected = cross @ np.linalg.solve(cross.T @ cross + 3 * cross[:40], cross.T @ targets)
    ridge = gp.KernelRidge(kernels.RBF(), 1e-3, centers=centers)
    fitted = ridge.solve_iteratively(inputs, targets, tolerance=tolerance / 10).predict(inputs)
    for column in range(3):
        assert_close(fitted[:, column], expected[:, column], 10 * tolerance)


def test_conjugate_gradients_have_implicit_derivatives(x64, small_tiles, rng):
    def error(ridge):
        mean = ridge.solve_iteratively(X[:42], y[:42], tolerance=1e-13)
        return losses.mse(mean.predict(X[42:]), y[42:])

    ridge = gp.KernelRidge(kernels.RBF(), 1e-2, centers=X[:4] + 0.1)
    check_derivatives(error, ridge, rng, order=1)


def test_conjugate_gradients_say_when_they_fall_short():
    with pytest.raises(dk.NumericalError, match="in 2 passes"):
        gp.KernelRidge(kernels.RBF(), centers=X[:4]).solve_iteratively(X, y, max_passes=2)
    with pytest.raises(ValueError, match="needs centers"):
        gp.KernelRidge(kernels.RBF()).solve_iteratively(X, y)
