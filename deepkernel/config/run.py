"""A whole run."""

from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..perron_frobenius import DEFAULT_RIDGE
from .data import DataConfig
from .model import ModelConfig
from .section import Section
from .training import ObjectiveConfig, RegressionLoss, TrainingConfig


class ReportConfig(Section):
    metric: RegressionLoss = "mse"
    gap_at: list[PositiveFloat] = []
    pf_samples: PositiveInt = 200
    pf_ridge: NonNegativeFloat = DEFAULT_RIDGE


class RunConfig(Section):
    data: DataConfig
    model: ModelConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    training: TrainingConfig = TrainingConfig()
    report: ReportConfig = ReportConfig()
    seed: NonNegativeInt = 0
    seeds: PositiveInt = 1
    variants: dict[str, dict[str, object]] = {}

    @model_validator(mode="after")
    def _check_regularizers(self) -> Self:
        if self.model.type == "convnet" and any(
            t.weight for t in self.objective.regularizers.values()
        ):
            raise ValueError("objective.regularizers need kernel layers; set their weights to 0")
        return self
