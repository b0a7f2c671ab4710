"""Finite groups, against their matrices written out and against augmented data."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import reference
from support.groups import FINITE, generated
from support.reference import assert_close, check_derivatives, normal

import deepkernel as dk
from deepkernel import algebras, gp, kernels, symmetries

SCALAR = reference.rbf(3.0)


def cases(*quick, slow=()):
    marked = [pytest.param(name, marks=pytest.mark.slow) for name in slow]
    return pytest.mark.parametrize("name", [*quick, *marked])


def equivariant(case):
    return kernels.Equivariant(kernels.RBF(3.0), case.symmetry)


@cases("image", "quaternions", slow=["turns"])
def test_the_operator_is_the_sum_over_the_group(name, rng, x64):
    case = FINITE[name]
    X, c = case.samples(rng, 4), normal(rng, 4, *case.grid, 2, is_complex=name == "image")
    dense, flat = reference.gram(case.kernel(SCALAR), X), c.reshape(-1, 2)
    assert np.linalg.eigvalsh(dense)[0] > -1e-12

    @jax.jit
    def ours(X, c):
        gram = equivariant(case).operator(X)
        system, invariant = gram.factor(0.1), kernels.Invariant(kernels.RBF(3.0), case.symmetry)
        parts = gram.dense(), gram.diagonal(), gram.apply(c), system.solve(c)
        return *parts, system.log_determinant(), invariant.gram(X), gram.unwhiten(c, 0.1)

    *results, unwhitened = ours(X, c)
    noisy = dense + 0.1 * np.eye(len(dense))
    expected = [dense, np.diag(dense), (dense @ flat).reshape(c.shape)]
    expected += [np.linalg.solve(noisy, flat).reshape(c.shape), np.linalg.slogdet(noisy)[1]]
    expected += [reference.gram(SCALAR, X, case.augmented(X)).reshape(4, -1, 4).sum(axis=1)]
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-10)
    raw, jitter = np.reshape(unwhitened, flat.shape), 0.1 * np.diag(dense).mean()
    assert_close(raw.conj().T @ (dense @ raw + jitter * raw), flat.conj().T @ flat, 1e-10)


@cases("signal", slow=["channels", "square"])
def test_ridge_equals_scalar_ridge_on_augmented_data(name, rng):
    case = FINITE[name]
    X, Y, new = (case.samples(rng, 5) for _ in range(3))
    inputs, targets = case.augmented(X), case.augmented(Y)
    gram = reference.gram(SCALAR, inputs) + 5 * 1e-6 * np.eye(len(inputs))
    weights = np.linalg.solve(gram, targets.reshape(len(inputs), -1))
    expected = (reference.gram(SCALAR, new, inputs) @ weights).reshape(Y.shape)
    fitted = gp.KernelRidge(equivariant(case), 1e-6).condition(X, Y)
    assert_close(fitted.predict(new), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "centers", "is_complex"),
    [
        ("image", None, False),
        ("reflections", None, False),
        ("signal", 3, True),
        ("square", 3, False),
    ],
)
def test_a_gp_matches_dense_formulas(name, centers, is_complex, rng, x64, path):
    case = FINITE[name]
    X, Y, new = case.samples(rng, 5), case.samples(rng, 5, is_complex), case.samples(rng, 2)
    formula, d, Z = case.kernel(SCALAR), len(case.matrices[0]), X[: centers or 5]
    K, cross, among = (reference.gram(formula, A, Z) for A in (X, new, Z))
    low_rank, y = K @ np.linalg.solve(among, K.T), Y.reshape(5 * d, -1)
    inverse = np.linalg.inv(low_rank + 0.1 * np.eye(5 * d))
    mean = cross @ np.linalg.solve(among, K.T) @ inverse @ y
    lost = np.linalg.inv(among) - np.linalg.inv(among + K.T @ K / 0.1)
    covariance = reference.gram(formula, new) - cross @ lost @ cross.T
    unexplained = np.trace(reference.gram(formula, X) - low_rank) / 0.1
    energy = np.vdot(y, inverse @ y).real + y.shape[1] * (
        unexplained - np.linalg.slogdet(inverse)[1]
    )
    likelihood = -(energy + y.size * np.log(2 * np.pi)) / 2
    blocks = np.einsum("iaib->iab", inverse.reshape(5, d, 5, d))
    left_out = np.linalg.solve(blocks, (inverse @ y).reshape(5, d, -1))

    model = gp.GaussianProcess(equivariant(case), 0.1, centers=centers and Z)
    dk.save(path, model.condition(X, Y))
    posterior = dk.load(path)
    our_mean, variance = posterior.mean_and_variance(new)
    assert_close(our_mean, mean.reshape(new.shape), 1e-8)
    assert_close(variance.reshape(2 * d, -1)[:, -1], np.diag(covariance), 1e-8)
    assert_close(posterior.mean_and_covariance(new)[1], covariance, 1e-8)
    expected = -energy - y.size * np.log(np.pi) if is_complex else likelihood
    assert_close(model.log_marginal_likelihood(X, Y), expected, 1e-8)
    assert_close(model.leave_one_out_residuals(X, Y), left_out.reshape(Y.shape), 1e-8)
    if centers is None:
        draws = posterior.sample(new, 20_000, key=jax.random.key(0)).reshape(20_000, 2 * d, -1)
        assert_close(np.cov(draws[..., 0].T), covariance, 0.05)
        prior = model.sample(new, 20_000, key=jax.random.key(0)).reshape(20_000, -1)
        assert_close(np.cov(prior.T), reference.gram(formula, new), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "centers", "order"), [("channels", None, 2), ("reflections", 3, 1)]
)
def test_hyperparameter_derivatives(name, centers, order, rng, x64):
    case = FINITE[name]
    X, Y = case.samples(rng, 5), case.samples(rng, 5)
    kernel = kernels.Equivariant(kernels.Matern52(), case.symmetry)
    model = gp.GaussianProcess.from_data(X, kernel, num_centers=centers, key=jax.random.key(0))
    check_derivatives(
        lambda m: m.log_marginal_likelihood(X, Y) + m.leave_one_out_error(X, Y), model, rng, order
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_complex", [False, True])
def test_any_invariant_scalar_kernel_serves(is_complex, rng, x64):
    case, by_channel = FINITE["channels"], np.broadcast_to([2.0, 5.0], (5, 2))
    X = case.samples(rng, 3, is_complex)
    scalar = 2.0 * kernels.Laplacian(by_channel) + kernels.RBF(by_channel) * kernels.Linear()

    def formula(x, y):
        product = reference.rbf(by_channel)(x, y) * np.vdot(y, x)
        return 2 * reference.laplacian(by_channel)(x, y) + product

    kernel = kernels.Equivariant(scalar, case.symmetry)
    assert_close(kernel.gram(X), reference.gram(case.kernel(formula), X), 1e-10)


def test_shifted_distances_keep_their_digits_far_from_the_origin(rng):
    case = FINITE["signal"]
    X = (300 * case.samples(rng, 1) + case.samples(rng, 3)).astype(np.float32)
    expected = reference.gram(case.kernel(SCALAR), X.astype(float))
    assert_close(equivariant(case).gram(X), expected, 1e-6)


def test_nothing_forms_the_augmented_gram_matrix():
    kernel = kernels.Equivariant(kernels.RBF(10.0), symmetries.Shifts())
    X, key = jnp.zeros((6, 32, 32)), jax.random.key(0)

    def everything(X):
        results = []
        for centers in (None, X[:3]):
            model = gp.GaussianProcess(kernel, centers=centers)
            posterior = model.condition(X, X)
            results += [model.leave_one_out_error(X, X), posterior.mean_and_variance(X)]
        deep = dk.DeepRKHM.from_data(X, [dk.LayerSpec(kernel)] * 2, key=key)
        return results, posterior.sample(X, key=key), deep.pf_norm(X), deep.layers[1].norm()

    shapes = set(re.findall(r"tensor<([\dx]+)x", jax.jit(everything).lower(X).as_text()))
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) < 1024**2


@cases("square", "quaternions", "reflections")
def test_a_group_algebra_splits_into_irreducible_blocks(name, rng, x64):
    symmetry, matrices = FINITE[name].symmetry, np.array(FINITE[name].matrices)
    algebra = symmetry.algebra()
    a, b = np.einsum("kg,gab->kab", normal(rng, 2, len(matrices)), matrices)

    @jax.jit
    def ours(a, b):
        a, b = algebra.from_matrix(a), algebra.from_matrix(b)
        product = algebra.mul(algebra.adjoint(a), b)
        blocks = [algebra.irreducible_blocks(x) for x in (a, b, product)]
        return algebra.to_matrix(product), algebra.norm(a), blocks

    product, norm, blocks = ours(a, b)
    assert algebra.shape == (np.linalg.matrix_rank(matrices.reshape(len(matrices), -1)),)
    assert_close(product, a.T @ b, 1e-10)
    assert_close(norm, np.linalg.norm(a, 2), 1e-10)
    sizes = {"square": [1, 1, 1, 2], "quaternions": [4], "reflections": [1, 1, 2]}[name]
    assert sorted(map(len, blocks[0])) == sizes
    for left, right, both in zip(*blocks, strict=True):
        assert_close(both, left.T @ right, 1e-9)


def test_a_circulant_matrix_has_its_spectrum_as_blocks(rng):
    a = normal(rng, 5)
    blocks = np.ravel(algebras.Circulant(5).irreducible_blocks(a))
    assert_close(
        np.sort(abs(blocks)), np.sort(scipy.linalg.svdvals(scipy.linalg.circulant(a))), 1e-5
    )


def swap():
    return symmetries.Permutations([[1, 0, 2]])


def on_shifts(scalar, shape=(3, 4)):
    X = np.random.default_rng(0).normal(size=shape)
    return kernels.Equivariant(scalar, symmetries.Shifts()).gram(X)


def ridge(symmetry, X, y):
    kernel = kernels.Equivariant(kernels.RBF(), symmetry)
    return gp.KernelRidge(kernel).condition(np.ones(X), np.ones(y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on_shifts(kernels.RBF([1.0, 2, 3, 4])), "lengthscale would break the symmetry"),
        (lambda: on_shifts(kernels.RBF([1.0, 1])), "lengthscale would break the symmetry"),
        (lambda: on_shifts(2.0 * kernels.Periodic(period=[1.0, 2, 3, 4])), "period would break"),
        (lambda: kernels.Invariant(kernels.RBF([1.0, 2, 2]), swap()), "break the symmetry"),
        (lambda: on_shifts(kernels.RBF().compose(lambda x: x[0])), "breaks the symmetry"),
        (lambda: on_shifts(kernels.RBF(), (3,)), "shift symmetry needs samples"),
        (lambda: on_shifts(kernels.RBF(), (3, 2, 2, 2, 2)), "shift symmetry needs samples"),
        (lambda: ridge(swap(), (2, 4), (2, 4)), "permutes 3 coordinates"),
        (
            lambda: ridge(symmetries.Shifts(), (2, 3, 4), (2, 4, 3)),
            r"y must have shape \(n, 3, 4\)",
        ),
        (lambda: symmetries.Permutations([1, 0]), "list of permutations"),
        (lambda: symmetries.Permutations([[0, 0]]), "list of permutations"),
        (lambda: symmetries.Permutations([[1, 0]], [[1, 2]]), "signs must list"),
        (
            lambda: symmetries.Permutations([np.roll(range(9), 1), [1, 0, *range(2, 9)]]),
            "over 5,040",
        ),
    ],
)
def test_what_breaks_the_symmetry_is_refused(call, message):
    with pytest.raises((ValueError, dk.NumericalError), match=message):
        call()


def test_a_kernel_that_is_not_invariant_is_noticed_among_far_samples(rng):
    weighted = kernels.RBF(2.0).compose(lambda x: x * jnp.arange(1.0, 5.0))
    with pytest.raises(dk.NumericalError, match="breaks the symmetry"):
        gp.KernelRidge.from_data(
            100 * normal(rng, 3, 4), kernels.Equivariant(weighted, symmetries.Shifts())
        )


def test_a_lengthscale_for_each_orbit_is_accepted(rng):
    X, scales = normal(rng, 2, 3), np.array([2.0, 2.0, 0.5])
    scalar, group = reference.rbf(scales), generated([[1, 0, 2]], [1])
    expected = reference.gram(lambda x, y: sum(scalar(x, g @ y) for g in group), X)
    assert_close(kernels.Invariant(kernels.RBF(scales), swap()).gram(X), expected, 1e-5)
