"""One layer in closed form: kernel ridge, Gaussian processes, Mercer expansions, quadrature."""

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
from .means import ConstantMean, LinearMean
from .objectives import leave_one_out_error, negative_log_marginal_likelihood
from .paths import Path
from .posterior import Posterior
from .regression import GaussianProcess, KernelRidge

__all__ = [
    "ClassifierPosterior",
    "ConstantMean",
    "EmpiricalMeasure",
    "Expansion",
    "GaussianMeasure",
    "GaussianProcess",
    "GaussianProcessClassifier",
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
