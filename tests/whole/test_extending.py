"""Parts that are written outside the package, with no edit to it."""

import dataclasses
import subprocess
import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from scipy import stats
from support import reference
from support.reference import assert_close, normal, perturbed, wide

import deepkernel as dk
from deepkernel import algebras, gp, kernels, layers, linalg, losses, regularizers

KEY = jax.random.key(0)


class Cauchy(kernels.Stationary):
    def _profile(self, squared):
        return 1 / (1 + squared)


class Centrosymmetric(algebras.Algebra):
    """Matrices that a half turn leaves alone. The coordinates are the upper half."""

    @property
    def shape(self):
        return (self.dim // 2, self.dim)

    def project(self, matrix):
        return ((matrix + matrix[..., ::-1, ::-1]) / 2)[..., : self.dim // 2, :]

    def embed(self, a):
        return jnp.concatenate([a, a[..., ::-1, ::-1]], axis=-2)


class Smoother(layers.Layer):
    """A weighted mean of values at the centers."""

    kernel: kernels.Kernel
    values: jax.Array
    centers: Any

    @property
    def input_kernel(self):
        return self.kernel

    def with_centers(self, centers):
        return dataclasses.replace(self, centers=centers) if self.centers is None else self

    def apply(self, X):
        gram = self.kernel.gram(X, dk.unwrap(self.centers))
        return gram @ self.values / gram.sum(axis=1, keepdims=True)

    def squared_norm(self, kind="operator"):
        return (self.values**2).mean()


class SmootherSpec(layers.Spec):
    def build(self, centers, *, is_last, own_centers, key):
        values = jax.random.normal(key, (len(centers), 1))
        return Smoother(Cauchy().adapted_to(centers), values, centers if own_centers else None)


def own_model(X, key=KEY, **options):
    specs = [dk.LayerSpec(Cauchy(), Centrosymmetric(2)), SmootherSpec()]
    return dk.DeepRKHM.from_data(X, specs, num_centers=12, key=key, **options)


def test_a_kernel_an_algebra_and_a_layer_train_and_save(path, rng):
    X = rng.uniform(-2, 2, size=(100, 2))
    y = np.sin(X.sum(axis=1))
    terms = {"pf": regularizers.PerronFrobenius(1e-4), "norm": regularizers.RKHMNorm(1e-4)}
    objective = dk.Objective(losses.mse, terms)
    model = dk.fit(own_model(X), X, y, objective=objective, steps=300, key=KEY).model
    assert losses.mse(model.predict(X), y) < 0.02 * y.var()
    dk.save(path, model)
    loaded = dk.load(path, like=own_model(X, jax.random.key(1)))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_a_layer_gets_the_centers_that_the_chain_pushes(rng):
    X = normal(rng, 20, 2)
    model = perturbed(own_model(X), rng)
    _, hidden, outputs = model.activations(X)
    pushed = model.activations(model.centers)[1]
    assert_close(dk.unwrap(model.layers[1]).centers, pushed, 1e-5)
    kernel = dk.unwrap(model.chain[1].kernel)
    gram = reference.gram(
        lambda x, z: 1 / (1 + np.sum(((x - z) / wide(kernel.lengthscale)) ** 2)),
        *map(wide, (hidden, pushed)),
    )
    assert_close(outputs, gram @ model.chain[1].values / gram.sum(axis=1, keepdims=True), 1e-4)

    alone = dk.DeepRKHM.from_data(X, [SmootherSpec()], centers="all", key=KEY)
    assert_close(dk.unwrap(alone.layers[0]).centers, X, 1e-6)
    fixed = own_model(X, centers="free", train_centers=False)
    assert (fixed.centers, jax.tree.leaves(dk.partition(fixed.chain[1].centers)[0])) == (None, [])


class Fourier(linalg.Gram):
    """Circulant blocks, as one `n×m` matrix for each frequency."""

    spectra: jax.Array

    @property
    def shape(self):
        return (*self.spectra.shape[1:], len(self.spectra))

    def _apply(self, coefficients):
        product = jnp.einsum("wil,lwk->iwk", self.spectra, jnp.fft.fft(coefficients, axis=1))
        return jnp.fft.ifft(product, axis=1).real

    def dense(self):
        n, m, d = self.shape
        return self._apply(jnp.eye(m * d).reshape(m, d, -1)).reshape(n * d, m * d)

    def _factor(self, noise):
        shifted = self.spectra + (noise * jnp.eye(self.shape[0]))[None]
        return FourierSystem(*self.shape[1:], noise, Fourier(jnp.linalg.inv(shifted)))


class FourierSystem(linalg.System):
    inverse: Fourier

    def _solve(self, rhs):
        return self.inverse.apply(rhs)

    def log_determinant(self):
        return -jnp.linalg.slogdet(self.inverse.spectra)[1].sum()


class Shifted(kernels.StructuredKernel):
    """`Σ_g κ(x, S^g y) S^g`, for cyclic shifts `S`."""

    kernel: kernels.Kernel

    def _operator(self, X, Z):
        shifts = [jnp.roll(X if Z is None else Z, g, axis=1) for g in range(X.shape[1])]
        return Fourier(jnp.fft.fft(jnp.stack([self.kernel.gram(X, Z) for Z in shifts]), axis=0))

    def _action(self, algebra):
        return (self, lambda c: c) if isinstance(algebra, algebras.Circulant) else None


def shifted(x, y):
    return scipy.linalg.circulant([reference.rbf(2.0)(x, np.roll(y, g)) for g in range(len(y))])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_fourier_form_serves_a_gaussian_process(is_sparse, x64, path, rng):
    (X, y), new = normal(rng, 2, 6, 4), normal(rng, 3, 4)
    model = gp.GaussianProcess(Shifted(kernels.RBF(2.0)), 0.1, centers=X if is_sparse else None)
    covariance, cross = (
        reference.gram(shifted, X) + 0.1 * np.eye(24),
        reference.gram(shifted, new, X),
    )
    likelihood = stats.multivariate_normal(cov=covariance).logpdf(y.ravel())
    assert_close(model.log_marginal_likelihood(X, y), likelihood, 1e-8)
    inverse = np.linalg.inv(covariance)
    blocks = np.einsum("iaib->iab", inverse.reshape(6, 4, 6, 4))
    residuals = np.linalg.solve(blocks, (inverse @ y.ravel()).reshape(6, 4, 1))[..., 0]
    assert_close(model.leave_one_out_residuals(X, y), residuals, 1e-8)

    dk.save(path, model.condition(X, y))
    mean, variance = dk.load(path, like=model.condition(X, 0 * y)).mean_and_variance(new)
    assert_close(mean.ravel(), cross @ inverse @ y.ravel(), 1e-8)
    remaining = reference.gram(shifted, new) - cross @ inverse @ cross.T
    assert_close(variance.ravel(), np.diag(remaining), 1e-8)


def test_a_fourier_form_serves_a_whitened_layer_and_its_norms(x64, rng):
    X = normal(rng, 6, 4)
    specs = [
        dk.LayerSpec(Shifted(kernels.RBF(2.0)), algebras.Circulant(4), skip=False),
        dk.LayerSpec(kernels.RBF(1.0), algebras.Diagonal(1)),
    ]
    model = dk.DeepRKHM.from_data(X, specs, centers="all", key=KEY)
    gram = reference.gram(shifted, X)
    upper = scipy.linalg.cholesky(gram + 1e-3 * np.diag(gram).mean() * np.eye(24))
    signals = gram @ np.linalg.solve(upper, np.ravel(model.layers[0].weights))
    hidden = np.stack([scipy.linalg.circulant(signal) for signal in signals.reshape(6, 4)])
    assert_close(model.activations(X)[1], hidden, 1e-9)
    after = np.kron(reference.gram(reference.rbf(), hidden), np.eye(4))
    assert_close(model.pf_norm(X), reference.pf_norm(gram, after), 1e-8)


class OfBatches(dk.Model):
    slope: Any

    def forward(self, X, *, key=None):
        return self.slope * X.reshape(len(X))


class WithAForwardOfItsOwn(eqx.Module):
    slope: jax.Array

    def forward(self, x):
        raise AssertionError

    def __call__(self, x):
        return self.slope * x


@pytest.mark.parametrize("cls", [OfBatches, WithAForwardOfItsOwn])
def test_only_a_models_class_decides_how_it_is_called(cls):
    X = np.linspace(-1, 1, 16)
    options = {"optimizer": optax.adam(0.1), "steps": 200, "validation": (X, 3 * X), "key": KEY}
    result = dk.fit(cls(dk.positive(1.0)), X, 3 * X, **options)
    assert_close(dk.unwrap(result.model).slope, 3.0, 1e-3)
    assert result.validation["value"][-1] < 1e-4


@pytest.mark.slow
def test_pyright_accepts_inherited_constructors_and_still_finds_mistakes(tmp_path):
    names = [
        "RBF",
        "Laplacian",
        "Matern12",
        "Matern32",
        "Matern52",
        "Linear",
        "Periodic",
        "Polynomial",
        "Heat",
    ]
    lines = [
        "from deepkernel import algebras, gp, kernels",
        *(f"kernels.{name}()" for name in names),
        "gp.GaussianProcess(kernels.Scaled(kernels.RBF(0.7, variance=2), 3), 0.1)",
        "algebras.Full(2), algebras.Diagonal(2, complex), algebras.Circulant(2)",
        "kernels.RBF(lenghtscale=1.0)",
    ]
    (tmp_path / "typed.py").write_text("\n".join(lines) + "\n")
    command = [
        sys.executable,
        "-m",
        "pyright",
        "--pythonpath",
        sys.executable,
        tmp_path / "typed.py",
    ]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert ("1 error," in output, "lenghtscale" in output) == (True, True), output


class Transposed(kernels.GramKernel):
    def _gram(self, X, Z):
        return Z @ X.T


class Unwrapped(kernels.StructuredKernel):
    def _operator(self, X, Z):
        return X @ X.T


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: Transposed().gram(X, X[:2]), r"Transposed gave .*\(2, 3\), not \(3, 2\)"),
        (lambda X: Unwrapped().gram(X), "must be a linalg.Gram"),
        (lambda X: dk.LayerSpec(Cauchy(), Centrosymmetric(3)), r"embeds into shape \(2, 3\)"),
        (lambda X: regularizers.RKHMNorm()(OfBatches(1.0)), "must be a DeepRKHM"),
        (lambda X: dk.Objective()(X, (X, X)), "must be a dk.Model"),
    ],
)
def test_mistakes_in_a_part_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((3, 2)))


@pytest.mark.parametrize(
    ("base", "name"),
    [(kernels.RBF, "gram"), (layers.KernelLayer, "apply"), (dk.DeepRKHM, "forward")],
)
def test_an_override_that_training_would_ignore_is_refused(base, name):
    with pytest.raises(TypeError, match=f"ignore Own.{name}. Instead"):
        type(base)("Own", (base,), {name: lambda self, X: X})
