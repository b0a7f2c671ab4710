"""The one training loop: a pure core (`init`, `run`) and the host's driver over it (`fit`)."""

from .core import State, init, run
from .driver import fit
from .results import FitResult, Progress, TrainingDiverged, TrainingInterrupted

__all__ = [
    "FitResult",
    "Progress",
    "State",
    "TrainingDiverged",
    "TrainingInterrupted",
    "fit",
    "init",
    "run",
]
