"""Reading data, and the built-in sets."""

from .dataset import Dataset, digits, split
from .files import read_array

__all__ = ["Dataset", "digits", "read_array", "split"]
