"""Writing and reading model files."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ..checks import require_type
from .structure import ModelFileError, describe, first_difference, rebuild

FORMAT_VERSION = 1


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write `model` to one safetensors file. If that fails, any earlier file stays whole."""
    require_type(path, str | os.PathLike, "The first argument of save(path, model)", "a path")
    description, arrays = describe(model)
    tensors = {name: _storable(array) for name, array in arrays.items()}
    structure = json.dumps(description)
    metadata = {
        "format": "deepkernel",
        "format_version": str(FORMAT_VERSION),
        "structure": structure,
        "sha256": _digest(structure, tensors),
    }
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with scratch.open("wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a model. Nothing that the file names is imported or run.

    A model with your own modules or functions needs `like`, a model built the same way. Its
    classes, settings, shapes and dtypes must all match the file's.
    """
    description, tensors = _read(path)

    def read(entry: dict[str, Any]) -> Any:
        return _restored(tensors[entry["array"]], entry)

    if like is None:
        return rebuild(description, read)
    expected, arrays = describe(like)
    if difference := first_difference(description, json.loads(json.dumps(expected))):
        raise ModelFileError(f"{path} does not match the template: {difference}.")
    # One object may stand in several places of a template, so give each place its own.
    marked = jax.tree.map(lambda leaf: np.zeros(0) if _is_array(leaf) else leaf, like)
    names = {id(marker): name for name, marker in describe(marked)[1].items()}

    def fill(marker: Any) -> Any:
        if not _is_array(marker):
            return marker
        name = names[id(marker)]
        is_host = not isinstance(arrays[name], jax.Array)
        return read({"array": name, "dtype": str(arrays[name].dtype), "host": is_host})

    return jax.tree.map(fill, marked)


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, np.generic)


def _read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "deepkernel":
                raise ModelFileError(f"{path} is a safetensors file, but not one from dk.save.")
            if metadata.get("format_version") != str(FORMAT_VERSION):
                raise ModelFileError(
                    f"{path} has format version {metadata.get('format_version')}, and this "
                    f"deepkernel reads version {FORMAT_VERSION}. Upgrade deepkernel."
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"{path} is damaged or not a model file ({error}).") from error
    structure = metadata.get("structure", "")
    if metadata.get("sha256") != _digest(structure, tensors):
        raise ModelFileError(f"{path} has changed since it was saved. Restore it from a copy.")
    return json.loads(structure), tensors


def _digest(structure: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def _storable(array: Any) -> np.ndarray:
    """Safetensors has no complex128 and no keys: store real and imaginary parts, and key data."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array, order="C")
    return np.stack([array.real, array.imag], axis=-1) if np.iscomplexobj(array) else array


def _restored(tensor: np.ndarray, entry: dict[str, Any]) -> Any:
    if entry["dtype"].startswith("key<"):
        return jax.random.wrap_key_data(jnp.asarray(tensor))
    if entry["dtype"].startswith("complex"):
        tensor = tensor.view(entry["dtype"])[..., 0]
    if entry["host"]:
        return tensor
    if jax.dtypes.canonicalize_dtype(tensor.dtype) != tensor.dtype:
        raise ModelFileError(
            f"{entry['array']} was saved in {tensor.dtype}, which JAX would round. Set "
            "JAX_ENABLE_X64=1 or enable jax_enable_x64, then load again."
        )
    return jnp.asarray(tensor)
