"""What objectives and the training loop ask of a model."""

import abc
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import paramax
from jaxtyping import Array, PRNGKeyArray, Shaped

from . import chunks
from .checks import as_samples, require_type
from .printing import Printable
from .programs import Program


class Pass(NamedTuple):
    """One forward pass, which a loss and its regularizers all read."""

    model: Any  # expanded
    outputs: Any
    activations: tuple[Array, ...] = ()  # the inputs and each link's outputs, if free of dropout
    grams: tuple[Any, ...] = ()  # on each link's centers, where the pass needed it


class Model(Printable):
    """A model that is written for batches of independent rows. A subclass defines `forward`.

    Any other module trains too, as a function of one sample.
    """

    default_objective: ClassVar[Any] = None
    default_metric: ClassVar[Any] = None  # for validation, in place of the objective
    conditions_on_data: ClassVar[bool] = False

    @abc.abstractmethod
    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Shaped[Array, "n ..."]:
        """The outputs for one batch, all at once. A key turns on dropout."""

    def predict(self, X: Any) -> Shaped[Array, "n ..."]:
        """The outputs for samples along axis 0, in chunks."""
        return chunks.predict(expanded(self).forward, X)

    def __call__(self, x: Any, *, key: PRNGKeyArray | None = None) -> Array:
        return expanded(self).forward(as_samples([x], "x"), key=key)[0]

    def expanded(self) -> Self:
        """The same function, with the work that depends on no input done once."""
        return paramax.unwrap(self)

    def _pass(self, X: Array, key: PRNGKeyArray | None) -> Pass:
        model = self.expanded()
        return Pass(model, model.forward(X, key=key))

    def _predictor(self, training: Callable[[], Any]) -> Callable[[Any], Array]:
        """The outputs that a metric scores, for a model that was trained on `training()`."""
        return self.predict

    def _default_score(self, training: Callable[[], Any], batch: Any) -> Any:
        """Its score on held-out data where no metric is given, or None for the objective's."""
        return None

    def _float32_suffices(self, X: Array) -> Any:
        return True

    def _check_rows(self, batch: Any) -> None:
        """Raise if it cannot train on these rows, while their values are known."""

    def _check_minibatches(self) -> None:
        """Raise if its default objective goes wrong on a part of the rows."""

    def _padded(self, batch: Any, objective: Any) -> Any:
        """All rows, filled up to a size class if the objective can be made to ignore the rest."""
        return batch

    def _learning_rate(self, steps: int) -> float | None:
        """The default optimizer's peak, if it should be another than the usual one."""
        return None

    @property
    def _num_data(self) -> Any:
        """How many rows the whole data set has, if the model was told."""
        return None


class Place(NamedTuple):
    """Where a step lies in its run. What the run does not know is None."""

    step: Array
    steps: Array | None
    rows: Array | None  # of the whole data set


class SelfStepping(Printable):
    """An objective that has a better step for some of the model's arrays than an optimizer's."""

    @abc.abstractmethod
    def _owned(self, model: Any) -> list[Array]:
        """Those arrays, of a model in which all that does not train is None."""

    @abc.abstractmethod
    def _stepped(
        self, model: Any, batch: Any, place: Place
    ) -> tuple[Array, dict[str, Array], list[Array]]:
        """Its value and terms, and those arrays after the step."""


class Finished(Printable):
    """A result that predicts, and that gradient descent must not take for a model."""

    _trains: ClassVar[bool] = False

    @abc.abstractmethod
    def predict(self, X: Any) -> Any: ...


class _OfOneSample(Model):
    function: Any

    def forward(self, X: Any, *, key: PRNGKeyArray | None = None) -> Array:
        return on_each_sample(self.function, X, key)

    def _pass(self, X: Array, key: PRNGKeyArray | None) -> Pass:
        return Pass(self.function, self.forward(X, key=key))


class _Function(eqx.Module):
    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, x: Array) -> Any:
        return self.function(x)


def as_module(function: Callable[..., Any]) -> Any:
    """Keeps a plain function out of the leaves, so that what holds it passes through `jax.jit`."""
    return function if isinstance(function, eqx.Module) else _Function(function)


def as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else _OfOneSample(model)


@Program
def expanded(model: Any) -> Any:
    return as_model(model).expanded()


def on_each_sample(function: Any, X: Array, key: PRNGKeyArray | None = None) -> Array:
    """Any function or module. Without a key, modules run in inference mode: no dropout."""
    require_type(function, Callable, "A model", "a dk.Model, or callable on one sample")
    if (size := _vector_size(function)) is not None:
        if math.prod(X.shape[1:]) != size:
            raise ValueError(
                f"This {type(function).__name__} takes {size} numbers, but what comes before it "
                f"gives samples of shape {X.shape[1:]}."
            )
        X = X.reshape(len(X), size)
    with jax.default_matmul_precision("highest"):  # the outputs may feed a Gram matrix
        if key is None:
            return jax.vmap(eqx.nn.inference_mode(function))(X)
        if "key" not in inspect.signature(function).parameters:
            return jax.vmap(function)(X)
        return jax.vmap(lambda x, key: function(x, key=key))(X, jax.random.split(key, len(X)))


def _vector_size(module: Any) -> int | None:
    """The input size of modules that, given a matrix, would broadcast their bias in silence."""
    if isinstance(module, eqx.nn.Sequential | eqx.nn.MLP) and module.layers:
        return _vector_size(module.layers[0])
    if isinstance(module, eqx.nn.Linear) and module.in_features != "scalar":
        return module.in_features
    return None
