"""The links of a deep chain, and the specifications that they are built from."""

from .base import Layer, Spec
from .circulant import CirculantLayer, CirculantSpec
from .columns import ColumnLayer
from .convnet import ConvNet
from .dense import Dense
from .equivariant import EquivariantLayer
from .kernel_layer import KernelLayer
from .patch import PatchLayer, PatchSpec
from .spec import LayerSpec

__all__ = [
    "CirculantLayer",
    "CirculantSpec",
    "ColumnLayer",
    "ConvNet",
    "Dense",
    "EquivariantLayer",
    "KernelLayer",
    "Layer",
    "LayerSpec",
    "PatchLayer",
    "PatchSpec",
    "Spec",
]
