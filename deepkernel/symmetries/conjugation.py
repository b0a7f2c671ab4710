"""Changes of the orthonormal basis that a matrix is written in."""

import functools
import itertools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from .. import linalg
from ..checks import require_choice, require_count
from ..linalg.derivatives import custom_jvp
from ..linalg.leading import leading_eigenpairs
from ..parameters import frozen
from .continuous import ContinuousGroup

_MOST_DEGREE = 4
_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 12))) / 2  # quantiles, which crowd at both ends
_LEAST_WIDTH, _RESOLVENT_SHARE = 1e-3, 0.1
_SPECTRA = 4096  # samples
_ASYMMETRY = 1e-4  # of the largest entry, which rounding explains


class Conjugation(ContinuousGroup):
    """`f(u x u*) = u f(x) u*` for square matrices, and every orthogonal or unitary `u`.

    The words are products of `x`'s Hermitian and skew parts, and smooth functions of the Hermitian
    part. The invariants are traces of such products.

    Args:
        degree: The most factors in a word, up to 4. An invariant has up to twice as many.
        hermitian: Whether all inputs are, which makes a closed form far cheaper, and a layer's
            outputs Hermitian. Left out, a closed-form model's `from_data` looks at its samples.
    """

    degree: int = eqx.field(static=True)
    hermitian: bool | None = eqx.field(static=True)
    _units: Any  # the mean of the eigenvalues, their spread, and their quantiles in those units

    def __init__(self, degree: int = 2, hermitian: bool | None = None) -> None:
        self.degree, self.hermitian, self._units = require_count(degree, "degree"), hermitian, None
        require_choice(hermitian, (None, True, False), "hermitian")
        if degree > _MOST_DEGREE:
            raise ValueError(f"degree must be at most {_MOST_DEGREE}; got {degree}.")

    def adapted_to(self, X: Array) -> Self:
        if self._units is not None:
            return self
        X, size = jax.lax.stop_gradient(X), _size(X.shape[1:])
        mean = jnp.trace(X, axis1=1, axis2=2).real.mean() / size
        offsets = X - mean * jnp.eye(size, dtype=X.dtype)[None]
        spread = jnp.sqrt(size * linalg.squared_modulus(offsets).mean())
        spread = jnp.where(spread > 0, spread, 1)
        some = offsets[:: -(-len(X) // _SPECTRA)] / spread
        values = jax.vmap(lambda x: leading_eigenpairs(x, size)[0])(some + linalg.adjoint(some)) / 2
        knots = jnp.quantile(values, _LEVELS.astype(values.dtype))
        return self._with(_units=frozen(jnp.concatenate([jnp.stack([mean, spread]), knots])))

    def _informed_by(self, X: np.ndarray) -> Self:
        _size(X.shape[1:])
        is_hermitian = all(np.abs(x - x.conj().T).max() <= _ASYMMETRY * np.abs(x).max() for x in X)
        return self._with(hermitian=is_hermitian) if self.hermitian is None else self

    def invariants(self, x: Array) -> Array:
        product, traces = self._products(x), []
        for word in _necklaces(self._letters, 2 * self.degree):
            trace, is_odd = jnp.trace(product(word)), word.count("a") % 2 == 1
            # The trace of the reversed word is the conjugate, with a sign for each skew factor.
            is_chiral = word[::-1] not in word * 2
            traces += [trace.real] * (is_chiral or not is_odd)
            traces += [trace.imag] * (jnp.iscomplexobj(x) and (is_chiral or is_odd))
        return jnp.arcsinh(jnp.stack(traces) / len(x))  # high powers have long tails

    def words(self, x: Array) -> Array:
        product = self._products(x)
        monomials = [
            product("".join(word))
            for length in range(self.degree + 1)
            for word in itertools.product(self._letters, repeat=length)
        ]
        units = paramax.unwrap(self._units)
        knots = jnp.asarray(6 * _LEVELS - 3, x.real.dtype) if units is None else units[2:]
        return jnp.concatenate([jnp.stack(monomials), _resolvents(product("h"), knots)])

    def _importance(self, count: int) -> Any:
        return jnp.where(jnp.arange(count) < count - 2 * len(_LEVELS), 1.0, _RESOLVENT_SHARE)

    def _span(self, x: Array) -> Array | None:
        """Functions of a Hermitian matrix are sums of its eigenprojections."""
        if not self.hermitian:
            return None
        vectors = leading_eigenpairs(self._products(x)("h"), len(x))[1].T
        return vectors[:, :, None] * vectors.conj()[:, None]

    def _as_outputs(self, X: Array) -> Array:
        return X.reshape(len(X), X.shape[1] ** 2, 1)

    def _coefficient_dtype(self, X: Array) -> Any:
        return X.real.dtype if self.hermitian else X.dtype  # so that the outputs are Hermitian too

    def _forms(self, shape: tuple[int, ...]) -> tuple[str, str]:
        return "a matrix", "a matrix"

    def _failure(self) -> str:
        if not self.hermitian:
            return ""
        return (
            "This symmetry is set up for Hermitian matrices. If an input is not, symmetrize it, or "
            "use Conjugation(hermitian=False)."
        )

    @property
    def _letters(self) -> str:
        return "h" if self.hermitian else "ha"

    def _products(self, x: Array) -> Any:
        """From a word to its product, where `h` is the Hermitian part and `a` the skew one."""
        identity = jnp.eye(_size(x.shape), dtype=x.dtype)
        if self.hermitian:
            asymmetry = jnp.abs(x - linalg.adjoint(x)).max()
            x = x * jnp.where(asymmetry <= 2 * _ASYMMETRY * jnp.abs(x).max(), 1, jnp.nan)
        if (units := paramax.unwrap(self._units)) is not None:
            x = (x - units[0] * identity) / units[1]
        parts = {"": identity, "h": (x + linalg.adjoint(x)) / 2, "a": (x - linalg.adjoint(x)) / 2}

        def product(word: str) -> Array:
            if word not in parts:
                parts[word] = linalg.matmul(product(word[:-1]), parts[word[-1]])
            return parts[word]

        return product


def _size(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(
            f"The conjugation symmetry needs square matrices; got samples of shape {shape}."
        )
    return shape[0]


def _resolvents(h: Array, knots: Array) -> Array:
    """`1/(1 + u²)` and `u/(1 + u²)`, where `u` is `h` less a knot, over the knots' spacing there.

    Their sums approximate any function of `h`, even one with a singularity at an end of the
    spectrum. They are rational in `h`, so their derivatives are right where eigenvalues tie.
    """
    widths = jnp.maximum(2 * jnp.asarray(jnp.gradient(knots)), _LEAST_WIDTH)
    shifted = h[None] - (knots - 1j * widths)[:, None, None] * jnp.eye(len(h), dtype=h.dtype)[None]
    values, vectors = leading_eigenpairs(jax.lax.stop_gradient(h), len(h))
    poles = jax.lax.stop_gradient(1 / (values[None] - (knots - 1j * widths)[:, None]))
    vectors = vectors.astype(poles.dtype)
    known = linalg.einsum("ai,ji,bi->jab", vectors, poles, vectors.conj())
    inverse = widths[:, None, None] * _inverse(shifted, known)
    adjoint = linalg.adjoint(inverse)
    parts = jnp.concatenate([1j * (inverse - adjoint), inverse + adjoint]) / 2
    return parts if jnp.iscomplexobj(h) else parts.real


@custom_jvp
def _inverse(matrices: Array, known: Array) -> Array:
    """`known` itself, with the derivative that it has as the inverse of `matrices`."""
    return known


@_inverse.def_jvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -linalg.matmul(inverse, linalg.matmul(tangents[0], inverse))


@functools.cache
def _necklaces(letters: str, longest: int) -> tuple[str, ...]:
    """One word for each set that rotation and reversal turn into each other."""
    found = {
        min(
            turned[start:] + turned[:start]
            for turned in (word, word[::-1])
            for start in range(size)
        )
        for size in range(1, longest + 1)
        for word in map("".join, itertools.product(letters, repeat=size))
    }
    return tuple(sorted(found, key=lambda word: (len(word), word)))
