"""A file of any earlier format, as this version would have written it."""

from typing import Any

import numpy as np

from .tags import TAGS

FORMAT_VERSION = 3

Node = dict[str, Any]
Tensors = dict[str, np.ndarray]


def migrated(description: Any, tensors: Tensors, version: int) -> Any:
    """The description. A step may change `tensors`, and an array keeps its name when it moves."""

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        for step in _STEPS[version - 1 :]:
            node = step(node, tensors)
        if node.get("type") in TAGS:
            node = {**node, "fields": {**TAGS[node["type"]].added, **node["fields"]}}
        return {key: parts(value) for key, value in node.items()}

    def parts(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(part) for name, part in value.items()}
        return list(map(visit, value)) if isinstance(value, list) else value

    return visit(description)


def _from_1(node: Node, _: Tensors) -> Node:
    """Format 1 named every class of the library, and no key's generator."""
    if node.get("type") == "State":
        return {"foreign": node["type"], "fields": node["fields"]}
    generators = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
    if node.get("dtype") in generators:
        return {**node, "generator": generators[node["dtype"]]}
    return node


def _from_2(node: Node, tensors: Tensors) -> Node:
    """Format 2 held the text of errors, and the solvers' own arrays."""
    if (tag := node.get("type")) not in (
        "Positive",
        "Unset",
        "ClassifierPosterior",
        "Expansion",
        "Posterior",
    ):
        return node
    fields = {
        name: part for name, part in node["fields"].items() if name not in ("name", "factors")
    }
    if "prior" in fields:
        prior = fields.pop("prior")["fields"]
        parts = {"kernel": prior["kernel"], "a": prior["a"], "algebra": None}
        fields["kernel"] = {"type": "Separable", "fields": parts} if prior["a"] else prior["kernel"]
    if "system" in fields:
        system = fields.pop("system")["fields"]
        fields |= {"noise": system["noise"], "moment": fields["basis"] and _moment(system, tensors)}
    return {"type": tag, "fields": fields}


def _moment(system: Node, tensors: Tensors) -> Node:
    if "gram" in system:
        return system["gram"]
    entry, noise = system["matrix"], tensors[system["noise"]["array"]]
    tensors[entry["array"]] = matrix = tensors[entry["array"]].copy()
    real = matrix[..., 0] if entry["dtype"].startswith("complex") else matrix
    real -= noise[..., None, None] * np.eye(real.shape[-1], dtype=real.dtype)
    return entry


_STEPS = [_from_1, _from_2]
