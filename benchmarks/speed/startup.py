"""From `import deepkernel` to the end of a three-layer model's first step."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def cold_and_cached():
    """The second has JAX's persistent compilation cache, filled by an earlier process."""

    def run(**environment):
        command, folder = [sys.executable, "-m", __name__], Path(__file__).parents[2]
        return json.loads(
            subprocess.check_output(command, cwd=folder, env=os.environ | environment)
        )

    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        cold, _, cached = run(), run(**cache), run(**cache)
    return {"Import to first step": cold, "Import to first step, cached": cached}


if __name__ == "__main__":
    times = [time.perf_counter()]
    import jax
    import numpy as np

    import deepkernel as dk

    from ..timing import float64_error, stopwatch

    times.append(time.perf_counter())
    with stopwatch() as row:
        X, key = np.random.default_rng(0).normal(size=(1024, 8)), jax.random.key(0)
        layers = [dk.LayerSpec(dk.kernels.Matern32(), dk.algebras.Diagonal(w)) for w in (16, 16, 1)]
        model = jax.block_until_ready(dk.DeepRKHM.from_data(X, layers, key=key))
        times.append(time.perf_counter())
        loss = dk.fit(model, X, X[:, 0], steps=1, key=key).history["loss"][0]
        times.append(time.perf_counter())
    parts = np.diff(times)
    row["seconds"] += parts[0]
    row["note"] = "{:.1f} s: import {:.1f}, from_data {:.1f}, fit {:.1f}".format(sum(parts), *parts)
    row["error"] = float64_error(loss, lambda m: dk.losses.mse(m.predict(X), X[:, 0]), model)
    print(json.dumps(row))
