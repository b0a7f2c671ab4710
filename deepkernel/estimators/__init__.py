"""scikit-learn estimators, with one default for every table."""

from .interface import DeepRKHMClassifier, DeepRKHMRegressor

__all__ = ["DeepRKHMClassifier", "DeepRKHMRegressor"]
