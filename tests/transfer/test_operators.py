import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.linalg
from matplotlib.figure import Figure
from support.reference import assert_close, check_derivatives, perturbed, wide
from support.samples import matrix_kernel, small_model

import deepkernel as dk
from deepkernel import algebras, kernels, rkhm, symmetries

KEY = jax.random.key(0)


def ridged(gram):
    return wide(gram) + 1e-3 * np.diag(gram).real.mean() * np.eye(len(gram))


def spectrum(first, second):
    return np.sqrt(scipy.linalg.eigh(ridged(second), ridged(first), eigvals_only=True)[::-1])


def scalar_grams(model, X):
    stages = zip(model.layers, model.activations(X), strict=False)
    return [np.asarray(layer.kernel.kernel.gram(inputs)) for layer, inputs in stages]


@pytest.fixture
def deep(rng):
    X = rng.normal(size=(20, 3))
    return perturbed(small_model(X, (3, 2, 1)), rng), X


def test_the_chains_singular_values_and_functions(deep):
    model, X = deep
    operator, (first, _, last) = model.pf_operator(X), scalar_grams(model, X)
    assert_close(operator.singular_values, spectrum(first, last), 1e-3)
    assert_close(operator.singular_values[0], model.pf_norm(X), 1e-5)
    assert (np.diff(operator.singular_values) <= 0).all()
    right, left = operator.right_singular_functions, operator.left_singular_functions
    for functions, gram in ((right, first), (left, last)):
        c = wide(functions.coefficients)
        assert_close(c.T @ ridged(gram) @ c, np.eye(20), 2e-3)
    assert_close(left.centers, model.activations(X)[2], 1e-5)
    line = operator.plot(Figure().subplots()).lines[0]
    assert_close(line.get_ydata(), operator.singular_values, 0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [0, 1, -1])
def test_one_layers_operator(deep, layer):
    model, X = deep
    values, grams = (
        model.pf_operator(X, layer=layer, rank=4).singular_values,
        scalar_grams(model, X),
    )
    assert_close(values, spectrum(grams[layer % 2], grams[layer % 2 + 1])[:4], 1e-3)
    assert_close(values[0], model.pf_norms(X)[layer], 1e-5)


@pytest.mark.slow
def test_the_model_is_the_last_layer_paired_with_the_operators_image(deep, rng, path):
    model, X = deep
    dk.save(path, model.pf_operator(X, rank=1))
    operator, last, points = dk.load(path), model.layers[-1], rng.normal(size=(5, 3))
    image = operator(rkhm.mean_embedding(operator.input_kernel, points))
    assert_close(image.inner(last.expansion)[0], model.predict(points).mean(axis=0), 1e-4)
    with pytest.raises(ValueError, match="input_kernel"):
        operator(image)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("identity", "product"), ("sum", "product")])
def test_algebra_valued_kernels(names, rng, x64):
    X = rng.normal(size=(6, 3, 3))
    specs = [dk.LayerSpec(matrix_kernel(name)[0], algebras.Full(3)) for name in names]
    model = perturbed(dk.DeepRKHM.from_data(X, specs, key=KEY), rng)
    grams = [x.kernel.gram(A) for x, A in zip(model.layers, model.activations(X), strict=False)]
    operator = model.pf_operator(X)
    assert_close(operator.singular_values, spectrum(*grams), 1e-8)
    assert operator.right_singular_functions.predict(X).shape == (6, 3, 18)


@pytest.mark.slow
def test_separable_kernels_multiply_their_spectra(rng, x64):
    X, a = rng.normal(size=(6, 3, 3)), np.eye(3) + 1
    specs = [
        dk.LayerSpec(k, algebras.Full(3))
        for k in (kernels.Separable(kernels.RBF(), a), kernels.RBF())
    ]
    model = perturbed(dk.DeepRKHM.from_data(X, specs, key=KEY), rng)
    (first, last), a = scalar_grams(model, X), np.asarray(model.layers[0].kernel.a)
    sides = np.kron(ridged(last), np.eye(3)), np.kron(ridged(first), a)
    operator = model.pf_operator(X, rank=7)
    squares = scipy.linalg.eigh(*sides, eigvals_only=True)[::-1][:7]
    assert_close(operator.singular_values**2, squares, 1e-8)
    c = np.reshape(operator.right_singular_functions.coefficients, (18, 7))
    assert_close(c.T @ sides[0] @ c, np.diag(squares), 1e-8)


@pytest.mark.slow
def test_equivariant_layers(rng):
    X = rng.normal(size=(7, 6))
    spec = dk.LayerSpec(kernels.Equivariant(kernels.RBF(), symmetries.Shifts()))
    model = perturbed(dk.DeepRKHM.from_data(X, [spec] * 2, key=KEY), rng)
    grams = [x.kernel.gram(A) for x, A in zip(model.layers, model.activations(X), strict=False)]
    operator = model.pf_operator(X)
    assert_close(operator.singular_values, spectrum(*grams), 2e-3)
    c = wide(operator.right_singular_functions.coefficients).reshape(42, 42)
    assert_close(c.T @ ridged(grams[1]) @ c, np.diag(operator.singular_values**2), 2e-3)


@pytest.mark.slow
def test_two_derivatives(rng, x64):
    X = rng.normal(size=(8, 3))
    model = perturbed(small_model(X), rng)
    check_derivatives(lambda m: m.pf_operator(X, rank=3).singular_values.sum(), model, rng)


@pytest.mark.slow
def test_limits(deep):
    model, X = deep
    assert_close(small_model(X, (1,)).pf_operator(X).singular_values, np.ones(20), 1e-3)
    with pytest.raises(ValueError, match="span 20 functions"):
        model.pf_operator(X, rank=21)
    with pytest.raises(ValueError, match="layer must be one of"):
        model.pf_operator(X, layer=2)
    twice = np.concatenate([X, X])
    with pytest.raises(dk.NumericalError, match="cannot be resolved"):
        model.pf_operator(twice, ridge=0.0)
    assert np.isnan(
        eqx.filter_jit(lambda m: m.pf_operator(twice, 0.0).singular_values)(model)
    ).all()
