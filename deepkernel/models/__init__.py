"""Deep chains of kernel layers, and models that take data in its own units."""

from .bound_estimate import BoundEstimate, estimate_bound
from .deep_rkhm import DeepRKHM
from .predictor import Predictor
from .scaling import Scaler, Warp

__all__ = ["BoundEstimate", "DeepRKHM", "Predictor", "Scaler", "Warp", "estimate_bound"]
