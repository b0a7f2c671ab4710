"""The covariances of pairs of states in the span of some centers, and their VAMP-2 score."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import linalg
from ..linalg import Gram, adjoint, matmul
from ..linalg.derivatives import custom_jvp, pushforward
from ..linalg.jitter import jitter
from ..linalg.pencils import Metric, shifted


class Moments(NamedTuple):
    """Weighted sums over pairs `(x, y)`, with `k = k(centers, ·)`."""

    centers: Gram  # their own Gram matrix
    first: Gram  # of k(x) k(x)*
    second: Gram | None  # of k(y) k(y)*
    cross: Gram  # of k(x) k(y)*
    states: Inexact[Array, "m d k"] | None  # of k(x) y, if states are shaped like outputs


def moments(
    kernel: Any, Z: Array, reversible: bool, both: bool, shares: Array, X: Array, Y: Array
) -> Moments:
    """`reversible` counts each pair both ways. Without that or `both`, there is no `second`."""
    inner, (z, x, y) = kernel._on_features(Z, X, Y)
    of_x, of_y = inner._between(z, x), inner._between(z, y)

    def weighted(left: Array, right: Array) -> Array:
        by_column = jnp.repeat(shares, left.shape[1] // len(shares))
        return matmul(left * by_column[None], adjoint(right))

    def moment(left: Gram, right: Gram) -> Gram:
        return left.blockwise(weighted, right, at_once=True)

    def with_states(gram: Gram, states: Array) -> Array | None:
        if states.shape[1 : 1 + len(gram.value_shape)] != gram.value_shape:
            return None
        return gram._apply(gram._columns(states) * shares[:, None, None])

    own = inner._between(z).blockwise(lambda matrix: shares.sum() * matrix, at_once=True)
    second = moment(of_y, of_y) if both or reversible else None
    forward = Moments(own, moment(of_x, of_x), second, moment(of_x, of_y), with_states(of_x, Y))
    if second is None or not reversible:
        return forward
    backward = Moments(own, second, forward.first, turned(forward.cross), with_states(of_y, X))
    return jax.tree.map(lambda a, b: (a + b) / 2, forward, backward)


def turned(cross: Gram) -> Gram:
    return cross.blockwise(adjoint, at_once=True)


def rounding(gram: Gram, wanted: float = 0.0) -> Float[Array, ""]:
    """What its diagonal needs for a factor."""
    scale, rows = gram.largest_variance, gram.shape[0] * gram.representative().block
    floor = jnp.finfo(scale.dtype).tiny ** 0.5  # for features that have all vanished
    return jitter(rows, scale.dtype, wanted, worst_case=True) * scale + floor


def ridged(covariance: Gram, centers: Gram, ridge: Any) -> Gram:
    """Plus the RKHM's own metric, in units of the kernel's mean diagonal."""
    weight = ridge * centers.diagonal().real.mean()
    total = jax.tree.map(lambda own, metric: own + weight * metric, covariance, centers)
    return shifted(total, rounding(total))


def products(left: Array, gram: Gram, right: Array) -> Inexact[Array, "k l"]:
    """`left* G right`."""
    return linalg.einsum("iak,ial->kl", left.conj(), gram._apply(right))


def vamp_score(sums: Moments, ridge: Any, rank: int) -> Float[Array, ""]:
    assert sums.second is not None
    metrics = (ridged(covariance, sums.centers, ridge) for covariance in (sums.first, sums.second))
    return _squared_correlations((*metrics, sums.cross), rank)


def _canonical(covariances: tuple[Gram, ...], rank: int) -> tuple[Array, Array, Array]:
    """The squared correlations, the functions of `x`, and their regressions on `y`."""
    first, second, cross = covariances
    later = Metric(second)
    squares, left = Metric(first).singular_pairs(cross, later, rank)
    return squares, left, later.solve(turned(cross)._apply(left))


@custom_jvp
def _squared_correlations(covariances: tuple[Gram, ...], rank: int) -> Array:
    return _canonical(covariances, rank)[0].sum()


@_squared_correlations.def_jvp
def _(primals: tuple[Any, int], tangents: Any) -> tuple[Array, Array]:
    """The score is stationary in the functions. So its slope divides by no gap and no variance,
    and stays finite where features lose rank.
    """
    squares, left, right = _canonical(*primals)

    def at_these_functions(covariances: tuple[Gram, ...]) -> Array:
        first, second, cross = covariances
        gain = 2 * cross._apply(right) - first._apply(left) * squares[None, None]
        return (left.conj() * gain - right.conj() * second._apply(right)).real.sum()

    return squares.sum(), pushforward(at_these_functions, primals[0], tangents[0])[1]
