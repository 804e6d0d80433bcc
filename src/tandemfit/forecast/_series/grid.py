"""Points placed on their calendar: times off the grid and gaps."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tandemfit._columns.table import Place
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_HORIZON, require_memory
from tandemfit._text import counted, listing, quoted
from tandemfit.forecast._series.blank_ends import Ends
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.covariates import Covariates, KnownCells
from tandemfit.forecast._series.frames import require_same_time
from tandemfit.forecast._series.reading import Points, read_points
from tandemfit.forecast._series.repeats import extent, settle, without_repeats
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet, subset
from tandemfit.forecast._series.writing import FrameStyle

_ROWS_TO_TELL = 8
"""Fewer rows of a sparse series can lie evenly apart by chance."""


def read_series(
    table: Any,
    roles: SeriesRoles,
    fitted: tuple[Calendar, FrameStyle] | None = None,
    place: Place | None = None,
) -> tuple[SeriesSet, FrameStyle]:
    """The series in a frame, read as the ``fitted`` ones were or else on their own terms."""
    if fitted is None:
        points = read_points(table, roles, place=place)
        calendar = points.calendar(roles)
        covariates = Covariates.of(roles.known, [points.known.tally()])
    else:
        points = read_points(table, roles, fitted[1], place=place)
        calendar, covariates = fitted[0], fitted[1].covariates
        require_same_time(points.style.time_type, calendar, "the new data")
    points = settle(points, calendar, roles, [extent(points, calendar)])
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
        calendar = points.calendar(roles)
    except TandemfitError:
        if roles.freq is not None:
            raise
        calendar = Calendar("integer")
    first = calendar.ticks(points.stamps[begins])
    covariates = Covariates.of(roles.known, [points.known.tally()])
    known, plan = covariates.encode(points.known), np.empty((len(lengths), 0, len(covariates)))
    placed = SeriesSet(
        points.labels,
        calendar,
        first,
        lengths,
        points.values,
        known,
        points.past,
        points.kinds,
        plan,
    )
    _fill_known(placed, int(np.isnan(known).sum()), covariates)
    _treat_gaps(placed, roles.gaps)
    return placed, replace(points.style, covariates=covariates)


def place_on_grid(
    points: Points, calendar: Calendar, roles: SeriesRoles, covariates: Covariates, ends: Ends
) -> SeriesSet:
    """Give every step between a series' first value and its end a place."""
    encoded = KnownCells(covariates.encode(points.known), (None,) * len(covariates))
    points = without_repeats(replace(points, known=encoded), calendar, roles)
    points = _from_first_values(points)
    series = points.series
    begins = np.flatnonzero(np.diff(series, prepend=-1))
    inverse, distinct = pd.factorize(points.stamps)
    ticks = calendar.ticks(distinct)[inverse]
    position, remainder = np.divmod(ticks - ticks[begins][series], calendar.step)
    off_grid = ~calendar.holds(distinct)[inverse] | (remainder != 0)
    if off_grid.any():
        raise _off_grid(points, calendar, off_grid)
    lengths = np.maximum.reduceat(position, begins) + 1
    if roles.freq is None and roles.gaps != "zero" and lengths.sum() > len(series):
        _require_one_frequency(points, calendar, position, begins)
    size = float(lengths.sum(dtype=np.float64))
    if is_mostly_gaps(size, len(series)):
        row = int(np.diff(position).argmax())
        raise TandemfitError(
            f"At frequency {calendar.name!r} over 99% of the times are missing; series "
            f"{points.name(row)} jumps from {calendar.show(points.stamps[row])} to "
            f"{calendar.show(points.stamps[row + 1])}. Correct that, or resample the data."
        )
    require_memory(
        size * 32 * (1 + len(covariates) + len(roles.past)), "the series, with their gaps,"
    )
    plan: Floats = np.empty((len(lengths), 0, len(covariates)))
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
    past = np.full((len(values), len(roles.past)), np.nan)
    place = (np.cumsum(lengths) - lengths)[series] + position
    values[place], known[place], past[place] = points.values, points.known.values, points.past
    placed = SeriesSet(
        points.labels, calendar, ticks[begins], lengths, values, known, past, points.kinds, plan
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


def _off_grid(points: Points, calendar: Calendar, wrong: Bools) -> TandemfitError:
    row = int(wrong.argmax())
    own = np.flatnonzero(points.series == points.series[row])
    # If all the rest are off the first one's grid, it is the first that is off theirs.
    row, other = (own[0], row) if len(own) > 2 and wrong[own[1:]].all() else (row, own[0])
    fix = "Correct it. If the series differ in frequency, forecast them apart."
    if calendar.clock == "cycle":
        fix = "The fit saw no such weekday or hour: fit again with these rows, or leave them out."
    elif calendar.dated:
        fix += (
            " To gather irregular rows into periods, state the period with freq= (--freq), and add "
            "duplicates='sum' or duplicates='mean'."
        )
    return TandemfitError(
        f"The time {calendar.show(points.stamps[row])} of series {points.name(row)} is not on the "
        f"grid of frequency {calendar.name!r} through {calendar.show(points.stamps[other])}. {fix}"
    )


def _require_one_frequency(
    points: Points, calendar: Calendar, position: Ints, begins: Ints
) -> None:
    """Refuse a series that plainly takes longer steps than the rest: quarters beside months."""
    stride, rows = np.gcd.reduceat(position, begins), np.diff(begins, append=len(position))
    span = np.maximum.reduceat(position, begins)
    coarser = (stride > 1) & (rows >= _ROWS_TO_TELL) & ((rows - 1) * stride >= 0.8 * span)
    if coarser.any():
        first = int(coarser.argmax())
        raise TandemfitError(
            f"The series differ in frequency: most are {calendar.name!r} apart, but "
            f"{listing(points.labels.values[coarser].tolist())} only every {stride[first]:,} such "
            "steps. Forecast them apart. If the times between are missing or zero, state freq= "
            "(--freq) or gaps='zero'."
        )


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
