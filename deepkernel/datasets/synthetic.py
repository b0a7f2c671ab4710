"""Synthetic problems. In the paper's two, only the training rows carry noise."""

import math
from typing import Any

import numpy as np

from .dataset import Dataset

_FINE, _MODES, _STEPS = 256, 32, 500
_VISCOSITY, _DURATION = 0.01, 0.5
_BARRIERS = (0.8, 80.0, 0.0), (0.2, 80.0, 0.5), (0.5, 40.0, -0.5)  # height, sharpness, place
_EULER_STEP, _STEPS_PER_FRAME = 1e-4, 100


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


def burgers(train: int = 100, test: int = 200, points: int = 64, *, seed: int) -> Dataset:
    """Periodic fields at the times 0 and 0.5 of `u_t + u u_x = 0.01 u_xx` on the unit circle.

    The start's Fourier coefficient at `k = 2πj`, for `0 < j < 32`, is complex normal with the
    deviation `25/(k² + 25)`. `points` divides 256, and a seed gives the same fields on each grid.
    """
    if points < 1 or _FINE % points:
        raise ValueError(f"points must divide {_FINE}; got {points}.")
    j = np.arange(_FINE // 2 + 1)
    k, step = 2 * np.pi * j, _DURATION / _STEPS
    normals = np.random.default_rng(seed).normal(size=(train + test, len(j), 2)) @ [1, 1j]
    start = _FINE * normals / np.sqrt(2) * 25 / (k**2 + 25) * ((j > 0) & (j < _MODES))
    decay, slope = np.exp(-_VISCOSITY * k**2 * step / 2), -0.5j * step * k * (3 * j < _FINE)

    def advection(u: np.ndarray) -> np.ndarray:
        return slope * np.fft.rfft(np.fft.irfft(u) ** 2)

    u = start
    for _ in range(_STEPS):  # Runge–Kutta, with the diffusion taken exactly
        a = advection(u)
        b = advection(decay * (u + a / 2))
        c = advection(decay * u + b / 2)
        d = advection(decay * (decay * u + c))
        u = decay**2 * (u + a / 6) + decay * (b + c) / 3 + d / 6
    X, y = (np.fft.irfft(field)[:, :: _FINE // points] for field in (start, u))
    return Dataset(X[:train], y[:train], X[train:], y[train:], is_classification=False)


def prinz_potential(x: Any) -> np.ndarray:
    """`V = 4(x⁸ + 0.8e^{−80x²} + 0.2e^{−80(x−0.5)²} + 0.5e^{−40(x+0.5)²})`, with four wells."""
    x = np.asarray(x)
    return 4 * (x**8 + sum(h * np.exp(-s * (x - place) ** 2) for h, s, place in _BARRIERS))


def prinz(frames: int = 20_000, *, seed: int) -> np.ndarray:
    """A trajectory `(frames,)` of `dx = −V′dt + 2dW` in `prinz_potential`, with a frame each 0.01.

    Its slowest modes decay at the rates 4.235, 21.42 and 35.74. The potential is from Prinz et al.,
    J. Chem. Phys. 134, 174105 (2011).
    """
    rng, x, trajectory = np.random.default_rng(seed), 0.0, np.empty(frames)
    for frame in range(frames):
        for kick in rng.normal(0, 2 * _EULER_STEP**0.5, _STEPS_PER_FRAME).tolist():
            force = -8 * x**7
            for height, sharpness, place in _BARRIERS:
                force += (
                    2 * height * sharpness * (x - place) * math.exp(-sharpness * (x - place) ** 2)
                )
            x += 4 * _EULER_STEP * force + kick
        trajectory[frame] = x
    return trajectory
