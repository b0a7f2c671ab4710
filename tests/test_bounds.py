import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.reference import assert_close, normal, perturbed, wide
from support.samples import matrix_kernel

import deepkernel as dk
from deepkernel import algebras, bounds, kernels, losses
from deepkernel.layers import KernelLayer

KEY = jax.random.key(0)


def monte_carlo(d, kind, rng, n=12, draws=100):
    """The mean correlation with random signs of the best function of norm 1, and the bound."""
    X = jnp.asarray(normal(rng, n, 2))
    kernel = kernels.Separable(kernels.RBF(0.7), algebra=algebras.Full(d))
    signs = rng.choice([-1.0, 1.0], size=(draws, n, d, d))
    if kind == "operator":
        signs[..., 1:] = 0  # the RKHM's signs meet one direction p, here the first

    def correlation(signs):
        best = KernelLayer(kernel, kernel.algebra, signs, X)  # Cauchy–Schwarz
        return jnp.sum(signs * best.apply(X)) / n / best.norm(kind)

    trace = n * (d if kind == "operator" else d**2)
    bound = bounds.rademacher_bound(pf_norm=1, last_norm=1, input_trace=trace, n=n)
    return np.asarray(jax.jit(jax.vmap(correlation))(signs)), float(bound)


@pytest.mark.parametrize(("kind", "exponent"), [("operator", 0.5), ("trace", 1.0)])
def test_rademacher_bound_is_nearly_tight_and_grows_as_claimed(kind, exponent, rng):
    sizes, means = [2, 8, 64], []
    for d in sizes:
        draws, bound = monte_carlo(d, kind, rng)
        assert 0.9 * bound < draws.mean() < bound + 3 * draws.std() / len(draws) ** 0.5
        means.append(draws.mean())
    assert np.polyfit(np.log(sizes), np.log(means), 1)[0] == pytest.approx(exponent, abs=0.03)


def test_deep_models_stay_under_the_estimate_with_no_ridge(x64, rng):
    X = normal(rng, 8, 3, 3)
    specs = [
        dk.LayerSpec(matrix_kernel(n)[0], algebras.Full(3), init=1.0) for n in ("product", "sum")
    ]
    model = dk.DeepRKHM.from_data(X, specs, centers="all", key=KEY)
    estimate = eqx.filter_jit(dk.estimate_bound)(model, X, ridge=0.0)
    signs = rng.choice([-1.0, 1.0], size=(2000, 24))
    achieved = np.linalg.norm(signs @ wide(model.predict(X)).reshape(24, 3), axis=1) / 8
    gram = reference.gram(matrix_kernel("product")[1], X)
    allowed = (
        estimate.pf_norm * estimate.last_norm * np.sqrt(np.sum(signs @ gram * signs, axis=1)) / 8
    )
    assert np.all(achieved <= allowed)
    assert_close(estimate.input_trace, np.trace(gram), 1e-9)
    assert_close(estimate.rademacher_estimate, np.sqrt(np.mean(allowed**2)), 2e-2)


def test_gap_bounds_by_hand():
    # C = 2·3, E = 4, B_P B_L T = 2·3·5, Y = 10, and log(2/δ)/2n = 1/100.
    given = {"pf_norm": 2, "last_norm": 3, "input_trace": 25, "n": 100, "kernel_bound": 4}
    given |= {"target_bound": 4, "delta": 2 * np.exp(-2)}
    assert_close(bounds.gap_bound(**given, target_energy=100), 16 * 2**0.5 + 30, 1e-6)
    assert_close(bounds.vvrkhs_gap_bound(**given), 12 * 2**0.5 + 30, 1e-6)
    for name, value in [("delta", 1.5), ("pf_norm", -1), ("n", 0)]:
        with pytest.raises(ValueError, match=name):
            bounds.vvrkhs_gap_bound(**{**given, name: value})


@pytest.mark.parametrize("algebra", [algebras.Full(3), algebras.Diagonal(3)])
@pytest.mark.parametrize("kind", ["operator", "trace"])
def test_the_estimate_returns_every_factor(algebra, kind, rng):
    X, y = normal(rng, 15, 2), normal(rng, 15, *algebra.shape)
    last = kernels.Separable(kernels.RBF(1.0, variance=2.0), a=np.diag([1.0, 2.0, 4.0]))
    specs = [
        dk.LayerSpec(kernels.RBF(1.0, variance=3.0), algebras.Diagonal(5)),
        dk.LayerSpec(last, algebra),
    ]
    model = dk.DeepRKHM.from_data(X, specs, key=KEY)
    estimate = eqx.filter_jit(dk.estimate_bound)(model, X, y, kind=kind, delta=0.1)

    hidden, inner = wide(model.activations(X)[1]), wide(model.layers[-1].inner())
    grams = reference.gram(reference.rbf(1, 3), X), reference.gram(reference.rbf(1, 2), hidden)
    matrices = np.stack([reference.to_matrix(algebra, target) for target in y])
    is_operator = kind == "operator"
    factors = {
        "pf_norm": 2 * reference.pf_norm(*grams),
        "last_norm": np.sqrt(np.linalg.norm(inner, 2) if is_operator else np.trace(inner)),
        "input_trace": 15 * 3.0 * (3 if is_operator else y[0].size),
        "kernel_bound": 8.0,
        "target_bound": np.linalg.norm(matrices, 2 if is_operator else "fro", axis=(1, 2)).max(),
        **({"target_energy": np.sum(y**2)} if is_operator else {}),
    }
    for name, value in factors.items():
        assert_close(getattr(estimate, name), value, 1e-3)
    formula = bounds.gap_bound if is_operator else bounds.vvrkhs_gap_bound
    assert_close(estimate.gap_estimate, formula(**factors, n=15, delta=0.1), 1e-3)


def test_the_estimate_refuses_what_the_bound_does_not_cover(rng):
    X, spec = normal(rng, 6, 4, 4), dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1))
    for layers, head, message in [
        ([spec], jnp.tanh, "head"),
        ([dk.PatchSpec(kernels.RBF(), 2, size=3), spec], None, "patch layers"),
        ([dk.LayerSpec(kernels.RBF(), algebras.Diagonal(1, complex))], None, "real outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.estimate_bound(dk.DeepRKHM.from_data(X, layers, head=head, key=KEY), X, np.ones(6))


@pytest.mark.parametrize("algebra", [algebras.BlockDiagonal((1, 2)), algebras.Circulant(3)])
def test_representer_theorem(algebra, x64, rng):
    """Projecting each layer onto its propagated training inputs loses nothing and lowers norms."""
    X, y = normal(rng, 2, 5, 3, 3)
    a = algebra.to_matrix(algebra.from_matrix(reference.with_eigenvalues(rng, [1, 2, 4])))
    spec = dk.LayerSpec(kernels.Separable(kernels.RBF(), a=a), algebra, skip=False)
    model = dk.DeepRKHM.from_data(normal(rng, 12, 3, 3), [spec] * 2, centers="free", key=KEY)
    model = perturbed(model, rng, 0.2)

    links = []
    for layer, inputs in zip(model.layers, model.activations(X), strict=False):
        scalar = layer.kernel.kernel
        mixing = np.linalg.solve(scalar.gram(inputs), scalar.gram(inputs, layer.centers))
        links.append(KernelLayer(layer.kernel, algebra, jnp.asarray(mixing @ layer.coefficients)))
    projected = dk.DeepRKHM(tuple(links), jnp.asarray(X), None, None, (3, 3))

    for before, after in zip(model.activations(X), projected.activations(X), strict=True):
        assert_close(after, before, 1e-9)
    assert_close(projected.pf_norm(X), model.pf_norm(X), 1e-8)
    assert_close(*(losses.operator_norm(m.predict(X), y) for m in (projected, model)), 1e-9)
    for before, after in zip(model.layers, projected.layers, strict=True):
        assert np.linalg.eigvalsh(before.inner() - after.inner())[0] > 0
        assert after.norm() < before.norm()
