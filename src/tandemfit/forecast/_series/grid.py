"""Points placed on their calendar: repeated times, times off the grid, and gaps."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import require_memory
from tandemfit._text import counted, listing, quoted
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.reading import Points, SeriesRoles, read_points, require_same_time
from tandemfit.forecast._series.series_set import SeriesSet, subset
from tandemfit.forecast._series.writing import FrameStyle


def read_series(
    table: Any, roles: SeriesRoles, calendar: Calendar | None = None
) -> tuple[SeriesSet, FrameStyle]:
    """The series in a frame, on the given calendar or else on their own."""
    points = read_points(table, roles)
    if calendar is not None:
        require_same_time(points.style.time_type, calendar, "the new data")
    calendar = calendar or points.calendar(roles.freq)
    return place_on_grid(points, calendar, roles), points.style


def read_by_position(table: Any, roles: SeriesRoles) -> tuple[SeriesSet, FrameStyle]:
    """The series with their rows as they stand: repeats and jumps in time are not looked at."""
    points = read_points(table, roles, as_they_stand=True)
    lengths = np.bincount(points.series, minlength=len(points.labels))
    begins = np.cumsum(lengths) - lengths
    if (empty := np.isnan(points.values[begins])).any():
        name = points.name(begins[empty.argmax()])
        raise TandemfitError(f"Rows are taken by position, and series {name} has no first value.")
    try:
        calendar = points.calendar(roles.freq)
    except TandemfitError:
        if roles.freq is not None:
            raise
        calendar = Calendar("integer")
    first = calendar.ticks(points.stamps[begins])
    placed = SeriesSet(points.labels, calendar, first, lengths, points.values, points.known)
    _fill_known(placed, int(np.isnan(points.known).sum()), roles)
    _treat_gaps(placed, roles.gaps)
    return placed, points.style


def place_on_grid(points: Points, calendar: Calendar, roles: SeriesRoles) -> SeriesSet:
    """Give every step between a series' first value and its last row a place."""
    points = _from_first_values(_without_repeats(points, calendar, roles))
    series = points.series
    begins = np.flatnonzero(np.diff(series, prepend=-1))
    inverse, distinct = pd.factorize(points.stamps)
    ticks = calendar.ticks(distinct)[inverse]
    position, remainder = np.divmod(ticks - ticks[begins][series], calendar.step)
    off_grid = ~calendar.holds(distinct)[inverse] | (remainder != 0)
    if off_grid.any():
        row = int(off_grid.argmax())
        raise TandemfitError(
            f"The time {calendar.show(points.stamps[row])} of series {points.name(row)} is not on "
            f"the grid of frequency {calendar.name!r} that starts at "
            f"{calendar.show(points.stamps[begins[series[row]]])}. Correct it, or resample the "
            "data to regular times."
        )
    lengths = np.maximum.reduceat(position, begins) + 1
    size = float(lengths.sum(dtype=np.float64))
    if size > 100 * len(series) + 1e5:
        row = int(np.diff(position).argmax())
        raise TandemfitError(
            f"At frequency {calendar.name!r} over 99% of the times are missing; series "
            f"{points.name(row)} jumps from {calendar.show(points.stamps[row])} to "
            f"{calendar.show(points.stamps[row + 1])}. Correct that, or resample the data."
        )
    require_memory(size * 32 * (1 + len(roles.known)), "the series, with their gaps,")
    values = np.full(int(size), np.nan)
    known = np.full((len(values), len(roles.known)), np.nan)
    place = (np.cumsum(lengths) - lengths)[series] + position
    values[place], known[place] = points.values, points.known
    placed = SeriesSet(points.labels, calendar, ticks[begins], lengths, values, known)
    _fill_known(placed, int(np.isnan(points.known[~np.isnan(points.values)]).sum()), roles)
    _treat_gaps(placed, roles.gaps)
    return placed


def _without_repeats(points: Points, calendar: Calendar, roles: SeriesRoles) -> Points:
    repeats = np.r_[False, (np.diff(points.series) == 0) & (np.diff(points.stamps) == 0)]
    if not repeats.any():
        return points
    count, row = int(repeats.sum()), int(repeats.argmax())
    if roles.duplicates == "error":
        many = count > 0.2 * len(repeats)
        raise TandemfitError(
            f"Series {points.name(row)} has the time {calendar.show(points.stamps[row])} more than "
            f"once ({counted(count, 'repeat')} in all). "
            + ("If the rows are of several series, name them with id_col= (--id). " if many else "")
            + "To keep one value, give duplicates='first' or duplicates='mean'."
        )
    firsts = np.flatnonzero(~repeats)
    kept = points.take(firsts)
    if roles.duplicates == "first":
        return kept
    both = np.c_[points.values, points.known]
    seen = np.add.reduceat(~np.isnan(both), firsts, dtype=np.float64)
    mean = np.add.reduceat(np.nan_to_num(both), firsts) / np.where(seen > 0, seen, np.nan)
    return replace(kept, values=mean[:, 0], known=mean[:, 1:])


def _from_first_values(points: Points) -> Points:
    """Drop the rows before each series' first value, and the series that have none."""
    observed = np.where(np.isnan(points.values), -1, points.series)
    begun = np.maximum.accumulate(observed) == points.series
    if not begun.all():
        notify(f"Left out {counted(int((~begun).sum()), 'empty row')} before a first value.")
        points = points.take(begun)
    has_values = np.bincount(points.series, minlength=len(points.labels)) > 0
    if has_values.all():
        return points
    notify(f"Left out {listing(points.labels.values[~has_values].tolist())}: no values.")
    series = (np.cumsum(has_values) - 1)[points.series]
    return replace(points, labels=subset(points.labels, has_values), series=series)


def _fill_known(placed: SeriesSet, empty_cells: int, roles: SeriesRoles) -> None:
    if not np.isnan(placed.known).any():
        return
    series, _ = placed.points()
    filled = pd.DataFrame(placed.known).groupby(series).ffill().groupby(series).bfill()
    placed.known[:] = filled.to_numpy()
    if np.isnan(placed.known).any():
        row, column = np.argwhere(np.isnan(placed.known))[0]
        label = placed.labels.values.tolist()[series[row]]
        raise TandemfitError(
            f"The known column {quoted(roles.known[column])} is empty throughout series "
            f"{quoted(label)}. Fill it in, or leave it out of known= (--known)."
        )
    if empty_cells:
        notify(f"Filled {counted(empty_cells, 'empty cell')} in known columns from the row before.")


def _treat_gaps(placed: SeriesSet, policy: str) -> None:
    missing = np.flatnonzero(np.isnan(placed.values))
    if not len(missing):
        return
    series = np.searchsorted(placed.offsets, missing, side="right") - 1
    stamp = placed.stamps(series[:1], missing[:1] - placed.offsets[series[:1]])[0]
    found = (
        f"Found {counted(len(missing), 'missing value')} in {len(np.unique(series)):,} series, the "
        f"first in {quoted(placed.labels.values.tolist()[series[0]])} at "
        f"{placed.calendar.show(stamp)}."
    )
    if policy == "error":
        raise TandemfitError(f"{found} Fill them, or give gaps='interpolate' or gaps='zero'.")
    if policy == "zero":
        placed.values[missing] = 0
        notify(f"{found} These gaps count as zeros.")
    else:
        notify(
            f"{found} These gaps are interpolated as inputs and never scored. If they mean that "
            "nothing happened, give gaps='zero'."
        )
