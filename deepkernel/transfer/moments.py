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


class Span(NamedTuple):
    """Coordinates for the functions that some centers span.

    Sums of raw kernel values square the centers' condition number. Whitening them first keeps
    those digits, and doubles the work.
    """

    gram: Gram  # of the centers
    metric: Gram  # the RKHM's, in these coordinates
    whitening: Gram | None

    @classmethod
    def of(cls, gram: Gram, whitened: bool) -> "Span":
        if not whitened:
            return cls(gram, gram, None)
        factor = Metric(shifted(gram, rounding(gram))).factor
        identity = shifted(jax.tree.map(jnp.zeros_like, gram), 1)
        return cls(gram, identity, factor.blockwise(linalg.solve_lower, identity))

    def features(self, cross: Gram) -> Gram:
        """From the operator of the centers against some states."""
        if self.whitening is None:
            return cross
        return self.whitening.blockwise(matmul, cross, at_once=True)

    def coefficients(self, coordinates: Inexact[Array, "m d k"]) -> Inexact[Array, "m d k"]:
        return coordinates if self.whitening is None else turned(self.whitening)._apply(coordinates)

    def values(self, coordinates: Inexact[Array, "m d k"]) -> Inexact[Array, "m d k"]:
        """At the centers."""
        return self.gram._apply(self.coefficients(coordinates))

    def ridged(self, covariance: Gram, ridge: Any) -> Gram:
        weight = ridge * self.gram.diagonal().real.mean()
        total = jax.tree.map(lambda own, metric: own + weight * metric, covariance, self.metric)
        return shifted(total, rounding(total))


class Moments(NamedTuple):
    """Weighted sums over pairs `(x, y)`, of the features `k` in a `Span`."""

    first: Gram  # of k(x) k(x)*
    second: Gram | None  # of k(y) k(y)*
    cross: Gram  # of k(x) k(y)*
    states: Inexact[Array, "m d k"] | None  # of k(x) y, if states are shaped like outputs
    constant: Inexact[Array, "m 1 1"] | None  # of k(x), for a scalar kernel
    mean: Inexact[Array, " k"]  # of y


def moments(
    kernel: Any,
    Z: Array,
    span: Span,
    reversible: bool,
    both: bool,
    shares: Array,
    X: Array,
    Y: Array,
) -> Moments:
    """`reversible` counts each pair both ways. Without that or `both`, there is no `second`."""
    inner, (z, x, y) = kernel._on_features(Z, X, Y)
    of_x, of_y = (span.features(inner._between(z, states)) for states in (x, y))

    def weighted(left: Array, right: Array) -> Array:
        by_column = jnp.repeat(shares, left.shape[1] // len(shares))
        return matmul(left * by_column[None], adjoint(right))

    def moment(left: Gram, right: Gram) -> Gram:
        return left.blockwise(weighted, right, at_once=True)

    def first_order(gram: Gram, states: Array) -> tuple[Any, ...]:
        weights, axes = shares[:, None, None], gram.value_shape
        fits = states.shape[1 : 1 + len(axes)] == axes
        return (
            gram._apply(gram._columns(states) * weights) if fits else None,
            None if axes else gram._apply(weights),
            matmul(shares, states.reshape(len(states), -1)),
        )

    second = moment(of_y, of_y) if both or reversible else None
    forward = Moments(moment(of_x, of_x), second, moment(of_x, of_y), *first_order(of_x, Y))
    if second is None or not reversible:
        return forward
    backward = Moments(second, forward.first, turned(forward.cross), *first_order(of_y, X))
    return jax.tree.map(lambda a, b: (a + b) / 2, forward, backward)


def center_gram(kernel: Any, Z: Array) -> Gram:
    """In the moments' form."""
    return kernel._between(Z).blockwise(jnp.positive, at_once=True)


def turned(cross: Gram) -> Gram:
    return cross.blockwise(adjoint, at_once=True)


def rounding(gram: Gram, wanted: float = 0.0) -> Float[Array, ""]:
    """What its diagonal needs for a factor."""
    scale, rows = gram.largest_variance, gram.shape[0] * gram.representative().block
    floor = jnp.finfo(scale.dtype).tiny ** 0.5  # for features that have all vanished
    return jitter(rows, scale.dtype, wanted, worst_case=True) * scale + floor


def products(left: Array, gram: Gram, right: Array) -> Inexact[Array, "k l"]:
    """`left* G right`."""
    return linalg.einsum("iak,ial->kl", left.conj(), gram._apply(right))


def vamp_score(span: Span, sums: Moments, ridge: Any, rank: int) -> Float[Array, ""]:
    assert sums.second is not None
    metrics = (span.ridged(covariance, ridge) for covariance in (sums.first, sums.second))
    return _squared_correlations((*metrics, sums.cross), rank)


def _canonical(covariances: tuple[Gram, ...], rank: int) -> tuple[Array, Array, Array]:
    """The squared correlations, the functions of `x`, and their regressions on `y`."""
    first, second, cross = covariances
    before, later = Metric.in_turn(first, second)
    squares, left = before.singular_pairs(cross, later, rank)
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
