"""The `[objective]` and `[training]` tables."""

from typing import Annotated, Any, Literal, Self

import optax
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from .. import losses, regularizers
from ..objective import Objective
from ..training.driver import warmup_cosine
from .data import Fraction
from .section import Section

RegressionLoss = Literal["mse", "log_mse", "operator_norm", "trace"]


class PerronFrobenius(Section):
    type: Literal["perron_frobenius"]
    weight: NonNegativeFloat
    per_layer: bool | None = None
    bound: PositiveFloat | list[PositiveFloat] | None = None
    ridge: NonNegativeFloat | None = None
    subsample: PositiveInt | None = None

    def build(self) -> Any:
        return regularizers.PerronFrobenius(**self.arguments())


class GramSpectrum(Section):
    type: Literal["gram_spectrum"]
    weight: NonNegativeFloat
    eta: PositiveFloat | None = None
    gram: Literal["block", "scalar"] = "block"
    subsample: PositiveInt | None = None

    def build(self) -> Any:
        return regularizers.GramSpectrum(**self.arguments())


class RKHMNorm(Section):
    type: Literal["rkhm_norm"]
    weight: NonNegativeFloat
    kind: Literal["operator", "trace"] = "operator"
    all_layers: bool = False

    def build(self) -> Any:
        return regularizers.RKHMNorm(**self.arguments())


Regularizer = Annotated[PerronFrobenius | GramSpectrum | RKHMNorm, Field(discriminator="type")]


class ObjectiveConfig(Section):
    loss: Literal[RegressionLoss, "cross_entropy"] | None = None
    regularizers: dict[str, Regularizer] = {}

    def build(self, is_classification: bool) -> Objective:
        loss = self.loss or ("cross_entropy" if is_classification else "mse")
        if loss == "cross_entropy" and not is_classification:
            raise ValueError(
                "objective.loss: cross_entropy needs classes, and this is a regression."
            )
        terms = {name: term.build() for name, term in self.regularizers.items() if term.weight}
        return Objective(getattr(losses, loss), terms)


class TrainingConfig(Section):
    steps: PositiveInt = 1000
    batch_size: PositiveInt | None = None
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: PositiveFloat = 2e-2
    schedule: Literal["warmup_cosine", "constant"] = "warmup_cosine"
    weight_decay: NonNegativeFloat | None = None
    clip: NonNegativeFloat = 1.0
    validation_fraction: Fraction | None = None
    patience: PositiveInt | None = None
    check_every: PositiveInt = 50
    checkpoint_seconds: NonNegativeFloat = 30.0

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.weight_decay is not None and self.optimizer != "adamw":
            raise ValueError('weight_decay needs optimizer = "adamw"')
        if self.patience is not None and self.validation_fraction is None:
            raise ValueError("patience needs validation_fraction")
        return self

    def build_optimizer(self) -> optax.GradientTransformation:
        rate = self.learning_rate
        schedule = rate if self.schedule == "constant" else warmup_cosine(rate, self.steps)
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        optimizer = getattr(optax, self.optimizer)(schedule, **decay)
        return (
            optax.chain(optax.clip_by_global_norm(self.clip), optimizer) if self.clip else optimizer
        )
