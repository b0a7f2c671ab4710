"""From a TOML file to one checked config for each variant."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .run import RunConfig


class ConfigError(ValueError):
    """A config that cannot be run. The message names each wrong key."""


def read_config(path: Path) -> dict[str, RunConfig]:
    """Each variant's config, in the file's order. A file without variants has one, `"default"`."""
    try:
        base = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not valid UTF-8 TOML: {error}") from error
    variants = base.pop("variants", None) or {"default": {}}
    if not isinstance(variants, dict) or not all(
        isinstance(changes, dict) and re.fullmatch(r"[\w-]+", name)
        for name, changes in variants.items()
    ):
        raise ConfigError(
            f"{path}: write each variant as [variants.NAME], in letters, digits, - or _."
        )
    if isinstance(base.get("model"), dict):
        base["model"].setdefault("type", "deep_rkhm")
    configs = {}
    for name, changes in variants.items():
        table = _with_defaults(_merged(base, changes))
        try:
            configs[name] = RunConfig.model_validate(table, context={"folder": path.parent})
        except ValidationError as error:
            problems = dict.fromkeys(_describe(problem, table) for problem in error.errors())
            where = f"{path}, variant {name}" if changes else str(path)
            raise ConfigError("\n  ".join([f"{where}:", *problems])) from error
    return configs


def _merged(base: Any, changes: Any) -> Any:
    """Tables merge key by key, unless their kinds differ. Anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if any(tag in base and changes.get(tag, base[tag]) != base[tag] for tag in ("type", "source")):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def _with_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """Spell out the usual `type`s, and give each layer what `model.every_layer` holds."""
    model = table.get("model")
    if not isinstance(model, dict):
        return table
    model = {"type": "deep_rkhm", **model}
    if isinstance(model.get("layers"), list):
        layers = [_merged(model.get("every_layer", {}), layer) for layer in model["layers"]]
        model["layers"] = [{"type": "expansion", **x} if isinstance(x, dict) else x for x in layers]
    return {**table, "model": model}


def _describe(problem: Any, table: Any) -> str:
    key = ""
    for part in problem["loc"]:  # Pydantic adds the names of union members, which are no keys
        if isinstance(table, list) and isinstance(part, int):
            key, table = f"{key}[{part}]", table[part]
        elif isinstance(table, dict) and part in table:
            key, table = f"{key}.{part}", table[part]
    message, context = problem["msg"].removeprefix("Value error, "), problem.get("ctx", {})
    tag = context.get("discriminator", "").strip("'")
    match problem["type"]:
        case "missing":
            key, message = f"{key}.{problem['loc'][-1]}", "this key is required"
        case "union_tag_invalid":
            key = f"{key}.{tag}"
            message = f"{context['tag']!r} is not one of {context['expected_tags']}"
        case "union_tag_not_found":
            key, message = f"{key}.{tag}", "this key is required"
        case "model_attributes_type" | "model_type":
            message = f"must be a table, as in {{ key = value }}; got {table!r}"
        case _ if not isinstance(table, dict):
            message = f"{message}; got {table!r}"
    return f"{key.lstrip('.') or 'top level'}: {message}"
