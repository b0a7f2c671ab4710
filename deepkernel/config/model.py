"""The `[model]` table."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from ..layers import ConvNet, Dense, LayerSpec, PatchSpec
from ..models import DeepRKHM
from .kernels import AlgebraConfig, KernelConfig
from .section import Section


class Init(Section):
    mean: float = 0.0
    std: NonNegativeFloat

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.mean + self.std * jax.random.normal(key, shape, dtype)


class KernelLayerConfig(Section):
    type: Literal["expansion"]
    kernel: KernelConfig
    algebra: AlgebraConfig
    whiten: bool = True
    skip: bool = True
    init: Init | None = None
    jitter: NonNegativeFloat = 1e-3

    def build(self) -> LayerSpec:
        algebra = self.algebra.build()
        kernel = self.kernel.build(algebra.dim)
        return LayerSpec(kernel, algebra, **self.arguments("kernel", "algebra"))


class PatchLayerConfig(Section):
    type: Literal["patch"]
    kernel: KernelConfig
    channels: PositiveInt
    size: PositiveInt = 5
    stride: PositiveInt = 1
    pool: PositiveInt = 2
    num_centers: PositiveInt = 64
    whiten: bool = True
    init: Init | None = None
    jitter: NonNegativeFloat = 1e-3

    def build(self) -> PatchSpec:
        return PatchSpec(self.kernel.build(self.channels), **self.arguments("kernel"))


class Head(Section):
    hidden: list[PositiveInt] = []
    activation: Literal["gelu", "relu", "sigmoid", "tanh"] = "relu"

    def build(self, body: Any, sample: np.ndarray, outputs: int, key: PRNGKeyArray) -> Dense:
        inputs = math.prod(eqx.filter_eval_shape(body, jax.numpy.asarray(sample)).shape)
        return Dense([inputs, *self.hidden, outputs], self.activation, key=key)


class DeepRKHMConfig(Section):
    type: Literal["deep_rkhm"]
    layers: list[Annotated[KernelLayerConfig | PatchLayerConfig, Field(discriminator="type")]] = (
        Field(min_length=1)
    )
    every_layer: dict[str, Any] | None = Field(None, exclude=True)  # already merged into `layers`
    centers: Literal["propagated", "all", "free"] = "propagated"
    num_centers: PositiveInt | None = None
    train_centers: bool = True
    head: Head | None = None

    def build(self, X: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        """The model, with a head, if it has one, that ends in `outputs` numbers."""
        body_key, head_key = jax.random.split(key)
        layers = [layer.build() for layer in self.layers]
        model = DeepRKHM.from_data(
            X, layers, key=body_key, **self.arguments("layers", "every_layer", "head")
        )
        if self.head is None:
            return model
        return dataclasses.replace(model, head=self.head.build(model, X[0], outputs, head_key))


class ConvNetConfig(Section):
    type: Literal["convnet"]
    channels: list[PositiveInt] = Field([6, 16], min_length=1)
    size: PositiveInt = 5
    head: Head = Head()

    def build(self, X: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        body_key, head_key = jax.random.split(key)
        channels = [np.atleast_3d(X[0]).shape[-1], *self.channels]
        body = ConvNet(channels, self.size, key=body_key)
        return ConvNet(
            channels, self.size, self.head.build(body, X[0], outputs, head_key), key=body_key
        )


ModelConfig = Annotated[DeepRKHMConfig | ConvNetConfig, Field(discriminator="type")]
