"""The exact GP in float32: against scikit-learn's float64, and with learned lengthscales."""

from pathlib import Path

import jax
import numpy as np
import optax
from sklearn import gaussian_process as sk

import deepkernel as dk
from deepkernel import gp, kernels

from ..uci import load_split, rmse


def compare_with_scikit_learn(folder):
    (X, y), (X_test, _) = load_split(folder, "concrete", 0)
    scales = np.full(8, 8**0.5)
    kernel = 1.0 * sk.kernels.Matern(scales, nu=2.5)
    noisy = kernel + sk.kernels.WhiteKernel(0.1)
    theirs = sk.GaussianProcessRegressor(noisy, alpha=0, optimizer=None).fit(X, y)
    mean, std = theirs.predict(X_test, return_std=True)
    likelihood, slopes = theirs.log_marginal_likelihood(noisy.theta, eval_gradient=True)
    classifier = sk.GaussianProcessClassifier(kernel, optimizer=None).fit(X, y > 0)

    model = gp.GaussianProcess(kernels.Matern52(scales), noise_variance=0.1)
    our_mean, our_variance = model.condition(X, y).mean_and_variance(X_test)
    value, gradient = jax.value_and_grad(lambda m: m.log_marginal_likelihood(X, y))(model)
    lengthscale, variance, noise = jax.tree.leaves(gradient)
    laplace = gp.GaussianProcessClassifier(model.kernel).condition(X, y > 0)
    ridge = gp.KernelRidge(model.kernel, 0.1 / len(X)).condition(X, y)
    pairs = {
        "mean": (our_mean, mean),
        "variance": (our_variance, std**2 - 0.1),
        "likelihood": (value, likelihood),
        "its gradient": (np.r_[variance, lengthscale, noise], slopes),
        "class probabilities": (laplace.predict_proba(X_test), classifier.predict_proba(X_test)),
        "ridge": (ridge.predict(X_test), mean),
    }
    for name, (ours, expected) in pairs.items():
        print(f"{name}: {np.abs(ours - expected).max() / np.abs(expected).max():.0e}")


def predict_with_gpytorch(X, y, X_test):
    """The same model in float64 with a constant mean, and as many Adam steps at the same rate."""
    import gpytorch
    import torch

    X, y, X_test = map(torch.as_tensor, (X, y, X_test))

    class Exact(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=X.shape[1])
            matern.lengthscale = X.shape[1] ** 0.5
            self.mean, self.kernel = (
                gpytorch.means.ConstantMean(),
                gpytorch.kernels.ScaleKernel(matern),
            )

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    model = Exact().double()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with gpytorch.settings.max_cholesky_size(len(X) + len(X_test)):
        for _ in range(100):
            optimizer.zero_grad()
            loss = -likelihood(model(X), y)
            loss.backward()
            optimizer.step()
        return model.eval()(X_test).mean.detach().numpy(), loss.item()


def learn_lengthscales(folder, name):
    (X, y), (X_test, y_test) = load_split(folder, name, 0)
    start = gp.GaussianProcess.from_data(X, kernels.Matern52())
    options = {"optimizer": optax.adam(0.1), "steps": 100, "key": jax.random.key(0)}
    for objective in (gp.negative_log_marginal_likelihood, gp.leave_one_out_error):
        model = dk.fit(start, X, y, objective=objective, **options).model
        error = rmse(model.condition(X, y).predict(X_test), y_test)
        loss = gp.negative_log_marginal_likelihood(model, (X, y))
        print(f"{name}, {objective.__name__}: test RMSE {error:.4f}, training NLL {loss:.3f}")
    try:
        predictions, loss = predict_with_gpytorch(X, y, X_test)
    except ModuleNotFoundError:
        print("GPyTorch is not installed, and is skipped")
    else:
        print(
            f"{name}, GPyTorch: test RMSE {rmse(predictions, y_test):.4f}, training NLL {loss:.3f}"
        )


def main(uci: Path):
    compare_with_scikit_learn(uci)
    for name in ("concrete", "energy", "airfoil"):
        learn_lengthscales(uci, name)
