import equinox as eqx
import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from support.reference import assert_close
from support.samples import small_model

import deepkernel as dk
from deepkernel import gp, kernels

X = np.linspace(0, 1, 20)


def test_printing_shows_values():
    assert repr(kernels.RBF(0.7)) == "RBF(lengthscale=0.7, variance=1)"
    assert (
        repr(kernels.RBF(dk.frozen([0.5, 2.0]), 3))
        == "RBF(lengthscale=frozen([0.5, 2]), variance=3)"
    )
    assert "noise_variance=0.25" in repr(gp.GaussianProcess(kernels.RBF(), 0.25))
    assert "lengthscale=float32[20]" in repr(kernels.RBF(X + 1))


def test_what_has_no_values_still_prints():
    texts = [repr(part) for part in dk.partition(kernels.RBF(dk.frozen(0.7)))]
    jax.eval_shape(lambda kernel: texts.append(repr(kernel)), kernels.RBF(0.7))
    assert all(text.startswith("RBF(") for text in texts)
    assert ["0.7" in text for text in texts] == [False, True, False]


def test_masks_halves_and_other_arrays():
    model = gp.GaussianProcess(kernels.RBF(), dk.frozen(0.1))
    assert "2.718" not in repr(jax.tree.map(np.isfinite, model))
    assert [dk.summary(half).trainable for half in dk.partition(model)] == [2, 0]
    assert "[123456]" in str(dk.summary({"count": np.array([123456]), "names": np.array(["a"])}))


def test_a_summary_counts_what_trains():
    network = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    kernel = kernels.RBF(dk.frozen([0.5, 2.0])).compose(network)
    table = dk.summary(gp.GaussianProcess(kernel, 0.25, centers=dk.frozen(np.ones((5, 3)))))
    assert (table.trainable, table.frozen) == (1 + 8 + 1, 2 + 15)
    lines = [line.split() for line in str(table).splitlines()]
    assert ["lengthscale", "(2,)", "[0.5,", "2]", "no"] in lines
    assert ["transform", "Linear", "8"] in lines


def test_names_stay_text_in_a_notebook():
    page = dk.summary({"<b>": kernels.RBF()})._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.slow
def test_a_deep_model_and_its_run():
    model = small_model(X)
    trained = sum(leaf.size for leaf in jax.tree.leaves(dk.partition(model)[0]))
    assert dk.summary(model).trainable == trained
    assert "log_value" not in repr(model) + repr(model.layers[0])
    result = dk.fit(model, X, X, steps=60, validation=(X, X), key=jax.random.key(0))
    assert repr(result).splitlines()[0] == "FitResult: DeepRKHM, finished at step 60"
    assert f"loss: {result.history['loss'][0]:.4g} → " in repr(result)
    loss, validation = result.plot(Figure().subplots()).lines
    assert_close(loss.get_ydata(), result.history["loss"], 0)
    assert list(validation.get_xdata()) == [0, 50, 60]
    with pytest.raises(TypeError, match="FitResult's model"):
        dk.summary(result)


@pytest.mark.slow
def test_a_posteriors_plot_and_summary():
    posterior = gp.GaussianProcess(kernels.RBF(0.3)).condition(X, np.sin(6 * X))
    axes, (mean, variance) = (
        posterior.plot(X[::-1], Figure().subplots()),
        posterior.mean_and_variance(X),
    )
    assert_close(axes.lines[0].get_ydata(), mean, 1e-6)
    top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert_close(top, (mean + 1.96 * variance**0.5).max(), 1e-5)
    assert dk.summary(posterior).trainable == 0
