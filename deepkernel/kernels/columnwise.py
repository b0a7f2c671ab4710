"""One kernel for each column."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..algebras import Algebra, Diagonal
from ..linalg import Gram
from ..linalg.bases import Coordinates
from ..linalg.blocks import Blocks
from .base import Kernel, require_scalar_kernel
from .matrix import Action, StructuredKernel


class Columnwise(StructuredKernel):
    """`diag(κ_a(x_a, y_a))` for samples of `d` numbers. Its values lie in `Diagonal(d)`.

    A layer over that algebra learns a function of each column. Its Gram operator is held as `d`
    blocks, so factoring it costs `d·n³`.

    Args:
        kernel: A scalar kernel of one number, of which `from_data` gives each column a copy with
            parameters of its own. Or a list with a kernel for each column, such as `White()` for
            a category's code.
    """

    kernel: Kernel | tuple[Kernel, ...]
    _copies: int | None = eqx.field(static=True, repr=False)  # stacked along its arrays' first axis

    def __init__(self, kernel: Kernel | Sequence[Kernel]) -> None:
        if isinstance(kernel, Sequence):
            self.kernel = tuple(map(require_scalar_kernel, kernel))
        else:
            self.kernel = require_scalar_kernel(kernel)
        self._copies = None

    def adapted_to(self, X: Array) -> Self:
        if self._copies is not None:
            return self
        if isinstance(self.kernel, tuple):
            pairs = zip(self.kernel, self._columns(X), strict=True)
            return self._with(kernel=tuple(kernel.adapted_to(x) for kernel, x in pairs))
        copies = eqx.filter_vmap(self.kernel.adapted_to)(self._columns(X))
        return self._with(kernel=copies, _copies=X.shape[1])

    def _operator(self, X: Array, Z: Array | None) -> Gram:
        grams = self._grams(self._columns(X), None if Z is None else self._columns(Z))
        basis = Coordinates((len(grams),), 1)
        return Blocks.of((grams[:, :, None, :, None],), basis, not jnp.iscomplexobj(grams))

    def _grams(self, X: Array, Z: Array | None) -> Array:
        """One for each column, which both have along their first axis."""
        if isinstance(self.kernel, tuple):
            pairs = enumerate(self.kernel)
            return jnp.stack([k._gram(X[a], None if Z is None else Z[a]) for a, k in pairs])
        axis = None if self._copies is None else eqx.if_array(0)
        return eqx.filter_vmap(lambda k, X, Z: k._gram(X, Z), in_axes=(axis, 0, 0))(
            self.kernel, X, Z
        )

    def _columns(self, X: Array) -> Array:
        count = len(self.kernel) if isinstance(self.kernel, tuple) else self._copies
        if X.ndim != 2 or count not in (None, X.shape[1]):
            raise ValueError(
                f"This Columnwise kernel takes an array of shape (n, {count or 'd'}); got "
                f"{X.shape}."
            )
        return jax.lax.expand_dims(X.T, (2,))

    def _pair_cost(self, X: Array) -> int:
        return X.shape[1]

    def _action(self, algebra: Algebra) -> Action | None:
        return (self, lambda c: c) if isinstance(algebra, Diagonal) else None
