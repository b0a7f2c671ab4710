"""Functions in a kernel's RKHM: the one expansion, its centers, measures and Mercer's expansion."""

from .expansion import Expansion
from .measures import EmpiricalMeasure, GaussianMeasure, Measure, UniformMeasure
from .mercer import MercerExpansion, mercer_expansion

__all__ = [
    "EmpiricalMeasure",
    "Expansion",
    "GaussianMeasure",
    "Measure",
    "MercerExpansion",
    "UniformMeasure",
    "mercer_expansion",
]
