"""Dates and times as people write them: 2024-01-31, 31/01/2024 17:30, Jan 31, 2024, 2024Q1."""

import re
import zoneinfo
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, timedelta
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._io.tables.options import DateOrder

DAY = 86_400_000_000
"""In microseconds."""
SHEET_EPOCH = np.datetime64("1899-12-30")
"""Spreadsheets count days from here."""
FIRST_YEAR = 1969
"""Two-digit years run from here, as in POSIX, unless their column shows otherwise."""
MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(MONTHS, 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
MONTH_NAME = re.compile(
    f"(?<![a-z])(?:{'|'.join(filter(str.isalpha, MONTH_NUMBERS))})(?![a-z])", re.IGNORECASE
)

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?", re.ASCII)
_ISO_IN_UTC = re.compile(r"[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\dZ", re.ASCII)
_ORDERED = re.compile(r"\D*\d\d?[-/.]\s*\d\d?[-/.]\s*\d\d")
_FULL_YEAR = re.compile(r"[^:]*[12]\d{3}")
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d)(?:[.,](\d+))?)? ?([ap]m)?", re.ASCII)
_STAMP = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(.+?)"
    r"(?:(?:t|,? )(\d\d?:[\d:.,]+(?: ?[ap]m)?) ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_YEAR, _EITHER_YEAR = r"(?P<year>[12]\d{3})", r"(?P<year>[12]\d{3}|\d\d)"
_DAY, _MONTH, _NAME = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<month>[a-z]{3,9})\.?"
_PLAIN_SHAPES = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"{_DAY}(?:st|nd|rd|th|\.)?[- /]?{_NAME}[- /,]*{_EITHER_YEAR}",
    rf"{_NAME} {_DAY}(?:st|nd|rd|th)?,? {_YEAR}",
    rf"{_YEAR}(?:[-/]|m)(?P<month>\d\d)",
    rf"(?P<month>\d\d)/{_YEAR}",
    rf"{_NAME}[- ]{_YEAR}",
    rf"{_YEAR}[- ]{_NAME}",
    rf"{_NAME}-(?P<year>\d\d)",
    rf"{_YEAR}[- ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[- /]{_YEAR}",
    rf"{_YEAR}[- ]?w(?P<week>0?[1-9]|[1-4]\d|5[0-3])",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
    rf"{_YEAR}年{_MONTH}月{_DAY}日",
)
# With points, a short year needs a full day and month, or version numbers would pass as dates.
_ORDERED_SHAPES: dict[DateOrder, tuple[str, ...]] = {
    "dmy": (
        rf"{_DAY}[-/]{_MONTH}[-/]{_EITHER_YEAR}",
        rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    ),
    "mdy": (rf"{_MONTH}[-/]{_DAY}[-/]{_EITHER_YEAR}", rf"{_MONTH}\.{_DAY}\.{_YEAR}"),
    "ymd": (r"(?P<year>\d\d)[-/.](?P<month>\d\d)[-/.](?P<day>\d\d)",),
}
_LIKELY_SHEET_DAYS = (10_000, 60_000)  # 1927 to 2064
_NAT, _EPOCH = np.iinfo(np.int64).min, date(1970, 1, 1)
_LONGEST_SKIP = 10  # years without a row, within one run of years
# Tried first among the many zones that share a set of offsets.
_COMMON_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Paris", "Europe/Athens", "Asia/Kolkata", "Australia/Sydney"),
)


Stamps = NDArray[np.datetime64]


class Parsed(NamedTuple):
    local: Stamps
    """(n,) in microseconds; NaT for a cell that is no date."""
    offset: Floats
    """(n,) minutes ahead of UTC; NaN where none is given."""

    @property
    def fits(self) -> Bools:
        return ~np.isnat(self.local)

    @property
    def zoned(self) -> Bools:
        return ~np.isnan(self.offset)

    @property
    def utc(self) -> Stamps:
        return self.local - np.nan_to_num(self.offset).astype("m8[m]")


def parse(cells: Sequence[str], order: DateOrder = "dmy", first_year: int = FIRST_YEAR) -> Parsed:
    """A month or a quarter is its first day, and a week its Monday."""
    offset = np.full(len(cells), np.nan)
    if all(map(_ISO.fullmatch, cells)):
        with suppress(ValueError):  # 30 February, or 24:00
            return Parsed(np.array(cells, "M8[us]"), offset)
    if all(map(_ISO_IN_UTC.fullmatch, cells)):
        with suppress(ValueError):
            return Parsed(np.array([cell[:-1] for cell in cells], "M8[us]"), np.zeros(len(cells)))
    # Among many stamps there are few days, and few times of day.
    day_of, time_of = cache(partial(_day, order=order, first_year=first_year)), cache(time_of_day)
    local = np.full(len(cells), _NAT)
    for row, cell in enumerate(cells):
        if not (found := _STAMP.fullmatch(" ".join(cell.lower().split()))):
            continue
        day, time, zone = day_of(found[1]), time_of(found[2] or "0:00"), found[3]
        if day is not None and time is not None:
            local[row] = day * DAY + time
            if zone:
                offset[row] = offset_minutes(zone)
    return Parsed(local.view("M8[us]"), offset)


def time_of_day(cell: str) -> int | None:
    """Microseconds since midnight, for 17:30, 5:30:00 pm or 24:00."""
    if not (found := _CLOCK.fullmatch(cell.strip().lower())):
        return None
    hour, minute, second, fraction, half = found.groups("")
    if half and int(hour) > 12:
        return None
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    seconds = 3600 * hours + 60 * int(minute) + int(second or 0)
    return seconds * 1_000_000 + int(fraction[:6].ljust(6, "0")) if seconds <= 86_400 else None


def offset_minutes(zone: str) -> int:
    """Of Z, UTC, +05:30, +0530 or -08."""
    if zone.isalpha():
        return 0
    return int(f"{zone[0]}1") * (60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0))


def likely_orders(cells: Sequence[str]) -> list[DateOrder]:
    """The orders that give the most dates, leaving out any that reads them as an earlier one does.

    Nobody writes the month first with points, and a short year comes first only with dashes.
    """
    orders: list[DateOrder] = ["dmy"]
    if not any(map(_ORDERED.match, cells)):
        return orders
    if not any(re.match(r"\s*\d\d?\.", cell) for cell in cells):
        orders.append("mdy")
    if any(re.match(r"\s*\d\d-\d\d-\d\d\b", cell) for cell in cells):
        orders.append("ymd")
    readings = {order: parse(cells, order).local.view(np.int64) for order in orders}
    counts = {order: np.count_nonzero(reading != _NAT) for order, reading in readings.items()}
    first, *others = (order for order in orders if counts[order] == max(counts.values()))
    return [first, *(order for order in others if (readings[order] != readings[first]).any())]


def is_regular(cells: Sequence[str], order: DateOrder) -> bool:
    """Whether the days that the cells spell lie evenly apart, in days or in whole months."""
    parsed = parse(cells, order)
    days = np.unique(parsed.local[parsed.fits].astype("M8[D]"))
    months = days.astype("M8[M]")
    return len(np.unique(np.diff(months if len(np.unique(days - months)) == 1 else days))) == 1


def short_years(cells: Sequence[str], order: DateOrder) -> list[int]:
    """The years of the cells that write them with two digits, once each and as they come."""
    short = parse([cell for cell in cells if not _FULL_YEAR.match(cell)], order)
    years = short.local[short.fits].astype("M8[Y]").astype(int) + 1970
    return list(dict.fromkeys((years % 100).tolist()))


def in_century(year: int, first_year: int) -> int:
    return first_year + (year - first_year) % 100 if year < 100 else year


def first_year_for(years: list[int], is_history: bool) -> int:
    """Where the hundred years begin in which two-digit ``years`` form one run.

    A history does not begin in the future.
    """
    full = sorted(in_century(year, FIRST_YEAR) for year in years)
    start, end = full[0], full[-1]
    # The widest gap lies between the run's end and its start; among equals, after the last row.
    gaps = [(after - before, before % 100 == years[-1], before) for before, after in pairwise(full)]
    turn = (start + 100 - end, end % 100 == years[-1], end)
    if turn[0] <= _LONGEST_SKIP and max([turn, *gaps]) != turn:
        width, _, end = max(gaps)
        start = end + width - 100
    elif is_history and start > date.today().year and end > date.today().year + _LONGEST_SKIP:
        start, end = start - 100, end - 100
    else:
        return FIRST_YEAR
    return (start + end - 98) // 2


def depends_on_order(cell: str) -> bool:
    return _ORDERED.match(cell) is not None


def as_sheet_days(low: float, high: float) -> str | None:
    """The span of dates that a range of numbers would be in a spreadsheet, if that is likely."""
    if not _LIKELY_SHEET_DAYS[0] <= low < high <= _LIKELY_SHEET_DAYS[1]:
        return None
    return f"{SHEET_EPOCH + int(low)} to {SHEET_EPOCH + int(high)}"


def find_zone(parsed: Parsed) -> str | None:
    """A named zone that has these offsets at these instants, as polars knows no bare offsets."""
    by_time = np.argsort(parsed.utc[parsed.zoned], kind="stable")
    utc, offsets = parsed.utc[parsed.zoned][by_time], parsed.offset[parsed.zoned][by_time]
    hours = offsets[0] / 60
    if (offsets == offsets[0]).all() and hours % 1 == 0 and -12 <= hours <= 14:
        return f"Etc/GMT{-int(hours):+d}" if hours else "UTC"
    # Where the offset changes, the stamps on both sides tell zones apart.
    changes = np.diff(offsets, prepend=np.nan, append=np.nan) != 0
    checks = [
        (utc[row].item().replace(tzinfo=UTC), timedelta(minutes=offsets[row]))
        for row in np.flatnonzero(changes[:-1] | changes[1:])[:200]
    ]
    available = zoneinfo.available_timezones()
    for name in (*_COMMON_ZONES, *sorted(name for name in available if "/" in name)):
        if name in available:
            zone = zoneinfo.ZoneInfo(name)
            if all(stamp.astimezone(zone).utcoffset() == wanted for stamp, wanted in checks):
                return name
    return None


def _day(text: str, order: DateOrder, first_year: int) -> int | None:
    """Days since 1970."""
    for shape in _shapes(order):
        if not (found := shape.fullmatch(text)):
            continue
        parts = found.groupdict()
        year = in_century(int(parts["year"]), first_year)
        if "week" in parts:  # not every numbering has ISO's 53rd weeks
            return (date.fromisocalendar(year, 1, 1) - _EPOCH).days + 7 * (int(parts["week"]) - 1)
        month = MONTH_NUMBERS.get(parts.get("month") or str(3 * int(parts["quarter"]) - 2), 0)
        with suppress(ValueError):
            return (date(year, month, int(parts.get("day", 1))) - _EPOCH).days
    return None


@cache
def _shapes(order: DateOrder) -> list[re.Pattern[str]]:
    return [re.compile(shape, re.ASCII) for shape in (*_ORDERED_SHAPES[order], *_PLAIN_SHAPES)]
