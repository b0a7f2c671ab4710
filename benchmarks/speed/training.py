"""Steps, epochs and predictions of a three-layer model."""

import itertools
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import psutil

import deepkernel as dk
from deepkernel import algebras, kernels, regularizers

from ..timing import float64_error, matmul, median_seconds, optional_peer, stopwatch

KEY = np.zeros(2, np.uint32)  # a JAX key would start XLA's threads before a case has its cores
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))


def problem(rows, width, centers):
    X = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    layers = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(w)) for w in (width, width, 1)]
    return dk.DeepRKHM.from_data(X, layers, num_centers=centers, key=KEY), X, np.sin(X[:, 0])


def operations(batch, centers, width):
    pairs = itertools.pairwise((width, width, width, 1))
    return sum(6 * (batch + centers) * centers * (a + b) + 2 * centers**3 for a, b in pairs)


def gradient_error(objective, model, X, y):
    @eqx.filter_jit
    def value_and_gradient(model, batch):
        return eqx.filter_value_and_grad(lambda m: objective(m, batch, key=KEY)[0])(model)

    return float64_error(value_and_gradient(model, (X, y)), value_and_gradient, model, (X, y))


def _fit(*arguments, **options):
    return dk.fit(*arguments, **options, progress=False, key=KEY).model


def steps(batch=1024, centers=512, width=64, count=30):
    """Whole calls of `fit`, which takes one more step than it is asked to, to check the last."""
    model, X, y = problem(16 * batch, width, centers)
    pf = regularizers.PerronFrobenius(0.01, subsample=64)
    objectives, rows, calls = [dk.Objective(), dk.Objective(regularizers={"pf": pf})], [], []
    for objective in objectives:
        options = {"objective": objective, "optimizer": ADAM, "steps": count, "batch_size": batch}
        calls.append(partial(_fit, model, X, y, check_every=count, **options))
        with stopwatch() as row:
            jax.block_until_ready(calls[-1]())
        rows.append(row)
    product, product_operations = matmul()
    calls.append(product)
    if peer := optional_peer("peers.torch_paths"):
        step = peer.training_step(model, X[:batch], y[:batch])
        np.testing.assert_allclose(step(), objectives[0](model, (X[:batch], y[:batch]))[0], 1e-3)
        calls.append(lambda: [step() for _ in range(count + 1)])
    plain, penalized, product_seconds, *theirs = median_seconds(calls, 7)
    for row, objective, seconds in zip(rows, objectives, (plain, penalized), strict=True):
        row |= {"seconds": seconds / (count + 1), "operations": operations(batch, centers, width)}
        row["matmul_rate"] = product_operations / product_seconds  # under the same noise
        row["error"] = gradient_error(objective, model, X[:batch], y[:batch])
    if theirs:
        rows[0] |= {"peer": "PyTorch", "speedup": theirs[0] / plain}
    rows[1]["note"] = f"adds {penalized / plain - 1:.0%}"
    return rows


def small_step(on_one_core, count=500):
    if on_one_core:
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
    model, X, y = problem(4096, 16, 128)
    options = {"optimizer": ADAM, "steps": count, "batch_size": 256}
    return median_seconds([lambda: _fit(model, X, y, **options)], 3)[0] / count


def _over_rows(call, X):
    with stopwatch() as row:
        result = jax.block_until_ready(call())
    row["seconds"] = median_seconds([call], 3)[0]
    if jax.default_backend() == "cpu":
        row["note"] = f"{row['peak_mb'] - X.nbytes / 1e6:,.0f} MB besides the inputs"
    return row, result


def epoch(rows, batch=1024, centers=128, width=16):
    model, X, y = problem(rows, width, centers)
    options = {"optimizer": ADAM, "steps": rows // batch, "batch_size": batch}
    row, trained = _over_rows(lambda: _fit(model, X, y, **options), X)
    row["operations"] = rows // batch * operations(batch, centers, width)
    return row | {"error": gradient_error(dk.Objective(), trained, X[:batch], y[:batch])}


def predict(rows, centers=128, width=16):
    model, X, _ = problem(rows, width, centers)
    row, outputs = _over_rows(lambda: model.predict(X), X)
    row["operations"] = 2 * rows * centers * (5 * width + 1)
    return row | {"error": float64_error(outputs, dk.DeepRKHM.predict, model, X)}
