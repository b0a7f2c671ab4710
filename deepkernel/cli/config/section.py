"""What every table of a config has in common. Keys and defaults come from the library's own
signatures, so that nothing is described twice.
"""

import functools
import inspect
import operator
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, model_validator

# What a config may give for an argument with each annotation.
_CHECKED: dict[Any, Any] = {
    int: PositiveInt,
    int | None: Annotated[int | None, Field(gt=0)],
    float: NonNegativeFloat,
    Sequence[int]: Annotated[list[PositiveInt], Field(min_length=1)],
    Any: float | list[float] | None,
}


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

    def arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The keys that have a value, and that `function` takes."""
        parameters = inspect.signature(function).parameters
        return {key: value for key, value in self if value is not None and key in parameters}


class Part(Section):
    """A table that names a class of the library by its `type`."""

    constructor: ClassVar[Any]

    def build(self, *_: Any, **changes: Any) -> Any:
        return self.constructor(**self.arguments(self.constructor.__init__) | changes)


class CheckedPart(Part):
    """The constructor checks the values, and Pydantic adds where they stand."""

    @model_validator(mode="after")
    def _builds(self) -> Self:
        try:
            self.build()
        except TypeError as error:
            raise ValueError(str(error)) from error
        return self


def keys_of(
    function: Callable[..., Any], only: str = "", *, base: Any = Section, **kinds: Any
) -> Any:
    """A table with the arguments of `function`, or those named in `only`.

    `kinds` replace annotations, a pair also the default, and None leaves an argument out.
    """
    hints, fields = typing.get_type_hints(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind = kinds.get(name, _CHECKED.get(hints.get(name), hints.get(name)))
        if kind is not None and (not only or name in only.split()):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = kind if isinstance(kind, tuple) else (kind, default)
    return pydantic.create_model("Keys", __base__=base, **fields)


def part(cls: type, base: Any = Part, tag: str = "", **kinds: Any) -> Any:
    """The table for a class. Its `type` is the class's name in snake case."""
    tag = tag or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
    keys = keys_of(cls.__init__, base=base, **kinds)
    only_tag: Any = Literal[tag]
    table: Any = pydantic.create_model(cls.__name__, __base__=keys, type=(only_tag, ...))
    table.constructor = cls
    return table


def one_of(tables: Iterable[Any]) -> Any:
    return Annotated[functools.reduce(operator.or_, tables), Field(discriminator="type")]


def classes_in(module: Any) -> list[Any]:
    public = (getattr(module, name) for name in module.__all__)
    return [cls for cls in public if inspect.isclass(cls) and not inspect.isabstract(cls)]
