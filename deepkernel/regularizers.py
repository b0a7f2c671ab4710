"""Regularizers: functions of `(model, batch, key=)`, weight included.

Weights are array leaves, so `vmap` can sweep them and `grad` can tune them.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from . import linalg
from .checks import (
    as_samples,
    nonnegative,
    require_choice,
    require_count,
    require_finite,
)
from .kernels import Separable
from .layers import Layer
from .layers.kernel_layer import NORM_KINDS
from .linalg import Hermitian
from .models import DeepRKHM
from .perron_frobenius import DEFAULT_RIDGE, check_ridge
from .sampling import shuffled_indices

__all__ = ["GramSpectrum", "PerronFrobenius", "RKHMNorm"]


class PerronFrobenius(eqx.Module):
    """`weight·log ‖P‖`, or with a bound the hinge `weight·max(0, log ‖P‖ − log bound)`.

    Args:
        weight: The multiplier.
        per_layer: Sum over the layers' own norms, instead of taking the chain's.
        bound: One number, or one for each pair of consecutive kernels. It implies `per_layer`
            unless that is given.
        ridge: As in `pf_norm`.
        subsample: How many rows of each batch to use; all by default.
    """

    weight: Float[Array, "..."]
    bound: Float[Array, "..."] | None
    ridge: float = eqx.field(static=True)
    per_layer: bool = eqx.field(static=True)
    subsample: int | None = eqx.field(static=True)

    def __init__(
        self,
        weight: Any = 1.0,
        *,
        per_layer: bool | None = None,
        bound: Any = None,
        ridge: Any = DEFAULT_RIDGE,
        subsample: int | None = None,
    ) -> None:
        self.weight = nonnegative(weight, "weight")
        self.bound = None if bound is None else nonnegative(bound, "bound", strictly=True)
        self.ridge = float(check_ridge(ridge))
        self.per_layer = bound is not None if per_layer is None else per_layer
        self.subsample = _checked_subsample(subsample)

    def __call__(self, model: DeepRKHM, batch: Any, *, key: PRNGKeyArray | None = None) -> Array:
        X = _inputs(batch, self.subsample, key)
        logs = jnp.log(model.pf_norms(X, self.ridge, per_layer=self.per_layer, as_penalty=True))
        if self.bound is None:
            return self.weight * logs.sum()
        if self.bound.shape not in ((), logs.shape):
            raise ValueError(f"bound must be one number or {len(logs)}; got {self.bound.size}.")
        return self.weight * jnp.maximum(logs - jnp.log(self.bound), 0).sum()


class GramSpectrum(eqx.Module):
    """The paper's `weight·(‖(ηI + G_L)⁻¹‖ + ‖G_L‖)`, on the last layer's Gram matrix.

    Args:
        weight: The paper's λ₁. Its λ₂ term is `RKHMNorm`.
        eta: The η.
        gram: `"block"` takes the algebra-valued kernel's Gram matrix. `"scalar"` takes that of its
            scalar factor, which helps where the block matrix is always singular, as a
            matrix-product kernel's is on images with blank rows.
        subsample: How many rows of each batch to use; all by default.
    """

    weight: Float[Array, "..."]
    eta: Float[Array, "..."]
    gram: str = eqx.field(static=True)
    subsample: int | None = eqx.field(static=True)

    def __init__(
        self,
        weight: Any = 1.0,
        *,
        eta: Any = 0.01,
        gram: str = "block",
        subsample: int | None = None,
    ) -> None:
        require_choice(gram, ("block", "scalar"), "gram")
        self.weight = nonnegative(weight, "weight")
        self.eta = nonnegative(eta, "eta", strictly=True)
        self.gram = gram
        self.subsample = _checked_subsample(subsample)

    def __call__(self, model: DeepRKHM, batch: Any, *, key: PRNGKeyArray | None = None) -> Array:
        X = model.activations(_inputs(batch, self.subsample, key))[-2]
        kernel = model.chain[-1].input_kernel
        least = greatest = 1.0  # eigenvalues of a separable kernel's matrix factor
        is_factored = self.gram == "scalar" or isinstance(kernel, Separable)
        gram = kernel.scalar_gram(X) if is_factored else kernel.gram_operator(X)
        if gram is None:
            raise ValueError(f'{type(kernel).__name__} has no scalar factor: use gram="block".')
        if self.gram == "block" and isinstance(kernel, Separable) and kernel.a is not None:
            least = 1 / _inverse_norm(Hermitian(kernel.a))
            greatest = linalg.top_eigenvalue(kernel.a)
        value = _inverse_norm(Hermitian(gram, least, self.eta)) + greatest * linalg.top_eigenvalue(
            gram
        )
        return self.weight * require_finite(
            value,
            "ηI + G is singular to working precision. Raise eta, use a smaller subsample, or "
            "enable jax_enable_x64 and compute in float64.",
        )


class RKHMNorm(eqx.Module):
    """`weight·‖f_L‖²`, or with `all_layers` the sum over every kernel layer's expansion.

    `kind="trace"` takes the vvRKHS norm instead of the RKHM's operator norm.
    """

    weight: Float[Array, "..."]
    kind: str = eqx.field(static=True)
    all_layers: bool = eqx.field(static=True)

    def __init__(
        self, weight: Any = 1.0, *, kind: str = "operator", all_layers: bool = False
    ) -> None:
        require_choice(kind, NORM_KINDS, "kind")
        self.weight = nonnegative(weight, "weight")
        self.kind = kind
        self.all_layers = all_layers

    def __call__(
        self, model: DeepRKHM, batch: Any = None, *, key: PRNGKeyArray | None = None
    ) -> Array:
        links = model.layers if self.all_layers else model.layers[-1:]
        norms = [link.squared_norm(self.kind) for link in links if isinstance(link, Layer)]
        return self.weight * sum(norms)


def _inverse_norm(matrix: Hermitian) -> Float[Array, ""]:
    return linalg.generalized_top_eigenvalue(Hermitian(None, shift=1.0), matrix)


def _inputs(batch: Any, subsample: int | None, key: PRNGKeyArray | None) -> Array:
    X = as_samples(batch[0], "X")
    if subsample is None or subsample >= len(X):
        return X
    if key is None:
        raise ValueError(f"Drawing a subsample of {subsample} rows needs key=.")
    return X[shuffled_indices(key, len(X), subsample)]


def _checked_subsample(subsample: int | None) -> int | None:
    return None if subsample is None else require_count(subsample, "subsample")
