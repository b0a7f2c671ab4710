"""Training and test rows, on the host and in their own units."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Dataset:
    """Training and test rows."""

    X_train: np.ndarray
    y_train: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    is_classification: bool
    columns: tuple[str, ...] | None = None  # the inputs' names, in a table


def split(
    X: np.ndarray, y: np.ndarray, test_fraction: float, *, is_classification: bool, seed: int
) -> Dataset:
    """Hold out a random share of the rows, the same of every class."""
    from sklearn.model_selection import train_test_split  # reading a file need not wait for it

    classes = y if is_classification else None
    parts = train_test_split(X, y, test_size=test_fraction, random_state=seed, stratify=classes)
    X_train, X_test, y_train, y_test = map(np.asarray, parts)
    return Dataset(X_train, y_train, X_test, y_test, is_classification)


def digits(test_fraction: float = 0.25, *, seed: int) -> Dataset:
    """scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak), as 8×8 matrices."""
    from sklearn.datasets import load_digits

    X, y = map(np.asarray, load_digits(return_X_y=True))
    return split(X.reshape(-1, 8, 8), y, test_fraction, is_classification=True, seed=seed)
