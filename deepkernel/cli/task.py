"""A dataset as a model sees it: shaped, scaled, and with encoded labels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .. import datasets, losses
from ..models import Predictor, Scaler
from ..programs import Program
from .config import RunConfig


@dataclass(frozen=True)
class Task:
    data: datasets.Dataset
    validation: tuple[np.ndarray, np.ndarray] | None
    inputs: Scaler
    targets: Scaler | None
    labels: np.ndarray | None

    @classmethod
    def load(cls, config: RunConfig, seed: int) -> Self:
        data, validation = config.data.load(seed), None
        if (fraction := config.training.validation_fraction) is not None:
            kind = data.is_classification
            held = datasets.split(
                data.X_train, data.y_train, fraction, is_classification=kind, seed=seed
            )
            data = replace(data, X_train=held.X_train, y_train=held.y_train)
            validation = held.X_test, held.y_test
        X = data.X_train
        shape = tuple(config.data.shape or X.shape[1:])
        if math.prod(shape) != X[0].size:
            raise ValueError(f"data.shape is {list(shape)}, but a sample has {X[0].size} numbers.")
        inputs = Scaler.from_data(X, config.data.scale_inputs, shape)
        if data.is_classification:
            return cls(data, validation, inputs, None, np.unique(data.y_train))
        targets = Scaler.from_data(data.y_train, config.data.scale_targets)
        return cls(data, validation, inputs, targets, None)

    @property
    def output_size(self) -> int:
        return self.data.y_train[0].size if self.labels is None else len(self.labels)

    @property
    def description(self) -> str:
        """What was read, for a user to check."""
        data = self.data
        text = f"{len(data.y_train):,} training and {len(data.y_test):,} test rows"
        for name, values in (("features", data.columns), ("classes", self.labels)):
            text += "" if values is None else f"; {name} {', '.join(map(str, values)):.200}"
        return text

    def encoded(self, X: np.ndarray, y: np.ndarray, model: Any) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets for `model`. Classes become one-hot rows, which every loss takes."""
        X = self.inputs.apply(X)
        shape = eqx.filter_eval_shape(model, jnp.asarray(X[0])).shape
        if math.prod(shape) != self.output_size or (self.labels is not None and len(shape) != 1):
            raise ValueError(
                f"The model's output has shape {shape}, but the data needs {self.output_size} "
                f'numbers. End model.layers in {{ type = "diagonal", dim = {self.output_size} }}, '
                f"or add a [model.head]. The data has {self.description}."
            )
        if self.targets is not None:
            return X, self.targets.apply(y).reshape(len(y), *shape)
        return X, np.equal.outer(y, np.asarray(self.labels)).astype(float)

    def predictor(self, model: Any) -> Predictor:
        labels = None if self.labels is None else tuple(self.labels.tolist())
        return Predictor(model, self.inputs, self.targets, labels, self.data.columns)

    def sampled(self, rows: int) -> Self:
        """With at most so many training rows and as many test rows, the same ones at each call."""
        data = self.data
        train, test = (
            np.sort(np.random.default_rng(0).permutation(len(y))[:rows])
            for y in (data.y_train, data.y_test)
        )
        data = replace(data, X_train=data.X_train[train], y_train=data.y_train[train])
        return replace(self, data=replace(data, X_test=data.X_test[test], y_test=data.y_test[test]))

    def scores(self, model: Any, metric: str) -> dict[str, float]:
        """Accuracy, or RMSE and `metric`, on the training and test rows, in the data's units."""
        data, scores = self.data, {}
        for part, X, y in (
            ("train", data.X_train, data.y_train),
            ("test", data.X_test, data.y_test),
        ):
            predictions = self.predictor(model).predict(X)
            if data.is_classification:
                scores[f"{part}_accuracy"] = float(np.mean(predictions == y))
                scores[f"{part}_error"] = 1 - scores[f"{part}_accuracy"]
            else:
                residuals = predictions - y  # in float64, where a large offset costs no digits
                scores[f"{part}_rmse"] = float(np.sqrt(np.mean(np.abs(residuals) ** 2)))
                loss = Program(getattr(losses, metric))
                scores[f"{part}_error"] = float(loss(residuals, np.zeros_like(residuals)))
        return {**scores, "gap": scores["test_error"] - scores["train_error"]}
