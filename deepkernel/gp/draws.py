"""Joint Gaussian draws.

Nearby points make a covariance singular, and the jitter that float32 needs would be white noise on
every draw. So callers compute the covariance and the draws in float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PRNGKeyArray

from .precision import is_negligible

_MOST_JITTER = 0.03  # of the draws' variance
_FLOAT32_ULPS = float(np.finfo(np.float32).eps) / float(np.finfo(np.float64).eps)


def gaussian_draws(
    mean: Inexact[Array, "n ..."],
    covariance: Any,
    prior_variance: Array,
    count: int,
    key: PRNGKeyArray,
    dtype: Any,
) -> Inexact[Array, "count n ..."]:
    """The covariance is only as accurate as the prior's. NaN if that is not enough.

    Its pieces are `Dense`. The key gives the standard normals that it would in the real `dtype`.
    """
    (n, _, d), variances = covariance.shape, covariance.diagonal()
    dtype = jnp.result_type(dtype, 1j) if jnp.iscomplexobj(variances) else dtype
    normals = jax.random.normal(key, (count, n * d, mean.size // (n * d)), dtype)
    scale = jnp.where(prior_variance > 0, prior_variance, jnp.finfo(variances.dtype).tiny ** 0.5)
    # A posterior that was factored in float32 may need more.
    system = covariance._factor(scale=scale, headroom=_FLOAT32_ULPS)
    is_slight = system.noise <= _MOST_JITTER * variances.real.mean()
    columns = normals.swapaxes(0, 1).reshape(n, d, -1).astype(variances.dtype)
    deviations = system._colored(columns).reshape(n * d, count, -1).swapaxes(0, 1)
    is_right = is_slight | is_negligible(system.noise, mean.reshape(n * d, -1))
    return (mean[None] + deviations.reshape(count, *mean.shape)) * jnp.where(is_right, 1, jnp.nan)
