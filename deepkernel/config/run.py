"""A whole run."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from ..perron_frobenius import DEFAULT_RIDGE
from .data import DataConfig
from .model import ModelConfig
from .section import Section
from .training import ObjectiveConfig, RegressionLoss, TrainingConfig


class ReportConfig(Section):
    metric: RegressionLoss = "mse"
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
