"""One process of a sharded run: python mesh_worker.py FOLDER [PORT PROCESS_ID]."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import deepkernel as dk
from deepkernel import algebras, devices, gp, kernels, losses, regularizers


def train(mesh, checkpoint=None):
    """Losses and predictions for each way to pass data. The Laplacian's rows take a loop."""
    X = np.random.default_rng(0).normal(size=(203, 32))
    y, key = np.sin(X[:, 0]), jax.random.key(0)
    layers = [
        dk.LayerSpec(kernels.Laplacian(), algebras.Diagonal(3)),
        dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1), init=0.3),
    ]
    model = dk.DeepRKHM.from_data(X, layers, num_centers=14, key=key)
    pf = regularizers.PerronFrobenius(0.01, subsample=10)
    options = {"optimizer": optax.sgd(0.01), "steps": 7, "check_every": 3, "key": key, "mesh": mesh}
    options["objective"] = dk.Objective(losses.log_mse, {"pf": pf})
    runs = [
        dk.fit(model, X, y, batch_size=64, validation=(X, y), checkpoint=checkpoint, **options),
        dk.fit(model, [(X, y)], batch_size=64, **options),
        dk.fit(model, X, y, **options),  # 203 rows do not split evenly
    ]
    process = gp.VariationalGP.from_data(X, kernels.RBF(), num_centers=6, num_outputs=1, key=key)
    options["objective"] = None
    runs.append(dk.fit(process, X, y, batch_size=64, **options))
    large = np.tile(X, (45, 1))  # enough pairs for tiles on each of four devices

    @jax.jit
    def product(X):
        with devices.tracing_on(devices.row_mesh(mesh)):
            return devices.joined(kernels.RBF(9.0).apply(X[:, :3], X[:, :3], X[:, 0] ** 2))

    tiled = product(devices.replicate(large.astype("f"), devices.row_mesh(mesh)))
    return {
        "tiled": devices.local_copy(tiled, mesh),
        "objective": np.stack([run.history["objective"] for run in runs]),
        "predictions": np.stack([run.model.predict(X, mesh=mesh) for run in runs]),
    }


if __name__ == "__main__":
    folder, *launch = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if launch else 4)
    if launch:
        address = f"127.0.0.1:{launch[0]}"
        jax.distributed.initialize(address, 2, int(launch[1]), coordinator_bind_address=address)
    mesh, index = jax.make_mesh((2, 2), ("hosts", "cards")), jax.process_index()
    np.savez(Path(folder, f"{index}.npz"), **train(mesh, Path(folder, f"{index}.checkpoint")))
