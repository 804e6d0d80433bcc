"""Grids that repeat but are not even: opening days and hours, and retail's 4-4-5 months."""

import numpy as np

from tandemfit._engine.arrays import Ints
from tandemfit._io.tables.cells.dates import DAY
from tandemfit.forecast._series.calendar import WEEK, Calendar
from tandemfit.forecast._series.time_type import MINUTE

# A time counts as closed if open ones would leave so empty a slot by chance less often than this.
_CHANCE = 0.01
_WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")


def find_cycle(wall: Ints, unit: int, zone: str | None, on_grid: bool) -> Calendar | None:
    """The cycle of sorted, distinct local times whose steps are multiples of ``unit``.

    Unless the times are already ``on_grid``, a slot that is seldom used is a stray, not a slot.
    """
    if unit == WEEK:
        return None if on_grid else _retail_months(wall, zone)
    if unit < MINUTE or DAY % unit or ((wall - wall[0]) % unit).any():
        return None
    found = None
    for cycle in (DAY, WEEK):
        slots, hits = np.unique(wall % cycle, return_counts=True)
        chances = (wall[-1] - slots) // cycle - (wall[0] - 1 - slots) // cycle
        # Late opening in December says nothing about how often an ordinary hour is missed.
        usual = 2 * hits >= np.median(hits)
        missed = 1 - (hits[usual].sum() + 1) / (chances[usual].sum() + 2)
        sure = missed ** round((wall[-1] - wall[0]) / cycle) * (cycle // unit) < _CHANCE
        fewer = len(slots) < (7 * len(found.slots) if found else cycle // unit)
        if sure and fewer and len(slots) > 1 and (on_grid or (2 * hits >= chances).all()):
            found = Calendar("cycle", 1, zone, cycle=cycle, slots=tuple(slots.tolist()))
    return found


def _retail_months(wall: Ints, zone: str | None) -> Calendar | None:
    weeks = np.diff(wall) // WEEK
    for long in range(3 if len(weeks) >= 6 else 0):
        extra = weeks - 4 - (np.arange(len(weeks)) % 3 == long)
        leaps = np.flatnonzero(extra)
        # A 53rd week comes every five or six years.
        if np.isin(extra, (0, 1)).all() and (np.diff(leaps) >= 48).all():
            even = wall - WEEK * np.r_[0, np.cumsum(extra)]
            slots, after = np.unique(even % (13 * WEEK)).tolist(), wall[leaps + 1].tolist()
            return Calendar("cycle", 1, zone, (), 0, 13 * WEEK, tuple(slots), tuple(after))
    return None


def unbroken(cycle: Calendar) -> Calendar:
    """The even grid of which a cycle's times are some."""
    return Calendar("wall", cycle.unit, cycle.zone)


def describe(cycle: Calendar) -> str:
    if cycle.cycle > WEEK:
        return "The times are months of 4 and 5 weeks, and go on so. No 53rd week is foreseen."
    slots, even = np.array(cycle.slots), unbroken(cycle)
    shut = set(range(cycle.cycle // DAY)) - set((slots // DAY).tolist())
    never = [f"{_WEEKDAYS[day]}s" for day in sorted(shut, key=lambda day: (day + 3) % 7)]
    if len(slots) < (cycle.cycle // DAY - len(shut)) * (DAY // even.step):
        never.append("certain hours")
    when = " or ".join(filter(None, [", ".join(never[:-1]), never[-1]]))
    return (
        f"No row falls on {when}, so those times are not forecast. To keep them, give "
        f"freq={even.name!r} (--freq {even.name}), or gaps='zero' if nothing happens then."
    )
