"""Arrays of any numeric dtype as the tensors that safetensors has, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import require_unmasked


class ModelFileError(ValueError):
    """A model file that cannot be loaded as asked."""


def entry_of(array: Any, name: str) -> dict[str, Any]:
    """What the structure says of an array."""
    dtype, on_device = array.dtype, isinstance(array, jax.Array)
    entry = {"array": name, "shape": list(array.shape), "dtype": str(dtype), "host": not on_device}
    if _is_key(dtype):
        return {**entry, "generator": str(jax.random.key_impl(array))}
    if on_device and (default := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        # A closed form that chose float64 by itself. It matches a template that did not.
        return {**entry, "dtype": str(default), "widened": True}
    return entry


def stored(array: Any, name: str) -> np.ndarray:
    """Complex numbers become real and imaginary parts, and dtypes that NumPy lacks their bits."""
    require_unmasked(array, name)
    array = np.asarray(jax.random.key_data(array) if _is_key(array.dtype) else array, order="C")
    dtype = array.dtype
    is_plain = dtype.kind in "biufc" and dtype.isnative and array.real.itemsize <= 8
    if not (is_plain or _is_extension(dtype)):
        raise TypeError(
            f"{name or 'The array'} has dtype {dtype}, which a model file cannot hold. Convert it "
            "to numbers of at most 64 bits in this machine's byte order, or to a list."
        )
    if _is_extension(dtype):
        return array.view(f"uint{8 * dtype.itemsize}")
    return np.stack([array.real, array.imag], axis=-1) if np.iscomplexobj(array) else array


def restored(tensor: np.ndarray, entry: dict[str, Any]) -> Any:
    if "generator" in entry:
        array = jax.random.wrap_key_data(jnp.asarray(tensor), impl=entry["generator"])
        return _as_stated(array, entry["dtype"], entry)
    dtype = np.dtype(entry["dtype"])
    if entry.get("widened"):
        dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    if dtype.kind == "c":
        tensor = tensor.view(dtype)[..., 0]
    tensor = _as_stated(tensor.view(dtype) if _is_extension(dtype) else tensor, str(dtype), entry)
    if entry["host"]:
        return tensor
    if jax.dtypes.canonicalize_dtype(dtype) != dtype and not entry.get("widened"):
        raise ModelFileError(
            f"{entry['array']} was saved in {dtype}, which JAX would round. Set "
            "JAX_ENABLE_X64=1 or enable jax_enable_x64, then load again."
        )
    with jax.enable_x64():
        return jax.device_put(tensor)


def _as_stated(array: Any, dtype: str, entry: dict[str, Any]) -> Any:
    if (list(array.shape), str(array.dtype)) != (entry["shape"], dtype):
        raise ValueError(f"{entry['array']} is not of the shape and dtype that are stated")
    return array


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _is_extension(dtype: np.dtype) -> bool:
    """Such as bfloat16, float8 and int4."""
    return dtype.isbuiltin == 2
