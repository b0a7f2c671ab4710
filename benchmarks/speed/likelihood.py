"""The exact marginal likelihood with its gradient, beside the peers that are installed.

Every library gets an RBF kernel with one lengthscale per input, a variance and a noise.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from deepkernel import gp, kernels

from ..timing import describe_machine, median_seconds

ROWS, INPUTS = 4000, 8
LENGTHSCALE, VARIANCE, NOISE = 2.0, 1.0, 0.1


def differentiated(likelihood, X, y):
    arguments = np.full(INPUTS, LENGTHSCALE), VARIANCE, NOISE, X, y
    function = jax.jit(jax.value_and_grad(likelihood, (0, 1, 2)))
    return partial(function, *(jnp.asarray(value, X.dtype) for value in arguments))


def with_deepkernel(X, y):
    def likelihood(lengthscale, variance, noise, X, y):
        return gp.GaussianProcess(
            kernels.RBF(lengthscale, variance), noise
        ).log_marginal_likelihood(X, y)

    return differentiated(likelihood, X, y)


def with_tinygp(X, y):
    import tinygp

    def likelihood(lengthscale, variance, noise, X, y):
        kernel = variance * tinygp.kernels.ExpSquared()
        return tinygp.GaussianProcess(kernel, X / lengthscale, diag=noise).log_probability(y)

    return differentiated(likelihood, X, y)


def with_gpjax(X, y):
    import gpjax

    def likelihood(lengthscale, variance, noise, X, y):
        kernel = gpjax.kernels.RBF(lengthscale=lengthscale, variance=variance)
        prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
        posterior = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(noise))
        return gpjax.objectives.conjugate_mll(posterior, gpjax.Dataset(X, y[:, None]))

    return differentiated(likelihood, X, y)


def with_gpytorch(X, y):
    import gpytorch
    import torch

    from ..peers.torch_paths import DEVICE

    X, y = torch.as_tensor(X, device=DEVICE), torch.as_tensor(y, device=DEVICE)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=INPUTS)).to(X)
    noise = gpytorch.likelihoods.GaussianLikelihood().to(X)
    kernel.base_kernel.lengthscale, kernel.outputscale, noise.noise = LENGTHSCALE, VARIANCE, NOISE

    def call():
        with gpytorch.settings.max_cholesky_size(ROWS + 1):
            prior = gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), kernel(X))
            value = noise(prior).log_prob(y)
            gradient = torch.autograd.grad(value, [*kernel.parameters(), *noise.parameters()])
        return value.item(), [part.cpu() for part in gradient]

    return call


LIBRARIES = {
    "deepkernel": with_deepkernel,
    "GPyTorch": with_gpytorch,
    "GPJax": with_gpjax,
    "tinygp": with_tinygp,
}


def main():
    jax.config.update("jax_default_matmul_precision", "highest")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, INPUTS))
    y = np.sin(X.sum(axis=1)) + 0.3 * rng.normal(size=ROWS)
    print(describe_machine())
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            calls = {}
            for name, build in LIBRARIES.items():
                try:
                    calls[name] = build(X.astype(dtype), y.astype(dtype))
                except ModuleNotFoundError:
                    print(f"{name} is not installed, and is skipped")
            seconds = median_seconds(list(calls.values()), repeats=3)
            for (name, call), time in zip(calls.items(), seconds, strict=True):
                ratio, value = time / seconds[0], call()[0]
                print(f"{dtype} {name}: {time:.3g} s, {ratio:.2f}× ours, value {value:.3f}")
