"""Writing and reading model files."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..atomic import replacing
from ..checks import require_type
from .migrations import FORMAT_VERSION, migrated
from .structure import Mismatch, completed, describe, filled, matched, rebuild
from .tensors import ModelFileError, restored, stored

MAX_HEADER_BYTES = 2**22
MAX_DEPTH = 200  # of the JSON; a module or container takes two levels
_SIGNS_OF_DAMAGE = ValueError, TypeError, LookupError, AttributeError, RecursionError


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write `model` to one safetensors file. If that fails, any earlier file stays whole.

    Of a fitted estimator it writes `model_`, which holds the scaling and the labels.

    The file holds training rows: a model's centers start as such rows, a posterior keeps its
    inputs, and an estimator up to 100,000 rows. Share it only where you could share those.
    """
    require_type(path, str | os.PathLike, "The first argument of save(path, model)", "a path")
    description, arrays = describe(getattr(model, "model_", model))
    if isinstance(description, dict) and set(description) == {"foreign"}:
        raise TypeError(
            f"A {type(model).__name__} holds no arrays that JAX can see, so none would be saved. "
            "Pass a model, a FitResult's model, or an estimator that has been fitted."
        )
    tensors = {name: stored(array, name) for name, array in arrays.items()}
    structure = json.dumps(description)
    metadata = {
        "format": "deepkernel",
        "format_version": str(FORMAT_VERSION),
        "structure": structure,
        "sha256": _digest(structure, tensors),
    }
    content = safetensors.numpy.save(tensors, metadata)
    _require_small_header(path, content[:8])  # what could not be loaded must not seem saved
    _require_shallow(path, description)
    with replacing(Path(path)) as file:
        file.write(content)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a model. Nothing that the file names is imported or run.

    A model with your own modules or functions needs `like`, a model built the same way. Its
    classes, settings, shapes and dtypes must all match the file's.
    """
    try:
        return completed(_load(path, like))
    except Mismatch as error:
        raise ModelFileError(f"{path} does not match the template: {error}.") from None
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, *_SIGNS_OF_DAMAGE) as error:
        raise ModelFileError(
            f"{path} is damaged or not a model file ({error}). Restore it from a copy."
        ) from error


def _load(path: str | os.PathLike[str], like: Any) -> Any:
    description, tensors = _read(path)

    def read(entry: dict[str, Any]) -> Any:
        # Each tensor is used once, so that a model is never larger than its file.
        return restored(tensors.pop(entry["array"]), entry)

    if like is None:
        return rebuild(description, read)
    entries = dict(matched(description, json.loads(json.dumps(describe(like)[0]))))
    return filled(like, {name: read(entry) for name, entry in entries.items()})


def _read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    with open(path, "rb") as start:
        _require_small_header(path, start.read(8))
    with safetensors.safe_open(os.fspath(path), "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "deepkernel":
            raise ModelFileError(f"{path} is a safetensors file, but not one from dk.save.")
        if not 1 <= (version := int(metadata["format_version"])) <= FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, and this deepkernel reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade deepkernel."
            )
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    structure = metadata.get("structure", "")
    if metadata.get("sha256") != _digest(structure, tensors):
        raise ModelFileError(f"{path} has changed since it was saved. Restore it from a copy.")
    description = json.loads(structure)
    _require_shallow(path, description)
    return migrated(description, tensors, version), tensors


def _require_small_header(path: Any, first_bytes: bytes) -> None:
    if (size := int.from_bytes(first_bytes, "little")) > MAX_HEADER_BYTES:
        raise ModelFileError(
            f"{path} is damaged, not a model file, or has too many parts: its header takes "
            f"{size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}."
        )


def _require_shallow(path: Any, description: Any) -> None:
    level = [description]
    for _ in range(MAX_DEPTH):
        containers = (node for node in level if isinstance(node, dict | list))
        level = [
            x for node in containers for x in (node.values() if isinstance(node, dict) else node)
        ]
    if level:
        raise ModelFileError(f"The structure in {path} is nested over {MAX_DEPTH} levels deep.")


def _digest(structure: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
