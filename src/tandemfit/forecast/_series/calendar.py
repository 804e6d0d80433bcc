"""Calendars: the regular grid behind a column of times, inferred or stated.

A *stamp* is a whole number: the time itself where time is an integer, otherwise microseconds since
1970 (in UTC if there is a zone). A clock turns stamps into *ticks*, in which the grid is evenly
spaced: months for monthly data, working days for business days, and so on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError

SECOND = 1_000_000
DAY = 86_400 * SECOND
CLOCKS = ("integer", "elapsed", "wall", "business", "month", "business-month")
_MONTH_END = 31
_UNITS = {"D": DAY, "h": 3600 * SECOND, "min": 60 * SECOND, "s": SECOND, "ms": 1000, "us": 1}
# What people type, and pandas no longer or never took.
_ALIASES = {
    **{"H": "h", "T": "min", "S": "s", "L": "ms", "d": "D", "b": "B", "BM": "BME", "SM": "SME"},
    **{"hourly": "h", "daily": "D", "AS": "YS", "BQ": "BQE"},
}
# These name a period, and leave it to the stamps to say which day stands for it.
_MONTHS = {"M": 1, "mo": 1, "monthly": 1, "Q": 3, "q": 3, "quarterly": 3}
_MONTHS |= dict.fromkeys(["Y", "y", "A", "yearly", "annual"], 12)
_WEEKS = ("W", "w", "weekly")


@dataclass(frozen=True)
class Calendar:
    """A grid of times: every ``step`` ticks of a clock, from wherever a series starts."""

    clock: str
    """``elapsed`` runs evenly through a clock change; ``wall`` keeps the local time of day."""
    step: int = 1
    zone: str | None = None
    days: tuple[int, ...] = ()
    """For the month clocks, the days of the month; 31 is its last day."""
    time_of_day: int = 0

    def ticks(self, stamps: Ints) -> Ints:
        """The tick of each stamp; ``stamps(ticks)`` gives it back only if it is on the clock."""
        if self.clock in ("integer", "elapsed"):
            return stamps
        wall = _to_wall(stamps, self.zone)
        if self.clock == "wall":
            return wall
        dates = (wall // DAY).astype("M8[D]")
        if self.clock == "business":
            return np.asarray(np.busday_count(np.datetime64(0, "D"), dates), dtype=np.int64)
        months = dates.astype("M8[M]")
        day = (dates - months).astype(np.int64) + 1
        within = np.searchsorted(self.days[:-1], day)
        return np.asarray(months.astype(np.int64) * len(self.days) + within)

    def stamps(self, ticks: Ints) -> Ints:
        if self.clock in ("integer", "elapsed"):
            return ticks
        if self.clock == "wall":
            return _from_wall(ticks, self.zone)
        if self.clock == "business":
            dates = np.busday_offset(np.datetime64(0, "D"), ticks)
        else:
            months = (ticks // len(self.days)).astype("M8[M]")
            day = np.array(self.days)[ticks % len(self.days)]
            dates = np.minimum(months.astype("M8[D]") + (day - 1), (months + 1).astype("M8[D]") - 1)
            if self.clock == "business-month":
                dates = np.busday_offset(dates, 0, "forward" if self.days == (1,) else "backward")
        return _from_wall(dates.astype(np.int64) * DAY + self.time_of_day, self.zone)

    def holds(self, stamps: Ints) -> Bools:
        """Whether each stamp is a tick of this clock."""
        return np.asarray(self.stamps(self.ticks(stamps)) == stamps)

    @property
    def dated(self) -> bool:
        return self.clock != "integer"

    def local(self, ticks: Ints) -> NDArray[np.datetime64]:
        """The date and time that a local clock shows at each tick of a dated calendar."""
        return _to_wall(self.stamps(ticks), self.zone).astype("M8[us]")

    @property
    def step_days(self) -> float:
        """The days from one step to the next, on average; NaN for integer time."""
        if self.days:
            return self.step * 365.2425 / (12 * len(self.days))
        if self.clock == "business":
            return self.step * 7 / 5
        return self.step / DAY if self.dated else np.nan

    @property
    def name(self) -> str:
        """The frequency as pandas spells it, or the step of integer time."""
        count, unit = self.step, ""
        if self.clock == "integer":
            return str(count)
        if self.clock == "business":
            unit = "B"
        elif self.days:
            months = 1 if len(self.days) > 1 else next(m for m in (12, 3, 1) if count % m == 0)
            prefix = "S" if len(self.days) > 1 else "B" if self.clock != "month" else ""
            edge = "E" if self.days[-1] == _MONTH_END else "S" if self.days[0] == 1 else ""
            count, unit = count // months, prefix + {1: "M", 3: "Q", 12: "Y"}[months] + edge
        else:
            unit, size = next(u for u in ({"W": 7 * DAY} | _UNITS).items() if count % u[1] == 0)
            count //= size
        return unit if count == 1 else f"{count}{unit}"

    @property
    def seasons(self) -> tuple[int, ...]:
        """The cycles that the calendar suggests, in steps, shortest first."""
        if self.clock == "integer":
            return ()
        if self.clock == "business":
            cycles = [5]
        elif self.days:
            cycles = [12 * len(self.days)]
        elif self.step % (7 * DAY) == 0:
            cycles = [364 * DAY]
        else:
            cycles = [DAY, 7 * DAY]
        return tuple(c // self.step for c in cycles if c % self.step == 0 and c > self.step)

    def show(self, stamp: int) -> str:
        if self.clock == "integer":
            return str(stamp)
        time = pd.Timestamp(np.datetime64(int(stamp), "us"))
        if self.zone is not None:
            time = time.tz_localize("UTC").tz_convert(self.zone)
        return str(time).removesuffix(" 00:00:00")


def _to_wall(stamps: Ints, zone: str | None) -> Ints:
    if zone is None:
        return stamps
    times = pd.DatetimeIndex(stamps.ravel().astype("M8[us]"), tz="UTC").tz_convert(zone)
    return np.asarray(times.tz_localize(None).as_unit("us").asi8).reshape(stamps.shape)


def _from_wall(wall: Ints, zone: str | None) -> Ints:
    if zone is None:
        return wall
    times = pd.DatetimeIndex(wall.ravel().astype("M8[us]")).tz_localize(
        zone, ambiguous=np.ones(wall.size, dtype=bool), nonexistent="shift_forward"
    )
    return np.asarray(times.as_unit("us").asi8).reshape(wall.shape)


def find_calendar(
    before: Ints, after: Ints, *, dated: bool, zone: str | None, freq: str | int | None
) -> Calendar:
    """The calendar on which ``after`` follows ``before``, for (n,) pairs of neighbouring stamps.

    A pair of equal stamps stands for a series of one point. The step is the commonest one, so gaps
    do no harm. Stamps that are off the grid are left for the caller to name.
    """
    pairs = pd.DataFrame({"before": before, "after": after}).value_counts(sort=False)
    before, after = (pairs.index.get_level_values(level).to_numpy() for level in (0, 1))
    evidence = _Evidence(before, after, pairs.to_numpy())
    inferred = _infer(evidence, zone) if dated else evidence.spaced(Calendar("integer"))
    if freq is None:
        if inferred is None:
            raise TandemfitError(
                "No series has two different times, so the frequency cannot be inferred. Check "
                "the id and time columns, or state it with freq= (--freq)."
            )
        return inferred
    for stated in _parse(freq, evidence, zone, dated):
        if evidence.agrees_with(stated):
            return stated
    advice = f"are {inferred.name!r} apart. Use that" if inferred else "are not on it. Change it"
    raise TandemfitError(
        f"The stated frequency {freq!r} contradicts the times, which {advice}, or leave out "
        "freq= (--freq) to have it inferred."
    )


@dataclass(frozen=True)
class _Evidence:
    """The distinct pairs of neighbouring stamps, and how often each occurs."""

    before: Ints
    after: Ints
    count: Ints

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
        wall = _to_wall(self.after, zone)
        times, counts = np.unique(wall % DAY, return_counts=True)
        dates = (wall // DAY).astype("M8[D]")
        days = (dates - dates.astype("M8[M]")).astype(np.int64) + 1
        return int(times[counts.argmax()]), int(np.bincount(days).argmax())


def _month_clocks(evidence: _Evidence, zone: str | None) -> Iterator[Calendar]:
    time, day = evidence.usual(zone)
    for days in (_MONTH_END, day):
        yield Calendar("month", 1, zone, (days,), time)
    for days in (_MONTH_END, 1):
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
        halves = ((1, 15), (1, 16), (15, _MONTH_END))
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
    match = re.fullmatch(r"(\d{0,9})\s*([A-Za-z]*)(-\w+)?", str(freq).strip())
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
        weekday = (_to_wall(evidence.after, zone) // DAY + 3) % 7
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
            days: tuple[int, ...] = (1,) if match[3] == "S" else (_MONTH_END,)
            days = tuple(sorted({*days, 15})) if match[1] == "S" else days
            clock = "business-month" if match[1] == "B" else "month"
            return [Calendar(clock, offset.n * _MONTHS[match[2]], zone, days, time)]
    raise TandemfitError(
        f"The frequency {freq!r} is not one that can be used. Examples: 15min, h, D, B (business "
        "days), W, MS (month starts), ME (month ends), QS, YS."
    )
