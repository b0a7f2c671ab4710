"""A whole run, with its `[objective]`, `[training]` and `[report]` tables."""

from typing import Any, Literal, Self

import optax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ... import losses, regularizers
from ...objective import Objective
from ...training import fit
from ...training.optimizers import CLIP, LEARNING_RATE, warmup_cosine
from ...transfer.norms import DEFAULT_RIDGE
from .data import DataConfig, Fraction
from .model import ModelConfig
from .section import CheckedPart, Section, classes_in, keys_of, one_of, part

_KINDS = {"weight": (NonNegativeFloat, ...), "eta": PositiveFloat}  # no weight suits all runs
_REGULARIZER = one_of(part(cls, CheckedPart, **_KINDS) for cls in classes_in(regularizers))
_RegressionLoss: Any = Literal[tuple(name for name in losses.__all__ if name != "cross_entropy")]


class ObjectiveConfig(Section):
    loss: Literal[tuple(losses.__all__)] | None = None  # pyright: ignore
    regularizers: dict[str, _REGULARIZER] = {}  # pyright: ignore

    def build(self, is_classification: bool) -> Objective:
        loss = self.loss or ("cross_entropy" if is_classification else "mse")
        if loss == "cross_entropy" and not is_classification:
            raise ValueError("objective.loss: cross_entropy needs classes, not a regression.")
        terms = {name: term.build() for name, term in self.regularizers.items() if term.weight}
        return Objective(getattr(losses, loss), terms)


FIT_KEYS = "steps batch_size patience check_every checkpoint_seconds"


class TrainingConfig(keys_of(fit, FIT_KEYS)):
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: PositiveFloat = LEARNING_RATE
    schedule: Literal["warmup_cosine", "constant"] = "warmup_cosine"
    weight_decay: NonNegativeFloat | None = None
    clip: NonNegativeFloat = CLIP
    validation_fraction: Fraction | None = None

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
        step = getattr(optax, self.optimizer)(schedule, **decay)
        return optax.chain(optax.clip_by_global_norm(self.clip), step) if self.clip else step


class ReportConfig(Section):
    metric: _RegressionLoss = "mse"  # pyright: ignore
    gap_at: list[PositiveFloat] = []
    pf_samples: PositiveInt = 200
    pf_ridge: NonNegativeFloat = DEFAULT_RIDGE


class RunConfig(Section):
    data: DataConfig
    model: ModelConfig  # pyright: ignore
    objective: ObjectiveConfig = ObjectiveConfig()
    training: TrainingConfig = TrainingConfig()
    report: ReportConfig = ReportConfig()
    seed: NonNegativeInt = 0
    seeds: PositiveInt = 1
    variants: dict[str, dict[str, object]] = {}

    @model_validator(mode="after")
    def _check_regularizers(self) -> Self:
        is_regularized = any(term.weight for term in self.objective.regularizers.values())
        if self.model.type == "convnet" and is_regularized:
            raise ValueError("objective.regularizers need kernel layers; set their weights to 0")
        return self

    @model_validator(mode="after")
    def _with_safe_scalings(self) -> Self:
        data = self.data
        for key, choices in (
            {} if self.model.type == "convnet" else self.model.safe_scalings()
        ).items():
            if isinstance(scaling := dict(data)[key], str) and scaling not in choices:
                if key in data.model_fields_set:
                    raise ValueError(
                        f'data.{key} = "{scaling}" would break the symmetry of the model, or the '
                        f'form of its outputs. Use "{choices[0]}"'
                    )
                data = data.model_copy(update={key: choices[0]})
        return self.model_copy(update={"data": data})

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True, exclude={"variants"})
