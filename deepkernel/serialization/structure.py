"""A model as JSON plus named arrays, and back.

Only the classes in the table of tags are ever instantiated from a description. Anything else is
described so that it can be compared with a template.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .tags import TAGS, tag_names
from .tensors import ModelFileError, entry_of

_PACKAGE = __name__.partition(".")[0] + "."


def is_array(leaf: Any) -> bool:
    return (eqx.is_array(leaf) or isinstance(leaf, np.generic)) and not isinstance(leaf, str)


def describe(model: Any, *, whole: bool = False) -> tuple[Any, dict[str, Any]]:
    """The structure of `model`, and its arrays by the path that leads to each.

    Unless it is to be `whole`, it lacks the fields that can be computed again.
    """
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
            tag = tag_names().get(type(node))
            if tag or type(node).__module__.startswith(_PACKAGE):
                # Underscores mark what is private to the code, which is no concern of the format.
                fields = [(name.lstrip("_"), value) for name, value in fields]
            if tag:
                kept = (field for field in fields if whole or field[0] not in TAGS[tag].computed)
                return {"type": tag, "fields": parts(kept)}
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
        case {"type": name, "fields": fields} if name in TAGS:
            cls, fields = TAGS[name].cls, fields | dict.fromkeys(TAGS[name].computed)
            attributes = {f.name.lstrip("_"): f.name for f in dataclasses.fields(cls)}
            if set(attributes) != set(fields):
                raise ModelFileError(f"{path} does not have the fields of a {name}.")
            module = object.__new__(cls)  # as in unflattening a pytree, no constructor runs
            for field, attribute in attributes.items():
                vars(module)[attribute] = rebuild(fields[field], read, f"{path}.{field}")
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


def filled(like: Any, arrays: Mapping[str, Any], *, whole: bool = False) -> Any:
    """`like` with other arrays, by the names that `describe` gives to its own."""
    # One object may stand in several places of a template, so give each place its own.
    marked = jax.tree.map(lambda leaf: np.zeros(0) if is_array(leaf) else leaf, like)
    markers = describe(marked, whole=whole)[1]
    found = {id(marker): arrays[name] for name, marker in markers.items()}
    return jax.tree.map(lambda leaf: found.get(id(leaf), leaf), marked)


def completed(model: Any) -> Any:
    """`model` with the fields that files leave out computed again."""

    def lacks_fields(node: Any) -> bool:
        return type(node) in tag_names() and bool(TAGS[tag_names()[type(node)]].computed)

    def complete(node: Any) -> Any:
        if not lacks_fields(node):
            return node
        inside = jax.tree.map(completed, node, is_leaf=lambda x: x is not node and lacks_fields(x))
        return inside._completed()

    return jax.tree.map(complete, model, is_leaf=lacks_fields)


def matched(saved: Any, template: Any, path: str = "model") -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of each of the template's arrays, and the file's entry for it.

    Raises `Mismatch` where the two descriptions first differ.
    """
    if all(isinstance(node, dict) and {"array", "host"} <= set(node) for node in (saved, template)):
        yield template["array"], {**saved, "host": template["host"]}
        saved, template = (
            {key: node.get(key) for key in ("shape", "dtype", "generator")}
            for node in (saved, template)
        )
    if isinstance(saved, dict) and isinstance(template, dict) and saved.keys() == template.keys():
        for key in saved:
            is_wrapper = key in ("fields", "tuple", "list", "dict", "type", "foreign")
            yield from matched(saved[key], template[key], path if is_wrapper else f"{path}.{key}")
    elif isinstance(saved, list) and isinstance(template, list) and not path.endswith(".shape"):
        if len(saved) != len(template):
            counts = f"{len(saved)} entries in the file and {len(template)} in the template"
            raise Mismatch(f"{path} has {counts}")
        for index, pair in enumerate(zip(saved, template, strict=True)):
            yield from matched(*pair, f"{path}[{index}]")
    elif saved != template:
        raise Mismatch(f"{path} is {saved!r:.80} in the file and {template!r:.80} in the template")


class Mismatch(Exception):
    pass
