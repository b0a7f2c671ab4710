"""The kinds of column. Each reads cells as codes, and turns codes into a network's inputs."""

import abc
import collections
import dataclasses
import json
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from ..cells import Notation, is_missing, readings
from ..printing import Printable
from .frames import Cells

Codes = Float[np.ndarray, " n"]  # NaN where a cell is missing
Features = Float[np.ndarray, "n f"]

_SAMPLED_CELLS = 400
_STRAY_SHARE, _MANY_VALUES, _FEW_WORDS = 0.05, 20, 3
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/. ])(\d\d?(?! )|{_MONTH})\2\d{{1,4}}|{_MONTH} \d\d?,? \d{{4}})([ T]\d.*)?"
)
_PADDED_CODE = re.compile(r"0\d+")
_DAY, _YEAR = 86_400, 365.2425
_CROSS_FOLDS = 10
_PRIOR_ROWS = 10  # a level's mean target is drawn to the overall one as if by so many rows


class Examples(NamedTuple):
    """What a column learns from, beside its codes."""

    y: Float[np.ndarray, "n k"]  # centered
    weights: Float[np.ndarray, " n"]
    folds: Int[np.ndarray, " n"]
    most_flags: int  # for one column


class Column(Printable):
    @abc.abstractmethod
    def codes(self, cells: Cells) -> Codes: ...

    @abc.abstractmethod
    def features(self, codes: Codes) -> Features: ...

    @abc.abstractmethod
    def fitted(self, codes: Codes, examples: Examples) -> tuple[Self, Features]:
        """This column as the training rows make it, and those rows' features."""

    @property
    @abc.abstractmethod
    def reading(self) -> str:
        """How its cells were read, in words."""


class Numbers(Column):
    """A gap gets the median, and a flag if training rows had gaps."""

    median: float = 0.0
    gaps: int = 0

    @property
    def reading(self) -> str:
        return f"{type(self).__name__.lower()}{f', {self.gaps:,} missing' if self.gaps else ''}"

    def codes(self, cells: Cells) -> Codes:
        if (codes := self._typed(cells.values)) is not None:
            is_wrong = np.isinf(codes)
        else:
            texts, index = cells.distinct()
            values = self._parsed(texts, cells.notation)
            is_word = ~np.isfinite(values)
            is_word[is_word] = [not is_missing(texts[at]) for at in np.flatnonzero(is_word)]
            codes, is_wrong = values[index], is_word[index]
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise ValueError(f"{cells.describe(row)}, {self._complaint(cells, row)}")
        return codes

    def features(self, codes: Codes) -> Features:
        is_gap = np.isnan(codes)
        parts = self._parts(np.where(is_gap, self.median, codes))
        return np.column_stack([*parts, is_gap] if self.gaps else parts)

    def fitted(self, codes: Codes, examples: Examples) -> tuple[Self, Features]:
        known = codes[~np.isnan(codes)]
        median = float(np.quantile(known, 0.5, method="lower")) if len(known) else 0.0
        column = dataclasses.replace(self, median=median, gaps=len(codes) - len(known))
        return column, column.features(codes)

    def _parts(self, codes: Codes) -> list[Codes]:
        return [codes]

    def _typed(self, values: np.ndarray) -> Codes | None:
        if values.dtype.kind == "m":
            return values / np.timedelta64(1, "s")
        return values.astype(float) if values.dtype.kind in "biuf" else None

    def _parsed(self, texts: list[str], notation: Notation) -> Codes:
        return notation.numbers(texts)

    def _resembles(self, text: str, notation: Notation) -> bool:
        """Also where it cannot be read as it stands, which must not make it a category."""
        return notation.is_value(text) or bool(readings(text.strip("$€£¥%() ")))

    def _complaint(self, cells: Cells, row: int) -> str:
        remedy = cells.advice and cells.advice(str(cells.values[row]))
        remedy = remedy or "Write it as a plain number, or leave it empty."
        return f"where a finite number is needed. {remedy} For categories, {cells.remedy}."


class Dates(Numbers):
    """The time, and its places in the day, the week and the year. A time zone gives way to UTC."""

    def _parts(self, codes: Codes) -> list[Codes]:
        days = codes // _DAY
        return [codes, codes % _DAY, (days + 3) % 7, days % _YEAR]  # the epoch was a Thursday

    def _typed(self, values: np.ndarray) -> Codes | None:
        if values.dtype.kind != "M":
            return None
        return (values.astype("M8[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")

    def _parsed(self, texts: list[str], notation: Notation) -> Codes:
        return np.array(list(map(_seconds, texts)), float)

    def _resembles(self, text: str, notation: Notation) -> bool:
        return bool(_DATE.fullmatch(text))

    def _complaint(self, cells: Cells, row: int) -> str:
        return (
            "where a date is needed. Write dates as 2026-12-31 or 2026-12-31 23:59, which leaves "
            f"no doubt about day and month. For categories, {cells.remedy}."
        )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if _DATE.fullmatch(text):
            time = datetime.fromisoformat(text.replace("/", "-"))
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return np.nan


class Categories(Column):
    """The commonest levels get a flag each. The others get their mean target and count.

    Missing is a level. One that training had only once, or never, gets no flag and the mean of all.
    """

    _levels: np.ndarray  # the bytes of a JSON list, since a file's header has no room for them
    flagged: Int[np.ndarray, " flags"]
    means: Float[np.ndarray, "levels+1 k"]  # and log counts; the last row is for unknown levels

    @classmethod
    def of(cls, cells: Cells) -> Self:
        spellings = {text: _level(text, cells.notation) for text in cells.distinct()[0]}
        uses = collections.Counter(spellings.values())
        # Codes such as 1.1 and 1.10 differ, if the table has both.
        levels = sorted(
            {
                text if _PADDED_CODE.fullmatch(text) or (uses[x] > 1 and x[-1:].isdigit()) else x
                for text, x in spellings.items()
            }
        )
        return cls(_packed(levels), np.zeros(0, int), np.zeros((0, 0)))

    @property
    def levels(self) -> list[str]:
        return json.loads(self._levels.tobytes())

    @property
    def reading(self) -> str:
        if not (levels := self.levels):
            return "not used: no value repeats"
        examples = ", ".join(
            f"{levels[code]!r:.20}" if levels[code] else "missing" for code in self.flagged[:3]
        )
        return f"categories, {len(levels):,}: {examples}{', …' if len(levels) > 3 else ''}"

    def codes(self, cells: Cells) -> Codes:
        numbers = {level: code for code, level in enumerate(self.levels)}
        numbers = {_level(x, cells.notation): code for x, code in numbers.items()} | numbers
        texts, index = cells.distinct()
        levels = (x if x in numbers else _level(x, cells.notation) for x in texts)
        return np.array([numbers.get(level, np.nan) for level in levels])[index]

    def features(self, codes: Codes) -> Features:
        places = np.where(np.isnan(codes), -1, codes).astype(int)
        flags = (places[:, None] == self.flagged).astype(float)
        if len(self.flagged) == 2:
            flags = flags[:, :1] - flags[:, 1:]
        return np.hstack([flags, self.means[places]])

    def fitted(self, codes: Codes, examples: Examples) -> tuple[Self, Features]:
        found, index, counts = np.unique(codes, return_inverse=True, return_counts=True)
        is_kept, levels = (counts > 1) & ~np.isnan(found), self.levels
        places, count = np.where(is_kept, is_kept.cumsum() - 1, -1)[index], int(is_kept.sum())
        flagged = np.argsort(-counts[is_kept], kind="stable")[: examples.most_flags]
        means, own = np.zeros((count + 1, 0)), np.zeros((len(codes), 0))
        if count > len(flagged):
            means, own = _mean_targets(places, count, flagged, examples)
        kept = _packed([levels[int(code)] for code in found[is_kept]])
        features = (column := type(self)(kept, flagged, means)).features(places.astype(float))
        features[:, features.shape[1] - own.shape[1] :] = own
        return column, features


def _mean_targets(
    places: np.ndarray, count: int, flagged: np.ndarray, examples: Examples
) -> tuple[Features, Features]:
    """Each level's, and each row's without its fold: a row must not see its own target."""
    y, weights, folds, _ = examples
    sums = np.zeros((_CROSS_FOLDS, count + 1, y.shape[1] + 1))
    where = folds % _CROSS_FOLDS, places
    np.add.at(sums, where, weights[:, None] * np.column_stack([y, np.ones(len(y))]))
    sums[:, -1] = 0

    def summary(sums: np.ndarray) -> np.ndarray:
        rows = np.maximum(sums[:, -1:], 0)
        return np.hstack([sums[:, :-1] / (rows + _PRIOR_ROWS), np.log1p(rows)])

    total = sums.sum(axis=0)
    by_level, by_row = summary(total), summary(total[places] - sums[where])
    # A flag would give away the level's total, and so what a row's own fold takes from it.
    is_flagged = np.isin(places, flagged)
    by_level[flagged], by_row[is_flagged] = 0, 0
    by_level[-1, -1] = np.quantile(by_row[~is_flagged, -1], 0.02)  # a count that training has met
    return by_level, by_row


def _level(text: str, notation: Notation) -> str:
    """One spelling for all the ways in which files and frames hold a value."""
    if is_missing(text):
        return ""
    if (number := notation.exact_number(text)) is not None:
        return f"{number.normalize():f}" if abs(number.adjusted()) < 28 else text
    return text.lower() if notation.is_value(text) else unicodedata.normalize("NFC", text)


def _packed(levels: list[str]) -> np.ndarray:
    return np.frombuffer(json.dumps(levels).encode(), np.uint8)


def column_for(cells: Cells) -> Column:
    """The kind that its type says, or else that most of its cells do. Others are then refused."""
    if cells.is_category:
        return Categories.of(cells)
    if cells.values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split column {cells.name!r} in two.")
    kinds, unused = (Dates(), Numbers()), Categories.of(cells[:0])
    for kind in kinds:
        if (codes := kind._typed(cells.values)) is not None:
            return unused if np.isnan(codes).all() else kind
    texts, index = cells.distinct()
    filled = index[~np.array(list(map(is_missing, texts)), bool)[index]]
    if len(filled) == 0:
        return unused
    sampled, counts = np.unique(filled[:: -(-len(filled) // _SAMPLED_CELLS)], return_counts=True)
    sample = [texts[number] for number in sampled]
    for kind in () if any(map(_PADDED_CODE.fullmatch, sample)) else kinds:
        fits = np.array([kind._resembles(text, cells.notation) for text in sample])
        are_few = counts[~fits].sum() <= max(counts.sum() > 3, _STRAY_SHARE * counts.sum())
        if are_few or (fits.sum() > _MANY_VALUES and (~fits).sum() <= _FEW_WORDS):
            return kind
    return Categories.of(cells)
