"""Each form of a Gram operator, against its dense matrix in NumPy."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import reference
from support.reference import assert_close, check_derivatives, normal
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import kernels


def kernel_and_formula(name):
    if name == "scalar":
        return kernels.RBF(3.0), reference.rbf(3.0)
    return matrix_kernel(name, is_complex=True)


@pytest.mark.parametrize("name", ["scalar", "separable", "product", "polynomial", "sum", "own"])
@pytest.mark.parametrize("noise", [0.3, np.array([0.1, 2.0, 0.5, 0.03])], ids=["shared", "by_row"])
def test_products_solves_determinants_and_whitening(name, noise, x64, rng):
    kernel, formula = kernel_and_formula(name)
    X, new, c = (normal(rng, n, 3, 3, is_complex=True) for n in (4, 2, 4))

    @eqx.filter_jit
    def answers(kernel, X, new, c, noise):
        gram, cross = kernel.operator(X), kernel.operator(new, X)
        system = gram.factor(noise)
        return {
            "product": cross.apply(c),
            "diagonal": gram.diagonal(),
            "solve": system.solve(c),
            "determinant": system.log_determinant(),
            "explained": system.explained(cross, 1),
            "inverse": system.inverse_blocks(),
            "unwhitened": gram.unwhiten(c, 0.01),
        }

    gram, cross = reference.gram(formula, X), reference.gram(formula, new, X)
    d, columns = len(gram) // 4, c.reshape(len(gram), -1)
    inverse = np.linalg.inv(gram + np.diag(np.repeat(np.broadcast_to(noise, 4), d)))
    upper = scipy.linalg.cholesky(gram + 0.01 * np.diag(gram).mean() * np.eye(len(gram)))
    expected = {
        "product": (cross @ columns).reshape(2, 3, 3),
        "diagonal": np.diag(gram),
        "solve": (inverse @ columns).reshape(c.shape),
        "determinant": -np.linalg.slogdet(inverse)[1],
        "explained": (cross @ inverse @ cross.conj().T)[None],
        "inverse": np.einsum("iaib->iab", inverse.reshape(4, d, 4, d)),
        "unwhitened": np.linalg.solve(upper, columns).reshape(c.shape),
    }
    for key, value in answers(kernel, X, new, c, jnp.asarray(noise)).items():
        assert_close(value, expected[key], 1e-8)


@pytest.mark.parametrize("name", ["scalar", "separable"])
def test_two_derivatives_with_a_noise_for_each_row(name, x64, rng):
    X, y = normal(rng, 2, 4, 3, 3)

    def energy(parts):
        kernel, log_noise = parts
        system = kernel.operator(X).factor(jnp.exp(log_noise))
        return (y * system.solve(jnp.asarray(y))).sum().real + system.log_determinant()

    check_derivatives(energy, (kernel_and_formula(name)[0], jnp.asarray(normal(rng, 4))), rng)


def test_a_norm_between_operators_is_that_of_their_matrices(rng):
    (first, f), (second, g) = map(matrix_kernel, ("separable", "product"))
    X = normal(rng, 5, 3, 3)
    expected = reference.pf_norm(reference.gram(f, X), reference.gram(g, X))
    assert_close(dk.pf_norm(first.operator(X), second.operator(X)), expected, 1e-4)


def test_one_row_with_no_noise_costs_a_separable_solve_no_digits(rng):
    X, a, noise = normal(rng, 30, 2), np.array([[2, 0.5], [0.5, 1]]), np.full(30, 0.1)
    noise[7] = 0
    system = kernels.Separable(kernels.RBF(1.0), a).operator(X).factor(noise)
    matrix = np.kron(reference.gram(reference.rbf(), X), a) + np.diag(np.repeat(noise, 2))
    assert_close(system.solve(np.ones((30, 2))).ravel(), np.linalg.solve(matrix, np.ones(60)), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda G: G.factor([0.1, 1.0]), "one number or 8"),
        (lambda G: G.factor(-1), "zero or positive"),
        (lambda G: G.factor(0.1).solve(np.ones((2, 8))), r"starts with \(8,\)"),
        (lambda G: G.unwhiten(np.ones((4, 4)), 1e-3), r"starts with \(8,\)"),
        (lambda G: dk.linalg.Dense(G.dense()[:2]).factor(), "one set of samples"),
    ],
)
def test_bad_input_is_named(call, message, rng):
    with pytest.raises(ValueError, match=message):
        call(kernels.RBF().operator(normal(rng, 8, 2)))
