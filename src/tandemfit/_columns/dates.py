"""The features of a date, and which column says when a row happened."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tandemfit._columns.table import DAYS_IN_YEAR
from tandemfit._engine.arrays import Floats
from tandemfit._text import name_words

_SHORT_CYCLES = {"weekday": (7, 3), "hour": (1, 2)}
"""Each one's length in days, and its harmonics. Waves need no time zone, as indicators would."""
CYCLES = ("season", *_SHORT_CYCLES)
_TWELVE_MONTHS = 0.9
"""Over fewer years than this, a season's waves are only a second trend, and run away later."""

_YEAR_NAME = re.compile(r"year|\byr|yr\b|\b(fy|season|jahr|ann[eé]e|a[nñ]o|anno|jaar)\b")
_NO_EVENT = re.compile(r"birth|born|\b[dy]ob\b|buil[td]|construct|founded|vintage|since|cohort")
_EPOCH = 1970


class Calendar(NamedTuple):
    """Which hours, weekdays and days of the month occur in a column, each as a set of bits."""

    hours: int = 2**24 - 1
    weekdays: int = 2**7 - 1
    days: int = 2**31 - 1

    @classmethod
    def of(cls, years: Floats) -> "Calendar":
        hours = _seconds(years[~np.isnan(years)]).astype(np.int64) // 3600
        days = np.unique(hours // 24)
        dates = days.astype("M8[D]")
        parts = hours % 24, days % 7, (dates - dates.astype("M8[M]")).astype(np.int64)
        return cls(*(int(np.bitwise_or.reduce(1 << part, initial=0)) for part in parts))

    @classmethod
    def merge(cls, parts: Sequence["Calendar"]) -> "Calendar":
        return cls(*np.bitwise_or.reduce(parts).tolist())

    def shows(self, cycle: str, years: float) -> bool:
        """Whether rows that span so many years move through a cycle."""
        if cycle == "season":
            return years >= _TWELVE_MONTHS
        if years * DAYS_IN_YEAR < 1.5 * _SHORT_CYCLES[cycle][0]:
            return False
        if cycle == "hour":
            return self.hours.bit_count() > 2  # summer time gives midnight two hours
        # Monthly rows fall on every weekday too, but only on the first or last few days.
        return self.weekdays.bit_count() > 2 and self.days.bit_count() > 7


def date_parts(cycles: Sequence[str]) -> list[str]:
    """The names of the columns of ``date_features``."""
    waves = [
        f"{cycle}_{wave}{harmonic}"
        for cycle, (_, harmonics) in _SHORT_CYCLES.items()
        if cycle in cycles
        for harmonic in range(1, harmonics + 1)
        for wave in ("sin", "cos")
    ]
    return ["trend", *["sin", "cos"] * ("season" in cycles), *waves]


def date_features(years: Floats, cycles: Sequence[str]) -> Floats:
    angle = 2 * np.pi * years
    columns = [years, np.sin(angle), np.cos(angle)] if "season" in cycles else [years]
    for days, harmonics in (own for cycle, own in _SHORT_CYCLES.items() if cycle in cycles):
        turns = _seconds(years) % (86_400 * days) / (86_400 * days)
        for harmonic in range(1, harmonics + 1):
            angle = 2 * np.pi * harmonic * turns
            # Rounded, so that values which are equal in theory are equal, and none is nearly zero.
            columns += [np.sin(angle).round(12), np.cos(angle).round(12)]
    return np.column_stack(columns)


def find_clock(kinds: Mapping[str, str], ranges: Mapping[str, tuple[float, float]]) -> str | None:
    """Of the dates and calendar years, the one that starts last.

    What a row tells of the past, such as when a house was built, reaches further back than the
    rows themselves do. A date is finer than a year, so it wins where they start within one.
    """
    starts = {}
    for name, (low, high) in ranges.items():
        words = name_words(name)
        if not low < high or _NO_EVENT.search(words):
            continue
        if kinds[name] == "date":
            starts[name] = (_EPOCH + low + 1, high)
        elif _YEAR_NAME.search(words) and low > 1500 and high < 2200 and not (low % 1 or high % 1):
            starts[name] = (low, high - _EPOCH)
    return max(sorted(starts), key=starts.__getitem__, default=None)


def _seconds(years: Floats) -> Floats:
    return np.asarray(np.rint(years * (DAYS_IN_YEAR * 86_400)))
