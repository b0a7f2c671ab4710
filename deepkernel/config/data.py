"""The `[data]` table."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)

from .. import datasets
from ..checks import require_numbers
from ..datasets import Dataset
from ..datasets.mnist_files import rank_in_class
from .section import Section

Fraction = Annotated[float, Field(gt=0, lt=1)]
Scaling = Literal["standard", "shared", "none"] | PositiveFloat


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path()) / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(_beside_config)]


class _Source(Section):
    shape: list[PositiveInt] | None = None
    scale_inputs: Scaling = "standard"
    scale_targets: Scaling = "standard"


class Digits(_Source):
    source: Literal["digits"]
    test_fraction: Fraction = 0.25
    scale_inputs: Scaling = "shared"

    def load(self, seed: int) -> Dataset:
        return datasets.digits(self.test_fraction, seed=seed)


class ArrayFile(_Source):
    source: Literal["file"]
    path: ConfigPath
    task: Literal["regression", "classification"]
    features: str = "X"
    target: str = "y"
    test_fraction: Fraction = 0.25

    def load(self, seed: int) -> Dataset:
        if self.path.suffix.lower() != ".npz":
            raise ValueError(f"data.path must be a .npz file with inputs and targets: {self.path}")
        X, y = (datasets.read_array(self.path, name) for name in (self.features, self.target))
        is_classification = self.task == "classification"
        # Checked before the shuffle, so that an error names the row in the file.
        require_numbers(X, self.features)
        if not is_classification or y.dtype.kind == "f":
            require_numbers(y, self.target)
        if is_classification and y.size != len(y):
            raise ValueError(f"{self.target} must have one label a row; got shape {y.shape}.")
        if is_classification and np.unique(y, return_counts=True)[1].min() < 2:
            raise ValueError(
                f"Some values of {self.target} occur only once, and a class needs two rows. If "
                'they are quantities, use task = "regression".'
            )
        y = y.ravel() if is_classification else y
        return datasets.split(
            X, y, self.test_fraction, is_classification=is_classification, seed=seed
        )


class Mnist(_Source):
    source: Literal["mnist", "mnist_5k"]
    folder: ConfigPath | None = None
    train_per_class: PositiveInt | None = None
    held_out_per_class: PositiveInt | None = None
    scale_inputs: Scaling = 255.0

    def load(self, seed: int) -> Dataset:
        data = datasets.mnist(self.folder) if self.source == "mnist" else datasets.mnist_5k()
        if self.source == "mnist_5k" and self.folder is not None:
            X_test, y_test = datasets.mnist_from_folder(self.folder, "test")
            data = replace(data, X_test=X_test, y_test=y_test)
        X, y = data.X_train, data.y_train
        held = rank_in_class(y[::-1])[::-1] < (self.held_out_per_class or 0)
        if held.any():
            data = replace(data, X_test=X[held], y_test=y[held])
        available = np.bincount(y[~held], minlength=10).min()
        if available < (self.train_per_class or 1):
            raise ValueError(
                f"Only {available} training images of a class are left. Lower "
                "data.train_per_class or data.held_out_per_class."
            )
        trains = ~held & (rank_in_class(y) < (self.train_per_class or len(y)))
        return replace(data, X_train=X[trains], y_train=y[trains])


class Synthetic(_Source):
    source: Literal["squared_projections", "noisy_squares"]
    train: PositiveInt | None = None
    test: PositiveInt | None = None
    dim: PositiveInt | None = None
    noise: NonNegativeFloat | None = None
    scale_inputs: Scaling = "none"
    scale_targets: Scaling = "none"

    def load(self, seed: int) -> Dataset:
        arguments = self.arguments("source", *_Source.model_fields)
        return getattr(datasets, self.source)(**arguments, seed=seed)


DataConfig = Annotated[Digits | ArrayFile | Mnist | Synthetic, Field(discriminator="source")]
