"""The same computations in PyTorch. Each function returns a call that gives value and gradient."""

import jax
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"  # every peer follows JAX


def _leaf(values):
    return torch.tensor(np.array(values), device=DEVICE, requires_grad=True)


def laplacian(weights, X, Z, lengthscale):
    weights, leaves = _leaf(weights).detach(), list(map(_leaf, (X, Z, lengthscale)))

    def call():
        value = (weights * torch.exp(-torch.cdist(*leaves[:2], p=1) / leaves[2])).sum()
        torch.autograd.grad(value, leaves)
        return value.item()

    return call


def training_step(model, X, y):
    """Clipped Adam on whitened Matérn-3/2 layers with skips, from `model`'s parameters."""
    X, y, centers, layers = _leaf(X).detach(), _leaf(y).detach(), _leaf(model.centers), []
    for layer in model.chain:
        kernel = layer.kernel.kernel
        arrays = np.log(kernel.lengthscale), np.log(kernel.variance), layer.weights, layer.skip
        layers.append([None if array is None else _leaf(array) for array in arrays])
    leaves = [centers, *(leaf for layer in layers for leaf in layer if leaf is not None)]
    optimizer, identity = torch.optim.Adam(leaves, 1e-3), torch.eye(len(centers), device=DEVICE)

    def call():
        points = torch.cat([centers, X])
        for log_lengthscale, log_variance, weights, skip in layers:
            scaled = points * (3**0.5 / log_lengthscale.exp())
            r = torch.cdist(scaled, scaled[: len(centers)])
            gram = log_variance.exp() * (1 + r) * torch.exp(-r)
            factor = torch.linalg.cholesky(
                gram[: len(centers)] + 1e-3 * log_variance.exp() * identity
            )
            values = gram @ torch.linalg.solve_triangular(factor.T, weights, upper=True)
            points = values if skip is None else values + points @ skip
        loss = ((points[len(centers) :, 0] - y) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        optimizer.step()
        return loss.item()

    return call
