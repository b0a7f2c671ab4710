"""The expansion that layers, posteriors, classifiers and eigenfunctions all are."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Inexact

from .. import chunks
from ..checks import is_traced, require_type
from ..kernels.common import AbstractKernel, alike, are_one_kernel
from ..kernels.precision import precisely
from ..linalg import einsum
from ..linalg.float64 import is_widened, rounded
from ..parameters import compiled
from ..protocol import Finished


class Precise(Finished):
    """A closed form's result, whose arrays may be float64 while `jax_enable_x64` is off."""

    def _on_device(self) -> Any:
        return on_device(self)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        on_the_host = jax.tree.map(lambda x: np.asarray(x) if is_widened(x) else x, fields)
        return _unpickled, (type(self), *on_the_host)


class Expansion(Precise):
    """`Σ_i kernel(·, centers[i]) coefficients[i]`."""

    kernel: AbstractKernel
    _centers: Inexact[Array, "m ..."]
    _coefficients: Inexact[Array, "m ..."]

    centers = property(lambda self: for_users(self._centers))
    coefficients = property(lambda self: for_users(self._coefficients))

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Inexact[Array, "n ..."]:
        """The values at `X`, in chunks."""
        alone = self._function._on_device()
        try:
            return chunks.predict(alone._values, X, self._centers.shape[1:], mesh)
        except chunks.NotFinite as error:
            raise chunks.NotFinite(*error.args, self.kernel._overflow_remedy()) from None

    def inner(self, other: "Expansion | None" = None) -> Inexact[Array, "..."]:
        """`⟨f, g⟩ = Σ_il c_i* k(z_i, z'_l) c'_l`, with `g = f` by default.

        It is a matrix over the columns of the two functions' values, or a number if they have none.
        """
        other = self if other is None else other
        require_type(other, Expansion, "other", "an Expansion")
        if not are_one_kernel(self.kernel, other.kernel):
            raise ValueError("An inner product needs two expansions in one kernel.")
        pair = (
            Expansion(x.kernel, x._centers, x._coefficients)._on_device() for x in (self, other)
        )
        inner = precisely(self.kernel, self._centers, _inner, *pair)
        return self.kernel._finite(inner, "The inner product is not finite.")

    @property
    def _function(self) -> "Expansion":
        """Without what else a subclass holds, which a program would have to take along."""
        return Expansion(self.kernel, self._centers, self._coefficients)

    def _values(self, X: Array) -> Array:
        return compiled(self.kernel._apply, *alike(X, self._centers), self._coefficients)


def _inner(left: Expansion, right: Expansion) -> Array:
    values, form = right._values(left._centers), left.kernel._between(left._centers)
    columns = form._columns(left._coefficients).conj(), form._columns(values)
    has_columns = any(x.shape[1:] != form.value_shape for x in (left._coefficients, values))
    return einsum("iak,ial->kl" if has_columns else "iak,iak->", *columns)


def on_device(tree: Any) -> Any:
    """JAX would round float64 arrays that have been moved to the host."""
    with jax.enable_x64():
        return jax.tree.map(lambda x: jax.device_put(x) if type(x) is np.ndarray else x, tree)


def _unpickled(cls: type, *fields: Any) -> Precise:
    return cls(*fields)._on_device()


def for_users(array: Any) -> Any:
    """Float64 as NumPy, since JAX's operations on it would warn. Traced, it can only be rounded."""
    return np.asarray(array) if is_widened(array) and not is_traced(array) else rounded(array)
