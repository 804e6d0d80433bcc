"""Long and wide frames as sorted points: which column is what, and missing marks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.table import Columns, Place, as_columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import stable_order
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import counted, find_name, listing, match_name, quoted
from tandemfit.forecast._series.calendar import Calendar, find_calendar
from tandemfit.forecast._series.covariates import KnownCells, read_known, read_numbers, text_columns
from tandemfit.forecast._series.roles import DEFAULT_ID, DEFAULT_TARGET, DEFAULT_TIME, SeriesRoles
from tandemfit.forecast._series.times import TimeType, read_times
from tandemfit.forecast._series.writing import FrameStyle

_MISSING_MARKS = (-99999.0, -9999.9, -9999.0, -999.9, -999.0)


@dataclass(frozen=True)
class Points:
    """A frame's rows as (n,) arrays, sorted by series and then time."""

    labels: Labels
    series: Ints
    stamps: Ints
    values: Floats
    known: KnownCells
    kinds: NDArray[np.object_]
    """(T,) as in `SeriesSet`."""
    style: FrameStyle

    def take(self, index: Any) -> "Points":
        arrays = {name: getattr(self, name)[index] for name in ("series", "stamps", "values")}
        return replace(self, known=self.known.take(index), **arrays)

    def name(self, row: int) -> str:
        return quoted(self.labels.values[self.series[row] :][:1].tolist()[0])

    def calendar(self, freq: str | int | None) -> Calendar:
        follows = np.r_[False, self.series[1:] == self.series[:-1]]
        before = np.where(follows, np.roll(self.stamps, 1), self.stamps)
        time = self.style.time_type
        return find_calendar(before, self.stamps, dated=time.dated, zone=time.zone, freq=freq)


def read_points(
    table: Any,
    roles: SeriesRoles,
    fitted: FrameStyle | None = None,
    *,
    text: Collection[str] | None = None,
    as_they_stand: bool = False,
    place: Place | None = None,
) -> Points:
    """The points in a frame, read as a ``fitted`` one was.

    ``text`` names the known columns that hold labels, where that is settled. ``as_they_stand``
    keeps every row, in the frame's order.
    """
    table, columns = open_frame(table, roles, "The data", place)
    time = time_column(columns, roles)
    stamps, present, time_type = read_times(
        table, columns, time, plain_integers=str(roles.freq).isdigit()
    )
    known_names = [find_name(name, columns.names) for name in roles.known]
    if text is None:
        text = fitted.covariates.text if fitted else text_columns(columns, roles.known)
    known = read_known(columns, roles.known, text, roles.missing_value)
    ids = id_columns(columns, roles)
    targets = _target_columns(columns, roles, ids, [time, *ids, *known_names])
    values = read_numbers(columns, targets, roles.missing_value)
    # A fitted series keeps its kind, so newer data need not repeat it.
    grouped = not fitted or all(match_name(name, columns.names) for name in roles.share_within)
    share_within = roles.share_within if grouped else ()
    _warn_of_marks(values, targets)

    if ids:
        labels, series = Labels.of([columns.factor(name) for name in ids], len(columns))
        present = present & (series >= 0)
        kinds = _kinds(columns, share_within, labels, series)
    elif share_within:
        raise TandemfitError(
            "share_within= (--share-within) labels the series of a long table, and this one has no "
            "id. Name it with id_col= (--id)."
        )
    else:
        names = Coded(np.arange(len(targets)), np.array(targets, dtype=object))
        labels, codes = Labels.of([names], len(targets))
        rows = np.tile(np.arange(len(columns)), len(targets))
        series, stamps, known = np.repeat(codes, len(columns)), stamps[rows], known.take(rows)
        kinds = _kinds(columns, (), labels, series)
    if not present.all():
        notify(f"Left out {counted(int((~present).sum()), 'row')} without a time or an id.")
    style = FrameStyle.of(table, columns, ids, roles.ids, roles.times[0], roles.target, time_type)
    points = Points(labels, series, stamps, values.T.ravel(), known, kinds, style)
    if len(targets) > 1:
        # An empty cell in a wide frame is no row of that series, so each ends at its last value.
        present, filled = np.tile(present, len(targets)), ~np.isnan(points.values)
        planned = bool(roles.known) & (stamps > stamps[present & filled].max(initial=-(2**62)))
        present &= as_they_stand | filled | planned
    points = points if present.all() else points.take(present)
    if np.isnan(points.values).all():
        raise TandemfitError(f"There is no value to forecast in {listing(targets)}.")
    if (np.diff(points.series) < 0).any():
        points = points.take(stable_order(points.series))
    if not as_they_stand and ((np.diff(points.series) == 0) & (np.diff(points.stamps) < 0)).any():
        points = points.take(np.lexsort((points.stamps, points.series)))
    return points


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


def time_column(columns: Columns, roles: SeriesRoles, where: str = "the data") -> str:
    if roles.times != (DEFAULT_TIME,) or match_name(DEFAULT_TIME, columns.names):
        return find_name(roles.times[0], columns.names, where)
    dates = [name for name in columns.names if columns.kind(name) == "date"]
    if len(dates) == 1:
        return dates[0]
    raise TandemfitError(
        f"There is no column 'ds' in {where}, and no single column of dates. Say which of "
        f"{listing(dates or columns.names, 12, last='or')} is the time with time_col= (--time)."
    )


def id_columns(columns: Columns, roles: SeriesRoles, where: str = "the data") -> list[str]:
    if roles.ids == (DEFAULT_ID,) and not match_name(DEFAULT_ID, columns.names):
        return []
    return [find_name(name, columns.names, where) for name in roles.ids]


def _target_columns(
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


def _kinds(
    columns: Columns, names: Sequence[str], labels: Labels, series: Ints
) -> NDArray[np.object_]:
    """(T,) the label that ``share_within`` gives each series, as text; '' where it has none."""
    kinds = np.full(len(labels), "", dtype=object)
    if not names:
        return kinds
    factors = [columns.factor(find_name(name, columns.names)) for name in names]
    groups, codes = Labels.of(factors, len(columns))
    rows = np.flatnonzero((series >= 0) & (codes >= 0))
    own = np.full(len(labels), -1)
    own[series[rows]] = codes[rows]
    parts = zip(*(part.tolist() for part in groups.parts), strict=True)
    text = np.array([*(", ".join(map(as_text, label)) for label in parts), ""], dtype=object)
    if (differs := own[series[rows]] != codes[rows]).any():
        row = rows[differs.argmax()]
        raise TandemfitError(
            f"Series {quoted(labels.values.tolist()[series[row]])} is both "
            f"{quoted(text[codes[row]])} and {quoted(text[own[series[row]]])} in {listing(names)}. "
            "share_within= (--share-within) needs one label for each series."
        )
    return text[own]


def _warn_of_marks(values: Floats, names: list[str]) -> None:
    low = values[values < 0.5 * _MISSING_MARKS[-1]]
    for mark in _MISSING_MARKS:
        count = int((low == mark).sum())
        if count > ((low != mark) & (np.abs(low / mark - 1) < 0.5)).sum():
            where = [n for n, has in zip(names, (values == mark).any(axis=0), strict=True) if has]
            notify(
                f"{mark:g} occurs {counted(count, 'time')} in {listing(where)}, and is taken as a "
                f"real value. If it marks missing data, give missing_value={mark:g} "
                f"(--missing-value {mark:g})."
            )


def require_same_time(time_type: TimeType, calendar: Calendar, what: str) -> None:
    def describe(dated: bool, zone: str | None) -> str:
        return f"dates {'with' if zone else 'without'} a time zone" if dated else "whole numbers"

    theirs = describe(time_type.dated, time_type.zone)
    ours = describe(calendar.clock != "integer", calendar.zone)
    if theirs != ours:
        raise TandemfitError(f"The times in {what} are {theirs}, but the model's are {ours}.")
