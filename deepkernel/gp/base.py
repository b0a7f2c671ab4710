"""What the closed-form models share."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

from jaxtyping import Array

from .. import losses
from ..checks import as_samples, on_host, require_type
from ..kernels.common import AbstractKernel
from ..programs import Program
from ..protocol import Model

# Square matrices alive at once.
SOLVE_COPIES, GRADIENT_COPIES = 3, 7


class ClosedFormModel(Model):
    """A kernel and its settings. It holds no data: `condition` takes that."""

    kernel: Any
    conditions_on_data: ClassVar[bool] = True
    default_metric: ClassVar[Any] = staticmethod(losses.mse)

    @classmethod
    def from_data(cls, X: Any, kernel: Any, **options: Any) -> Self:
        """Set each lengthscale that was left out from `X`. `options` go to the constructor."""
        X, kernel = as_samples(X, "X"), checked_kernel(kernel)
        kernel = kernel if (known := on_host(X)) is None else kernel._informed_by(known)
        return cls(Program(_adapted)(kernel, X), **options)

    @abc.abstractmethod
    def condition(self, X: Any, y: Any) -> Any: ...

    def log_marginal_likelihood(self, X: Any, y: Any) -> Array:
        raise TypeError(f"{type(self).__name__} has no likelihood. Use a GaussianProcess.")

    def predict(self, X: Any) -> NoReturn:
        raise TypeError("This model holds no data. Use model.condition(X, y).predict(X_new).")

    def forward(self, X: Any, *, key: Any = None) -> NoReturn:
        raise TypeError(
            "A closed-form model fits its training data by itself. Its objectives are "
            "gp.negative_log_marginal_likelihood and gp.leave_one_out_error."
        )

    def _predictor(self, training: Callable[[], Any]) -> Callable[[Any], Array]:
        return self.condition(*training()).predict

    def _kept_resolvable(self, X: Any) -> tuple[Self, Any]:
        """The model for a training step, and a penalty that keeps it where it can be computed."""
        return self, 0


def _adapted(kernel: AbstractKernel, X: Array) -> AbstractKernel:
    return kernel.adapted_to(X)


def checked_kernel(kernel: Any) -> AbstractKernel:
    require_type(kernel, AbstractKernel, "kernel", "a kernel, such as kernels.RBF()")
    return kernel
