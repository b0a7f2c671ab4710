"""Symmetries of the data, for `kernels.Equivariant` and `kernels.Invariant`."""

from .base import Symmetry
from .conjugation import Conjugation
from .continuous import ContinuousGroup
from .finite import Permutations, Shifts
from .rotations import Rotations

__all__ = ["Conjugation", "ContinuousGroup", "Permutations", "Rotations", "Shifts", "Symmetry"]
