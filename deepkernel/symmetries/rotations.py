"""Rigid motions of a set of points."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from ..checks import require_choice
from ..parameters import frozen
from .continuous import ContinuousGroup

_SOFTENING = 1e-4  # of the mean squared distance
OUTPUTS = ("matrix", "vector", "points")


class Rotations(ContinuousGroup):
    """Rotations and reflections `R` of samples `(points, 3)`, or of points in another dimension.

    Moving all points alike changes nothing. The invariants are the distances between the points,
    and their logarithms.

    Args:
        output: `"matrix"` turns into `R f Rᵀ`, and `"vector"` into `R f`. `"points"` is a vector
            for each point, such as the force on it, and is what an inner layer gives the next.
    """

    output: str = eqx.field(static=True)
    _unit: Any  # of length

    def __init__(self, output: str = "matrix") -> None:
        require_choice(output, OUTPUTS, "output")
        self.output, self._unit = output, None

    def adapted_to(self, X: Array) -> Self:
        if self._unit is not None:
            return self
        largest = jnp.abs(jax.vmap(_bonds)(jax.lax.stop_gradient(X))).max()
        return self._with(_unit=frozen(jnp.where(largest > 0, largest, 1)))

    def invariants(self, x: Array) -> Array:
        lengths = _lengths(_bonds(self._in_units(x)))
        return jnp.concatenate([lengths, jnp.log(lengths)])

    def words(self, x: Array) -> Array:
        """Made of the vectors between points and of their directions, so that training can single
        out the pairs that matter.
        """
        x = self._in_units(x)
        bonds, (first, second) = _bonds(x), np.triu_indices(len(x), 1)
        lengths = _lengths(bonds)
        vectors = jnp.concatenate([bonds, bonds / lengths[:, None]])
        if self.output == "vector":
            return vectors
        if self.output == "points":
            ends = jnp.eye(len(x), dtype=x.dtype)[np.r_[first, first, second, second], :, None]
            return ends * jnp.concatenate([vectors, -vectors])[:, None]
        sizes = jnp.append(lengths**2, 1)[:, None, None] * jnp.eye(x.shape[1], dtype=x.dtype)[None]
        centered = x - x.mean(axis=0, keepdims=True)
        turns = centered[first, :, None] * centered[second, None]
        return jnp.concatenate([sizes, vectors[..., None] * vectors[:, None], turns - turns.mT])

    def _in_units(self, x: Array) -> Array:
        # Subtracting first keeps the digits of points that lie far from the origin.
        return x if self._unit is None else (x - x[:1]) / paramax.unwrap(self._unit)

    def _forms(self, shape: tuple[int, ...]) -> tuple[str, str]:
        return "points", "points" if self.output == "points" else f"a {self.output}"

    def _as_outputs(self, X: Array) -> Any:
        if self.output != "points":
            return None
        return (X - X.mean(axis=1, keepdims=True)).reshape(len(X), X.shape[1] * X.shape[2], 1)


def _lengths(bonds: Array) -> Array:
    """Softened, so that all is smooth where two points meet."""
    squares = (bonds**2).sum(axis=1)
    softened = squares + _SOFTENING * squares.mean()
    return jnp.sqrt(jnp.where(softened > 0, softened, 1e-12))


def _bonds(x: Array) -> Array:
    if x.ndim != 2 or len(x) < 2 or jnp.iscomplexobj(x):
        raise ValueError(
            "The rotation symmetry needs real samples of shape (points, 3), with at least two "
            f"points; got {x.dtype} samples of shape {x.shape}. For one vector, add the origin."
        )
    first, second = np.triu_indices(len(x), 1)
    return x[second] - x[first]
