"""The columns that effects are regressed on, in blocks that each learn their own variances.

A saved model holds the names of its blocks, so a block's columns must never change.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit.forecast._effects.days import NamedDays
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows.panel import Panel

YEAR = 365.2425
_AROUND = (-3, -2, -1, 1, 2, 3)
_MOST_KNOTS = 52


@dataclass(frozen=True)
class Times:
    """(n,) ticks of a calendar, and where they fall in the day, week, month and year."""

    calendar: Calendar
    ticks: Ints

    @cached_property
    def days(self) -> Floats:
        """Since 1970, by the local clock."""
        return np.asarray(self.calendar.local(self.ticks).astype(np.int64) / 86_400e6)

    @cached_property
    def day(self) -> Ints:
        return np.floor(self.days).astype(np.int64)

    @property
    def weekday(self) -> Ints:
        """Monday is 0."""
        return (self.day + 3) % 7

    def start_of(self, unit: str, ahead: int = 0) -> Ints:
        """The first day of each time's month or year, or of a later one."""
        periods = self.day.astype("M8[D]").astype(f"M8[{unit}]") + ahead
        return periods.astype("M8[D]").astype(np.int64)

    def through(self, unit: str) -> Floats:
        """The share of the month or year that has passed."""
        start = self.start_of(unit)
        return (self.days - start) / (self.start_of(unit, 1) - start)

    @property
    def months(self) -> tuple[Ints, Ints]:
        """The days ``first:end`` that a step of months stands for; a month's end closes it."""
        count = round(self.calendar.step_days * 12 / YEAR)
        back = (count - 1) * (self.calendar.days[-1:] == (31,))
        return self.start_of("M", -back), self.start_of("M", count - back)


def _indicators(codes: Ints, count: int) -> Floats:
    return np.equal.outer(codes, np.arange(count)).astype(np.float64)


def waves(share: Floats, count: int) -> Floats:
    """Harmonics of a cycle. The k-th has 1/k of the size, which is a prior for smoothness."""
    order = np.arange(1, count + 1)
    angle = 2 * np.pi * share[:, None] * order
    return np.hstack([np.sin(angle) / order, np.cos(angle) / order])


def tents(share: Floats, count: int) -> Floats:
    """Weights that interpolate between evenly spaced knots around a cycle."""
    knot, past = np.divmod(share * count, 1)
    weights, row, knot = np.zeros((len(share), count)), np.arange(len(share)), knot.astype(np.intp)
    weights[row, knot % count] = 1 - past
    weights[row, (knot + 1) % count] += past
    return weights


def crossed(left: Floats, right: Floats) -> Floats:
    """The products of every two columns, which lie on the last axis."""
    return (left[..., None] * right[..., None, :]).reshape(*left.shape[:-1], -1)


@dataclass(frozen=True)
class Design:
    """Which blocks of columns a calendar gets."""

    calendar: Calendar
    season: int
    blocks: tuple[str, ...]
    holidays: NamedDays
    events: NamedDays
    dated_by: str | None = None
    """Whether the date of a week is its ``"start"`` or its ``"end"``, if the data show that."""

    @classmethod
    def of(
        cls, calendar: Calendar, season: int, span: float, holidays: NamedDays, events: NamedDays
    ) -> "Design":
        """For series that together cover ``span`` steps."""
        step = calendar.step_days if calendar.dated else np.inf
        days = span * calendar.mean_days
        blocks: list[str] = []
        if season > 1 and (step >= 28 or season not in calendar.seasons):
            blocks += ["cycle"]
        if season > 1 and 28 <= step < 100 and span * step >= 3 * YEAR:
            blocks += ["trading days"]
        if season > 1 and step < 28:
            blocks += ["weekday"] * (step <= 1.5)
            blocks += ["hour", "weekend hour", "weekday hour"] * (step < 0.9)
            blocks += ["month"] * (step < 8 and days >= 90)
            blocks += ["month days"] * (0.9 <= step <= 1.5 and days >= 90)
            if days >= YEAR - 2:
                blocks += ["year", "turn of year" if step <= 1.5 else "week"]
        for kind, named in ("holidays", holidays), ("events", events):
            if named.names:
                blocks += [f"{kind}/each"] + [f"{kind}/any", f"{kind}/around"] * (step < 28)
                blocks += [f"{kind}/hour"] * (step < 0.9)
        return cls(calendar, season, tuple(blocks), holidays, events)

    def over(self, span: float) -> "Design":
        other = self.of(self.calendar, self.season, span, self.holidays, self.events)
        return replace(self, blocks=other.blocks)

    @property
    def cycle(self) -> float:
        """The steps in the longest cycle that has columns."""
        return YEAR / self.calendar.mean_days - 1 if "year" in self.blocks else self.season

    @property
    def year(self) -> float:
        """The steps in a year, or without dates in the season."""
        return max(YEAR / self.calendar.mean_days, 1) if self.calendar.dated else self.season

    @property
    def span(self) -> int:
        """The steps in a day, or 1 for longer ones."""
        return max(round(1 / self.calendar.mean_days), 1) if self.calendar.dated else 1

    def component(self, block: str) -> str:
        """``cycle`` is the part of the season that repeats after ``season`` steps."""
        # Christmas and the days at the turn of the year cannot be told apart.
        if block == "turn of year" and self.holidays.names:
            return "holidays"
        weekly = "week" in self.blocks and block in ("week", "year")
        if weekly or block == next(
            (b for b in ("cycle", "hour", "weekday") if b in self.blocks), ""
        ):
            return "cycle"
        return block.partition("/")[0] if "/" in block else "season"

    @cached_property
    def sizes(self) -> list[int]:
        times = Times(self.calendar, np.zeros(1, np.int64))
        return [self._block(name, times).shape[1] for name in self.blocks]

    def times(self, panel: Panel, width: int) -> tuple[Times, Ints, Ints]:
        """The distinct times in a panel, (U, width) places among them, and each series' row."""
        firsts, row = np.unique(panel.first, return_inverse=True)
        ticks = firsts[:, None] + np.arange(width) * self.calendar.step
        distinct, places = np.unique(ticks, return_inverse=True)
        return Times(self.calendar, distinct), places.reshape(ticks.shape), row

    def columns(self, times: Times) -> Floats:
        """(n, d) every block, side by side."""
        blocks = (self._block(name, times) for name in self.blocks)
        return np.hstack([np.zeros((len(times.ticks), 0)), *blocks])

    def on(self, named: NamedDays, times: Times) -> Floats:
        """(n, names) how much of each named day a step holds."""
        step = self.calendar.step_days
        if step >= 28:
            return named.count(*times.months).astype(np.float64)
        if step > 1.5:
            return self.in_week(named, times.day)
        return named.count(times.day, times.day + 1).astype(np.float64)

    def in_week(self, named: NamedDays, day: Ints) -> Floats:
        """(n, names) the named days in the steps dated ``day``; or else their closeness to it."""
        width = round(self.calendar.step_days)
        if self.dated_by is not None:
            first = day - (width - 1) * (self.dated_by == "end")
            return named.count(first, first + width).astype(np.float64)
        ranges = (named.count(day - reach, day + reach + 1) for reach in range(width))
        return np.asarray(sum(ranges) / width)

    def _around(self, named: NamedDays, times: Times) -> Iterator[Floats]:
        """(n, names) for each place before or after, the days of the name itself left out."""
        if self.calendar.step_days > 1.5:
            width = round(self.calendar.step_days)
            yield from (self.in_week(named, times.day + shift) for shift in (width, -width))
            return
        for offset in _AROUND if self.calendar.step_days >= 0.9 else (-1, 1):
            day = times.day - offset
            between = np.minimum(day, times.day), np.maximum(day, times.day) + 1
            yield 1.0 * (named.count(day, day + 1) > 0) * (named.count(*between) == 1)

    def _block(self, name: str, times: Times) -> Floats:
        kind, _, part = name.partition("/")
        if part:
            return self._named_block(
                self.holidays if kind == "holidays" else self.events, part, times
            )
        if name == "cycle":
            position = times.ticks // self.calendar.step % self.season
            return tents(position / self.season, min(self.season, _MOST_KNOTS))
        if name == "trading days":
            first, end = times.months
            days = (end[:, None] + 3 - np.arange(1, 8)) // 7 - (
                first[:, None] + 3 - np.arange(1, 8)
            ) // 7
            return days - self.calendar.step_days / 7
        if name == "weekday":
            return _indicators(times.weekday, 7)
        if name in ("hour", "weekend hour"):
            hours = tents(times.days % 1, min(round(1 / self.calendar.step_days), 24))
            return hours if name == "hour" else hours * (times.weekday >= 5)[:, None]
        if name == "weekday hour":
            return crossed(_indicators(times.weekday, 7), waves(times.days % 1, 2))
        if name == "month":
            return waves(times.through("M"), 2)
        if name == "month days":
            since, left = times.day - times.start_of("M"), times.start_of("M", 1) - times.day - 1
            return np.hstack(
                [_indicators(since, 3), _indicators(since - 14, 2), _indicators(left, 3)]
            )
        if name == "year":
            return waves(times.through("Y"), 10 if self.calendar.step_days <= 1.5 else 4)
        if name == "week":
            return tents(times.through("Y"), round(364 / self.calendar.step_days))
        if name == "turn of year":
            since, left = times.day - times.start_of("Y"), times.start_of("Y", 1) - times.day - 1
            # Between the years, working days look like weekends, which change far less.
            spells = np.c_[(left < 7) | (since < 2), (left >= 7) & (left < 14)]
            weekends = 2.0 * spells * (times.weekday >= 5)[:, None]
            return np.hstack([_indicators(since, 6), _indicators(left, 14), weekends])
        raise KeyError(name)

    def _named_block(self, named: NamedDays, part: str, times: Times) -> Floats:
        if part == "each":
            return self.on(named, times)
        if part == "around":
            return np.hstack(list(self._around(named, times)))
        on = self.on(named, times).max(axis=1, keepdims=True)
        if part == "hour":
            return on * (times.weekday < 5)[:, None] * waves(times.days % 1, 3)
        if self.calendar.step_days > 1.5:
            return np.hstack(
                [on, *(a.max(axis=1, keepdims=True) for a in self._around(named, times))]
            )
        around = [a.max(axis=1, keepdims=True) * (1 - on) for a in self._around(named, times)]
        # A day off matters less at a weekend, and a working day between the two is half off.
        weekday, (before, after) = times.weekday[:, None], around[len(around) // 2 - 1 :][:2]
        bridge = before * (weekday == 0) + after * (weekday == 4)
        kinds = on * (weekday < 5), on * (weekday == 5), on * (weekday == 6)
        weekends = before * (weekday >= 5), after * (weekday >= 5)
        return np.hstack([*kinds, bridge, *around, *weekends])
