"""Periods that the user knows to be abnormal, and that teach nothing."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._text import find_name, listing, match_name
from tandemfit.forecast._data import Data, Stretch
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.frames import require_same_time
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.time_type import to_wall
from tandemfit.forecast._series.times import read_times
from tandemfit.forecast._series.writing import FrameStyle


@dataclass(frozen=True)
class Exclusions:
    """n periods, with both their ends, by the local clock."""

    start: Ints
    end: Ints
    ids: tuple[tuple[str, ...], ...]
    """Each period's id, part by part, as text; '' matches any."""

    @classmethod
    def read(cls, table: Any, calendar: Calendar, style: FrameStyle) -> "Exclusions":
        if not hasattr(table, "columns"):
            raise TandemfitError(
                f"exclude must be a frame with the columns start and end, not a "
                f"{type(table).__name__}."
            )
        columns = as_columns(table, argument="exclude")
        if not len(columns):
            return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), ())
        names, ends = [find_name(name, columns.names, "exclude") for name in ("start", "end")], []
        for name in names:
            stamps, present, time_type = read_times(table, columns, name, style.time_type)
            if not present.all():
                where = columns.where(int(present.argmin()))
                raise TandemfitError(f"exclude has no {name} in {where}. Give both ends.")
            if time_type.dated != calendar.dated:
                require_same_time(time_type, calendar, "exclude")
            zone = time_type.zone and (calendar.zone or time_type.zone)
            ends.append(to_wall(stamps, zone) if calendar.dated else stamps)
        if (wrong := ends[1] < ends[0]).any():
            where = columns.where(int(wrong.argmax()))
            raise TandemfitError(f"The period in {where} of exclude ends before it starts.")
        found = [match_name(name, columns.names) for name in style.ids]
        if len(found) == 1:
            found = [found[0] or match_name("unique_id", columns.names)]
        if unused := [name for name in columns.names if name not in (*names, *found)]:
            notify(
                f"exclude names its series in {listing(style.ids)}; {listing(unused)} is unused."
            )

        def cells(name: str | None) -> list[str]:
            if name is None:
                return [""] * len(columns)
            codes, levels = columns.factor(name)
            return np.array([*map(as_text, levels.tolist()), ""])[codes].tolist()

        return cls(ends[0], ends[1], tuple(zip(*map(cells, found), strict=True)))

    def _series(self, labels: Labels) -> list[Ints]:
        """The series that each period holds for."""
        names = pd.DataFrame([[*map(as_text, part.tolist())] for part in labels.parts]).T
        rows = [names.groupby(part).indices for part in names]
        every, none = np.arange(len(labels)), np.zeros(0, np.intp)
        named = (
            [own.get(cell, none) for own, cell in zip(rows, cells, strict=False) if cell]
            for cells in self.ids
        )
        return [reduce(np.intersect1d, parts) if parts else every for parts in named]

    def _positions(self, part: SeriesSet) -> tuple[Ints, Ints, Ints]:
        """The series, the first position and the end of each stretch that is excluded."""
        calendar, (series, position) = part.calendar, part.points()
        times, end = part.stamps(series, position), self.end
        if calendar.dated:
            # A date without a time stands for the whole day.
            times = to_wall(times, calendar.zone)
            end = end + (DAY - 1) * (not (np.r_[self.start, end] % DAY).any())
        offsets, found = part.offsets, []
        for period, series in enumerate(self._series(part.labels)):
            for row in series:
                own = times[offsets[row] :][: part.lengths[row]]
                found.append((row, *np.searchsorted(own, [self.start[period], end[period] + 1])))
        rows, first, stop = np.array(found, np.intp).reshape(-1, 3).T
        return rows[first < stop], first[first < stop], stop[first < stop]

    def apply(self, data: Data) -> Data:
        """The data with gaps in place of the periods."""

        def blanked(part: SeriesSet) -> tuple[SeriesSet, list[Stretch], list[Any]]:
            values, offsets, step, stretches = (
                part.values.copy(),
                part.offsets,
                part.calendar.step,
                [],
            )
            for row, first, end in zip(*self._positions(part), strict=True):
                values[offsets[row] + first : offsets[row] + end] = np.nan
                ticks = part.first[row] + step * np.array([first, end - 1])
                stretches.append(Stretch(part.labels.values[row], ticks[0], ticks[1], "excluded"))
            _, position = part.points()
            begin = np.minimum.reduceat(np.where(np.isnan(values), len(values), position), offsets)
            empty = part.labels.values[begin == len(values)].tolist()
            return replace(part, values=values).since(begin % len(values)), stretches, empty

        results = data.parts.map(blanked)
        stretches, empty = zip(*results.collect(lambda own: own[1:]), strict=True)
        if any(empty):
            raise TandemfitError(
                f"exclude covers every value of {listing([n for own in empty for n in own])}. "
                "Shorten the period, or leave such series out."
            )
        left_out = (*data.left_out, *(stretch for own in stretches for stretch in own))
        return replace(data, parts=results.map(lambda own: own[0]), left_out=left_out)

    def tell_of_unknown(self, labels: Labels) -> None:
        found = zip(self.ids, self._series(labels), strict=True)
        unknown = [", ".join(cells) for cells, rows in found if not len(rows)]
        if unknown:
            notify(
                f"exclude names {listing(dict.fromkeys(unknown))}, which the data does not hold."
            )

    def frame(self, calendar: Calendar, style: FrameStyle) -> pd.DataFrame:
        """A table that reads as these periods."""
        ends = {"start": self.start, "end": self.end}
        table = {name: a.astype("M8[us]") if calendar.dated else a for name, a in ends.items()}
        ids = zip(style.ids, zip(*self.ids, strict=True), strict=False)
        return pd.DataFrame(
            table | {name: [c or None for c in own] for name, own in ids if any(own)}
        )

    def state(self) -> Section:
        return {"ids": [list(own) for own in self.ids]}, {"start": self.start, "end": self.end}

    @classmethod
    def from_file(cls, file: ModelFile) -> "Exclusions":
        ids = tuple(tuple(map(str, own)) for own in file.value("ids", list))
        start, end = (file.array(name, (len(ids),), kinds="i") for name in ("start", "end"))
        return cls(start, end, ids)
