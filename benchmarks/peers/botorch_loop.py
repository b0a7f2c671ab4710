"""A round of Bayesian optimization in BoTorch, with its defaults."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

from .torch_paths import DEVICE


def proposer(seed, restarts, candidates):
    """A function from the points so far, in the unit cube, and their values to the next point."""
    torch.manual_seed(seed)

    def propose(X, y):
        X, y = (torch.as_tensor(part, dtype=torch.float64, device=DEVICE) for part in (X, y))
        model = SingleTaskGP(X, y[:, None])
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        bounds = torch.stack([torch.zeros_like(X[0]), torch.ones_like(X[0])])
        improvement = LogExpectedImprovement(model, y.max())
        point, _ = optimize_acqf(improvement, bounds, 1, restarts, candidates)
        return point[0].detach().cpu().numpy()

    return propose
