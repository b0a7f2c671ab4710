"""Dense float64 NumPy versions of the formulas, and finite differences."""

import equinox as eqx
import jax
import numpy as np
import scipy.linalg

import deepkernel as dk
from deepkernel import algebras


def assert_close(actual, expected, tolerance):
    """The largest error, relative to the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def wide(array):
    return np.asarray(array, np.result_type(array.dtype, np.float64))


def normal(rng, *shape, is_complex=False):
    real = rng.normal(size=shape)
    return real + 1j * rng.normal(size=shape) if is_complex else real


def with_eigenvalues(rng, values, is_complex=False):
    basis, _ = np.linalg.qr(normal(rng, len(values), len(values), is_complex=is_complex))
    return (basis * values) @ basis.conj().T


def rbf(lengthscale=1.0, variance=1.0):
    return lambda x, y: variance * np.exp(-np.sum(np.abs((x - y) / lengthscale) ** 2) / 2)


def laplacian(lengthscale=1.0):
    return lambda x, y: np.exp(-np.sum(np.abs(x - y) / lengthscale))


def gram(kernel, X, Z=None):
    """Scalar or block, entry by entry."""
    return np.block([[kernel(x, z) for z in (X if Z is None else Z)] for x in X])


def pf_norm(gram_in, gram_out, ridge=1e-3):
    def ridged(gram):
        return gram + ridge * np.diag(gram).real.mean() * np.eye(len(gram))

    return np.sqrt(scipy.linalg.eigh(ridged(gram_out), ridged(gram_in), eigvals_only=True)[-1])


def to_matrix(algebra, a):
    match algebra:
        case algebras.Diagonal():
            return np.diag(a)
        case algebras.Circulant():
            return scipy.linalg.circulant(a)
        case algebras.BlockDiagonal(blocks=sizes):
            blocks = np.split(a, np.cumsum(np.square(sizes))[:-1])
            return scipy.linalg.block_diag(*map(np.reshape, blocks, [(s, s) for s in sizes]))
    return a


def perturbed(model, rng, size=0.3):
    """`model` with every trainable array moved off its special starting value."""
    params, rest = dk.partition(model)

    def move(leaf):
        noise = normal(rng, *leaf.shape, is_complex=np.iscomplexobj(leaf))
        return jax.device_put((np.asarray(leaf) + size * noise).astype(leaf.dtype))

    return eqx.combine(jax.tree.map(move, params), rest)


def check_derivatives(function, tree, rng, order=2, tolerance=1e-5):
    """Compare derivatives along a random line with central differences. Needs float64."""
    params, rest = dk.partition(tree)
    direction = jax.tree.map(
        lambda leaf: normal(rng, *leaf.shape, is_complex=np.iscomplexobj(leaf)), params
    )

    def along(t):
        moved = jax.tree.map(lambda leaf, step: leaf + t * step, params, direction)
        return function(eqx.combine(moved, rest))

    @jax.jit
    def derivatives(t):
        if order == 1:
            return jax.value_and_grad(along)(t)
        (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(along), (t,), (1.0,))
        return value, slope, curvature

    step = 1e-6
    below, at, above = (np.array(derivatives(t)) for t in (-step, 0.0, step))
    assert np.all(np.abs(at[1:]) > 1e-9), "a vanishing derivative would check nothing"
    np.testing.assert_allclose(at[1:], (above - below)[:-1] / (2 * step), rtol=tolerance)
