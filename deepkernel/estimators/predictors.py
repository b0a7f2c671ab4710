"""A blend with calibrated uncertainty, in the units and labels of its data."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from ..models import Predictor


class BlendRegressor(Predictor):
    """What `DeepRKHMRegressor` fits and `dk.load` gives back."""

    variance_weights: Float[np.ndarray, "k terms"] = eqx.field(kw_only=True)
    reach: np.ndarray = eqx.field(kw_only=True)  # the distance to the data that was calibrated

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The targets, and with `return_std` also the standard deviation of their errors."""
        return self._in_blocks(lambda inputs: self._moments(inputs, return_std), X)

    def _moments(self, inputs: np.ndarray, return_std: bool) -> Any:
        assert self.targets is not None
        mean, estimates = self.model.estimate(inputs)
        if not return_std:
            return self.targets.invert(mean)
        variance = (estimates.variances * self.variance_weights).sum(axis=-1)
        # Beyond the held-out rows, errors grow as a smooth function's do, up to the targets' own.
        growth = np.maximum(estimates.distances[:, :1] / self.reach, 1) ** 4
        variance = np.minimum(variance * growth, np.maximum(variance, 1))
        mean = self.targets.invert(mean)
        return mean, np.sqrt(variance).reshape(mean.shape) * self.targets.scale


class BlendClassifier(Predictor):
    """What `DeepRKHMClassifier` fits and `dk.load` gives back."""

    biases: Float[np.ndarray, " classes"] = eqx.field(kw_only=True)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "n classes"]:
        """The probabilities, in the order of `labels`."""
        return self._in_blocks(self._probabilities, X)

    def predict(self, X: Any) -> np.ndarray:
        labels = np.asarray(self.labels)
        return self._in_blocks(lambda inputs: labels[self._probabilities(inputs).argmax(axis=1)], X)

    def _probabilities(self, inputs: np.ndarray) -> np.ndarray:
        logits = self.model.estimate(inputs)[0] + self.biases
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
