"""What models of one kernel share: `from_data`, then `fit`, and in closed form `condition`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Protocol, Self, runtime_checkable

import jax
import numpy as np
import paramax
from jaxtyping import Array, PRNGKeyArray

from .. import losses
from ..checks import as_samples, checked_samples, on_host
from ..kernels.common import AbstractKernel, checked_kernel
from ..parameters import InUnits, is_fixed, value_of
from ..programs import Program, size_class
from ..protocol import Model
from .centers import as_centers, random_centers

_MOST_PADDED = 256  # samples, all of which a lengthscale's median still takes


class KernelModel(Model):
    """A model that is built on one kernel."""

    kernel: Any

    @classmethod
    def from_data(cls, X: Any, kernel: Any, **options: Any) -> Self:
        """Set each lengthscale that was left out from `X`. `options` go to the constructor."""
        X, kernel = as_samples(cls._typical(checked_samples(X, "X")), "X"), checked_kernel(kernel)
        kernel = kernel if (known := on_host(X)) is None else kernel._informed_by(known)
        parts = {
            name: x
            for name, x in options.items()
            if isinstance(x, Adaptable) and not isinstance(x, type)
        }
        if known is not None and len(X) <= _MOST_PADDED and kernel._skips_blank_rows and not parts:
            blanks = np.full((size_class(len(X)) - len(X), *X.shape[1:]), np.nan, X.dtype)
            X = jax.device_put(np.concatenate([known, blanks]))  # a few more compile nothing
        kernel, parts = Program(_adapted)(kernel, parts, X)
        return cls(kernel, **options | parts)

    @property
    def _prior_mean(self) -> Any:
        return None

    @staticmethod
    def _typical(X: Any) -> Any:
        """The samples that set the kernel up."""
        return X


class ClosedFormModel(KernelModel):
    """A kernel and its settings. It holds no data: `condition` takes that."""

    conditions_on_data: ClassVar[bool] = True
    default_metric: ClassVar[Any] = staticmethod(losses.mse)

    @abc.abstractmethod
    def condition(self, X: Any, y: Any, /) -> Any: ...

    def log_marginal_likelihood(self, X: Any, y: Any) -> Array:
        raise TypeError(f"{type(self).__name__} has no likelihood. Use a GaussianProcess.")

    def predict(self, X: Any) -> NoReturn:
        raise TypeError("This model holds no data. Use model.condition(X, y).predict(X_new).")

    def forward(self, X: Any, *, key: Any = None) -> NoReturn:
        raise TypeError(
            "A closed-form model fits its training data by itself, and takes no loss. Leave "
            "objective= out, or pass one of its own, such as gp.leave_one_out_error or "
            "transfer.negative_vamp_score."
        )

    def _predictor(self, training: Callable[[], Any]) -> Callable[[Any], Array]:
        X, y, keywords = self._as_arguments(training())
        return self.condition(X, y, **keywords).predict

    def _as_arguments(self, batch: Any) -> tuple[Any, Any, dict[str, Any]]:
        """A batch as what `condition` takes."""
        return *unweighted(batch), {}

    def _kept_resolvable(self, X: Any) -> tuple[Self, Any]:
        """The model for a training step, and a penalty that keeps it where it can be computed."""
        return self, 0


class OnCenters(KernelModel):
    """One that may keep to the span of some centers."""

    _centers: InUnits | None
    centers = value_of("_centers")

    def __init__(self, kernel: Any, centers: Any, pace: float = 1.0) -> None:
        self.kernel, self._centers = checked_kernel(kernel), None
        if centers is not None:
            points = as_samples(paramax.unwrap(centers), "centers")
            self._centers = as_centers(points, not is_fixed(centers), pace)

    @classmethod
    def from_data(
        cls,
        X: Any,
        kernel: Any,
        *,
        num_centers: int | None = None,
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> Self:
        """Set each lengthscale that was left out from `X`: the median distance, as the start of one
        value for each coordinate.

        With `num_centers` and a key, take that many samples as centers. `options` go to the
        constructor.
        """
        X = checked_samples(X, "X")
        if num_centers is not None:
            options["centers"] = random_centers(X, num_centers, key)
        return super().from_data(X, kernel, **options)


def unweighted(batch: Any) -> Any:
    if len(batch) > 2:
        raise ValueError("This closed-form model takes no weights or extras. Leave them out.")
    return batch


@runtime_checkable
class Adaptable(Protocol):
    """A part that takes what was left out of it from the data."""

    def adapted_to(self, X: Array) -> Self: ...


def _adapted(kernel: AbstractKernel, parts: dict[str, Adaptable], X: Array) -> tuple[Any, Any]:
    return kernel.adapted_to(X), {name: part.adapted_to(X) for name, part in parts.items()}
