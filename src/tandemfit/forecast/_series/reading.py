"""Frames of any layout as sorted points."""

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
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._text import counted, find_name, listing, match_name, quoted
from tandemfit.forecast._series.across import row_names, with_blanks
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.covariates import KnownCells, read_known, read_numbers, text_columns
from tandemfit.forecast._series.frames import (
    id_columns,
    open_frame,
    read_time,
    target_columns,
    time_columns,
    times_across,
)
from tandemfit.forecast._series.frequency import find_calendar
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.writing import FrameStyle


@dataclass(frozen=True)
class Points:
    """A frame's rows as (n,) arrays, sorted by series and then time."""

    labels: Labels
    series: Ints
    stamps: Ints
    values: Floats
    known: KnownCells
    past: Floats
    """(n, p) the columns that are known only up to the origin."""
    kinds: NDArray[np.object_]
    """(T,) as in `SeriesSet`."""
    style: FrameStyle

    def take(self, index: Any) -> "Points":
        arrays = {
            name: getattr(self, name)[index] for name in ("series", "stamps", "values", "past")
        }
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
    if across := times_across(columns, roles):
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
    past_names = [find_name(name, columns.names) for name in roles.past]
    labels, series = _series(columns, ids, [*map(columns.factor, ids)])
    stamps, present, time_type = read_time(table, columns, roles, series, fitted)
    known = read_known(columns, roles.known, text, roles.missing_value)
    targets = target_columns(columns, roles, ids, [*time, *ids, *known_names, *past_names])
    past = read_numbers(columns, past_names, roles.missing_value)
    values = read_numbers(columns, targets, roles.missing_value)
    numbers = zip(known_names, known.values.T, known.labels, strict=True)
    _report_codes(
        dict(zip([*targets, *past_names], [*values.T, *past.T], strict=True))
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
        kinds, present, past = _kinds(columns, (), labels, series), present[rows], past[rows]
    style = FrameStyle.of(table, columns, ids, roles, time_type)
    points = Points(labels, series, stamps, values.T.ravel(), known, past, kinds, style)
    if len(targets) > 1 and not as_they_stand:
        # An empty cell in a wide frame is no row of that series, so each ends at its last value.
        filled = ~np.isnan(points.values)
        present &= filled | (bool(roles.known) & (stamps > stamps[present & filled].max()))
    return points, present


def _read_across(
    table: Any, columns: Columns, across: list[str], roles: SeriesRoles, fitted: FrameStyle | None
) -> tuple[Points, Bools]:
    """As `_read_down`, for a frame with a column for each time."""
    if role := "known" if roles.known else "past" if roles.past else None:
        raise TandemfitError(
            f"The table has a column for each time, which leaves no place for {role}= (--{role}). "
            f"Give a long table: an id, a time, the value and the {role} columns in each row."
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
        np.empty((values.size, 0)),
        _kinds(columns, roles.share_within, labels, series),
        FrameStyle.of(table, columns, ids, roles, time_type),
    )
    return points, keep.ravel()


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
