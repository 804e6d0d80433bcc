"""Which of a frame's columns are the time, the ids and the values."""

from typing import Any

import pandas as pd

from tandemfit._columns.table import Columns, Place, as_columns
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import find_name, listing, match_name, quoted
from tandemfit.forecast._series.across import time_names
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.fields import read_fields, role_of
from tandemfit.forecast._series.roles import DEFAULT_ID, DEFAULT_TARGET, DEFAULT_TIME, SeriesRoles
from tandemfit.forecast._series.time_type import TimeType
from tandemfit.forecast._series.times import Times, in_zone, read_times
from tandemfit.forecast._series.writing import FrameStyle


def open_frame(
    table: Any, roles: SeriesRoles, what: str, place: Place | None = None
) -> tuple[Any, Columns]:
    """The frame with any time or id in its index made a column, and a view of its columns."""
    if isinstance(table, pd.Series):
        table = table.to_frame(DEFAULT_TARGET if table.name is None else table.name)
    if isinstance(table, pd.DataFrame):
        table = table.rename(columns=str)
        levels = [name for name in table.index.names if name is not None and name not in table]
        if levels:
            table = table.reset_index(levels)
        elif (
            isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex)
            and roles.times[0] not in table
        ):
            table = table.reset_index(names=roles.times[0])
    if not hasattr(table, "columns"):
        raise TandemfitError(
            f"{what} must be a pandas, polars or Arrow frame, not a {type(table).__name__}."
        )
    columns = as_columns(table, argument=what, place=place or Place(what.lower()))
    if not len(columns):
        raise TandemfitError(f"{what} has no rows.")
    return table, columns


def time_columns(columns: Columns, roles: SeriesRoles) -> list[str]:
    where = columns.place.name
    if roles.times != (DEFAULT_TIME,) or match_name(DEFAULT_TIME, columns.names):
        return [find_name(name, columns.names, where) for name in roles.times]
    if len(dates := _date_columns(columns)) == 1:
        return dates
    raise TandemfitError(
        f"There is no column 'ds' in {where}, and no single column of dates. Say which of "
        f"{listing(dates or columns.names, 12, last='or')} is the time with time_col= (--time)."
    )


def _date_columns(columns: Columns) -> list[str]:
    return [name for name in columns.names if columns.kind(name) == "date"]


def id_columns(columns: Columns, roles: SeriesRoles) -> list[str]:
    if roles.ids == (DEFAULT_ID,) and not match_name(DEFAULT_ID, columns.names):
        return []
    return [find_name(name, columns.names, columns.place.name) for name in roles.ids]


def target_columns(
    columns: Columns, roles: SeriesRoles, ids: list[str], taken: list[str]
) -> list[str]:
    """The target of a long frame or of a single series; every series of a wide frame."""
    if ids or roles.target != DEFAULT_TARGET or match_name(roles.target, columns.names):
        if roles.target == DEFAULT_TARGET and not match_name(roles.target, columns.names):
            others = listing([name for name in columns.names if name not in taken], 12, last="or")
            raise TandemfitError(
                f"There is no column 'y' in the data. Say what to forecast with target_col= "
                f"(--value){': ' if others else ''}{others}."
            )
        targets = [find_name(roles.target, columns.names)]
    else:
        free = [name for name in columns.names if name not in taken]
        targets = [name for name in free if columns.holds(name) == "number"]
        if not targets:
            raise TandemfitError("The data has no column of numbers to forecast.")
        if left_out := [name for name in free if name not in targets]:
            notify(f"Every column of numbers is a series; left out {listing(left_out)}.")
    if twice := [name for name in dict.fromkeys(taken) if [*taken, *targets].count(name) > 1]:
        raise TandemfitError(
            f"The column {quoted(twice[0])} has two roles. The time, the id, the value and the "
            "known columns must all differ."
        )
    return targets


def times_across(columns: Columns, roles: SeriesRoles) -> list[str]:
    """The columns that are times, where no column holds the times."""
    if len(roles.times) > 1 or match_name(roles.times[0], columns.names):
        return []
    across = time_names(columns.names)
    # Series may be called 1, 2 and 3, and items may have a date of launch. Only the times of a
    # wide table differ in every row.
    for name in set(columns.names).difference(across) if across and len(columns) > 2 else ():
        if columns.kind(name) == "date" or (role_of(name) and not columns.place.judged):
            codes, levels = columns.factor(name)
            if len(levels) == (codes >= 0).sum():
                return []
    return across


def read_time(
    table: Any, columns: Columns, roles: SeriesRoles, series: Ints, fitted: FrameStyle | None
) -> Times:
    """The time of each row, from one column or several. ``series`` are the rows' (n,) codes."""
    names, like = time_columns(columns, roles), fitted.time_type if fitted else None
    if len(names) > 1:
        times = read_fields(table, columns, names, like)
    else:
        times = read_times(table, columns, names[0], like, plain=str(roles.freq).isdigit())
    return in_zone(times, series, roles.time_zone, like)


def require_same_time(time_type: TimeType, calendar: Calendar, what: str) -> None:
    def describe(dated: bool, zone: str | None) -> str:
        return f"dates {'with' if zone else 'without'} a time zone" if dated else "whole numbers"

    theirs = describe(time_type.dated, time_type.zone)
    ours = describe(calendar.clock != "integer", calendar.zone)
    if theirs != ours:
        raise TandemfitError(f"The times in {what} are {theirs}, but the model's are {ours}.")
