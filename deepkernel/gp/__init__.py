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
    "Gaussian",
    "Likelihood",
    "Poisson",
    "Softmax",
    "StudentT",
    "NegativeELBO",
    "ConjugateGradients",
    "Convergence",
    "Estimate",
    "VariationalGP",
    "ClassifierPosterior",
    "ConstantMean",
    "EmpiricalMeasure",
    "Expansion",
    "GaussianMeasure",
    "GaussianProcess",
    "GaussianProcessClassifier",
    "Heteroscedastic",
    "KernelRidge",
    "LinearMean",
    "Measure",
    "MercerExpansion",
    "Path",
    "Posterior",
    "UniformMeasure",
    "leave_one_out_error",
    "mercer_expansion",
    "negative_log_marginal_likelihood",
]
