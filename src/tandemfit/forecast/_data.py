"""The series that a forecaster was given, and the facts about them that fitting starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels
from tandemfit._columns.table import Place
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.shards import Shards
from tandemfit._text import counted, listing, match_name, quoted
from tandemfit.forecast._dask import distinct_ids, read_dask
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.future import name_new_series
from tandemfit.forecast._series.grid import is_mostly_gaps, read_series
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.times import read_moment
from tandemfit.forecast._series.writing import FrameStyle


class Stretch(NamedTuple):
    """Points of one series, from one tick to another, and why they were left out."""

    label: Any
    first: int
    last: int
    reason: str


@dataclass(frozen=True)
class Census:
    """A few numbers for each of the T series, in the order of their labels."""

    labels: Labels
    lengths: Ints
    first: Ints
    last: Ints
    signed: Bools
    kinds: NDArray[np.object_]


@dataclass(frozen=True)
class Data:
    parts: Shards[SeriesSet]
    """Each series lies whole in one part."""
    calendar: Calendar
    style: FrameStyle
    gaps: str = "interpolate"
    left_out: tuple[Stretch, ...] = ()
    unread: tuple[str, ...] = ()
    """The columns of a long frame that have no role."""

    @cached_property
    def census(self) -> Census:
        def count(part: SeriesSet) -> tuple[Labels, Ints, Ints, Ints, Bools, NDArray[np.object_]]:
            signed = np.logical_or.reduceat(part.values < 0, part.offsets)
            return part.labels, part.lengths, part.first, part.last, signed, part.kinds

        sets, *facts = zip(*self.parts.collect(count), strict=True)
        labels = Labels.union(sets)
        order = np.argsort(np.concatenate([own.index_in(labels) for own in sets]))
        return Census(labels, *(np.concatenate(fact)[order] for fact in facts))

    def until(self, origin: object) -> "Data":
        """Each series up to its own end, the latest end, or a given time; gaps fill the rest."""
        if isinstance(origin, str) and origin == "auto":
            origin = "common" if self._is_ragged_hierarchy() else "own"
        if isinstance(origin, str) and origin == "own":
            return self
        census, step = self.census, self.calendar.step
        if isinstance(origin, str) and origin == "common":
            tick = int(census.last.max())
        else:
            stamp = np.array([read_moment(origin, self.style.time_type)])
            ticks = self.calendar.ticks(stamp)
            tick = int(ticks[0] - (self.calendar.stamps(ticks) > stamp)[0])
        if tick < census.first.min():
            raise TandemfitError(f"The origin {origin} is before the start of every series.")
        added = np.maximum((tick - census.last) // step, 0)
        if added.any():
            self._tell_of_extending(added, origin)
        fill = 0.0 if self.gaps == "zero" else np.nan
        return self._resized(lambda part: part.lengths_until(tick), fill)

    def _is_ragged_hierarchy(self) -> bool:
        """Whether series that end apart are parts of others, as ``north/shop`` is of ``north``."""
        census = self.census
        if census.last.min() == census.last.max():
            return False
        names = {name for name in census.labels.values.tolist() if isinstance(name, str)}
        totals = {name.rpartition("/")[0] for name in names} & names
        return bool(totals) and all("/" in name or name in totals for name in names)

    def _tell_of_extending(self, added: Ints, origin: object) -> None:
        census, most = self.census, int(added.argmax())
        if is_mostly_gaps(added.sum(dtype=np.float64), int(census.lengths.sum())):
            end = self.calendar.show(self.calendar.stamps(census.last[most : most + 1])[0])
            raise TandemfitError(
                f"Series {quoted(census.labels.values.tolist()[most])} ends at {end}, "
                f"{counted(int(added[most]), 'step')} before the origin {quoted(origin)}, and over "
                "99% of the times up to there would be missing. Leave out such series, or give "
                "origin='own'."
            )
        found = (
            f"Up to the origin, {listing(census.labels.values[added > 0].tolist())} had no row "
            f"for the last {counted(int(added.sum()), 'time')} in all."
        )
        if self.gaps == "zero":
            notify(f"{found} These count as zeros.")
        else:
            notify(f"{found} If that means that nothing happened, give gaps='zero'.")

    def tell_of_early_ends(self) -> None:
        """Where a missing row means zero, a series that ends early has probably gone on at zero."""
        early = self.census.last.max() - self.census.last >= self.calendar.step
        if self.gaps == "zero" and early.any():
            notify(
                f"The rows of {listing(self.census.labels.values[early].tolist())} end before the "
                "others, and each series is continued from its own end. If the times since then "
                "are zeros too, give origin='common'."
            )

    def for_backtest(self, origin: object) -> "Data":
        """As ``until``, but ``"auto"`` ends all series at the latest time that half of them reach.

        Otherwise one that ends early would learn from the others' future. Whole numbers at which
        most series end apart count from each one's start, and are no common clock.
        """
        data = self.until(origin)
        census, is_auto = data.census, isinstance(origin, str) and origin == "auto"
        end = int(np.quantile(census.last, 0.5, method="higher"))
        apart = np.abs(census.last - end) >= self.calendar.step
        if not (is_auto and apart.any() and (self.calendar.dated or apart.mean() <= 0.5)):
            data.tell_of_early_ends()
            return data
        when = self.calendar.show(self.calendar.stamps(np.array([end]))[0])
        notify(
            f"The rows of {listing(census.labels.values[apart].tolist())} do not end at {when}, "
            "where the last window does. origin='own' scores each series up to its own end, but "
            "lets it learn from the others' later values."
            + " If missing times are zeros, give origin='common'."
            * (self.gaps == "zero")
        )
        return data._resized(lambda part: part.lengths_until(end))

    def without_last(self, count: int) -> "Data":
        return self._resized(lambda part: part.lengths - count)

    def _resized(self, lengths: Callable[[SeriesSet], Ints], fill: float = np.nan) -> "Data":
        def resize(part: SeriesSet) -> list[SeriesSet]:
            resized = part.resized(lengths(part), fill)
            return [resized] if len(resized) else []

        return replace(self, parts=self.parts.expand(resize))

    def check_future(self, future: Any, roles: SeriesRoles) -> None:
        """Refuse a future that nothing would read, and name its series that have no history."""
        if future is None:
            return
        if not roles.known:
            raise TandemfitError("future= (--future) needs known= (--known) to name its columns.")
        name_new_series(distinct_ids(future, roles), roles, self.census.labels)


def open_data(
    table: Any,
    roles: SeriesRoles,
    fitted: tuple[Calendar, FrameStyle] | None = None,
    place: Place | None = None,
) -> Data:
    """Read a frame of any library, as the ``fitted`` one was read or else on its own terms."""
    if isinstance(table, Data):
        return table
    if is_dask(table):
        return Data(*read_dask(table, roles, fitted), roles.gaps, (), _unread(table, roles))
    series, style = read_series(table, roles, fitted, place)
    return Data(Shards([series]), series.calendar, style, roles.gaps, (), _unread(table, roles))


def _unread(table: Any, roles: SeriesRoles) -> tuple[str, ...]:
    columns = getattr(table, "column_names", getattr(table, "columns", ()))
    names = [str(name) for name in columns]
    if not match_name(roles.target, names):
        return ()
    wanted = *roles.ids, *roles.times, roles.target, *roles.known, *roles.past, *roles.share_within
    used = {match_name(name, names) for name in wanted}
    return tuple(name for name in names if name not in used)
