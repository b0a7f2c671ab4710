"""Scalar kernels, and the ways to combine them."""

import abc
import itertools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import linalg
from ..checks import as_inexact
from ..groups import Action
from ..protocol import Model, as_module
from .common import AbstractKernel, AbstractMultiple, AbstractSum

_FORMULA = "evaluate", "_gram", "_correlation", "_separation", "_profile"
_ASYMMETRY = 1e-3  # of the largest value, which rounding explains


class Kernel(AbstractKernel):
    """A scalar positive definite kernel. A subclass defines `evaluate(x, y)`."""

    def _gram(self, X: Inexact[Array, "n ..."], Z: Array | None) -> Inexact[Array, "n m"]:
        Z = X if Z is None else Z
        gram = linalg.map_rows(lambda x: jax.vmap(self.evaluate, (None, 0))(x, Z), X, Z.size)
        if gram.ndim != 2:
            raise ValueError(
                f"{type(self).__name__}.evaluate must return a scalar, not shape {gram.shape[2:]}. "
                "Reduce over the coordinates, or subclass MatrixKernel."
            )
        return as_inexact(gram)

    def _operator(self, X: Array, Z: Array | None) -> linalg.Gram:
        return linalg.Dense(self._gram(X, Z))

    def _over_group(self, action: Action, X: Array, Z: Array) -> Inexact[Array, "n m G"]:
        """`k(x, ρ(g) z)` for each element. NaN unless moving both samples leaves it unchanged."""
        ends = jnp.concatenate([X[:1], Z[-1:], action.moved(action.generating[0], Z[:1])])
        # At several distances, since between far samples any kernel may vanish.
        probes = jnp.concatenate([ends[:1] + t * (ends - ends[:1]) for t in (1, 0.1, 0.01, 0.001)])
        probes = jax.lax.stop_gradient(probes)
        moved = jnp.stack([probes, *(action.moved(g, probes) for g in action.generating)])
        grams = jax.lax.stop_gradient(jax.vmap(self._gram)(moved, moved))
        is_invariant = jnp.all(
            jnp.abs(grams - grams[:1]) <= _ASYMMETRY * jnp.abs(grams).max(initial=0)
        )
        return action.over_elements(self._gram, X, Z) * jnp.where(is_invariant, 1, jnp.nan)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Float[Array, "n count"]:
        """Independent columns of mean zero, each with this kernel as its covariance."""
        raise TypeError(
            f"A {type(self).__name__} has no random features, so its draws cannot be functions. "
            "Use sample, which draws at given points."
        )

    def _random(self, X: Array, key: PRNGKeyArray, count: int) -> Float[Array, "n count"]:
        """`_random_features`, unless a subclass has changed the formula and not those."""
        for cls in type(self).__mro__:
            if {"_random_features", "_frequencies"} & vars(cls).keys():
                break
            if vars(cls).keys() & set(_FORMULA):
                return Kernel._random_features(self, X, key, count)
        return self._random_features(X, key, count)

    def _per_coordinate(self) -> list[tuple[str, Array]]:
        """The parameters that have a value for each coordinate of this kernel's own inputs."""
        return []

    def __add__(self, other: Any) -> Any:
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, AbstractKernel):
            return Product(self, other) if isinstance(other, Kernel) else NotImplemented
        return Scaled(self, other)

    __rmul__ = __mul__

    def compose(self, transform: Callable[..., Any]) -> "Composed":
        """`k(transform(x), transform(y))`, for any function or Equinox module of one sample."""
        return Composed(self, transform)

    def on(self, columns: Any) -> "Composed":
        """This kernel on some columns of its inputs: one index or a list, on the last axis."""
        return Composed(self, Columns(columns))


class GramKernel(Kernel):
    """A scalar kernel that is written for whole Gram matrices, which is much faster.

    A subclass defines `_gram(X, Z)`, where no `Z` means `X` itself.
    """

    @abc.abstractmethod
    def _gram(self, X: Array, Z: Array | None) -> Array: ...

    def evaluate(self, x: Array, y: Array) -> Inexact[Array, ""]:
        return self._gram(jnp.asarray(x)[None], jnp.asarray(y)[None])[0, 0]


class _OnSameInputs(GramKernel):
    def _per_coordinate(self) -> list[tuple[str, Array]]:
        parts: list[Any] = self._parts()
        return [parameter for part in parts for parameter in part._per_coordinate()]

    def _random_parts(self, X: Array, key: PRNGKeyArray, count: int) -> list[Array]:
        parts: list[Any] = self._parts()
        return [part._random(X, jax.random.fold_in(key, i), count) for i, part in enumerate(parts)]


class Sum(AbstractSum, _OnSameInputs):
    """`left(x, y) + right(x, y)`."""

    _gram = AbstractKernel._dense

    def _over_group(self, action: Action, X: Array, Z: Array) -> Array:
        return self.left._over_group(action, X, Z) + self.right._over_group(action, X, Z)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return jnp.add(*self._random_parts(X, key, count))


class Scaled(AbstractMultiple, _OnSameInputs, init=False):
    """`scale·kernel(x, y)`."""

    _gram = AbstractKernel._dense

    def __check_init__(self) -> None:
        require_scalar_kernel(self.kernel)

    def _over_group(self, action: Action, X: Array, Z: Array) -> Array:
        return self.scale * self.kernel._over_group(action, X, Z)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return jnp.sqrt(self.scale) * self.kernel._random(X, key, count)


class Product(_OnSameInputs):
    """`left(x, y)·right(x, y)`."""

    left: Kernel
    right: Kernel

    def _gram(self, X: Array, Z: Array | None) -> Array:
        return self.left._gram(X, Z) * self.right._gram(X, Z)

    def _over_group(self, action: Action, X: Array, Z: Array) -> Array:
        return self.left._over_group(action, X, Z) * self.right._over_group(action, X, Z)

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return jnp.multiply(*self._random_parts(X, key, count))


class Composed(GramKernel):
    """`kernel(transform(x), transform(y))`. A module's arrays train with the kernel's."""

    kernel: Kernel
    _transform: Any

    def __init__(self, kernel: Kernel, transform: Callable[..., Any]) -> None:
        self.kernel = kernel
        self._transform = as_module(transform)

    @property
    def transform(self) -> Callable[..., Any]:
        return self._transform

    def adapted_to(self, X: Array) -> Self:
        # Kernels inside the transform, as in a deep RKHM, see other inputs.
        return type(self)(self.kernel.adapted_to(self._features(X)), self._transform)

    def _features(self, X: Array) -> Array:
        # A kernel is a function of its inputs, so dropout is off.
        transform = eqx.nn.inference_mode(paramax.unwrap(self._transform))
        with jax.default_matmul_precision("highest"):
            on_batch = transform.forward if isinstance(transform, Model) else jax.vmap(transform)
            return as_inexact(on_batch(X))

    def _random_features(self, X: Array, key: PRNGKeyArray, count: int) -> Array:
        return self.kernel._random(self._features(X), key, count)

    def _on_features(self, *samples: Array) -> tuple[AbstractKernel, list[Array]]:
        """In one call, which compiles once."""
        edges = list(itertools.accumulate(map(len, samples[:-1])))
        return self.kernel._on_features(*jnp.split(self._features(jnp.concatenate(samples)), edges))

    def _gram(self, X: Array, Z: Array | None) -> Array:
        features = self._features
        return self.kernel._gram(features(X), None if Z is None else features(Z))


class Columns(eqx.Module):
    indices: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, columns: Any) -> None:
        indices = np.atleast_1d(columns)
        if indices.ndim > 1 or indices.size == 0 or indices.dtype.kind not in "iu":
            raise ValueError(
                f"on takes the positions of columns, as in on([0, 2]); got {columns!r}."
            )
        self.indices = tuple(indices.tolist())

    def __call__(self, x: Array) -> Array:
        count = (x := jnp.atleast_1d(x)).shape[-1]
        if outside := [index for index in self.indices if not -count <= index < count]:
            raise ValueError(f"The kernel is on column {outside[0]}, but the samples have {count}.")
        return x[..., np.array(self.indices)]


def require_scalar_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a scalar kernel, such as kernels.RBF(); got {kernel!r}.")
    return kernel
