"""A model as JSON plus named arrays, and back.

Only the classes in the table of tags are ever instantiated from a description. Anything else is
described so that it can be compared with a template.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .tags import BY_CLASS, BY_NAME
from .tensors import ModelFileError, entry_of

_PACKAGE = __name__.partition(".")[0] + "."


def is_array(leaf: Any) -> bool:
    return (eqx.is_array(leaf) or isinstance(leaf, np.generic)) and not isinstance(leaf, str)


def describe(model: Any) -> tuple[Any, dict[str, Any]]:
    """The structure of `model`, and its arrays by the path that leads to each."""
    arrays: dict[str, Any] = {}

    def visit(node: Any, path: str) -> Any:
        def parts(items: Any) -> dict[str, Any]:
            return {name: visit(part, f"{path}.{name}".lstrip(".")) for name, part in items}

        if is_array(node):
            while path in arrays or path == "__metadata__":  # a dict's keys can be anything
                path += "'"
            arrays[path] = node
            return entry_of(node, path)
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if type(node) in (tuple, list):
            return {type(node).__name__: list(parts(enumerate(node)).values())}
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {"dict": parts(sorted(node.items()))}
        if isinstance(node, eqx.Module):
            fields = [(f.name, getattr(node, f.name)) for f in dataclasses.fields(node)]
            if type(node) in BY_CLASS or type(node).__module__.startswith(_PACKAGE):
                # Underscores mark what is private to the code, which is no concern of the format.
                fields = [(name.lstrip("_"), value) for name, value in fields]
            if type(node) in BY_CLASS:
                return {"type": BY_CLASS[type(node)].name, "fields": parts(fields)}
            return {"foreign": type(node).__qualname__, "fields": parts(fields)}
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if children and children[0][1] is not node:
            items = [(jax.tree_util.keystr(key, simple=True), child) for key, child in children]
            return {"foreign": type(node).__qualname__, "fields": parts(items)}
        if isinstance(node, functools.partial):
            items = [("function", node.func), ("args", node.args), ("keywords", node.keywords)]
            return {"foreign": "partial", "fields": parts(items)}
        return {"foreign": _name(node)}

    return visit(model, ""), arrays


def _name(leaf: Any) -> str:
    text = getattr(leaf, "__qualname__", None) or getattr(leaf, "__name__", None) or repr(leaf)
    return type(leaf).__qualname__ if " at 0x" in text else text


def rebuild(description: Any, read: Callable[[dict[str, Any]], Any], path: str = "model") -> Any:
    """The model that `description` describes, where `read` fetches an array."""
    match description:
        case {"array": _}:
            return read(description)
        case {"tuple": items} | {"list": items}:
            parts = [rebuild(item, read, f"{path}[{index}]") for index, item in enumerate(items)]
            return tuple(parts) if "tuple" in description else parts
        case {"dict": items}:
            return {key: rebuild(item, read, f"{path}[{key!r}]") for key, item in items.items()}
        case {"type": name, "fields": fields} if name in BY_NAME:
            cls = BY_NAME[name].cls
            attributes = {f.name.lstrip("_"): f.name for f in dataclasses.fields(cls)}
            if set(attributes) != set(fields):
                raise ModelFileError(f"{path} does not have the fields of a {name}.")
            module = object.__new__(cls)  # as in unflattening a pytree, no constructor runs
            for field, attribute in attributes.items():
                object.__setattr__(
                    module, attribute, rebuild(fields[field], read, f"{path}.{field}")
                )
            return module
        case {"foreign": name}:
            raise ModelFileError(
                f"{path} is a {name}, which is not built in, and loading runs no code. Build a "
                "model of the same structure and pass it as load(path, like=model)."
            )
        case dict() | list():
            raise ModelFileError(f"{path} is of a kind that this version of deepkernel lacks.")
        case _:
            return description


def first_difference(saved: Any, template: Any, path: str = "model") -> str | None:
    """Where two descriptions first differ, in words."""
    pairs: list[tuple[str, Any, Any]]
    saved, template = map(_without_storage, (saved, template))
    if isinstance(saved, dict) and isinstance(template, dict) and saved.keys() == template.keys():
        wrappers = ("fields", "tuple", "list", "dict", "type", "foreign")
        pairs = [
            (path if key in wrappers else f"{path}.{key}", saved[key], template[key])
            for key in saved
        ]
    elif isinstance(saved, list) and isinstance(template, list) and not path.endswith(".shape"):
        if len(saved) != len(template):
            return (
                f"{path} has {len(saved)} entries in the file and {len(template)} in the template"
            )
        pairs = [
            (f"{path}[{i}]", *pair) for i, pair in enumerate(zip(saved, template, strict=True))
        ]
    elif saved == template:
        return None
    else:
        return f"{path} is {saved!r:.80} in the file and {template!r:.80} in the template"
    differences = (first_difference(left, right, where) for where, left, right in pairs)
    return next(filter(None, differences), None)


def _without_storage(node: Any) -> Any:
    if not (isinstance(node, dict) and "array" in node and "host" in node):
        return node
    return {key: value for key, value in node.items() if key not in ("host", "widened")}


def entries(description: Any) -> dict[str, dict[str, Any]]:
    """What `description` says of each array, by name."""
    match description:
        case {"array": name}:
            return {name: description}
        case {"tuple": parts} | {"list": parts}:
            return {name: entry for part in parts for name, entry in entries(part).items()}
        case {"dict": parts} | {"fields": parts}:
            return entries({"list": parts.values()})
    return {}
