"""What a user can state about a file, or a model remember, instead of leaving it to be guessed."""

from dataclasses import dataclass
from typing import Literal

from tandemfit._text import name_key

DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a flag of every command that reads a table. None means: work it out."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None  # from 1; 0 when the file has no header
    footer_rows: int | None = None
    sheet: str | None = None
    date_order: DateOrder | None = None
    time_zone: str | None = None  # for stamps that carry a UTC offset
    missing_values: tuple[str, ...] = ()  # beside the usual marks; COL=MARK holds in one column
    dates: tuple[str, ...] = ()  # columns of numbers that stand for days
    fill_down: bool | None = None  # whether a blank repeats the cell above
    censored: str | None = None  # what <1 is taken as: "half" of its limit, or the "limit"

    def missing_in(self, column: str, *, labels: bool = False) -> tuple[str, ...]:
        """The stated marks that hold in a column. For `labels`, only those stated for it."""
        pairs = (mark.rpartition("=") for mark in self.missing_values)
        own = (mark for name, _, mark in pairs if name and name_key(name) == name_key(column))
        return (*(() if labels else self.missing_values), *own)


@dataclass(frozen=True)
class Habit:
    """How a column was written. A model keeps it, to settle what later rows leave open."""

    unit: str = ""
    decimal: str = ""
    date_order: str = ""
    first_year: int = 0  # of the century in which two-digit years lie
    day_numbers: bool = False
    fill_down: bool = False
    censored: float = 0.0
    missing: tuple[str, ...] = ()


NO_HABIT = Habit()
