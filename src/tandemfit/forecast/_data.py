"""The series that a forecaster was given, and the facts about them that fitting starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.shards import Shards
from tandemfit.forecast._dask import read_dask
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.grid import read_series
from tandemfit.forecast._series.reading import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.times import read_moment
from tandemfit.forecast._series.writing import FrameStyle


@dataclass(frozen=True)
class Census:
    """A few numbers for each of the T series, in the order of their labels."""

    labels: Labels
    lengths: Ints
    last: Ints
    signed: Bools


@dataclass(frozen=True)
class Data:
    parts: Shards[SeriesSet]
    """Each series lies whole in one part."""
    calendar: Calendar
    style: FrameStyle

    @cached_property
    def census(self) -> Census:
        def count(part: SeriesSet) -> tuple[Labels, Ints, Ints, Bools]:
            signed = np.logical_or.reduceat(part.values < 0, part.offsets)
            return part.labels, part.lengths, part.last, signed

        sets, *facts = zip(*self.parts.collect(count), strict=True)
        labels = Labels.union(sets)
        order = np.argsort(np.concatenate([own.index_in(labels) for own in sets]))
        return Census(labels, *(np.concatenate(fact)[order] for fact in facts))

    def until(self, origin: object) -> "Data":
        """Each series up to its own end, the latest end, or a given time; gaps fill the rest."""
        if isinstance(origin, str) and origin == "own":
            return self
        if isinstance(origin, str) and origin == "common":
            tick = int(self.census.last.max())
        else:
            stamp = np.array([read_moment(origin, self.style.time_type)])
            ticks = self.calendar.ticks(stamp)
            tick = int(ticks[0] - (self.calendar.stamps(ticks) > stamp)[0])
        first = self.census.last - (self.census.lengths - 1) * self.calendar.step
        if tick < first.min():
            raise TandemfitError(f"The origin {origin} is before the start of every series.")
        return self._resized(lambda part: part.lengths_until(tick))

    def without_last(self, count: int) -> "Data":
        return self._resized(lambda part: part.lengths - count)

    def _resized(self, lengths: Callable[[SeriesSet], Ints]) -> "Data":
        def resize(part: SeriesSet) -> list[SeriesSet]:
            resized = part.resized(lengths(part))
            return [resized] if len(resized) else []

        return replace(self, parts=self.parts.expand(resize))


def open_data(table: Any, roles: SeriesRoles, calendar: Calendar | None = None) -> Data:
    """Read a frame of any library, on the given calendar or else on its own."""
    if isinstance(table, Data):
        return table
    if is_dask(table):
        return Data(*read_dask(table, roles, calendar))
    series, style = read_series(table, roles, calendar)
    return Data(Shards([series]), series.calendar, style)
