"""The model that the estimators fit: deep RKHMs, their residuals nearby, and one exact layer."""

from .kriging import LocalKriging
from .model import Blend, Estimates, Member
from .predictors import BlendClassifier, BlendRegressor

__all__ = ["Blend", "BlendClassifier", "BlendRegressor", "Estimates", "LocalKriging", "Member"]
