import os
import re
import socket
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import mesh_worker
from support.reference import assert_close

import deepkernel as dk
from deepkernel import algebras, gp, kernels, losses, regularizers, training

KEY = jax.random.key(0)
ON_CPU = {**os.environ, "JAX_PLATFORMS": "cpu"}


@pytest.fixture(scope="module")
def on_one_device():
    return mesh_worker.train(None)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_four_devices_give_one_devices_result(processes, on_one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launches = [[]] if processes == 1 else [[port, "0"], [port, "1"]]
    command = [sys.executable, mesh_worker.__file__, tmp_path]
    workers = [subprocess.Popen([*command, *launch], env=ON_CPU) for launch in launches]
    try:
        assert [worker.wait(900) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    for index in range(processes):
        with np.load(tmp_path / f"{index}.npz") as results:
            for name, expected in on_one_device.items():
                assert_close(results[name], expected, 1e-4)
    assert [path.name for path in tmp_path.glob("*.checkpoint")] == ["0.checkpoint"]


def test_each_device_works_on_its_own_rows_alone():
    script = """
import jax, numpy as np, optax, re, pytest
jax.config.update("jax_num_cpu_devices", 4)
import deepkernel as dk
from deepkernel import algebras, devices, kernels
from deepkernel.training import batches, core

X, key, sgd = np.ones((4 * 997, 5)), jax.random.key(0), optax.sgd(0.1)
layers = [dk.LayerSpec(k, algebras.Diagonal(5)) for k in (kernels.Matern32(), kernels.RBF())]
model = dk.DeepRKHM.from_data(X, layers, num_centers=8, key=key)
mesh = devices.row_mesh(jax.make_mesh((4,), ("rows",)))
window = batches.Feed([(X, X)], None, None, mesh, lambda *_: None, tuple)
window = next(window.windows([0, 1], 1, key))[0]
state = devices.replicate(core.init(model, sgd, key=key), mesh)
goal = core.Goal.of(dk.Objective(), model, None)
lowered = core.advance.jitted.lower(state, window, goal, sgd, 1, np.array(1), mesh)
text = lowered.compile().compiled.as_text()
assert "[997,8]" in text and not re.search(r"[\\[,]3988[,\\]]", text)
placed, small = jax.device_put([np.ones(2), np.ones(3)], jax.devices()[1]), (X[:4], X[:4])
trained = dk.fit(placed, *small, objective=lambda m, b, key: m[0].sum(), steps=1, key=key).model
assert [leaf.devices() for leaf in trained] == [{jax.devices()[1]}] * 2
with pytest.raises(ValueError, match="multiple of 4"):
    dk.fit(model, X, X, batch_size=6, mesh=mesh, key=key)
"""
    subprocess.run([sys.executable, "-c", script], env=ON_CPU, check=True)


def deep_steps(X, y):
    layers = [
        eqx.nn.Linear(4, 4, key=KEY),
        dk.LayerSpec(kernels.Matern32(), algebras.Full(2)),
        dk.LayerSpec(kernels.MatrixProduct(kernels.Laplacian()), algebras.Full(2)),
        dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1)),
    ]
    model = dk.DeepRKHM.from_data(X, layers, num_centers=8, input_kernel=kernels.RBF(), key=KEY)
    adam = optax.adam(0.1)
    terms = {
        "pf": regularizers.PerronFrobenius(subsample=64, per_layer=True),
        "spectrum": regularizers.GramSpectrum(subsample=128),
        "norm": regularizers.RKHMNorm(),
    }
    options = {"objective": dk.Objective(losses.log_mse, terms), "optimizer": adam}
    state = training.init(model, adam, key=KEY)
    return training.run(state, X, y, steps=2, batch_size=256, **options)[0].model.predict(X)


def likelihood_gradient(X, y):
    kernel = kernels.RBF().compose(eqx.nn.MLP(4, 4, 8, 1, key=KEY))
    return eqx.filter_grad(lambda m: m.log_marginal_likelihood(X, y))(gp.GaussianProcess(kernel))


def iterative_ridge(X, y):
    return gp.KernelRidge(kernels.Matern52(), centers=X[:8]).solve_iteratively(X, y).coefficients


def laplacian_gradient(X, y):
    return jax.grad(lambda X: kernels.Laplacian().apply(X, X, y).sum())(X)


def test_hot_paths_lower_for_cuda_at_full_precision_without_callbacks(as_on_a_gpu):
    X, y = jax.ShapeDtypeStruct((1000, 4), jnp.float32), jax.ShapeDtypeStruct((1000,), jnp.float32)
    for path in (deep_steps, likelihood_gradient, iterative_ridge, laplacian_gradient):
        flat = jax.jit(lambda X, y, path=path: jax.tree.leaves(path(X, y)))
        text = jax.export.export(flat, platforms=["cuda"])(X, y).mlir_module()
        assert not re.search(r"custom_call @\w*(callback|lapack)|stablehlo.(send|outfeed)", text)
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert products
        assert all("[HIGHEST, HIGHEST]" in product for product in products)
        # Training, conjugate gradients and a factor's retries loop. None may loop over rows, as
        # on a CPU, which would starve a GPU.
        assert not re.search(r"dynamic_slice.*\(tensor<1000x4xf\d+>.*-> tensor<1x4x", text)
        assert ("stablehlo.while" in text) == (path is not laplacian_gradient)
