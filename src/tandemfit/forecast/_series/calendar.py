"""Calendars: the regular grid behind a column of times.

A *stamp* is a whole number: the time itself where time is an integer, otherwise microseconds since
1970 (in UTC if there is a zone). A clock turns stamps into *ticks*, in which the grid is evenly
spaced: months for monthly data, working days for business days, and so on.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Ints
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._io.tables.cells.periods import Periods
from tandemfit.forecast._series.time_type import JOINT, from_wall, to_wall

SECOND = 1_000_000
WEEK = 7 * DAY
CLOCKS = ("integer", "elapsed", "wall", "business", "month", "business-month", "cycle")
MONTH_END = 31
_UNITS = {"D": DAY, "h": 3600 * SECOND, "min": 60 * SECOND, "s": SECOND, "ms": 1000, "us": 1}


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
    cycle: int = 0
    """For the cycle clock, the length of a day, a week or a quarter of 13 weeks."""
    slots: tuple[int, ...] = ()
    """The local times within a cycle that are on the grid. Cycles count from 1970."""
    leaps: tuple[int, ...] = ()
    """The local times from which everything is a week later, as after a 53rd week."""
    rounding: tuple[int, ...] = ()
    """The unit and the phase to which stamps that are a little off are rounded."""
    gathered: str | None = None
    """The pandas frequency into whose periods the rows are gathered."""
    periods: Periods | None = None
    """The user's labels, for messages."""

    def ticks(self, stamps: Ints) -> Ints:
        """The tick of each stamp; ``stamps(ticks)`` gives it back only if it is on the clock."""
        if self.clock in ("integer", "elapsed"):
            return stamps
        wall = to_wall(stamps, self.zone)
        if self.clock == "wall":
            return wall
        if self.clock == "cycle":
            cycles, within = np.divmod(
                wall - WEEK * np.searchsorted(self.leaps, wall, "right"), self.cycle
            )
            return np.asarray(cycles * len(self.slots) + np.searchsorted(self.slots, within))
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
            return from_wall(ticks, self.zone)
        if self.clock == "cycle":
            cycles, slot = np.divmod(ticks, len(self.slots))
            wall = cycles * self.cycle + np.array(self.slots)[slot]
            leaps = np.array(self.leaps, dtype=np.int64) - WEEK * (1 + np.arange(len(self.leaps)))
            return from_wall(wall + WEEK * np.searchsorted(leaps, wall, "right"), self.zone)
        if self.clock == "business":
            dates = np.busday_offset(np.datetime64(0, "D"), ticks)
        else:
            months = (ticks // len(self.days)).astype("M8[M]")
            day = np.array(self.days)[ticks % len(self.days)]
            dates = np.minimum(months.astype("M8[D]") + (day - 1), (months + 1).astype("M8[D]") - 1)
            if self.clock == "business-month":
                dates = np.busday_offset(dates, 0, "forward" if self.days == (1,) else "backward")
        return from_wall(dates.astype(np.int64) * DAY + self.time_of_day, self.zone)

    def holds(self, stamps: Ints) -> Bools:
        """Whether each stamp is a tick of this clock."""
        return np.asarray(self.stamps(self.ticks(stamps)) == stamps)

    @property
    def dated(self) -> bool:
        return self.clock != "integer"

    def local(self, ticks: Ints) -> NDArray[np.datetime64]:
        """The date and time that a local clock shows at each tick of a dated calendar."""
        return to_wall(self.stamps(ticks), self.zone).astype("M8[us]")

    @property
    def step_days(self) -> float:
        """The days that a step stands for: 1 for daily data, whichever days are closed."""
        if self.clock == "business":
            return self.step
        return self.unit / DAY if 0 < self.cycle <= WEEK else self.mean_days

    @property
    def unit(self) -> int:
        """Of a cycle of opening times, the step of the even grid that holds them all."""
        return int(np.gcd.reduce([*np.diff(self.slots), DAY]))

    @property
    def week(self) -> int:
        """The steps in a week."""
        return round(7 / self.mean_days)

    @property
    def mean_days(self) -> float:
        """The days from one step to the next, on average; NaN for integer time."""
        if self.days:
            return self.step * 365.2425 / (12 * len(self.days))
        if self.clock == "cycle":
            return self.cycle / len(self.slots) / DAY
        if self.clock == "business":
            return self.step * 7 / 5
        return self.step / DAY if self.dated else np.nan

    @property
    def name(self) -> str:
        """The frequency as pandas spells it, or the step of integer time."""
        count, unit = self.step, ""
        if self.clock == "integer":
            return str(count)
        if self.cycle > WEEK:
            return "4-4-5"
        if self.clock == "cycle":
            name = Calendar("wall", self.unit).name
            return f"{name} ({len(self.slots):,} a {'day' if self.cycle == DAY else 'week'})"
        if self.clock == "business":
            unit = "B"
        elif self.days:
            months = 1 if len(self.days) > 1 else next(m for m in (12, 3, 1) if count % m == 0)
            prefix = "S" if len(self.days) > 1 else "B" if self.clock != "month" else ""
            edge = "E" if self.days[-1] == MONTH_END else "S" if self.days[0] == 1 else ""
            count, unit = count // months, prefix + {1: "M", 3: "Q", 12: "Y"}[months] + edge
        else:
            unit, size = next(u for u in ({"W": 7 * DAY} | _UNITS).items() if count % u[1] == 0)
            count //= size
        return unit if count == 1 else f"{count}{unit}"

    @property
    def seasons(self) -> tuple[int, ...]:
        """The cycles that the calendar suggests, in steps, shortest first."""
        if self.clock == "integer":
            return (self.periods.per_year,) if self.periods and self.periods.unit == "part" else ()
        if self.clock == "cycle":
            count = len(self.slots)
            _, daily = np.unique(np.array(self.slots) // DAY, return_counts=True)
            cycles = [int(daily[0])] if daily.min() == daily.max() else []
            cycles += [count * (7 if self.cycle == DAY else 1 if self.cycle == WEEK else 4)]
            cycles = sorted(set(cycles))
        elif self.clock == "business":
            cycles = [5]
        elif self.days:
            cycles = [12 * len(self.days)]
        elif self.step % (7 * DAY) == 0:
            cycles = [364 * DAY]
        else:
            cycles = [DAY, 7 * DAY]
        return tuple(c // self.step for c in cycles if c % self.step == 0 and c > self.step)

    def show(self, stamp: int) -> str:
        if self.periods:
            return self.periods.write(np.array([stamp]))[0].replace(JOINT, "-")
        if self.clock == "integer":
            return str(stamp)
        time = pd.Timestamp(np.datetime64(int(stamp), "us"))
        if self.zone is not None:
            time = time.tz_localize("UTC").tz_convert(self.zone)
        return str(time).removesuffix(" 00:00:00")
