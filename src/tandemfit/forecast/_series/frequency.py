"""Finding the calendar of a column of times, or checking the one that was stated."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells.dates import DAY
from tandemfit.forecast._series import cycles, settling
from tandemfit.forecast._series.calendar import MONTH_END, Calendar
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.time_type import TimeType, to_wall

_FREQUENCY = re.compile(r"(\d{0,9})\s*([A-Za-z]*)(-\w+)?")
# What people type, and pandas no longer or never took.
_ALIASES = {
    **{"H": "h", "T": "min", "S": "s", "L": "ms", "d": "D", "b": "B", "BM": "BME", "SM": "SME"},
    **{"hourly": "h", "daily": "D", "AS": "YS", "BQ": "BQE"},
}
# These name a period, and leave it to the stamps to say which day stands for it.
_MONTHS = {"M": 1, "mo": 1, "monthly": 1, "Q": 3, "q": 3, "quarterly": 3}
_MONTHS |= dict.fromkeys(["Y", "y", "A", "yearly", "annual"], 12)
_WEEKS = ("W", "w", "weekly")


def find_calendar(series: Ints, stamps: Ints, time: TimeType, roles: SeriesRoles) -> Calendar:
    """The calendar of (n,) stamps that are sorted within their series.

    The step is the commonest one, so gaps do no harm. Stamps that are off the grid are left for
    the caller to name.
    """
    evidence, zone, freq = _Evidence.of(series, stamps), time.zone, roles.freq
    if not time.dated:
        found = _choose(evidence, evidence.spaced(Calendar("integer")), None, time, roles)
        return replace(found, periods=time.periods)

    inferred, gathered = _infer(evidence, zone), None
    rounding: tuple[int, ...] = ()
    if freq is not None and roles.duplicates in ("sum", "mean"):
        stated = _parse(freq, evidence, zone, True)
        holds = any(evidence.agrees_with(c) and evidence.share_on(c) == 1 for c in stated)
        if not holds and not str(freq).strip().isdigit():
            gathered = _pandas_name(freq)
            evidence = evidence.moved(lambda stamps: settling.gather(stamps, gathered, zone))
            inferred = _infer(evidence, zone)
    elif inferred is not None and evidence.share_on(inferred) < 1:
        steps = evidence.after - evidence.before
        unit = settling.find_rounding(to_wall(evidence.after, zone), steps, evidence.count)
        even = evidence.moved(lambda stamps: settling.rounded(stamps, unit, zone))
        better = _infer(even, zone)
        if better and _best_share(even, better) > max(_best_share(evidence, inferred), 0.9):
            evidence, inferred, rounding = even, better, unit
    cycle = _find_cycle(evidence, inferred) if inferred else None
    found = _choose(evidence, inferred, cycle, time, roles)
    return replace(found, rounding=rounding, gathered=gathered, periods=time.periods)


def _choose(
    evidence: "_Evidence",
    inferred: Calendar | None,
    cycle: Calendar | None,
    time: TimeType,
    roles: SeriesRoles,
) -> Calendar:
    if roles.freq is not None:
        for stated in _parse(roles.freq, evidence, time.zone, time.dated):
            # Mondays, Wednesdays and Fridays are days, though never one day apart.
            if evidence.agrees_with(stated) or (
                cycle and stated.step == cycles.unbroken(cycle).step
            ):
                return stated
        advice = (
            f"are {inferred.name!r} apart. Use that" if inferred else "are not on it. Change it"
        )
        raise TandemfitError(
            f"The stated frequency {roles.freq!r} contradicts the times, which {advice}, or leave "
            "out freq= (--freq) to have it inferred."
            + (" To gather finer rows, add duplicates='sum' or duplicates='mean'." * time.dated)
        )
    if inferred is None:
        raise TandemfitError(
            "No series has two different times, so the frequency cannot be inferred. Check "
            "the id and time columns, or state it with freq= (--freq)."
        )
    if cycle is None:
        return inferred
    if roles.gaps == "zero" and cycle.cycle <= 7 * DAY:
        return inferred if evidence.share_on(inferred) == 1 else cycles.unbroken(cycle)
    notify(cycles.describe(cycle))
    return cycle


def _find_cycle(evidence: "_Evidence", inferred: Calendar) -> Calendar | None:
    if inferred.days and evidence.share_on(inferred) == 1:
        return None
    wall = np.unique(to_wall(evidence.after, inferred.zone))
    unit = int(np.gcd.reduce(evidence.steps(Calendar("wall", 1, inferred.zone))))
    cycle = cycles.find_cycle(wall, unit, inferred.zone, evidence.share_on(inferred) == 1)
    if cycle is None or evidence.share_on(cycle) < 1:
        return None
    return None if inferred.clock == "business" and len(cycle.slots) == 5 else cycle


def _best_share(evidence: "_Evidence", inferred: Calendar) -> float:
    return 1.0 if _find_cycle(evidence, inferred) else evidence.share_on(inferred)


def _pandas_name(freq: str | int) -> str:
    """A frequency that `_parse` took, as pandas spells it. A period stands for its first day."""
    match = _FREQUENCY.fullmatch(str(freq).strip())
    if match is None:
        return str(freq)
    count, unit, anchor = match[1], match[2], match[3] or ""
    if unit in _MONTHS:
        return count + {1: "MS", 3: "QS", 12: "YS"}[_MONTHS[unit]]
    if unit in _WEEKS and not anchor:
        return f"{7 * int(count or 1)}D"
    return f"{count}{_ALIASES.get(unit, unit)}{anchor}"


@dataclass(frozen=True)
class _Evidence:
    """The distinct pairs of neighbouring stamps, and how often each occurs."""

    before: Ints
    after: Ints
    count: Ints

    @classmethod
    def of(cls, series: Ints, stamps: Ints) -> "_Evidence":
        """A series' first stamp is paired with itself."""
        after, distinct = pd.factorize(stamps)
        before = np.where(np.diff(series, prepend=-1) == 0, np.roll(after, 1), after)
        index, pairs = pd.factorize(before * len(distinct) + after)
        before, after = np.divmod(pairs, len(distinct))
        return cls(distinct[before], distinct[after], np.bincount(index))

    def moved(self, move: Callable[[Ints], Ints]) -> "_Evidence":
        return _Evidence(move(self.before), move(self.after), self.count)

    def steps(self, calendar: Calendar) -> Ints:
        return np.asarray(calendar.ticks(self.after) - calendar.ticks(self.before))

    def share_on(self, calendar: Calendar) -> float:
        """The share of pairs that lie on the calendar's grid."""
        fits = calendar.holds(self.before) & calendar.holds(self.after)
        return float(
            np.average(fits & (self.steps(calendar) % calendar.step == 0), None, self.count)
        )

    def spaced(self, calendar: Calendar) -> Calendar | None:
        """The calendar with the commonest step, or a divisor of it that is not a stray."""
        steps = self.steps(calendar)
        sizes, index = np.unique(steps[steps > 0], return_inverse=True)
        if not len(sizes):
            return None
        counts = np.bincount(index, self.count[steps > 0])
        commonest = sizes[counts.argmax()]
        divisor = np.gcd.reduce(sizes)
        # Sparse data, such as the days with a sale, often skips more steps than it takes.
        sparse = counts[sizes % commonest != 0].sum() > 0.25 * counts.sum() and divisor == sizes[0]
        return replace(calendar, step=int(divisor if sparse else commonest))

    def agrees_with(self, calendar: Calendar) -> bool:
        steps = self.steps(calendar)
        taken = (steps == calendar.step).any() or (steps > 0).sum() < 3
        return bool(taken) and self.share_on(calendar) > 0.9

    def usual(self, zone: str | None) -> tuple[int, int]:
        """The commonest time of day and day of the month."""
        wall = to_wall(self.after, zone)
        times, counts = np.unique(wall % DAY, return_counts=True)
        dates = (wall // DAY).astype("M8[D]")
        days = (dates - dates.astype("M8[M]")).astype(np.int64) + 1
        return int(times[counts.argmax()]), int(np.bincount(days).argmax())


def _month_clocks(evidence: _Evidence, zone: str | None) -> Iterator[Calendar]:
    time, day = evidence.usual(zone)
    for days in (MONTH_END, day):
        yield Calendar("month", 1, zone, (days,), time)
    for days in (MONTH_END, 1):
        yield Calendar("business-month", 1, zone, (days,), time)


def _infer(evidence: _Evidence, zone: str | None) -> Calendar | None:
    """The clock that most stamps are on; among equals the coarsest, which leaves fewest gaps."""
    elapsed, wall = (evidence.spaced(Calendar(clock, 1, zone)) for clock in ("elapsed", "wall"))
    if elapsed is None or wall is None:
        return elapsed
    time, _ = evidence.usual(zone)
    clocks: list[Calendar] = []
    if wall.step % DAY == 0:
        clocks += _month_clocks(evidence, zone)
        halves = ((1, 15), (1, 16), (15, MONTH_END))
        clocks += [Calendar("month", 1, zone, days, time) for days in halves]
    business = Calendar("business", 1, zone, (), time)
    skips_weekend = (evidence.steps(business) == 1) & (evidence.steps(wall) == 3 * DAY)
    if wall.step == DAY and skips_weekend.any():
        clocks.append(business)
    candidates = [spaced for clock in clocks if (spaced := evidence.spaced(clock))]
    candidates += [wall, elapsed] if wall.step % DAY == 0 else [elapsed, wall]
    return max(candidates, key=evidence.share_on)


def _parse(freq: str | int, evidence: _Evidence, zone: str | None, dated: bool) -> list[Calendar]:
    """The calendars that a stated frequency can mean."""
    match = _FREQUENCY.fullmatch(str(freq).strip())
    count, unit = (int(match[1] or 1), match[2]) if match else (1, str(freq))
    if count < 1 or str(freq).strip() == "":
        raise TandemfitError(f"The frequency must be a step forwards, not {freq!r}.")
    if not dated and unit:
        raise TandemfitError(
            f"The stated frequency {freq!r} is for dates, but the times are whole numbers. Leave "
            "out freq= (--freq), and give the season with season_length= (--season-length)."
        )
    if not unit:
        return [] if dated else [Calendar("integer", count)]
    if unit in _MONTHS:
        return [replace(c, step=count * _MONTHS[unit]) for c in _month_clocks(evidence, zone)]
    if unit in _WEEKS and match and not match[3]:
        return [Calendar(clock, count * 7 * DAY, zone) for clock in ("wall", "elapsed")]
    try:
        offset = to_offset(f"{count}{_ALIASES.get(unit, unit)}{match[3] or ''}" if match else freq)
    except ValueError:
        offset = None
    return _from_offset(offset, freq, evidence, zone)


def _from_offset(
    offset: object, freq: str | int, evidence: _Evidence, zone: str | None
) -> list[Calendar]:
    time, _ = evidence.usual(zone)
    if isinstance(offset, offsets.Week):
        weekday = (to_wall(evidence.after, zone) // DAY + 3) % 7
        on_day = offset.weekday is None or np.mean(weekday == offset.weekday) > 0.9
        return [Calendar("wall", offset.n * 7 * DAY, zone)] if on_day else []
    if isinstance(offset, offsets.Day):
        return [Calendar(clock, offset.n * DAY, zone) for clock in ("wall", "elapsed")]
    if isinstance(offset, offsets.Tick) and offset.nanos >= 1000:
        return [Calendar(clock, offset.nanos // 1000, zone) for clock in ("elapsed", "wall")]
    if isinstance(offset, offsets.BaseOffset):
        if offset.rule_code == "B":
            return [Calendar("business", offset.n, zone, (), time)]
        if match := re.fullmatch(r"([BS]?)([MQY])([SE])(-\w+)?", offset.rule_code):
            days: tuple[int, ...] = (1,) if match[3] == "S" else (MONTH_END,)
            days = tuple(sorted({*days, 15})) if match[1] == "S" else days
            clock = "business-month" if match[1] == "B" else "month"
            return [Calendar(clock, offset.n * _MONTHS[match[2]], zone, days, time)]
    raise TandemfitError(
        f"The frequency {freq!r} is not one that can be used. Examples: 15min, h, D, B (business "
        "days), W, MS (month starts), ME (month ends), QS, YS."
    )
