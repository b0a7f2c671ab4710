"""Each public operation on `n` rows, as our call and as the peers' calls of the same thing.

A case returns a function of no arguments, and a dict of functions that each build a peer's.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import deepkernel as dk
from deepkernel import algebras, gp, kernels, losses

KEY = jax.random.key(0)
CASES = {}
_FOLDER = tempfile.TemporaryDirectory()


def case(name, *sizes):
    return lambda function: CASES.setdefault(name, (function, sizes))[0]


def data(n, inputs=7):
    rng = np.random.default_rng(n)
    X = rng.standard_normal((n, inputs), np.float32)
    return X, np.sin(X[:, 0] * X[:, 1]) + 0.2 * rng.standard_normal(n, np.float32)


def network(X, centers=96):
    layers = [dk.LayerSpec(kernels.Matern52(), algebras.Diagonal(w)) for w in (12, 12, 1)]
    return dk.DeepRKHM.from_data(X, layers, num_centers=centers, key=KEY)


def process():
    return gp.GaussianProcess(kernels.RBF(2.0), 0.1)


def peers(name, *arguments):
    from ..peers import operations

    return {peer: (lambda f=f: f(*arguments)) for peer, f in operations.PEERS[name].items()}


@case("Gram matrix, 40 inputs", 300, 5000)
def gram(n):
    (X, _), (Z, _), kernel = data(n, 40), data(n + 1, 40), kernels.RBF(8.0)
    return lambda: kernel.gram(X, Z), peers("gram", X, Z, 8.0)


@case("Gram times vector", 1500, 25_000)
def product(n):
    (X, y), kernel = data(n), kernels.RBF(2.0)
    return lambda: kernel.apply(X, X, y), peers("product", X, y, 2.0)


@case("`from_data`", 700, 300_000)
def from_data(n):
    X = data(n)[0]
    return lambda: network(X), {}


@case("`fit`, 200 steps of 192 rows", 700, 300_000)
def fit(n):
    X, y = data(n)
    model = network(X)
    return lambda: dk.fit(model, X, y, steps=200, batch_size=192, key=KEY).model, {}


@case("`predict`", 10, 300_000)
def predict(n):
    model, X = network(data(700)[0]), data(n)[0]
    return lambda: model.predict(X), {}


@case("A layer's `apply`", 100, 100_000)
def layer(n):
    first, X = network(data(700)[0]).layers[0], data(n)[0]
    return lambda: first.apply(X), {}


@case("A layer's `norm`, by centers", 50, 1500)
def norm(n):
    last = network(data(2000)[0], n).layers[-1]
    return last.norm, {}


@case("`pf_norm` of two matrices", 150, 1500)
def pf_norm(n):
    X = data(n)[0]
    grams = [np.asarray(kernels.Matern32(2.0).gram(x)) for x in (X, np.tanh(X))]
    return lambda: dk.pf_norm(*grams), peers("pf_norm", *grams)


@case("Operator-norm loss, 12×12", 200, 50_000)
def loss(n):
    outputs, targets = (data(n + i, 144)[0][:n].reshape(n, 12, 12) for i in (0, 1))
    return lambda: losses.operator_norm(outputs, targets), peers("loss", outputs, targets)


@case("`estimate_bound`", 150, 1500)
def bound(n):
    X, y = data(n)
    model = network(X)
    return lambda: dk.estimate_bound(model, X, y).gap_estimate, {}


@case("GP likelihood", 200, 3000)
def likelihood(n):
    model, rows = process(), data(n)
    return lambda: model.log_marginal_likelihood(*rows), peers("likelihood", *rows)


@case("GP `condition`, then 500 variances", 200, 3000)
def posterior(n):
    model, rows, new = process(), data(n), data(500)[0]
    return lambda: model.condition(*rows).mean_and_variance(new), peers("posterior", *rows, new)


@case("GP leave-one-out error", 200, 3000)
def leave_one_out(n):
    model, rows = process(), data(n)
    return lambda: model.leave_one_out_error(*rows), {}


@case("GP prior draws", 200, 2000)
def draws(n):
    model, X = process(), data(n)[0]
    return lambda: model.sample(X, 5, key=KEY), peers("draws", X)


@case("Sparse GP likelihood, 200 centers", 1000, 100_000)
def sparse(n):
    X, y = data(n)
    model = gp.GaussianProcess(kernels.RBF(2.0), 0.1, centers=X[:200])
    return lambda: model.log_marginal_likelihood(X, y), peers("sparse", X, y)


@case("GP classifier, then 500 rows", 200, 2000)
def classifier(n):
    (X, y), new = data(n), data(500)[0]
    model = gp.GaussianProcessClassifier(kernels.RBF(2.0), num_classes=2)
    return lambda: model.condition(X, y > 0).predict_proba(new), peers("classifier", X, y > 0, new)


@case("Mercer expansion, rank 20", 200, 2500)
def mercer(n):
    kernel, X = kernels.RBF(2.0), data(n)[0]
    return lambda: gp.mercer_expansion(kernel, X, rank=20).eigenvalues, peers("mercer", X)


@case("Quadrature", 200, 3000)
def quadrature(n):
    fitted, measure = process().condition(*data(n)), gp.GaussianMeasure(np.zeros(7), np.ones(7))
    return lambda: fitted.integrate(measure), {}


@case("`save` and `load`, by centers", 50, 2000)
def files(n):
    model, path = network(data(2000)[0], n), Path(_FOLDER.name, "model.safetensors")
    return lambda: (dk.save(path, model), dk.load(path)), {}


@case("Regressor's `fit`", 600, 40_000)
def regressor(n):
    from deepkernel.estimators import DeepRKHMRegressor

    rows = data(n)
    return lambda: DeepRKHMRegressor().fit(*rows).recipe_.steps, {}


@case("Regressor's `predict`, a ninth as many", 600, 44_000)
def regressor_predict(n):
    from deepkernel.estimators import DeepRKHMRegressor

    fitted, new = DeepRKHMRegressor(steps=100).fit(*data(n)), data(n // 9)[0]
    return lambda: fitted.predict(new), {}


_CONFIG = """
data = { source = "file", path = "data.npz", task = "regression" }
training = { steps = 1000, batch_size = 192 }
model.layers = [
    { kernel = { type = "rbf" }, algebra = { type = "diagonal", dim = 12 } },
    { kernel = { type = "rbf" }, algebra = { type = "diagonal", dim = 1 } },
]
"""


def _command(n, *arguments):
    """In a new process each time, with a cache folder that is empty at first."""
    np.savez(Path(_FOLDER.name, "data.npz"), **dict(zip("Xy", data(n, 100), strict=True)))
    Path(_FOLDER.name, "run.toml").write_text(_CONFIG)
    places = {"XDG_CACHE_HOME": _FOLDER.name, "PYTHONPATH": str(Path(dk.__file__).parents[1])}
    script = "from deepkernel import cli; getattr(cli, 'main', cli.app)()"  # in any version
    command = [sys.executable, "-c", script, *arguments, "--overwrite"]
    return lambda: subprocess.check_output(command, cwd=_FOLDER.name, env=os.environ | places)


@case("`deepkernel train`, 100 inputs", 700, 100_000)
def train_command(n):
    return _command(n, "train", "run.toml", "--out", "run"), {}


@case("`deepkernel predict`", 700, 100_000)
def predict_command(n):
    dk.save(Path(_FOLDER.name, "model.safetensors"), network(data(700, 100)[0]))
    return _command(n, "predict", "model.safetensors", "data.npz", "--out", "out.csv"), {}
