"""What scalar and algebra-valued kernels share: the checked door, sums and multiples."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Inexact

from ..checks import (
    as_inexact,
    as_samples,
    is_traced,
    require_distinct_when_cast,
    require_finite,
    require_type,
)
from ..linalg import Gram
from ..linalg.matrix_free import GramOperator, combination
from ..linalg.tiling import tiled_product
from ..parameters import Extensible, Positive, compiled, positive_scalar, value_of


class AbstractKernel(Extensible):
    _bypassed: ClassVar = {"gram": "subclass GramKernel and define _gram(X, Z)"}
    __array_ufunc__ = None  # makes NumPy leave `np.float64(3) * kernel` to the kernel

    def __check_init__(self) -> None:
        # Left as they are, these would silently get no gradient.
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_array_field = "Array" in str(field.type) and isinstance(value, int | list | tuple)
            is_number = is_array_field or isinstance(value, float | complex | np.floating)
            is_number &= all(np.isscalar(leaf) for leaf in jax.tree.leaves(value))
            if is_number and not field.metadata.get("static"):
                object.__setattr__(self, field.name, as_inexact(value))

    @abc.abstractmethod
    def evaluate(self, x: Inexact[Array, "..."], y: Inexact[Array, "..."]) -> Array:
        """The kernel at one pair of samples. Constrained and frozen fields arrive as arrays."""

    def __call__(self, x: Any, y: Any) -> Array:
        X, Z = checked_pair([x], [y])
        assert Z is not None
        return self._checked(self.evaluate, X[0], Z[0])

    def gram(self, X: Any, Z: Any = None) -> Inexact[Array, "rows columns"]:
        """The matrix of `k(X[i], Z[l])`, with `Z = X` by default. Samples lie along axis 0."""
        return self._checked(self._dense, *checked_pair(X, Z))

    def diag(self, X: Any) -> Inexact[Array, "n ..."]:
        """`k(X[i], X[i])` for each sample."""
        return self._checked(self._diag, as_samples(X, "X"))

    def apply(self, X: Any, Z: Any, coefficients: Any) -> Inexact[Array, "n ..."]:
        """`Σ_l k(X[i], Z[l]) coefficients[l]`, for coefficients `(m, d, k)` if values are `d×d`.

        A large Gram matrix is taken in tiles, and not even the gradient stores it.
        """
        return self._checked(self._apply, *checked_pair(X, Z), as_inexact(coefficients))

    def operator(self, X: Any, Z: Any = None) -> Gram:
        """`gram(X, Z)` in its structured form, which multiplies, factors and whitens."""
        return self._checked(self._formed, *checked_pair(X, Z))

    def gram_operator(self, X: Any) -> GramOperator:
        """`operator(X)` as a Lineax operator on flat vectors."""
        return GramOperator(self.operator(X))

    def adapted_to(self, X: Inexact[Array, "n ..."]) -> Self:
        """This kernel, with each lengthscale that was left out set from the samples `X`."""

        def is_part(node: Any) -> bool:
            return isinstance(node, AbstractKernel) and node is not self

        return jax.tree.map(
            lambda node: node.adapted_to(self._inputs_of_parts(X)) if is_part(node) else node,
            self,
            is_leaf=is_part,
        )

    @property
    def _skips_blank_rows(self) -> bool:
        """Whether `adapted_to` is known to pass over samples of NaN."""
        names = "adapted_to", "_inputs_of_parts"
        is_plain = all(getattr(type(self), x) is getattr(AbstractKernel, x) for x in names)
        return is_plain and all(part._skips_blank_rows for part in self._parts())

    def _inputs_of_parts(self, X: Array) -> Array:
        """What the kernels inside this one are evaluated on."""
        return X

    @abc.abstractmethod
    def _operator(self, X: Array, Z: Array | None) -> Gram:
        """For samples of one shape and dtype. No `Z` means `X` itself."""

    def _formed(self, X: Array, Z: Array | None) -> Gram:
        """`_operator`, held to its contract, since subclasses define it."""
        gram, shape = self._operator(X, Z), (len(X), len(X if Z is None else Z))
        require_type(gram, Gram, f"What {type(self).__name__}._operator returns", "a linalg.Gram")
        if gram.shape[:2] != shape:
            raise ValueError(f"{type(self).__name__} gave a Gram of {gram.shape[:2]}, not {shape}.")
        return gram

    def _dense(self, X: Array, Z: Array | None) -> Array:
        return self._formed(X, Z).dense()

    def _diag(self, X: Array) -> Array:
        return jax.vmap(self.evaluate)(X, X)

    def _apply(self, X: Array, Z: Array | None, coefficients: Array) -> Array:
        """Every expansion is evaluated here, so this is what a fused kernel overrides."""
        if coefficients.shape[:1] != (count := len(X if Z is None else Z),):
            raise ValueError(
                f"{count} centers need as many rows of coefficients; got {coefficients.shape}."
            )
        cost = self._pair_cost(X)
        return tiled_product(lambda X, Z, c: self._formed(X, Z).apply(c), X, Z, coefficients, cost)

    def _pair_cost(self, X: Array) -> int:
        """How many numbers one pair of such samples takes in this kernel's operator."""
        return 1

    def _informed_by(self, X: np.ndarray) -> Self:
        """With what only the samples' values tell, and a compiled program must know."""
        return self

    def _parts(self) -> list["AbstractKernel"]:
        """The kernels directly inside this one."""
        leaves = jax.tree.leaves(
            self, is_leaf=lambda x: isinstance(x, AbstractKernel) and x is not self
        )
        return [leaf for leaf in leaves if isinstance(leaf, AbstractKernel)]

    def _stacks(self, rows: int, Z: Array) -> bool:
        """Whether the Gram matrix of the centers `Z` is best cut from that of so many rows."""
        return False

    def _reduced(self) -> "AbstractKernel":
        """This kernel, less a factor `I` that only repeats it for each output."""
        return self

    def _without_matrix(self) -> "AbstractKernel":
        """This kernel, less any constant matrix factor."""
        return self

    def _on_features(self, *samples: Array) -> tuple["AbstractKernel", list[Array]]:
        """A kernel and samples with the same Gram matrices, once each sample's own work is done."""
        return self, list(samples)

    def _between(self, X: Array, Z: Array | None = None) -> Gram:
        """`operator`, for samples whose values have been checked."""
        return compiled(self._formed, *alike(X, Z))

    def _checked(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._finite(compiled(method, *arguments), "The kernel's values are not finite.")

    def _finite(self, values: Any, message: str) -> Any:
        for array in filter(eqx.is_inexact_array, jax.tree.leaves(values)):
            require_finite(array, f"{message} {self._overflow_remedy()}")
        return values

    def _overflow_remedy(self) -> str:
        remedies = [part._overflow_remedy() for part in self._parts()]
        return (
            " ".join(dict.fromkeys(remedies))
            or "Rescale the inputs, or check the kernel's parameters."
        )


class AbstractSum(AbstractKernel):
    left: Any
    right: Any

    def _operator(self, X: Array, Z: Array | None) -> Gram:
        return combination(*(term._operator(X, Z) for term in self._terms()))

    def _pair_cost(self, X: Array) -> int:
        return max(self.left._pair_cost(X), self.right._pair_cost(X))

    def _terms(self) -> tuple[AbstractKernel, ...]:
        return self.left, self.right


class AbstractMultiple(AbstractKernel):
    kernel: Any
    _scale: Positive
    scale = value_of("_scale")

    def __init__(self, kernel: AbstractKernel, scale: Any) -> None:
        self.kernel, self._scale = kernel, positive_scalar(scale, "A kernel's scale")

    def _operator(self, X: Array, Z: Array | None) -> Gram:
        return combination(self.kernel._operator(X, Z), scale=self.scale)

    def _pair_cost(self, X: Array) -> int:
        return self.kernel._pair_cost(X)


def checked_kernel(kernel: Any) -> AbstractKernel:
    require_type(kernel, AbstractKernel, "kernel", "a kernel, such as kernels.RBF()")
    return kernel


def are_one_kernel(*kernels: AbstractKernel) -> bool:
    """To the digits of float32, and as far as their values are known."""
    pairs = (jax.tree.flatten(paramax.unwrap(kernel)._reduced()) for kernel in kernels)
    (left, structure), (right, other) = pairs

    def are_equal(a: Any, b: Any) -> bool:
        if not (eqx.is_array(a) and eqx.is_array(b)):
            return bool(a == b)
        return a.shape == b.shape and (is_traced((a, b)) or np.allclose(a, b, 1e-5, 1e-30))

    return structure == other and all(map(are_equal, left, right))


def alike(X: Array, Z: Array | None) -> tuple[Array, Array | None]:
    """Two sets of samples in one shape and dtype."""
    if Z is None:
        return X, None
    if X.shape[1:] != Z.shape[1:] and {X.shape[1:], Z.shape[1:]} != {(), (1,)}:
        raise ValueError(
            f"A kernel compares samples of one shape; got {X.shape[1:]} and {Z.shape[1:]}."
        )
    dtype = jnp.result_type(X, Z)
    return X.astype(dtype), Z.reshape(len(Z), *X.shape[1:]).astype(dtype)


def checked_pair(X: Any, Z: Any) -> tuple[Array, Array | None]:
    given = X, Z
    X, Z = alike(as_samples(X, "X"), None if Z is None else as_samples(Z, "Z"))
    is_cast = not any(
        isinstance(x, Array) and eqx.is_inexact_array(x) for x in jax.tree.leaves(given)
    )
    if Z is not None and is_cast:
        # The cast may merge a sample of one set with a sample of the other.
        arrays = jnp if is_traced(given) else np
        parts = [arrays.asarray(part).reshape(len(part), *X.shape[1:]) for part in given]
        if not is_traced(given):
            require_distinct_when_cast(np.concatenate(parts), "X and Z")
        elif parts[0].dtype == parts[1].dtype:  # JAX would wrap others around
            X, Z = jnp.split(as_samples(jnp.concatenate(parts), "X and Z"), [len(X)])
    return X, Z
