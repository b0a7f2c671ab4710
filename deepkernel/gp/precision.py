"""The precision that a closed form needs: float32 where that gives its answer, else float64."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import linalg
from ..checks import NumericalError, on_host, paired_samples, with_all_digits
from ..kernels.precision import TIED_TO_FLOAT32, can_widen
from ..linalg.bases import WHOLE
from ..linalg.derivatives import without_derivative
from ..linalg.float64 import (
    compiled_in_float64,
    in_float64,
    in_float64_unless,
    is_widened,
    narrowed,
)
from ..linalg.jitter import jitter
from ..parameters import compiled
from ..programs import Program

_CENTER_JITTER = 100  # ulps; below that, gradients through dense centers are rounding noise

# How many times the Gram matrix's rounding error the noise must be.
_FLOAT32_MARGIN, _FLOAT64_MARGIN = 1000, 30
_NEGLIGIBLE = 1e-6  # of a variance
_PILOT_ROWS, _MEASURED_ROWS = 256, 16
_SMALL = 256  # rows, up to which compiling a float32 branch as well costs more than it saves
_CANNOT_WIDEN = (
    f"Float32 cannot resolve so little noise beside this kernel, and {TIED_TO_FLOAT32} Or raise "
    "the noise or ridge."
)


def solved(
    function: Callable[..., Any], model: Any, X: Any, y: Any, *more: Any, result: str
) -> Any:
    """`function(model, X, y, *more)`, in float32 if `model._float32_suffices`, else in float64.

    A `result` that is a `"model"` keeps the digits that it was computed with. Under `jit` only a
    `"number"` can be computed either way, and anything else takes float64.
    """
    data = paired_samples(X, y)
    suffices: Any = False if jax.enable_x64.value else _float32_suffices(model, data[0], *more)
    known = on_host(suffices)
    if known:
        return compiled(function, model, *data, *more)
    if not can_widen((model.kernel, model._prior_mean), data[0]):
        if known is not None:
            raise NumericalError(_CANNOT_WIDEN)
        return compiled(function, model, data[0], data[1] * jnp.where(suffices, 1, jnp.nan), *more)
    data = with_all_digits(X, "X"), with_all_digits(y, "y")
    if known is None and result == "number" and len(data[0]) > _SMALL:
        return _in_either(suffices, function, model, *data, *more)
    return compiled_in_float64(function, model, *data, *more, rounded=result != "model")


@Program
def _in_either(suffices: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    try:
        return in_float64_unless(suffices, function, *arguments)
    except MemoryError:  # float32 may still fit, and suffice
        return compiled(function, *arguments) * jnp.where(suffices, 1, jnp.nan)


@Program
def _float32_suffices(model: Any, *data: Any) -> Bool[Array, ""]:
    model, data = without_derivative((model, data))
    return model._float32_suffices(*data)


def float32_resolves(noise: Any, kernel: Any, X: Array, centers: Array | None = None) -> Any:
    """Whether rounding is slight beside the noise, and beside the variance that the data leaves."""
    if (form := kernel._between(X[:1])).basis is not WHOLE:
        return False  # the small blocks would be the large ones' rounding errors
    size = form.stored().weight
    error = jnp.maximum(
        _expected_error(kernel, X, centers, np.float32),
        size * _measured_error(kernel, X, X if centers is None else centers),
    )
    if centers is None:
        return noise >= _FLOAT32_MARGIN * error
    # The centers' jitter reaches a sample through the weights that interpolate it.
    pilot, system = X[:: -(-len(X) // _PILOT_ROWS)], center_system(_matrix(kernel, centers))
    features = linalg.solve_lower(system.factor, linalg.adjoint(_matrix(kernel, pilot, centers)))
    weights = linalg.solve_upper(system.factor, features)
    blur = size * system.noise * linalg.squared_modulus(weights).sum(axis=0).mean()
    unexplained = variances(kernel, pilot).mean() - linalg.squared_modulus(features).sum(0).mean()
    at_a_center = noise * len(centers) / len(X)
    least_variance = jnp.minimum(size * unexplained + noise / len(X), at_a_center)
    return (noise >= _FLOAT32_MARGIN * jnp.maximum(error, blur)) & (least_variance >= 30 * blur)


def float32_error(kernel: Any, X: Array) -> Float[Array, ""]:
    """The norm of the errors of a Gram matrix in float32, for arguments of any precision."""
    kernel, X = narrowed((kernel, X))
    return jnp.maximum(_expected_error(kernel, X, None, np.float32), _measured_error(kernel, X, X))


def _measured_error(kernel: Any, X: Array, Z: Array) -> Array | float:
    """The norm of a Gram matrix's errors, by some of its rows. They can exceed an ulp by far, as
    a periodic kernel's do over many periods.
    """
    if not can_widen(kernel, X):
        return 0.0
    arguments = kernel, X[:: -(-len(X) // _MEASURED_ROWS)], Z
    errors = in_float64(lambda gram, *rest: _matrix(*rest) - gram, _matrix(*arguments), *arguments)
    return 2 * jnp.linalg.norm(errors, axis=1).mean()


def least_noise(kernel: Any, X: Array, centers: Array | None) -> Float[Array, ""]:
    """The least noise variance that float64 resolves, however ill-conditioned the kernel is."""
    return _FLOAT64_MARGIN * _expected_error(kernel, X, centers, np.float64)


def _expected_error(kernel: Any, X: Array, centers: Array | None, dtype: Any) -> Float[Array, ""]:
    """The norm of the errors in the matrix that is factored."""
    points, eps = X if centers is None else centers, float(np.finfo(dtype).eps)
    form = kernel._between(X[:1]).representative()
    rows, samples = len(points) * form.block, len(X) * form.block
    error = jitter(rows, dtype, 0.0 if centers is None else _CENTER_JITTER * eps)
    if form.split()[1] is not None:
        # An eigensolver's errors follow the largest eigenvalue, which grows with the samples.
        error += eps * (samples / 10 if centers is None else 2 * samples / rows**0.5)
    return error * variances(kernel, points).max() * form.weight


def _matrix(kernel: Any, X: Array, Z: Array | None = None) -> Array:
    return kernel._between(X, Z).stored().matrix


def variances(kernel: Any, X: Array) -> Float[Array, "n block"]:
    """The diagonal of the stored form's matrix, or a bound on those of its blocks."""
    forms = jax.vmap(lambda x: kernel._between(x[None]).representative().matrix)(X)
    return jnp.diagonal(forms, axis1=1, axis2=2).real


def own_blocks(
    kernel: Any, X: Array, function: Callable[[linalg.Gram], Array], scales: Any = None
) -> Any:
    """`function` of each sample's operator with itself: for each block, an array of samples."""
    basis = kernel._between(X[:1]).basis

    def own(x: Array, scales: Any) -> Any:
        scales = None if scales is None else scales[None]
        gram = kernel._between(x[None]).scaled(scales, scales)
        return basis.each(function, gram.pieces, at_once=True)

    return jax.vmap(own, out_axes=0 if basis is WHOLE else 1)(X, scales)


def center_system(gram: Array, scale: Any = None) -> Any:
    """The centers' Gram matrix with its jitter, and its Cholesky factor."""
    wanted = _CENTER_JITTER * float(jnp.finfo(gram.dtype).eps)
    return linalg.Dense(gram)._factor(wanted=wanted, scale=scale)


def is_negligible(variance: Array, values: Array, where: Any = None) -> Bool[Array, ""]:
    """Beside how much `values` vary. Constant ones have only their size to compare with."""
    spread = jnp.nanmean(jnp.var(values, axis=0, where=where))
    size = linalg.squared_modulus(values).mean(where=where)
    is_constant = spread <= jnp.finfo(spread.dtype).eps * size
    return variance <= _NEGLIGIBLE * jnp.where(is_constant, jnp.where(size > 0, size, 1), spread)


def recomputed(result: Any, field: str, function: Callable[[Any], Any], batch_axes: int) -> Any:
    """`result` with a `field` that `function` makes of its others, in their own precision."""
    rest = dataclasses.replace(result, **{field: None})._on_device()
    for _ in range(batch_axes):  # an ensemble's
        function = eqx.filter_vmap(function)
    call = partial(compiled_in_float64, rounded=False) if is_widened(rest) else compiled
    return dataclasses.replace(result, **{field: call(function, rest)})
