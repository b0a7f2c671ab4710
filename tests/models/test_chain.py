import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import pdist
from support import reference
from support.reference import assert_close, normal, perturbed, to_matrix, wide
from support.samples import matrix_kernel, small_model

import deepkernel as dk
from deepkernel import algebras, chunks, kernels

KEY = jax.random.key(0)


def dense_layer(layer, formula, Z, scalar=None):
    """The layer as a function of samples, and ⟨f,f⟩, from block matrices."""
    weights, d = wide(layer.weights), layer.algebra.dim
    if layer.whiten:
        gram = reference.gram(scalar, Z)
        upper = scipy.linalg.cholesky(gram + 1e-3 * np.diag(gram).mean() * np.eye(len(Z)))
        weights = np.linalg.solve(upper, weights.reshape(len(Z), -1)).reshape(weights.shape)
    C = np.concatenate([to_matrix(layer.algebra, c) for c in weights])

    def function(X):
        values = (reference.gram(formula, X, Z) @ C).reshape(len(X), d, d)
        if layer.skip is None:
            return values
        skipped = (X.reshape(len(X), -1) @ wide(layer.skip)).reshape(
            -1, *layer.output_algebra.shape
        )
        return values + np.stack([to_matrix(layer.output_algebra, row) for row in skipped])

    return function, C.conj().T @ reference.gram(formula, Z) @ C


def dense_pf_norm(*stages):
    """Between two separable kernels, the ridge goes on the scalar factors."""
    if any(name not in ("identity", "separable") for name, _ in stages):
        return reference.pf_norm(*(reference.gram(*gram) for _, gram in stages))
    scalars = (reference.gram(reference.rbf(3.0), X) for _, (_, X) in stages)
    a_in, a_out = (formula(X[0], X[0]) for _, (formula, X) in stages)
    return reference.pf_norm(*scalars) * reference.pf_norm(a_in, a_out, ridge=0)


@pytest.mark.parametrize(
    ("names", "kinds", "centers", "is_complex"),
    [
        (
            ("identity", "identity", "separable"),
            ("block", "circulant", "full"),
            "propagated",
            False,
        ),
        (("separable", "identity"), ("full", "circulant"), "free", True),
        (("product", "sum"), ("block", "full"), "all", False),
        (("polynomial", "own", "product"), ("circulant", "diagonal", "block"), "propagated", True),
    ],
)
def test_a_chain_matches_dense_block_matrices(names, kinds, centers, is_complex, tolerance, rng):
    dtype = complex if is_complex else float
    algebra = {
        "block": algebras.BlockDiagonal((1, 2), dtype),
        "circulant": algebras.Circulant(3, dtype),
        "diagonal": algebras.Diagonal(3, dtype),
        "full": algebras.Full(3, dtype),
    }
    built, formulas = zip(*(matrix_kernel(name, is_complex) for name in names), strict=True)
    specs = [dk.LayerSpec(k, algebra[kind], init=0.1) for k, kind in zip(built, kinds, strict=True)]
    X_train, X = normal(rng, 2, 5, 3, 3, is_complex=is_complex) / 2
    model = dk.DeepRKHM.from_data(X_train, specs, centers=centers, key=KEY)

    @eqx.filter_jit
    def measure(model):
        last = model.layers[-1]
        norms = last.inner(), last.norm(), last.norm("trace"), model.pf_norms(X), model.pf_norm(X)
        return model.activations(X), model.predict(X), last.centers, norms

    activations, predictions, last_centers, norms = measure(model)
    points, Z, grams = X, wide(model.layers[0].centers), []
    for depth, (layer, formula) in enumerate(zip(model.chain, formulas, strict=True)):
        layer_centers = wide(layer.centers) if centers == "free" else Z
        function, inner = dense_layer(layer, formula, layer_centers, reference.rbf(3.0))
        grams.append((formula, points))
        points, Z = function(points), function(Z)
        assert_close(activations[depth + 1], points, tolerance)
    assert_close(predictions, points, tolerance)
    assert_close(last_centers, layer_centers, tolerance)
    assert_close(norms[0], inner, tolerance)
    assert_close(norms[1], np.linalg.norm(inner, 2) ** 0.5, tolerance)
    assert_close(norms[2], np.trace(inner).real ** 0.5, tolerance)
    assert norms[4] <= np.prod(norms[3]) * (1 + tolerance)
    stages = list(zip(names, grams, strict=True))
    assert_close(norms[3], list(map(dense_pf_norm, stages, stages[1:])), 10 * tolerance)
    assert_close(norms[4], dense_pf_norm(stages[0], stages[-1]), 10 * tolerance)


def test_inner_product_reproduces_values_and_is_conjugate_symmetric(rng):
    kernel, formula = matrix_kernel("product", True)
    A = algebras.Full(3, complex)
    Z, c, x = (jnp.asarray(normal(rng, n, 3, 3, is_complex=True)) for n in (4, 4, 1))
    f = dk.layers.KernelLayer(kernel, A, c, Z)
    section = dk.layers.KernelLayer(kernel, A, jnp.eye(3, dtype=complex)[None], x)
    expected = reference.gram(formula, wide(x), wide(Z)) @ wide(c).reshape(12, 3)
    assert_close(section.inner(f), expected, 1e-5)
    assert_close(f.inner(section), expected.conj().T, 1e-5)
    with pytest.raises(ValueError, match="one kernel"):
        f.inner(dk.layers.KernelLayer(perturbed(kernel, rng), A, c, Z))


def test_vector_layers_of_different_widths(rng):
    X = normal(rng, 20, 2)
    specs = [dk.LayerSpec(kernels.RBF(1.5), algebras.Diagonal(w), init=0.5) for w in (5, 3)]
    model = dk.DeepRKHM.from_data(X, specs, num_centers=6, key=KEY)
    inputs, hidden, outputs = model.activations(X)
    assert (hidden.shape, outputs.shape) == ((20, 5), (20, 3))
    assert_close(jax.vmap(model)(X), outputs, 1e-5)
    grams = (reference.gram(reference.rbf(1.5), wide(points)) for points in (inputs, hidden))
    assert_close(model.pf_norm(X), reference.pf_norm(*grams), 1e-3)


def test_one_layer_has_pf_norm_one(rng):
    X = normal(rng, 20, 2)
    assert small_model(X, widths=(1,)).pf_norm(X) == 1


def test_a_skip_starts_as_the_projection_or_the_rectangular_identity(rng):
    X, blocks = normal(rng, 9, 3, 3), algebras.BlockDiagonal((1, 2))
    kinds = [blocks, algebras.Diagonal(3), algebras.Diagonal(5), algebras.Diagonal(1)]
    specs = [dk.LayerSpec(kernels.RBF(), algebra, init=0.0) for algebra in kinds]
    model = dk.DeepRKHM.from_data(X, specs, key=KEY)
    _, first, second, third, _ = model.activations(X)
    assert_close(first, X * scipy.linalg.block_diag(1, np.ones((2, 2))), 1e-6)
    assert_close(second, np.einsum("iaa->ia", X), 1e-6)
    assert_close(third, np.pad(second, ((0, 0), (0, 2))), 1e-6)
    assert model.layers[-1].skip is None


def test_lengthscales_come_from_each_layers_centers_unless_given(rng):
    X = 1e3 * normal(rng, 10, 3)
    X[1] = X[0]
    parts = kernels.Laplacian(), dk.frozen(kernels.RBF()) + kernels.RBF(0.5)
    specs = [dk.LayerSpec(kernel, algebras.Diagonal(2)) for kernel in parts]
    first, second = dk.DeepRKHM.from_data(X, specs, centers="all", key=KEY).layers

    def median(points, metric):
        distances = pdist(wide(points), metric)
        return np.full(points.shape[1], np.median(distances[distances > 0]))

    assert_close(first.kernel.kernel.lengthscale, median(X, "cityblock"), 1e-5)
    assert_close(second.kernel.kernel.left.lengthscale, median(second.centers, "euclidean"), 1e-5)
    assert_close(second.kernel.kernel.right.lengthscale, 0.5, 1e-6)
    assert jax.tree.leaves(dk.partition(second.kernel.kernel.left)[0]) == []


def test_the_plain_form_trains_only_raw_coefficients(rng):
    X = normal(rng, 5, 2, 2)
    spec = dk.LayerSpec.plain(kernels.Laplacian(1e3), algebras.Full(2))
    model = dk.DeepRKHM.from_data(X, [spec, spec], centers="all", key=KEY)
    trainable = jax.tree.leaves(dk.partition(model)[0])
    assert eqx.tree_equal(trainable, [layer.coefficients for layer in model.layers])
    assert_close(model.centers, X, 1e-7)


def test_duplicate_centers_are_harmless():
    X = np.ones((20, 2))
    model = small_model(X)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: m.predict(X).sum()))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_modules_as_inner_layers_and_heads(rng):
    X = normal(rng, 20, 2)
    network = eqx.nn.Sequential([eqx.nn.Linear(2, 4, key=KEY), eqx.nn.Dropout(0.5)])
    head = eqx.nn.Linear(9, 3, key=KEY)
    specs = [network, dk.LayerSpec(kernels.RBF(2.0), algebras.Full(3), init=1.0)]
    model = dk.DeepRKHM.from_data(X, specs, head=head, input_kernel=kernels.RBF(1.0), key=KEY)
    _, hidden, last = map(wide, model.activations(X))
    assert_close(hidden, X @ wide(network[0].weight).T + wide(network[0].bias), 1e-6)
    assert_close(
        model.predict(X), last.reshape(20, 9) @ wide(head.weight).T + wide(head.bias), 1e-5
    )
    assert not np.allclose(model(X[0], key=KEY), model.predict(X)[0], atol=1e-3)
    grams = reference.gram(reference.rbf(1.0), X), reference.gram(reference.rbf(2.0), hidden)
    assert_close(model.pf_norm(X), reference.pf_norm(*grams), 1e-3)
    with pytest.raises(ValueError, match="input_kernel"):
        eqx.tree_at(lambda m: m.input_kernel, model, None).pf_norm(X)


def test_replace_reaches_into_a_layer(rng):
    model = dk.replace(
        small_model(normal(rng, 20, 2)), lambda m: m.layers[1].kernel.kernel.variance, 4.0
    )
    assert_close(model.chain[1].kernel.kernel.variance, 4.0, 1e-6)


def test_prediction_is_chunked_and_sees_one_shape(rng, monkeypatch):
    X = normal(rng, 2500, 2)
    model = perturbed(small_model(X[:20]), rng)
    whole, shapes, forward = np.asarray(model.forward(X)), set(), chunks._in_tiles
    assert_close(jax.jit(lambda X: model.predict(X))(X), whole, 1e-5)
    monkeypatch.setattr(
        chunks, "_in_tiles", lambda f, X, *rest: shapes.add(X.shape) or forward(f, X, *rest)
    )
    for count in (1, 2, 17, 100, 129, 1025, 2500):
        assert_close(model.predict(X[:count]), whole[:count], 1e-5)
    assert model.predict(X[:0]).shape == (0, 1)
    assert shapes == {(1024, 2)}


def test_integer_and_scalar_inputs(rng):
    X = rng.integers(0, 256, 20, dtype=np.uint8)
    expected = small_model(X.astype(float)).predict(X.astype(float)[:, None])
    np.testing.assert_array_equal(small_model(X).predict(X), expected)


def test_bad_input_is_named(rng):
    X = normal(rng, 20, 2)
    model = small_model(X)
    for call in (model.predict, model.activations, model.pf_norm, model.layers[0].apply):
        with pytest.raises(ValueError, match=r"\(2,\).*\(4, 1\)"):
            call(np.ones((4, 1)))
        with pytest.raises(ValueError, match="nan in row 3"):
            call(np.r_[X[:3], [[0, np.nan]]])
    with pytest.raises(ValueError, match="'propagated', 'all', 'free'"):
        small_model(X, centers="fixed")
    with pytest.raises(ValueError, match="leave num_centers out"):
        small_model(X, centers="all")
    with pytest.raises(ValueError, match="use predict"):
        model(X)
    with pytest.raises(ValueError, match=r"model.chain\[j\]"):
        dk.replace(model, lambda m: m.layers[0], model.chain[0])
    with pytest.raises(ValueError, match="Set weights"):
        dk.replace(model, lambda m: m.layers[0].coefficients, np.ones((6, 3)))
    with pytest.raises(ValueError, match="MLP takes 5 numbers"):
        small_model(X, head=eqx.nn.MLP(5, 1, 2, 1, key=KEY)).predict(X)
    with pytest.raises(ValueError, match="head="):
        dk.DeepRKHM.from_data(X, [jnp.tanh], key=KEY)
    with pytest.raises(dk.NumericalError, match="row 0"):
        dk.replace(model, lambda m: m.layers[1].weights, np.full((6, 1), np.nan)).predict(X)


def test_multiples_and_sums_of_a_separable_kernel_give_the_same_kind_of_layer(rng):
    X, separable = normal(rng, 9, 3), kernels.Separable(kernels.RBF(1.0))

    def outputs(kernel):
        spec = dk.LayerSpec(kernel, algebras.Diagonal(3), init=1.0)
        return dk.DeepRKHM.from_data(X, [spec], key=KEY).predict(X)

    expected = outputs(kernels.RBF(1.0, 2.0))
    for kernel in (
        2.0 * separable,
        4 * (separable * 0.5),
        separable + kernels.RBF(1.0),
    ):
        assert_close(outputs(kernel), expected, 1e-4)
