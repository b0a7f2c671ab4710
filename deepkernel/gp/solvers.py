"""The exact Gaussian process on more rows than a factor has room for."""

from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .. import checks, linalg
from ..kernels import Kernel
from ..linalg.derivatives import without_derivative
from ..linalg.gram import Scales
from ..linalg.iterative import Search
from ..linalg.preconditioned import IterativeSystem, LowRank, Tiled
from ..printing import Printable
from ..sampling import shuffled_indices
from .inference import Inference, Problem
from .posterior import Posterior
from .precision import center_system, float32_error


class ConjugateGradients(Printable):
    """A solver that never stores the Gram matrix. It needs a scalar kernel and real data.

    Args:
        key: Picks the preconditioner's rows and the probes. The same key gives the same estimate.
        tolerance: The relative residual at which a posterior's solves stop.
        likelihood_tolerance: The same for the likelihood, whose error is of its square.
        max_passes: The most products with the Gram matrix in one solve.
        rank: Of the preconditioner, which holds that many numbers for each row.
        probes: How many random vectors estimate the log determinant and its gradient.
    """

    key: PRNGKeyArray = eqx.field(repr=False)
    tolerance: float = eqx.field(static=True)
    likelihood_tolerance: float = eqx.field(static=True)
    max_passes: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        tolerance: float = 1e-3,
        likelihood_tolerance: float = 1e-2,
        max_passes: int = 500,
        rank: int = 1024,
        probes: int = 15,
    ) -> None:
        checks.require_key(key)
        if not (0 < tolerance < 1 and 0 < likelihood_tolerance < 1):
            raise ValueError("A solver's tolerances must lie between 0 and 1.")
        if checks.require_count(probes, "probes") < 2:
            raise ValueError("A standard error needs at least 2 probes.")
        self.key, self.probes = key, int(probes)
        self.tolerance, self.likelihood_tolerance = float(tolerance), float(likelihood_tolerance)
        self.max_passes = checks.require_count(max_passes, "max_passes")
        self.rank = checks.require_count(rank, "rank")

    def _system(
        self, kernel: Any, X: Array, noise: Array, scales: Scales, tolerance: float
    ) -> IterativeSystem:
        kernel, (X,) = kernel._on_features(X)
        scales = jnp.ones((1, 1), noise.dtype) if scales is None else scales
        fixed, points, fixed_noise, fixed_scales = without_derivative((kernel, X, noise, scales))
        rows = shuffled_indices(jax.random.fold_in(self.key, 0), len(X), min(self.rank, len(X)))
        features = fixed_scales * _nystrom_features(fixed, points, points[rows])
        suffices = float32_error(fixed, points) <= tolerance * fixed_noise
        operator = Tiled(kernel._gram, X, scales, noise, suffices)
        preconditioner = LowRank(features, fixed_noise)
        return IterativeSystem(
            len(X), 1, noise, operator, preconditioner, tolerance, self.max_passes
        )

    def _require_converged(self, convergence: "Convergence", tolerance: float) -> None:
        residual = checks.on_host(convergence.residual)
        if residual is not None and (residual > tolerance).any():
            raise checks.NumericalError(
                f"Conjugate gradients reached a residual of {residual.max():.2g} in "
                f"{self.max_passes} passes, not {tolerance:g}. Raise the solver's max_passes or "
                "rank, or the noise."
            )


class Convergence(Printable):
    """How far a solve got: its relative `residual`, after so many `passes`."""

    residual: Float[Array, ""]
    passes: Int[Array, ""]

    @classmethod
    def _of(cls, search: Search) -> "Convergence":
        return cls(search.error.max().astype(np.float32), search.passes.astype(np.int32))


class Estimate(Printable):
    """A log likelihood from an iterative solver, which is no exact number.

    Attributes:
        value: The estimate. Its derivatives estimate those of the likelihood.
        standard_error: Of the value, over the solver's keys.
        convergence: Of the solve behind it.
    """

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    convergence: Convergence


class Iterative(Inference):
    system: IterativeSystem  # pyright: ignore
    solver: ConjugateGradients

    def __init__(self, problem: Problem, solver: ConjugateGradients, tolerance: float) -> None:
        super().__init__(problem)
        kernel, X, y, noise, scales = problem
        if not isinstance(kernel, Kernel) or jnp.iscomplexobj(X) or jnp.iscomplexobj(y):
            raise ValueError(
                "An iterative solver needs a scalar kernel, real data, and outputs that share "
                "their noise and their missing rows. Give each output a model of its own."
            )
        self.solver = solver
        self.system = solver._system(kernel, X, noise, scales, tolerance)  # pyright: ignore

    def posterior(self) -> Posterior:
        kernel, X, y, noise, scales = self.problem
        weights, search = self.system.solution(self._scaled(y).reshape(len(y), -1))
        parts = {"_scales": scales, "_solver": self.solver, "_convergence": Convergence._of(search)}
        coefficients = self._scaled(weights.reshape(y.shape))
        return Posterior(kernel, X, coefficients, noise, self.system, **parts)

    def log_marginal_likelihood(self) -> Estimate:
        y, key = self._scaled(self.problem.y), jax.random.fold_in(self.solver.key, 1)
        energy, error, search = self.system.energy(y.reshape(len(y), -1), key, self.solver.probes)
        return Estimate(self._log_density(energy, False), error / 2, Convergence._of(search))

    def _left_out(self) -> NoReturn:
        raise ValueError("Leaving one out needs a factor. Leave solver= out, or use validation=.")

    def fit_sensitivity(self, added: Array) -> Array:
        return jnp.where(added > 0, jnp.inf, 0)  # unknown

    likelihood_sensitivity = fit_sensitivity


def _nystrom_features(kernel: Any, X: Array, Z: Array) -> Float[Array, "n rank"]:
    factor = center_system(kernel._gram(Z, None)).factor
    whitening = linalg.solve_upper(factor, jnp.eye(len(Z), dtype=factor.dtype))
    size = linalg.tile_rows(len(Z))
    return linalg.map_tiles(lambda X: linalg.matmul(kernel._gram(X, Z), whitening), size, X)
