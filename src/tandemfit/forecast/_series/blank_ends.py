"""Rows without a value at the end of the data: the steps that the user wants forecast."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.reading import Points
from tandemfit.forecast._series.roles import SeriesRoles


@dataclass(frozen=True)
class Ends:
    """How the rows of all series end."""

    last_value: int
    last_row: int
    all_blank: bool
    """Whether every series ends in a row without a value."""
    blanks_within: bool

    @classmethod
    def of(cls, points: Points) -> "Ends":
        blank, end = np.isnan(points.values), int(points.stamps.max())
        if not blank.any():
            return cls(end, end, False, False)
        last = np.diff(points.series, append=-1) != 0
        return cls(
            int(points.stamps[~blank].max()),
            end,
            bool(blank[last].all()),
            bool((blank & ~_trailing(points)).any()),
        )

    @classmethod
    def merge(cls, parts: Sequence["Ends"]) -> "Ends":
        return cls(
            max(part.last_value for part in parts),
            max(part.last_row for part in parts),
            all(part.all_blank for part in parts),
            any(part.blanks_within for part in parts),
        )

    def coming(self, points: Points, calendar: Calendar, roles: SeriesRoles) -> Bools:
        """(n,) the rows that lie ahead. Blanks beside another series' values are only gaps."""
        ticks = calendar.ticks(np.array([self.last_value, self.last_row]))
        steps = (ticks[1] - ticks[0]) // calendar.step
        # Data with blanks all along may well end in a few more, or write its zeros so.
        usual = steps < roles.horizon or (roles.gaps == "zero" and not roles.known)
        if not steps or (self.blanks_within and usual):
            return np.zeros(len(points.values), dtype=bool)
        last = np.diff(points.series, append=-1) != 0
        end = points.stamps[last][np.cumsum(last) - last]
        # Series whose rows stop at different times each have a future of their own.
        own = (end < self.last_row) & (self.all_blank | (end > self.last_value))
        return np.where(own, _trailing(points), points.stamps > self.last_value)


def _trailing(points: Points) -> Bools:
    """(n,) the rows after their series' last value."""
    observed = np.where(np.isnan(points.values), len(points.labels), points.series)
    return np.asarray(np.minimum.accumulate(observed[::-1])[::-1] != points.series)
