"""The `[data]` table."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)

from ... import datasets
from ...checks import require_numbers
from ...datasets import Dataset
from ...datasets.mnist_files import rank_in_class
from ...datasets.tables import Column, Table
from .section import Section, keys_of

Fraction = Annotated[float, Field(gt=0, lt=1)]
Scaling = Literal["standard", "shared", "size", "none"] | PositiveFloat


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or {}).get("folder", Path()) / path.expanduser()).resolve()


ConfigPath = Annotated[Path, AfterValidator(_beside_config)]


class _Source(Section):
    shape: list[PositiveInt] | None = None
    scale_inputs: Scaling = "standard"
    scale_targets: Scaling = "standard"


class Digits(keys_of(datasets.digits, base=_Source, test_fraction=Fraction, seed=None)):
    source: Literal["digits"]
    scale_inputs: Scaling = "shared"

    def load(self, seed: int) -> Dataset:
        return datasets.digits(self.test_fraction, seed=seed)


_TEXT_KEYS = "separator decimal thousands encoding skip_rows"


class File(keys_of(Table.from_text, _TEXT_KEYS, base=_Source, skip_rows=NonNegativeInt)):
    source: Literal["file"]
    path: ConfigPath
    task: Literal["regression", "classification"]
    features: Column | list[Column] | None = None
    target: Column | list[Column] = "y"
    test_fraction: Fraction = 0.25

    def load(self, seed: int) -> Dataset:
        X, y, columns = self._arrays() if self.path.suffix.lower() == ".npz" else self._table()
        is_classification = self.task == "classification"
        if is_classification:
            if y.size != len(y):
                raise ValueError(f"{self.target} must have one label a row; got shape {y.shape}.")
            y = y.ravel() if y.dtype.kind in "biuf" else y.ravel().astype(str)
            labels, counts = np.unique(y, return_counts=True)
            if counts.min() < 2:
                raise ValueError(
                    f"The value {labels[counts.argmin()].item()!r} of {self.target} occurs only "
                    "once, and a class needs two rows. If the values are quantities, use "
                    'task = "regression".'
                )
        data = datasets.split(
            X, y, self.test_fraction, is_classification=is_classification, seed=seed
        )
        return replace(data, columns=columns)

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, None]:
        features, target = "X" if self.features is None else self.features, self.target
        if not isinstance(features, str) or not isinstance(target, str):
            raise ValueError("For a .npz file, data.features and data.target each name one array.")
        X, y = (datasets.read_array(self.path, name) for name in (features, target))
        # Checked before the shuffle, so that an error names the row in the file.
        require_numbers(X, features)
        if self.task == "regression" or y.dtype.kind == "f":
            require_numbers(y, target)
        else:
            Table(self.path, [target], [y.ravel()], np.arange(y.size)).labels(target)
        return X, y, None

    def _table(self) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
        needed = _listed(self.target) + _listed(self.features or [])
        table = datasets.read_table(**self.arguments(Table.from_text), needed=needed)
        targets = table.names_of(_listed(self.target))
        others = table.names_besides(targets) if self.features is None else _listed(self.features)
        features = table.names_of(others)
        if leaked := set(features) & set(targets):
            raise ValueError(f"{leaked.pop()!r} is both in data.features and in data.target.")
        if self.task == "classification":
            y = np.stack([table.labels(name) for name in targets], axis=1)
        else:
            y = table.numbers(targets)
        return table.numbers(features), y if len(targets) > 1 else y[:, 0], tuple(features)


def _listed(columns: Column | list[Column]) -> list[Column]:
    return columns if isinstance(columns, list) else [columns]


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


class _Synthetic(_Source):
    scale_inputs: Scaling = "none"
    scale_targets: Scaling = "none"

    def load(self, seed: int) -> Dataset:
        draw = getattr(datasets, dict(self)["source"])
        return draw(**self.arguments(draw), seed=seed)


class Projections(keys_of(datasets.squared_projections, base=_Synthetic, seed=None)):
    source: Literal["squared_projections"]


class Squares(keys_of(datasets.noisy_squares, base=_Synthetic, seed=None)):
    source: Literal["noisy_squares"]


class Burgers(keys_of(datasets.burgers, base=_Synthetic, seed=None)):
    source: Literal["burgers"]


DataConfig = Annotated[
    Burgers | Digits | File | Mnist | Projections | Squares, Field(discriminator="source")
]
