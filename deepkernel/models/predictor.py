"""A trained model together with the scaling and labels of its data."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from .. import chunks
from ..checks import require_no_dates, require_type
from ..protocol import Finished, expanded
from .scaling import Scaler


class Predictor(Finished):
    """`model`, taking inputs and giving targets or labels as they stand in the data."""

    model: Any
    inputs: Scaler
    targets: Scaler | None = None
    labels: tuple[Any, ...] | None = eqx.field(static=True, default=None)
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        for label in self.labels or ():
            require_type(label, str | int | float, "A label", "text or a number")

    def scaled(self, X: Any) -> np.ndarray:
        """The inputs for `model`. A data frame's columns are matched by name."""
        return self.inputs.apply(self._by_position(X))

    def predict(self, X: Any) -> np.ndarray:
        model = self.model if isinstance(self.model, Finished) else expanded(self.model)

        def answers(inputs: np.ndarray) -> np.ndarray:
            outputs = np.asarray(model.predict(inputs))
            if self.labels is not None:
                return np.asarray(self.labels)[outputs.argmax(axis=-1)]
            return outputs if self.targets is None else self.targets.invert(outputs)

        return self._in_blocks(answers, X)

    def _by_position(self, X: Any) -> Any:
        if self.columns is None or not hasattr(X, "columns"):
            return X
        if absent := [name for name in self.columns if name not in X.columns]:
            raise ValueError(f"X has no column {absent[0]!r}. The model takes {self.columns}.")
        X = X[list(self.columns)]
        require_no_dates(X, "X")
        return np.asarray(X, float)

    def _in_blocks(self, function: Callable[[np.ndarray], Any], X: Any) -> Any:
        """`function` of the scaled rows, in memory that beyond its results does not grow."""
        X = self.inputs.checked(self._by_position(X))
        return chunks.in_chunks(lambda rows: function(self.inputs.apply(rows)), X, self._block_rows)

    @property
    def _block_rows(self) -> int:
        outputs = len(self.labels or ()) if self.targets is None else self.targets.offset.size
        return chunks.host_rows(max(outputs, self.inputs.offset.size // 16))
