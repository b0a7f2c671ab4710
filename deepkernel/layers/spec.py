"""Building a kernel layer from its centers."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PRNGKeyArray

from ..algebras import Algebra
from ..checks import require_type
from ..kernels import MatrixKernel, as_matrix_kernel
from ..linalg.jitter import jitter
from ..parameters import InUnits, frozen
from ..rkhm.centers import as_centers, unit_of
from .base import Spec
from .kernel_layer import KernelLayer, output_algebra

Initializer = Callable[[PRNGKeyArray, tuple[int, ...], Any], Array]


class LayerSpec(Spec):
    """A kernel layer for `DeepRKHM.from_data` to build.

    Args:
        kernel: An algebra-valued kernel, or a scalar `κ` for `κ·I`.
        algebra: Where the coefficients lie.
        whiten: Train whitened coefficients. Only separable kernels can be; others ignore it.
        skip: Add a learned linear map of the input. The last layer never has one.
        init: The starting weights: a standard deviation, or an initializer
            `(key, shape, dtype) -> array` like those of `jax.nn.initializers`.
        jitter: What whitening adds to the Gram matrix, relative to its mean diagonal.
    """

    kernel: MatrixKernel
    algebra: Algebra
    whiten: bool = eqx.field(static=True)
    skip: bool = eqx.field(static=True)
    init: Initializer | float | None
    jitter: float = eqx.field(static=True)

    def __init__(
        self,
        kernel: Any,
        algebra: Algebra,
        *,
        whiten: bool = True,
        skip: bool = True,
        init: Initializer | float | None = None,
        jitter: float = 1e-3,
    ) -> None:
        require_type(algebra, Algebra, "algebra", "an algebra, such as algebras.Diagonal(8)")
        element = jax.ShapeDtypeStruct(algebra.shape, jnp.float32)
        if (shape := jax.eval_shape(lambda a: algebra.embed(a), element).shape) != (
            algebra.dim,
        ) * 2:
            raise ValueError(f"This algebra has dim={algebra.dim}, but embeds into shape {shape}.")
        if not 0 <= jitter < math.inf:
            raise ValueError(f"jitter must be zero or positive; got {jitter}.")
        self.kernel = as_matrix_kernel(kernel).over(algebra)
        self.algebra, self.skip, self.init, self.jitter = algebra, skip, init, float(jitter)
        self.whiten = whiten and self.kernel._action(algebra) is not None

    @classmethod
    def plain(
        cls, kernel: Any, algebra: Algebra, *, init: Initializer | float | None = None
    ) -> Self:
        """The paper's form: raw coefficients, no skip and a fixed kernel."""
        return cls(frozen(kernel), algebra, whiten=False, skip=False, init=init)

    def build(
        self, centers: Array, *, is_last: bool, own_centers: bool, key: PRNGKeyArray
    ) -> KernelLayer:
        has_skip = self.skip and not is_last
        weights = self._starting_weights(len(centers), has_skip or is_last, key)
        skip = None
        if has_skip:
            skip = _starting_skip(centers, output_algebra(self.kernel, self.algebra))
            # Beside a skip, the expansion has to move its outputs on the scale of its inputs.
            unit = unit_of(centers) if self.kernel._action(self.algebra) else jnp.ones(())
            weights = InUnits(weights * unit if self.init is None else weights, unit)
        return KernelLayer(
            self.kernel.adapted_to(centers),
            self.algebra,
            weights,
            as_centers(centers) if own_centers else None,
            skip,
            whiten=self.whiten,
            # Fixed here, so that the layer stays the same function when cast to float64.
            jitter=jitter(len(centers), centers.dtype, self.jitter, worst_case=True),
        )

    def _starting_weights(self, count: int, near_zero: bool, key: PRNGKeyArray) -> Array:
        shape, dtype = (count, *self.algebra.shape), self.algebra.dtype
        if callable(self.init):
            weights = jnp.asarray(self.init(key, shape, dtype)).astype(dtype)
            if weights.shape != shape:
                raise ValueError(
                    f"init must return an array of shape {shape}; got {weights.shape}."
                )
            return weights
        deviation = self.init
        if deviation is None:
            # Without a skip, an inner layer must itself tell its inputs apart.
            deviation = (0.01 if near_zero else 1.0) / (1 if self.whiten else math.sqrt(count))
        return deviation * jax.random.normal(key, shape, dtype)


def _starting_skip(X: Array, algebra: Algebra) -> Inexact[Array, "inputs coordinates"]:
    """The projection onto `algebra`. Where sizes differ, the identity into a wider layer, and the
    principal axes of `X` into a narrower one.
    """
    inputs, outputs, d = math.prod(X.shape[1:]), math.prod(algebra.shape), algebra.dim
    basis = jnp.eye(inputs, dtype=algebra.dtype)
    if X.shape[1:] == (d, d):
        return algebra.project(basis.reshape(inputs, d, d)).reshape(inputs, -1)
    if X.shape[1:] == (d,):
        return algebra.project(jax.vmap(jnp.diag)(basis)).reshape(inputs, -1)
    if inputs <= outputs:
        return jnp.eye(inputs, outputs, dtype=algebra.dtype)
    points = jax.lax.stop_gradient(X).reshape(len(X), inputs).real
    axes = jnp.linalg.svd(points - points.mean(axis=0, keepdims=True), full_matrices=False)[2]
    return jnp.pad(axes, ((0, outputs), (0, 0)))[:outputs].T.astype(algebra.dtype)
