"""The `[model]` table."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from ... import algebras
from ...layers import ConvNet, Dense, LayerSpec, PatchSpec
from ...layers.dense import ACTIVATIONS
from ...models import DeepRKHM
from ...models.building import CENTER_CHOICES
from .kernels import KernelConfig
from .section import CheckedPart, Section, classes_in, keys_of, one_of, part


class Init(Section):
    mean: float = 0.0
    std: NonNegativeFloat

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.mean + self.std * jax.random.normal(key, shape, dtype)


class _Layer(CheckedPart):
    def build(self, *_: Any, **changes: Any) -> Any:
        keys = dict(self)
        if "algebra" in keys:
            changes["algebra"] = keys["algebra"].build()
        dim = keys.get("channels") or changes["algebra"].dim
        return super().build(kernel=keys["kernel"].built(dim), **changes)


_ALGEBRA = one_of(part(cls, dtype=None) for cls in classes_in(algebras))
_KINDS = {"kernel": KernelConfig, "algebra": _ALGEBRA, "init": Init | None}
_LAYER = one_of(
    [part(LayerSpec, _Layer, "expansion", **_KINDS), part(PatchSpec, _Layer, "patch", **_KINDS)]
)


class Head(keys_of(Dense.__init__, "activation", activation=Literal[ACTIVATIONS])):
    hidden: list[PositiveInt] = []

    def build(self, body: Any, sample: np.ndarray, outputs: int, key: PRNGKeyArray) -> Dense:
        inputs = math.prod(eqx.filter_eval_shape(body, jax.numpy.asarray(sample)).shape)
        return Dense([inputs, *self.hidden, outputs], self.activation, key=key)


_CENTERS = "centers num_centers train_centers"


class DeepRKHMConfig(keys_of(DeepRKHM.from_data, _CENTERS, centers=Literal[CENTER_CHOICES])):
    type: Literal["deep_rkhm"]
    layers: list[_LAYER] = Field(min_length=1)  # pyright: ignore
    every_layer: dict[str, Any] | None = Field(None, exclude=True)  # already merged into `layers`
    head: Head | None = None

    def build(self, X: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        """The model, with a head, if it has one, that ends in `outputs` numbers."""
        body_key, head_key = jax.random.split(key)
        parts = {"layers": [layer.build() for layer in self.layers], "head": None, "key": body_key}
        model = DeepRKHM.from_data(X, **self.arguments(DeepRKHM.from_data) | parts)
        head = self.head and self.head.build(model, X[0], outputs, head_key)
        return dataclasses.replace(model, head=head)


class ConvNetConfig(keys_of(ConvNet.__init__, "size")):
    type: Literal["convnet"]
    channels: list[PositiveInt] = Field([6, 16], min_length=1)
    head: Head = Head()

    def build(self, X: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        body_key, head_key = jax.random.split(key)
        channels = [np.atleast_3d(X[0]).shape[-1], *self.channels]
        head = self.head.build(ConvNet(channels, self.size, key=body_key), X[0], outputs, head_key)
        return ConvNet(channels, self.size, head, key=body_key)


ModelConfig = one_of([DeepRKHMConfig, ConvNetConfig])
