"""GPyTorch's exact GP, SVGP, deep kernel learning and deep GP, on scaled Matérn-5/2 kernels."""

import contextlib
import itertools
import math
import time

import gpytorch
import numpy as np
import torch
from sklearn.cluster import KMeans

from .torch_paths import DEVICE

BATCH_SIZE, RATE, NATURAL_RATE = 512, 1e-2, 0.1


def exact_gp(X, y, steps=100):
    X, y = _tensor(X, torch.float64), _tensor(y, torch.float64)
    model = _Exact(X, y).to(X)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with gpytorch.settings.max_cholesky_size(math.inf):
        for _ in range(steps):
            optimizer.zero_grad()
            (-likelihood(model(X), y)).backward()
            optimizer.step()
    return _predictor(model, model.likelihood, torch.float64)


def iterative_step(X, y, noise, lengthscale, keops, **settings):
    """A call that gives the exact GP's loss and its gradient, by conjugate gradients."""
    torch.manual_seed(0)
    X, y = _tensor(X), _tensor(y)
    model = _Exact(X, y, gpytorch.kernels.keops if keops else gpytorch.kernels).to(X)
    model.likelihood.noise, model.kernel.outputscale = noise, 1.0
    model.kernel.base_kernel.lengthscale = lengthscale
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def call():
        model.zero_grad()
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(getattr(gpytorch.settings, name)(value))
            (loss := -likelihood(model(X), y)).backward()
        return loss.item()

    return call


def svgp(X, y, seconds, centers=256, binary=False, natural=False):
    """With `binary` targets, the mean that it predicts is the probability of a 1."""
    torch.manual_seed(0)
    model = _Variational(torch.nn.Identity(), _tensor(X), centers, natural)
    return _train(model, X, y, seconds, binary, natural)


def dkl(X, y, seconds):
    torch.manual_seed(0)
    sizes = itertools.pairwise([X.shape[1], 256, 256, 8])
    links = [link for pair in sizes for link in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    network = torch.nn.Sequential(*links[:-1]).to(DEVICE)
    return _train(_Variational(network, _tensor(X)), X, y, seconds)


def deep_gp(X, y, seconds):
    torch.manual_seed(0)
    with gpytorch.settings.num_likelihood_samples(1):
        return _train(_Deep(_tensor(X)), X, y, seconds)


def _tensor(values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype, device=DEVICE)


def _matern(inputs, batch=(), kernels=gpytorch.kernels):
    shape = torch.Size(batch)
    kernel = kernels.MaternKernel(2.5, ard_num_dims=inputs, batch_shape=shape)
    kernel.lengthscale = inputs**0.5
    return gpytorch.kernels.ScaleKernel(kernel, batch_shape=shape)


def _k_means(points, count):
    points = points.detach().cpu().numpy()
    rows = np.random.default_rng(0).permutation(len(points))[:5000]
    return _tensor(KMeans(count, n_init=1, random_state=0).fit(points[rows]).cluster_centers_)


def _strategy(model, points, batch=(), natural=False):
    name = "Natural" if natural else "Cholesky"
    form = getattr(gpytorch.variational, f"{name}VariationalDistribution")
    posterior = form(len(points), torch.Size(batch))
    return gpytorch.variational.VariationalStrategy(
        model, points.expand(*batch, *points.shape).clone(), posterior
    )


class _Prior:
    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


class _Exact(_Prior, gpytorch.models.ExactGP):
    def __init__(self, X, y, kernels=gpytorch.kernels):
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), _matern(X.shape[1], (), kernels)


class _Variational(_Prior, gpytorch.models.ApproximateGP):
    def __init__(self, features, X, centers=256, natural=False):
        points = _k_means(features(X), centers)
        super().__init__(_strategy(self, points, natural=natural))
        self.features = features
        self.mean, self.kernel = gpytorch.means.ConstantMean(), _matern(points.shape[1])

    def __call__(self, X):
        return super().__call__(self.features(X))


class _DeepLayer(_Prior, gpytorch.models.deep_gps.DeepGPLayer):
    def __init__(self, points, outputs):
        inputs, batch = points.shape[1], () if outputs is None else (outputs,)
        super().__init__(_strategy(self, points, batch), inputs, outputs)
        self.kernel = _matern(inputs, batch)
        self.mean = (
            gpytorch.means.LinearMean(inputs, torch.Size(batch))
            if batch
            else gpytorch.means.ConstantMean()
        )


class _Deep(gpytorch.models.deep_gps.DeepGP):
    """The inner layer's mean starts as the identity, or as the leading principal components."""

    def __init__(self, X):
        super().__init__()
        points, width = _k_means(X, 128), min(X.shape[1], 8)
        projection = torch.eye(width, device=DEVICE)
        if width < X.shape[1]:
            projection = torch.linalg.svd(X, full_matrices=False).Vh[:width]
        self.inner = _DeepLayer(points, width)
        self.inner.mean.initialize(weights=projection[..., None], bias=0.0)
        self.last = _DeepLayer(points @ projection.T, None)

    def forward(self, X):
        return self.last(self.inner(X))


def _train(model, X, y, seconds, binary=False, natural=False):
    """Adam, and if asked natural gradients, with a cosine decay over the time allowed.

    Noise, lengthscales and output scales get ten times the rate, without which they underfit.
    """
    X, y, kinds = _tensor(X), _tensor(y), gpytorch.likelihoods
    likelihood = kinds.BernoulliLikelihood() if binary else kinds.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(X)).to(DEVICE)
    named = [(name, p) for name, p in bound.named_parameters() if "natural_" not in name]
    optimizers = [
        (torch.optim.Adam([p for name, p in named if ("raw_" in name) == is_scale]), rate)
        for is_scale, rate in ((False, RATE), (True, 10 * RATE))
    ]
    if natural:
        optimizers.append(
            (gpytorch.optim.NGD(model.variational_parameters(), len(X)), NATURAL_RATE)
        )
    start = time.perf_counter()
    while (elapsed := (time.perf_counter() - start) / seconds) < 1:
        rows = torch.randperm(len(X), device=DEVICE)[:BATCH_SIZE]
        bound.zero_grad()
        (-bound(model(X[rows]), y[rows]).mean()).backward()
        for optimizer, rate in optimizers:
            optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * elapsed)) / 2
            optimizer.step()
    return _predictor(model, likelihood, torch.float32)


def _predictor(model, likelihood, dtype):
    model.eval(), likelihood.eval()

    def moments(X):
        normal = likelihood(model(X))
        means, variances = torch.atleast_2d(normal.mean, normal.variance)  # a deep GP's draws
        return torch.stack([means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()])

    @torch.no_grad()
    def predict(X):
        with gpytorch.settings.max_cholesky_size(math.inf):
            chunks = [moments(chunk) for chunk in _tensor(X, dtype).split(256)]
        return tuple(torch.cat(chunks, dim=1).cpu().numpy())

    return predict
