"""Layers for periodic fields: a learned circulant map, then one expansion at every point."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float, PRNGKeyArray

from ..checks import require_choice, require_count
from ..kernels import PatchMean, Separable
from ..rkhm.centers import random_centers, unit_of
from ..symmetries import Shifts
from .base import Spec
from .filters import Filter
from .pointwise import PointwiseLayer, pointwise_spec
from .spec import Initializer, LayerSpec

# Starting sizes. The model starts nearly linear, and its gates nearly polynomial.
_MIXING, _EXIT, _GATES = 0.3, 0.03, 0.01
_SPREAD, _REACH = 4.0, 6.0  # of the centers, and of a lengthscale, beside the data's own


class CirculantLayer(PointwiseLayer):
    """`h + u ⊙ expansion(u)` at each point of a periodic grid, where `u = mixing * h`.

    It commutes with the grid's shifts, and runs on any finer grid of the same domain. `entry` makes
    `h` of inputs with other channels, and in a last layer `exit` makes the outputs. All three maps
    are circulant. Its norm is the expansion's.
    """

    entry: Filter | None
    mixing: Filter
    exit: Filter | None
    has_channels: bool = eqx.field(static=True)  # whether the outputs have that axis

    @property
    def input_kernel(self) -> Separable:
        """`mean_p κ(u_p(x), u_p(y))`, which the Perron–Frobenius diagnostic uses."""
        kernel: Any = self.expansion.kernel
        return Separable(PatchMean(kernel.kernel, 1).compose(_Mixed(self.entry, self.mixing)))

    @property
    def _free_axes(self) -> int:
        return len(self.mixing.modes)

    def _forms(self, shape: tuple[int, ...]) -> tuple[str, str]:
        return Shifts(self._free_axes)._forms(shape)

    def _apply(self, X: Array) -> Array:
        state, mixed = _Mixed(self.entry, self.mixing).both(X)
        gates = self.expansion._apply(jax.lax.collapse(mixed, 0, -1))
        state = state + mixed * gates.reshape(mixed.shape)
        outputs = state if self.exit is None else self.exit(state)
        return outputs if self.has_channels else outputs[..., 0]


class _Mixed(eqx.Module):
    entry: Filter | None
    mixing: Filter

    def both(self, X: Array) -> tuple[Array, Array]:
        """`h` and `u`."""
        X, wanted = _with_channels(X, len(self.mixing.modes)), self.entry or self.mixing
        if X.shape[-1] != wanted.smooth.shape[1]:
            raise ValueError(
                f"This layer takes {wanted.smooth.shape[1]} channels; got {X.shape[-1]}."
            )
        state = X if self.entry is None else self.entry(X)
        return state, self.mixing(state)

    def __call__(self, x: Array) -> Float[Array, "points 1 channels"]:
        return jax.lax.collapse(self.both(x[None])[1], 0, -1)[:, None]


class CirculantSpec(Spec):
    """A shift-equivariant layer on real periodic fields, for `DeepRKHM.from_data` to build.

    Args:
        kernel: A scalar kernel on the channels at one point.
        channels: How many the layer works with, and unless it is the last, gives.
        dims: The grid's axes. Samples are `(d,)` or `(d, c)` for 1, `(h, w)` or `(h, w, c)` for 2.
        outputs: The channels that a last layer gives. Without it, its outputs have no such axis.
        modes: How many of the lowest frequencies along each axis get weights of their own, beside
            the smooth filters that all share.
        num_centers: How many points to take as centers. They train freely.
        whiten, init, jitter: As in `LayerSpec`.
    """

    expansion: LayerSpec
    dims: int = eqx.field(static=True)
    outputs: int | None = eqx.field(static=True)
    modes: int = eqx.field(static=True)
    num_centers: int = eqx.field(static=True)

    def __init__(
        self,
        kernel: Any,
        channels: int = 16,
        *,
        dims: int = 1,
        outputs: int | None = None,
        modes: int = 0,
        num_centers: int = 32,
        whiten: bool = True,
        init: Initializer | float | None = None,
        jitter: float = 1e-3,
    ) -> None:
        require_choice(dims, (1, 2), "dims")
        self.dims, self.modes = int(dims), 0 if modes == 0 else require_count(modes, "modes")
        self.outputs = None if outputs is None else require_count(outputs, "outputs")
        self.num_centers = require_count(num_centers, "num_centers")
        init = _GATES if init is None else init
        self.expansion = pointwise_spec(kernel, channels, whiten=whiten, init=init, jitter=jitter)

    def build(
        self, centers: Array, *, is_last: bool, own_centers: bool, key: PRNGKeyArray
    ) -> CirculantLayer:
        if self.outputs is not None and not is_last:
            raise ValueError("Only the last layer takes outputs=. An inner one gives its channels.")
        X, keys = _with_channels(centers, self.dims), jax.random.split(key, 5)
        width = self.expansion.algebra.dim

        def circulant(index: int, inputs: int, outputs: int, size: float) -> Filter:
            return Filter.random(X.shape[1:-1], self.modes, (inputs, outputs), size, keys[index])

        entry, mixing = None, circulant(0, width, width, _MIXING)
        if X.shape[-1] != width:
            entry = circulant(1, X.shape[-1], width, 1.0).in_units(1 / unit_of(X))
        points = jax.lax.collapse(paramax.unwrap(_Mixed(entry, mixing)).both(X)[1], 0, -1)
        chosen = random_centers(points, self.num_centers, keys[2])
        kernel = self.expansion.kernel.adapted_to(_REACH * chosen)
        spec = eqx.tree_at(lambda spec: spec.kernel, self.expansion, kernel)
        expansion = spec.build(_SPREAD * chosen, is_last=False, own_centers=True, key=keys[3])
        exit = circulant(4, width, self.outputs or 1, _EXIT) if is_last else None
        return CirculantLayer(expansion, entry, mixing, exit, not is_last or bool(self.outputs))


def _with_channels(X: Array, dims: int) -> Array:
    if jnp.iscomplexobj(X):
        raise ValueError("A circulant layer takes real fields. Give the two parts as channels.")
    return X[..., None] if Shifts(dims).output_shape(X.shape[1:]) == X.shape[1:] else X
