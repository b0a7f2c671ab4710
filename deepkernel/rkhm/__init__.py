"""Functions in a kernel's RKHM: the one expansion, measures and their embeddings, and spectra."""

from .components import PrincipalComponents, pca
from .embeddings import MMDTest, mean_embedding, mmd_test, squared_mmd
from .expansion import Expansion
from .measures import EmpiricalMeasure, GaussianMeasure, Measure, UniformMeasure
from .mercer import MercerExpansion, mercer_expansion

__all__ = [
    "EmpiricalMeasure",
    "Expansion",
    "GaussianMeasure",
    "MMDTest",
    "Measure",
    "MercerExpansion",
    "PrincipalComponents",
    "UniformMeasure",
    "mean_embedding",
    "mercer_expansion",
    "mmd_test",
    "pca",
    "squared_mmd",
]
