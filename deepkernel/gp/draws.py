"""Joint Gaussian draws.

Nearby points make a covariance singular, and the jitter that float32 needs would be white noise on
every draw. So callers compute the covariance and the draws in float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PRNGKeyArray

from .. import linalg
from .precision import is_negligible

_MOST_JITTER = 0.03  # of the draws' variance
_FLOAT32_ULPS = float(np.finfo(np.float32).eps) / float(np.finfo(np.float64).eps)


def gaussian_draws(
    mean: Inexact[Array, "N columns"],
    covariance: Inexact[Array, "N N"],
    prior_variance: Array,
    count: int,
    key: PRNGKeyArray,
    dtype: Any,
) -> Inexact[Array, "count N columns"]:
    """The covariance is only as accurate as the prior's. NaN if that is not enough.

    The key gives the standard normals that it would in the real `dtype`.
    """
    dtype = jnp.result_type(dtype, 1j) if jnp.iscomplexobj(covariance) else dtype
    normals = jax.random.normal(key, (count, *mean.shape), dtype)
    scale = jnp.where(prior_variance > 0, prior_variance, jnp.finfo(covariance.dtype).tiny ** 0.5)
    # A posterior that was factored in float32 may need more.
    system: Any = linalg.Dense(covariance)._factor(scale=scale, headroom=_FLOAT32_ULPS)
    is_slight = system.noise <= _MOST_JITTER * jnp.diagonal(covariance).real.mean()
    draws = mean[None] + linalg.einsum("il,slk->sik", system.factor, normals)
    return draws * jnp.where(is_slight | is_negligible(system.noise, mean), 1, jnp.nan)
