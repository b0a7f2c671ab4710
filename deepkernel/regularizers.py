"""Regularizers: functions of `(model, batch, key=)`, weight included.

Weights are array leaves, so `vmap` can sweep them and `grad` can tune them.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from . import linalg
from .checks import (
    as_samples,
    nonnegative,
    require_choice,
    require_count,
    require_finite,
    require_type,
)
from .kernels import as_matrix_kernel
from .layers import Layer
from .layers.kernel_layer import NORM_KINDS, NOT_FINITE
from .linalg import Hermitian
from .models import DeepRKHM
from .objective import PassReader, shared_pass
from .parameters import compiled
from .sampling import shuffled_indices
from .transfer.norms import DEFAULT_RIDGE, UNRESOLVED, check_ridge

__all__ = ["GramSpectrum", "PerronFrobenius", "RKHMNorm"]


class PerronFrobenius(PassReader):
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
        ridge: float = DEFAULT_RIDGE,
        subsample: int | None = None,
    ) -> None:
        self.weight = nonnegative(weight, "weight")
        self.bound = None if bound is None else nonnegative(bound, "bound", strictly=True)
        self.ridge = float(check_ridge(ridge))
        self.per_layer = bound is not None if per_layer is None else per_layer
        self.subsample = _checked_subsample(subsample)

    def __call__(self, model: DeepRKHM, batch: Any, *, key: PRNGKeyArray | None = None) -> Array:
        activations = _activations(model, batch, self.subsample, key)
        norms = compiled(model._pf_norms, activations, self.ridge, self.per_layer, True)
        logs = jnp.log(require_finite(norms, UNRESOLVED))
        if self.bound is None:
            return self.weight * logs.sum()
        if self.bound.shape not in ((), logs.shape):
            raise ValueError(f"bound must be one number or {len(logs)}; got {self.bound.size}.")
        return self.weight * jnp.maximum(logs - jnp.log(self.bound), 0).sum()


class GramSpectrum(PassReader):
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
        X = _activations(model, batch, self.subsample, key)[-2]
        return self.weight * require_finite(
            compiled(self._spectrum, model.chain[-1].input_kernel, X),
            "ηI + G is singular to working precision. Raise eta, use a smaller subsample, or "
            "enable jax_enable_x64 and compute in float64.",
        )

    def _spectrum(self, kernel: Any, X: Array) -> Array:
        if self.gram == "block":
            gram, a = kernel._reduced()._between(X).split()
        else:
            gram, a = as_matrix_kernel(kernel).scalar_gram(X), None
        if gram is None:
            raise ValueError(f'{type(kernel).__name__} has no scalar factor: use gram="block".')
        inverse = _inverse_norm(Hermitian(gram, 1 / _inverse_norm(Hermitian(a)), self.eta))
        return inverse + linalg.top_eigenvalue(a) * linalg.top_eigenvalue(gram)


class RKHMNorm(PassReader):
    """`weight·‖f_L‖²`, or with `all_layers` the sum over every kernel layer's expansion.

    `kind="trace"` takes the vvRKHS norm instead of the RKHM's operator norm.
    """

    weight: Float[Array, "..."]
    kind: str = eqx.field(static=True)
    all_layers: bool = eqx.field(static=True)
    reads_rows: ClassVar[bool] = False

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
        done = _shared_pass(model, batch) or compiled(model._pass, None, None)
        stages = list(zip(done.model.chain, done.grams, strict=True))
        norms = [
            compiled(link._squared_norm, self.kind, gram)
            for link, gram in (stages if self.all_layers else stages[-1:])
            if isinstance(link, Layer)
        ]
        return self.weight * require_finite(jax.tree.reduce(jnp.add, norms), NOT_FINITE)


def _shared_pass(model: Any, batch: Any) -> Any:
    require_type(model, DeepRKHM, "The model of a built-in regularizer", "a DeepRKHM")
    return shared_pass(model, batch)


def _inverse_norm(matrix: Hermitian) -> Float[Array, ""]:
    return linalg.generalized_top_eigenvalue(Hermitian(), matrix)


def _activations(model: DeepRKHM, batch: Any, subsample: int | None, key: Any) -> tuple[Array, ...]:
    """Those of the objective's pass, or else of a pass over the rows that are needed."""
    done, X, rows = _shared_pass(model, batch), as_samples(batch[0], "X"), slice(None)
    if subsample is not None and subsample < len(X):
        if key is None:
            raise ValueError(f"Drawing a subsample of {subsample} rows needs key=.")
        rows = shuffled_indices(key, len(X), subsample)
    if done is None or not done.activations:
        return model.activations(X[rows])
    return tuple(x[rows] for x in done.activations)


def _checked_subsample(subsample: int | None) -> int | None:
    return None if subsample is None else require_count(subsample, "subsample")
