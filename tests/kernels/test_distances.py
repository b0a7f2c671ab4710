"""Large Gram matrices on a CPU, and all on an accelerator, take other routes than small ones."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support.reference import assert_close, check_derivatives, normal, wide

from deepkernel import kernels
from deepkernel.kernels import distances

ROWS, INPUTS = 400, 16


def test_these_sizes_take_the_matmul_form():
    assert not distances.is_by_differences(ROWS * ROWS * INPUTS)


@pytest.fixture(params=["cpu", "gpu"])
def each_route(request):
    if request.param == "gpu":
        request.getfixturevalue("as_on_a_gpu")


@pytest.mark.rounding
def test_values_and_gradients_are_accurate_at_any_spread(each_route, rng):
    weights, scales = normal(rng, ROWS, ROWS), np.linspace(3, 6, INPUTS)

    def total(X, scales):
        grams = kernels.RBF(scales).gram(X), kernels.RBF(scales).gram(X, X)
        return (weights * (grams[0] + grams[1])).sum() / 2, grams

    differentiated = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    for offset in (0.0, 6.0, 55.0, 1e4):
        X = 500 + offset * rng.choice([-1, 0, 1], size=(ROWS, 1)) / 2 + normal(rng, ROWS, INPUTS)
        (slopes, by_scale), grams = differentiated(X := X.astype("f"), scales)
        steps = (wide(X)[:, None] - wide(X)[None]) / scales
        gram = np.exp(-(steps**2).sum(axis=2) / 2)
        assert_close(grams, [gram, gram], 1e-5)
        pulls = (weights * gram)[..., None] * steps / scales
        assert_close(by_scale, (pulls * steps).sum(axis=(0, 1)), 1e-4)
        assert_close(slopes, pulls.sum(axis=0) - pulls.sum(axis=1), 1e-5 + offset * 2.0**-22)


@pytest.mark.rounding
def test_a_large_square_gram_is_accurate_to_its_last_digits(rng):
    X = np.repeat(normal(rng, ROWS // 10, INPUTS), 10, axis=0) + 1e-2 * normal(rng, ROWS, INPUTS)
    X = X.astype("f")
    assert_close(kernels.RBF().gram(X), np.exp(-cdist(X, X, "sqeuclidean") / 2), 3e-7)


@pytest.mark.parametrize("offset", [0, 300])
def test_two_derivatives_of_a_large_complex_gram(offset, x64, rng):
    X, weights = normal(rng, ROWS, INPUTS, is_complex=True), normal(rng, ROWS, ROWS)
    X[::2] += offset
    check_derivatives(lambda a: (weights * a[0].gram(a[1])).mean(), (kernels.RBF(6.0), X), rng)


@pytest.mark.parametrize("shape", [(20, 1), (20, 3), (ROWS, INPUTS)])
def test_a_row_whose_square_overflows_adds_nothing_to_the_gradient(shape, rng):
    X, Z = normal(rng, 2, *shape).astype("f")
    slope = jax.grad(lambda scale, X: kernels.RBF(scale).gram(X, Z).sum())
    expected = (lambda r2: (r2 * np.exp(-r2 / 18) / 27).sum())(cdist(X[1:], Z, "sqeuclidean"))
    X[0, 0] = 1e25
    assert_close(slope(3.0, X), expected, 1e-4)


@pytest.mark.parametrize("kind", [kernels.RBF, kernels.Laplacian])
def test_a_gram_and_its_gradient_work_under_shard_map(kind, rng):
    X, rows = normal(rng, 20, 3).astype("f"), jax.P("rows")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))

    def slopes(X):
        return jax.grad(lambda x: kind().gram(x, np.ones((6, 3))).sum())(X)

    mapped = jax.jit(jax.shard_map(slopes, mesh=mesh, in_specs=rows, out_specs=rows))
    assert_close(mapped(X), slopes(X), 1e-5)
