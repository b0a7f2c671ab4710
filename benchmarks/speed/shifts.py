"""Shift-equivariant ridge, beside the same solve on the data that all shifts augment."""

import time

import jax
import numpy as np
import scipy.linalg
from sklearn.gaussian_process.kernels import Matern

from deepkernel import datasets, gp, kernels, symmetries

from ..timing import describe_machine, median_seconds

_LENGTHSCALE, _NOISE = 5.0, 1e-4
_MOST_DENSE_ROWS = 10_000


def compare(n, points):
    data = datasets.burgers(n, 1, points, seed=0)
    X, Y, scalar = data.X_train, data.y_train, kernels.Matern52(_LENGTHSCALE)
    model = gp.KernelRidge(kernels.Equivariant(scalar, symmetries.Shifts()), _NOISE / n)
    calls = {"by blocks": lambda: model.condition(X, Y).coefficients}
    if n * points <= _MOST_DENSE_ROWS:
        inputs, targets = (
            np.concatenate([np.roll(A, g, 1) for g in range(points)]) for A in (X, Y)
        )
        flat = gp.KernelRidge(scalar, _NOISE / len(inputs))

        def with_scipy():
            gram = Matern(_LENGTHSCALE, nu=2.5)(inputs) + _NOISE * np.eye(len(inputs))
            return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram, overwrite_a=True), targets)[
                :n
            ]

        calls["dense"] = lambda: flat.condition(inputs, targets).coefficients[:n]
        calls["dense, SciPy"] = with_scipy
    first = {}
    for name, call in calls.items():
        start = time.perf_counter()
        first[name] = np.asarray(jax.block_until_ready(call())), time.perf_counter() - start
    steady = median_seconds(list(calls.values()), 3)
    ours = first["by blocks"][0]
    for (name, (result, seconds)), each in zip(first.items(), steady, strict=True):
        error = abs(result - ours).max() / abs(ours).max()
        print(
            f"n={n}, d={points}, {name}: first {seconds:.2f} s, then {1e3 * each:.1f} ms, "
            f"{each / steady[0]:.0f}× ours; differs by {error:.0e}"
        )


def main():
    print(describe_machine())
    for size in ((100, 64), (100, 256), (1000, 64)):
        compare(*size)
