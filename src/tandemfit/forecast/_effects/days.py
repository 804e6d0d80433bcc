"""Named days: a country's holidays, and the user's events."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dateutil.easter import EASTER_ORTHODOX, EASTER_WESTERN, easter

from tandemfit._columns.look_alikes import label_key
from tandemfit._columns.table import Columns, as_columns
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._io.tables.cells.periods import words
from tandemfit._limits import require_at_most
from tandemfit._text import listing, quoted
from tandemfit.forecast._series.time_type import to_wall
from tandemfit.forecast._series.times import read_times

MAX_EVENT_NAMES = 200
YEARS_AHEAD = 30
"""A model holds its own holidays this far, so that no later release of the package changes it."""
_IN_LIEU = "Day off in lieu"
_MOVED = re.compile(r"observed|in lieu|substitute|alternative holiday", re.IGNORECASE)
_LONG_HOLIDAY = 3
"""From this many days in a row, a holiday takes in the days off that adjoin it."""
_LONGEST_EVENT = 3_660
_EVENT_TIMES = ("ds", "date", "day", "start", "from")
_EVENT_NAMES = ("event", "name", "holiday", "title", "label")


@dataclass(frozen=True)
class NamedDays:
    """(n,) days since 1970, sorted, each with its place in ``names``. A day may have several."""

    names: tuple[str, ...]
    days: Ints
    codes: Ints

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, str]] = ()) -> "NamedDays":
        distinct = sorted(set(pairs))
        names = sorted({name for _, name in distinct})
        code = {name: i for i, name in enumerate(names)}
        table = np.array([(day, code[name]) for day, name in distinct], np.int64).reshape(-1, 2)
        return cls(tuple(names), table[:, 0], table[:, 1])

    def pairs(self) -> list[tuple[int, str]]:
        return [(int(d), self.names[c]) for d, c in zip(self.days, self.codes, strict=True)]

    def count(self, first: Ints, end: Ints) -> Ints:
        """(n, names) how many days of each name lie in ``first:end``, for (n,) ranges."""
        before_end, before_first = np.searchsorted(self.days, [end, first])
        return np.asarray(self._running[before_end] - self._running[before_first])

    @cached_property
    def _running(self) -> Ints:
        """(days + 1, names) how many of each name come before each of the days."""
        each = np.equal.outer(np.r_[-1, self.codes], np.arange(len(self.names)))
        return np.asarray(each.cumsum(axis=0, dtype=np.int32))

    def frame(self) -> pd.DataFrame:
        names = [self.names[code] for code in self.codes]
        return pd.DataFrame({"ds": self.days.astype("M8[D]").astype("M8[us]"), "event": names})

    def state(self) -> Section:
        return {"names": list(self.names)}, {"days": self.days, "codes": self.codes}

    @classmethod
    def from_file(cls, file: ModelFile) -> "NamedDays":
        names, days = (
            tuple(map(str, file.value("names", list))),
            file.array("days", [None], kinds="i"),
        )
        return cls(names, days, file.codes("codes", len(names), len(days)))


def days_since_1970(day: date) -> int:
    return (day - date(1970, 1, 1)).days


def years_around(first: int, last: int) -> range:
    """From a year before day ``first`` until ``YEARS_AHEAD`` after day ``last``."""
    begin, end = np.array([first, last]).astype("M8[D]").astype("M8[Y]").astype(int) + 1970
    return range(max(begin - 1, date.min.year), min(end + YEARS_AHEAD, date.max.year) + 1)


def country_calendar(code: str, years: Iterable[int] = ()) -> Any:
    """The package's holidays for ``"DE"`` or ``"DE-BY"``, named alike in every locale."""
    import holidays

    country, _, region = code.partition("-")
    try:
        plain = holidays.country_holidays(country.upper())
    except (NotImplementedError, AttributeError, TypeError):
        raise TandemfitError(
            f"There are no holidays for {quoted(code)}. Give a country's ISO code, such as 'US', "
            "or one with a region, such as 'DE-BY'."
        ) from None
    spelled = {own.upper(): own for own in (*plain.subdivisions_aliases, *plain.subdivisions)}
    # It warns of regions that it has renamed, and of each year that it knows only in part.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            subdivision = spelled.get(region.upper(), region) or None
            found = holidays.country_holidays(country.upper(), subdivision, years, language="en_US")
        except NotImplementedError:
            regions = plain.subdivisions
            raise TandemfitError(
                f"The holidays of {quoted(country)} have no region {quoted(region)}. "
                + (f"There are {listing(regions, 60)}." if regions else "Give the country alone.")
            ) from None
    if limits := [str(own.message) for own in caught if own.category is UserWarning]:
        notify(f"The calendar of {quoted(code)} is complete only for some years: {limits[0]}")
    return found


def read_holidays(code: str | None, first: int, last: int) -> NamedDays:
    """The holidays of the `years_around` two days, each under one name in every year."""
    if code is None:
        return NamedDays.of()
    years = years_around(first, last)
    calendar = country_calendar(code, years)
    # A day off in lieu is rare for any one holiday, and much the same for all.
    named = {
        day: {_IN_LIEU if _MOVED.search(own) else own.removesuffix(" (estimated)") for own in names}
        for day, names in ((day, calendar.get_list(day)) for day in sorted(calendar))
    }
    needed = years[1 : len(years) - YEARS_AHEAD + 1]
    if empty := sorted(set(needed) - {day.year for day in named}):
        notify(
            f"The calendar of {quoted(code)} has no holiday in {listing(empty)}. Give the days "
            "that matter as events= (--events)."
        )
    _join_long_holidays(named, calendar.weekend)
    pairs = [(day, name) for day, names in named.items() for name in names]
    # Easter moves trade also where, being a Sunday, it is no public holiday.
    christmas = [day for day, name in pairs if "Christmas" in name]
    if not any("Easter" in name or "Good Friday" in name for _, name in pairs):
        julian = any((day.month, day.day) == (1, 7) for day in christmas)
        church = EASTER_ORTHODOX if julian else EASTER_WESTERN
        pairs += [(easter(day.year, church), "Easter Sunday") for day in christmas]
    return NamedDays.of((days_since_1970(day), name) for day, name in pairs)


def _join_long_holidays(named: dict[date, set[str]], weekend: set[int]) -> None:
    """Give a long holiday's name to its days in lieu, and to the weekends between its days."""
    runs: list[list[date]] = []
    for day in named:
        between = range(1, (day - runs[-1][-1]).days) if runs else None
        if between is None or any((day - timedelta(n)).weekday() not in weekend for n in between):
            runs.append([])
        runs[-1].append(day)
    for run in runs:
        counts = Counter(name for day in run for name in sorted(named[day] - {_IN_LIEU}))
        for name, count in counts.most_common(1):
            for offset in range((run[-1] - run[0]).days + 1 if count >= _LONG_HOLIDAY else 0):
                day = run[0] + timedelta(offset)
                named[day] = named.get(day, set()) - {_IN_LIEU} | {name}


def read_events(table: Any) -> NamedDays:
    """A frame's dates and names. An event lasts to the date in a column named like ``end``."""
    if table is None:
        return NamedDays.of()
    if not hasattr(table, "columns"):
        raise TandemfitError(
            f"events must be a frame with a column of dates and a column of names, not a "
            f"{type(table).__name__}."
        )
    table = table.rename(columns=str) if isinstance(table, pd.DataFrame) else table
    columns = as_columns(table, argument="events")
    if len(columns.names) < 2:
        raise TandemfitError(
            f"events needs two columns, the dates and the names, and has {listing(columns.names)}."
        )
    if not len(columns):
        return NamedDays.of()
    time, end, name = _event_columns(columns)
    first, present = _event_days(table, columns, time)
    codes, levels = columns.factor(name)
    if (empty := ~present | (codes < 0)).any():
        raise TandemfitError(
            f"events lacks a date or a name in {columns.where(int(empty.argmax()))}."
        )
    last, ended = _event_days(table, columns, end) if end else (first, present)
    last = np.where(ended, last, first)
    if (wrong := (last < first) | (last - first > _LONGEST_EVENT)).any():
        raise TandemfitError(
            f"The event in {columns.where(int(wrong.argmax()))} of events must end on its first "
            f"day or within {_LONGEST_EVENT:,} days after it."
        )
    # Names that differ only in case or spacing are one, in their commonest spelling.
    typed = [" ".join(str(level).split()) for level in levels[codes].tolist()]
    counts = Counter(sorted(typed))
    usual = {"".join(label_key(own).split()): own for own, _ in reversed(counts.most_common())}
    events = NamedDays.of(
        (day, usual["".join(label_key(own).split())])
        for start, stop, own in zip(first.tolist(), last.tolist(), typed, strict=True)
        for day in range(start, stop + 1)
    )
    require_at_most(
        len(events.names), MAX_EVENT_NAMES, "names of events", "Give events of one kind one name."
    )
    return events


def _event_columns(columns: Columns) -> tuple[str, str | None, str]:
    """Those of the first days, of the last days if any, and of the names."""

    def named(name: str, *usual: str) -> bool:
        return not set(usual).isdisjoint(words(name))

    kinds = {name: columns.holds(name) for name in columns.names}
    ends = [name for name in kinds if kinds[name] == "date" and named(name, "end", "until", "to")]
    time = min(kinds, key=lambda n: (kinds[n] != "date", n in ends, not named(n, *_EVENT_TIMES)))
    end = next((name for name in ends if name != time), None)
    others = [name for name in kinds if name not in (time, end)]
    if not others:
        raise TandemfitError(f"events has no column of names beside {listing(kinds)}.")
    name = min(
        others,
        key=lambda n: (
            kinds[n] not in ("text", "category"),
            not named(n, *_EVENT_NAMES),
            not named(n, "name"),
        ),
    )
    if unused := [own for own in others if own != name]:
        notify(
            f"Took the names of events from {quoted(name)}, and did not use {listing(unused)}. "
            "Each event holds for every series; an event of only some is a known column."
        )
    return time, end, name


def _event_days(table: Any, columns: Columns, name: str) -> tuple[Ints, Bools]:
    stamps, present, time_type = read_times(table, columns, name)
    if not time_type.dated:
        raise TandemfitError(f"The column {quoted(name)} of events must hold dates.")
    return to_wall(np.where(present, stamps, 0), time_type.zone) // DAY, present
