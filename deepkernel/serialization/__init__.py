"""The one file format: a safetensors file whose header describes the model."""

from .files import FORMAT_VERSION, load, save
from .structure import ModelFileError

__all__ = ["FORMAT_VERSION", "ModelFileError", "load", "save"]
