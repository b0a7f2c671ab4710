"""scikit-learn estimators, with one default for every table."""

import importlib
from typing import TYPE_CHECKING, Any

from .predictors import BlendClassifier, BlendRegressor

if TYPE_CHECKING:
    from .interface import DeepRKHMClassifier, DeepRKHMRegressor

__all__ = ["BlendClassifier", "BlendRegressor", "DeepRKHMClassifier", "DeepRKHMRegressor"]


def __getattr__(name: str) -> Any:
    """The estimators come on first use, so that their saved models load without scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".interface", __name__), name)
