"""Frames of any layout as sorted points: which column is what."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.look_alikes import report_look_alikes
from tandemfit._columns.missing_codes import Fringe, report_codes
from tandemfit._columns.table import Columns, Place, as_columns
from tandemfit._columns.vectors import Coded, code_values
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import stable_order
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import counted, find_name, listing, match_name, quoted
from tandemfit.forecast._series.across import row_names, time_names, with_blanks
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.covariates import KnownCells, read_known, read_numbers, text_columns
from tandemfit.forecast._series.fields import read_fields, role_of
from tandemfit.forecast._series.frequency import find_calendar
from tandemfit.forecast._series.periods import DAY
from tandemfit.forecast._series.roles import DEFAULT_ID, DEFAULT_TARGET, DEFAULT_TIME, SeriesRoles
from tandemfit.forecast._series.time_type import TimeType
from tandemfit.forecast._series.times import Times, in_zone, read_times
from tandemfit.forecast._series.writing import FrameStyle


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

    def calendar(self, roles: SeriesRoles) -> Calendar:
        return find_calendar(self.series, self.stamps, self.style.time_type, roles)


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
    # A fitted series keeps its kind, so newer data need not repeat it.
    if fitted and not all(match_name(name, columns.names) for name in roles.share_within):
        roles = replace(roles, share_within=())
    if across := _times_across(columns, roles):
        points, present = _read_across(table, columns, across, roles, fitted)
    else:
        if text is None:
            text = fitted.covariates.text if fitted else text_columns(columns, roles.known)
        points, present = _read_down(table, columns, roles, fitted, text, as_they_stand)
    points = points if present.all() else points.take(present)
    if (np.diff(points.series) < 0).any():
        points = points.take(stable_order(points.series))
    if not as_they_stand and ((np.diff(points.series) == 0) & (np.diff(points.stamps) < 0)).any():
        points = points.take(np.lexsort((points.stamps, points.series)))
    return points


def _read_down(
    table: Any,
    columns: Columns,
    roles: SeriesRoles,
    fitted: FrameStyle | None,
    text: Collection[str],
    as_they_stand: bool,
) -> tuple[Points, Bools]:
    """The unsorted points of a long or wide frame, and which of them to keep."""
    time, ids = time_columns(columns, roles), id_columns(columns, roles)
    known_names = [find_name(name, columns.names) for name in roles.known]
    labels, series = _series(columns, ids, [*map(columns.factor, ids)])
    stamps, present, time_type = read_time(table, columns, roles, series, fitted)
    known = read_known(columns, roles.known, text, roles.missing_value)
    targets = _target_columns(columns, roles, ids, [*time, *ids, *known_names])
    values = read_numbers(columns, targets, roles.missing_value)
    numbers = zip(known_names, known.values.T, known.labels, strict=True)
    _report_codes(
        dict(zip(targets, values.T, strict=True))
        | {name: cells for name, cells, its_labels in numbers if its_labels is None}
    )
    _require_rows(present, f"The time column {listing(time)} is empty.")
    present = present & (series >= 0)
    _require_rows(
        present[:, None] & ~np.isnan(values),
        f"There is no value to forecast in {listing(targets)}.",
    )
    if not present.all():
        notify(f"Left out {counted(int((~present).sum()), 'row')} without a time or an id.")
    kinds = _kinds(columns, roles.share_within, labels, series)
    if not ids:
        if roles.share_within:
            raise TandemfitError(
                "share_within= (--share-within) labels the series of a long table, and this one "
                "has no id. Name it with id_col= (--id)."
            )
        names = Coded(np.arange(len(targets)), np.array(targets, dtype=object))
        labels, codes = Labels.of([names], len(targets))
        rows = np.tile(np.arange(len(columns)), len(targets))
        series, stamps, known = np.repeat(codes, len(columns)), stamps[rows], known.take(rows)
        kinds, present = _kinds(columns, (), labels, series), present[rows]
    style = FrameStyle.of(table, columns, ids, roles, time_type)
    points = Points(labels, series, stamps, values.T.ravel(), known, kinds, style)
    if len(targets) > 1 and not as_they_stand:
        # An empty cell in a wide frame is no row of that series, so each ends at its last value.
        filled = ~np.isnan(points.values)
        present &= filled | (bool(roles.known) & (stamps > stamps[present & filled].max()))
    return points, present


def _read_across(
    table: Any, columns: Columns, across: list[str], roles: SeriesRoles, fitted: FrameStyle | None
) -> tuple[Points, Bools]:
    """As `_read_down`, for a frame with a column for each time."""
    if roles.known:
        raise TandemfitError(
            "The table has a column for each time, which leaves no place for known= (--known). "
            "Give a long table: an id, a time, the value and the known columns in each row."
        )
    taken = set(across)
    others = [name for name in columns.names if name not in taken]
    values = read_numbers(columns, across, roles.missing_value)
    filled = np.asarray(~np.isnan(values).all(axis=1))
    _require_rows(filled, f"There is no value to forecast in {listing(across)}.")
    ids = id_columns(columns, roles) or row_names(columns, others, filled)
    notify(
        f"Took the columns from {quoted(across[0])} to {quoted(across[-1])} as the times, and each "
        f"row as a series{f' named by {listing(ids)} (--id)' if ids else ''}."
    )
    if ids:
        labels, series = _series(columns, ids, with_blanks([*map(columns.factor, ids)]))
    else:
        index = table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(len(columns))
        labels, series = Labels.of([code_values(index.to_numpy())], len(columns))
    header = pd.DataFrame({roles.times[0]: across})
    place = Place(columns.place.name, lambda _: "the header")
    stamps, _, time_type = read_time(
        header, as_columns(header, place=place), roles, np.zeros(len(across), np.intp), fitted
    )
    if time_type.kind == "datetime" and columns.place.judged and not (stamps % DAY).any():
        time_type = replace(time_type, kind="date")
    _report_codes({f"{across[0]} to {across[-1]}": values.T.ravel()})
    keep = ~np.isnan(values) & (series >= 0)[:, None]
    _require_rows(keep, "No row has both an id and a value.")
    if unnamed := int(((series < 0) & filled).sum()):
        notify(f"Left out {counted(unnamed, 'row')} without an id.")
    points = Points(
        labels,
        np.repeat(series, len(across)),
        np.tile(stamps, len(series)),
        values.ravel(),
        KnownCells(np.empty((values.size, 0)), ()),
        _kinds(columns, roles.share_within, labels, series),
        FrameStyle.of(table, columns, ids, roles, time_type),
    )
    return points, keep.ravel()


def _times_across(columns: Columns, roles: SeriesRoles) -> list[str]:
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


def _series(columns: Columns, ids: Sequence[str], factors: Sequence[Coded]) -> tuple[Labels, Ints]:
    labels, series = Labels.of(factors, len(columns))
    _require_rows(series >= 0, f"The id column {listing(ids, last='or')} is empty in every row.")
    for name, levels in zip(ids, labels.levels, strict=True):
        report_look_alikes(name, levels)
    return labels, series


def _require_rows(usable: Bools, message: str) -> None:
    if not usable.any():
        raise TandemfitError(message)


def _report_codes(columns: Mapping[str, Floats]) -> None:
    fringes = {name: Fringe.of(values) for name, values in columns.items()}
    report_codes(fringes, "give missing_value={}")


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


def require_same_time(time_type: TimeType, calendar: Calendar, what: str) -> None:
    def describe(dated: bool, zone: str | None) -> str:
        return f"dates {'with' if zone else 'without'} a time zone" if dated else "whole numbers"

    theirs = describe(time_type.dated, time_type.zone)
    ours = describe(calendar.clock != "integer", calendar.zone)
    if theirs != ours:
        raise TandemfitError(f"The times in {what} are {theirs}, but the model's are {ours}.")
