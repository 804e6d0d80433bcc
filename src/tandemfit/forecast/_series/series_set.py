"""Many series on one calendar: one array, sorted by series and time, with offsets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._limits import require_memory
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows.panel import Panel

# A panel is kept small enough that its values, and a look-back × look-back matrix for each of its
# series, take tens of megabytes.
_PANEL_CELLS = 2**22
_LONG_LOOKBACK = 720


@dataclass(frozen=True)
class SeriesSet:
    """T series without skipped times. Each starts with an observed value; gaps are NaN."""

    labels: Labels
    calendar: Calendar
    first: Ints
    """(T,) the calendar's tick at each series' first point."""
    lengths: Ints
    """(T,) points in each series."""
    values: Floats
    """(N,) all the points, series after series."""
    known: Floats
    """(N, k) covariates, carried forward through gaps."""
    past: Floats
    """(N, p) the columns that are known only up to the origin; NaN in gaps."""
    kinds: NDArray[np.object_]
    """(T,) each series' ``share_within`` label as text; '' where it has none."""
    plan: Floats
    """(T, m, k) covariates that the data gave for the m steps after each end; NaN if it did not."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> Ints:
        """(T,) where each series begins in ``values``."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def last(self) -> Ints:
        """(T,) the tick at each series' last point."""
        return self.first + (self.lengths - 1) * self.calendar.step

    def stamps(self, series: Ints, positions: Ints) -> Ints:
        return self.calendar.stamps(self.first[series] + positions * self.calendar.step)

    def local(self, series: Ints, positions: Ints) -> NDArray[np.datetime64]:
        """The local date and time of points, which may lie before a start or after an end."""
        return self.calendar.local(self.first[series] + positions * self.calendar.step)

    def lengths_until(self, tick: int) -> Ints:
        """(T,) the points each series has, or would have, up to and including a tick."""
        return (tick - self.first) // self.calendar.step + 1

    def points(self) -> tuple[Ints, Ints]:
        """The (N,) series and position of every point."""
        return _enumerate(self.lengths)

    def take(self, keep: Bools) -> "SeriesSet":
        return self.resized(np.where(keep, self.lengths, 0))

    def resized(self, lengths: Ints, fill: float = np.nan) -> "SeriesSet":
        """Cut the series to (T,) lengths, or extend them with ``fill``. Empty ones are dropped."""
        return self._between(np.zeros_like(lengths), np.maximum(lengths, 0), fill)

    def since(self, begin: Ints) -> "SeriesSet":
        """Without the first (T,) points of each series."""
        return self._between(begin, self.lengths)

    def after(self, old: "SeriesSet", fill: float) -> "SeriesSet":
        """Each series, preceded by the points of ``old`` that lie before it, and ``fill`` between.

        A gap that is longer than the old series is not bridged.
        """
        step, task = self.calendar.step, self.labels.index_in(old.labels)
        added, off_grid = np.divmod(self.first - old.first[task], step)
        added *= (task >= 0) & (off_grid == 0) & (added > 0) & (added <= 2 * old.lengths[task])
        if not added.any():
            return self
        series, position = _enumerate(self.lengths + added)
        own, is_new = task[series], position >= added[series]
        source = old.offsets[own] + np.minimum(position, old.lengths[own] - 1)
        values, known = (
            np.where(position < old.lengths[own], old.values[source], fill),
            old.known[source],
        )
        past = np.where((position < old.lengths[own])[:, None], old.past[source], np.nan)
        values[is_new], known[is_new], past[is_new] = self.values, self.known, self.past
        first, lengths = self.first - added * step, self.lengths + added
        return replace(self, first=first, lengths=lengths, values=values, known=known, past=past)

    def tail(self, count: int | Ints) -> "SeriesSet":
        """The last ``count`` points of each series, and back from there to an observed one."""
        observed = np.flatnonzero(~np.isnan(self.values))
        wanted = self.offsets + np.maximum(self.lengths - count, 0)
        begin = observed[np.searchsorted(observed, wanted, side="right") - 1] - self.offsets
        return self._between(begin, self.lengths)

    def _between(self, begin: Ints, end: Ints, fill: float = np.nan) -> "SeriesSet":
        if not begin.any() and np.array_equal(end, self.lengths):
            return self
        require_memory(40.0 * (end - begin).sum(), "extending the series that far")
        series, position = _enumerate(end - begin)
        position += begin[series]
        source = self.offsets[series] + np.minimum(position, self.lengths[series] - 1)
        values = np.where(position < self.lengths[series], self.values[source], fill)
        kept = end > begin
        return replace(
            self,
            labels=subset(self.labels, kept),
            first=(self.first + begin * self.calendar.step)[kept],
            lengths=(end - begin)[kept],
            values=values,
            known=self.known[source],
            past=np.where((position < self.lengths[series])[:, None], self.past[source], np.nan),
            kinds=self.kinds[kept],
            plan=np.where((end == self.lengths)[:, None, None], self.plan, np.nan)[kept],
        )

    def panels(self, task: Ints, training: Ints, *, together: bool = False) -> list[Panel]:
        """The series as dense panels: batches of like length, or all in one, in their order."""
        if together:
            require_memory(24.0 * len(self) * self.lengths.max(initial=0), "aligning the series")
        batches = [np.arange(len(self))] if together else _like_lengths(self.lengths)
        offsets, panels = self.offsets, []
        for rows in filter(len, batches):
            length = self.lengths[rows]
            columns = np.arange(length.max())
            source = offsets[rows, None] + np.minimum(columns, length[:, None] - 1)
            values = np.where(columns < length[:, None], self.values[source], np.nan)
            start = self.first[rows] // self.calendar.step
            places = start, task[rows], rows, self.first[rows], self.kinds[rows]
            covariates = self.known[source], self.past[source]
            panels.append(Panel(values, *covariates, length, training[rows], *places))
        return panels


def subset(labels: Labels, keep: Bools) -> Labels:
    if keep.all():
        return labels
    factors = [factor._replace(codes=factor.codes[keep]) for factor in labels.factors]
    return Labels.of(factors, int(keep.sum()))[0]


def _enumerate(lengths: Ints) -> tuple[Ints, Ints]:
    series = np.repeat(np.arange(len(lengths)), lengths)
    return series, np.arange(len(series)) - (np.cumsum(lengths) - lengths)[series]


def _like_lengths(lengths: Ints) -> Iterator[Ints]:
    order = np.argsort(-lengths, kind="stable")
    descending = -lengths[order]
    at = 0
    while at < len(order):
        longest = int(lengths[order[at]])
        cells = max(4 * longest, min(longest // 2, _LONG_LOOKBACK) ** 2, 1024)
        alike = int(np.searchsorted(descending, -((longest - 64) // 2), side="right"))
        stop = min(at + max(_PANEL_CELLS // cells, 1), alike)
        yield order[at:stop]
        at = stop
