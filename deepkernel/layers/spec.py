"""Building a kernel layer from its centers."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Inexact, PRNGKeyArray

from ..algebras import Algebra
from ..checks import require_count, require_type
from ..kernels import Equivariant, MatrixKernel, as_matrix_kernel
from ..kernels.symmetric import symmetric_parts
from ..linalg.jitter import jitter
from ..parameters import InUnits, frozen
from ..rkhm.centers import as_centers, unit_of
from .base import Spec
from .equivariant import EquivariantLayer
from .kernel_layer import KernelLayer, output_algebra

Initializer = Callable[[PRNGKeyArray, tuple[int, ...], Any], Array]


class LayerSpec(Spec):
    """A kernel layer for `DeepRKHM.from_data` to build.

    Args:
        kernel: An algebra-valued kernel, or a scalar `κ` for `κ·I`.
        algebra: Where the coefficients lie. A `kernels.Equivariant` knows its own, and needs none.
        channels: For a kernel that is equivariant under a finite group, the length of a last axis
            of the outputs. Without it they have none.
        whiten: Train whitened coefficients. Separable and equivariant kernels can be; others
            ignore it.
        skip: Add a learned linear map of the input. The last layer never has one, and under a
            symmetry it is one that keeps that symmetry, or none.
        init: The starting weights: a standard deviation, or an initializer
            `(key, shape, dtype) -> array` like those of `jax.nn.initializers`.
        jitter: What whitening adds to the Gram matrix, relative to its mean diagonal.
    """

    kernel: MatrixKernel
    algebra: Any
    whiten: bool = eqx.field(static=True)
    skip: bool = eqx.field(static=True)
    init: Initializer | float | None
    jitter: float = eqx.field(static=True)
    channels: int | None = eqx.field(static=True)

    def __init__(
        self,
        kernel: Any,
        algebra: Algebra | None = None,
        *,
        channels: int | None = None,
        whiten: bool = True,
        skip: bool = True,
        init: Initializer | float | None = None,
        jitter: float = 1e-3,
    ) -> None:
        if not 0 <= jitter < math.inf:
            raise ValueError(f"jitter must be zero or positive; got {jitter}.")
        self.algebra, self.skip, self.init, self.jitter = algebra, skip, init, float(jitter)
        self.channels = None if channels is None else require_count(channels, "channels")
        self.kernel, self.whiten = as_matrix_kernel(kernel), whiten
        if isinstance(kernel, Equivariant) and algebra is None:
            return
        algebra = _checked(algebra)
        if not isinstance(kernel, Equivariant):
            if channels is not None:
                raise ValueError("channels needs an equivariant kernel. Use algebras.Rectangular.")
            if any(isinstance(part, Equivariant) for part in symmetric_parts(kernel)):
                raise ValueError(
                    "A layer takes one equivariant kernel. Put sums and multiples inside it."
                )
            self.kernel = self.kernel.over(algebra)
            self.whiten = whiten and self.kernel._action(algebra) is not None
            self.skip = skip and not symmetric_parts(kernel)  # which would break the invariance

    @classmethod
    def plain(
        cls, kernel: Any, algebra: Algebra | None = None, *, init: Initializer | float | None = None
    ) -> Self:
        """The paper's form: raw coefficients, no skip and a fixed kernel."""
        return cls(frozen(kernel), algebra, whiten=False, skip=False, init=init)

    def build(
        self, centers: Array, *, is_last: bool, own_centers: bool, key: PRNGKeyArray
    ) -> KernelLayer:
        kernel = self.kernel.adapted_to(centers)
        is_equivariant = isinstance(kernel, Equivariant)
        plan = self._equivariant_plan if is_equivariant else self._plan
        shape, dtype, skip, unit = plan(paramax.unwrap(kernel), centers, self.skip and not is_last)
        weights = self._starting_weights(
            (len(centers), *shape), dtype, skip is not None or is_last, key
        )
        if skip is not None:
            # Beside a skip, the expansion has to move its outputs on the scale of its inputs.
            weights = InUnits(weights * unit if self.init is None else weights, unit)
        rows = len(centers) * (kernel._pair_cost(centers) if is_equivariant else 1)
        return (EquivariantLayer if is_equivariant else KernelLayer)(
            kernel,
            self.algebra,
            weights,
            as_centers(centers) if own_centers else None,
            skip,
            whiten=self.whiten,
            # Fixed here, so that the layer stays the same function when cast to float64.
            jitter=jitter(rows, centers.dtype, self.jitter, worst_case=True),
        )

    # Each gives a coefficient's shape and dtype, the skip if there is one, and its unit.

    def _plan(self, kernel: Any, X: Array, has_skip: bool) -> tuple[Any, ...]:
        skip = _starting_skip(X, output_algebra(kernel, self.algebra)) if has_skip else None
        unit = unit_of(X) if kernel._action(self.algebra) else jnp.ones(())
        return self.algebra.shape, self.algebra.dtype, skip, unit

    def _equivariant_plan(self, kernel: Any, X: Array, has_skip: bool) -> tuple[Any, ...]:
        symmetry, algebra = kernel.symmetry, self.algebra
        outputs = symmetry.output_shape(X.shape[1:])
        columns = symmetry._as_outputs(X) if has_skip else None
        if algebra is not None and algebra.dim not in (outputs[0], math.prod(outputs)):
            raise ValueError(
                f"This symmetry gives outputs of shape {outputs}, which an algebra of size "
                f"{algebra.dim} does not fit. Leave the algebra out."
            )
        dtype = symmetry._coefficient_dtype(X)
        dtype = dtype if algebra is None else jnp.result_type(dtype, algebra.dtype)
        skip = (
            None if columns is None else jnp.eye(columns.shape[2], self.channels or 1, dtype=dtype)
        )
        return symmetry._coefficient_shape(X, self.channels), dtype, skip, unit_of(X)

    def _starting_weights(
        self, shape: tuple[int, ...], dtype: Any, near_zero: bool, key: PRNGKeyArray
    ) -> Array:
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
            deviation = (0.01 if near_zero else 1.0) / (1 if self.whiten else math.sqrt(shape[0]))
        return deviation * jax.random.normal(key, shape, dtype)


def _checked(algebra: Any) -> Algebra:
    require_type(algebra, Algebra, "algebra", "an algebra, such as algebras.Diagonal(8)")
    element = jax.ShapeDtypeStruct(algebra.shape, jnp.float32)
    shape = jax.eval_shape(lambda a: algebra.embed(a), element).shape
    if shape != algebra._matrix_shapes[0]:
        raise ValueError(f"This algebra has dim={algebra.dim}, but embeds into shape {shape}.")
    return algebra


def _starting_skip(X: Array, algebra: Algebra) -> Inexact[Array, "inputs coordinates"]:
    """The projection onto `algebra`. Where sizes differ, the identity into a wider layer, and the
    principal axes of `X` into a narrower one.
    """
    inputs, outputs, d = math.prod(X.shape[1:]), math.prod(algebra.shape), algebra.dim
    basis = jnp.eye(inputs, dtype=algebra.dtype)
    matrix = algebra._matrix_shapes[0]
    if X.shape[1:] == matrix:
        return algebra.project(basis.reshape(inputs, *matrix)).reshape(inputs, -1)
    if X.shape[1:] == (d,) and matrix == (d, d):
        return algebra.project(jax.vmap(jnp.diag)(basis)).reshape(inputs, -1)
    if inputs <= outputs:
        return jnp.eye(inputs, outputs, dtype=algebra.dtype)
    points = jax.lax.stop_gradient(X).reshape(len(X), inputs).real
    axes = jnp.linalg.svd(points - points.mean(axis=0, keepdims=True), full_matrices=False)[2]
    return jnp.pad(axes, ((0, outputs), (0, 0)))[:outputs].T.astype(algebra.dtype)
