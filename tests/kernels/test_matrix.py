import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.reference import assert_close, check_derivatives, normal
from support.samples import Outer, matrix_kernel

import deepkernel as dk
from deepkernel import algebras, kernels

NAMES = ["identity", "separable", "product", "polynomial", "sum", "own"]


@eqx.filter_jit
def structured(K, X, Z, c):
    operator = K.gram_operator(Z)
    product = operator.mv(c[:, :, 0].ravel())
    return K.gram(X, Z), K.apply(X, Z, c), product, lx.diagonal(operator), K(X[0], Z[1])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_complex", [False, True])
def test_structured_paths_match_the_block_gram(name, is_complex, tolerance, rng):
    K, formula = matrix_kernel(name, is_complex)
    X, Z, c = (normal(rng, n, 3, 3, is_complex=is_complex) for n in (5, 4, 4))
    cross, square = reference.gram(formula, X, Z), reference.gram(formula, Z)
    expected = (
        cross,
        (cross @ c.reshape(12, 3)).reshape(5, 3, 3),
        square @ c[:, :, 0].ravel(),
        np.diag(square),
        formula(X[0], Z[1]),
    )
    for value, dense in zip(structured(K, X, Z, c), expected, strict=True):
        assert_close(value, dense, tolerance)


@pytest.mark.parametrize("name", NAMES)
@given(seed=st.integers(0, 2**31))
def test_block_gram_stays_positive_semidefinite_as_parameters_move(name, seed):
    rng = np.random.default_rng(seed)
    K = reference.perturbed(matrix_kernel(name, True)[0], rng, size=1.0)
    gram = reference.wide(K.gram(normal(rng, 6, 3, 3, is_complex=True)))
    assert_close(gram, gram.conj().T, 1e-5)
    assert np.linalg.eigvalsh(gram)[0] >= -1e-5 * np.abs(gram).max()


@pytest.mark.parametrize("name", ["separable", "product", "polynomial", "sum"])
def test_derivatives_in_matrix_parameters(name, x64, rng):
    X, Z, c = normal(rng, 3, 4, 3, 3)
    check_derivatives(lambda K: jnp.sin(K.apply(X, Z, c)).sum(), matrix_kernel(name)[0], rng)


@pytest.mark.parametrize("name", NAMES)
def test_apply_never_forms_the_block_gram(name):
    X = jax.ShapeDtypeStruct((500, 3, 3), jnp.float32)
    text = jax.jit(lambda K, X: K.apply(X, X, X)).lower(matrix_kernel(name)[0], X).as_text()
    assert "1500x1500" not in text
    assert "500x500x3" not in text
    assert "500x3x500" not in text


def test_a_stays_definite_and_in_its_algebra(rng):
    K = kernels.Separable(kernels.RBF(), a=np.eye(3), algebra=algebras.BlockDiagonal((1, 2)))
    a = np.asarray(reference.perturbed(K, rng, size=1.0).a)
    assert np.linalg.eigvalsh(a)[0] > 0
    assert a[1, 2] != 0
    assert not a[0, 1:].any()


def test_a_frozen_matrix_reads_as_its_value():
    K = kernels.MatrixProduct(
        kernels.Laplacian(dk.frozen(1e3), dk.frozen(1)), a=dk.frozen(np.eye(2))
    )
    assert_close(K.a, np.eye(2), 0)
    assert jax.tree.leaves(dk.partition(K)[0]) == []


def test_vectors_are_diagonal_matrices(rng):
    K, X = matrix_kernel("product")[0], normal(rng, 4, 3)
    assert_close(K.gram(X), K.gram(np.stack(list(map(np.diag, X)))), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: kernels.Separable(k, a=np.ones((2, 2))), "positive definite"),
        (lambda k: kernels.Separable(k, a=[[2, 1], [0, 2]]), "Hermitian"),
        (lambda k: kernels.Separable(k, [[2, 1], [1, 2]], algebras.Diagonal(2)), "lie in"),
        (lambda k: kernels.Separable(k).gram(np.ones((4, 3))), "a= or algebra="),
        (lambda k: kernels.MatrixProduct(k, np.eye(2)).gram(np.ones((4, 3, 3))), "3 rows"),
        (
            lambda k: (Outer() + kernels.Separable(k, np.eye(2))).gram(np.ones((4, 3, 3))),
            "one size",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(kernels.RBF())
