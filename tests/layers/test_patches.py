import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import correlate2d
from support import reference
from support.reference import assert_close, check_derivatives, normal, perturbed, wide

import deepkernel as dk
from deepkernel import algebras, kernels, regularizers

KEY = jax.random.key(0)


def patches(images, size, stride):
    windows = sliding_window_view(images, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    return np.moveaxis(windows, 3, -1).reshape(*windows.shape[:3], -1)


def patch_spec(**options):
    return dk.PatchSpec(kernels.RBF(4.0), 3, **{"size": 3, "num_centers": 5, **options})


def test_layer_and_pf_diagnostic_match_explicit_patches(tolerance, rng):
    X = normal(rng, 6, 11, 9, 2)
    specs = [patch_spec(stride=2), dk.LayerSpec(kernels.RBF(1.0), algebras.Diagonal(1))]
    model = dk.DeepRKHM.from_data(X, specs, key=KEY)
    expansion, cut = model.layers[0].expansion, patches(X, 3, 2)
    gram = reference.gram(reference.rbf(4.0), cut.reshape(-1, 18), wide(expansion.centers))
    values = (gram @ wide(expansion.coefficients)).reshape(6, 5, 4, 3)
    pooled = sum(values[:, i:4:2, j::2] for i in (0, 1) for j in (0, 1)) / 4
    assert_close(model.activations(X)[1], pooled, tolerance)

    by_position = cut.reshape(6, 20, 18).swapaxes(0, 1)
    gram_in = np.mean([reference.gram(reference.rbf(4.0), rows) for rows in by_position], axis=0)
    expected = reference.pf_norm(gram_in, reference.gram(reference.rbf(1.0), pooled))
    assert_close(model.pf_norm(X), expected, 10 * tolerance)


@pytest.mark.parametrize(("stride", "shift"), [(1, 4), (2, 8)])
def test_shifting_by_the_total_stride_shifts_the_output_by_one(stride, shift, rng):
    X = normal(rng, 3, 40, 40)
    model = dk.DeepRKHM.from_data(X, [patch_spec(stride=stride), patch_spec()], key=KEY)
    outputs = np.asarray(model.predict(X))
    shifted, half_shifted = (model.predict(np.roll(X, s, axis=(1, 2))) for s in (shift, shift // 2))
    assert_close(shifted[:, 1:, 1:], outputs[:, :-1, :-1], 1e-5)
    assert not np.allclose(half_shifted[:, 1:, 1:], outputs[:, :-1, :-1], rtol=1e-3)


def test_fixed_free_centers_after_a_patch_layer(rng):
    specs = [patch_spec(), dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1))]
    model = dk.DeepRKHM.from_data(
        normal(rng, 4, 6, 6), specs, centers="free", train_centers=False, key=KEY
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(dk.partition(model.chain[1])[0])) == 12 + 1 + 4


def test_centers_avoid_blank_patches(rng):
    X = np.zeros((4, 12, 12))
    X[:, 5, 5] = 1
    model = dk.DeepRKHM.from_data(X, [patch_spec()], key=KEY)
    np.testing.assert_array_equal(model.layers[0].expansion.centers.sum(axis=1), 1)


def test_a_regularized_chain_has_right_gradients_and_round_trips(x64, tmp_path, rng):
    X, y = normal(rng, 4, 6, 6), normal(rng, 4)
    head = dk.layers.Dense([3, 1], key=KEY)
    model = dk.DeepRKHM.from_data(X, [patch_spec(), patch_spec(size=2, pool=1)], head=head, key=KEY)
    terms = {
        "spectrum": regularizers.GramSpectrum(),
        "norm": regularizers.RKHMNorm(all_layers=True),
    }
    check_derivatives(lambda m: dk.Objective(regularizers=terms)(m, (X, y))[0], model, rng, order=1)
    dk.save(tmp_path / "model", model)
    assert eqx.tree_equal(dk.load(tmp_path / "model"), model)


def test_images_that_do_not_fit_are_named():
    for shape, message in [((4, 9), r"images of shape \(H, W\)"), ((4, 3, 3), "pool=2")]:
        with pytest.raises(ValueError, match=message):
            dk.DeepRKHM.from_data(np.ones(shape), [patch_spec()], key=KEY)


def test_the_baseline_network_is_convolution_relu_and_max_pooling(rng):
    network, image = perturbed(dk.layers.ConvNet([1, 1], size=3, key=KEY), rng), normal(rng, 7, 6)
    maps = correlate2d(image, wide(network.filters[0])[:, :, 0, 0], "valid") + float(
        network.biases[0][0]
    )
    expected = np.maximum(maps, 0)[:4].reshape(2, 2, 2, 2).max(axis=(1, 3))
    assert_close(network(image.astype(np.float32))[..., 0], expected, 1e-5)
