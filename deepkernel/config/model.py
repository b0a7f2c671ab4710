"""The `[model]` table."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from ..layers import Dense, LayerSpec
from ..models import DeepRKHM
from .kernels import AlgebraConfig, KernelConfig
from .section import Section


class Init(Section):
    mean: float = 0.0
    std: NonNegativeFloat

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.mean + self.std * jax.random.normal(key, shape, dtype)


class KernelLayerConfig(Section):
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


class Head(Section):
    hidden: list[PositiveInt] = []
    activation: Literal["gelu", "relu", "sigmoid", "tanh"] = "relu"

    def build(self, body: Any, sample: np.ndarray, outputs: int, key: PRNGKeyArray) -> Dense:
        inputs = math.prod(eqx.filter_eval_shape(body, jax.numpy.asarray(sample)).shape)
        return Dense([inputs, *self.hidden, outputs], self.activation, key=key)


class ModelConfig(Section):
    layers: list[KernelLayerConfig] = Field(min_length=1)
    centers: Literal["propagated", "all", "free"] = "propagated"
    num_centers: PositiveInt | None = None
    train_centers: bool = True
    head: Head | None = None

    def build(self, X: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        """The model, with a head, if it has one, that ends in `outputs` numbers."""
        body_key, head_key = jax.random.split(key)
        layers = [layer.build() for layer in self.layers]
        model = DeepRKHM.from_data(X, layers, key=body_key, **self.arguments("layers", "head"))
        if self.head is None:
            return model
        return dataclasses.replace(model, head=self.head.build(model, X[0], outputs, head_key))
