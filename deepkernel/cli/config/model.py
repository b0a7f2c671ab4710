"""The `[model]` table."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ... import algebras, heads
from ...kernels.symmetric import symmetric_parts
from ...layers import CirculantSpec, ConvNet, Dense, LayerSpec, PatchSpec
from ...layers.dense import ACTIVATIONS
from ...models import DeepRKHM
from ...models.building import CENTER_CHOICES
from ...symmetries import Shifts
from .kernels import GROUP_KINDS, KernelConfig
from .section import CheckedPart, Section, classes_in, keys_of, one_of, part


class Init(Section):
    mean: float = 0.0
    std: NonNegativeFloat

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.mean + self.std * jax.random.normal(key, shape, dtype)


class _Layer(CheckedPart):
    def build(self, *_: Any, **changes: Any) -> Any:
        keys = dict(self)
        if keys.get("algebra") is not None:
            changes["algebra"] = keys["algebra"].build()
        dim = changes["algebra"].dim if "algebra" in changes else keys["channels"] or 1
        return super().build(kernel=keys["kernel"].built(dim), **changes)


_ALGEBRA = one_of(part(cls, dtype=None, **GROUP_KINDS) for cls in classes_in(algebras))
_KINDS = {"kernel": KernelConfig, "algebra": _ALGEBRA | None, "init": Init | None}
_SPECS = {"expansion": LayerSpec, "patch": PatchSpec, "circulant": CirculantSpec}
_LAYER = one_of(part(x, _Layer, tag, modes=NonNegativeInt, **_KINDS) for tag, x in _SPECS.items())
_CONES = {"hermitian": heads.Hermitian, "positive": heads.Positive, "unit_trace": heads.UnitTrace}


class Head(keys_of(Dense.__init__, "activation", activation=Literal[ACTIVATIONS])):
    type: Literal[tuple(_CONES)] | None = None  # pyright: ignore
    hidden: list[PositiveInt] = []

    def build(self, body: Any, sample: np.ndarray, outputs: int, key: PRNGKeyArray) -> Any:
        if self.type is not None:
            if self.hidden:
                raise ValueError(f"model.head: a {self.type} head has no hidden layers.")
            return _CONES[self.type]()
        inputs = math.prod(eqx.filter_eval_shape(body, jax.numpy.asarray(sample)).shape)
        return Dense([inputs, *self.hidden, outputs], self.activation, key=key)


_CENTERS = "centers num_centers train_centers"


class DeepRKHMConfig(keys_of(DeepRKHM.from_data, _CENTERS, centers=Literal[CENTER_CHOICES])):
    type: Literal["deep_rkhm"]
    layers: list[_LAYER] = Field(min_length=1)  # pyright: ignore
    every_layer: dict[str, Any] | None = Field(None, exclude=True)  # already merged into `layers`
    head: Head | None = None

    def safe_scalings(self) -> dict[str, tuple[str, ...]]:
        """The named scalings that keep the model's structure, where not all do, the best first."""

        def of(spec: Any) -> tuple[str, ...] | None:
            groups = [Shifts()] if isinstance(spec, CirculantSpec) else []
            groups += [kernel.symmetry for kernel in symmetric_parts(spec)]
            only_shifts = all(isinstance(group, Shifts) for group in groups)
            return (*["shared"] * only_shifts, "size", "none") if groups else None

        first, last = self.layers[0].build(), self.layers[-1].build()
        targets = None if self.head or self.layers[-1].kernel.type == "invariant" else of(last)
        if self.head is not None and self.head.type is not None:
            targets = ("none",) if self.head.type == "unit_trace" else ("size", "none")
        found = {"scale_inputs": of(first), "scale_targets": targets}
        return {key: choices for key, choices in found.items() if choices}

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
