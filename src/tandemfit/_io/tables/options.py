"""What a user can state about a file instead of leaving it to be guessed."""

from dataclasses import dataclass
from typing import Literal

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
    missing_values: tuple[str, ...] = ()  # beside the usual marks
