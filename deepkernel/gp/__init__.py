"""Gaussian processes, exact and variational; kernel ridge; Mercer expansions; quadrature."""

from ..rkhm import (
    EmpiricalMeasure,
    Expansion,
    GaussianMeasure,
    Measure,
    MercerExpansion,
    UniformMeasure,
    mercer_expansion,
)
from .classification import ClassifierPosterior, GaussianProcessClassifier
from .elbo import NegativeELBO
from .likelihoods import (
    Bernoulli,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    Poisson,
    Softmax,
    StudentT,
)
from .means import ConstantMean, LinearMean
from .objectives import leave_one_out_error, negative_log_marginal_likelihood
from .paths import Path
from .posterior import Posterior
from .regression import GaussianProcess, KernelRidge
from .solvers import ConjugateGradients, Convergence, Estimate
from .variational import VariationalGP

__all__ = [
    "Bernoulli",
    "ClassifierPosterior",
    "ConjugateGradients",
    "ConstantMean",
    "Convergence",
    "EmpiricalMeasure",
    "Estimate",
    "Expansion",
    "Gaussian",
    "GaussianMeasure",
    "GaussianProcess",
    "GaussianProcessClassifier",
    "Heteroscedastic",
    "KernelRidge",
    "Likelihood",
    "LinearMean",
    "Measure",
    "MercerExpansion",
    "NegativeELBO",
    "Path",
    "Poisson",
    "Posterior",
    "Softmax",
    "StudentT",
    "UniformMeasure",
    "VariationalGP",
    "leave_one_out_error",
    "mercer_expansion",
    "negative_log_marginal_likelihood",
]
