"""The structure in a file of any earlier format, as this version would have written it."""

from collections.abc import Callable
from typing import Any

from .tags import BY_NAME

FORMAT_VERSION = 2

Node = dict[str, Any]


def migrated(description: Any, version: int) -> Any:
    steps = [_STEPS[earlier] for earlier in range(version, FORMAT_VERSION)]

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        for step in [*steps, _with_added_fields]:
            node = step(node)
        return {key: parts(value) for key, value in node.items()}

    def parts(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(part) for name, part in value.items()}
        return list(map(visit, value)) if isinstance(value, list) else value

    return visit(description)


def _with_added_fields(node: Node) -> Node:
    if node.get("type") not in BY_NAME:
        return node
    return {**node, "fields": {**BY_NAME[node["type"]].added, **node["fields"]}}


def _from_1(node: Node) -> Node:
    """Format 1 named every class of the library, and no key's generator."""
    if node.get("type") in ("State", "Hermitian", "GramOperator"):
        return {"foreign": node["type"], "fields": node["fields"]}
    generators = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
    if node.get("dtype") in generators:
        return {**node, "generator": generators[node["dtype"]]}
    return node


_STEPS: dict[int, Callable[[Node], Node]] = {1: _from_1}
