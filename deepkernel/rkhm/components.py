"""Principal components of samples in a kernel's RKHM."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import chunks, linalg
from ..checks import NumericalError, on_host, require_count, with_all_digits
from ..kernels.common import checked_kernel
from ..kernels.precision import precisely
from ..linalg.basics import oriented
from ..linalg.float64 import rounded
from ..linalg.leading import leading_eigenpairs
from .expansion import Expansion, Precise

_RESOLVED = 100  # a variance counts from this many ulps of the kernel's own


class PrincipalComponents(Precise):
    """What `pca` finds. `components` is an `Expansion` with an orthonormal column for each."""

    components: Expansion
    _variances: Float[Array, " rank"]
    _mean: Inexact[Array, "... rank"]

    @property
    def variances(self) -> Float[Array, " rank"]:
        """The samples' variance along each component, largest first."""
        return rounded(self._variances)

    def transform(self, X: Any) -> Inexact[Array, "n ... rank"]:
        """The coordinates of any samples: `(n, rank)`, or `(n, d, rank)` for `d×d` values."""
        shape = self.components._centers.shape[1:]
        return chunks.predict(self._on_device()._coordinates, X, shape)

    predict = transform

    def _coordinates(self, X: Array) -> Array:
        return self.components._values(X) - self._mean[None]


def pca(kernel: Any, X: Any, rank: int) -> PrincipalComponents:
    """Kernel PCA: the leading eigenvectors of the centered Gram matrix, in blocks if the kernel's
    values are matrices. Beyond 4,096 rows that matrix is taken in tiles, and never stored.
    """
    kernel, X, rank = checked_kernel(kernel), with_all_digits(X, "X"), require_count(rank, "rank")
    found = precisely(kernel, X, _components, kernel, X, rank, rounded=False)
    if (known := on_host(found._variances)) is not None and (count := (known > 0).sum()) < rank:
        raise NumericalError(
            f"These samples resolve {count} components under this kernel, and rank is {rank}. "
            "Lower it, or choose a lengthscale near the distances between the samples."
        )
    return found


class _Centered(linalg.Gram):
    kernel: Any
    X: Array
    size: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.X), len(self.X), self.size

    def _apply(self, coefficients: Array) -> Array:
        return _centered(self.kernel._apply(self.X, None, _centered(coefficients)))

    def dense(self) -> Array:
        matrix = self.kernel._dense(self.X, None)
        blocks = matrix.reshape(len(self.X), self.size, len(self.X), self.size)
        return _centered(_centered(blocks), 2).reshape(matrix.shape)


def _centered(values: Array, axis: int = 0) -> Array:
    return values - values.mean(axis, keepdims=True)


def _components(kernel: Any, X: Array, rank: int) -> PrincipalComponents:
    plain, n = paramax.unwrap(kernel), len(X)
    form = jax.eval_shape(lambda X: plain._formed(X, None), X[:1])
    if rank > (most := max(n - 1, 0) * form.shape[2]):
        raise ValueError(f"rank is {rank}, but {n} samples have at most {most} components.")
    values, vectors = leading_eigenpairs(_Centered(plain, X, form.shape[2]), rank)
    least = _RESOLVED * jnp.finfo(values.dtype).eps * n * jnp.abs(plain._diag(X)).max()
    values = jnp.where(values > least, values, jnp.nan)
    coefficients = oriented(vectors) / jnp.sqrt(values)[None]
    coefficients = _centered(coefficients.reshape(n, *form.value_shape, rank))
    components = Expansion(plain, X, coefficients)
    return PrincipalComponents(components, values / n, components._values(X).mean(axis=0))
