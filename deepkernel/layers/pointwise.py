"""Layers that apply one expansion at every position of a grid."""

import abc
import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array, Inexact

from ..algebras import Diagonal
from ..checks import require_count
from ..kernels.base import require_scalar_kernel
from .base import Layer, Stage
from .kernel_layer import KernelLayer, checked_apply
from .spec import LayerSpec


class PointwiseLayer(Layer):
    expansion: KernelLayer

    _is_bounded: ClassVar[bool] = False

    def apply(self, X: Any) -> Inexact[Array, "n ..."]:
        return checked_apply(self, X)

    @abc.abstractmethod
    def _apply(self, X: Array) -> Array: ...

    def _stage(self, pushed: Array | None) -> Stage:
        expansion, _, gram = self.expansion._stage(None)
        layer = dataclasses.replace(self, expansion=expansion)
        return Stage(layer, None if pushed is None else layer._apply(pushed), gram)

    def squared_norm(self, kind: str = "operator") -> Array:
        return self.expansion.squared_norm(kind)

    def _squared_norm(self, kind: str, gram: Any) -> Array:
        return self.expansion._squared_norm(kind, gram)


def pointwise_spec(kernel: Any, channels: int, **options: Any) -> LayerSpec:
    algebra = Diagonal(require_count(channels, "channels"))
    return LayerSpec(require_scalar_kernel(kernel), algebra, skip=False, **options)
