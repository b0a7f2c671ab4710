"""The links of a deep chain, and the specifications that they are built from."""

from .base import Layer, Spec
from .dense import Dense
from .kernel_layer import KernelLayer
from .modules import apply_link
from .spec import LayerSpec

__all__ = ["Dense", "KernelLayer", "Layer", "LayerSpec", "Spec", "apply_link"]
