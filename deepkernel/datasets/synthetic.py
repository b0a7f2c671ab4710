"""The paper's synthetic problems. Only their training rows carry noise."""

import numpy as np

from .dataset import Dataset


def squared_projections(
    train: int = 10, test: int = 1000, dim: int = 10, noise: float = 1e-4, *, seed: int
) -> Dataset:
    """Matrices to autoencode: `(0.1·Pz)²`, entry by entry.

    `P` is standard normal, of shape `(dim², dim)`, and `z ~ N(0, 0.1²I)`.
    """
    rng = np.random.default_rng(seed)
    projection = rng.normal(size=(dim**2, dim))
    latent = 0.1 * rng.normal(size=(train + test, dim))
    X = ((0.1 * latent @ projection.T) ** 2).reshape(-1, dim, dim)
    X[:train] += noise * rng.normal(size=(train, dim, dim))
    return Dataset(X[:train], X[:train], X[train:], X[train:], is_classification=False)


def noisy_squares(
    train: int = 1000, test: int = 1000, dim: int = 10, noise: float = 1e-3, *, seed: int
) -> Dataset:
    """`y = x²` for diagonal matrices `x ~ N(0, 0.1²I)`. Each is given as its diagonal."""
    rng = np.random.default_rng(seed)
    X = 0.1 * rng.normal(size=(train + test, dim))
    y = X**2
    y[:train] += noise * rng.normal(size=(train, dim))
    return Dataset(X[:train], y[:train], X[train:], y[train:], is_classification=False)
