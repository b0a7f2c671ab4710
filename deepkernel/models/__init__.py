"""Deep chains of kernel layers, and models that take data in its own units."""

from .deep_rkhm import DeepRKHM
from .prediction import predict
from .predictor import Predictor, Scaler

__all__ = ["DeepRKHM", "Predictor", "Scaler", "predict"]
