"""The generalization bound, estimated from a trained model's own norms."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import bounds, linalg
from ..checks import as_samples, require_choice, require_finite
from ..layers import Layer
from ..layers.kernel_layer import NORM_KINDS
from ..programs import Program
from ..protocol import expanded
from ..transfer.norms import DEFAULT_RIDGE
from .deep_rkhm import DeepRKHM


class BoundEstimate(eqx.Module):
    """Estimates of the bounds in `deepkernel.bounds`, and every factor in them.

    None is a guarantee: the norms were chosen by training on the data, the PF norm on the span of
    the data is at most the true one, and the largest values seen stand in for suprema.
    The fields that need targets are None without them.
    """

    rademacher_estimate: Float[Array, ""]
    gap_estimate: Float[Array, ""] | None
    pf_norm: Float[Array, ""]
    last_norm: Float[Array, ""]
    input_trace: Float[Array, ""]
    kernel_bound: Float[Array, ""]
    target_bound: Float[Array, ""] | None
    target_energy: Float[Array, ""] | None
    n: int = eqx.field(static=True)
    ridge: float = eqx.field(static=True)
    delta: float = eqx.field(static=True)
    kind: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def estimate_bound(
    model: DeepRKHM,
    X: Any,
    y: Any = None,
    *,
    kind: str = "operator",
    ridge: float = DEFAULT_RIDGE,
    delta: float = 0.05,
) -> BoundEstimate:
    """Put the norms that `model` has on its training data into the bounds.

    `kind="operator"` reads the model as a deep RKHM under the operator-norm loss, and
    `kind="trace"` as a deep vvRKHS under the summed square. The bounds end at the last kernel
    layer, so a model with a head takes no `y` and gets no gap.
    """
    require_choice(kind, NORM_KINDS, "kind")
    if any(isinstance(link, Layer) and not link._is_bounded for link in model.chain):
        raise ValueError(
            "The bound does not cover patch layers, circulant layers or equivariant ones. Their "
            "diagnostic is pf_norm."
        )
    if model.head is not None and y is not None:
        raise ValueError("The bound does not cover a head, so it has no gap to give. Leave y out.")
    model = expanded(model)
    activations = model.activations(X)
    X, features, outputs = activations[0], activations[-2], activations[-1]
    if jnp.iscomplexobj(outputs):
        raise ValueError("The bound holds for real outputs, and this model's are complex.")
    last = model.chain[-1]
    pf_norm = model.pf_norm(X, ridge)

    # A vvRKHS has one dimension for each entry of the output, an RKHM one for each row.
    width = len(jnp.atleast_1d(outputs[0])) if kind == "operator" else outputs[0].size
    first = model.chain[0].input_kernel if model.input_kernel is None else model.input_kernel
    factors = {
        "pf_norm": pf_norm,
        "last_norm": last.norm(kind),
        "input_trace": width * _diagonal_sizes(first, X)[0].sum(),
        "n": len(X),
    }
    rademacher = bounds.rademacher_bound(**factors)
    factors["kernel_bound"] = _diagonal_sizes(last.input_kernel, features)[1].max()
    gap = target_bound = energy = None
    if y is not None:
        y = as_samples(y, "y")
        if y.shape != outputs.shape and not (y.size == outputs.size == len(y) == len(X)):
            raise ValueError(f"The outputs have shape {outputs.shape}, and y has {y.shape}.")
        y = y.reshape(outputs.shape)
        energies = linalg.squared_modulus(y).reshape(len(y), -1).sum(axis=1)
        if kind == "operator":
            target_bound = (linalg.operator_norm(y) if y.ndim == 3 else jnp.abs(y)).max()
            energy = energies.sum()
            gap = bounds.gap_bound(
                **factors, target_bound=target_bound, target_energy=energy, delta=delta
            )
        else:
            target_bound = jnp.sqrt(energies.max())
            gap = bounds.vvrkhs_gap_bound(**factors, target_bound=target_bound, delta=delta)
        require_finite(gap, "The estimate overflows. Enable jax_enable_x64 and compute in float64.")
    return BoundEstimate(
        rademacher_estimate=rademacher,
        gap_estimate=gap,
        target_bound=target_bound,
        target_energy=energy,
        ridge=ridge,
        delta=delta,
        kind=kind,
        **factors,
    )


@Program
def _diagonal_sizes(kernel: Any, X: Array) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The mean diagonal entry and the operator norm of each `k(x, x)`."""
    values = kernel._reduced().diag(X)
    if values.ndim == 1:
        return values.real, values.real
    return jnp.diagonal(values, axis1=1, axis2=2).real.mean(axis=1), linalg.operator_norm(values)
