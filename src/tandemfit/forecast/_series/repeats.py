"""One row for each series and time: rounding and gathering stamps, and merging repeats."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._text import counted
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.reading import Points
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.settling import gather, rounded

_CLOCK_CHANGE = (
    "That looks like a clock change: if these are local times, name their zone with time_zone= "
    "(--time-zone), such as Europe/Berlin. "
)


def extent(points: Points, calendar: Calendar) -> tuple[int, int, int]:
    """For rows to be gathered: the first and last stamp with a value, and the longest pause."""
    if calendar.gathered is None:
        return 0, 0, 0
    stamps = np.unique(points.stamps[~np.isnan(points.values)])
    return int(stamps[0]), int(stamps[-1]), int(np.diff(stamps).max(initial=1))


def settle(
    points: Points, calendar: Calendar, roles: SeriesRoles, extents: Sequence[tuple[int, int, int]]
) -> Points:
    """The points with their stamps rounded or gathered. ``extents`` are those of all parts."""
    if calendar.rounding:
        stamps = rounded(points.stamps, calendar.rounding, calendar.zone)
        if (moved := np.abs(stamps - points.stamps)).any():
            notify(
                f"Rounded {counted(int((moved > 0).sum()), 'time')} to the grid of frequency "
                f"{calendar.name!r}, by at most {moved.max() / 1e6:,g} s."
            )
        return replace(points, stamps=stamps)
    if calendar.gathered is None:
        return points
    points = replace(points, stamps=gather(points.stamps, calendar.gathered, calendar.zone))
    notify(f"Took the {roles.duplicates} of the rows in each period of frequency {roles.freq!r}.")
    firsts, lasts, pauses = zip(*extents, strict=True)
    first, last, pause = min(firsts), max(lasts), min(pauses)
    # Had the data gone on, a row would have come within the longest pause that it shows.
    edges = np.array([first, last, first - pause, last + pause])
    own, beyond = gather(edges, calendar.gathered, calendar.zone).reshape(2, 2)
    cut = np.isin(points.stamps, own[own == beyond]) & ~np.isnan(points.values)
    if roles.duplicates != "sum" or not cut.any() or cut.all():
        return points
    shown = " and ".join(map(calendar.show, np.unique(points.stamps[cut])))
    notify(f"Left out the period of {shown}: the data covers only a part, so the sum is too low.")
    return points.take(~cut)


def without_repeats(points: Points, calendar: Calendar, roles: SeriesRoles) -> Points:
    repeats = np.r_[False, (np.diff(points.series) == 0) & (np.diff(points.stamps) == 0)]
    if not repeats.any():
        return points
    count, row = int(repeats.sum()), int(repeats.argmax())
    if roles.duplicates == "error":
        many = count > 0.2 * len(repeats)
        raise TandemfitError(
            f"Series {points.name(row)} has the time {calendar.show(points.stamps[row])} more than "
            f"once ({counted(count, 'repeat')} in all). "
            + (_CLOCK_CHANGE if _at_clock_change(points.stamps[repeats], calendar) else "")
            + ("If the rows are of several series, name them with id_col= (--id). " if many else "")
            + "To add the values up, as for transactions, give duplicates='sum'; to keep one, "
            "duplicates='first' or duplicates='mean'."
        )
    firsts = np.flatnonzero(~repeats)
    kept = points.take(firsts)
    if roles.duplicates == "first":
        return kept
    both = np.c_[points.values, points.past, points.known.values]
    seen = np.add.reduceat(~np.isnan(both), firsts, dtype=np.float64)
    if roles.duplicates == "sum":
        # Sales add up; their prices and flags do not.
        seen[:, 0] = seen[:, 0] > 0
    merged = np.add.reduceat(np.nan_to_num(both), firsts) / np.where(seen > 0, seen, np.nan)
    values, past, known = np.hsplit(merged, [1, 1 + points.past.shape[1]])
    return replace(kept, values=values[:, 0], past=past, known=replace(kept.known, values=known))


def _at_clock_change(stamps: Ints, calendar: Calendar) -> bool:
    """Whether all the stamps lie in the small hours of Sundays, when clocks go back."""
    sunday_night = ((stamps // DAY + 3) % 7 == 6) & (stamps % DAY < DAY // 6)
    return calendar.step_days < 1 and calendar.zone is None and bool(sunday_night.all())
