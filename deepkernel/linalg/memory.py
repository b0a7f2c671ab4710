"""Refusing dense work that the device cannot hold."""

from typing import Any

import jax
import numpy as np
import psutil

# Square matrices that a closed form holds at once.
SOLVE_COPIES, GRADIENT_COPIES = 3, 7


def require_memory(rows: int, dtype: Any, copies: int, remedy: str) -> None:
    """Raise `MemoryError` unless `copies` square matrices of `rows` rows fit on the device."""
    needed = copies * rows**2 * np.dtype(dtype).itemsize
    stats = jax.local_devices()[0].memory_stats() or {}
    available = stats.get("bytes_limit", psutil.virtual_memory().total)
    if needed > available:
        raise MemoryError(
            f"This needs {copies} matrices of {rows:,}×{rows:,} in {np.dtype(dtype)}, about "
            f"{needed / 1e9:,.1f} GB, and the device has {available / 1e9:,.1f} GB. {remedy}"
        )
