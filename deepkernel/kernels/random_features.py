"""Random numbers for a kernel's features. They are drawn in float32, so that a key gives the same
features in any precision.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .. import linalg


def normals(key: PRNGKeyArray, *shape: int) -> Float[Array, "..."]:
    return jax.random.normal(key, shape, jnp.float32)


def signs(key: PRNGKeyArray, count: int) -> Float[Array, "1 count"]:
    return jnp.where(normals(key, 1, count) < 0, jnp.float32(-1), jnp.float32(1))


def student(key: PRNGKeyArray, degrees: int, size: int, count: int) -> Float[Array, "size count"]:
    """Columns from the multivariate t distribution, which is a Matérn kernel's spectrum."""
    above, below = jnp.split(normals(key, size + degrees, count), [size])
    return above / jnp.sqrt((below**2).mean(axis=0, keepdims=True))


def waves(
    X: Float[Array, "n ..."],
    frequencies: Float[Array, "D count"],
    variance: Array,
    key: PRNGKeyArray,
) -> Float[Array, "n count"]:
    """Random Fourier features, for angular frequencies from the kernel's spectrum."""
    phases = jax.random.uniform(key, (1, frequencies.shape[1]), jnp.float32, 0, 2 * jnp.pi)
    angles = linalg.matmul(X.reshape(len(X), len(frequencies)), frequencies)
    return jnp.sqrt(2 * variance) * jnp.cos(angles + phases)
