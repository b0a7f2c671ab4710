"""A loss and its regularizers, as one function to minimize."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from . import losses
from .checks import as_samples, is_traced, require_distinct_when_cast, require_type
from .models.prediction import forward, prepared


class Objective(eqx.Module):
    """`loss(model(X), y)` plus named regularizers, each a function of `(model, batch, key=)`.

    Regularizers see the model in expanded form (`DeepRKHM.expanded`), so they share the loss's
    work on centers and whitening.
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

    def check_data(self, model: Any, X: Any, y: Any) -> None:
        """Raise now what `jit` would hide later, such as a label beyond the model's classes.

        Of `X`, only the samples' shape and dtype are used.
        """
        X = jax.ShapeDtypeStruct((len(y), *X.shape[1:]), X.dtype)
        outputs = eqx.filter_eval_shape(lambda X: forward(prepared(model), X), X)
        jax.eval_shape(lambda outputs: self.score(outputs, y), outputs)

    def score(self, outputs: Array, targets: Any) -> Float[Array, ""]:
        """The loss alone."""
        return self.loss(outputs, losses.aligned_targets(outputs, targets))

    def __call__(
        self, model: Any, batch: Any, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The total, and its terms by name: `"loss"` and each regularizer, weight included."""
        if not is_traced(batch[1]):
            require_distinct_when_cast(np.atleast_1d(batch[1]), "y")
        X, y = as_samples(batch[0], "X"), jnp.asarray(batch[1])
        model = prepared(model)
        count = 1 + len(self.regularizers)
        model_key, *keys = [None] * count if key is None else jax.random.split(key, count)
        terms = {"loss": self.score(forward(model, X, model_key), y)}
        # Sorted, because JAX sorts a dict's keys on the way into `jit`.
        for name, term_key in zip(sorted(self.regularizers), keys, strict=True):
            terms[name] = self.regularizers[name](model, (X, y), key=term_key)
        return jax.tree.reduce(jnp.add, terms), terms
