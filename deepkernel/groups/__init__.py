"""Finite groups that permute coordinates."""

from .actions import Action, Cyclic, Permuting
from .representations import Table, checked_generators, independent_elements

__all__ = ["Action", "Cyclic", "Permuting", "Table", "checked_generators", "independent_elements"]
