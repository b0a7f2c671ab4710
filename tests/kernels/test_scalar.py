import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as sk
from support import reference
from support.reference import assert_close, check_derivatives, normal

import deepkernel as dk
from deepkernel import kernels

SCALES = np.array([0.7, 1.3, 2.0])


def pairwise(function):
    return lambda X, Z: reference.gram(function, X, Z)


def periodic(x, y):
    return np.exp(-2 * np.sum(np.sin(np.pi * (x - y) / 1.7) ** 2 / SCALES**2))


# Built inside each test, in that test's precision.
CASES = {
    "rbf": (lambda: kernels.RBF(SCALES, 2.0), 2.0 * sk.RBF(SCALES)),
    "matern12": (lambda: kernels.Matern12(SCALES), sk.Matern(SCALES, nu=0.5)),
    "matern32": (lambda: kernels.Matern32(SCALES), sk.Matern(SCALES, nu=1.5)),
    "matern52": (lambda: kernels.Matern52(0.7, 2.0), 2.0 * sk.Matern(0.7, nu=2.5)),
    "rational": (lambda: kernels.RationalQuadratic(0.7, alpha=3), sk.RationalQuadratic(0.7, 3)),
    "laplacian": (lambda: kernels.Laplacian(SCALES), pairwise(reference.laplacian(SCALES))),
    "periodic": (lambda: kernels.Periodic(SCALES, period=1.7), pairwise(periodic)),
    "linear": (lambda: kernels.Linear(SCALES), lambda X, Z: X / SCALES**2 @ Z.T),
    "polynomial": (lambda: kernels.Polynomial(3, offset=0.5), lambda X, Z: (X @ Z.T + 0.5) ** 3),
    "combined": (
        lambda: np.float64(3) * kernels.RBF() * kernels.Matern32() + kernels.Linear() * 0.5,
        3.0 * sk.RBF() * sk.Matern(nu=1.5) + 0.5 * sk.DotProduct(0),
    ),
    "composed": (
        lambda: kernels.RBF().compose(jnp.sin),
        lambda X, Z: sk.RBF()(*map(np.sin, (X, Z))),
    ),
}
STATIONARY = ["rbf", "matern12", "matern32", "matern52", "rational", "laplacian"]


@pytest.mark.parametrize("name", CASES)
def test_values_match_an_independent_formula(name, tolerance, rng):
    build, expected = CASES[name]
    k, X, Z = build(), normal(rng, 7, 3), normal(rng, 5, 3)
    values = jax.jit(lambda k, X, Z: (k.gram(X, Z), k.gram(X), k.diag(X), k(X[0], Z[1])))(k, X, Z)
    dense = expected(X, Z), expected(X, X), np.diag(expected(X, X)), expected(X, Z)[0, 1]
    for value, target in zip(values, dense, strict=True):
        assert_close(value, target, tolerance / 10)


@pytest.mark.parametrize("name", CASES)
@given(seed=st.integers(0, 2**31), spread=st.sampled_from([0.01, 1.0, 30.0]))
def test_gram_is_positive_semidefinite(name, seed, spread):
    X = spread * normal(np.random.default_rng(seed), 40, 3)
    eigenvalues = np.linalg.eigvalsh(reference.wide(CASES[name][0]().gram(X)))
    assert eigenvalues[0] >= -1e-6 * eigenvalues[-1]


@pytest.mark.parametrize("name", CASES)
def test_derivatives_in_inputs_and_hyperparameters(name, x64, rng):
    weights = normal(rng, 6, 6)

    def total(arguments):
        k, X, Z = arguments
        return (weights * (k.gram(X) + k.gram(X, Z))).sum()

    check_derivatives(total, (CASES[name][0](), *normal(rng, 2, 6, 3)), rng)


@pytest.mark.parametrize("kind", [kernels.RBF, kernels.Laplacian])
@pytest.mark.parametrize("is_complex", [False, True])
def test_tiled_differences_and_their_derivatives(kind, is_complex, x64, rng):
    X = normal(rng, 70, 9, is_complex=is_complex)
    X[::2] += 100  # beyond the matmul form, and too many rows for one tile
    formula = reference.rbf(3.0) if kind is kernels.RBF else reference.laplacian(3.0)
    assert_close(kind(3.0).gram(X), reference.gram(formula, X), 1e-12)
    check_derivatives(
        lambda a: (a[0].gram(a[1]) * a[0].gram(a[1], X)).sum(), (kind(3.0), X + 0.1), rng
    )


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.rounding
def test_gradient_vanishes_at_coincident_points(name, rng):
    k, X = CASES[name][0](), normal(rng, 4, 3)
    gradient = jax.jit(jax.grad(lambda Z: jnp.trace(k.gram(X, Z))))(X)
    np.testing.assert_allclose(gradient, 0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "curvature"),
    [
        (kernels.Matern52, -5 / 3),
        (kernels.Matern32, -3),
        (kernels.RBF, -1),
        (kernels.RationalQuadratic, -1),
    ],
)
@pytest.mark.rounding
def test_second_derivative_at_zero_distance(kind, curvature, rng):
    assert_close(jax.jit(jax.grad(jax.grad(lambda x: kind()(x, 0.0))))(0.0), curvature, 1e-6)

    def in_a_scan(x):
        return jax.lax.map(lambda y: kind()(x, y), jnp.zeros(2)).mean()

    assert_close(jax.jit(jax.hessian(in_a_scan))(0.0), curvature, 1e-6)
    Z = normal(rng, 4, 3)
    hessian = jax.jit(jax.hessian(lambda x: kind().gram(x[None], Z)[0, 0]))(Z[0])
    assert_close(hessian, curvature * np.eye(3), 1e-2 if kind is kernels.Matern32 else 1e-5)


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.rounding
def test_float32_is_accurate_far_from_the_origin(name, rng):
    build, expected = CASES[name]
    for offsets in (500.0, rng.choice([-1e4, 0, 1e4], size=(40, 1))):
        X = (offsets + normal(rng, 40, 3)).astype(np.float32)
        assert_close(build().gram(X), expected(reference.wide(X), reference.wide(X)), 1e-5)


@pytest.mark.parametrize("offset", [0.0, 6.0, 55.0, 1e4])
@pytest.mark.rounding
def test_float32_gradients_are_accurate_at_any_spread(offset, rng):
    X = (offset * rng.choice([-1, 0, 1], size=(200, 1)) / 2 + normal(rng, 200, 3)).astype("f")
    weights, scales = normal(rng, 200, 200), np.array([1.0, 2.0, 4.0])
    steps = (reference.wide(X)[:, None] - reference.wide(X)[None]) / scales
    weighted = (weights * np.exp(-(steps**2).sum(axis=2) / 2))[..., None]

    def total(X, scales):
        return (weights * kernels.RBF(scales).gram(X)).sum()

    slopes, by_scale = jax.jit(jax.grad(total, (0, 1)))(X, scales)
    assert_close(by_scale, (weighted * steps**2).sum(axis=(0, 1)) / scales, 1e-4)
    pulls = weighted * steps / scales
    assert_close(slopes, pulls.sum(axis=0) - pulls.sum(axis=1), 1e-5 + offset * 2.0**-22)


def test_the_unrolled_l1_gradient_matches_the_closed_form(rng):
    X, Z, weights = normal(rng, 150, 35), normal(rng, 70, 35), normal(rng, 150, 70)
    steps = X[:, None] - Z[None]
    pulls = (weights * np.exp(-abs(steps).sum(axis=2) / 35))[..., None] * np.sign(steps) / 35
    total = jax.grad(lambda X, Z: (weights * kernels.Laplacian(35.0).gram(X, Z)).sum(), (0, 1))
    by_X, by_Z = jax.jit(total)(X, Z)
    assert_close(by_X, -pulls.sum(axis=1), 1e-5)
    assert_close(by_Z, pulls.sum(axis=0), 1e-5)


@pytest.mark.rounding
def test_a_square_gram_is_accurate_to_its_last_digits(rng):
    X = (np.repeat(normal(rng, 10, 16), 10, axis=0) + 1e-2 * normal(rng, 100, 16)).astype("f")
    assert_close(kernels.RBF().gram(X), sk.RBF()(reference.wide(X)), 3e-7)


def test_samples_of_any_shape_and_integer_type(rng):
    images = rng.integers(0, 256, (5, 4, 4), dtype=np.uint8)
    expected = reference.gram(reference.laplacian(900.0), images.astype(float))
    assert_close(kernels.Laplacian(np.full((4, 4), 900)).gram(images), expected, 1e-6)
    assert_close(kernels.RBF().gram([0, 1]), [[1, np.exp(-0.5)], [np.exp(-0.5), 1]], 1e-6)


def test_l1_gradient_holds_no_array_of_all_differences():
    X = jax.ShapeDtypeStruct((1000, 100), jnp.float32)
    gradient = jax.jit(jax.grad(lambda k, X, Z: k.gram(X, Z).sum(), (0, 1, 2)))
    memory = gradient.lower(kernels.Laplacian(), X, X).compile().memory_analysis()
    limit = 32e6 if jax.default_backend() == "cpu" else 380e6
    assert memory.temp_size_in_bytes < limit


def test_every_matmul_asks_for_full_precision():
    k = kernels.RBF() + kernels.Laplacian() + kernels.Linear()
    text = jax.jit(jax.grad(lambda X: k.gram(X).sum())).lower(jnp.ones((5, 3))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


class Cauchy(kernels.Kernel):
    width: jax.Array

    def evaluate(self, x, y):
        return 1 / (1 + jnp.sum((x - y) ** 2) / self.width**2)


def test_a_users_kernel_needs_one_method(rng):
    X = normal(rng, 5, 2)
    expected = sk.RationalQuadratic(2**0.5, 1.0)(X)
    for width in (2.0, dk.positive(2.0), dk.frozen(2.0)):
        assert_close((Cauchy(width) + kernels.RBF()).gram(X), expected + sk.RBF()(X), 1e-6)
    for width in (2.0, 2):
        assert eqx.filter_grad(lambda k: k.gram(X).sum())(Cauchy(width)).width > 0
    assert Cauchy([1.0, 2.0]).width.shape == (2,)


def test_a_composed_module_trains_with_the_kernel(x64, rng):
    network = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    k, X = kernels.RBF().compose(network), normal(rng, 5, 3)
    assert_close(k.gram(X), sk.RBF()(np.asarray(jax.vmap(network)(X))), 1e-12)
    assert len(jax.tree.leaves(dk.partition(k)[0])) == 6
    check_derivatives(lambda k: k.gram(X).sum(), k, rng, order=1)


def test_constructors_and_replace_take_tracers(rng):
    X = normal(rng, 5, 3)
    slope = sk.RBF(0.7)(X, eval_gradient=True)[1].sum() / 0.7
    assert_close(jax.grad(lambda scale: kernels.RBF(scale).gram(X).sum())(0.7), slope, 1e-5)

    def total(scale):
        return dk.replace(kernels.RBF(), lambda k: k.lengthscale, scale).gram(X).sum()

    assert_close(jax.jit(jax.vmap(jax.grad(total)))(jnp.full(2, 0.7)), [slope, slope], 1e-5)


def test_replace_pairs_several_parts_with_their_values():
    k = dk.replace(kernels.RBF(), lambda k: (k.lengthscale, k.variance), (0.5, 2.0))
    assert_close([k.lengthscale, k.variance], [0.5, 2.0], 1e-6)


def test_wrappers_nest_in_either_order():
    k = kernels.RBF(dk.frozen(dk.positive(0.5)), dk.positive(dk.frozen(2.0)))
    assert jax.tree.leaves(dk.partition(k)[0]) == []


def test_a_few_close_values_are_not_taken_for_timestamps():
    assert_close(kernels.RBF()([1.0, 2.0], [1 + 1e-8, 3.0]), np.exp(-0.5), 1e-6)


def test_replace_keeps_the_constraint_and_the_freeze():
    k = dk.replace(kernels.RBF(dk.frozen(2.0)), lambda k: k.lengthscale, 0.9)
    assert_close(k.lengthscale, 0.9, 1e-6)
    assert len(jax.tree.leaves(dk.partition(k)[0])) == 1
    with pytest.raises(ValueError, match="variance must be positive"):
        dk.replace(k, lambda k: k.variance, -1.0)


@pytest.mark.parametrize("name", [*STATIONARY, "periodic"])
@pytest.mark.parametrize("step", [-1e9, 1e9])
def test_hyperparameters_stay_in_range_under_any_step(name, step, rng):
    k = CASES[name][0]()
    k = optax.apply_updates(k, jax.tree.map(lambda leaf: jnp.full_like(leaf, step), k))
    assert np.all((k.lengthscale > 0) & (k.variance > 0))
    assert np.isfinite(k.gram(1e3 * normal(rng, 40, 3))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.RBF(-1.0), "lengthscale must be positive"),
        (lambda: -1.0 * kernels.RBF(), "scale must be positive"),
        (lambda: kernels.RBF(variance=[1, 2]), "one number"),
        (lambda: kernels.RBF([1, 2]).gram(np.ones((4, 3))), r"\(2,\).*\(3,\)"),
        (lambda: kernels.RBF().gram(np.ones((4, 3)), np.ones((4, 1))), r"\(3,\) and \(1,\)"),
        (lambda: dk.replace(kernels.RBF(), lambda k: k.variance, [1, 2]), "one number"),
        (lambda: kernels.RBF()(1.7e9, 1.7e9 + 1), "Subtract the column's mean"),
        (lambda: kernels.RBF().gram(1.7e9 + 120 * np.arange(50.0)), "Subtract the column's mean"),
        (lambda: kernels.RBF().gram([0.0, np.nan]), "row 1"),
        (lambda: kernels.RBF().gram([0.0, 1e300]), "float32.*row 1"),
        (lambda: kernels.RBF().gram(1.7e9 + np.arange(600.0)), "Subtract the column's mean"),
        (lambda: kernels.RBF().gram(1_700_000_000 + np.arange(600)), "Subtract the column's mean"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_integer_timestamps_are_refused_or_nan():
    kernel, seconds = kernels.RBF(5.0), 1_700_000_000 + jnp.arange(50)
    pair = seconds[:1], seconds[1:2]
    for call, arguments in [(kernel.gram, [seconds]), (kernel.gram, pair), (kernel, seconds[:2])]:
        with pytest.raises(ValueError, match="cannot tell apart"):
            call(*arguments)
        assert np.isnan(jax.jit(lambda *arguments, call=call: call(*arguments))(*arguments)).all()
    days = 1_700_000_001 + 86_400 * jnp.arange(50)  # rounded too, but by nothing that matters
    gram = jax.jit(lambda X: kernels.RBF(86_400.0).gram(X))(days)
    assert_close(gram, reference.gram(reference.rbf(), np.arange(50)), 1e-2)


def test_a_list_of_dates_is_refused():
    with pytest.raises(ValueError, match="must hold numbers"):
        kernels.RBF().gram(list(np.arange(3).astype("M8[D]")))
