"""The calendar, the frame's style and the ends of the series in a model file."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._io.tables.cells.periods import UNITS, Periods
from tandemfit.forecast._series.calendar import CLOCKS, Calendar
from tandemfit.forecast._series.covariates import Covariates
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.time_type import Field, TimeType
from tandemfit.forecast._series.writing import LIBRARIES, FrameStyle

# The id types that the labels' own arrays do not bring back, by their name in the file.
_ID_TYPES = {
    "category": ("category", nw.Categorical()),
    "object": ("object", None),
    "date": (None, nw.Date()),
}


def write_layout(calendar: Calendar, style: FrameStyle, tail: SeriesSet | None) -> Section:
    header: dict[str, Any] = {
        "calendar": {
            "clock": calendar.clock,
            "step": calendar.step,
            "zone": calendar.zone,
            "days": list(calendar.days),
            "time_of_day": calendar.time_of_day,
            "cycle": calendar.cycle,
            "slots": list(calendar.slots),
            "leaps": list(calendar.leaps),
            "rounding": list(calendar.rounding),
            "gathered": calendar.gathered,
            "periods": calendar.periods and _write_periods(calendar.periods),
        },
        "frame": {
            "library": style.library,
            "ids": list(style.ids),
            "id_types": [_id_type_name(dtype) for dtype in style.id_types],
            "time": style.time,
            "time_kind": style.time_type.kind,
            "time_unit": style.time_type.unit,
            "time_naive": style.time_type.naive,
            "time_fields": [[f.name, f.role, f.form, f.minutes] for f in style.time_type.fields],
            "time_ends_day": style.time_type.ends_day,
            "target": style.target,
            "known_labels": [list(labels) for labels in style.covariates.labels],
        },
    }
    if tail is None:
        return header, {}
    header["history"] = {"kinds": tail.kinds.tolist()}
    names = ("first", "lengths", "values", "known", "past", "plan")
    return header, {f"history/{name}": getattr(tail, name) for name in names}


def _id_type_name(dtype: object) -> str | None:
    name = str(dtype).lower()
    name = "category" if name.startswith(("categor", "enum")) else name
    return name if name in _ID_TYPES else None


def _write_periods(periods: Periods) -> dict[str, Any]:
    return {
        "texts": list(periods.texts),
        "fields": list(periods.fields),
        "widths": list(periods.widths),
        "unit": periods.unit,
        "per_year": periods.per_year,
        "first_year": periods.first_year,
        "anchor": periods.anchor,
        "long_years": list(periods.long_years),
    }


def _read_periods(part: ModelFile) -> Periods | None:
    if not part.header:
        return None
    periods = Periods(
        tuple(map(str, part.value("texts", list))),
        tuple(map(str, part.value("fields", list))),
        _numbers(part, "widths"),
        part.value("unit", str),
        part.value("per_year", int),
        part.value("first_year", int),
        part.value("anchor", int),
        _numbers(part, "long_years"),
    )
    sizes = {len(periods.texts) - 1, len(periods.fields), len(periods.widths)}
    sound = 0 < periods.per_year <= 366 and all(0 < width < 16 for width in periods.widths)
    if periods.unit not in UNITS or len(sizes) > 1 or not sound:
        raise part.damaged("its labels of periods are not of a known form")
    return periods


def _numbers(part: ModelFile, key: str) -> tuple[int, ...]:
    return tuple(map(int, part.value(key, list)))


def read_calendar(file: ModelFile) -> Calendar:
    part = file.section("calendar")
    calendar = Calendar(
        part.value("clock", str),
        part.value("step", int),
        part.optional("zone", str),
        tuple(int(day) for day in part.value("days", list)),
        part.value("time_of_day", int),
        part.value("cycle", int),
        _numbers(part, "slots"),
        _numbers(part, "leaps"),
        _numbers(part, "rounding"),
        part.optional("gathered", str),
        _read_periods(part.section("periods")),
    )
    whole = calendar.clock != "cycle" or (calendar.cycle > 0 and len(calendar.slots) > 1)
    if calendar.clock not in CLOCKS or calendar.step < 1 or not whole:
        raise file.damaged("its calendar is not a known one")
    calendar.stamps(np.zeros(1, dtype=np.int64))
    return calendar


def read_style(file: ModelFile, roles: SeriesRoles, calendar: Calendar) -> FrameStyle:
    frame = file.section("frame")
    library, ids = frame.value("library", str), tuple(map(str, frame.value("ids", list)))
    if library not in LIBRARIES:
        raise file.damaged("its kind of frame is not a known one")
    types = [_ID_TYPES.get(name, (None, None)) for name in frame.value("id_types", list)]
    known = frame.value("known_labels", list)
    if len(types) != len(ids) or len(known) != len(roles.known):
        raise file.damaged("its columns do not agree with each other")
    return FrameStyle(
        library,
        ids,
        tuple(pair[library != "pandas"] for pair in types),
        frame.value("time", str),
        TimeType(
            frame.value("time_kind", str),
            frame.value("time_unit", str),
            calendar.zone,
            frame.value("time_naive", bool),
            calendar.periods,
            tuple(Field(*field) for field in frame.value("time_fields", list)),
            frame.value("time_ends_day", bool),
        ),
        frame.value("target", str),
        Covariates(roles.known, tuple(tuple(map(str, labels)) for labels in known)),
    )


def read_tail(
    file: ModelFile, labels: Labels, calendar: Calendar, width: int, n_past: int
) -> SeriesSet | None:
    """The last points of the fitted series, with ``width`` covariates, if the file has them."""
    part, n_series = file.section("history"), len(labels)
    if not part.arrays:
        return None
    first, lengths = (part.array(name, (n_series,), kinds="i") for name in ("first", "lengths"))
    values = part.array("values", (int(lengths.sum()),))
    known = part.array("known", (len(values), width), finite=True)
    past = part.array("past", (len(values), n_past)) if n_past else known[:, :0]
    kinds = np.array([*map(str, part.value("kinds", list))], dtype=object)
    if lengths.min() < 1 or len(kinds) != n_series:
        raise file.damaged("a series has no history")
    plan = part.array("plan", (n_series, None, width))
    return SeriesSet(labels, calendar, first, lengths, values, known, past, kinds, plan)
