"""One small model of each kind, and what it predicts. tests/files has a folder for each format.

Those files are never rewritten. With a release installed, `python -m support.saved` in tests/ adds
what that release's folder lacks.
"""

import contextlib
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import deepkernel as dk
from deepkernel import (
    algebras,
    gp,
    heads,
    kernels,
    layers,
    regularizers,
    rkhm,
    symmetries,
    transfer,
)
from deepkernel.estimators import DeepRKHMClassifier, DeepRKHMRegressor
from deepkernel.models import Scaler

from .reference import perturbed

FILES = Path(__file__).parents[1] / "files"
KEY = jax.random.key(0)
X = np.sin(np.arange(48.0) ** 2).reshape(12, 4)
MATRICES, IMAGES, y = X.reshape(12, 2, 2), np.einsum("ia,ib->iab", X, X), X[:, 0] * X[:, 1]
NEW = X[:3] + 0.3


def chain(inputs, *specs, **options):
    model = dk.DeepRKHM.from_data(inputs, specs, num_centers=4, key=KEY, **options)
    return perturbed(model, np.random.default_rng(0))


def vectors(**options):
    specs = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in (3, 2)]
    return chain(X, *specs, **options)


def matrices():
    a = np.array([[2.0, 0.5], [0.5, 1.0]])
    return chain(
        MATRICES,
        dk.LayerSpec(kernels.Separable(kernels.RBF(), a), algebras.Full(2)),
        dk.LayerSpec(
            2.0 * kernels.MatrixProduct(kernels.RBF(), a) + kernels.RBF(), algebras.Full(2)
        ),
        dk.LayerSpec(kernels.MatrixPolynomial([a / 4, a / 4]), algebras.BlockDiagonal((1, 1))),
        dk.LayerSpec.plain(kernels.Laplacian(), algebras.Circulant(2, complex)),
    )


def scalar_kernels():
    sums = kernels.Matern12() + kernels.Matern52() + kernels.Linear() + kernels.Polynomial()
    products = kernels.RationalQuadratic() * kernels.Periodic(3.0) * (2.0 * kernels.Heat())
    return sums + products + kernels.RBF().compose(layers.Dense([4, 2], key=KEY))


def simple_kernels():
    waves = kernels.SpectralMixture([1.0, 0.5], [0.2, 0.7], [3.0, 1.0])
    return kernels.Constant(0.5) + kernels.White(0.1) + waves.on([0, 2])


def patches():
    patch = dk.PatchSpec(kernels.RBF(), channels=2, size=3, pool=2, num_centers=3)
    last = dk.LayerSpec(kernels.RBF(), algebras.Diagonal(2))
    return chain(IMAGES, patch, last, head=layers.Dense([2, 1], key=KEY))


def labeller():
    network = layers.ConvNet([1, 2], 3, layers.Dense([2, 2], key=KEY), key=KEY)
    return dk.Predictor(network, Scaler.from_data(IMAGES, "shared"), labels=("no", "yes"))


def estimator(cls, y):
    return cls(depth=2, width=2, num_centers=3, members=1, steps=20).fit(X, y).model_


def mixed(X):
    """Numbers with gaps, categories and dates."""
    days = np.datetime64("2026-01-01") + (100 * X[:, 2]).astype(int).astype("m8[D]")
    cells = np.where(X[:, 0] > 0.5, np.nan, X[:, 0]), np.where(X[:, 1] > 0, "a", "b"), days
    return np.column_stack([x.astype(str) for x in cells])


def tables():
    options = {"depth": 1, "width": 2, "num_centers": 3, "members": 1, "steps": 20}
    pairs = (DeepRKHMRegressor, y), (DeepRKHMClassifier, y > 0)
    return [cls(**options).fit(mixed(X), targets).model_ for cls, targets in pairs]


def checkpointed(path, **options):
    """Least squares by Adam, in full batches."""

    def objective(weights, batch, *, key):
        return jnp.mean((batch[0] @ weights - batch[1]) ** 2)

    options |= {"objective": objective, "optimizer": optax.adam(0.1), "steps": 8, "check_every": 4}
    return dk.fit(jnp.zeros(4), X.round(3), y.round(3), checkpoint=path, key=KEY, **options)


def interrupt(progress):
    if progress.step == 40:
        raise KeyboardInterrupt


def trained(model, path, **options):
    """Under the default optimizer, with validation and patience."""
    options |= {"steps": 60, "check_every": 20, "validation": (NEW, y[:3]), "patience": 9}
    return dk.fit(model, X, y, checkpoint=path, key=KEY, **options)


def deep_run(path, centers="propagated", **options):
    specs = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(width)) for width in (4, 1)]
    objective = dk.Objective(dk.losses.log_mse, {"norm": regularizers.RKHMNorm(1e-2)})
    model = dk.DeepRKHM.from_data(X, specs, num_centers=4, centers=centers, key=KEY)
    return trained(model, path, objective=objective, batch_size=6, **options)


def process_run(path, **options):
    return trained(gp.GaussianProcess.from_data(X, kernels.Matern52()), path, **options)


def sparse_run(path, **options):
    return trained(gp.GaussianProcess(kernels.RBF(9.0), 1e-4, centers=X[:9]), path, **options)


# Each was interrupted in its second check, and its .npy file has the objective of an unbroken run.
RUNS = {
    "deep_checkpoint": deep_run,
    "free_checkpoint": lambda path, **options: deep_run(path, "free", **options),
    "process_checkpoint": process_run,
}


def predict(model):
    return model.predict(NEW)


def moments(posterior):
    return posterior.mean_and_variance(NEW)


def sparse():
    return gp.GaussianProcess(kernels.RBF(), centers=X[:4])


def with_means():
    means = gp.ConstantMean(0.5), gp.LinearMean(np.arange(4.0), 1.0)
    first, second = (gp.GaussianProcess(kernels.RBF(), mean=mean) for mean in means)
    return first.condition(X, y), second.condition(X, y).draw(key=KEY, num_features=8)


def observed():
    seen, noise = np.arange(48).reshape(12, 4) % 5 > 0, np.arange(1.0, 5.0) / 10
    solver = gp.ConjugateGradients(key=KEY, rank=4, tolerance=1e-6)
    return (
        gp.GaussianProcess(kernels.RBF(), noise).condition(X, X, observed=seen),
        gp.GaussianProcess(kernels.RBF(), solver=solver).condition(X, X, known_noise=y**2),
    )


def variational():
    likelihoods = gp.Gaussian(), gp.StudentT(), gp.Bernoulli(), gp.Poisson(), gp.Heteroscedastic()
    kernel, rng = kernels.RBF(), np.random.default_rng(0)
    for prior in (dk.priors.Gamma(2, 1), dk.priors.LogNormal()):
        kernel = kernels.RBF() + dk.with_prior(kernels.RBF(), lambda k: k.variance, prior) * kernel
    build = functools.partial(gp.VariationalGP, kernel, centers=X[:4])
    models = [perturbed(build(likelihood=x), rng, 0.1) for x in (*likelihoods, gp.Softmax(3))]
    return [dk.replace(model, lambda x: x._distribution.pull, 2.0) for model in models]


def correlated(kernel, **options):
    return gp.GaussianProcess(kernel, **options).condition(X, X)


def symmetric():
    """Weights and moments are saved in a group's irreducible axes, which must not move."""
    square = symmetries.Permutations([[1, 2, 3, 0], [0, 3, 2, 1]], [1, -1])
    kernel = kernels.Equivariant(kernels.RBF(), square)
    return (
        chain(X, dk.LayerSpec(kernel)),
        chain(X, dk.CirculantSpec(kernels.RBF(), 2, modes=2, num_centers=2, init=1.0)),
        gp.GaussianProcess(kernel, centers=X[:2]).condition(X, X**3),
    )


def words():
    def layer(symmetry):
        return dk.LayerSpec(kernels.Equivariant(kernels.RBF(), symmetry))

    specs = map(layer, (symmetries.Rotations(), symmetries.Conjugation()))
    return chain(MATRICES, *specs, head=heads.UnitTrace())


def operators():
    model = transfer.TransferOperator(kernels.RBF(), 2, centers=X[:4], reversible=True)
    spectra = vectors().pf_operator(X, rank=2), rkhm.pca(kernels.RBF(), X, 2)
    return model, model.condition(X[:-1], X[1:]), *spectra


def spectra(parts):
    model, dynamics, operator, components = parts
    functions = dynamics.eigenfunctions, dynamics.left_eigenfunctions, components.transform
    return [
        *(function(NEW) for function in functions),
        dynamics.predict(NEW, steps=2)[:, :2] * model.ridge * 1e6,
        operator.left_singular_functions.predict(NEW[:, :3]),
    ]


# How each was built, and how it is used.
KINDS = {
    "vectors": (vectors, predict),
    "free_centers": (lambda: vectors(centers="free"), predict),
    "matrices": (matrices, lambda model: model.predict(NEW.reshape(3, 2, 2))),
    "patches": (patches, lambda model: model.predict(IMAGES[:3] + 0.3)),
    "kernels": (scalar_kernels, lambda kernel: kernel.gram(NEW, X)),
    "simple_kernels": (simple_kernels, lambda kernel: kernel.gram(X)),
    "regularizers": (
        lambda: (
            vectors(),
            regularizers.PerronFrobenius(),
            regularizers.GramSpectrum(),
            regularizers.RKHMNorm(),
        ),
        lambda parts: [term(parts[0], (NEW, None)) for term in parts[1:]],
    ),
    "predictor": (
        lambda: dk.Predictor(vectors(), Scaler.from_data(X), Scaler.from_data(X[:, :2])),
        predict,
    ),
    "labeller": (
        labeller,
        lambda model: (model.predict(IMAGES) == "yes") + 1.0 + jax.vmap(model.model)(IMAGES)[:, 0],
    ),
    "process": (sparse, lambda model: model.log_marginal_likelihood(X, y)),
    "ridge": (lambda: gp.KernelRidge(kernels.RBF()), lambda model: model.leave_one_out_error(X, y)),
    "posterior": (lambda: gp.GaussianProcess(kernels.RBF()).condition(X, y), moments),
    "means": (with_means, lambda parts: [*map(predict, parts)]),
    "observed": (observed, lambda parts: [*map(moments, parts)]),
    "variational": (
        variational,
        lambda models: np.hstack(
            [np.ravel(x.predict(NEW) * dk.priors.log_density(x)) for x in models]
        ),
    ),
    "sparse_posterior": (lambda: sparse().condition(X, y), moments),
    "correlated_posterior": (
        lambda: gp.GaussianProcess(kernels.Separable(kernels.RBF(), np.eye(2) + 1)).condition(
            X, X[:, :2]
        ),
        moments,
    ),
    "block_posterior": (lambda: correlated(kernels.MatrixProduct(kernels.RBF())), moments),
    "identity_posterior": (lambda: correlated(kernels.Separable(kernels.RBF())), moments),
    "sparse_correlated_posterior": (
        lambda: correlated(kernels.Separable(kernels.RBF(), np.eye(4) + 1), centers=X[:4]),
        moments,
    ),
    "precise_posterior": (lambda: correlated(kernels.RBF(), noise_variance=1e-5), moments),
    "expansion": (lambda: sparse().solve_iteratively(X, y), predict),
    "laplace": (
        lambda: gp.GaussianProcessClassifier(kernels.RBF()),
        lambda model: model.log_marginal_likelihood(X, y > 0),
    ),
    "laplace_posterior": (
        lambda: gp.GaussianProcessClassifier(kernels.RBF()).condition(X, y > 0),
        lambda posterior: posterior.predict_proba(NEW),
    ),
    "three_class_posterior": (
        lambda: gp.GaussianProcessClassifier(kernels.RBF(), 3).condition(X, np.arange(12) % 3),
        lambda posterior: posterior.predict_proba(NEW),
    ),
    "mercer": (
        lambda: gp.mercer_expansion(kernels.RBF(), X, rank=2),
        lambda e: e.eigenfunctions(NEW),
    ),
    "symmetric": (symmetric, lambda parts: [*map(predict, parts[:2]), *moments(parts[2])]),
    "operators": (operators, spectra),
    "words": (words, lambda model: model.predict(NEW.reshape(3, 2, 2))),
    "columnwise": (
        lambda: chain(X, dk.LayerSpec(kernels.Columnwise(kernels.RBF()), algebras.Diagonal(4))),
        predict,
    ),
    "tables": (
        tables,
        lambda x: [x[0].predict_quantiles(mixed(NEW), [0.1, 0.7]), x[1].predict_proba(mixed(NEW))],
    ),
    "regressor": (lambda: estimator(DeepRKHMRegressor, y), lambda model: model.predict(NEW, True)),
    "classifier": (lambda: estimator(DeepRKHMClassifier, y > 0), lambda m: m.predict_proba(NEW)),
}


def files_of(names):
    """Those of every format."""
    return sorted(path for name in names for path in FILES.glob(f"*/{name}.safetensors"))


if __name__ == "__main__":
    FOLDER = FILES / f"format_{dk.serialization.FORMAT_VERSION}"
    FOLDER.mkdir(exist_ok=True)
    for name, (build, use) in KINDS.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            model = build()
            expected = np.asarray(use(model))
            dk.save(path, model)
            np.save(path.with_suffix(".npy"), expected)
    if not (path := FOLDER / "checkpoint.safetensors").exists():
        with contextlib.suppress(ZeroDivisionError):
            checkpointed(path, callbacks=[lambda progress: 0 / (progress.step - 8)])
        np.save(path.with_suffix(".npy"), checkpointed(None).model)
    for name, run in {**RUNS, "sparse_checkpoint": sparse_run}.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            with contextlib.suppress(KeyboardInterrupt):
                run(path, callbacks=[interrupt])
            np.save(path.with_suffix(".npy"), run(None).history["objective"])
