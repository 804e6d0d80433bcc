"""Dates and times as people write them: 2024-01-31, 31/01/2024 17:30, Jan 31, 2024, 2024Q1."""

import re
import zoneinfo
from datetime import UTC, date, timedelta
from itertools import pairwise

import polars as pl

from tandemfit._io.tables.options import DateOrder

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
_CLOCK = (
    r"(?i)^(?<date>.+?)(?:(?:T|,? +)(?<hour>\d\d?):(?<minute>\d\d)"
    r"(?::(?<second>\d\d)(?:[.,](?<fraction>\d+))?)? ?(?<half>[ap]m)?"
    r" ?(?<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?$"
)
_WEEKDAY = r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_YEAR, _EITHER_YEAR = r"(?<year>[12]\d{3})", r"(?<year>[12]\d{3}|\d\d)"
_DAY, _MONTH, _NAME = r"(?<day>\d\d?)", r"(?<month>\d\d?)", r"(?<month>[a-z]{3,9})\.?"
_PLAIN_SHAPES = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"{_DAY}(?:st|nd|rd|th|\.)?[- /]?{_NAME}[- /,]*{_EITHER_YEAR}",
    rf"{_NAME} {_DAY}(?:st|nd|rd|th)?,? {_YEAR}",
    rf"{_YEAR}(?:[-/]|m)(?<month>\d\d)",
    rf"(?<month>\d\d)/{_YEAR}",
    rf"{_NAME}[- ]{_YEAR}",
    rf"{_YEAR}[- ]{_NAME}",
    rf"{_NAME}-(?<year>\d\d)",
    rf"{_YEAR}[- ]?q(?<quarter>[1-4])",
    rf"q(?<quarter>[1-4])[- /]{_YEAR}",
    rf"{_YEAR}(?<month>\d\d)(?<day>\d\d)",
    rf"{_YEAR}年{_MONTH}月{_DAY}日",
)
# With points, a short year needs a full day and month, or version numbers would pass as dates.
_ORDERED_SHAPES: dict[DateOrder, tuple[str, ...]] = {
    "dmy": (
        rf"{_DAY}[-/]{_MONTH}[-/]{_EITHER_YEAR}",
        rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}",
        r"(?<day>\d\d)\.(?<month>\d\d)\.(?<year>\d\d)",
    ),
    "mdy": (rf"{_MONTH}[-/]{_DAY}[-/]{_EITHER_YEAR}", rf"{_MONTH}\.{_DAY}\.{_YEAR}"),
    "ymd": (r"(?<year>\d\d)[-/.](?<month>\d\d)[-/.](?<day>\d\d)",),
}
_ISO_FORMATS = {10: "%Y-%m-%d", 16: "%Y-%m-%d{}%H:%M", 19: "%Y-%m-%d{}%H:%M:%S"}
_LONGEST_SKIP = 10  # years without a row, within one run of years
# Tried first among the many zones that share a set of offsets.
_COMMON_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Paris", "Europe/Athens", "Asia/Kolkata", "Australia/Sydney"),
)


def parse_iso(cells: pl.Series) -> pl.Series | None:
    """The fast path: every cell in one ISO form, without an offset. None if that is not so."""
    present = cells.drop_nulls()
    first = present[0] if len(present) else ""
    if len(first) not in _ISO_FORMATS or first[4] != "-" or first[10:11] not in "T ":
        return None
    if (present.str.len_bytes() != len(first)).any():
        return None
    layout = _ISO_FORMATS[len(first)].format(first[10:11])
    stamps = cells.str.to_datetime(layout, time_unit="us", strict=False)
    return stamps if stamps.null_count() == cells.null_count() else None


def parse_stamps(cells: pl.Series, order: DateOrder, first_year: int = FIRST_YEAR) -> pl.DataFrame:
    """Per cell, the `local` time (null if it is none) and its UTC `offset` in minutes, if any."""
    distinct = cells.drop_nulls().unique(maintain_order=True)
    text = distinct.str.replace_all(r"\s+", " ").str.strip_chars().str.replace(_WEEKDAY, "")
    pieces = text.str.extract_groups(_CLOCK).struct.unnest()

    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64, strict=False).fill_null(0)

    half, hour = pl.col("half").str.to_lowercase(), number("hour")
    hours = (
        pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "pm"))
    )
    seconds = 3600 * hours + 60 * number("minute") + number("second")
    valid = (seconds <= 86_400) & (number("minute") < 60) & (number("second") < 60)
    micros = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64, strict=False)
    clock = pl.duration(microseconds=seconds * 1_000_000 + micros.fill_null(0), time_unit="us")

    zone = pl.col("zone").str.replace(r"(?i)^[a-z]+$", "+00").str.replace(":", "")
    hhmm = zone.str.pad_end(5, "0").cast(pl.Int64, strict=False)
    days = _parse_days(pieces["date"].str.to_lowercase(), order, first_year)
    parsed = pieces.select(
        cell=distinct,
        local=pl.when(valid).then(pl.lit(days).cast(pl.Datetime("us")) + clock),
        offset=hhmm.sign() * (hhmm.abs() // 100 * 60 + hhmm.abs() % 100),
    )
    return cells.to_frame("cell").join(parsed, on="cell", how="left", maintain_order="left")


def likely_orders(cells: pl.Series) -> list[DateOrder]:
    """The orders that give the most dates, leaving out any that reads them as an earlier one does.

    Nobody writes the month first with points, and a short year comes first only with dashes.
    """
    orders: list[DateOrder] = ["dmy"]
    if not cells.str.contains(r"^\s*\d\d?\.").any():
        orders.append("mdy")
    if cells.str.contains(r"^\s*\d\d-\d\d-\d\d\b").any():
        orders.append("ymd")
    readings = {order: parse_stamps(cells, order)["local"] for order in orders}
    most = max(reading.count() for reading in readings.values())
    best = [order for order in orders if readings[order].count() == most]
    return [o for o in best if o == best[0] or not readings[o].equals(readings[best[0]])]


def is_regular(cells: pl.Series, order: DateOrder) -> bool:
    """Whether the days that the cells spell lie evenly apart, in days or in whole months."""
    days = parse_stamps(cells, order)["local"].drop_nulls().dt.date().unique().sort()
    if days.dt.day().n_unique() == 1:
        days = 12 * days.dt.year() + days.dt.month()
    return days.diff().drop_nulls().n_unique() == 1


def short_years(cells: pl.Series, order: DateOrder) -> list[int]:
    """The years of the cells that write them with two digits, once each and as they come."""
    short = cells.filter(~cells.str.contains(r"^[^:]*[12]\d{3}"))
    years = parse_stamps(short, order)["local"].drop_nulls().dt.year() % 100
    return years.unique(maintain_order=True).to_list()


def first_year_for(years: list[int], is_history: bool) -> int:
    """Where the hundred years begin in which two-digit ``years`` form one run.

    A history does not begin in the future.
    """
    full = sorted(FIRST_YEAR + (year - FIRST_YEAR) % 100 for year in years)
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


def depends_on_order(cells: pl.Series) -> pl.Series:
    return cells.str.contains(r"^\D*\d\d?[-/.] ?\d\d?[-/.] ?\d\d")


def find_zone(stamps: pl.DataFrame) -> str | None:
    """A named zone that has these offsets at these instants, as polars knows no bare offsets."""
    known = stamps.drop_nulls().with_columns(utc=to_utc()).sort("utc")
    offsets = known["offset"].unique().to_list()
    if len(offsets) == 1 and offsets[0] % 60 == 0 and -720 <= offsets[0] <= 840:
        return f"Etc/GMT{-offsets[0] // 60:+d}" if offsets[0] else "UTC"
    # Where the offset changes, the stamps on both sides tell zones apart.
    offset = pl.col("offset")
    edges = known.filter(offset.ne_missing(offset.shift(1)) | offset.ne_missing(offset.shift(-1)))
    checks = [
        (utc.replace(tzinfo=UTC), timedelta(minutes=minutes))
        for utc, minutes in edges.select("utc", "offset").head(200).iter_rows()
    ]
    available = zoneinfo.available_timezones()
    for name in (*_COMMON_ZONES, *sorted(name for name in available if "/" in name)):
        if name in available:
            zone = zoneinfo.ZoneInfo(name)
            if all(utc.astimezone(zone).utcoffset() == wanted for utc, wanted in checks):
                return name
    return None


def to_utc() -> pl.Expr:
    return pl.col("local") - pl.duration(minutes="offset", time_unit="us")


def _parse_days(text: pl.Series, order: DateOrder, first_year: int) -> pl.Series:
    distinct = text.drop_nulls().unique()
    days = pl.Series([None] * len(distinct), dtype=pl.Date)
    for shape in (*_ORDERED_SHAPES[order], *_PLAIN_SHAPES):
        if distinct.str.contains(f"^{shape}$").any():
            found = _assemble(distinct.str.extract_groups(f"^{shape}$").struct.unnest(), first_year)
            days = days.fill_null(found)
    return text.replace_strict(distinct, days, default=None, return_dtype=pl.Date)


def _assemble(pieces: pl.DataFrame, first_year: int) -> pl.Series:
    year = pl.col("year").cast(pl.Int32, strict=False)
    year = pl.when(year < 100).then(first_year + (year - first_year) % 100).otherwise(year)
    month = (
        3 * pl.col("quarter").cast(pl.Int32) - 2
        if "quarter" in pieces
        else pl.col("month").replace_strict(MONTH_NUMBERS, default=None)
    )
    day = pl.col("day") if "day" in pieces else pl.lit("1")
    iso = pl.concat_str(year, month, day, separator="-")
    return pieces.select(iso.str.to_date("%Y-%m-%d", strict=False)).to_series()
