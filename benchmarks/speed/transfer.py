"""Transfer operators beside kooplearn, and PCA and the MMD beside scikit-learn.

Each row has a new process, so its first call compiles. It inherits this one's peak memory, which
hides a rise of less than about 100 MB.
"""

import importlib.util
import time

import jax
import numpy as np
import psutil
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

from deepkernel import kernels, rkhm, transfer

from .. import trajectories
from ..timing import describe_machine, fresh, peak_mb

_RANK, _RIDGE, _CENTERS = 4, 1e-6, 500


def _twice(call):
    """The result, the seconds of two calls, and the memory that they add."""
    before, seconds = psutil.Process().memory_info().rss / 1e6, []
    for _ in range(2):
        start, result = time.perf_counter(), jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return np.asarray(result), f"{seconds[0]:.2f} s, then {seconds[1]:.2f} s", peak_mb() - before


def eigenvalues(method, x, copies, lengthscale, ridge, is_exact):
    x = np.tile(x, (copies, 1))
    X, Y = transfer.pairs(x)
    if method == "deepkernel":
        rows = np.random.default_rng(0).choice(len(X) - 1, _CENTERS)  # those that kooplearn draws
        centers = None if is_exact else X[rows]

        def ours():
            kernel = kernels.RBF(lengthscale)
            model = transfer.TransferOperator(kernel, _RANK, ridge=ridge, centers=centers)
            return model.condition(X, Y).eigenvalues

        return _twice(ours)
    from kooplearn.kernel import KernelRidge, NystroemKernelRidge

    options = {"kernel": "rbf", "gamma": 0.5 / lengthscale**2, "alpha": ridge, "random_state": 0}
    options |= {} if is_exact else {"n_centers": _CENTERS}
    model = (KernelRidge if is_exact else NystroemKernelRidge)(_RANK, **options)
    return _twice(lambda: model.fit(x).eig())


def embedding(method, job, n):
    X, gamma = np.random.default_rng(0).normal(size=(n, 8)), 1 / 18
    A, B = X[: n // 2], X[n // 2 :]
    calls = {
        ("deepkernel", "PCA"): lambda: n * rkhm.pca(kernels.RBF(3.0), X, 3).variances,
        ("scikit-learn", "PCA"): lambda: (
            KernelPCA(3, kernel="rbf", gamma=gamma).fit(X).eigenvalues_
        ),
        ("deepkernel", "MMD"): lambda: rkhm.squared_mmd(kernels.RBF(3.0), A, B),
        ("scikit-learn", "MMD"): lambda: sum(
            weight * rbf_kernel(*pair, gamma=gamma).mean()
            for weight, pair in ((1, (A, A)), (1, (B, B)), (-2, (A, B)))
        ),
    }
    return _twice(calls[method, job])


def _compare(title, function, methods, *arguments):
    first = None
    for method in methods:
        values, seconds, memory = fresh(f"speed.transfer.{function}", method, *arguments)
        values = np.sort(np.abs(values).ravel())[::-1]
        first = values if first is None else first
        print(
            f"{title}, {method}: {seconds}, {memory:.0f} MB more; {values.round(5)}, which "
            f"differs by {np.abs(values - first).max() / first[0]:.0e}",
            flush=True,
        )


def main():
    print(describe_machine())
    both = ["deepkernel", *["kooplearn"] * bool(importlib.util.find_spec("kooplearn"))]
    plain, hidden = (trajectories.prinz(0, 200_000, hidden) for hidden in (False, True))
    for name, x, lengthscale in (("Prinz", plain, 0.2), ("Hidden", hidden, 3.0)):
        _compare(
            f"{name}, exact on 4,000", "eigenvalues", both, x[:4000], 1, lengthscale, _RIDGE, True
        )
        for part, copies in ((x[:20_000], 1), (x, 1), (x, 10)):
            title, methods = f"{name}, {copies * len(part):,}", both if copies == 1 else both[:1]
            _compare(title, "eigenvalues", methods, part, copies, lengthscale, _RIDGE, False)
    for job in ("PCA", "MMD"):
        for n in (2000, 20_000):
            _compare(f"{job}, {n:,}", "embedding", ["deepkernel", "scikit-learn"], job, n)
