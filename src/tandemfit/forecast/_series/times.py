"""A column of times as stamps (see `calendar`), and stamps as such a column again."""

import datetime
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from tandemfit._columns.table import ISO_DATE, Columns
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import quoted


@dataclass(frozen=True)
class TimeType:
    """How the user's column holds time."""

    kind: str
    """``integer``, ``date`` or ``datetime``."""
    unit: str = "us"
    zone: str | None = None

    @property
    def dated(self) -> bool:
        return self.kind != "integer"

    def column(self, name: str, stamps: Ints, library: str) -> Any:
        """Stamps as a column of the library, in this type."""
        if library == "pandas":
            if not self.dated:
                return stamps
            times = pd.DatetimeIndex(stamps.astype("M8[us]")).as_unit(self.unit)
            if self.zone is not None:
                times = times.tz_localize("UTC").tz_convert(self.zone)
            return times.date if self.kind == "date" else times
        backend: Any = library
        if not self.dated:
            return nw.new_series(name, stamps, backend=backend)
        series = nw.new_series(name, stamps.astype("M8[us]"), backend=backend)
        if self.kind == "date":
            return series.cast(nw.Date)
        unit: Any = self.unit
        series = series.cast(nw.Datetime(unit))
        if self.zone is None:
            return series
        return series.dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)


def read_times(
    table: Any, columns: Columns, name: str, *, plain_integers: bool = False
) -> tuple[Ints, Bools, TimeType]:
    """The (n,) stamps of a column, which of them are present, and the column's type."""
    kind = columns.kind(name)
    if kind == "date":
        times = columns.vectors[name].stamps(slice(None))
        return times.view(np.int64), ~np.isnat(times), _date_type(table, columns, name)
    if kind == "number":
        return _from_numbers(columns, name, plain_integers)
    codes, levels = columns.factor(name)
    if levels.dtype.kind in "iuf":
        return _from_numbers(columns, name, plain_integers)
    text = [str(level).strip() for level in levels]
    parsed = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    whole = np.array([bool(ISO_DATE.fullmatch(t) or ISO_DATE.fullmatch(f"{t}-01")) for t in text])
    wrong = np.append(parsed.isna() | ~whole, False)[codes]
    if wrong.any():
        row = int(wrong.argmax())
        raise TandemfitError(
            f"The time column {quoted(name)} holds {quoted(text[codes[row]])} in "
            f"{columns.where(row)}, which is not a date like 2024-03-31 14:00. Convert the column "
            "to dates or to whole numbers."
        )
    stamps = np.append(parsed.as_unit("us").asi8, 0)[codes]
    zoned = bool(text) and pd.Timestamp(text[0]).tzinfo is not None
    return stamps, codes >= 0, TimeType("datetime", "us", "UTC" if zoned else None)


def read_moment(moment: object, time_type: TimeType) -> int:
    """The stamp of one time that a user typed. Without a zone it is taken in the data's."""
    try:
        if not time_type.dated:
            return int(str(moment))
        time = pd.NaT if isinstance(moment, int | float) else pd.Timestamp(moment)
        if time.tzinfo is None and time_type.zone is not None:
            time = time.tz_localize(time_type.zone, ambiguous=True)
        return int(time.as_unit("us").to_datetime64().astype(np.int64))
    except (ValueError, TypeError, AttributeError):
        wanted = "a date like 2024-03-31" if time_type.dated else "a whole number"
        raise TandemfitError(
            f"origin must be 'own', 'common' or {wanted}, not {quoted(moment)}."
        ) from None


def _from_numbers(columns: Columns, name: str, plain: bool) -> tuple[Ints, Bools, TimeType]:
    numbers = columns.numbers(name)
    present = ~np.isnan(numbers)
    numbers = np.where(present, numbers, 0)
    wrong = ~(np.abs(numbers) < 2**62) | (numbers != np.round(numbers))
    if wrong.any():
        row = int(wrong.argmax())
        raise TandemfitError(
            f"The time column {quoted(name)} holds {numbers[row]} in {columns.where(row)}. Times "
            "must be dates or whole numbers: convert it, or name another with time_col= (--time)."
        )
    stamps = numbers.astype(np.int64)
    dates = None if plain else _packed_dates(stamps[present])
    if dates is None:
        return stamps, present, TimeType("integer")
    notify(
        f"The numbers in {quoted(name)}, such as {stamps[present][0]}, were read as dates. To "
        "count them as plain numbers, give the step with freq= (--freq)."
    )
    stamps[present] = dates
    return stamps, present, TimeType("date")


def _packed_dates(numbers: Ints) -> Ints | None:
    """Stamps, if all the numbers read as YYYYMM or YYYYMMDD and jump where such dates do."""
    for width, layout in ((100, "%Y%m"), (10_000, "%Y%m%d")):
        if len(numbers) and 1900 * width < numbers.min() and numbers.max() < 2200 * width:
            distinct, index = np.unique(numbers, return_inverse=True)
            dates = pd.to_datetime(distinct.astype(str), format=layout, errors="coerce")
            if not dates.isna().any() and distinct[-1] // 100 > distinct[0] // 100:
                return np.asarray(dates.as_unit("us").asi8[index])
    return None


def _date_type(table: Any, columns: Columns, name: str) -> TimeType:
    if not isinstance(table, pd.DataFrame):
        dtype = nw.from_native(table, eager_only=True).schema[name]
        if isinstance(dtype, nw.Datetime):
            return TimeType("datetime", dtype.time_unit, dtype.time_zone)
        return TimeType("date")
    column = table.iloc[:, columns.names.index(name)]
    example = column.iloc[int(column.notna().to_numpy().argmax())]
    if not isinstance(example, datetime.datetime):
        return TimeType("date" if isinstance(example, datetime.date) else "datetime")
    # Times with a different offset each can only be held as objects, and share no zone but UTC.
    zone = "UTC" if column.dtype == object and example.tzinfo else _zone_name(example.tzinfo)
    return TimeType("datetime", getattr(example, "unit", "us"), zone)


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    return str(getattr(zone, "_filename", "UTC")).rpartition("zoneinfo/")[2]
