"""Tasks whose inputs and outputs have a symmetry. `folder` holds water/*.npz and burgers.npz."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepkernel import symmetries

WATER = ("monomer", "dimer", "zundel")


class Task(NamedTuple):
    train: tuple[np.ndarray, np.ndarray]
    validation: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    symmetry: Any
    error: Callable[[Any, np.ndarray], float]


def _task(X, Y, rows, symmetry, error=None):
    def beside_the_mean(predictions, targets):
        baseline = np.linalg.norm(Y[rows[0]].mean(axis=0) - targets)
        return float(np.linalg.norm(np.asarray(predictions) - targets) / baseline)

    return Task(*((X[part], Y[part]) for part in rows), symmetry, error or beside_the_mean)


def water(folder, name):
    with np.load(Path(folder, "water", f"{name}.npz")) as data:
        X, Y = data["positions"], data["alpha"]
    Y = Y - np.trace(Y, axis1=1, axis2=2).mean() / 3 * np.eye(3)
    order = np.random.default_rng(0).permutation(len(X))
    rows = order[:100], order[700:800], order[800:1000]
    return _task(X - X.mean(axis=1, keepdims=True), Y, rows, symmetries.Rotations("matrix"))


def relative_error(predictions, targets):
    """Works on NumPy, JAX and PyTorch arrays, so that every model trains on this one loss."""
    return ((((predictions - targets) ** 2).sum(1) / (targets**2).sum(1)) ** 0.5).mean()


def burgers(folder, n):
    with np.load(Path(folder, "burgers.npz")) as data:
        rows = slice(n), slice(400, 450), slice(500, 700)
        return _task(data["X"], data["Y"], rows, symmetries.Shifts(), relative_error)


def with_reflections(fields):
    """The equation's other symmetry, `u(x) → −u(−x)`."""
    return np.concatenate([fields, -np.roll(fields[:, ::-1], 1, axis=1)])


def square_root():
    b = np.random.default_rng(0).normal(size=(1200, 4, 6))
    values, vectors = np.linalg.eigh(X := b @ b.mT / 6)
    Y = vectors * np.sqrt(values)[:, None] @ vectors.mT
    return _task(X, Y, (slice(100), slice(100, 200), slice(200, None)), symmetries.Conjugation())
