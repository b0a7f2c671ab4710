import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import rbf_kernel
from support import reference, systems
from support.reference import assert_close, check_derivatives, normal
from support.samples import matrix_kernel
from support.systems import Regression

import deepkernel as dk
from deepkernel import kernels, rkhm, symmetries, transfer
from deepkernel.transfer import TransferOperator

TURNING = systems.rotation(0.9, 0.5)
X, Y = transfer.pairs(systems.linear(np.random.default_rng(0), TURNING, 301))
Z, NEW = X[::20].round(2), X[:5] + 0.1


def rbf(A, B):
    return 3 * rbf_kernel(A, B, gamma=0.125)


def model(**options):
    return TransferOperator(kernels.RBF(2.0, 3.0), 3, **{"centers": Z, "ridge": 1e-4} | options)


@pytest.fixture(scope="module")
def fitted():
    return model().condition(X, Y)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param({name: True}, marks=pytest.mark.slow)
            for name in ("reversible", "canonical")
        ),
    ],
)
def test_against_the_dense_formulas(options):
    expected, result = (
        Regression(rbf, Z, X, Y, 3, 1e-4, **options),
        model(**options).condition(X, Y),
    )
    assert_close(result.eigenvalues, expected.eigenvalues, 1e-5)
    assert np.iscomplexobj(result.eigenvalues) != ("reversible" in options)
    for steps in (1, 4):
        assert_close(result.predict(NEW, steps=steps), expected.predict(NEW, steps), 1e-5)
    assert_close(model(**options).vamp_score(X, Y), expected.score, 1e-5)


def test_eigenfunctions_and_modes_make_up_the_forecast(fitted):
    values, functions = np.asarray(fitted.eigenvalues), np.asarray(fitted.eigenfunctions(X))
    assert_close(
        Y.mean(axis=0) + (functions * values**3) @ np.asarray(fitted.modes),
        fitted.predict(X, 3),
        1e-5,
    )
    assert_close(fitted.baseline, Y.mean(axis=0), 1e-6)
    assert_close(np.mean(np.abs(functions) ** 2, axis=0), np.ones(3), 1e-5)
    assert abs(functions[:, 0].mean() - 1) < 0.02
    assert_close(fitted.timescales(0.5)[1:], -0.5 / np.log(np.abs(values[1:])), 1e-5)


def test_left_eigenfunctions_are_dual_to_the_right_ones(fitted):
    left, right = (np.asarray(f(X)) for f in (fitted.left_eigenfunctions, fitted.eigenfunctions))
    assert_close(left.conj().T @ right / len(X), np.eye(3), 5e-3)  # but for the ridge


@pytest.mark.slow
def test_another_observable(fitted):
    values = np.stack([np.sin(Y), Y**2], axis=1)
    expected = Regression(rbf, Z, X, Y, 3, 1e-4).predict(NEW, 2, values)
    assert_close(fitted.observing(X, values).predict(NEW, 2), expected, 1e-5)
    assert fitted.observing(X, Y[:, 0]).modes.shape == (3,)


@pytest.mark.slow
def test_held_out_residuals_and_score(fitted, rng):
    A, B = transfer.pairs(systems.linear(rng, TURNING, 2000))
    now, later = (np.asarray(fitted.eigenfunctions(x), complex) for x in (A, B))
    errors = np.linalg.norm(later - np.asarray(fitted.eigenvalues) * now, axis=0)
    assert_close(fitted.residuals(A, B), errors / np.linalg.norm(now, axis=0), 1e-4)
    correlations = np.linalg.qr(now)[0].conj().T @ np.linalg.qr(later)[0]
    assert_close(fitted.vamp_score(A, B), np.linalg.norm(correlations) ** 2, 1e-4)


@pytest.mark.slow
def test_the_exact_form_is_the_dual_estimator(rng):
    A = rng.normal(size=(70, 2))
    B = A @ TURNING.T + 0.3 * rng.normal(size=A.shape)
    first, second = rbf(A, A), rbf(B, B)
    values, vectors = np.linalg.eig(np.linalg.solve(first + 70 * 3e-3 * np.eye(70), second @ first))
    U = vectors[:, np.argsort(-values.real)[:3]].real
    metric = U.T @ first @ (first / 70 + 3e-3 * np.eye(70)) @ U
    expected = np.linalg.eigvals(np.linalg.solve(metric, U.T @ first @ rbf(B, A) @ U / 70))
    found = model(centers=None, ridge=1e-3).condition(A, B).eigenvalues
    assert_close(found, systems.falling(expected), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"reversible": True}, {"canonical": True}, {"rank": 10}])
def test_ornstein_uhlenbeck(options, rng):
    A, B = transfer.pairs([systems.linear(rng, 0.8, n) for n in (60_000, 40_000, 1)])
    estimate = TransferOperator.from_data(
        A, kernels.RBF(), num_centers=200, key=jax.random.key(0), **options
    )
    np.testing.assert_allclose(
        estimate.condition(A, B).eigenvalues[:4], 0.8 ** np.arange(4), atol=0.015
    )


@pytest.mark.slow
def test_a_damped_rotation_and_its_distribution(rng):
    A, B = transfer.pairs(systems.linear(rng, TURNING, 50_000))
    result = TransferOperator(kernels.RBF(4.0), 6, centers=A[::250]).condition(A, B)
    z = 0.9 * np.exp(0.5j)
    for expected in (1, z, z.conj(), z**2, z.conj() ** 2, 0.81):
        assert np.abs(result.eigenvalues - expected).min() < 0.012
    mean = np.linalg.matrix_power(TURNING, 5) @ [1.0, 0.0]
    np.testing.assert_allclose(result.predict([[1.0, 0.0]], steps=5)[0], mean, atol=0.06)
    for start in (rkhm.GaussianMeasure([1.0, 0.0], 0.1), [[1.0, 0.0]]):
        weights = np.asarray(result.evolve(start, steps=5).predict(A)) / len(A)
        np.testing.assert_allclose([weights.sum(), *weights @ A], [1, *mean], atol=0.06)


@pytest.mark.slow
def test_delays_recover_a_coordinate_that_is_not_observed():
    A, B = transfer.pairs(np.cos(0.7 * np.arange(200)), delays=2)
    result = TransferOperator(kernels.Linear(), 2, ridge=1e-9).condition(A, B)
    assert_close(result.eigenvalues, np.exp([0.7j, -0.7j]), 1e-5)


@pytest.mark.slow
def test_dependent_centers_are_dropped_and_change_nothing():
    centers = np.linspace(-3, 3, 300)[:, None]
    result = model(centers=centers).condition(X[:, :1], Y[:, :1])
    assert len(result.basis.centers) < 100
    expected = Regression(rbf, centers, X[:, :1], Y[:, :1], 3, 1e-4).eigenvalues
    assert_close(result.eigenvalues, expected, 1e-5)


@pytest.mark.slow
def test_tiles_and_tracing_change_nothing(fitted, monkeypatch):
    monkeypatch.setattr(transfer.model, "_tile_rows", lambda *_: 64)
    with monkeypatch.context() as patch:
        patch.setattr(transfer.model, "_WORTH_WHITENING", 0)
        assert_close(model().condition(X, Y).eigenvalues, fitted.eigenvalues, 1e-4)
    assert_close(model().condition(X, Y).eigenvalues, fitted.eigenvalues, 1e-6)

    @eqx.filter_jit
    def traced(model, X, Y):
        result = model.condition(X, Y)
        parts = result.eigenfunctions(NEW), result.left_eigenfunctions(NEW), result.residuals(X, Y)
        return result.eigenvalues, result.observing(X, Y).predict(NEW, 3), *parts

    plain = traced.__wrapped__(model(), X, Y)
    for found, expected in zip(traced(model(), jnp.array(X), jnp.array(Y)), plain, strict=True):
        assert_close(found, expected, 1e-4)


def _blocks(formula):
    return lambda A, B: reference.gram(formula, A, B)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_complex"), [("product", False), ("sum", True)])
def test_algebra_valued_kernels(name, is_complex, rng):
    kernel, formula = matrix_kernel(name, is_complex)
    A = normal(rng, 30, 3, 3, is_complex=is_complex)
    B = A * [0.9, 0.6, 0.3] + 0.2 * normal(rng, *A.shape)
    result = TransferOperator(kernel, 4, ridge=1e-3, centers=A[:5]).condition(A, B)
    expected = Regression(_blocks(formula), A[:5], A, B, 4, 1e-3)
    assert_close(result.eigenvalues, expected.eigenvalues, 1e-4)
    assert_close(result.predict(A[:2], 2), expected.predict(A[:2], 2), 1e-4)
    assert result.eigenfunctions(A).shape == (30, 3, 4)


@pytest.mark.slow
def test_a_constant_matrix_repeats_no_eigenvalue(fitted):
    kernel = kernels.Separable(kernels.RBF(2.0, 3.0), a=np.eye(5) + 1)
    result = TransferOperator(kernel, 3, ridge=1e-4, centers=Z).condition(X, Y)
    assert_close(result.eigenvalues, fitted.eigenvalues, 1e-6)


SQUARE = symmetries.Permutations([[1, 2, 3, 0], [0, 3, 2, 1]])
GROUPS = {
    "signals": (symmetries.Shifts(), (5,)),
    "images": (symmetries.Shifts(), (3, 2)),
    "square": (SQUARE, (4,)),
    "points": (symmetries.Rotations("points"), (3, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
def test_equivariant_kernels(name, rng):
    symmetry, shape = GROUPS[name]
    kernel = kernels.Equivariant(kernels.RBF(3.0), symmetry)
    A = rng.normal(size=(40, *shape))
    B = 0.6 * A + 0.15 * (np.roll(A, 1, 1) + np.roll(A, -1, 1)) + 0.1 * rng.normal(size=A.shape)

    def gram(A, B):
        with jax.enable_x64():
            return np.asarray(kernels.Equivariant(kernels.RBF(3.0), symmetry).gram(A, B))

    gaps = -np.diff(Regression(gram, A[:6], A, B, 1, 1e-3).singular_values)
    rank = 4 + int(np.argmax(gaps[3:] > 1e-6))  # which splits no repeated singular value
    estimate = TransferOperator(kernel, rank, ridge=1e-3, centers=A[:6])
    result, expected = estimate.condition(A, B), Regression(gram, A[:6], A, B, rank, 1e-3)
    assert_close(np.abs(result.eigenvalues), np.abs(expected.eigenvalues), 1e-4)
    assert_close(result.predict(A[:3], 2), expected.predict(A[:3], 2), 1e-4)
    assert_close(estimate.vamp_score(A, B), expected.score, 1e-4)
    assert result.eigenfunctions(A).shape == (40, *shape, rank)
    with jax.enable_x64():
        estimate = TransferOperator(
            kernels.Equivariant(kernels.RBF(3.0), symmetry), rank, ridge=1e-3, centers=A[:6]
        )
        check_derivatives(lambda m: m.condition(A, B).predict(A[:1]).ravel()[0], estimate, rng, 1)


@pytest.mark.slow
@pytest.mark.parametrize("reversible", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda m: (m.condition(X, Y).eigenvalues[1] * (1 + 2j)).real,
        lambda m: m.condition(X, Y).eigenfunctions(NEW)[0, 1].real,
        lambda m: m.vamp_score(X, Y),
    ],
    ids=["eigenvalue", "eigenfunction", "score"],
)
def test_two_derivatives(function, reversible, x64, rng):
    grid = 1.5 * np.indices((3, 3)).reshape(2, -1).T - 1.5
    check_derivatives(function, model(reversible=reversible, centers=grid), rng)


@pytest.mark.slow
def test_a_gradient_and_a_sweep_in_default_precision():
    def modulus(lengthscale):
        estimate = TransferOperator(kernels.RBF(lengthscale, 3.0), 3, ridge=1e-4, centers=Z)
        return jnp.abs(estimate.condition(X, Y).eigenvalues[1])

    def expected(lengthscale):
        def gram(A, B):
            return rbf_kernel(A, B, gamma=0.5 / lengthscale**2)

        return abs(Regression(gram, Z, X, Y, 3, 1e-4).eigenvalues[1])

    assert_close(jax.grad(modulus)(1.0), (expected(1.0001) - expected(0.9999)) / 2e-4, 1e-3)
    assert_close(jax.vmap(modulus)(jnp.array([1.0, 2.0])), [expected(1.0), expected(2.0)], 1e-5)


@pytest.mark.slow
def test_a_rank_that_the_data_does_not_resolve():
    three_states = np.arange(60.0) % 3
    cases = [
        (TransferOperator(kernels.Linear(), 3, centers=Z), (X, Y), "resolves only 2"),
        (TransferOperator(kernels.RBF(1e5), 3, centers=Z), (X, Y), "resolves only 1"),
        (
            TransferOperator(kernels.RBF(), 4, centers=three_states[:9]),
            transfer.pairs(three_states),
            "resolves only 3",
        ),
    ]
    for estimate, data, message in cases:
        with pytest.raises(dk.NumericalError, match=message):
            estimate.condition(*data)
    assert np.isnan(eqx.filter_jit(lambda m: m.condition(X, Y).eigenvalues)(cases[0][0])).all()


@pytest.mark.slow
def test_forecasts_do_not_depend_on_the_origin_and_mass_does_not_leak(fitted):
    moved = model(centers=Z + 300).condition(X + 300, Y + 300)
    for steps in (1, 10_000):
        expected = fitted.predict(NEW, steps) + 300
        assert_close(moved.predict(NEW + 300, steps), expected, 1e-6)
        assert_close(fitted.observing(X, Y + 300).predict(NEW, steps), expected, 1e-6)
        assert_close(fitted.evolve(NEW, steps).predict(X).mean(), 1, 5e-3)


@pytest.mark.slow
def test_a_linear_kernel_forecasts_a_linear_system_exactly():
    A = X + [1.0, 0.5]
    result = TransferOperator(kernels.Linear(), 2, ridge=1e-9, centers=Z).condition(
        A, A @ TURNING.T
    )
    assert_close(result.predict(NEW, 7), NEW @ np.linalg.matrix_power(TURNING, 7).T, 1e-5)


@pytest.mark.slow
def test_setting_up_copies_no_frames(monkeypatch):
    frames, sent = np.broadcast_to(X[:, None], (300, 1000, 2)).reshape(-1, 2), []
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x: sent.append(len(x)) or put(x))
    TransferOperator.from_data(frames, kernels.RBF(), num_centers=8, key=jax.random.key(0))
    assert max(sent) == 4096


def test_bad_input(fitted):
    gap = np.where(np.arange(300)[:, None] == 7, np.nan, Y)
    calls = {
        "Y has the value nan in row 7": lambda: model().condition(X, gap),
        "X has 300 states and Y has 299": lambda: model().condition(X, Y[1:]),
        "Expected samples of shape": lambda: model().condition(X[:, :1], Y[:, :1]),
        "2 centers or distinct states span only 2": lambda: model(centers=Z[:2]).condition(X, Y),
        "steps must be a positive integer": lambda: fitted.predict(NEW, steps=0),
        "samples have shape": lambda: fitted.eigenfunctions(np.zeros((4, 3))),
        "rank must be a positive integer": lambda: TransferOperator(kernels.RBF(), 0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(MemoryError, match="num_centers"):
        model(centers=None).condition(*transfer.pairs(np.zeros(10**6)))


def test_it_saves_pickles_and_draws(fitted, path):
    dk.save(path, (model(), fitted))
    loaded, result = dk.load(path)
    for other in (result, loaded.condition(X, Y), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(other.eigenfunctions(NEW), fitted.eigenfunctions(NEW))
        np.testing.assert_array_equal(other.predict(NEW, 2), fitted.predict(NEW, 2))
    points = fitted.plot(Figure().subplots()).collections[0].get_offsets()
    assert_close(np.asarray(points) @ [1, 1j], fitted.eigenvalues, 1e-6)
