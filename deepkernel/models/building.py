"""Setting a chain up from data, link by link."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, PRNGKeyArray

from ..checks import (
    as_inexact,
    as_samples,
    is_traced,
    require_choice,
    require_count,
    require_sample_shape,
    working_dtype,
)
from ..kernels import MatrixKernel
from ..layers import KernelLayer, Layer, Spec, apply_link
from ..layers.spec import unit_of
from ..parameters import InUnits, frozen, replace
from ..sampling import shuffled_indices

CENTER_CHOICES = ("propagated", "all", "free")
_DEFAULT_CENTERS = 128


def choose_centers(X: Any, centers: Any, num_centers: int | None, key: PRNGKeyArray) -> Array:
    """The starting centers, among checked inputs. Only they go to the device."""
    if isinstance(centers, str):
        require_choice(centers, CENTER_CHOICES, "centers, unless it is an array,")
    if not isinstance(centers, str) or centers == "all":
        points = as_samples(X if isinstance(centers, str) else paramax.unwrap(centers), "centers")
        if num_centers not in (None, len(points)):
            raise ValueError(f"centers= gives {len(points)} centers, so leave num_centers out.")
        return require_sample_shape(points, X.shape[1:], "centers")
    count = _DEFAULT_CENTERS if num_centers is None else require_count(num_centers, "num_centers")
    rows = eqx.filter_jit(shuffled_indices)(key, len(X), min(count, len(X)))
    if is_traced((X, rows)):
        return as_inexact(X)[rows]
    return jax.device_put(np.asarray(X)[np.asarray(rows)].astype(working_dtype(X.dtype)))


@eqx.filter_jit
def build_chain(
    points: Array,
    links: Sequence[Any],
    input_kernel: MatrixKernel | None,
    *,
    free: bool,
    train_centers: bool,
    key: PRNGKeyArray,
) -> tuple[tuple[Any, ...], Any, MatrixKernel | None]:
    """The built links, the centers to push through them, and the kernel on the inputs."""
    centers = None if free else InUnits(points, unit_of(points))
    if input_kernel is not None:
        input_kernel = frozen(input_kernel.adapted_to(points))
    chain = []
    for depth, (link, link_key) in enumerate(
        zip(links, jax.random.split(key, len(links)), strict=True)
    ):
        if isinstance(link, Spec):
            link = link.build(
                points, is_last=depth == len(links) - 1, own_centers=free, key=link_key
            )
            if isinstance(link, KernelLayer) and free and not train_centers:
                link = replace(link, lambda layer: layer.centers, frozen(link.centers))
        chain.append(link)
        points = push(paramax.unwrap(link), points)[1]
    if not any(isinstance(link, KernelLayer) for link in chain):
        centers = None  # no layer would use them
    return tuple(chain), centers if train_centers else frozen(centers), input_kernel


def push(link: Any, points: Array | None) -> tuple[Any, Any]:
    """An unwrapped link in expanded form, and `points` on its far side."""
    if isinstance(link, Layer):
        return link.expanded(points)
    return link, None if points is None else jnp.asarray(apply_link(link, points))


class PushedCenters(paramax.AbstractUnwrappable[Array]):
    """A layer's centers as a recipe, so that looking at a layer costs nothing."""

    centers: Any
    links: tuple[Any, ...]

    def unwrap(self) -> Array:
        points = self.centers
        for link in self.links:
            points = push(link, points)[1]
        return points
