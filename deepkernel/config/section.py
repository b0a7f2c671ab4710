"""What every table of a config has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := [k for k in table if k not in cls.model_fields]):
            raise ValueError(
                f"unknown key {', '.join(map(repr, unknown))}; the valid keys are "
                f"{', '.join(cls.model_fields)}"
            )
        return table

    def arguments(self, *left_out: str) -> dict[str, Any]:
        """The keys that have a value, for a constructor that takes the same names."""
        return {k: v for k, v in self if v is not None and k not in ("type", *left_out)}
