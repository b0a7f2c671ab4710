"""The command owns its process, so unlike the library it may choose global settings."""

import gc
import os
import warnings
from pathlib import Path

import jax

from .commands import app

_CACHE_BYTES = 2**28


def main() -> None:
    gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and few of them are garbage
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        jax.config.update("jax_compilation_cache_dir", str(caches / "deepkernel"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        # Where the folder cannot be used, the command is only slower.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    app(prog_name="deepkernel")
