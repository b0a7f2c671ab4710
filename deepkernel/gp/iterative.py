"""Ridge on many centers, by preconditioned conjugate gradients over tiles of the Gram matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg.iterative import Search, conjugate_gradients
from ..linalg.systems import linear_solve
from .precision import center_system

_PILOT_ROWS_PER_CENTER = 4


def ridge_coefficients(
    kernel: Any,
    X: Inexact[Array, "n ..."],
    y: Inexact[Array, "n k"],
    centers: Inexact[Array, "m ..."],
    noise: Float[Array, ""],
    tolerance: float,
    max_passes: int,
) -> Inexact[Array, "m k"]:
    """The minimizer of `‖k(X, Z) c − y‖² + noise·c* k(Z, Z) c`, or NaN if it is not reached.

    The unknown is `w = L* c`, with `L` the centers' factor. Derivatives are implicit.
    """
    largest = jax.lax.stop_gradient(jnp.abs(y).max(axis=0, keepdims=True))
    y = y / jnp.where(largest == 0, 1, largest)  # squares must neither overflow nor vanish
    factor = center_system(kernel._between(centers).dense()).factor
    precondition = _preconditioner(kernel, X, centers, factor, noise)

    def slopes(weights: Array, targets: Array | None = None) -> Array:
        """Minus half the objective's gradient. Columns beyond those of `targets` aim at zero."""
        coefficients = linalg.solve_upper(factor, weights)

        def correlations(X: Array, y: Array) -> Array:
            gram = kernel._between(X, centers).dense()
            y = jnp.pad(y, ((0, 0), (0, weights.shape[1] - y.shape[1])))
            residuals = y - linalg.matmul(gram, coefficients)
            return linalg.adjoint(linalg.matmul(linalg.adjoint(residuals), gram))

        targets = y[:, :0] if targets is None else targets
        total = linalg.sum_tiles(correlations, linalg.tile_rows(len(centers)), X, targets)
        return linalg.solve_lower(factor, total) - noise * weights

    def minimize(slopes: Callable[[Array], Array], like: Array) -> Array:
        # Kernel values cost more than a second column, so each pass takes the true residual.
        def one_pass(at: Search) -> tuple[Array, Array]:
            slope, turn = jnp.split(slopes(jnp.hstack([at.solution, at.direction])), 2, axis=1)
            return slope, -turn

        found, is_reached = conjugate_gradients(one_pass, like, tolerance, max_passes, precondition)
        return jnp.where(is_reached, found, jnp.nan)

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
        features = linalg.solve_lower(factor, linalg.adjoint(kernel._between(X, centers).dense()))
        return linalg.matmul(features, linalg.adjoint(features))

    stride = -(-len(X) // (_PILOT_ROWS_PER_CENTER * len(centers)))
    # With the centers, no direction that the samples miss looks flat.
    points = X if stride == 1 else jnp.concatenate([X[::stride], centers])
    size = linalg.tile_rows(len(centers), for_moments=True)
    moment = linalg.sum_tiles(second_moment, size, points)
    return linalg.Dense(moment * (len(X) / len(points)))._factor(noise, scale=0.0).solve
