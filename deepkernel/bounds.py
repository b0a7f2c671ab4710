"""Generalization bounds from given norms, for real outputs.

They are guarantees only if the norms and kernels were fixed before the data was seen.
`deepkernel.estimate_bound` puts a trained model's own norms into them, which gives an estimate.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .checks import nonnegative, on_host, require_count

__all__ = ["gap_bound", "rademacher_bound", "vvrkhs_gap_bound"]


def rademacher_bound(
    *, pf_norm: Any, last_norm: Any, input_trace: Any, n: int
) -> Float[Array, "..."]:
    """`B_P B_L T / n`, which bounds the empirical Rademacher complexity.

    Args:
        pf_norm: `B_P`, a bound on the norm of the chain's Perron–Frobenius operator.
        last_norm: `B_L`, a bound on the last layer's norm.
        input_trace: `T² = Σ_i tr k_1(x_i, x_i)`. For `κ·I` it is `d·Σκ` in an RKHM of `d×d`
            matrices, and `d²·Σκ` in the vvRKHS of the same outputs, flattened.
        n: The number of samples.
    """
    require_count(n, "n")
    norms = nonnegative(pf_norm, "pf_norm") * nonnegative(last_norm, "last_norm")
    return norms * jnp.sqrt(nonnegative(input_trace, "input_trace")) / n


def gap_bound(
    *,
    pf_norm: Any,
    last_norm: Any,
    input_trace: Any,
    n: int,
    kernel_bound: Any,
    target_bound: Any,
    target_energy: Any,
    delta: Any = 0.05,
) -> Float[Array, "..."]:
    """With probability `1 − delta`, the operator-norm loss exceeds its training value by at most

    `4√2 (C + E)(B_P B_L T + Y)/n + 3 (C + E)² (log(2/delta)/2n)^½`, where `C = √D·B_L`.

    Args:
        kernel_bound: `D`, a bound on `‖k_L(x, x)‖`.
        target_bound: `E`, a bound on a target's operator norm.
        target_energy: `Y² = Σ_i ‖y_i‖_F²`.

    The other arguments are those of `rademacher_bound`.
    """
    known = on_host(delta)
    if known is not None and not np.all((known > 0) & (known < 1)):
        raise ValueError(f"delta is a probability of failure, between 0 and 1; got {delta}.")
    complexity = rademacher_bound(
        pf_norm=pf_norm, last_norm=last_norm, input_trace=input_trace, n=n
    )
    complexity += jnp.sqrt(nonnegative(target_energy, "target_energy")) / n
    output_bound = jnp.sqrt(nonnegative(kernel_bound, "kernel_bound")) * last_norm
    residual_bound = output_bound + nonnegative(target_bound, "target_bound")
    concentration = jnp.sqrt(jnp.log(2 / delta) / (2 * n))
    return 4 * 2**0.5 * residual_bound * complexity + 3 * residual_bound**2 * concentration


def vvrkhs_gap_bound(
    *,
    pf_norm: Any,
    last_norm: Any,
    input_trace: Any,
    n: int,
    kernel_bound: Any,
    target_bound: Any,
    delta: Any = 0.05,
) -> Float[Array, "..."]:
    """`gap_bound` for the summed square in a vvRKHS. It has no `Y`.

    Here `last_norm` bounds the trace norm, and `target_bound` the Frobenius norm.
    """
    return gap_bound(
        pf_norm=pf_norm,
        last_norm=last_norm,
        input_trace=input_trace,
        n=n,
        kernel_bound=kernel_bound,
        target_bound=target_bound,
        target_energy=0.0,
        delta=delta,
    )
