"""Named days: a country's holidays, and the user's events."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dateutil.easter import easter

from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._limits import require_at_most
from tandemfit._text import listing, quoted
from tandemfit.forecast._series.times import read_times

MAX_EVENT_NAMES = 200
YEARS_AHEAD = 30
"""A model holds its own holidays this far, so that no later release of the package changes it."""
_DAY = 86_400_000_000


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


def country_calendar(code: str, years: Iterable[int] = ()) -> Any:
    """The package's holidays for ``"DE"`` or ``"DE-BY"``, named alike in every locale."""
    import holidays

    country, _, region = code.upper().partition("-")
    try:
        regions = holidays.country_holidays(country).subdivisions
    except (NotImplementedError, AttributeError, TypeError):
        raise TandemfitError(
            f"There are no holidays for {quoted(code)}. Give a country's ISO code, such as 'US', "
            "or one with a region, such as 'DE-BY'."
        ) from None
    spelled = {own.upper(): own for own in regions}
    if region and region not in spelled:
        raise TandemfitError(
            f"The holidays of {quoted(country)} have no region {quoted(region)}. "
            + (f"There are {listing(regions, 60)}." if regions else "Give the country alone.")
        )
    return holidays.country_holidays(country, spelled.get(region), years, language="en_US")


def read_holidays(code: str | None, first: int, last: int) -> NamedDays:
    """The holidays from a year before day ``first`` until ``YEARS_AHEAD`` after day ``last``."""
    if code is None:
        return NamedDays.of()
    begin, end = np.array([first, last]).astype("M8[D]").astype("M8[Y]").astype(int) + 1970
    years = range(max(begin - 1, date.min.year), min(end + YEARS_AHEAD, date.max.year) + 1)
    calendar, epoch = country_calendar(code, years), date(1970, 1, 1)
    named = [(day, name) for day in sorted(calendar) for name in calendar.get_list(day)]
    # A day off in lieu is rare for any one holiday, and much the same for all.
    named = [(day, "Day off in lieu" if "observed" in name else name) for day, name in named]
    # Easter moves trade also where, being a Sunday, it is no public holiday.
    names = " ".join({name for _, name in named})
    if "Christmas" in names and "Easter" not in names and "Good Friday" not in names:
        named += [(easter(year), "Easter Sunday") for year in years]
    return NamedDays.of(((day - epoch).days, name) for day, name in named)


def read_events(table: Any) -> NamedDays:
    """A frame's one column of dates, with the names in its other column."""
    if table is None:
        return NamedDays.of()
    if not hasattr(table, "columns"):
        raise TandemfitError(
            f"events must be a frame with a column of dates and a column of names, not a "
            f"{type(table).__name__}."
        )
    table = table.rename(columns=str) if isinstance(table, pd.DataFrame) else table
    columns = as_columns(table, argument="events")
    if len(columns.names) != 2:
        raise TandemfitError(
            f"events needs two columns, the dates and the names, and has {listing(columns.names)}. "
            "Give each day of a longer event a row. An event of only some series is a known column."
        )
    if not len(columns):
        return NamedDays.of()
    time, name = sorted(
        columns.names,
        key=lambda own: (columns.holds(own) != "date", own.lower() not in ("ds", "date", "day")),
    )
    stamps, present, time_type = read_times(table, columns, time)
    labels = columns.factor(name)
    if not time_type.dated:
        raise TandemfitError(f"The column {quoted(time)} of events must hold dates.")
    if (empty := ~present | (labels.codes < 0)).any():
        raise TandemfitError(
            f"events lacks a date or a name in {columns.where(int(empty.argmax()))}."
        )
    if time_type.zone is not None:
        times = pd.DatetimeIndex(stamps.astype("M8[us]"), tz="UTC").tz_convert(time_type.zone)
        stamps = times.tz_localize(None).as_unit("us").asi8
    names = map(str, labels.levels[labels.codes].tolist())
    events = NamedDays.of(zip((stamps // _DAY).tolist(), names, strict=True))
    require_at_most(
        len(events.names), MAX_EVENT_NAMES, "names of events", "Give events of one kind one name."
    )
    return events
