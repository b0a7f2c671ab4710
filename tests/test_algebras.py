import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reference import assert_close, normal, to_matrix

from deepkernel.algebras import Algebra, BlockDiagonal, Circulant, Diagonal, Full

KINDS = [(Full, 3), (Diagonal, 4), (Circulant, 4), (BlockDiagonal, (2, 2, 1, 3))]
ALGEBRAS = [kind(size, dtype=dtype) for kind, size in KINDS for dtype in (float, complex)]
each_algebra = pytest.mark.parametrize(
    "A", ALGEBRAS, ids=lambda A: f"{type(A).__name__}-{A.dtype_name}"
)


@eqx.filter_jit
def operations(A, a, b):
    norms = A.norm(jnp.stack([a, b, A.mul(a, b), A.mul(A.adjoint(a), a)]))
    reversed_product = A.mul(A.adjoint(b), A.adjoint(a))
    return A.to_matrix(jnp.stack([a, A.mul(a, b), A.adjoint(a), reversed_product])), norms


@each_algebra
@given(seed=st.integers(0, 2**31), exponent=st.integers(-6, 6))
def test_operations_match_dense_matrices_and_obey_the_laws(A, tolerance, seed, exponent):
    rng = np.random.default_rng(seed)
    a, b = 10.0**exponent * normal(rng, 2, *A.shape, is_complex=A.is_complex)
    left, right = to_matrix(A, a), to_matrix(A, b)
    matrices, norms = jax.device_get(operations(A, a, b))
    expected = [left, left @ right, left.conj().T, (left @ right).conj().T]
    for matrix, dense in zip(matrices, expected, strict=True):
        assert_close(matrix, dense, tolerance)
    assert_close(norms[0], np.linalg.norm(left, 2), tolerance)
    assert_close(norms[3], norms[0] ** 2, tolerance)
    assert norms[2] <= norms[0] * norms[1] * (1 + tolerance)


@each_algebra
def test_from_matrix_is_the_least_squares_projection(A, rng):
    matrix = normal(rng, A.dim, A.dim, is_complex=A.is_complex)
    units = np.eye(np.prod(A.shape)).reshape(-1, *A.shape)
    basis = np.stack([to_matrix(A, unit).ravel() for unit in units], axis=1)
    expected = np.linalg.lstsq(basis, matrix.ravel())[0].reshape(A.shape)
    assert_close(A.from_matrix(matrix), expected, 1e-6)


def test_storage_is_compact():
    assert [kind(size).shape for kind, size in KINDS] == [(3, 3), (4,), (4,), (18,)]


@each_algebra
def test_norm_has_a_finite_gradient_at_repeated_singular_values(A):
    ties = np.stack([np.eye(A.dim), np.zeros((A.dim, A.dim)), np.ones((A.dim, A.dim))])
    gradient = jax.jit(jax.grad(lambda a: A.norm(a).sum()))(A.from_matrix(ties))
    assert np.isfinite(gradient).all()


def test_norm_does_not_overflow():
    assert_close(Full(2).norm(np.diag([1e30, 2e30])), 2e30, 1e-6)


def test_a_new_algebra_is_one_class():
    class Scalars(Algebra):
        shape = (1,)

        def project(self, matrix):
            return jnp.trace(matrix, axis1=-2, axis2=-1)[..., None] / self.dim

        def embed(self, a):
            return jnp.einsum("...k,ab->...ab", a, jnp.eye(self.dim))

    A = Scalars(3)
    assert_close(A.norm(A.mul(np.array([-2.0]), A.from_matrix(3 * np.eye(3)))), 6.0, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Full(0), "positive integer"),
        (lambda: BlockDiagonal(3), "list the blocks"),
        (lambda: Full(2, dtype=int), "float or complex"),
        (lambda: Full(2).from_matrix(np.eye(3)), r"2×2.*\(3, 3\)"),
        (lambda: Full(2).from_matrix(1j * np.eye(2)), "dtype=complex"),
        (lambda: Full(2, dtype=np.float64).from_matrix(np.eye(2)), "jax_enable_x64"),
        (lambda: BlockDiagonal((1, 2)).norm(np.eye(3)), "from_matrix"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
