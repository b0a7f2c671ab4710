"""A blend with calibrated uncertainty, in the units and labels of its data."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy import special

from .. import chunks
from ..models import Predictor
from .blend import Estimates
from .encoding import Encoding


class TablePredictor(Predictor):
    """It takes rows as its training table had them. Without an `encoding`, they are numbers."""

    encoding: Encoding | None = eqx.field(kw_only=True)

    @property
    def readings(self) -> list[str]:
        """How each column is read, in words."""
        if self.encoding is None or self.encoding.projection is not None:
            count = (
                self.inputs.offset.size if self.encoding is None else self.encoding.given_columns
            )
            return ["numbers"] * count
        return [column.reading for column in self.encoding.columns]

    def scaled(self, X: Any) -> np.ndarray:
        return self._in_blocks(lambda inputs: inputs, X)

    def _in_blocks(self, function: Callable[[np.ndarray], Any], X: Any) -> Any:
        if (encoding := self.encoding) is None:
            return super()._in_blocks(function, X)
        return chunks.in_chunks(
            lambda rows: function(self.inputs.apply(encoding.features(rows))),
            encoding.table(X, self.columns),
            self._block_rows,
        )


class Spread(eqx.Module):
    """How errors were spread on held-out rows, in standard deviations."""

    scores: Float[np.ndarray, "levels k"]  # at evenly spaced quantiles of the normal law
    reach: float  # the outermost of those
    floor: Float[np.ndarray, " k"]  # 0 for a target that was never negative, and else −∞
    least: Float[np.ndarray, " k"]  # the least standardized target
    gap_variances: Float[np.ndarray, " columns"]  # what a gap adds where training had none

    def quantiles(self, normal: np.ndarray) -> Float[np.ndarray, "k levels"]:
        """At these quantiles of the normal law. Past the held-out rows, tails are exponential."""
        grid = np.linspace(-self.reach, self.reach, len(self.scores))
        inside = np.array([np.interp(normal, grid, scores) for scores in self.scores.T])
        middle = self.scores[len(grid) // 2][:, None]
        beyond = special.log_ndtr(-np.abs(normal)) / special.log_ndtr(-self.reach)
        return middle + (inside - middle) * np.maximum(beyond, 1)


def variance_terms(mean: np.ndarray, estimates: Estimates, least: np.ndarray) -> np.ndarray:
    """Skewed targets are noisier where they are larger."""
    return np.dstack([estimates.variances, np.maximum(mean - least, 0) ** 2])


class BlendRegressor(TablePredictor):
    """What `DeepRKHMRegressor` fits and `dk.load` gives back."""

    variance_weights: Float[np.ndarray, "k terms"] = eqx.field(kw_only=True)
    reach: np.ndarray = eqx.field(kw_only=True)  # the distance to the data that was calibrated
    spread: Spread | None = eqx.field(kw_only=True)  # without it, errors are normal

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The targets, and with `return_std` also the standard deviation of their errors."""
        if self.encoding is not None:
            X = self.encoding.table(X, self.columns)  # once for both passes
        moments = self._in_blocks(lambda inputs: self._moments(inputs, return_std), X)
        if not return_std or (spread := self.spread) is None or (encoding := self.encoding) is None:
            return moments
        assert self.targets is not None
        added = chunks.in_chunks(
            lambda rows: np.isnan(encoding.codes(rows)) @ spread.gap_variances,
            X,
            self._block_rows,
        )
        return moments[0], np.hypot(moments[1], np.multiply.outer(added**0.5, self.targets.scale))

    def predict_quantiles(self, X: Any, quantiles: Any) -> np.ndarray:
        """The targets' quantiles, for a list of levels along a last axis."""
        levels = np.asarray(quantiles, float)
        if levels.ndim > 1 or not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"quantiles must be numbers between 0 and 1; got {quantiles!r}.")
        (mean, std), scores = self.predict(X, return_std=True), special.ndtri(levels.ravel())
        floor = -np.inf
        if self.spread is not None:
            scores = self.spread.quantiles(scores).reshape(*mean.shape[1:], -1)
            floor = self.spread.floor.reshape(*mean.shape[1:], 1)
        values = np.maximum(mean[..., None] + std[..., None] * scores, floor)
        return values.reshape(*mean.shape, *levels.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds. A target is as likely to fall below as above them."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must lie between 0 and 1, such as 0.9; got {coverage}.")
        bounds = self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])
        return bounds[..., 0], bounds[..., 1]

    def _moments(self, inputs: np.ndarray, return_std: bool) -> Any:
        assert self.targets is not None
        mean, estimates = self.model.estimate(inputs)
        answer = self.targets.invert(mean)
        if self.spread is not None:
            answer = np.maximum(answer, self.spread.floor)
        if not return_std:
            return answer
        terms = estimates.variances
        if self.spread is not None:
            terms = variance_terms(mean, estimates, self.spread.least)
        variance = (terms * self.variance_weights).sum(axis=-1)
        # Beyond the held-out rows, errors grow as a smooth function's do, up to the targets' own.
        growth = np.maximum(estimates.distances[:, :1] / self.reach, 1) ** 4
        variance = np.minimum(variance * growth, np.maximum(variance, 1))
        return answer, np.sqrt(variance).reshape(answer.shape) * self.targets.scale


class BlendClassifier(TablePredictor):
    """What `DeepRKHMClassifier` fits and `dk.load` gives back."""

    biases: Float[np.ndarray, " classes"] = eqx.field(kw_only=True)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "n classes"]:
        """The probabilities, in the order of `labels`."""
        return self._in_blocks(self._probabilities, X)

    def predict(self, X: Any) -> np.ndarray:
        labels = np.asarray(self.labels)
        return self._in_blocks(lambda inputs: labels[self._probabilities(inputs).argmax(axis=1)], X)

    def _probabilities(self, inputs: np.ndarray) -> np.ndarray:
        return special.softmax(self.model.estimate(inputs)[0] + self.biases, axis=1)
