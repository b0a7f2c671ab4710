"""The deep RKHM: a chain of kernel layers and its Perron–Frobenius norms."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from .. import checks, chunks
from ..kernels import MatrixKernel, as_matrix_kernel
from ..kernels.precision import can_widen
from ..kernels.symmetric import symmetric_parts
from ..layers.base import Layer, apply_link, staged, staged_with
from ..linalg import in_float64
from ..parameters import Extensible, compiled, frozen, is_fixed, value_of
from ..programs import ONCE, Program
from ..protocol import Model, Pass, expanded
from ..transfer import PFOperator
from ..transfer.norms import DEFAULT_RIDGE, UNRESOLVED, check_ridge, pf_norm_between
from .building import PushedCenters, build_chain, check_links, choose_centers

_SLIGHT = 2**24  # differences between centers, which take less time than optimizing their loops


class DeepRKHM(Model, Extensible):
    """`head ∘ f_L ∘ ⋯ ∘ f_1`. Build one with `from_data`.

    `chain` holds the links as they are stored and trained. `layers` shows the same links, each
    knowing its centers.
    """

    chain: tuple[Any, ...]
    _centers: Any  # None where each layer has its own
    head: Any
    input_kernel: MatrixKernel | None
    input_shape: tuple[Any, ...] = eqx.field(static=True)  # None for an axis of any length

    _bypassed: ClassVar = {"forward": "pass head=, or wrap the chain in a dk.Model"}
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
        X = checks.checked_samples(X, "X")
        if X.size == 0:
            raise ValueError(f"X has shape {X.shape}; a model needs samples to take centers from.")
        checks.require_key(key)
        check_links(layers, input_kernel)
        if isinstance(head, type):
            raise TypeError(f"head must be a module, such as {head.__name__}(), not its class.")
        center_key, chain_key = Program(_two_keys, ONCE)(key)
        choice = centers if isinstance(centers, str) else None
        stays = choice == "all" or is_fixed(centers)
        points = choose_centers(X, centers, num_centers, center_key)
        build = build_chain.using(ONCE) if len(points) * points.size <= _SLIGHT else build_chain
        chain, centers, input_kernel = build(
            points,
            tuple(layers),
            None if input_kernel is None else as_matrix_kernel(input_kernel),
            free=choice == "free",
            trains=train_centers and not stays,
            key=chain_key,
        )
        free = min(link._free_axes if isinstance(link, Layer) else 0 for link in chain)
        return cls(chain, centers, head, input_kernel, (None,) * free + X.shape[1 + free :])

    @property
    def layers(self) -> tuple[Any, ...]:
        return tuple(
            link.with_centers(PushedCenters(self._centers, self.chain[:depth]))
            if isinstance(link, Layer) and self._centers is not None
            else link
            for depth, link in enumerate(self.chain)
        )

    def __call__(self, x: Any, *, key: PRNGKeyArray | None = None) -> Array:
        """The output for one sample. A key turns on dropout in the modules that have it."""
        X = checks.as_samples([x], "x")
        pairs = itertools.zip_longest(self.input_shape, X.shape[2:], fillvalue=-1)
        if X.ndim > 1 and all(n >= 0 and x in (n, None) for x, n in pairs) and X.shape[1] > 1:
            raise ValueError(
                f"model(x) takes one sample; for a batch of {X.shape[1]}, use predict."
            )
        message = "The output is not finite. Check the input's scale and the model's parameters."
        return checks.require_finite(expanded(self).forward(X, key=key)[0], message)

    def predict(self, X: Any, *, mesh: Mesh | None = None) -> Array:
        """The outputs for samples along axis 0, in memory that does not grow with their number.

        With a mesh, its devices share the rows.
        """
        return chunks.predict(expanded(self).forward, X, self.input_shape, mesh)

    def activations(self, X: Any) -> tuple[Inexact[Array, "n ..."], ...]:
        """`X` and then each layer's outputs, so entry `j` is the input of `layers[j]`."""
        return compiled(self._pass, checks.as_samples(X, "X"), None).activations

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
        X, options = checks.as_samples(X, "X"), (check_ridge(ridge), per_layer, as_penalty)
        return checks.require_finite(compiled(_pf_norms_on, self, X, *options), UNRESOLVED)

    def pf_operator(
        self,
        X: Any,
        ridge: Any = DEFAULT_RIDGE,
        *,
        layer: int | None = None,
        rank: int | None = None,
    ) -> PFOperator:
        """The chain's Perron–Frobenius operator, with its spectrum on the span of the samples `X`.

        Args:
            X: The model's inputs, whichever operator is asked for.
            ridge: As in `pf_norm`.
            layer: Take instead the operator of `pf_norms(X)[layer]`, from one kernel to the next.
            rank: How many singular values to find. By default all, up to 256.
        """
        X, count = checks.as_samples(X, "X"), len(self._pf_kernels()) - 1
        if layer is not None:
            if count == 0:
                raise ValueError("A model with one kernel has no next one. Leave layer out.")
            checks.require_choice(layer, range(-count, count), "layer")
        ends = (0, count) if layer is None else (int(layer) % count, int(layer) % count + 1)
        rank = None if rank is None else checks.require_count(rank, "rank")
        operator = compiled(_pf_operator_on, self, X, check_ridge(ridge), ends, rank)
        checks.require_finite(operator.singular_values, UNRESOLVED)
        return operator

    def expanded(self) -> Self:
        """The same function with explicit centers and raw coefficients in every layer.

        It is cheap to evaluate many times, and gradients flow through it to this model.
        """
        return compiled(self._pass, None, None).model

    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Array:
        """The outputs for one batch, all at once."""
        return compiled(_outputs, self, checks.as_samples(X, "X"), key)

    def _pass(self, X: Any, key: PRNGKeyArray | None) -> Pass:
        """Without inputs, only the work on the centers."""
        activations = () if X is None else (checks.require_sample_shape(X, self.input_shape),)
        chain_key, head_key = (None, None) if key is None else jax.random.split(key)
        stages, pushed = [], self._centers
        for depth, link in enumerate(self.chain):
            if activations:
                link_key = None if chain_key is None else jax.random.fold_in(chain_key, depth)
                stage, outputs = staged_with(link, pushed, activations[-1], link_key)
                activations += (outputs,)
            else:
                stage = staged(link, pushed)
            stages, pushed = [*stages, stage], stage.pushed
        chain, _, grams = zip(*stages, strict=True)
        model = dataclasses.replace(self, chain=chain, _centers=None)
        if not activations:
            return Pass(model, None, (), grams)
        head = staged(self.head, None).link
        outputs = activations[-1] if head is None else apply_link(head, activations[-1], head_key)
        is_clean = key is None or all(isinstance(link, Layer) for link in chain)
        return Pass(model, outputs, activations if is_clean else (), grams)

    def _pf_kernels(self) -> list[tuple[Any, int]]:
        """Each kernel that the operators pass through, and the depth of its inputs."""
        if not isinstance(self.chain[0], Layer) and self.input_kernel is None:
            raise ValueError(
                "The first link is not a kernel layer, so Perron–Frobenius norms need a kernel on "
                "the inputs: pass input_kernel= to from_data."
            )
        own = [
            (x.input_kernel, depth) for depth, x in enumerate(self.chain) if isinstance(x, Layer)
        ]
        return own if self.input_kernel is None else [(self.input_kernel, 0), *own]

    def _pf_norms(self, activations: Any, ridge: Any, per_layer: bool, as_penalty: bool) -> Array:
        stages = [(kernel, activations[depth]) for kernel, depth in self._pf_kernels()]
        if len(stages) == 1:
            return jnp.ones(0 if per_layer else 1, activations[0].real.dtype)
        if as_penalty:
            stages[0] = (paramax.unwrap(frozen(stages[0][0])), activations[0])
        stages = stages if per_layer else [stages[0], stages[-1]]
        return _resolved(_norms_between, stages, ridge, as_penalty)


class Links(Model):
    """A stretch of an expanded chain."""

    links: tuple[Any, ...]

    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Array:
        return functools.reduce(lambda X, link: apply_link(link, X), self.links, X)


def _resolved(function: Any, stages: list[tuple[Any, Array]], *arguments: Any) -> Any:
    """In float32, a symmetric kernel's largest eigenvalues would hide the ridge."""
    if symmetric_parts(stages) and all(can_widen(*stage) for stage in stages):
        return in_float64(function, stages, *arguments)
    return function(stages, *arguments)


def _norms_between(stages: list[tuple[Any, Array]], ridge: Any, as_penalty: bool) -> Array:
    grams = itertools.pairwise(kernel._reduced()._between(X) for kernel, X in stages)
    return jnp.stack([pf_norm_between(*pair, ridge, as_penalty) for pair in grams])


def _two_keys(key: PRNGKeyArray) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(key))


# Compiled on their own, so that what else the pass gives is never computed.


def _outputs(model: DeepRKHM, X: Array, key: PRNGKeyArray | None) -> Array:
    return model._pass(X, key).outputs


def _pf_norms_on(model: DeepRKHM, X: Array, *options: Any) -> Array:
    return model._pf_norms(model._pass(X, None).activations, *options)


def _pf_operator_on(model: DeepRKHM, X: Array, ridge: Any, ends: Any, rank: Any) -> PFOperator:
    done = model._pass(X, None)
    (first, start), (last, stop) = (model._pf_kernels()[end] for end in ends)
    stages = [(first, done.activations[start]), (last, done.activations[stop])]
    return _resolved(PFOperator._of, stages, Links(done.model.chain[start:stop]), ridge, rank)
