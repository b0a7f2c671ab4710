"""Symmetries with their matrices written out, and data that they act on."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from deepkernel import symmetries

from .reference import normal


class Finite(NamedTuple):
    symmetry: Any
    grid: tuple[int, ...]
    channels: tuple[int, ...]
    matrices: list[np.ndarray]

    def samples(self, rng, count, is_complex=False):
        return normal(rng, count, *self.grid, *self.channels, is_complex=is_complex)

    def moved(self, matrix, X):
        return (matrix @ X.reshape(len(X), len(matrix), -1)).reshape(X.shape)

    def augmented(self, X):
        return np.concatenate([self.moved(matrix, X) for matrix in self.matrices])

    def kernel(self, scalar):
        return lambda x, y: sum(scalar(x, self.moved(g, y[None])[0]) * g for g in self.matrices)


def shift_matrices(*grid):
    basis = np.eye(np.prod(grid)).reshape(*grid, -1)
    steps = itertools.product(*map(range, grid))
    return [np.roll(basis, g, range(len(grid))).reshape(basis.shape[-1], -1) for g in steps]


def generated(generators, signs):
    pairs = zip(generators, signs, strict=True)
    first = [np.reshape(sign, (-1, 1)) * np.eye(len(order))[order] for order, sign in pairs]
    found = [np.eye(len(first[0]))]
    for matrix in found:
        for product in (g @ matrix for g in first):
            if not any((product == other).all() for other in found):
                found.append(product)
    return found


def permutations(generators, signs, grid, channels=()):
    symmetry = symmetries.Permutations(generators, signs)
    return Finite(symmetry, grid, channels, generated(generators, signs))


SQUARE = np.arange(9).reshape(3, 3)
FINITE = {
    "signal": Finite(symmetries.Shifts(), (6,), (), shift_matrices(6)),
    "channels": Finite(symmetries.Shifts(1), (5,), (2,), shift_matrices(5)),
    "image": Finite(symmetries.Shifts(), (2, 4), (2,), shift_matrices(2, 4)),
    "reflections": permutations([[1, 2, 3, 0], [0, 3, 2, 1]], [1, -1], (4,), (2,)),
    "turns": permutations([np.rot90(SQUARE).ravel()], [1], (3, 3)),  # of complex type, in copies
    "square": permutations([np.rot90(SQUARE).ravel(), SQUARE.T.ravel()], [1, 1], (3, 3)),
    "quaternions": permutations(
        [[1, 0, 3, 2], [2, 3, 0, 1]], [[-1, 1, -1, 1], [-1, 1, 1, -1]], (4,)
    ),
}


class Continuous(NamedTuple):
    symmetry: Any
    X: np.ndarray
    on_inputs: Any
    on_outputs: Any


def continuous(name, rng, count=12):
    """`name` is one of Rotations' outputs, or a kind of matrix."""
    is_complex = "complex" in name
    u = (stats.unitary_group if is_complex else stats.ortho_group).rvs(3, random_state=1)

    def conjugated(X):
        return u @ X @ u.conj().T

    if name in ("matrix", "vector", "points"):
        on_outputs = conjugated if name == "matrix" else lambda Y: Y @ u.T
        X = normal(rng, count, 4, 3)
        return Continuous(symmetries.Rotations(name), X, lambda X: X @ u.T + 0.7, on_outputs)
    X = normal(rng, count, 3, 3, is_complex=is_complex)
    X = X + X.conj().mT if "hermitian" in name else X
    return Continuous(symmetries.Conjugation(), X, conjugated, conjugated)
