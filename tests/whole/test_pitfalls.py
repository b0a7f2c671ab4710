"""Faults that kernel libraries are known for, at each entry point that they could reach."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.reference import assert_close, normal
from support.samples import small_model

import deepkernel as dk
from deepkernel import algebras, gp, kernels, regularizers
from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor

KEY, ADAM = jax.random.key(0), optax.adam(0.05)
PIXELS = np.random.default_rng(0).integers(0, 256, size=(24, 2)).astype(np.uint8)
X, y = PIXELS.astype(float), np.sin(PIXELS[:, 0] / 80)
KERNEL = kernels.Matern32(80.0)
QUICK = {"depth": 1, "members": 1, "steps": 20}


def deep(X, y, batches=False):
    data = [[(X, y)]] if batches else [X, y]
    return dk.fit(small_model(X), *data, optimizer=ADAM, steps=5, batch_size=8, key=KEY).model


def patches(X, y):
    layers = [
        dk.PatchSpec(kernels.RBF(), channels=2, size=1, pool=1, num_centers=4),
        dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1)),
    ]
    model = dk.DeepRKHM.from_data(X[:, None], layers, num_centers=4, key=KEY)
    model = dk.fit(model, X[:, None], y, optimizer=ADAM, steps=2, key=KEY).model
    return lambda X: model.predict(X[:, None])


def sparse(X):
    return gp.GaussianProcess.from_data(X, KERNEL, num_centers=6, key=KEY)


def variances(posterior):
    return lambda X: posterior.mean_and_variance(X)[1]


# Each takes training data, and returns a function of new inputs.
LOW_LEVEL = {
    "fit": lambda X, y: deep(X, y).predict,
    "fit on batches": lambda X, y: deep(X, y, batches=True).predict,
    "patches": patches,
    "pf_norm": lambda X, y: small_model(X).pf_norm,
    "layer": lambda X, y: small_model(X, (1,)).layers[0].apply,
    "gram": lambda X, y: lambda Z: kernels.Laplacian(80.0).gram(Z, X),
    "apply": lambda X, y: lambda Z: KERNEL.apply(Z, X, y),
    "ridge": lambda X, y: gp.KernelRidge(KERNEL).condition(X, y).predict,
    "variance": lambda X, y: variances(gp.GaussianProcess(KERNEL).condition(X, y)),
    "sparse": lambda X, y: sparse(X).condition(X, y).predict,
    "iterative": lambda X, y: sparse(X).solve_iteratively(X, y).predict,
    "Laplace": lambda X, y: (
        gp.GaussianProcessClassifier(KERNEL).condition(X, y > 0.5).predict_proba
    ),
    "Mercer": lambda X, y: gp.mercer_expansion(KERNEL, X, rank=1).eigenfunctions,
}
ESTIMATORS = {
    "regressor": lambda X, y: DeepRKHMRegressor(**QUICK).fit(X, y).predict,
    "classifier": lambda X, y: DeepRKHMClassifier(**QUICK).fit(X, y.ravel() > 0.5).predict_proba,
}
everywhere = pytest.mark.parametrize(
    "train", [pytest.param(f, id=name) for name, f in (LOW_LEVEL | ESTIMATORS).items()]
)
pytestmark = pytest.mark.slow


@everywhere
def test_bytes_and_column_targets_give_the_same_result(train):
    expected = np.ravel(train(X, y)(X))
    assert_close(np.ravel(train(PIXELS, y)(PIXELS)), expected, 1e-5)
    assert_close(np.ravel(train(X, y[:, None])(X)), expected, 1e-5)


@pytest.mark.parametrize("name", [*LOW_LEVEL, *ESTIMATORS])
def test_a_missing_value_is_taken_as_such_or_refused_with_its_row(name):
    train = (LOW_LEVEL | ESTIMATORS)[name]
    holed = np.where(np.arange(24)[:, None] == 17, np.nan, X)
    masked = np.ma.masked_array(X, np.isnan(holed))
    cases = [(holed, X), (X, holed), (masked, X), (X, masked)]
    if name in ESTIMATORS:
        np.testing.assert_array_equal(train(masked, y)(masked), train(holed, y)(holed))
        endless = np.where(np.isnan(holed), np.inf, X)
        cases = [(endless, X), (X, endless)]
    for arguments in cases:
        with pytest.raises(ValueError, match="row 17"):
            train(arguments[0], y)(arguments[1])


@everywhere
def test_a_wrong_feature_count_is_refused_with_both_counts(train):
    with pytest.raises(ValueError, match=r"\b2\b.*\b3\b|\b3\b.*\b2\b"):
        train(X, y)(np.ones((24, 3)))


@everywhere
def test_coincident_points_give_finite_results(train):
    for inputs in (np.tile(X[:3], (8, 1)), np.ones_like(X)):
        assert np.isfinite(train(inputs, y)(inputs)).all()


@everywhere
def test_an_offset_changes_nothing(train):
    assert_close(abs(train(X + 5e4, y)(X + 5e4)), abs(train(X, y)(X)), 2e-2)


@pytest.mark.parametrize("name", [*LOW_LEVEL, *ESTIMATORS])
def test_timestamps_are_centered_or_refused(name):
    stamps = X + [1.7e9, 0]
    if name in ESTIMATORS:
        assert_close(ESTIMATORS[name](stamps, y)(stamps), ESTIMATORS[name](X, y)(X), 1e-3)
    else:
        with pytest.raises(ValueError, match="Column 0 .* cannot tell apart"):
            LOW_LEVEL[name](stamps, y)(stamps)


@pytest.mark.parametrize(
    "name", ["fit", "ridge", "variance", "sparse", "iterative", "Laplace", "Mercer", *ESTIMATORS]
)
def test_any_number_of_rows_is_predicted_by_a_few_compiled_chunks(name, caplog):
    predict = (LOW_LEVEL | ESTIMATORS)[name](X, y)
    for rows in (1, 100, 1000, 2000):
        predict(np.resize(X, (rows, 2)))
    with jax.log_compiles():
        for rows in (2, 17, 99, 1025, 50_000):
            assert len(predict(np.resize(X, (rows, 2)))) == rows
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("centers", [None, dk.frozen(X[:5])])
def test_a_frozen_part_of_a_gp_survives_weight_decay_and_a_float_trains(centers):
    model = gp.GaussianProcess(kernels.RBF(dk.frozen(80.0), 2.0), dk.frozen(0.1), centers=centers)
    trained = dk.fit(
        model, X, y, optimizer=optax.adamw(0.1, weight_decay=0.5), steps=3, key=KEY
    ).model
    frozen_parts = [(m.kernel.lengthscale, m.noise_variance, m.centers) for m in (model, trained)]
    assert eqx.tree_equal(*frozen_parts)
    assert trained.kernel.variance != model.kernel.variance


def test_complex_parameters_descend_in_closed_form_too(rng):
    inputs, targets = normal(rng, 12, 1), normal(rng, 12, 1, is_complex=True) * [1, 1j]
    model = gp.GaussianProcess(kernels.Separable(kernels.RBF(), a=np.eye(2, dtype=complex)))
    trained = dk.fit(model, inputs, targets, optimizer=optax.sgd(0.01), steps=20, key=KEY).model
    assert trained.kernel.a[1, 0].imag > 0  # as in the targets
    assert trained.log_marginal_likelihood(inputs, targets) > model.log_marginal_likelihood(
        inputs, targets
    )


@pytest.mark.parametrize(
    "term", [regularizers.PerronFrobenius(), regularizers.GramSpectrum(), regularizers.RKHMNorm()]
)
def test_regularizers_have_finite_gradients_where_all_points_coincide(term):
    inputs = jnp.ones((8, 2))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: term(m, (inputs, None))))(
        small_model(inputs)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_an_estimator_that_diverges_says_so_and_keeps_its_earlier_fit():
    regressor = DeepRKHMRegressor(**QUICK).fit(X, y)
    before = regressor.predict(X)
    with pytest.raises(dk.NumericalError, match="step"):
        regressor.set_params(learning_rate=1e30).fit(X, y)
    np.testing.assert_array_equal(regressor.predict(X), before)
