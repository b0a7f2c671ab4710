"""Perron–Frobenius operators: of a map between two kernels, and of a dynamical system."""

from .dynamics import Dynamics
from .model import TransferOperator, negative_vamp_score
from .operators import PFOperator
from .trajectories import delay_embedding, pairs

__all__ = [
    "Dynamics",
    "PFOperator",
    "TransferOperator",
    "delay_embedding",
    "negative_vamp_score",
    "pairs",
]
