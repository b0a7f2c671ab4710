"""What a deep chain asks of its kernel layers."""

import abc
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, Inexact, PRNGKeyArray

from .. import linalg
from ..kernels import MatrixKernel


class Layer(eqx.Module):
    """A map built on a kernel, whose Gram matrices enter the Perron–Frobenius norms."""

    @property
    @abc.abstractmethod
    def input_kernel(self) -> MatrixKernel:
        """The kernel on this layer's whole inputs."""

    @abc.abstractmethod
    def apply(self, X: Any) -> Inexact[Array, "n ..."]:
        """The outputs for samples along axis 0."""

    @abc.abstractmethod
    def expanded(self, pushed: Array | None) -> tuple[Self, Array | None]:
        """This layer with explicit centers and raw coefficients, and its outputs at `pushed`.

        `pushed` are the model's centers as the links before this one left them.
        """

    @abc.abstractmethod
    def squared_norm(self, kind: str = "operator") -> Array:
        """`‖⟨f,f⟩‖`, or with `kind="trace"`, `tr⟨f,f⟩`."""

    def norm(self, kind: str = "operator") -> Array:
        """The RKHM norm `‖⟨f,f⟩‖^½`, or with `kind="trace"` the vvRKHS norm `(tr⟨f,f⟩)^½`."""
        return linalg.safe_sqrt(self.squared_norm(kind))

    def __call__(self, x: Any) -> Inexact[Array, "..."]:
        return self.apply([x])[0]


class Spec(eqx.Module):
    """A layer's description, before any data has been seen."""

    @abc.abstractmethod
    def build(
        self,
        centers: Inexact[Array, "m ..."],
        *,
        is_last: bool,
        own_centers: bool,
        key: PRNGKeyArray,
    ) -> Layer:
        """The layer, given the centers as the links before it left them."""
