"""What a step minimizes: the objective, and the model's priors."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from .. import priors
from ..protocol import Place, SelfStepping, as_model
from .packing import Packed, unpacked

History = dict[str, Array]


class Goal(eqx.Module):
    """Its numbers are arrays, so that others compile nothing."""

    objective: Callable[..., Any]
    rows: Any
    steps: Any

    @classmethod
    def of(cls, objective: Any, model: Any, rows: int | None, steps: int | None = None) -> Self:
        told = as_model(model)._num_data
        if told is not None and rows is not None and told < rows:
            raise ValueError(f"The model has num_data={told}, for {rows} rows. Leave num_data out.")
        rows = rows if told is None else told
        if rows is None and priors.with_priors(model):
            raise ValueError(
                "Priors are weighed against the number of rows, which an iterable does not tell. "
                "Pass arrays, which may be memory-mapped, or give a VariationalGP num_data=."
            )
        return cls(objective, *(None if x is None else np.array(x, float) for x in (rows, steps)))

    def __call__(
        self, model: Any, batch: Any, step: Array, key: PRNGKeyArray
    ) -> tuple[Array, tuple[History, list[Array]]]:
        """The value, its terms, and the next values of the arrays that the objective owns."""
        if isinstance(self.objective, SelfStepping):
            place = Place(step, self.steps, self.rows)
            value, terms, stepped = self.objective._stepped(model, batch, place)
        else:
            (value, terms), stepped = evaluate(self.objective, model, batch, key), []
        if priors.with_priors(model):
            prior = -priors.log_density(model) / self.rows
            value, terms = value + prior, terms | {"prior": terms.get("prior", 0) + prior}
        return value, (terms | {"objective": value}, stepped)

    def owned(self, params: PyTree) -> list[Array]:
        objective = self.objective
        return objective._owned(unpacked(params)) if isinstance(objective, SelfStepping) else []

    def with_owned(self, params: PyTree, arrays: list[Array]) -> PyTree:
        if not self.owned(params):
            return params
        changed = eqx.tree_at(self.owned, unpacked(params), arrays)
        return Packed.of(changed) if isinstance(params, Packed) else changed


def evaluate(
    objective: Callable[..., Any], model: Any, batch: Any, key: PRNGKeyArray | None
) -> tuple[Array, History]:
    """The objective's value and terms, whether it returns both or only the value."""
    result = objective(model, batch, key=key)
    value, terms = result if isinstance(result, tuple) else (result, {})
    return value, {"loss": value, **terms, "objective": value}
