"""The `[data]` table."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo

from .. import datasets
from ..checks import require_numbers
from ..datasets import Dataset
from .section import Section

Fraction = Annotated[float, Field(gt=0, lt=1)]
Scaling = Literal["standard", "shared", "none"]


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
        y = y.ravel() if is_classification else y
        return datasets.split(
            X, y, self.test_fraction, is_classification=is_classification, seed=seed
        )


DataConfig = Annotated[Digits | ArrayFile, Field(discriminator="source")]
