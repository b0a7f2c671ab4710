"""What scalar and algebra-valued kernels share: checked, compiled entry points."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Inexact

from .. import linalg
from ..checks import as_inexact, as_samples, is_traced, require_distinct_when_cast, require_finite

_TILE_COLUMNS = 4096


class AbstractKernel(eqx.Module):
    __array_ufunc__ = None  # makes NumPy leave `np.float64(3) * kernel` to the kernel

    def __check_init__(self) -> None:
        # Left as they are, these would silently get no gradient.
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_array_field = "Array" in str(field.type) and isinstance(value, int | list | tuple)
            is_number = is_array_field or isinstance(value, float | complex | np.floating)
            is_number &= all(np.isscalar(leaf) for leaf in jax.tree.leaves(value))
            if is_number and not field.metadata.get("static"):
                object.__setattr__(self, field.name, as_inexact(value))

    @abc.abstractmethod
    def evaluate(self, x: Inexact[Array, "..."], y: Inexact[Array, "..."]) -> Array:
        """The kernel at one pair of samples. Constrained and frozen fields arrive as arrays."""

    def __call__(self, x: Any, y: Any) -> Array:
        X, Z = checked_pair([x], [y])
        assert Z is not None
        return self._compiled("evaluate", X[0], Z[0])

    def gram(self, X: Any, Z: Any = None) -> Inexact[Array, "rows columns"]:
        """The matrix of `k(X[i], Z[l])`, with `Z = X` by default. Samples lie along axis 0."""
        return self._compiled("_gram", *checked_pair(X, Z))

    def diag(self, X: Any) -> Inexact[Array, "n ..."]:
        """`k(X[i], X[i])` for each sample."""
        return self._compiled("_diag", as_samples(X, "X"))

    def adapted_to(self, X: Inexact[Array, "n ..."]) -> Self:
        """This kernel, with each lengthscale that was left out set from the samples `X`."""

        def is_part(node: Any) -> bool:
            return isinstance(node, AbstractKernel) and node is not self

        return jax.tree.map(
            lambda node: node.adapted_to(self._inputs_of_parts(X)) if is_part(node) else node,
            self,
            is_leaf=is_part,
        )

    def _inputs_of_parts(self, X: Array) -> Array:
        """What the kernels inside this one are evaluated on."""
        return X

    @abc.abstractmethod
    def _gram(self, X: Array, Z: Array | None) -> Array: ...

    def _diag(self, X: Array) -> Array:
        return jax.vmap(self.evaluate)(X, X)

    def _compiled(self, method: str, *arguments: Any) -> Array:
        values = _call_unwrapped(self, method, *arguments)
        return self._finite(values, "The kernel's values are not finite.")

    def _finite(self, values: Array, message: str) -> Array:
        return require_finite(values, f"{message} {self._overflow_remedy()}")

    def _overflow_remedy(self) -> str:
        parts = jax.tree.leaves(
            self, is_leaf=lambda x: isinstance(x, AbstractKernel) and x is not self
        )
        remedies = [part._overflow_remedy() for part in parts if isinstance(part, AbstractKernel)]
        return " ".join(dict.fromkeys(remedies)) or "Rescale the inputs, or check its parameters."


@eqx.filter_jit
def _call_unwrapped(kernel: AbstractKernel, method: str, *arguments: Any) -> Array:
    # Values in float64 must not carry the errors of float32, nor any the errors of TF32.
    kernel, arguments = linalg.in_one_precision((kernel, arguments))
    with jax.default_matmul_precision("highest"):
        return getattr(paramax.unwrap(kernel), method)(*arguments)


def checked_pair(X: Any, Z: Any) -> tuple[Array, Array | None]:
    given, X = (X, Z), as_samples(X, "X")
    if Z is None:
        return X, None
    Z = as_samples(Z, "Z")
    if {X.shape[1:], Z.shape[1:]} == {(), (1,)}:
        Z = Z.reshape(len(Z), *X.shape[1:])
    if X.shape[1:] != Z.shape[1:]:
        raise ValueError(
            f"A kernel compares samples of one shape; got {X.shape[1:]} and {Z.shape[1:]}."
        )
    dtype = jnp.result_type(X, Z)
    if not any(isinstance(x, Array) and eqx.is_inexact_array(x) for x in jax.tree.leaves(given)):
        # The cast may merge a sample of one set with a sample of the other.
        arrays = jnp if is_traced(given) else np
        parts = [arrays.asarray(part).reshape(len(part), *X.shape[1:]) for part in given]
        if not is_traced(given):
            require_distinct_when_cast(np.concatenate(parts), "X and Z")
        elif parts[0].dtype == parts[1].dtype:  # JAX would wrap others around
            X, Z = jnp.split(as_samples(jnp.concatenate(parts), "X and Z"), [len(X)])
    return X.astype(dtype), Z.astype(dtype)


def tiled_product(
    product: Callable[[Array, Array, Array], Array], X: Array, Z: Array, coefficients: Array
) -> Array:
    """`product(X, Z, coefficients)`, which sums over the rows of `Z`, in tiles of both sets."""
    columns = min(len(Z), _TILE_COLUMNS)

    def rows(X: Array) -> Array:
        return linalg.sum_tiles(lambda Z, c: product(X, Z, c), columns, Z, coefficients)

    return linalg.map_tiles(rows, linalg.gram_tile_rows(columns), X)
