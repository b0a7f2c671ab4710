"""What the closed-form models share."""

import abc
from typing import Any, NoReturn, Self

import equinox as eqx
from jaxtyping import Array

from ..checks import as_samples, require_type
from ..kernels.common import AbstractKernel

# Square matrices alive at once.
SOLVE_COPIES, GRADIENT_COPIES = 3, 7


class ClosedFormModel(eqx.Module):
    """A kernel and its settings. It holds no data: `condition` takes that."""

    kernel: Any

    @classmethod
    def from_data(cls, X: Any, kernel: Any, **options: Any) -> Self:
        """Set each lengthscale that was left out from `X`. `options` go to the constructor."""
        return cls(_adapted(checked_kernel(kernel), as_samples(X, "X")), **options)

    @abc.abstractmethod
    def condition(self, X: Any, y: Any) -> Any: ...

    @abc.abstractmethod
    def _float32_suffices(self, X: Array) -> Array: ...

    def _kept_resolvable(self, X: Any) -> tuple[Self, Any]:
        """The model for a training step, and a penalty that keeps it where it can be computed."""
        return self, 0

    def predict(self, X: Any) -> NoReturn:
        raise TypeError("This model holds no data. Use model.condition(X, y).predict(X_new).")

    def _finite(self, value: Array, message: str) -> Array:
        return self.kernel._finite(value, message)


def checked_kernel(kernel: Any) -> AbstractKernel:
    require_type(kernel, AbstractKernel, "kernel", "a kernel, such as kernels.RBF()")
    return kernel


@eqx.filter_jit
def _adapted(kernel: AbstractKernel, X: Array) -> AbstractKernel:
    return kernel.adapted_to(X)
