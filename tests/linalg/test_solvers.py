import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support.reference import assert_close, check_derivatives, normal, with_eigenvalues

from deepkernel import linalg
from deepkernel.linalg.basics import large_matmul
from deepkernel.linalg.cholesky import unwhiten, vector_solvers
from deepkernel.linalg.leading import leading_eigenpairs
from deepkernel.sampling import round_keys, shuffled_indices, shuffled_on_host

SPECTRA = {
    "decaying": 0.8 ** np.arange(150),
    "crowded": np.linspace(0.5, 1, 150),
    "barely_apart": np.r_[np.ones(149), 1.01],
    "tied": np.r_[np.linspace(0, 1, 147), 2, 2, 2],
    "rank_one": np.r_[np.zeros(149), 7],
    "huge": 1e25 * 0.8 ** np.arange(150),
    "tiny": 1e-25 * 0.8 ** np.arange(150),
    "identity": np.ones(150),
    "zero": np.zeros(150),
}
value_and_gradient = jax.jit(jax.value_and_grad(linalg.top_eigenvalue))


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("is_complex", [False, True])
def test_lanczos_finds_the_top_eigenvalue_and_a_subgradient(name, is_complex, tolerance, rng):
    matrix, top = with_eigenvalues(rng, SPECTRA[name], is_complex), SPECTRA[name].max()
    value, gradient = value_and_gradient(matrix)
    assert_close(value, top, tolerance)
    assert_close(np.trace(gradient).real, 1.0, tolerance)
    assert_close(np.sum(np.asarray(gradient) * matrix).real, top, tolerance)


@pytest.mark.rounding
def test_lanczos_stays_orthogonal_once_only_rounding_is_left(rng):
    matrices = [with_eigenvalues(rng, SPECTRA["barely_apart"]) for _ in range(30)]
    assert_close([value_and_gradient(matrix)[0] for matrix in matrices], np.full(30, 1.01), 1e-4)


@pytest.mark.parametrize("size", [4, 110])
@pytest.mark.parametrize("is_complex", [False, True])
def test_two_derivatives_of_a_generalized_eigenvalue(size, is_complex, x64, rng):
    def top(factors):
        a, b = (linalg.Hermitian(f @ f.conj().T / size, shift=0.5) for f in factors)
        return linalg.generalized_top_eigenvalue(a, b)

    check_derivatives(top, list(normal(rng, 2, size, size, is_complex=is_complex)), rng)


def test_second_derivatives_agree_in_every_mode_and_inside_a_scan(x64, rng):
    base, direction = with_eigenvalues(rng, [1, 2, 4]), with_eigenvalues(rng, [-1, 0.5, 1])
    values, vectors = np.linalg.eigh(base)
    expected = 2 * np.sum((vectors[:, :2].T @ direction @ vectors[:, 2]) ** 2 / (4 - values[:2]))

    def top(t):
        # The matrix must vary along the scan, or JAX would hoist it out.
        return jax.lax.map(
            lambda s: linalg.top_eigenvalue(base + s * t * direction), jnp.ones(2)
        ).mean()

    for outer in (jax.jacfwd, jax.jacrev):
        for inner in (jax.jacfwd, jax.jacrev):
            assert_close(jax.jit(outer(inner(top)))(0.0), expected, 1e-9)


@pytest.mark.parametrize("matrix", [np.eye(3), np.zeros((3, 3)), np.ones((3, 3))])
def test_second_derivative_is_finite_at_ties(matrix):
    assert np.abs(jax.jit(jax.hessian(linalg.top_eigenvalue))(matrix)).max() < 10


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1.0, 1e12])
@pytest.mark.rounding
def test_a_singular_gram_has_a_cholesky_factor(scale):
    inverse = unwhiten(jnp.full((300, 300), scale), jnp.eye(300), 0.0)
    factor = np.linalg.inv(np.asarray(inverse, float)).T
    jitter = 4 * 308 * 2.0**-23 * (scale or 1)
    assert_close(factor @ factor.T, scale + jitter * np.eye(300), 2e-5)


@pytest.mark.parametrize("shape", [(300, 200, 80), (300, 80, 200), (3, 4, 5)])
def test_large_products_have_the_plain_gradient(shape, x64, rng):
    n, m, k = shape
    left, right, weights = (rng.normal(size=size) for size in ((n, m), (m, k), (n, k)))
    gradient = jax.grad(lambda *pair: (weights * large_matmul(*pair)).sum(), (0, 1))
    by_left, by_right = jax.jit(gradient)(left, right)
    assert_close(by_left, weights @ right.T, 1e-12)
    assert_close(by_right, left.T @ weights, 1e-12)


def test_blocked_solves_match_numpy(x64, rng):
    factor = np.linalg.cholesky(with_eigenvalues(rng, np.linspace(1, 9, 803), is_complex=True))
    rhs = normal(rng, 803, is_complex=True)
    lower, upper = jax.jit(lambda L, b: [solve(b) for solve in vector_solvers(L)])(factor, rhs)
    assert_close(lower, np.linalg.solve(factor, rhs), 1e-12)
    assert_close(upper, np.linalg.solve(factor.conj().T, rhs), 1e-12)


@pytest.mark.parametrize("is_complex", [False, True])
def test_whitening_by_blocks_has_two_derivatives(is_complex, x64, rng):
    root, weights, probe = (normal(rng, 390, k, is_complex=is_complex) for k in (30, 2, 2))

    def total(arguments):
        root, weights = arguments
        return (probe * unwhiten(root @ root.conj().T, weights, 0.1)).real.sum()

    check_derivatives(total, (root, weights), rng)


@pytest.mark.parametrize("size", [1, 2, 17, 1000])
def test_shuffle_is_a_permutation_that_can_be_read_in_pieces(size):
    order = shuffled_indices(jax.random.key(0), size, size)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    tail = shuffled_indices(jax.random.key(0), size, size - size // 2, size // 2)
    np.testing.assert_array_equal(tail, order[size // 2 :])
    keys = np.stack([round_keys(jax.random.key(seed)) for seed in (1, 0)])
    on_host = shuffled_on_host(keys, size, np.tile(np.arange(size), (2, 1)))
    np.testing.assert_array_equal(on_host[1], order)


@pytest.mark.parametrize("size", [5, 20])
def test_shuffle_draws_pairs_uniformly(size):
    keys = jax.random.split(jax.random.key(0), 20_000)
    first, second = np.asarray(jax.vmap(lambda key: shuffled_indices(key, size, 2))(keys)).T
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    assert stats.chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > 1e-4


@pytest.mark.parametrize("decay", [0.7, 0.9999])  # the second is too slow to iterate
def test_leading_eigenpairs(decay, rng, tolerance):
    matrix = with_eigenvalues(rng, decay ** np.arange(130))
    values, vectors = jax.jit(leading_eigenpairs, static_argnums=1)(jnp.asarray(matrix), 3)
    assert_close(values, decay ** np.arange(3), tolerance / 10)
    assert_close(matrix @ np.asarray(vectors), np.asarray(vectors) * np.asarray(values), tolerance)
    assert_close(vectors.T @ vectors, np.eye(3), tolerance)


@pytest.mark.slow
def test_derivatives_of_leading_eigenpairs(rng, x64):
    matrix, probe = with_eigenvalues(rng, 0.7 ** np.arange(130)), rng.normal(size=(130, 3))

    def value(change):
        values, vectors = leading_eigenpairs(matrix + (change + change.T) / 100, 3)
        return (values * (probe * vectors).sum(axis=0) ** 2).sum()

    check_derivatives(value, jnp.zeros((130, 130)), rng)


def test_the_zero_matrix_has_finite_derivatives():
    _, slopes = jax.jvp(
        lambda m: leading_eigenpairs(m, 2), (jnp.zeros((3, 3)),), (jnp.ones((3, 3)),)
    )
    assert all(np.isfinite(slope).all() for slope in slopes)
