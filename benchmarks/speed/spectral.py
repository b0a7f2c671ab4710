"""Two spectral hot paths against plain JAX, value and gradient together, in float32."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import solve_triangular

import deepkernel as dk
from deepkernel import algebras, kernels, losses, regularizers

from ..timing import describe_machine, median_seconds

rng = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def plain_laplacian(X, Z, lengthscale):
    X, Z = X.reshape(len(X), -1), Z.reshape(len(Z), -1)
    return jnp.exp(-jnp.abs(X[:, None] - Z[None]).sum(axis=-1) / lengthscale)


def value_and_gradient(function, *arguments):
    """`function`, compiled and bound to its arguments, and its temporaries in MB."""
    differentiated = jax.value_and_grad(function, range(len(arguments)))
    compiled = jax.jit(differentiated).lower(*arguments).compile()
    return partial(compiled, *arguments), compiled.memory_analysis().temp_size_in_bytes / 1e6


def pf_norm():
    def dense(gram_in, gram_out):
        gram_in, gram_out = (
            g + 1e-3 * jnp.diag(g).mean() * jnp.eye(len(g)) for g in (gram_in, gram_out)
        )
        solve = partial(solve_triangular, jnp.linalg.cholesky(gram_in), lower=True)
        return jnp.sqrt(jnp.linalg.eigvalsh(solve(solve(gram_out).T))[-1])

    X = normal(2000, 8)
    grams = kernels.RBF(3.0).gram(X), kernels.RBF(2.0).gram(jnp.tanh(X @ normal(8, 8)))
    return value_and_gradient(dk.pf_norm, *grams), value_and_gradient(dense, *grams)


def training_step(n=500, d=10, lengthscale=100.0, eta=0.01, weights=(1.0, 0.01)):
    X, y = normal(n, d, d), normal(n, d, d)
    spec = dk.LayerSpec.plain(kernels.Laplacian(lengthscale), algebras.Full(d))
    model = dk.DeepRKHM.from_data(X, [spec, spec], centers="all", key=jax.random.key(0))
    params, rest = dk.partition(model)
    terms = {
        "spectrum": regularizers.GramSpectrum(weights[0], eta=eta),
        "norm": regularizers.RKHMNorm(weights[1]),
    }
    objective = dk.Objective(losses.operator_norm, terms)

    def dense(params, X):
        points = X
        for coefficients in jax.tree.leaves(params):
            gram = jnp.kron(plain_laplacian(points, points, lengthscale), jnp.eye(d))
            stacked = coefficients.reshape(n * d, d)
            points = (gram @ stacked).reshape(n, d, d)
        residuals = (points - y).reshape(n * d, d)
        spectrum = jnp.linalg.eigvalsh(gram)
        return (
            jnp.linalg.eigvalsh(residuals.T @ residuals / n)[-1]
            + weights[0] * (1 / (eta + spectrum[0]) + spectrum[-1])
            + weights[1] * jnp.linalg.eigvalsh(stacked.T @ points.reshape(n * d, d))[-1]
        )

    def as_step(function):
        def step(params, X, rest):
            value, gradient = jax.value_and_grad(function)(params, X, rest)
            return value, optax.apply_updates(params, jax.tree.map(lambda g: -1e-4 * g, gradient))

        compiled = jax.jit(step).lower(params, X, rest).compile()
        return partial(
            compiled, params, X, rest
        ), compiled.memory_analysis().temp_size_in_bytes / 1e6

    return (
        as_step(lambda params, X, rest: objective(eqx.combine(params, rest), (X, y))[0]),
        as_step(lambda params, X, rest: dense(params, X)),
    )


CASES = {
    "`pf_norm`, n=2000": (pf_norm, 7),
    "Training step, d=10, n=m=500, L=2": (training_step, 2),
}


def main():
    jax.config.update("jax_default_matmul_precision", "highest")  # the plain code's too
    print(describe_machine())
    print("| Case | deepkernel | Plain JAX | Ratio | Values differ by |\n|---|---|---|---|---|")
    for name, (build, repeats) in CASES.items():
        (ours, our_memory), (plain, plain_memory) = build()
        fast, slow = median_seconds([ours, plain], repeats)
        difference = abs(ours()[0] / plain()[0] - 1)
        print(
            f"| {name} | {fast * 1e3:,.3f} ms, {our_memory:.0f} MB "
            f"| {slow * 1e3:,.3f} ms, {plain_memory:.0f} MB "
            f"| {slow / fast:.1f}× | {difference:.0e} |"
        )
