"""A trained model's norms and Gram spectrum, in float64."""

from typing import Any

import jax
import numpy as np

from ..checks import NumericalError
from ..linalg.float64 import widened
from ..models import DeepRKHM

_SPECTRUM_ROWS = 2000


def diagnose(model: Any, X: np.ndarray, ridge: float) -> tuple[dict[str, Any], np.ndarray | None]:
    """The norms on the samples `X`, and the last layer's Gram eigenvalues, largest first.

    Wide kernels leave most of their spectrum below float32's rounding error.
    """
    if not isinstance(model, DeepRKHM):
        return {}, None
    with jax.enable_x64():
        model = widened(model).expanded()
        norms: dict[str, Any] = {"pf_ridge": ridge, "pf_samples": len(X)}
        try:
            per_layer = np.asarray(model.pf_norms(X, ridge)).tolist()
            whole = per_layer[0] if len(per_layer) == 1 else float(model.pf_norm(X, ridge))
            norms |= {"pf_norm": whole, "pf_norms": per_layer}
        except (NumericalError, ValueError) as error:
            norms["pf_unavailable"] = str(error)
        norms["rkhm_norm"] = float(model.layers[-1].norm())
        return norms, _spectrum(model.chain[-1].input_kernel, model.activations(X)[-2])


def _spectrum(kernel: Any, X: jax.Array) -> np.ndarray:
    """Of the scalar factor, where the kernel has one."""
    X = X[:_SPECTRUM_ROWS]
    if (gram := kernel.scalar_gram(X)) is None:
        gram = kernel.gram(X[: _SPECTRUM_ROWS // kernel.value_size(X)])
    return np.linalg.eigvalsh(np.asarray(gram))[::-1]
