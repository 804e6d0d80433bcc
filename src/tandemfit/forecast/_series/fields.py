"""Time in several columns: a year and a week; a year, month and day; a date and a clock."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded, code_values
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.dates import DAY, MONTH_NUMBERS, time_of_day
from tandemfit._io.tables.cells.judge import kind_of
from tandemfit._io.tables.cells.periods import Periods, find_periods, words
from tandemfit._io.tables.cells.stacked import months_in
from tandemfit._text import listing
from tandemfit.forecast._series.time_type import JOINT, MINUTE, Field, TimeType, to_wall
from tandemfit.forecast._series.times import Times, read_labels, read_times

_ORDER = ("year", "month", "day", "hour", "minute")
_ROLES = {
    **{name: name for name in (*_ORDER, "date", "quarter", "week")},
    **{"yr": "year", "yyyy": "year", "mo": "month", "mm": "month", "mnth": "month", "dy": "day"},
    **{"dd": "day", "hr": "hour", "hh": "hour", "time": "hour", "min": "minute"},
    **{"wk": "week", "qtr": "quarter", "period": "period"},
}


def role_of(name: str) -> str | None:
    """The part of a time that a column's name speaks of: 'week' for FiscalWeek."""
    return next((_ROLES[word] for word in words(name) if word in _ROLES), None)


def read_fields(
    table: Any, columns: Columns, names: Sequence[str], fitted: TimeType | None
) -> Times:
    """The time that columns hold together. Their names say what each is, or else their order."""
    cells = {name: _cells(table, columns, name) for name in names}
    dated = [name for name in names if _holds_dates(cells[name])]
    if len(names) == 2 and not dated:
        return _from_labels(cells, columns, fitted)
    order = ("date", *_ORDER[3:]) if dated else _ORDER
    roles = ["date" if name in dated else role_of(name) for name in names]
    if sorted(roles, key=str) != sorted(order[: len(names)]):
        names, roles = sorted(names, key=lambda name: name not in dated), [*order[: len(names)]]
    if len(names) > len(order) or len(dated) > 1:
        raise _no_time(names)
    by_role = dict(zip(roles, names, strict=True))

    fields: dict[str, Field] = {}
    time_type = TimeType("datetime")
    if dated:
        days, present, own = read_times(table, columns, dated[0])
        stamps = np.where(
            present, to_wall(np.where(present, days, 0), own.zone) // DAY * DAY, np.nan
        )
        fields[dated[0]] = Field(dated[0], "date")
    else:
        parts = {}
        for role in _ORDER[:3]:
            name = by_role[role]
            levels, form = _months_as_numbers(cells[name].levels)
            parts[role] = _numbers(Coded(cells[name].codes, levels), columns, name)
            fields[name] = Field(name, role, "number" if form == "text" else form)
        given = pd.DataFrame(parts)
        days = pd.to_datetime(given, errors="coerce").to_numpy("M8[us]")
        _refuse(np.isnat(days) & given.notna().all(axis=1).to_numpy(), columns, names, "a date")
        stamps = np.where(np.isnat(days), np.nan, days.astype(np.int64))
    known = {field.name: field for field in fitted.fields} if fitted else {}
    for role in _ORDER[3:]:
        if (name := by_role.get(role, "")) in cells:
            minutes, fields[name] = _minutes(cells[name], columns, name, role, known.get(name))
            stamps = stamps + np.round(minutes * MINUTE)
            time_type = replace(time_type, ends_day=time_type.ends_day or (minutes == 1440).any())
    present = ~np.isnan(stamps)
    ends_day = bool(time_type.ends_day or (fitted and fitted.ends_day))
    time_type = replace(time_type, fields=tuple(fields[name] for name in cells), ends_day=ends_day)
    return Times(np.where(present, stamps, 0).astype(np.int64), present, time_type)


def _cells(table: Any, columns: Columns, name: str) -> Coded:
    """A column as labels. Times of day, which no other column may hold, become text."""
    if isinstance(table, pd.DataFrame):
        column = table.iloc[:, columns.names.index(name)]
        first = column.iloc[int(column.notna().to_numpy().argmax())]
        if isinstance(first, datetime.time):
            return code_values(column.map(str, na_action="ignore").to_numpy(object))
    elif columns.kind(name) == "other":
        cells = nw.from_native(table, eager_only=True)[name].to_list()
        return code_values(np.array([cell and str(cell) for cell in cells], dtype=object))
    return columns.factor(name)


def _holds_dates(cells: Coded) -> bool:
    if cells.levels.dtype.kind == "M":
        return True
    text = [as_text(level) for level in cells.levels[:30].tolist()]
    return kind_of(text, "date") == "date" and not any(map(months_in, text))


def _from_labels(cells: dict[str, Coded], columns: Columns, fitted: TimeType | None) -> Times:
    factors, fields = [], []
    for name, (codes, levels) in cells.items():
        levels, form = _months_as_numbers(levels)
        factors.append(Coded(codes, levels))
        fields.append(Field(name, "label", form))
    pairs, codes = Labels.of(factors, len(columns))
    text = [JOINT.join(as_text(cell).strip() for cell in pair) for pair in pairs.values]
    name = ",".join(cells)
    if fitted is None and (find_periods(text, name) or Periods((), (), ())).unit == "count":
        raise _no_time(list(cells))
    times = read_labels(Coded(codes, np.array(text, object)), columns, name, fitted, spread=True)
    return times._replace(type=replace(times.type, fields=tuple(fields)))


def _months_as_numbers(levels: Any) -> tuple[Any, str]:
    """Levels with the names of months made numbers, and the form that they had."""
    if levels.dtype.kind in "iuf":
        return levels, "number"
    names = [str(level).strip().rstrip(".").lower() for level in levels]
    if all(name in MONTH_NUMBERS and name.isalpha() for name in names):
        form = "January" if max(map(len, names), default=0) > 4 else "Jan"
        return np.array([MONTH_NUMBERS[name] for name in names]), form
    return levels, "text"


def _numbers(cells: Coded, columns: Columns, name: str) -> Floats:
    numbers = np.asarray(pd.to_numeric(cells.levels, errors="coerce"), dtype=np.float64)
    whole = (numbers >= 0) & (numbers % 1 == 0) & (numbers < 10_000)
    _refuse(np.append(~whole, False)[cells.codes], columns, [name], "a whole number of a time")
    return np.append(numbers, np.nan)[cells.codes]


def _minutes(
    cells: Coded, columns: Columns, name: str, role: str, fitted: Field | None
) -> tuple[Floats, Field]:
    """(n,) the minutes since midnight that a column adds."""
    text = [str(level) for level in cells.levels]
    clocks = [*map(time_of_day, text)]
    if any(clock is not None for clock in clocks):
        minutes = np.array([*(np.inf if c is None else c / MINUTE for c in clocks), np.nan])
        form = "hh:mm:ss" if any(cell.count(":") > 1 for cell in text) else "hh:mm"
        minutes, field = minutes[cells.codes], Field(name, "count", form)
    else:
        numbers = _numbers(cells, columns, name)
        most = np.nanmax(numbers, initial=0)
        # The hours, or the day's half or quarter hours, as energy markets number them.
        size = 1 if role == "minute" else 60 if most <= 25 else 30 if most <= 50 else 15
        field = fitted or Field(name, "count", "hhmm" if most > 100 else "number", size)
        minutes = numbers * field.minutes
        if field.form == "hhmm":
            minutes = np.where(numbers % 100 > 59, np.inf, numbers // 100 * 60 + numbers % 100)
    _refuse(minutes > (59 if role == "minute" else 1440), columns, [name], "a time of day")
    return minutes, field


def _refuse(wrong: Bools, columns: Columns, names: Sequence[str], wanted: str) -> None:
    if wrong.any():
        where = columns.where(int(wrong.argmax()))
        raise TandemfitError(f"What stands under {listing(names)} in {where} is not {wanted}.")


def _no_time(names: Sequence[str]) -> TandemfitError:
    return TandemfitError(
        f"The columns {listing(names)} do not make a time. Several can be a year and its week, "
        "month or quarter; a year, month and day; or either kind of date with an hour or a clock."
    )
