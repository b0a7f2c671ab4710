"""Reading data, and the built-in sets."""

from .dataset import Dataset, digits, split
from .files import read_array, read_table, write_predictions
from .mnist_files import download_mnist, mnist, mnist_5k, mnist_from_folder
from .synthetic import burgers, noisy_squares, prinz, prinz_potential, squared_projections

__all__ = [
    "Dataset",
    "burgers",
    "digits",
    "download_mnist",
    "mnist",
    "mnist_5k",
    "mnist_from_folder",
    "noisy_squares",
    "prinz",
    "prinz_potential",
    "read_array",
    "read_table",
    "split",
    "squared_projections",
    "write_predictions",
]
