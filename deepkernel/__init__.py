"""Deep learning with kernels: deep RKHMs and Perron–Frobenius norms, in JAX."""

from paramax import unwrap

from . import algebras, blend, bounds, gp, kernels, layers, losses, regularizers, training
from .checks import NumericalError
from .layers import LayerSpec, PatchSpec
from .models import DeepRKHM, Predictor, estimate_bound
from .objective import Objective
from .parameters import frozen, partition, positive, replace
from .perron_frobenius import pf_norm
from .serialization import ModelFileError, load, save
from .training import fit
from .version import __version__ as __version__

__all__ = [
    "DeepRKHM",
    "LayerSpec",
    "ModelFileError",
    "NumericalError",
    "Objective",
    "PatchSpec",
    "Predictor",
    "algebras",
    "blend",
    "bounds",
    "estimate_bound",
    "fit",
    "frozen",
    "gp",
    "kernels",
    "layers",
    "load",
    "losses",
    "partition",
    "pf_norm",
    "positive",
    "regularizers",
    "replace",
    "save",
    "training",
    "unwrap",
]
