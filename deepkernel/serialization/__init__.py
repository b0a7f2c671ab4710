"""The one file format: a safetensors file whose header describes the model."""

from .files import load, save
from .migrations import FORMAT_VERSION
from .tensors import ModelFileError

__all__ = ["FORMAT_VERSION", "ModelFileError", "load", "save"]
