"""The deep RKHM: a chain of kernel layers and its Perron–Frobenius norms."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from ..checks import (
    as_samples,
    checked_samples,
    is_traced,
    require_finite,
    require_key,
    require_sample_shape,
    require_type,
)
from ..kernels import MatrixKernel, as_matrix_kernel
from ..kernels.common import AbstractKernel
from ..layers import KernelLayer, Layer, Spec, apply_link
from ..parameters import frozen, is_fixed, value_of
from ..perron_frobenius import DEFAULT_RIDGE, UNRESOLVED, check_ridge, pf_norm_between
from .building import PushedCenters, build_chain, choose_centers, push
from .prediction import forward, predict, prepared


class DeepRKHM(eqx.Module):
    """`head ∘ f_L ∘ ⋯ ∘ f_1`. Build one with `from_data`.

    `chain` holds the links as they are stored and trained. `layers` shows the same links, each
    knowing its centers.
    """

    chain: tuple[Any, ...]
    _centers: Any  # None where each layer has its own
    head: Any
    input_kernel: MatrixKernel | None
    input_shape: tuple[int, ...] = eqx.field(static=True)

    centers = value_of("_centers")

    @classmethod
    def from_data(
        cls,
        X: Any,
        layers: Sequence[Any],
        *,
        key: PRNGKeyArray,
        num_centers: int | None = None,
        centers: Any = "propagated",
        train_centers: bool = True,
        head: Any = None,
        input_kernel: Any = None,
    ) -> Self:
        """Choose centers among `X`, and set each lengthscale that was left out from them.

        Args:
            X: Training inputs along axis 0.
            layers: `LayerSpec`s. Any but the last may instead be a module of one sample.
            key: Picks the centers and the starting weights.
            num_centers: How many centers; 128 by default, and at most `len(X)`.
            centers: `"propagated"` pushes `num_centers` inputs through the chain, and `"all"` every
                input, fixed, as in the representer theorem. `"free"` gives each layer its own. An
                array, `frozen` or not, is pushed through.
            train_centers: Whether propagated or free centers train.
            head: A module applied to the last layer's output.
            input_kernel: The `k_1` of the Perron–Frobenius norms, if the first link is a module.
        """
        X = as_samples(X, "X") if is_traced(X) else checked_samples(X, "X")
        if X.size == 0:
            raise ValueError(f"X has shape {X.shape}; a model needs samples to take centers from.")
        require_key(key)
        _check_links(layers, input_kernel)
        center_key, chain_key = jax.random.split(key)
        choice = centers if isinstance(centers, str) else None
        stays = choice == "all" or is_fixed(centers)
        chain, centers, input_kernel = build_chain(
            choose_centers(X, centers, num_centers, center_key),
            tuple(layers),
            None if input_kernel is None else as_matrix_kernel(input_kernel),
            free=choice == "free",
            train_centers=train_centers and not stays,
            key=chain_key,
        )
        return cls(chain, centers, head, input_kernel, X.shape[1:])

    @property
    def layers(self) -> tuple[Any, ...]:
        return tuple(
            dataclasses.replace(link, _centers=PushedCenters(self._centers, self.chain[:depth]))
            if isinstance(link, KernelLayer) and link._centers is None
            else link
            for depth, link in enumerate(self.chain)
        )

    def __call__(self, x: Any, *, key: PRNGKeyArray | None = None) -> Array:
        """The output for one sample. A key turns on dropout in the modules that have it."""
        X = as_samples([x], "x")
        if X.shape[2:] == self.input_shape and X.size > math.prod(self.input_shape):
            raise ValueError(
                f"model(x) takes one sample; for a batch of {X.shape[1]}, use predict."
            )
        message = "The output is not finite. Check the input's scale and the model's parameters."
        return require_finite(forward(prepared(self), X, key)[0], message)

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Array:
        """The outputs for samples along axis 0, in memory that does not grow with their number.

        With a mesh, its devices share the rows.
        """
        return predict(self, X, self.input_shape, mesh=mesh)

    def activations(self, X: Any) -> tuple[Inexact[Array, "n ..."], ...]:
        """`X` and then each layer's outputs, so entry `j` is the input of `layers[j]`."""
        return _activations(prepared(self), self._checked(X), None)

    def pf_norm(self, X: Any, ridge: Any = DEFAULT_RIDGE) -> Float[Array, ""]:
        """The norm of the chain's Perron–Frobenius operator, on the span of the samples `X`."""
        return self.pf_norms(X, ridge, per_layer=False)[0]

    def pf_norms(
        self,
        X: Any,
        ridge: Any = DEFAULT_RIDGE,
        *,
        per_layer: bool = True,
        as_penalty: bool = False,
    ) -> Float[Array, " pairs"]:
        """The norm from each kernel to the next, or from the first to the last.

        `as_penalty` gives the form that regularizers train on: each Gram matrix is divided by its
        mean diagonal, and the first one sends no gradient to its kernel.
        """
        if not isinstance(self.chain[0], Layer) and self.input_kernel is None:
            raise ValueError(
                "The first link is not a kernel layer, so Perron–Frobenius norms need a kernel on "
                "the inputs: pass input_kernel= to from_data."
            )
        norms = _pf_norms(self, self._checked(X), check_ridge(ridge), per_layer, as_penalty)
        return require_finite(norms, UNRESOLVED)

    def expanded(self) -> Self:
        """The same function with explicit centers and raw coefficients in every layer.

        It is cheap to evaluate many times, and gradients flow through it to this model.
        """
        model = paramax.unwrap(self)
        points, chain = model.centers, []
        for link in model.chain:
            link, points = push(link, points)
            chain.append(link)
        return dataclasses.replace(model, chain=tuple(chain), _centers=None)

    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Array:
        """The outputs for one batch, all at once."""
        model = prepared(self)
        chain_key, head_key = (None, None) if key is None else jax.random.split(key)
        outputs = _activations(model, self._checked(X), chain_key)[-1]
        return outputs if model.head is None else apply_link(model.head, outputs, head_key)

    def _checked(self, X: Any) -> Array:
        return require_sample_shape(as_samples(X, "X"), self.input_shape)


def _check_links(links: Sequence[Any], input_kernel: Any) -> None:
    require_type(links, Sequence, "layers", "a list of LayerSpecs")
    if len(links) == 0 or not isinstance(links[-1], Spec):
        raise ValueError("layers must end in a LayerSpec. A module after it goes in head=.")
    for link in links:
        if isinstance(link, AbstractKernel) or not (isinstance(link, Spec) or callable(link)):
            raise TypeError(f"A layer is a LayerSpec(kernel, algebra) or a module; got {link!r}.")
    if input_kernel is not None and isinstance(links[0], Spec):
        raise ValueError("The first layer's kernel is the kernel on the inputs: drop input_kernel.")


@eqx.filter_jit
def _activations(model: DeepRKHM, X: Array, key: PRNGKeyArray | None) -> tuple[Array, ...]:
    activations = [X]
    for depth, link in enumerate(model.chain):
        link_key = None if key is None else jax.random.fold_in(key, depth)
        activations.append(apply_link(link, activations[-1], link_key))
    return tuple(activations)


@eqx.filter_jit
def _pf_norms(model: DeepRKHM, X: Array, ridge: Any, per_layer: bool, as_penalty: bool) -> Array:
    model = prepared(model)
    stages = [
        (link.input_kernel, inputs)
        for link, inputs in zip(model.chain, _activations(model, X, None), strict=False)
        if isinstance(link, Layer)
    ]
    if model.input_kernel is not None:
        stages.insert(0, (model.input_kernel, X))
    if len(stages) == 1:
        return jnp.ones(0 if per_layer else 1, X.real.dtype)
    if as_penalty:
        stages[0] = (paramax.unwrap(frozen(stages[0][0])), X)
    pairs = itertools.pairwise(stages) if per_layer else [(stages[0], stages[-1])]
    return jnp.stack(
        [pf_norm_between(*before, *after, ridge, as_penalty) for before, after in pairs]
    )
