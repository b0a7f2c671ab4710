"""What a deep chain asks of its links."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Inexact, PRNGKeyArray

from .. import linalg
from ..kernels.common import AbstractKernel
from ..printing import Printable
from ..protocol import on_each_sample


class Stage(NamedTuple):
    """A link, once the work that depends on no input is done."""

    link: Any  # with explicit centers and raw coefficients
    pushed: Any  # the model's centers on its far side, if the model has any
    gram: linalg.Gram | None = None  # on the link's centers, if that work needed it


class Layer(Printable):
    """A map built on a kernel, whose Gram matrices enter the Perron–Frobenius norms.

    A chain calls its methods with constrained and frozen fields as arrays.
    """

    _is_bounded: ClassVar[bool] = True  # whether the generalization bound covers it

    @property
    @abc.abstractmethod
    def input_kernel(self) -> AbstractKernel:
        """The kernel on this layer's whole inputs."""

    @abc.abstractmethod
    def apply(self, X: Any) -> Inexact[Array, "n ..."]:
        """The outputs for samples along axis 0."""

    @abc.abstractmethod
    def squared_norm(self, kind: str = "operator") -> Array:
        """`‖⟨f,f⟩‖`, or with `kind="trace"`, `tr⟨f,f⟩`."""

    def with_centers(self, centers: Any) -> Self:
        """A copy with the model's centers, as the links before this one left them.

        A layer that has centers of its own, or needs none, returns itself.
        """
        return self

    def norm(self, kind: str = "operator") -> Array:
        """The RKHM norm `‖⟨f,f⟩‖^½`, or with `kind="trace"` the vvRKHS norm `(tr⟨f,f⟩)^½`."""
        return linalg.safe_sqrt(self.squared_norm(kind))

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        return self.apply([x])[0]

    @property
    def _free_axes(self) -> int:
        """How many leading axes of a sample may have any length."""
        return 0

    def _forms(self, shape: tuple[int, ...]) -> tuple[str | None, str | None]:
        """Under its symmetry: what it takes an input of `shape` for, and what an output is."""
        return None, None

    def _stage(self, pushed: Array | None) -> Stage:
        if pushed is None:
            return Stage(self, None)
        layer = self.with_centers(pushed)
        return Stage(layer, layer._apply(pushed))

    def _stage_with(self, pushed: Array | None, X: Array) -> tuple[Stage, Array]:
        """The stage, and its outputs for checked inputs."""
        stage = self._stage(pushed)
        return stage, stage.link._apply(X)

    def _apply(self, X: Array) -> Array:
        """`apply`, for the link of a stage and checked inputs."""
        return self.apply(X)

    def _squared_norm(self, kind: str, gram: linalg.Gram | None) -> Array:
        return self.squared_norm(kind)


class Spec(eqx.Module):
    """A layer's description, before any data has been seen."""

    @abc.abstractmethod
    def build(
        self, centers: Array, *, is_last: bool, own_centers: bool, key: PRNGKeyArray
    ) -> Layer:
        """The layer, given the centers as the links before it left them.

        With `own_centers` it keeps them as a parameter. Otherwise they come by `with_centers`.
        """


def staged(link: Any, pushed: Array | None) -> Stage:
    if isinstance(link, Layer):
        return link._stage(pushed)
    return Stage(link, None if pushed is None else jnp.asarray(on_each_sample(link, pushed)))


def staged_with(link: Any, pushed: Array | None, X: Array, key: Any) -> tuple[Stage, Array]:
    if isinstance(link, Layer):
        return link._stage_with(pushed, X)
    return staged(link, pushed), on_each_sample(link, X, key)


def apply_link(link: Any, X: Array, key: PRNGKeyArray | None = None) -> Array:
    return link._apply(X) if isinstance(link, Layer) else on_each_sample(link, X, key)
