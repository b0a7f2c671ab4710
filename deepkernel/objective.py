"""A loss and its regularizers, as one function to minimize."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from . import losses
from .checks import as_samples, is_traced, require_distinct_when_cast, require_type
from .parameters import compiled
from .printing import Printable
from .protocol import Pass, as_model


class PassReader(Printable):
    """A regularizer whose batch brings along the pass that the loss has read."""

    reads_rows: ClassVar[bool] = True


class _Pair(NamedTuple):
    X: Array
    y: Array


class _Batch(_Pair):
    done: Pass | None = None


def shared_pass(model: Any, batch: Any) -> Pass | None:
    """The objective's pass, if it is that of this very model on this very batch."""
    done = batch.done if isinstance(batch, _Batch) else None
    return done if done is not None and done.model is model else None


def require_keywords(function: Callable[..., Any], names: Collection[str], what: str) -> None:
    """Raise unless a loss or a metric takes just these."""
    try:
        if names:
            inspect.signature(function).bind("outputs", "targets", **dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"The {what} is called with the keywords {sorted(names)}: {error}. It needs a "
            "parameter for each extra, and weights= for the weights."
        ) from None


class Objective(eqx.Module):
    """`loss(model(X), y)` plus named regularizers, each a function of `(model, batch, key=)`.

    A batch is `(X, y)`. A third entry is the rows' weights, or a dict of keywords for the loss.
    Regularizers get `(X, y)` and the model in expanded form, and the built-in ones read the loss's
    forward pass.
    """

    loss: Callable[[Array, Array], Array] = eqx.field(static=True)
    regularizers: dict[str, Callable[..., Array]]

    def __init__(
        self,
        loss: Callable[..., Array] = losses.mse,
        regularizers: Mapping[str, Callable[..., Array]] | None = None,
    ) -> None:
        require_type(loss, Callable, "loss", "a function, such as losses.mse")
        require_type(
            regularizers, Mapping | None, "regularizers", 'a dict, such as {"norm": RKHMNorm(0.1)}'
        )
        self.loss = loss
        self.regularizers = dict(regularizers or {})
        if taken := {"loss", "objective"} & set(self.regularizers):
            raise ValueError(f"The history already uses {taken.pop()!r}: rename that regularizer.")

    @property
    def _ignores_weightless_rows(self) -> bool:
        """Whether it is known to. A user's loss, regularizer or subclass may count them."""
        terms = self.regularizers.values()
        reads_rows = any(not isinstance(term, PassReader) or term.reads_rows for term in terms)
        return type(self) is Objective and losses.is_built_in(self.loss) and not reads_rows

    def check_data(
        self, model: Any, X: Any, y: Any, extras: Any = None, *, key: PRNGKeyArray | None = None
    ) -> None:
        """Raise now what `jit` would hide later, such as a label beyond the model's classes.

        Of `X`, only the shape and dtype are used. With a step's own, and a key, the step finds the
        model traced already.
        """
        X = jax.ShapeDtypeStruct(X.shape, X.dtype)
        one = eqx.filter_eval_shape(compiled, as_model(model)._pass, X, key).outputs
        outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(y), *x.shape[1:]), x.dtype), one)
        jax.eval_shape(lambda outputs: self.score(outputs, y, extras), outputs)

    def score(self, outputs: Array, targets: Any, weights: Any = None) -> Float[Array, ""]:
        """The loss alone. In place of the weights, it takes a dict of keywords for the loss."""
        keywords = {} if weights is None else {"weights": weights}
        keywords = weights if isinstance(weights, Mapping) else keywords
        return self.loss(outputs, losses.aligned_targets(outputs, targets), **keywords)

    def __call__(
        self, model: Any, batch: Any, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The total, and its terms by name: `"loss"` and each regularizer, weight included."""
        if not is_traced(batch[1]):
            require_distinct_when_cast(np.atleast_1d(batch[1]), "y")
        pair = _Batch(as_samples(batch[0], "X"), jnp.asarray(batch[1]))
        count = 1 + len(self.regularizers)
        model_key, *keys = [None] * count if key is None else jax.random.split(key, count)
        pair.done = done = compiled(as_model(model)._pass, pair.X, model_key)
        terms = {"loss": self.score(done.outputs, pair.y, *batch[2:])}
        # Sorted, because JAX sorts a dict's keys on the way into `jit`.
        for name, term_key in zip(sorted(self.regularizers), keys, strict=True):
            given = pair if isinstance(self.regularizers[name], PassReader) else tuple(pair)
            terms[name] = self.regularizers[name](done.model, given, key=term_key)
        return jax.tree.reduce(jnp.add, terms), terms
