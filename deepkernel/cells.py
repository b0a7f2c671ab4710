"""What a cell's text means: a number, a truth value, or a label that is missing."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal as ExactNumber
from decimal import InvalidOperation
from functools import cached_property
from typing import Literal

import numpy as np

Decimal = Literal[".", ","]
Thousands = Literal[",", ".", " ", "'"]

_GROUP_MARKS = {",": ",", ".": ".", " ": " \u00a0\u202f\u2009", "'": "'\u2019"}
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}
_MISSING = re.compile(
    r"""(?i: | \?+ | \. | na | n/a | n\.a\. | <na> | [+-]?nan | null | <null> | \(null\) | \(blank\)
        | \#n/a | \#n/a\ n/a | \#na | -?1\.\#(ind|qnan) )
    | NaT | \\N                                      # Nat and NAT are names
    | \#[¡¿]?[^\W\d_a-z][^\sa-z]*[!?]                # spreadsheets' errors, in any language
    | \#(NV | N/[BD] | GETTING_DATA | \#\#+) | Err:\d{3}
    """,
    re.VERBOSE,
)
_MISSING_AMONG_NUMBERS = ("none", "missing", "-", "--", "\u2013", "\u2014")


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers."""

    decimal: Decimal = "."
    thousands: Thousands | None = None

    def __post_init__(self) -> None:
        if self.thousands not in (None, *_GROUP_MARKS):
            raise ValueError(
                f"thousands must be one of {list(_GROUP_MARKS)}; got {self.thousands!r}."
            )
        if self.thousands == self.decimal:
            raise ValueError(
                f'thousands and decimal are both "{self.decimal}". Set decimal to the other mark.'
            )

    def number(self, text: str) -> float:
        """NaN, unless the text is a number in this notation."""
        try:
            return float(self._plain(text))
        except ValueError:
            return np.nan

    def exact_number(self, text: str) -> ExactNumber | None:
        """With all the digits that tell long codes apart."""
        with suppress(InvalidOperation):
            if (value := ExactNumber(self._plain(text))).is_finite():
                return value
        return None

    def numbers(self, texts: list[str]) -> np.ndarray:
        """A column. True and false are 1 and 0, unless they stand among other numbers."""
        values = np.array(list(map(self.number, texts)), float)
        is_text = np.isnan(values)
        if np.isin(values[~is_text], (0, 1)).all():
            for row in np.flatnonzero(is_text):
                values[row] = _TRUTH_VALUES.get(texts[row].lower(), np.nan)
        return values

    def is_value(self, text: str) -> bool:
        return bool(np.isfinite(self.numbers([text])[0]))

    def _plain(self, text: str) -> str:
        if self.thousands and self._grouped.fullmatch(text):
            text = text.translate(self._ungrouping)
        if "_" in text or (self.decimal == "," and "." in text):
            return ""
        return text.replace(self.decimal, ".").replace("\u2212", "-")

    @cached_property
    def _grouped(self) -> re.Pattern[str]:
        marks = _GROUP_MARKS[self.thousands or ""]
        return re.compile(rf"[+\u2212-]?[1-9]\d{{0,2}}([{marks}]\d{{3}})+([{self.decimal}]\d*)?")

    @cached_property
    def _ungrouping(self) -> dict[int, int | None]:
        return str.maketrans("", "", _GROUP_MARKS[self.thousands or ""])


def readings(text: str) -> str:
    """A sentence for each number that the text could be, with the settings that read it so."""
    settings: dict[float, str] = {}
    for mark in (".", ","):
        for thousands in (None, ",", ".", " ", "'"):
            if thousands != mark and np.isfinite(value := Notation(mark, thousands).number(text)):
                grouping = f'thousands = "{thousands}"' if thousands else "no thousands"
                settings.setdefault(value, f'decimal = "{mark}" and {grouping}')
    return " ".join(f"To read it as {value:.15g}, set {keys}." for value, keys in settings.items())


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text.strip()))


def missing_labels(labels: list[str], notation: Notation) -> list[str]:
    """Those of the distinct labels that mark a missing one."""
    missing = set(filter(is_missing, labels))
    # These also name classes, such as a severity or a sign, but hardly beside numbered ones.
    doubtful = {label for label in labels if label.strip().lower() in _MISSING_AMONG_NUMBERS}
    others = set(labels) - missing - doubtful
    if len(others) > 1 and all(map(notation.is_value, others)):
        missing |= doubtful
    return list(missing)


def two_spellings(labels: list[str], notation: Notation) -> tuple[str, str] | None:
    """The first two of the distinct labels that are one number, or that look the same."""
    spellings: dict[ExactNumber | str, str] = {}
    for label in labels:
        number = notation.exact_number(label)
        look = " ".join(unicodedata.normalize("NFC", label).split())
        if (first := spellings.setdefault(look if number is None else number, label)) != label:
            return first, label
    return None
