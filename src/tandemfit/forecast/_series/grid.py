"""Points placed on their calendar: repeated times, times off the grid, and gaps."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_HORIZON, require_memory
from tandemfit._text import counted, listing, quoted
from tandemfit.forecast._series.blank_ends import Ends
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.covariates import Covariates, KnownCells
from tandemfit.forecast._series.reading import Points, read_points, require_same_time
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet, subset
from tandemfit.forecast._series.writing import FrameStyle


def read_series(
    table: Any, roles: SeriesRoles, fitted: tuple[Calendar, FrameStyle] | None = None
) -> tuple[SeriesSet, FrameStyle]:
    """The series in a frame, read as the ``fitted`` ones were or else on their own terms."""
    if fitted is None:
        points = read_points(table, roles)
        calendar = points.calendar(roles.freq)
        covariates = Covariates.of(roles.known, [points.known.tally()])
    else:
        points = read_points(table, roles, fitted[1])
        calendar, covariates = fitted[0], fitted[1].covariates
        require_same_time(points.style.time_type, calendar, "the new data")
    placed = place_on_grid(points, calendar, roles, covariates, Ends.of(points))
    return placed, replace(points.style, covariates=covariates)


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
    covariates = Covariates.of(roles.known, [points.known.tally()])
    known, plan = covariates.encode(points.known), np.empty((len(lengths), 0, len(covariates)))
    placed = SeriesSet(
        points.labels, calendar, first, lengths, points.values, known, points.kinds, plan
    )
    _fill_known(placed, int(np.isnan(known).sum()), covariates)
    _treat_gaps(placed, roles.gaps)
    return placed, replace(points.style, covariates=covariates)


def place_on_grid(
    points: Points, calendar: Calendar, roles: SeriesRoles, covariates: Covariates, ends: Ends
) -> SeriesSet:
    """Give every step between a series' first value and its end a place."""
    encoded = KnownCells(covariates.encode(points.known), (None,) * len(covariates))
    points = _without_repeats(replace(points, known=encoded), calendar, roles)
    points = _from_first_values(points)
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
    if is_mostly_gaps(size, len(series)):
        row = int(np.diff(position).argmax())
        raise TandemfitError(
            f"At frequency {calendar.name!r} over 99% of the times are missing; series "
            f"{points.name(row)} jumps from {calendar.show(points.stamps[row])} to "
            f"{calendar.show(points.stamps[row + 1])}. Correct that, or resample the data."
        )
    require_memory(size * 32 * (1 + len(covariates)), "the series, with their gaps,")
    plan = np.empty((len(lengths), 0, len(covariates)))
    if (coming := ends.coming(points, calendar, roles)).any():
        notify(
            f"The {counted(int(coming.sum()), 'row')} without a value at the end, from "
            f"{calendar.show(points.stamps[coming].min())}, are taken as times to forecast."
        )
        rows = np.flatnonzero(coming)
        np.minimum.at(lengths, series[rows], position[rows])
        plan = _plan(series[rows], position[rows], points.known.values[rows], lengths)
        points, series, position = points.take(~coming), series[~coming], position[~coming]
    values = np.full(lengths.sum(), np.nan)
    known = np.full((len(values), len(covariates)), np.nan)
    place = (np.cumsum(lengths) - lengths)[series] + position
    values[place], known[place] = points.values, points.known.values
    placed = SeriesSet(
        points.labels, calendar, ticks[begins], lengths, values, known, points.kinds, plan
    )
    empty = np.isnan(points.known.values[~np.isnan(points.values)])
    _fill_known(placed, int(empty.sum()), covariates)
    _treat_gaps(placed, roles.gaps)
    return placed


def is_mostly_gaps(size: float, rows: int) -> bool:
    """Whether ``size`` points are out of all proportion to the rows that they would come from."""
    return size > 100 * rows + 1e5


def _plan(series: Ints, position: Ints, known: Floats, lengths: Ints) -> Floats:
    """(T, m, k) the known values of rows that lie after the ends of their series."""
    step = position - lengths[series]
    shape = len(lengths), min(int(step.max()) + 1, MAX_HORIZON), known.shape[1]
    require_memory(8.0 * math.prod(shape), "holding the rows to forecast")
    plan, kept = np.full(shape, np.nan), step < shape[1]
    plan[series[kept], step[kept]] = known[kept]
    return plan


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
            + "To add the values up, as for transactions, give duplicates='sum'; to keep one, "
            "duplicates='first' or duplicates='mean'."
        )
    firsts = np.flatnonzero(~repeats)
    kept = points.take(firsts)
    if roles.duplicates == "first":
        return kept
    both = np.c_[points.values, points.known.values]
    seen = np.add.reduceat(~np.isnan(both), firsts, dtype=np.float64)
    if roles.duplicates == "sum":
        # Sales add up; their prices and flags do not.
        seen[:, 0] = seen[:, 0] > 0
    merged = np.add.reduceat(np.nan_to_num(both), firsts) / np.where(seen > 0, seen, np.nan)
    return replace(kept, values=merged[:, 0], known=replace(kept.known, values=merged[:, 1:]))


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
    labels, kinds = subset(points.labels, has_values), points.kinds[has_values]
    return replace(points, labels=labels, series=series, kinds=kinds)


def _fill_known(placed: SeriesSet, empty_cells: int, covariates: Covariates) -> None:
    if not np.isnan(placed.known).any():
        return
    series, _ = placed.points()
    filled = pd.DataFrame(placed.known).groupby(series).ffill().groupby(series).bfill()
    placed.known[:] = filled.to_numpy()
    if np.isnan(placed.known).any():
        row, column = np.argwhere(np.isnan(placed.known))[0]
        label = placed.labels.values.tolist()[series[row]]
        raise TandemfitError(
            f"The known column {quoted(covariates.sources[column])} is empty throughout series "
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
