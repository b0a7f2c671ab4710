"""Chains of equivariant layers, circulant layers, heads and rectangular outputs."""

import jax
import numpy as np
import pytest
import scipy.linalg
from support import reference
from support.groups import FINITE, continuous
from support.reference import assert_close, check_derivatives, normal, perturbed

import deepkernel as dk
from deepkernel import algebras, heads, kernels, losses, regularizers, symmetries

KEY = jax.random.key(0)


def spec(symmetry, *algebra, **options):
    return dk.LayerSpec(kernels.Equivariant(kernels.Matern52(), symmetry), *algebra, **options)


def chain(name, rng):
    """Inputs, layers, a head, and how the group moves inputs and outputs."""
    if name in FINITE:
        case = FINITE[name]

        def move(X):
            return case.moved(case.matrices[-1], X)

        layers = [spec(case.symmetry, channels=3), spec(case.symmetry)]
        return case.samples(rng, 12), layers, None, move, move
    if name == "labels":
        invariant = kernels.Invariant(kernels.RBF(), symmetries.Shifts())
        layers = [dk.LayerSpec(k, algebras.Diagonal(2)) for k in (invariant, kernels.RBF())]
        return normal(rng, 12, 6), layers, None, lambda X: np.roll(X, 1, 1), lambda Y: Y
    if name == "fields":

        def roll(X):
            return np.roll(X, (1, 2), (1, 2))

        options = {"channels": 3, "dims": 2, "modes": 2, "num_centers": 4}
        layers = [dk.CirculantSpec(kernels.RBF(), outputs=k, **options) for k in (None, 2)]
        return normal(rng, 12, 4, 5), layers, None, roll, roll
    case = continuous(name, rng)
    if name == "matrix":
        layers = [spec(symmetries.Rotations("points")), spec(case.symmetry, algebras.Full(3))]
        return case.X, layers, heads.Positive(), case.on_inputs, case.on_outputs
    symmetry = symmetries.Conjugation(hermitian="hermitian" in name)
    return case.X, [spec(symmetry)] * 2, heads.UnitTrace(), case.on_inputs, case.on_outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["channels", "turns", "labels", "fields", "matrix", "complex", "complex hermitian"]
)
def test_a_chain_is_equivariant_before_and_after_training_and_saves(name, rng, path):
    X, layers, head, on_inputs, on_outputs = chain(name, rng)
    model = dk.DeepRKHM.from_data(X, layers, num_centers=5, head=head, key=KEY)
    start = np.asarray(model.predict(X))
    result = dk.fit(model, X, start + normal(rng, *start.shape), steps=20, key=KEY)
    assert result.history["loss"][-1] < result.history["loss"][0]
    dk.save(path, result.model)
    moved = perturbed(
        result.model, rng, 0.3 * ("hermitian" not in name)
    )  # its centers must stay so
    for each in (model, dk.load(path), moved):
        assert_close(each.predict(on_inputs(X)), on_outputs(np.asarray(each.predict(X))), 2e-4)
    np.testing.assert_array_equal(dk.load(path).predict(X), result.model.predict(X))


@pytest.mark.slow
def test_a_circulant_algebra_takes_and_gives_signals_with_their_norms(rng, x64):
    case, algebra = FINITE["signal"], algebras.Circulant(6)
    layer = dk.LayerSpec(kernels.Equivariant(kernels.RBF(3.0), case.symmetry), algebra)
    X = case.samples(rng, 5)
    model = perturbed(dk.DeepRKHM.from_data(X, [layer] * 2, num_centers=3, key=KEY), rng)
    _, hidden, outputs = map(np.asarray, model.activations(X))

    def formula(layer):
        scalar = layer.kernel.kernel
        return case.kernel(reference.rbf(float(scalar.lengthscale), float(scalar.variance)))

    first, last = model.layers
    Z, c = np.asarray(last.centers), np.asarray(last.coefficients)
    expected = reference.gram(formula(last), hidden, Z) @ c.ravel()
    assert_close(outputs, expected.reshape(5, 6), 1e-9)
    matrices = np.concatenate([scipy.linalg.circulant(signal) for signal in c])
    inner = matrices.T @ reference.gram(formula(last), Z) @ matrices
    assert_close(last.inner(), inner, 1e-9)
    assert_close(last.squared_norm(), np.linalg.norm(inner, 2), 1e-9)
    assert_close(last.squared_norm("trace"), np.trace(inner), 1e-9)
    grams = reference.gram(formula(first), X), reference.gram(formula(last), hidden)
    assert_close(model.pf_norm(X), reference.pf_norm(*grams), 1e-7)
    terms = {"norm": regularizers.RKHMNorm(0.1), "gram": regularizers.GramSpectrum(0.1)}
    objective = dk.Objective(losses.mse, terms)
    check_derivatives(lambda m: objective(m, (X, X))[0] + m.pf_norm(X), model, rng, order=1)


@pytest.mark.slow
def test_float32_models_resolve_their_pf_norms(rng):
    X = np.cumsum(normal(rng, 100, 64), axis=1)
    layer = dk.LayerSpec(kernels.Equivariant(kernels.RBF(), symmetries.Shifts()), init=0.0)
    assert_close(dk.DeepRKHM.from_data(X, [layer] * 2, num_centers=4, key=KEY).pf_norm(X), 1, 1e-3)

    X, layers, *_ = chain("matrix", rng)  # whose outputs differ in size
    model = dk.DeepRKHM.from_data(X, layers, num_centers=4, key=KEY)
    pairs = zip(model.layers, model.activations(X), strict=False)
    grams = (reference.wide(layer.kernel.scalar_gram(inputs)) for layer, inputs in pairs)
    assert_close(model.pf_norm(X), reference.pf_norm(*grams), 1e-3)


def test_a_circulant_layer_runs_on_a_finer_grid(rng):
    def fields(points):
        angles = 2 * np.pi * np.arange(points) / points
        return np.sin(np.outer([1, 2, 1], angles) + np.array([[0.1], [0.7], [2.0]]))

    layer = dk.CirculantSpec(kernels.RBF(), 3, modes=3, num_centers=4, init=1.0)
    model = perturbed(dk.DeepRKHM.from_data(fields(32), [layer], key=KEY), rng, 0.03)
    coarse = np.asarray(model.forward(fields(32)))
    assert abs(coarse[0] + coarse[0][np.arange(32) - 16]).max() > 1e-3, "it must not be linear"
    assert_close(model.forward(fields(96))[:, ::3], coarse, 1e-3)
    with pytest.raises(ValueError, match="too coarse"):
        model.forward(fields(16))


@pytest.mark.parametrize("is_complex", [False, True])
def test_heads_land_in_their_cones(is_complex, rng):
    b = normal(rng, 3, 3, is_complex=is_complex)
    square, b32 = b @ b.conj().T, jax.numpy.asarray(b)
    assert_close(jax.jit(heads.Hermitian())(b32), (b + b.conj().T) / 2, 1e-6)
    assert_close(jax.jit(heads.Positive())(b32), square, 1e-6)
    for size, expected in ((1e-25, square / np.trace(square)), (0.0, np.eye(3) / 3)):
        assert_close(jax.jit(heads.UnitTrace())(size * b32), expected, 1e-6)


@pytest.mark.parametrize("name", ["scalar", pytest.param("product", marks=pytest.mark.slow)])
def test_rectangular_outputs(name, rng, x64):
    X, scalar = normal(rng, 4, 3, 2), reference.rbf(3.0)
    kernel, formula = {
        "scalar": (kernels.RBF(3.0), lambda x, y: scalar(x, y) * np.eye(3)),
        "product": (kernels.MatrixProduct(kernels.RBF(3.0)), lambda x, y: scalar(x, y) * x @ y.T),
    }[name]
    layers = [dk.LayerSpec(kernel, algebras.Rectangular(3, k), init=1.0) for k in (2, 5)]
    model = dk.DeepRKHM.from_data(X, layers, centers="all", key=KEY)
    last = model.layers[-1]
    gram, c = (
        reference.gram(formula, np.asarray(last.centers)),
        np.reshape(last.coefficients, (12, 5)),
    )
    assert_close(model.forward(X), (gram @ c).reshape(4, 3, 5), 1e-9)
    assert_close(last.squared_norm(), np.linalg.norm(c.T @ gram @ c, 2), 1e-9)


@pytest.mark.parametrize(
    "layers",
    [
        [spec(symmetries.Rotations())] * 2,
        [dk.CirculantSpec(kernels.RBF(), 2), spec(symmetries.Shifts())],
    ],
)
def test_a_layer_that_misreads_the_one_before_it_is_refused(layers, rng):
    with pytest.raises(ValueError, match="breaks the symmetry"):
        dk.DeepRKHM.from_data(normal(rng, 4, 4, 3), layers, key=KEY)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: spec(symmetries.Shifts(), channels=2), r"Use Shifts\(1\)"),
        (lambda: spec(symmetries.Shifts(), algebras.Circulant(5)), "size 5 does not fit"),
        (lambda: dk.LayerSpec(kernels.RBF()), "algebra must be an algebra"),
        (lambda: dk.LayerSpec(spec(symmetries.Shifts()).kernel + kernels.RBF()), "algebra must"),
        (lambda: dk.CirculantSpec(kernels.RBF(), dims=2), r"shape \(h, w\)"),
    ],
)
def test_a_layer_that_does_not_suit_the_data_is_refused(layer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dk.DeepRKHM.from_data(np.eye(4), [layer()], key=KEY)
