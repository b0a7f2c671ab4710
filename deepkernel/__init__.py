"""Deep learning with kernels: deep RKHMs and Perron–Frobenius norms, in JAX."""

from paramax import unwrap

from . import (
    algebras,
    bounds,
    gp,
    heads,
    kernels,
    layers,
    linalg,
    losses,
    priors,
    regularizers,
    rkhm,
    symmetries,
    training,
    transfer,
)
from .checks import NumericalError
from .layers import CirculantSpec, LayerSpec, PatchSpec
from .models import DeepRKHM, Predictor, estimate_bound
from .objective import Objective
from .parameters import frozen, partition, positive, replace
from .printing import summary
from .priors import with_prior
from .protocol import Model
from .serialization import ModelFileError, load, save
from .training import fit
from .transfer.norms import pf_norm
from .version import __version__ as __version__

__all__ = [
    "CirculantSpec",
    "DeepRKHM",
    "LayerSpec",
    "Model",
    "ModelFileError",
    "NumericalError",
    "Objective",
    "PatchSpec",
    "Predictor",
    "algebras",
    "bounds",
    "estimate_bound",
    "fit",
    "frozen",
    "gp",
    "heads",
    "kernels",
    "layers",
    "linalg",
    "load",
    "losses",
    "partition",
    "pf_norm",
    "positive",
    "priors",
    "regularizers",
    "replace",
    "rkhm",
    "save",
    "summary",
    "symmetries",
    "training",
    "transfer",
    "unwrap",
    "with_prior",
]
