"""Ridge on many centers, by preconditioned conjugate gradients over tiles of the Gram matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..kernels import Kernel
from ..linalg.systems import CholeskySystem, linear_solve
from .precision import center_system

_PILOT_ROWS_PER_CENTER = 4
_PILOT_TILE = 2048

Columns = Inexact[Array, "m k"]


def ridge_coefficients(
    kernel: Kernel,
    X: Inexact[Array, "n ..."],
    y: Inexact[Array, "n k"],
    centers: Inexact[Array, "m ..."],
    noise: Float[Array, ""],
    tolerance: float,
    max_passes: int,
) -> Columns:
    """The minimizer of `‖k(X, Z) c − y‖² + noise·c* k(Z, Z) c`, or NaN if it is not reached.

    The unknown is `w = L* c`, with `L` the centers' factor. Derivatives are implicit.
    """
    largest = jax.lax.stop_gradient(jnp.abs(y).max(axis=0, keepdims=True))
    y = y / jnp.where(largest == 0, 1, largest)  # squares must neither overflow nor vanish
    factor = center_system(kernel.gram(centers)).factor
    precondition = _preconditioner(kernel, X, centers, factor, noise)

    def slopes(weights: Array, targets: Array | None = None) -> Array:
        """Minus half the objective's gradient. Columns beyond those of `targets` aim at zero."""
        coefficients = linalg.solve_upper(factor, weights)

        def correlations(X: Array, y: Array) -> Array:
            gram = kernel.gram(X, centers)
            y = jnp.pad(y, ((0, 0), (0, weights.shape[1] - y.shape[1])))
            residuals = y - linalg.matmul(gram, coefficients)
            return linalg.adjoint(linalg.matmul(linalg.adjoint(residuals), gram))

        targets = y[:, :0] if targets is None else targets
        total = linalg.sum_tiles(correlations, linalg.gram_tile_rows(len(centers)), X, targets)
        return linalg.solve_lower(factor, total) - noise * weights

    def minimize(slopes: Callable[[Array], Array], like: Array) -> Array:
        return _conjugate_gradients(slopes, precondition, like, tolerance, max_passes)

    def solve(_: Any, rhs: Array) -> Array:
        return minimize(lambda both: slopes(both) + jnp.hstack([rhs, jnp.zeros_like(rhs)]), rhs)

    weights = jax.lax.custom_root(
        lambda weights: slopes(weights, y),
        jnp.zeros((len(centers), y.shape[1]), jnp.result_type(factor, y)),
        lambda _, start: minimize(lambda both: slopes(both, y), start),
        lambda _, rhs: -linear_solve(lambda x: -slopes(x), solve, rhs),
    )
    return linalg.solve_upper(factor, weights) * jnp.where(largest == 0, 1, largest)


def _preconditioner(*arguments: Any) -> Callable[[Array], Array]:
    """The normal equations of evenly spaced samples and of the centers, scaled to all samples."""
    kernel, X, centers, factor, noise = paramax.unwrap(paramax.non_trainable(arguments))

    def second_moment(X: Array) -> Array:
        features = linalg.solve_lower(factor, linalg.adjoint(kernel.gram(X, centers)))
        return linalg.matmul(features, linalg.adjoint(features))

    stride = -(-len(X) // (_PILOT_ROWS_PER_CENTER * len(centers)))
    # With the centers, no direction that the samples miss looks flat.
    points = X if stride == 1 else jnp.concatenate([X[::stride], centers])
    moment = linalg.sum_tiles(second_moment, _PILOT_TILE, points) * (len(X) / len(points))
    system = CholeskySystem.of(moment, noise)
    return lambda slope: system.solve(slope[:, None])[:, 0]


class _Search(NamedTuple):
    weights: Array
    direction: Array
    distance: Array  # from the solution, squared, as the preconditioner estimates it
    size: Array  # the solution's, in the same measure
    passes: Array


def _conjugate_gradients(
    slopes: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    like: Columns,
    tolerance: float,
    max_passes: int,
) -> Columns:
    """`slopes([w, p])` is `[b − H w, −H p]`. Kernel values cost more than a second column, so
    each pass takes the true residual, and the rounding errors of earlier passes do not add up.
    """

    def dot(left: Array, right: Array) -> Array:
        return (left.conj() * right).sum(axis=0, keepdims=True).real

    def ratio(above: Array, below: Array) -> Array:
        return jnp.where(below == 0, 0, above / below)

    def one_pass(search: _Search) -> _Search:
        slope, turn = jnp.split(slopes(jnp.hstack([search.weights, search.direction])), 2, axis=1)
        curvature = -dot(search.direction, turn)
        length = ratio(dot(search.direction, slope), curvature)
        slope = slope + length * turn
        descent = precondition(slope)
        return _Search(
            search.weights + length * search.direction,
            descent + ratio(dot(descent, turn), curvature) * search.direction,
            dot(descent, slope),
            jnp.where(search.passes == 0, dot(descent, slope), search.size),
            search.passes + 1,
        )

    def is_far(search: _Search) -> Array:
        return search.distance > tolerance**2 * search.size

    zeros = jnp.zeros_like(like)
    first = _Search(zeros, zeros, 1 + dot(zeros, zeros), dot(zeros, zeros), jnp.zeros((), int))
    last = jax.lax.while_loop(lambda s: is_far(s).any() & (s.passes < max_passes), one_pass, first)
    return jnp.where(last.distance <= tolerance**2 * last.size, last.weights, jnp.nan)
