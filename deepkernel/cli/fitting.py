"""`deepkernel fit`: an estimator for a table in a file, and a report of how it was read."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from ..cells import readings
from ..datasets.tables import Table
from ..estimators.columns import Categories, column_for
from ..estimators.frames import Cells, Frame

Kind = Literal["regression", "classification"]

_MOST_CLASSES, _ROWS_PER_CLASS = 20, 5  # for whole numbers to be taken for classes


def frame_of(table: Table, names: Sequence[str], categories: Sequence[str] = ()) -> Frame:
    def cells(name: str, values: np.ndarray) -> Cells:
        remedy = f"fit with --categories {name!r}"
        return Cells(
            values, name, name in categories, table.notation, table.where, remedy, readings
        )

    return Frame(list(map(cells, names, table.cells(names))), tuple(names))


@dataclasses.dataclass(frozen=True)
class Roles:
    """What each of a table's columns is for, by its name there."""

    table: Table
    target: str
    weights: str | None
    groups: str | None
    categories: list[str]
    inputs: list[str]

    @classmethod
    def of(
        cls,
        table: Table,
        target: str,
        weights: str | None,
        groups: str | None,
        categories: Sequence[str],
        ignored: Sequence[str],
    ) -> Self:
        def named(column: str | None) -> Any:
            return None if column is None else table.names_of([column])[0]

        special = named(target), named(weights), named(groups)
        taken = [name for name in special if name is not None]
        if taken.count(special[0]) > 1:
            raise ValueError(f"The target, {special[0]!r}, cannot also be the weights or groups.")
        inputs = table.names_besides([*taken, *ignored])
        return cls(table, *special, table.names_of(categories), inputs)

    def task(self) -> tuple[Kind, str]:
        """The kind that the target's cells suggest, and why."""
        cells = frame_of(self.table, [self.target], self.categories).columns[0]
        if isinstance(column_for(cells), Categories):
            return "classification", "the target holds labels"
        values = np.unique(self.table.numbers([self.target]))
        most = max(2, min(_MOST_CLASSES, len(cells.values) // _ROWS_PER_CLASS))
        if 1 < len(values) <= most and not (values % 1).any():
            return "classification", f"the target takes {len(values)} values, all whole"
        return "regression", f"the target takes {len(values):,} numeric values"

    def fitted(self, task: Kind, seed: int) -> Any:
        # scikit-learn is slow to import, and `predict` needs none of it.
        from ..estimators import interface

        table, more = self.table, {}
        if self.weights is not None:
            more["sample_weight"] = table.numbers([self.weights])[:, 0]
        if self.groups is not None:
            more["groups"] = table.cells([self.groups])[0]
        if task == "classification":
            kind, y = interface.DeepRKHMClassifier, table.labels(self.target)
        else:
            kind, y = interface.DeepRKHMRegressor, table.numbers([self.target])[:, 0]
        return kind(random_state=seed).fit(frame_of(table, self.inputs, self.categories), y, **more)

    def report(self, estimator: Any) -> list[str]:
        uses = dict(zip(self.inputs, estimator.model_.readings, strict=True))
        uses |= {self.weights: "weights", self.groups: "groups", self.target: "target"}
        width = min(32, max(map(len, self.table.names)))
        lines = [
            f"  {name or '(no name)':<{width}}  {uses.get(name, 'not used')}"
            for name in self.table.names
        ]
        if len(strays := getattr(estimator, "ignored_rows_", [])):
            lines.append(
                f"Left out for a stray target: {len(strays):,} of the rows, the first at "
                f"{self.table.where(strays[0])}"
            )
        scores = estimator.held_out_scores_.items()
        figures = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in scores)
        return ["Columns:", *lines, f"Held-out {figures}"]
