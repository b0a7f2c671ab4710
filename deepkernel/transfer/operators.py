"""The Perron–Frobenius operator of a map, on the span of some samples."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .. import figures, linalg
from ..checks import require_sample_shape, require_type
from ..kernels.common import AbstractKernel, are_one_kernel
from ..linalg import Dense, Gram
from ..linalg.basics import oriented
from ..linalg.blocks import share_blocks
from ..linalg.memory import require_memory
from ..linalg.pencils import Metric, Pairs, shifted
from ..rkhm import Expansion
from .norms import factors_of, pf_norm_between

_DEFAULT_RANK = 256
_COPIES = 6  # square matrices alive at once


class PFOperator(eqx.Module):
    """`P k_in(·, x) c = k_out(·, f(x)) c`. `DeepRKHM.pf_operator` makes one.

    Attributes:
        singular_values: Largest first, on the span of the samples. The first is the PF norm.
        input_kernel, output_kernel: `k_in` and `k_out`. A scalar one stands for `κ·I`.
    """

    singular_values: Float[Array, " rank"]
    input_kernel: AbstractKernel
    output_kernel: AbstractKernel
    _samples: Inexact[Array, "n ..."]
    _coefficients: Inexact[Array, "n ... rank"] | None  # None if the kernels' values differ in size
    _map: Any  # a `Model`

    @classmethod
    def _of(cls, stages: list[tuple[Any, Array]], function: Any, ridge: Any, rank: Any) -> Self:
        """Of `function`, which sends the first kernel's samples to the second's."""
        (first, X), (last, images) = ((kernel._reduced(), X) for kernel, X in stages)
        grams = first._between(X), last._between(images)
        squares, coefficients = _singular_pairs(*grams, ridge, rank)
        # The norm's own search gives the first, and judges whether the dtype resolves them all.
        norm = pf_norm_between(*grams, ridge)
        values = linalg.safe_sqrt(squares)
        values = jnp.where(values > norm, jax.lax.stop_gradient(norm - values) + values, values)
        values = values.at[0].set(norm) * jnp.where(jnp.isnan(norm), jnp.nan, 1)
        shapes = {gram.value_shape for gram in grams} - {()}
        if len({gram.shape[2] for gram in grams} - {1}) == 2:
            return cls(values, first, last, X, None, function)
        coefficients = oriented(coefficients.reshape(-1, len(values)))
        coefficients = coefficients.reshape(len(X), *max(shapes, default=()), -1)
        return cls(values, first, last, X, coefficients, function)

    @property
    def right_singular_functions(self) -> Expansion:
        """Functions of the inputs, one in each column. The first shows what the map pulls apart."""
        if self._coefficients is None:
            raise ValueError(
                "The two kernels' values differ in size, so no coefficient fits both. Such an "
                "operator has singular values alone, which are bounds."
            )
        return Expansion(self.input_kernel, self._samples, self._coefficients)

    @property
    def left_singular_functions(self) -> Expansion:
        """Functions of the outputs: the images of the right ones, over their singular values."""
        images = self(self.right_singular_functions)
        gains = jnp.expand_dims(self.singular_values, range(images._coefficients.ndim - 1))
        return dataclasses.replace(images, _coefficients=images._coefficients / gains)

    def __call__(self, expansion: Expansion) -> Expansion:
        """The image of an expansion in `input_kernel`, whose centers may lie anywhere."""
        require_type(expansion, Expansion, "The operator's argument", "like layer.expansion")
        if not are_one_kernel(expansion.kernel, self.input_kernel):
            raise ValueError("The expansion must be in this operator's input_kernel.")
        _ = self.right_singular_functions  # which refuses values of two sizes
        centers = require_sample_shape(expansion.centers, self._samples.shape[1:], "centers")
        return Expansion(self.output_kernel, self._map.predict(centers), expansion._coefficients)

    def plot(self, axes: Any = None, **style: Any) -> Any:
        """Draw the singular values on Matplotlib axes, and return those."""
        return figures.singular_values(self.singular_values, axes, **style)


def _singular_pairs(gram_in: Gram, gram_out: Gram, ridge: Any, rank: int | None) -> Pairs:
    """The squared singular values, and the right functions' coefficients."""
    grams, matrices, gain = factors_of(gram_in, gram_out)
    if matrices is not None:
        given = next(a for a in matrices if a is not None)
        matrices = [jnp.eye(len(given), dtype=given.dtype) if a is None else a for a in matrices]
    copies = 1 if matrices is None else len(matrices[0])
    rows = grams[0].shape[0] * grams[0].shape[2]
    if (rank := rank or min(_DEFAULT_RANK, rows * copies)) > rows * copies:
        raise ValueError(f"rank is {rank}, but these samples span {rows * copies} functions.")
    size = grams[0].factor_rows if share_blocks(*grams) else rows
    require_memory(size, grams[0].diagonal().dtype, _COPIES, "Use fewer samples, or pf_norm.")
    if not share_blocks(*grams):
        grams = [Dense(gram.dense(), gram.shape[2]) for gram in grams]
    metric, gram = (shifted(gram, ridge * gram.diagonal().real.mean()) for gram in grams)
    squares, coefficients = Metric(metric).eigenpairs(gram, min(rank, rows))
    if matrices is None:
        return gain**2 * squares, coefficients
    gains, directions = Metric(Dense(matrices[0])).eigenpairs(Dense(matrices[1]), copies)
    squares, places = jax.lax.top_k(jnp.outer(squares, gains).ravel(), rank)
    return squares, coefficients[..., places // copies] * directions[None, :, 0, places % copies]
