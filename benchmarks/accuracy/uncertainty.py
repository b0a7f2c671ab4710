"""A variational GP on a deep RKHM's features, against GPyTorch's deep kernel learning."""

from pathlib import Path

import jax
import numpy as np
from scipy import stats

import deepkernel as dk
from deepkernel import algebras, gp, kernels

from ..timing import describe_machine, fresh, stopwatch
from ..uci import LARGE, load_split, rmse, score


def theirs(folder, name, split):
    from ..peers.gpytorch_models import dkl

    return score(lambda X, y: dkl(X, y, 30), *load_split(folder, name, split))


def ours(folder, name, split, likelihood):
    (X, y), (X_test, y_test) = load_split(folder, name, split)
    with stopwatch() as row:
        key, width, prior = jax.random.key(0), max(16, X.shape[1]), dk.priors.Normal(0, 0.15)
        layers = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(w)) for w in (width, width, 4)]
        features = dk.DeepRKHM.from_data(X, layers, key=key)
        features = dk.with_prior(features, lambda f: [x.weights for x in f.chain], [prior] * 3)
        kernel, likelihood = kernels.Matern52().compose(features), getattr(gp, likelihood)()
        model = gp.VariationalGP.from_data(
            X, kernel, likelihood=likelihood, num_centers=64, key=key
        )
        options = {"batch_size": 256, "steps": 4000, "progress": False, "key": key}
        if isinstance(likelihood, gp.Heteroscedastic):  # which needs stopping early
            held, kept = np.split(np.random.default_rng(0).permutation(len(X)), [len(X) // 10])
            options |= {"validation": (X[held], y[held]), "patience": 20, "check_every": 200}
            X, y = X[kept], y[kept]
        model = dk.fit(model, X, y, **options).model
    return {
        "seconds": row["seconds"] + row["compile_seconds"],
        "rmse": rmse(model.predict(X_test), y_test),
        "nll": float(model.loss(X_test, y_test)),
        "coverage": np.mean(np.abs(chance_below(model, X_test, y_test) - 0.5) <= 0.475),
    }


def chance_below(model, X, y):
    """The predictive distribution function at each target."""
    if not isinstance(tails := model.likelihood, gp.StudentT):
        mean, variance = model.mean_and_variance(X)
        return stats.norm.cdf(y, mean, variance**0.5)
    mean, variance = map(np.asarray, model.latent().mean_and_variance(X))
    latent = mean + variance**0.5 * stats.norm.ppf(np.arange(0.5, 500) / 500)[:, None]
    return stats.t.cdf(y, float(tails.degrees_of_freedom), latent, float(tails.scale)).mean(axis=0)


def main(uci: Path, split: int = 0):
    print(describe_machine())
    for name in LARGE:
        rows = {"DKL": fresh("accuracy.uncertainty.theirs", uci, name, split)}
        for likelihood in ("Gaussian", "StudentT", "Heteroscedastic"):
            rows[likelihood] = fresh("accuracy.uncertainty.ours", uci, name, split, likelihood)
        for model, row in rows.items():
            print(name, model, *(f"{key} {value:.3f}" for key, value in row.items()), flush=True)
