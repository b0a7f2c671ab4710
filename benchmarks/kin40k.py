"""Three Matérn layers on kin40k, split 0, with no regularizer.

python benchmarks/kin40k.py UCI_FOLDER
"""

import sys
import time

import jax
import optax
from uci import load_split, rmse

import deepkernel as dk
from deepkernel import algebras, kernels, losses

(X, y), (X_test, y_test) = load_split(sys.argv[1], "kin40k", 0)
start = time.perf_counter()
layers = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in (16, 16, 1)]
model = dk.DeepRKHM.from_data(X, layers, num_centers=128, key=jax.random.key(0))
schedule = optax.warmup_cosine_decay_schedule(0, 3e-2, 200, 4000)
result = dk.fit(
    model,
    X,
    y,
    objective=dk.Objective(losses.log_mse),
    optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule)),
    steps=4000,
    batch_size=256,
    key=jax.random.key(1),
)
error = rmse(result.model.predict(X_test), y_test)
print(f"test RMSE {error:.4f} in {time.perf_counter() - start:.0f} s")
