"""How a model looks: its parts with their values, as text or as a table."""

import dataclasses
import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import paramax
import wadler_lindig as wl

from .checks import is_traced

_MOST_VALUES = 8  # in an array that is shown whole
_FORMATS: Any = {"all": str, "float_kind": "{:.4g}".format, "complex_kind": "{:.4g}".format}
_HEADINGS = "Part", "Kind", "Shape", "Value", "Trains", "Numbers"


class Printable(eqx.Module):
    """Prints each parameter's value, under the name that reads it."""

    def __pdoc__(self, **options: Any) -> wl.AbstractDoc:
        fields = [(name, _shown(value)) for name, value in _fields(self) if value is not None]
        return wl.bracketed(
            begin=wl.TextDoc(f"{type(self).__name__}("),
            docs=wl.named_objs(fields, **options),
            sep=wl.comma,
            end=wl.TextDoc(")"),
            indent=options["indent"],
        )


class Row(NamedTuple):
    part: str
    kind: str = ""
    shape: str = ""
    value: str = ""
    trains: str = ""
    numbers: int = 0  # that train


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table, which prints as text and shows as HTML in a notebook.

    Attributes:
        rows: One for each part and each array, in the order of the model's fields.
        trainable, frozen: How many numbers train, and how many do not.
    """

    rows: tuple[Row, ...]
    trainable: int
    frozen: int

    def __repr__(self) -> str:
        table = [_HEADINGS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, tuple("-" * width for width in widths))
        lines = (
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]).rstrip()
            for row in table
        )
        return "\n".join([*lines, self._totals()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            opening = f'<{tag} style="text-align: left; white-space: pre">'
            return f"<tr>{''.join(f'{opening}{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        lines = [line("th", _HEADINGS), *(line("td", row) for row in self._cells())]
        return f"<table>{''.join(lines)}</table><p>{self._totals()}</p>"

    def _cells(self) -> list[tuple[str, ...]]:
        return [(*row[:-1], f"{row.numbers:,}" if row.numbers else "") for row in self.rows]

    def _totals(self) -> str:
        return f"{self.trainable:,} numbers train, and {self.frozen:,} do not."


def summary(model: Any) -> Summary:
    """A table of a model's parts: their shapes, hyperparameters and sizes, and what is frozen."""
    model = getattr(model, "model_", model)
    if not jax.tree.leaves(eqx.filter(model, eqx.is_array)):
        raise TypeError(
            f"A {type(model).__name__} holds no arrays. Pass a model, a kernel, a FitResult's "
            "model, or an estimator that has been fitted."
        )
    rows = tuple(_rows("model", model, "", trains=True))
    total = sum(_size(leaf) for leaf in jax.tree.leaves(model, is_leaf=_is_wrapper))
    return Summary(rows, rows[0].numbers, total - rows[0].numbers)


def _rows(name: str, node: Any, indent: str, trains: bool) -> Iterator[Row]:
    if _is_parameter(node):
        value, trains = _value(node), trains and _trains(node)
        text = "" if value is None else _text(value, brief=True) + _belief(node)
        shape = "" if value is None else str(value.shape)
        yield Row(indent + name, "", shape, text, "yes" if trains else "no", trains * _size(node))
        return
    trains = trains and getattr(node, "_trains", True)
    parts = [(key, part) for key, part in _fields(node) if _has_arrays(part)]
    inner = [list(_rows(key, part, indent + "  ", trains)) for key, part in parts]
    kind = type(node).__name__ if dataclasses.is_dataclass(node) else ""
    yield Row(indent + name, kind, numbers=sum(rows[0].numbers for rows in inner))
    yield from (row for rows in inner for row in rows)


def _fields(node: Any) -> list[tuple[str, Any]]:
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node) if field.repr]
        return [(name.lstrip("_"), getattr(node, name, None)) for name in names]
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in children]


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, paramax.AbstractUnwrappable)


def _is_parameter(node: Any) -> bool:
    return _is_wrapper(node) or eqx.is_array(node)


def _has_arrays(node: Any) -> bool:
    return any(map(eqx.is_array, jax.tree.leaves(node)))


def _trains(parameter: Any) -> bool:
    leaves = jax.tree.leaves(parameter, is_leaf=lambda x: isinstance(x, paramax.NonTrainable))
    return any(map(eqx.is_inexact_array, leaves))


def _size(leaf: Any) -> int:
    """A parameter counts its value's entries, whatever it stores."""
    if not _is_wrapper(leaf) or not _is_whole(leaf):
        return sum(x.size for x in jax.tree.leaves(leaf) if eqx.is_array(x))
    return sum(x.size for x in jax.tree.leaves(eqx.filter_eval_shape(paramax.unwrap, leaf)))


def _is_whole(parameter: Any) -> bool:
    """Not a part of one, as `partition` leaves it, nor a mask in its shape."""
    leaves = jax.tree.leaves(parameter, is_leaf=lambda leaf: leaf is None)
    return not _is_wrapper(parameter) or all(map(eqx.is_inexact_array, leaves))


def _value(parameter: Any) -> np.ndarray | None:
    """None unless it is known, and holds numbers."""
    leaves = jax.tree.leaves(parameter)
    are_numbers = all(
        getattr(x.dtype, "kind", "") in tuple("biufc") for x in leaves if eqx.is_array(x)
    )
    if is_traced(leaves) or not _is_whole(parameter) or not are_numbers:
        return None
    value = paramax.unwrap(parameter) if _is_wrapper(parameter) else parameter
    return np.asarray(value) if eqx.is_array(value) else None


def _text(value: np.ndarray, brief: bool = False) -> str:
    if value.size <= _MOST_VALUES:
        text = np.array2string(value, separator=", ", formatter=_FORMATS)
        return " ".join(text.split())
    if not brief:
        return f"{value.dtype}{list(value.shape)}"
    values = np.abs(value) if np.iscomplexobj(value) else value
    return f"{values.min():.3g} to {values.max():.3g}" + " in modulus" * np.iscomplexobj(value)


def _shown(node: Any) -> Any:
    if not _is_parameter(node) or (value := _value(node)) is None:
        return node
    is_frozen = _is_wrapper(node) and not _trains(node)
    return wl.TextDoc((f"frozen({_text(value)})" if is_frozen else _text(value)) + _belief(node))


def _belief(parameter: Any) -> str:
    prior = getattr(parameter, "prior", None)
    return "" if prior is None else " ~ " + " ".join(repr(paramax.unwrap(prior)).split())
