"""Moving stamps onto a grid: rounding those that are a little off, and gathering finer ones."""

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from tandemfit._engine.arrays import Bools, Ints
from tandemfit._io.tables.cells.dates import DAY
from tandemfit.forecast._series.calendar import SECOND
from tandemfit.forecast._series.time_type import MINUTE, from_wall, to_wall

_TOLERANCE = 0.1
"""Of a step, or of a day for longer steps."""
_ROUND_STEPS = np.array(
    [
        *(1000 * count for count in (1, 2, 5, 10, 20, 50, 100, 200, 250, 500)),
        *(
            unit * count
            for unit in (SECOND, MINUTE)
            for count in (1, 2, 3, 4, 5, 6, 10, 15, 20, 30)
        ),
        *(60 * MINUTE * count for count in (1, 2, 3, 4, 6, 8, 12, 24)),
    ]
)
_MONDAY = 4 * DAY


def find_rounding(wall: Ints, steps: Ints, counts: Ints) -> tuple[int, int]:
    """The round unit nearest to the usual step, and the phase in it that the times lie about."""
    moved = steps > 0
    usual = np.quantile(steps[moved], 0.5, weights=counts[moved], method="inverted_cdf")
    unit = int(_ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / usual)).argmin()])
    phases, index = np.unique(wall % unit, return_inverse=True)
    shares = np.bincount(index, counts) / counts.sum()
    if shares.max() > 0.5:
        return unit, int(phases[shares.argmax()])
    centre = np.angle((shares * np.exp(2j * np.pi * phases / unit)).sum()) * unit / (2 * np.pi)
    # Of the round times near the centre, the roundest of those that take in the most stamps.
    grains = _ROUND_STEPS[unit % _ROUND_STEPS == 0][::-1]
    nearby = [int(round(centre / grain) * grain % unit) for grain in grains]
    return unit, max(
        nearby, key=lambda phase: round(shares[_miss(phases, unit, phase)[1]].sum(), 1)
    )


def rounded(stamps: Ints, rounding: tuple[int, ...], zone: str | None) -> Ints:
    """Stamps that are further off than the tolerance stay as they are."""
    miss, near = _miss(to_wall(stamps, zone), *rounding)
    return np.where(near, stamps - miss, stamps)


def _miss(wall: Ints, unit: int, phase: int) -> tuple[Ints, Bools]:
    miss = (wall - phase + unit // 2) % unit - unit // 2
    return miss, np.abs(miss) <= _TOLERANCE * unit


def gather(stamps: Ints, freq: str, zone: str | None) -> Ints:
    """The stamp of the period that each lies in. Weeks as 7D begin on Mondays.

    As in pandas, ME, QE, YE and W-SUN name a period by its last day, and the others by its start.
    """
    offset, wall = to_offset(freq), to_wall(stamps, zone)
    if isinstance(offset, offsets.Day):
        return from_wall(wall - (wall - _MONDAY) % (offset.n * DAY), zone)
    if isinstance(offset, offsets.Tick):
        return stamps - wall % (offset.nanos // 1000)
    days, index = np.unique(wall // DAY, return_inverse=True)
    by_end = isinstance(offset, offsets.Week) or offset.rule_code.partition("-")[0].endswith("E")
    roll = offset.rollforward if by_end else offset.rollback
    names = pd.DatetimeIndex([roll(day) for day in pd.DatetimeIndex(days.astype("M8[D]"))])
    return from_wall(np.asarray(names.as_unit("us").asi8), zone)[index]
