"""Single operations in other libraries. Each function returns the call that is timed.

The GPs have an RBF kernel of lengthscale 2 and a noise variance of 0.1.
"""

import numpy as np
import scipy.linalg


def _tensors(*arrays):
    import torch

    from .torch_paths import DEVICE

    return [torch.as_tensor(array, device=DEVICE) for array in arrays]


def _fetched(tensor):
    """One entry on the host, which waits for the device."""
    return tensor.flatten()[0].item()


def sklearn_gram(X, Z, lengthscale):
    from sklearn.metrics.pairwise import rbf_kernel

    return lambda: rbf_kernel(X, Z, gamma=0.5 / lengthscale**2)


def torch_gram(X, Z, lengthscale):
    import torch

    X, Z = _tensors(X, Z)
    return lambda: _fetched(torch.cdist(X, Z).square_().mul_(-0.5 / lengthscale**2).exp_())


def keops_product(X, y, lengthscale):
    from pykeops.torch import LazyTensor

    X, y = _tensors(X / (lengthscale * 2**0.5), y)
    gram = (-LazyTensor(X[:, None]).sqdist(LazyTensor(X[None]))).exp()
    return lambda: _fetched(gram @ y[:, None])


def torch_product(X, y, lengthscale):
    import torch

    X, y = _tensors(X / (lengthscale * 2**0.5), y)
    tiles = X.split(max(1, (2**19 if X.is_cpu else 2**26) // len(X)))
    return lambda: _fetched(
        torch.cat([torch.cdist(x, X).square_().neg_().exp_() @ y for x in tiles])
    )


def scipy_pf_norm(gram_in, gram_out):
    ridge, top = 1e-3 * np.eye(len(gram_in), dtype=gram_in.dtype), [len(gram_in) - 1] * 2
    return lambda: scipy.linalg.eigvalsh(gram_out + ridge, gram_in + ridge, subset_by_index=top)


def numpy_loss(outputs, targets):
    def call():
        rows = (outputs - targets).reshape(-1, outputs.shape[-1])
        return np.linalg.eigvalsh(rows.T @ rows / len(outputs))[-1]

    return call


def _sklearn_process():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    return GaussianProcessRegressor(kernels.RBF(2.0), alpha=0.1, optimizer=None)


def sklearn_likelihood(X, y):
    model = _sklearn_process()
    return lambda: model.fit(X, y).log_marginal_likelihood_value_


def sklearn_posterior(X, y, new):
    model = _sklearn_process()
    return lambda: model.fit(X, y).predict(new, return_std=True)


def sklearn_draws(X):
    model = _sklearn_process()
    return lambda: model.sample_y(X, 5)


def sklearn_classifier(X, y, new):
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels

    model = GaussianProcessClassifier(kernels.RBF(2.0), optimizer=None)
    return lambda: model.fit(X, y).predict_proba(new)


def sklearn_mercer(X):
    from sklearn.decomposition import KernelPCA

    model = KernelPCA(20, kernel="rbf", gamma=1 / 8, eigen_solver="arpack")
    return lambda: model.fit(X).eigenvalues_


def _gpytorch(question, X, y, *new, centers=0):
    """By Cholesky, as ours is."""
    import gpytorch
    import torch

    from .gpytorch_models import _Exact

    X, y, *new = _tensors(X, y, *new)
    model = _Exact(X, y)
    model.kernel, model.likelihood.noise = gpytorch.kernels.RBFKernel(), 0.1
    model.kernel.lengthscale = 2.0
    if centers:
        points = X[:centers].clone()
        model.kernel = gpytorch.kernels.InducingPointKernel(model.kernel, points, model.likelihood)
    model.to(X)

    def call():
        with torch.no_grad(), gpytorch.settings.max_cholesky_size(np.inf):
            return _fetched(question(model.train(), X, y, *new))

    return call


def gpytorch_likelihood(X, y, centers=0):
    from gpytorch.mlls import ExactMarginalLogLikelihood

    def question(model, X, y):
        return ExactMarginalLogLikelihood(model.likelihood, model)(model(X), y)

    return _gpytorch(question, X, y, centers=centers)


def gpytorch_posterior(X, y, new):
    return _gpytorch(lambda model, X, y, new: model.eval()(new).variance, X, y, new)


PEERS = {
    "gram": {"scikit-learn": sklearn_gram, "PyTorch": torch_gram},
    "product": {"KeOps": keops_product, "PyTorch": torch_product},
    "pf_norm": {"SciPy": scipy_pf_norm},
    "loss": {"NumPy": numpy_loss},
    "likelihood": {"scikit-learn": sklearn_likelihood, "GPyTorch": gpytorch_likelihood},
    "posterior": {"scikit-learn": sklearn_posterior, "GPyTorch": gpytorch_posterior},
    "draws": {"scikit-learn": sklearn_draws},
    "sparse": {"GPyTorch": lambda X, y: gpytorch_likelihood(X, y, centers=200)},
    "classifier": {"scikit-learn": sklearn_classifier},
    "mercer": {"scikit-learn": sklearn_mercer},
}
