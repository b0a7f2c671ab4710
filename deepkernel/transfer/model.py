"""Learning a dynamical system's transfer operator, by reduced-rank regression."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .. import chunks, linalg
from ..checks import (
    NumericalError,
    as_samples,
    is_traced,
    on_host,
    require_count,
    require_sample_shape,
    with_all_digits,
)
from ..kernels.precision import TIED_TO_FLOAT32, can_widen
from ..linalg.basics import phases
from ..linalg.float64 import compiled_in_float64
from ..linalg.memory import require_memory
from ..linalg.pencils import Metric, shifted
from ..parameters import Positive, compiled, positive_scalar, value_of
from ..rkhm import Expansion
from ..rkhm.centers import spanning_centers
from ..rkhm.closed_form import ClosedFormModel, OnCenters, unweighted
from . import moments
from .dynamics import Dynamics, Forecast, checked_pairs
from .moments import Moments, Span, products, rounding

_COPIES = 10  # square matrices alive at once
_STAND_INS = 128  # rows of a batch that serve an exact model as centers in training
_TYPICAL_ROWS = 4096  # that set the kernel up
_LEAST_SHARE = 0.01  # of a function's variance, beside the ridge's
_WORTH_WHITENING = 2**34  # products; beyond, time matters more than digits past the fourth
_NOT_FINITE = "The operator is not finite."


def negative_vamp_score(
    model: "TransferOperator", batch: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """What `fit` minimizes: minus a batch's score, with a ridge of at least `0.3/√max(rows, 256)`.

    With less, a narrow kernel gains more from chance correlations than from the slow ones. A model
    without centers takes up to 128 of the batch's states for them.
    """
    X, Y = checked_pairs(*unweighted(batch))
    return -compiled(_batch_score, model, as_samples(X, "X"), as_samples(Y, "Y"))


class TransferOperator(OnCenters, ClosedFormModel):
    """The operator that advances a dynamical system by one lag, to be estimated from pairs.

    Args:
        kernel: Any kernel. With `d×d` values, the observables have `d` entries.
        rank: How many eigenvalues to find, the constant's included.
        ridge: The weight of the squared RKHM norm, relative to the kernel's mean diagonal. It does
            not train.
        centers: States whose span holds the observables. They train unless they are `frozen`.
            Without them the estimate is exact, at a cost that is cubic in the pairs.
        reversible: Count each pair in both directions, which makes the spectrum real. That is
            right for a reversible system in equilibrium, and biased for any other.
        canonical: Keep the observables that correlate best with the future, in place of those that
            predict the most of the kernel's features. A reversible model always does.
    """

    _ridge: Positive
    rank: int = eqx.field(static=True)
    reversible: bool = eqx.field(static=True)
    canonical: bool = eqx.field(static=True)
    ridge = value_of("_ridge")
    default_objective: ClassVar[Any] = staticmethod(negative_vamp_score)

    def __init__(
        self,
        kernel: Any,
        rank: int = 4,
        *,
        ridge: Any = 1e-6,
        centers: Any = None,
        reversible: bool = False,
        canonical: bool = False,
    ) -> None:
        super().__init__(kernel, centers)
        self.rank, self._ridge = require_count(rank, "rank"), positive_scalar(ridge, "ridge")
        self.reversible, self.canonical = bool(reversible), bool(canonical or reversible)

    def condition(self, X: Any, Y: Any) -> Dynamics:
        """The operator of the pairs `(X[i], Y[i])`. On centers, its memory does not grow with them.

        A rank that the data does not resolve raises `NumericalError`, and gives NaN under `jit`.
        """
        dynamics, is_resolved = self._estimated(X, Y, strictly=True)
        if (known := on_host(is_resolved)) is not None and not known.all():
            raise NumericalError(
                f"rank is {self.rank}, but with this kernel and ridge the data resolves only "
                f"{known.sum()} of those functions. Lower the rank or the ridge, or use a "
                "lengthscale near the distances between the states, and more centers."
            )
        return dynamics

    def vamp_score(self, X: Any, Y: Any) -> Float[Array, ""]:
        """VAMP-2: the sum of the `rank` largest squared correlations between a function of `X` and
        one of `Y`. Both are fitted to these pairs, so for held-out ones use `Dynamics.vamp_score`.
        """
        _, span, sums = self._moments(X, Y, both=True)
        score = compiled_in_float64(moments.vamp_score, span, sums, self.ridge, self.rank)
        return self.kernel._finite(score, _NOT_FINITE)

    @staticmethod
    def _typical(X: Any) -> Any:
        return X[np.linspace(0, len(X) - 1, min(len(X), _TYPICAL_ROWS)).astype(int)]

    def _predictor(self, training: Callable[[], Any]) -> Callable[[Any], Array]:
        return lambda X: self._estimated(*unweighted(training()), strictly=False)[0].predict(X)

    def _default_score(self, training: Callable[[], Any], batch: Any) -> Any:
        dynamics = self._estimated(*unweighted(training()), strictly=False)[0]
        return -dynamics.vamp_score(*unweighted(batch))

    def _estimated(self, X: Any, Y: Any, strictly: bool) -> tuple[Dynamics, Bool[Array, " rank"]]:
        found = self._moments(X, Y, both=self.canonical)
        *result, is_finite = compiled_in_float64(
            _regressed, self, *found, np.shape(Y)[1:], np.array(strictly), rounded=False
        )
        if on_host(is_finite) == np.False_:
            raise NumericalError(f"{_NOT_FINITE} {self.kernel._overflow_remedy()}")
        return result[0], result[1]

    def _moments(self, X: Any, Y: Any, both: bool) -> tuple[Array, Span, Moments]:
        """The centers, coordinates for their span, and the pairs' moments in those."""
        X, Y = checked_pairs(X, Y)
        kernel, centers = self.kernel._without_matrix(), self.centers
        if centers is None:
            remedy = "Use centers: pass num_centers= to from_data."
            require_memory(len(X), np.float64, _COPIES, remedy)
            states = (jnp if is_traced((X, Y)) else np).concatenate([X, Y])
            centers = states if is_traced(states) else np.unique(states, axis=0)
        require_sample_shape(X, centers.shape[1:])
        centers = with_all_digits(centers, "centers")
        if not can_widen(kernel, centers):
            raise NumericalError(
                f"A transfer operator is solved in float64, but for this kernel {TIED_TO_FLOAT32}"
            )
        cost = _pair_cost(kernel, centers, self.rank)
        size = math.isqrt(cost * len(centers) ** 2)
        require_memory(size, np.float64, _COPIES, "Use fewer centers: see num_centers=.")
        own = compiled_in_float64(moments.center_gram, kernel, centers, rounded=False)
        centers, own = spanning_centers(centers, own, self.rank)
        whitened = len(X) * cost * len(centers) ** 2 <= _WORTH_WHITENING
        span = compiled_in_float64(Span.of, own, whitened, rounded=False)
        function = eqx.Partial(moments.moments, kernel, centers, span, self.reversible, both)
        return centers, span, chunks.mean_in_float64(function, _tile_rows(len(centers), cost), X, Y)


def _pair_cost(kernel: Any, centers: Array, rank: int) -> int:
    """How many numbers a pair of states takes in a stored Gram operator."""
    dtype = jax.dtypes.canonicalize_dtype(centers.dtype)
    sample: Any = jax.ShapeDtypeStruct((1, *centers.shape[1:]), dtype)
    form = jax.eval_shape(lambda x: moments.center_gram(kernel, x), sample)
    if rank > (most := len(centers) * form.shape[2]):
        raise ValueError(
            f"rank is {rank}, but {len(centers)} centers or distinct states span only {most} "
            "functions. Lower the rank, or use more of them."
        )
    return max(sum(leaf.size for leaf in jax.tree.leaves(form)), kernel._pair_cost(sample))


def _tile_rows(centers: int, cost: int) -> int:
    """A tile holds two Gram matrices, and is no smaller than the moments that it adds to."""
    return max(linalg.tile_rows(2 * centers * cost), centers)


def _batch_score(model: TransferOperator, X: Array, Y: Array) -> Array:
    kernel, centers = model.kernel._without_matrix(), model.centers
    if centers is None:
        centers = X[:: -(-len(X) // max(_STAND_INS, 2 * model.rank))]
    X, Y = (require_sample_shape(states, centers.shape[1:]) for states in (X, Y))
    kernel, (centers, X, Y) = kernel._on_features(centers, X, Y)
    span = Span.of(moments.center_gram(kernel, centers), whitened=False)  # at so large a ridge
    function = eqx.Partial(moments.moments, kernel, centers, span, model.reversible, True)
    rows = _tile_rows(len(centers), _pair_cost(kernel, centers, model.rank))
    sums = linalg.mean_tiles(function, rows, X, Y)
    ridge = jnp.maximum(jax.lax.stop_gradient(model.ridge), 0.3 / max(len(X), 256) ** 0.5)
    return moments.vamp_score(span, sums, ridge, model.rank)


def _regressed(
    model: TransferOperator,
    centers: Array,
    span: Span,
    sums: Moments,
    shape: tuple[int, ...],
    strictly: Bool[Array, ""],  # an array, so that validation and `condition` share one program
) -> tuple[Dynamics, Array, Array]:
    """The estimate, whether the data resolves each of its functions, and whether all is finite."""
    model, rank, own = paramax.unwrap(model), model.rank, span.metric
    if sums.second is None:
        # With less jitter, rounding errors would pass for features that can be predicted.
        later = shifted(own, rounding(own, float(np.finfo(float).eps) ** 0.5))
    else:
        later = span.ridged(sums.second, model.ridge)
    before, later = Metric.in_turn(span.ridged(sums.first, model.ridge), later)
    basis = before.singular_pairs(sums.cross, later, rank)[1]
    # Each function's largest value at the centers is positive, and so is the constant.
    basis = basis * phases(span.values(basis).reshape(-1, rank))[None]
    matrix, variance = (products(basis, gram, basis) for gram in (sums.cross, sums.first))
    noise = rounding(sums.first) * linalg.squared_modulus(basis).sum(axis=(0, 1))
    is_resolved = jnp.diagonal(variance).real > jnp.maximum(noise, _LEAST_SHARE)
    dual = before.solve(moments.turned(sums.cross)._apply(basis))
    constant, outputs = (
        None if x is None else linalg.einsum("iar,iak->rk", basis.conj(), x)
        for x in (sums.constant, sums.states)
    )
    forecast = None
    if outputs is not None:
        forecast = Forecast.of(outputs, sums.mean, constant, shape[len(own.value_shape) :])
    basis, dual = (
        span.coefficients(x).reshape(len(x), *own.value_shape, rank) for x in (basis, dual)
    )
    functions = Expansion(model.kernel._without_matrix(), centers, basis)
    is_finite = jnp.isfinite(matrix).all()
    unless_wrong = jnp.where(strictly & ~is_resolved.all(), jnp.nan, 1)
    matrix, forecast = jax.tree.map(lambda x: x * unless_wrong, (matrix, forecast))
    dynamics = Dynamics(functions, dual, matrix, variance, constant, forecast, model.reversible)
    return dynamics, is_resolved, is_finite
