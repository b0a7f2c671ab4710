"""Dynamical systems, and scores that treat every method's features alike."""

import functools
from pathlib import Path

import numpy as np

from deepkernel import datasets

PRINZ_RATES, PRINZ_LAG = np.array([4.235, 21.42, 35.74]), 0.01


@functools.cache
def prinz(seed, frames=20_000, hidden=False):
    """`hidden` adds nine coordinates of white noise with the same spread, and rotates all ten."""
    x, rng = datasets.prinz(frames, seed=seed)[:, None], np.random.default_rng([seed, 1])
    if not hidden:
        return x
    rotation = np.linalg.qr(rng.normal(size=(10, 10)))[0]
    return np.hstack([x, x.std() * rng.normal(size=(frames, 9))]) @ rotation


def alanine(folder):
    """The 45 distances between heavy atoms in ångström, and the two dihedrals, by trajectory."""
    with np.load(Path(folder, "alanine_dipeptide.npz")) as data:
        atoms, dihedrals = data["heavy_atoms_milliangstrom"] / 1000, data["dihedrals"]
    first, second = np.triu_indices(atoms.shape[2], 1)
    return np.linalg.norm(atoms[:, :, first] - atoms[:, :, second], axis=-1), dihedrals


def _orthonormal(features):
    features = np.asarray(features, float)
    axes, sizes, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    return axes[:, sizes > 1e-6 * sizes[0]]


def vamp_score(now, later, rank=4):
    """VAMP-2 of the features and the constant."""
    correlations = np.linalg.svd(_orthonormal(now).T @ _orthonormal(later), compute_uv=False)
    return 1 + (correlations[: rank - 1] ** 2).sum()


def timescales(now, later, lag):
    """Of the least-squares operator on the features and the constant, less the constant's."""
    now, later = (np.column_stack([np.ones(len(x)), x]) for x in (now, later))
    values = np.linalg.eigvals(np.linalg.lstsq(now, later)[0])
    return -lag / np.log(np.sort(np.abs(values))[-2::-1])
