"""How a frame holds its time, and stamps (see `calendar`) as such columns again."""

from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tandemfit._engine.arrays import Ints
from tandemfit._io.tables.cells.dates import DAY, MONTHS
from tandemfit._io.tables.cells.periods import Periods

MINUTE = 60_000_000
JOINT = "\x1f"
"""Stands between the cells of a label that is spread over columns."""
MONTH_NAMES = {
    "Jan": ("", *(name[:3].title() for name in MONTHS)),
    "January": ("", *(name.title() for name in MONTHS)),
}


@dataclass(frozen=True)
class Field:
    """One of several columns that hold the time together."""

    name: str
    role: str
    """``label``, ``date``, ``year``, ``month``, ``day``, or a ``count`` of the day's minutes."""
    form: str = "number"
    """Or ``text``, a key of MONTH_NAMES, ``hh:mm``, ``hh:mm:ss`` or ``hhmm``."""
    minutes: int = 1
    """In one unit of a count."""


@dataclass(frozen=True)
class TimeType:
    kind: str
    """``integer``, ``date``, ``datetime`` or ``text``."""
    unit: str = "us"
    zone: str | None = None
    naive: bool = False
    """Whether the times are those of the zone's clocks, without saying so."""
    periods: Periods | None = None
    fields: tuple[Field, ...] = ()
    ends_day: bool = False
    """Whether midnight is hour 24 of the day before."""

    @property
    def dated(self) -> bool:
        return self.periods.dated if self.periods else self.kind != "integer"

    def columns(self, name: str, stamps: Ints, library: str) -> dict[str, Any]:
        """Stamps as the column or columns that hold the time."""
        if not self.fields:
            return {name: self.column(name, stamps, library)}
        index, distinct = pd.factorize(stamps)
        return {
            field.name: _as_column(field.name, cells[index], library)
            for field, cells in zip(self.fields, self._cells(distinct), strict=True)
        }

    def column(self, name: str, stamps: Ints, library: str) -> Any:
        """Stamps as one column of the library."""
        if self.periods:
            index, distinct = pd.factorize(stamps)
            labels = [label.replace(JOINT, "-") for label in self.periods.write(distinct)]
            cells = np.array(labels, dtype=object)
            cells = cells.astype(np.int64) if self.kind == "integer" else cells
            return _as_column(name, cells[index], library)
        if not self.dated:
            return _as_column(name, stamps, library)
        zone = None if self.naive else self.zone
        times = (to_wall(stamps, self.zone) if self.naive else stamps).astype("M8[us]")
        if self.kind == "date":
            return _as_column(name, times.astype("M8[D]"), library)
        if library == "pandas":
            index = pd.DatetimeIndex(times).as_unit(self.unit)
            return index if zone is None else index.tz_localize("UTC").tz_convert(zone)
        unit: Any = self.unit
        series = _as_column(name, times, library).cast(nw.Datetime(unit))
        if zone is None:
            return series
        return series.cast(nw.Datetime(unit, zone))  # from UTC; polars's dt would hang in a fork

    def _cells(self, stamps: Ints) -> list[NDArray[Any]]:
        if self.periods:
            labels = [label.split(JOINT) for label in self.periods.write(stamps)]
            parts = np.array(labels, dtype=object).reshape(len(stamps), len(self.fields)).T
            return [_in_form(part, f.form) for f, part in zip(self.fields, parts, strict=True)]
        wall = to_wall(stamps, self.zone)
        days = (wall - self.ends_day) // DAY
        dates, rest = pd.DatetimeIndex(days.astype("M8[D]")), wall - days * DAY
        found = {}
        for field in sorted(self.fields, key=lambda field: -field.minutes):
            if field.role == "date":
                found[field] = days.astype("M8[D]")
            elif field.role != "count":
                found[field] = _in_form(getattr(dates, field.role).to_numpy(np.int64), field.form)
            elif field.form == "number":
                found[field], rest = np.divmod(rest, field.minutes * MINUTE)
            else:
                found[field] = _clock(rest // 1_000_000, field.form)
        return [found[field] for field in self.fields]


def _in_form(cells: NDArray[Any], form: str) -> NDArray[Any]:
    if form == "text":
        return cells
    numbers = cells.astype(np.int64)
    return numbers if form == "number" else np.array(MONTH_NAMES[form], dtype=object)[numbers]


def _clock(seconds: Ints, form: str) -> NDArray[Any]:
    if form == "hhmm":
        return seconds // 3600 * 100 + seconds // 60 % 60
    texts = (f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds.tolist())
    return np.array([text[: len(form)] for text in texts], dtype=object)


def _as_column(name: str, cells: NDArray[Any], library: str) -> Any:
    is_date = cells.dtype == "M8[D]"
    if library == "pandas":
        return cells.astype(object) if is_date else cells
    backend: Any = library
    if is_date:
        return nw.new_series(name, cells.astype("M8[us]"), backend=backend).cast(nw.Date)
    if cells.dtype == object:
        return nw.new_series(name, cells.tolist(), nw.String, backend=backend)
    return nw.new_series(name, cells, backend=backend)


def to_wall(stamps: Ints, zone: str | None) -> Ints:
    """What the zone's clocks show, as microseconds since 1970."""
    if zone is None:
        return stamps
    times = pd.DatetimeIndex(stamps.ravel().astype("M8[us]"), tz="UTC").tz_convert(zone)
    return np.asarray(times.tz_localize(None).as_unit("us").asi8).reshape(stamps.shape)


def from_wall(wall: Ints, zone: str | None, first: Any = True) -> Ints:
    """The stamps at which the clocks show this; of two, the ``first`` or else the second."""
    if zone is None:
        return wall
    times = pd.DatetimeIndex(wall.ravel().astype("M8[us]")).tz_localize(
        zone, ambiguous=np.broadcast_to(first, wall.size), nonexistent="shift_forward"
    )
    return np.asarray(times.as_unit("us").asi8).reshape(wall.shape)
