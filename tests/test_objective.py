import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.extend.core import jaxprs_in_params
from sklearn.metrics import log_loss
from support import reference
from support.reference import assert_close, check_derivatives, normal, perturbed, wide
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import algebras, kernels, losses, regularizers

KEY = jax.random.key(0)
REGRESSION_LOSSES = [losses.operator_norm, losses.trace, losses.mse, losses.log_mse]


@pytest.mark.parametrize("is_complex", [False, True])
def test_regression_losses(is_complex, tolerance, rng):
    predictions, targets = normal(rng, 2, 6, 3, 3, is_complex=is_complex)
    moment = np.mean([r.conj().T @ r for r in predictions - targets], axis=0)
    total = np.trace(moment).real
    expected = np.linalg.norm(moment, 2), total, total / 9, np.log(total / 9) / 2
    for loss, value in zip(REGRESSION_LOSSES, expected, strict=True):
        assert_close(jax.jit(loss)(predictions, targets), value, tolerance)


def test_operator_norm_reads_vectors_as_diagonals(rng):
    residuals = normal(rng, 6, 3)
    expected = np.linalg.norm(np.mean([np.diag(r) ** 2 for r in residuals], axis=0), 2)
    assert_close(losses.operator_norm(residuals, 0 * residuals), expected, 1e-6)


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_loss_derivatives(loss, x64, rng):
    predictions, targets = normal(rng, 2, 6, 3, 3, is_complex=True)
    check_derivatives(lambda p: loss(p, targets), predictions, rng)
    assert np.isfinite(jax.jit(jax.grad(loss))(targets, targets)).all()


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_shapes_never_broadcast(loss, rng):
    predictions, targets = normal(rng, 5, 1), normal(rng, 5)
    assert loss(predictions, targets) == loss(predictions, targets[:, None])
    for shape in [(5, 2), (1, 1), (1, 5), (4,)]:
        with pytest.raises(ValueError, match=r"shape \(5, 1\) and the targets"):
            loss(predictions, np.ones(shape))


def test_cross_entropy(rng):
    logits, labels = normal(rng, 6, 3), np.array([0, 1, 2, 2, 1, 0], np.uint8)
    expected = log_loss(labels, scipy.special.softmax(logits, axis=1))
    for targets in (labels, labels[:, None], np.eye(3)[labels]):
        assert_close(losses.cross_entropy(logits, targets), expected, 1e-6)
    binary = log_loss(labels % 2, scipy.special.expit(logits[:, 0]))
    assert_close(losses.cross_entropy(logits[:, :1], labels % 2), binary, 1e-6)
    for wrong in (3, -1, 0.5):
        with pytest.raises(ValueError, match="row 5.*from 0 to 2"):
            losses.cross_entropy(logits, np.r_[labels[:5].astype(float), wrong])


def chain(names, X):
    built, formulas = zip(*map(matrix_kernel, names), strict=True)
    specs = [dk.LayerSpec(kernel, algebras.Full(3), init=0.3) for kernel in built]
    return dk.DeepRKHM.from_data(X, specs, num_centers=4, key=KEY), formulas


def evaluate(terms, model, X):
    return eqx.filter_jit(dk.Objective(losses.trace, terms))(model, (X, X), key=KEY)


@pytest.mark.parametrize("last", ["separable", "product"])
def test_the_papers_regularizer(last, tolerance, rng):
    X = normal(rng, 6, 3, 3)
    model, formulas = chain(["identity", last], X)
    terms = {
        "block": regularizers.GramSpectrum(2.0, eta=0.1),
        "scalar": regularizers.GramSpectrum(2.0, eta=0.1, gram="scalar"),
        "norm": regularizers.RKHMNorm(0.5),
        "trace": regularizers.RKHMNorm(0.5, kind="trace", all_layers=True),
    }
    total, values = evaluate(terms, model, X)
    hidden = wide(model.activations(X)[1])
    features = hidden @ wide(model.chain[1].kernel.a) if last == "product" else hidden
    grams = reference.gram(formulas[1], hidden), reference.gram(reference.rbf(3.0), features)
    for name, gram in zip(("block", "scalar"), grams, strict=True):
        inverse = np.linalg.inv(0.1 * np.eye(len(gram)) + gram)
        assert_close(
            values[name], 2 * (np.linalg.norm(inverse, 2) + np.linalg.norm(gram, 2)), tolerance
        )
    inners = [wide(layer.inner()) for layer in model.layers]
    assert_close(values["norm"], np.linalg.norm(inners[1], 2) / 2, tolerance)
    assert_close(values["trace"], np.trace(sum(inners)) / 2, tolerance)
    assert_close(total, sum(map(float, values.values())), tolerance)


def test_pf_penalty_and_bound_use_normalized_grams(rng):
    X = normal(rng, 6, 3, 3)
    model, formulas = chain(["product", "separable", "product"], X)
    grams = list(map(reference.gram, formulas, map(wide, model.activations(X))))
    grams = [gram / np.diag(gram).mean() for gram in grams]
    logs = np.log(list(map(reference.pf_norm, grams, grams[1:])))
    terms = {
        "chain": regularizers.PerronFrobenius(2.0),
        "layers": regularizers.PerronFrobenius(2.0, per_layer=True),
        "bound": regularizers.PerronFrobenius(2.0, bound=np.exp(logs + [-0.5, 0.5])),
    }
    _, values = evaluate(terms, model, X)
    assert_close(values["chain"], 2 * np.log(reference.pf_norm(grams[0], grams[2])), 1e-3)
    assert_close(values["layers"], 2 * logs.sum(), 1e-3)
    assert_close(values["bound"], 1.0, 1e-3)


def test_pf_penalty_cannot_be_lowered_without_changing_the_model(rng):
    X = normal(rng, 30, 2)
    last = kernels.Separable(kernels.RBF(), a=np.diag([1.0, 2.0]))
    specs = [dk.LayerSpec(k, algebras.Diagonal(2), init=0.0) for k in (kernels.RBF(0.3), last)]
    model = dk.DeepRKHM.from_data(X, specs, key=KEY)
    penalty = eqx.filter_jit(eqx.filter_value_and_grad(regularizers.PerronFrobenius()))
    value, gradient = penalty(model, (X, None))
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient.chain[0].kernel))
    assert gradient.chain[0]._weights.multiples.any()
    inflated = dk.replace(model, lambda m: m.layers[1].kernel.kernel.variance, 100.0)
    inflated = dk.replace(inflated, lambda m: m.layers[1].kernel.a, np.diag([9.0, 18.0]))
    assert_close(penalty(inflated, (X, None))[0], value, 1e-3)


def test_a_subsample_is_a_subset_of_the_batch_that_the_key_picks(rng):
    X = normal(rng, 4, 3, 3)
    model, formulas = chain(["identity"], X)
    spectra = [
        np.linalg.eigvalsh(reference.gram(formulas[0], np.delete(X, i, 0))) for i in range(4)
    ]
    expected = np.array([1 / (0.01 + values[0]) + values[-1] for values in spectra])
    term = regularizers.GramSpectrum(subsample=3)
    draws = jax.jit(jax.vmap(lambda key: term(model, (X, X), key=key)))(jax.random.split(KEY, 40))
    matches = np.isclose(np.asarray(draws)[:, None], expected[None], rtol=1e-5)
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()
    with pytest.raises(ValueError, match="key="):
        term(model, (X, X))


@pytest.mark.parametrize("last", ["separable", "product"])
def test_two_derivatives_of_a_whole_objective(last, x64, rng):
    X, y = normal(rng, 2, 6, 3, 3)
    model = perturbed(chain(["identity", last], X)[0], rng, 0.1)
    # The penalty drops the first kernel's gradient on purpose, so hold that kernel still.
    model = dk.replace(model, lambda m: m.layers[0].kernel, dk.frozen(model.chain[0].kernel))
    terms = {
        "pf": regularizers.PerronFrobenius(),
        "spectrum": regularizers.GramSpectrum(0.1),
        "norm": regularizers.RKHMNorm(0.1),
    }
    objective = dk.Objective(losses.operator_norm, terms)
    check_derivatives(lambda pair: pair[0](pair[1], (X, y))[0], (objective, model), rng)


def test_any_module_and_any_function_fit_an_objective(rng):
    X, y = normal(rng, 5, 2), normal(rng, 5)
    linear = eqx.nn.Linear(2, 1, key=KEY)
    objective = dk.Objective(
        regularizers={"l1": lambda model, batch, key: jnp.abs(model.weight).sum()}
    )
    error = np.mean((X @ wide(linear.weight)[0] + wide(linear.bias) - y) ** 2)
    assert_close(objective(linear, (X, y))[0], error + np.abs(linear.weight).sum(), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: regularizers.RKHMNorm(-1.0), "weight must be zero or positive"),
        (lambda: regularizers.RKHMNorm(kind="frobenius"), "'operator', 'trace'"),
        (lambda: regularizers.GramSpectrum(eta=0), "eta must be positive"),
        (lambda: regularizers.PerronFrobenius(subsample=0), "subsample"),
        (lambda: dk.Objective(regularizers={"loss": regularizers.RKHMNorm()}), "rename"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_offset_costs_a_loss_no_digits():
    seconds = 1_700_000_000 + np.arange(100)
    for times in (seconds, seconds.astype(float), jnp.asarray(seconds), seconds.tolist()):
        assert losses.mse(times, seconds + 10) == losses.operator_norm(seconds + 10, times) == 100
    assert jax.jit(losses.mse)(seconds, seconds + 10) == 100
    assert losses.mse(np.zeros(3, np.uint8), np.ones(3, np.uint8)) == 1
    with pytest.raises(ValueError, match="cannot tell apart"):
        jax.jit(lambda outputs: losses.mse(outputs, seconds + 10.0))(seconds.astype(np.float32))


@pytest.mark.parametrize("loss", [*REGRESSION_LOSSES, losses.cross_entropy])
def test_whole_weights_are_repeated_rows(loss, rng):
    counts, shape = np.array([2, 0, 1, 3]), (4, 3) if loss is losses.cross_entropy else (4, 3, 3)
    outputs = normal(rng, *shape)
    targets = np.array([0, 2, 1, 1]) if loss is losses.cross_entropy else normal(rng, *shape)
    expected = loss(np.repeat(outputs, counts, axis=0), np.repeat(targets, counts, axis=0))
    assert_close(loss(outputs, targets, 1e30 * counts), expected, 1e-5)
    assert_close(dk.Objective(loss)(lambda x: x, (outputs, targets, counts))[0], expected, 1e-5)
    for weights, message in [
        (counts[:3], "each of 4"),
        (-counts, "positive"),
        (0 * counts, "zero"),
    ]:
        with pytest.raises((ValueError, dk.NumericalError), match=message):
            loss(outputs, targets, weights)
    assert np.isnan(jax.jit(loss)(outputs, targets, counts - 1))


TERMS = {
    "norm": regularizers.RKHMNorm(all_layers=True),
    "pf": regularizers.PerronFrobenius(subsample=5, per_layer=True),
    "spectrum": regularizers.GramSpectrum(subsample=5),
}


class Counted(kernels.GramKernel):
    """Each of its Gram matrices shows in a program as one `erf`."""

    def _gram(self, X, Z):
        return kernels.RBF().gram(X, Z) * jax.scipy.special.erf(X.sum() ** 2 + 9)


def test_the_loss_and_the_regularizers_read_one_pass(rng):
    X = normal(rng, 9, 2)
    specs = [dk.LayerSpec(Counted(), algebras.Diagonal(2))] * 2
    model = dk.DeepRKHM.from_data(X, specs, num_centers=4, key=KEY)

    def count(jaxpr):
        own = sum(equation.primitive.name == "erf" for equation in jaxpr.eqns)
        inner = (part for eqn in jaxpr.eqns for part in jaxprs_in_params(eqn.params))
        return own + sum(map(count, inner))

    def grams(**terms):
        objective = dk.Objective(losses.mse, terms)
        return count(jax.make_jaxpr(lambda X: objective(model, (X, X), key=KEY))(X).jaxpr)

    assert grams() == grams(norm=TERMS["norm"]) == 4  # each layer's centers, and its batch
    assert grams(pf=TERMS["pf"]) == 4 + 2
    assert grams(spectrum=TERMS["spectrum"]) == 4 + 1


def test_terms_that_read_the_pass_equal_those_alone_and_see_no_dropout(rng):
    X = normal(rng, 9, 2)
    spec = dk.LayerSpec(kernels.RBF(), algebras.Diagonal(2), init=1.0)
    model = dk.DeepRKHM.from_data(X, [spec, eqx.nn.Dropout(0.5), spec], num_centers=4, key=KEY)
    other = perturbed(model, rng)
    changed = {"wider": lambda _, batch, key: TERMS["norm"](other, batch, key=key)}
    terms = dk.Objective(losses.mse, TERMS | changed)(model, (X, X), key=KEY)[1]
    for (name, term), key in zip(TERMS.items(), jax.random.split(KEY, 5)[1:], strict=False):
        assert_close(terms[name], term(model, (X, X), key=key), 1e-4)
    assert_close(terms["wider"], TERMS["norm"](other), 1e-5)
    assert abs(terms["loss"] - losses.mse(model.predict(X), X)) > 1e-2


def test_the_scalar_factor_of_one_by_one_values(rng):
    X, spec = (
        normal(rng, 6, 1, 2),
        dk.LayerSpec(kernels.MatrixProduct(kernels.RBF(1.0)), algebras.Full(1)),
    )
    values = np.linalg.eigvalsh(reference.gram(reference.rbf(), X))
    value = regularizers.GramSpectrum(gram="scalar")(
        dk.DeepRKHM.from_data(X, [spec], key=KEY), (X,)
    )
    assert_close(value, 1 / (0.01 + values[0]) + values[-1], 1e-4)


def test_a_users_regularizer_gets_a_plain_pair():
    def term(model, batch, *, key):
        return jax.vmap(sum, in_axes=((0, 0),))(batch).sum()

    assert dk.Objective(losses.mse, {"own": term})(jnp.sin, (np.ones(3), np.ones(3)))[1]["own"] == 6
