"""Dynamical systems with known spectra, and reduced-rank regression in dense float64."""

import numpy as np
import scipy.linalg


def linear(rng, matrix, frames):
    """`x ↦ matrix·x` plus the noise that keeps a standard normal, for a normal matrix."""
    matrix = np.atleast_2d(matrix)
    root = scipy.linalg.sqrtm(np.eye(len(matrix)) - matrix @ matrix.T).real
    states = rng.normal(size=(frames, len(matrix)))
    for t in range(1, frames):
        states[t] = matrix @ states[t - 1] + root @ states[t]
    return states


def rotation(modulus, angle):
    return modulus * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def falling(values):
    return values[np.lexsort((-values.imag.round(6), -np.abs(values).round(6)))]


class Regression:
    """On whitened features. `gram` gives the kernel's dense matrix between two sets of samples."""

    def __init__(self, gram, Z, X, Y, rank, ridge, reversible=False, canonical=False):
        own = gram(Z, Z)
        values, axes = np.linalg.eigh(own)
        kept = values > 1e-12 * values[-1]
        self.features = lambda X: gram(X, Z) @ (axes[:, kept] / np.sqrt(values[kept]))
        if reversible:
            X, Y = np.concatenate([X, Y]), np.concatenate([Y, X])
        now, later = (self.features(A) / np.sqrt(len(X)) for A in (X, Y))
        shift = ridge * np.diag(own).real.mean() * np.eye(kept.sum())
        W, V = (np.linalg.inv(scipy.linalg.sqrtm(A.conj().T @ A + shift)) for A in (now, later))
        whitened = W @ now.conj().T @ later
        self.score = (np.linalg.svd(whitened @ V, compute_uv=False)[:rank] ** 2).sum()
        U, self.singular_values, _ = np.linalg.svd(
            whitened @ V if canonical or reversible else whitened
        )
        U = U[:, :rank]
        self.regression = W @ U @ U.conj().T @ W @ now.conj().T / np.sqrt(len(X))
        self.operator = W @ U @ U.conj().T @ whitened
        self.eigenvalues, self.Y = falling(np.linalg.eigvals(self.operator))[:rank], Y

    def predict(self, X, steps, values=None):
        values = self.Y if values is None else values
        baseline = values.mean(axis=0) * (len(self.features(X)) == len(X))  # for a scalar kernel
        weights = self.regression @ (values - baseline).reshape(self.regression.shape[1], -1)
        weights = np.linalg.matrix_power(self.operator, steps - 1) @ weights
        return baseline + (self.features(X) @ weights).reshape(len(X), *values.shape[1:])
