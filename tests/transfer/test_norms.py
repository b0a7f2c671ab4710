import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as sk
from support import reference
from support.reference import assert_close, check_derivatives, normal, with_eigenvalues
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import kernels, linalg
from deepkernel.linalg import eigen, eigensolve
from deepkernel.transfer.norms import pf_norm_between


def norm_between(K_in, X, K_out, Y):
    return pf_norm_between(K_in._reduced().operator(X), K_out._reduced().operator(Y))


def chain_of_grams(rng, n):
    X = normal(rng, n, 3)
    Y = np.tanh(X @ normal(rng, 3, 3))
    return [sk.RBF()(points) for points in (X, Y, np.sin(2 * Y))]


@pytest.mark.parametrize("n", [20, 200])
@given(seed=st.integers(0, 2**31), scale=st.floats(1e-3, 1e3))
def test_laws(n, seed, scale):
    rng = np.random.default_rng(seed)
    first, second, third = chain_of_grams(rng, n)
    order = np.ix_(*[rng.permutation(n)] * 2)
    norm = dk.pf_norm(first, third)
    assert_close(norm, reference.pf_norm(first, third), 1e-3)
    assert_close(dk.pf_norm(first, first), 1.0, 1e-6)
    assert_close(dk.pf_norm(first, scale * third), scale**0.5 * norm, 1e-3)
    assert_close(dk.pf_norm(first[order], third[order]), norm, 1e-3)
    assert norm <= dk.pf_norm(first, second) * dk.pf_norm(second, third) * 1.001


def test_no_ridge_gives_the_exact_norm_which_bounds_the_ridged_one(x64, rng):
    first, _, third = chain_of_grams(rng, 30)
    exact = dk.pf_norm(first, third, ridge=0)
    assert_close(exact, reference.pf_norm(first, third, 0), 1e-9)
    assert dk.pf_norm(first, third, 1e-1) < dk.pf_norm(first, third, 1e-3) < exact


@pytest.mark.rounding
def test_float32_is_within_a_thousandth_at_two_thousand_samples(rng):
    X = normal(rng, 2000, 3)
    Y = np.tanh(X @ normal(rng, 3, 3))
    expected = reference.pf_norm(sk.RBF(2.0)(X), sk.RBF()(Y))
    assert_close(dk.pf_norm(kernels.RBF(2.0).gram(X), kernels.RBF().gram(Y)), expected, 1e-3)


@pytest.mark.parametrize("n", [20, 200])
def test_gradient_is_finite_where_the_grams_are_equal(n, rng):
    gram = chain_of_grams(rng, n)[0]
    gradients = jax.jit(jax.grad(dk.pf_norm, (0, 1)))(gram, gram)
    assert np.isfinite(gradients).all()
    assert_close(np.sum(np.asarray(gradients[1]) * gram), 0.5, 1e-2)  # the norm scales by √s


@pytest.mark.rounding
def test_float32_is_right_or_an_error(rng):
    X = 0.1 * normal(rng, 200, 10)
    outcomes = set()
    for k, formula in [
        (kernels.Laplacian(1e3), reference.laplacian(1e3)),
        (kernels.RBF(1.0), reference.rbf(1.0)),
    ]:
        grams = [reference.gram(formula, points) for points in (X, 30 * X**2)]
        for ridge in (0.0, 1e-7, 1e-6, 1e-5, 3e-5, 1e-4, 1e-3):
            try:
                norm = dk.pf_norm(k.gram(X), k.gram(30 * X**2), ridge)
            except dk.NumericalError:
                outcomes.add("error")
            else:
                outcomes.add("number")
                assert_close(norm, reference.pf_norm(*grams, ridge), 1e-2)
    assert outcomes == {"error", "number"}


def test_an_unresolved_norm_is_nan_under_jit_and_an_error_outside():
    singular, identity = np.ones((5, 5)), np.eye(5)
    value, gradient = jax.jit(jax.value_and_grad(dk.pf_norm))(singular, identity, 0.0)
    assert np.isnan(value)
    assert np.isnan(gradient).all()
    for call in (dk.pf_norm, jax.grad(dk.pf_norm)):
        with pytest.raises(dk.NumericalError, match="Raise ridge"):
            call(singular, identity, 0.0)


def test_any_lineax_operator_serves(rng):
    first, second, _ = chain_of_grams(rng, 20)
    norm = dk.pf_norm(lx.MatrixLinearOperator(jnp.asarray(first)), second)
    assert_close(norm, reference.pf_norm(first, second), 1e-4)


@pytest.mark.parametrize(
    ("first", "second", "is_complex"),
    [
        ("product", "product", False),
        ("identity", "polynomial", True),
        ("sum", "separable", True),
        ("polynomial", "own", False),
    ],
)
def test_norm_between_algebra_valued_kernels(first, second, is_complex, tolerance, rng):
    (K_in, f), (K_out, g) = matrix_kernel(first, is_complex), matrix_kernel(second, is_complex)
    X, Y = jnp.asarray(normal(rng, 2, 40, 3, 3, is_complex=is_complex))
    grams = reference.gram(f, reference.wide(X)), reference.gram(g, reference.wide(Y))
    norm = jax.jit(norm_between)(K_in, X, K_out, Y)
    assert_close(norm, reference.pf_norm(*grams), 10 * tolerance)


def test_separable_kernels_need_only_scalar_grams(rng):
    X, Y = jnp.asarray(normal(rng, 12, 3)), jnp.asarray(normal(rng, 12, 5))
    scalar = reference.pf_norm(sk.RBF()(X), sk.RBF()(Y))
    a, b = with_eigenvalues(rng, [0.5, 3]), with_eigenvalues(rng, [2, 5])
    generalized = scipy.linalg.eigh(b, a, eigvals_only=True)[-1]
    for a_in, a_out, factor in [
        (a, b, generalized),
        (None, b, 5),
        (a, None, 2),
        (a, 4 * np.eye(3), 8),
    ]:
        K_in, K_out = (kernels.Separable(kernels.RBF(), a=m) for m in (a_in, a_out))
        assert_close(norm_between(K_in, X, K_out, Y), scalar * factor**0.5, 1e-4)


@pytest.fixture
def matrix_free(monkeypatch):
    for module in (eigen, eigensolve):
        monkeypatch.setattr(module, "FACTOR_LIMIT", 50)
    monkeypatch.setattr(linalg.Hermitian, "dense", None)


def test_large_operators_use_conjugate_gradients(matrix_free, tolerance, rng):
    K, formula = matrix_kernel("product")
    X, Y = normal(rng, 2, 37, 3, 3)
    expected = reference.pf_norm(reference.gram(formula, X), reference.gram(formula, Y))
    assert_close(dk.pf_norm(K.gram_operator(X), K.gram_operator(Y)), expected, 10 * tolerance)


def test_two_derivatives_without_a_dense_matrix(matrix_free, x64, rng):
    def norm(arguments):
        K, X, Y = arguments
        return dk.pf_norm(K.gram_operator(X), K.gram_operator(Y))

    check_derivatives(
        norm, (matrix_kernel("product")[0], *normal(rng, 2, 35, 3, 3)), rng, tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(2), np.eye(3)), "2 rows and gram_out 3"),
        ((np.ones((2, 3)), np.eye(2)), "square"),
        ((np.eye(2), np.tril(np.ones((2, 2)))), "not Hermitian"),
        ((np.eye(2), -np.eye(2)), "negative diagonal"),
        ((np.eye(2), np.eye(2), -1.0), "ridge"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        dk.pf_norm(*arguments)


@pytest.mark.parametrize("radius", [1.3, 7.0])
@pytest.mark.rounding
def test_clustered_inputs_near_the_limit_of_float32(radius, rng):
    centers = normal(rng, 6, 4)
    centers *= radius / np.linalg.norm(centers, axis=1, keepdims=True)
    X = (np.repeat(np.r_[centers, -centers], 10, 0) + 0.02 * normal(rng, 120, 4)).astype("f")
    expected = reference.pf_norm(sk.RBF()(X.astype(float)), sk.RBF(0.1)(X.astype(float)), 2e-5)
    assert_close(dk.pf_norm(kernels.RBF().gram(X), kernels.RBF(0.1).gram(X), 2e-5), expected, 1e-2)
