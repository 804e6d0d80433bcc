"""Distinct cells to values, by a rule that was decided once for their whole column.

Each `read` gives an array with NaN or NaT for the missing cells, or raises `BadCells`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._io.tables.cells import dates, numbers
from tandemfit._io.tables.cells.dates import Stamps
from tandemfit._io.tables.cells.numbers import Spelled
from tandemfit._io.tables.options import DateOrder

NOT_FINITE = "is not a finite number"
_CENSORED = (
    "Pass --censored half to take half of a limit such as <1, or --censored limit for the limit "
    "itself; in Python, replace it with a number."
)
_ASK_DECIMAL = "Say which mark is the decimal one: --decimal . or --decimal ,"
# From 1908 to 2173. A smaller number is more likely a year, and a larger one a month, as 202401.
_SHEET_DAYS = (3_000, 99_999)


class BadCells(Exception):
    """Cells that break their column's rule. Whoever knows their rows tells the user."""

    def __init__(self, cells: list[str], problem: str, fix: str) -> None:
        super().__init__(problem)
        self.cells, self.problem, self.fix = cells, problem, fix


def _refuse(wrong: Iterable[str], problem: str, fix: str = "") -> None:
    if cells := list(wrong):
        raise BadCells(cells, problem, fix)


@dataclass(frozen=True)
class Text:
    """Labels and words: as typed, but for padding and the way accents are stored."""

    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class Number:
    decimal: str | None = None  # None: no cell so far has had a mark
    unit: str = ""
    missing: tuple[str, ...] = ()
    could_be_codes: bool = False  # nobody said that this column must hold numbers
    trust_points: bool = True  # whether 1.234, with nothing else to go by, is a little over one
    plain: bool = False  # no cell so far has needed cleaning
    censored: float = 0.0  # the share of its limit that <1 is taken as; 0 refuses it

    @property
    def points_are_decimal(self) -> bool:
        return self.decimal == "." or (self.decimal is None and self.trust_points)

    @property
    def missing_numbers(self) -> list[float]:
        """So that -9999 also finds -9999.0."""
        marks = (mark.replace(",", ".") for mark in self.missing)
        return [float(mark) for mark in marks if numbers.is_plain(mark)]

    def read(self, cells: Sequence[str]) -> Floats:
        found = {c: self._spell(c) for c in cells if not numbers.is_missing(c, self.missing)}
        if words := [cell for cell, own in found.items() if own is None]:
            if not self.censored:
                bounds = (cell for cell in words if numbers.BOUND.fullmatch(cell.strip()))
                _refuse(bounds, "is censored: it gives only a limit", _CENSORED)
            _refuse(words, "is not a number")
        spelled = {cell: own for cell, own in found.items() if own}
        decimal = self.decimal or numbers.decimal_mark(spelled.values())
        if decimal is None:
            twofold = (cell for cell, own in spelled.items() if own.point != own.comma)
            doubtful = (cell for cell in twofold if "," in cell or not self.trust_points)
            _refuse(doubtful, "could have a decimal mark or a thousands mark", _ASK_DECIMAL)
        values = {cell: own.read(decimal or ".") for cell, own in spelled.items()}
        mark = "comma" if decimal == "," else "point"
        _refuse(
            (cell for cell, value in values.items() if value is None),
            f"is not a number with a decimal {mark}, as the others are",
        )
        codes = self.missing_numbers
        values = {cell: value for cell, value in values.items() if value not in codes}
        _refuse((cell for cell, value in values.items() if math.isinf(value or 0)), NOT_FINITE)
        _refuse(
            (cell for cell in values if not self._is_in_unit(spelled[cell])),
            f"is not in the column's unit, {repr(self.unit) if self.unit else 'none'}",
        )
        return np.array([*map(values.get, cells)], np.float64)

    def _spell(self, cell: str) -> Spelled | None:
        if not (bound := self.censored and numbers.BOUND.fullmatch(cell.strip())):
            return numbers.spell(cell)
        limit, share = numbers.spell(bound["limit"]), self.censored if bound["below"] else 1
        if limit is None:
            return None
        point, comma = (value and value * share for value in (limit.point, limit.comma))
        return Spelled(point, comma, limit.unit)

    def _is_in_unit(self, cell: Spelled) -> bool:
        """A bare number may stand among prices, but among percentages or weights it is a riddle."""
        if cell.unit == self.unit or (not cell.unit and cell.point == 0):
            return True
        return not (cell.unit and self.unit) and numbers.is_money(cell.unit or self.unit)


@dataclass(frozen=True)
class Stamp:
    order: DateOrder = "dmy"
    zone: str | None = None  # set when the stamps carry UTC offsets
    missing: tuple[str, ...] = ()
    first_year: int = dates.FIRST_YEAR  # of the hundred in which two-digit years lie
    ordered: bool = False  # whether the order was needed, and so has been settled

    def read(self, cells: Sequence[str]) -> Stamps:
        """In UTC, if there is a zone."""
        given = np.array([not numbers.is_missing(cell, self.missing) for cell in cells], bool)
        text = list(compress(cells, given))
        parsed = dates.parse(text, self.order, self.first_year)
        _refuse(compress(text, ~parsed.fits), "is not a date like the others")
        _refuse(
            compress(text, parsed.zoned != bool(self.zone)),
            "has no UTC offset, but others do" if self.zone else "alone has a UTC offset",
            "Give every stamp an offset, or none.",
        )
        stamps = np.full(len(cells), "NaT", "M8[us]")
        stamps[given] = parsed.utc
        return stamps


@dataclass(frozen=True)
class DayNumber:
    """Days as a spreadsheet counts them, or as 20240131."""

    missing: tuple[str, ...] = ()

    def read(self, cells: Sequence[str]) -> Stamps:
        days = Number(".", missing=self.missing).read(cells)
        counted, compact = (days >= _SHEET_DAYS[0]) & (days <= _SHEET_DAYS[1]), days >= 1e7
        stamps = np.full(len(cells), "NaT", "M8[us]")
        stamps[counted] = dates.SHEET_EPOCH + np.round(86_400 * days[counted]).astype("m8[s]")
        stamps[compact] = dates.parse([str(int(day)) for day in days[compact]]).local
        _refuse(
            compress(cells, np.isnat(stamps) & ~np.isnan(days)),
            "is neither a spreadsheet's day number nor a date like 20240131",
        )
        return stamps


@dataclass(frozen=True)
class Duration:
    """Hours and minutes, as days."""

    missing: tuple[str, ...] = ()

    def read(self, cells: Sequence[str]) -> Floats:
        return _each(numbers.duration, cells, self.missing, "is not a duration like the others")


@dataclass(frozen=True)
class Truth:
    missing: tuple[str, ...] = ()

    def read(self, cells: Sequence[str]) -> Floats:
        def truth(cell: str) -> bool | None:
            return numbers.TRUTHS.get(cell.strip().lower())

        return _each(truth, cells, self.missing, "is neither true nor false")


def _each(
    read: Callable[[str], float | None], cells: Sequence[str], missing: Sequence[str], problem: str
) -> Floats:
    values = {cell: read(cell) for cell in cells if not numbers.is_missing(cell, missing)}
    _refuse((cell for cell, value in values.items() if value is None), problem)
    return np.array([*map(values.get, cells)], np.float64)


ValueRule = Number | Stamp | DayNumber | Duration | Truth
