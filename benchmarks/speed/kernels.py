"""Gram matrices, and what is done without storing them."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

import deepkernel as dk
from deepkernel import gp, kernels
from deepkernel.transfer.norms import DEFAULT_RIDGE

from ..timing import float64_error, median_seconds, optional_peer, relative_error, stopwatch

rng = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def _timed(function, arguments, repeats, peer=None):
    with stopwatch() as row:
        result = jax.block_until_ready(function(*arguments))
    calls = [lambda: function(*arguments), *filter(None, [peer and peer()])]
    row["seconds"], *theirs = median_seconds(calls, repeats)
    row |= {"speedup": theirs[0] / row["seconds"]} if theirs else {}
    return row | {"error": float64_error(result, function, *arguments)}


def laplacian(size, rows=1000):
    def total(weights, X, Z, lengthscale):
        return (weights * kernels.Laplacian(lengthscale).gram(X, Z)).sum()

    arguments = normal(rows, rows) ** 2, normal(rows, size), normal(rows, size), jnp.float32(size)
    function = jax.jit(jax.value_and_grad(total, (1, 2, 3)))

    def peer():  # imported late, so that the peak memory is ours
        torch = optional_peer("peers.torch_paths")
        return torch and torch.laplacian(*arguments)

    row = _timed(function, arguments, 9, peer)
    return (
        row
        | {"operations": 7 * rows**2 * size}
        | ({"peer": "torch.cdist"} if "speedup" in row else {})
    )


def tiled_product(rows=30_000, size=8):
    def total(kernel, X, vector):
        return (kernel.apply(X, X, vector) ** 2).sum()

    arguments = kernels.Matern32(3.0), normal(rows, size), normal(rows)
    row = _timed(jax.jit(jax.value_and_grad(total, (0, 1, 2))), arguments, 1)
    return row | {"operations": 6 * rows**2 * (size + 1), "note": "with its gradient"}


def iterative_ridge(rows=1_000_000, centers=4000, size=8):
    X = normal(rows, size)
    y = jnp.sin(X[:, 0] * X[:, 1]) + 0.1 * normal(rows)
    ridge = gp.KernelRidge(kernels.Matern32(3.0), 1e-6, centers=X[:centers])

    def fitted(ridge, X, y):
        return ridge.solve_iteratively(X, y).predict(X[:: rows // 1000])

    with stopwatch() as row:
        result = jax.block_until_ready(fitted(ridge, X, y))
    return row | {"error": float64_error(result, fitted, ridge, X, y)}


def block_pf_norm(rows=200, d=28):
    """The peer, and the check, is SciPy's dense solver in float64."""
    X = normal(rows, d, d)
    inputs, kernel = (
        (X, X + 0.3 * jnp.tanh(X @ normal(d, d))),
        kernels.MatrixProduct(kernels.RBF(28.0)),
    )
    norm = jax.jit(lambda inputs: dk.pf_norm(*map(kernel.gram_operator, inputs)))
    with stopwatch() as row:
        result = float(norm(inputs))
    row["seconds"] = median_seconds([lambda: norm(inputs)], 1)[0]

    def dense(X):
        flat, stacked = X.reshape(rows, -1), X.reshape(rows * d, d)
        scalar = np.exp(-cdist(flat, flat, "sqeuclidean") / (2 * 28.0**2))
        gram = np.kron(scalar, np.ones((d, d))) * (stacked @ stacked.T)
        return gram + DEFAULT_RIDGE * gram.diagonal().mean() * np.eye(len(gram))

    start, top = time.perf_counter(), [rows * d - 1] * 2
    gram_in, gram_out = (dense(np.asarray(X, float)) for X in inputs)
    expected = scipy.linalg.eigh(gram_out, gram_in, eigvals_only=True, subset_by_index=top) ** 0.5
    row |= {"peer": "SciPy, dense", "speedup": (time.perf_counter() - start) / row["seconds"]}
    return row | {"error": relative_error(result, expected)}
