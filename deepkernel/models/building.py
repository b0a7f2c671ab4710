"""Setting a chain up from data, link by link."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import paramax
from jaxtyping import Array, PRNGKeyArray

from ..checks import as_samples, require_choice, require_sample_shape, require_type
from ..kernels import MatrixKernel
from ..kernels.common import AbstractKernel
from ..layers.base import Layer, Spec, staged
from ..parameters import frozen
from ..programs import Program
from ..rkhm.centers import as_centers, random_centers

CENTER_CHOICES = ("propagated", "all", "free")
_DEFAULT_CENTERS = 128


def check_links(links: Sequence[Any], input_kernel: Any) -> None:
    require_type(links, Sequence, "layers", "a list of LayerSpecs")
    if len(links) == 0 or not isinstance(links[-1], Spec):
        raise ValueError("layers must end in a LayerSpec. A module after it goes in head=.")
    for link in links:
        if isinstance(link, AbstractKernel) or not (isinstance(link, Spec) or callable(link)):
            raise TypeError(f"A layer is a LayerSpec(kernel, algebra) or a module; got {link!r}.")
    if input_kernel is not None and isinstance(links[0], Spec):
        raise ValueError("The first layer's kernel is the kernel on the inputs: drop input_kernel.")


def choose_centers(X: Any, centers: Any, num_centers: int | None, key: PRNGKeyArray) -> Array:
    """The starting centers, among checked inputs."""
    if isinstance(centers, str):
        require_choice(centers, CENTER_CHOICES, "centers, unless it is an array,")
        if centers != "all":
            return random_centers(X, _DEFAULT_CENTERS if num_centers is None else num_centers, key)
    points = as_samples(X if isinstance(centers, str) else paramax.unwrap(centers), "centers")
    if num_centers not in (None, len(points)):
        raise ValueError(f"centers= gives {len(points)} centers, so leave num_centers out.")
    return require_sample_shape(points, X.shape[1:], "centers")


@Program
def build_chain(
    points: Array, links: Sequence[Any], input_kernel: Any, free: bool, trains: bool, key: Array
) -> tuple[tuple[Any, ...], Any, MatrixKernel | None]:
    """The built links, the centers to push through them, and the kernel on the inputs."""
    centers, chain, given = as_centers(points, trains), [], None
    input_kernel = None if input_kernel is None else frozen(input_kernel.adapted_to(points))
    keys = jax.random.split(key, len(links))
    for depth, link in enumerate(links):
        if isinstance(link, Spec):
            build = partial(link.build, points, is_last=depth == len(links) - 1, key=keys[depth])
            link = build(own_centers=free)
            if free and not trains:
                bare = build(own_centers=False)
                fixed = bare.with_centers(as_centers(points, trains=False))
                link = link if fixed is bare else fixed
        taken, gives = link._forms(points.shape[1:]) if isinstance(link, Layer) else (None, None)
        if given and taken and given != taken:
            raise ValueError(
                f"layers[{depth}] takes its input for {taken}, but the layer before it gives "
                f"{given}, which breaks the symmetry. Give all layers the same dims, and an inner "
                'layer under Rotations output="points".'
            )
        chain, given = [*chain, link], gives
        points = staged(paramax.unwrap(link), points).pushed
    are_used = any(isinstance(x, Layer) and x.with_centers(centers) is not x for x in chain)
    return tuple(chain), centers if are_used and not free else None, input_kernel


class PushedCenters(paramax.AbstractUnwrappable[Array]):
    """A layer's centers as a recipe, so that looking at a layer costs nothing."""

    centers: Any
    links: tuple[Any, ...]

    def unwrap(self) -> Array:
        points = self.centers
        for link in self.links:
            points = staged(link, points).pushed
        return points
