"""The layout of a forecaster's file. Later releases must go on reading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.schema_file import read_labels, write_labels
from tandemfit._engine.arrays import Bools
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit._text import jsonable
from tandemfit.forecast._data import Data
from tandemfit.forecast._predictor import Predictor
from tandemfit.forecast._series.calendar import CLOCKS, Calendar
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.times import TimeType
from tandemfit.forecast._series.writing import LIBRARIES, FrameStyle
from tandemfit.forecast._windows.bands import EDGES, Bands

# The id types that the labels' own arrays do not bring back, by their name in the file.
_ID_TYPES = {
    "category": ("category", nw.Categorical()),
    "object": ("object", None),
    "date": (None, nw.Date()),
}


@dataclass(frozen=True)
class Saved:
    """What is known of the fitted series, apart from the model."""

    calendar: Calendar
    style: FrameStyle
    season: int
    history: Data | None


def section(arguments: Mapping[str, Any], predictor: Predictor, saved: Saved) -> Section:
    calendar, style = saved.calendar, saved.style
    engine, engine_arrays = predictor.engine.state()
    arrays = {f"engine/{name}": array for name, array in engine_arrays.items()}
    arrays |= {
        "bands/growth": predictor.bands.growth,
        "bands/cumulative": predictor.bands.cumulative,
        "signed": predictor.signed[:-1],
    }
    labels = write_labels(predictor.labels, "series", arrays)
    # Series on a cluster stay there.
    if saved.history is not None and saved.history.parts.local:
        (tail,) = saved.history.parts.collect(lambda part: part)
        arrays |= {
            "history/first": tail.first,
            "history/lengths": tail.lengths,
            "history/values": tail.values,
            "history/known": tail.known,
        }
    header = {
        "arguments": jsonable(arguments),
        # JSON has no infinity.
        "infinite": [k for k, v in arguments.items() if isinstance(v, float) and v == np.inf],
        "season": saved.season,
        "calendar": {
            "clock": calendar.clock,
            "step": calendar.step,
            "zone": calendar.zone,
            "days": list(calendar.days),
            "time_of_day": calendar.time_of_day,
        },
        "frame": {
            "library": style.library,
            "ids": list(style.ids),
            "id_types": [_id_type_name(dtype) for dtype in style.id_types],
            "time": style.time,
            "time_kind": style.time_type.kind,
            "time_unit": style.time_type.unit,
            "target": style.target,
        },
        "series": labels,
        "bands": {"memory": predictor.bands.memory},
        "engine": engine,
    }
    return header, arrays


def _id_type_name(dtype: object) -> str | None:
    name = str(dtype).lower()
    name = "category" if name.startswith(("categor", "enum")) else name
    return name if name in _ID_TYPES else None


def read_series(file: ModelFile, n_known: int) -> tuple[Labels, Saved]:
    part = file.section("calendar")
    calendar = Calendar(
        part.value("clock", str),
        part.value("step", int),
        part.optional("zone", str),
        tuple(int(day) for day in part.value("days", list)),
        part.value("time_of_day", int),
    )
    frame, season = file.section("frame"), file.value("season", int)
    library = frame.value("library", str)
    if calendar.clock not in CLOCKS or min(calendar.step, season) < 1 or library not in LIBRARIES:
        raise file.damaged("its calendar or its kind of frame is not a known one")
    calendar.stamps(np.zeros(1, dtype=np.int64))

    ids = tuple(map(str, frame.value("ids", list)))
    labels = read_labels(file, file.value("series", list), "series", len(ids))
    n_series = len(labels)
    types = [_ID_TYPES.get(name, (None, None)) for name in frame.value("id_types", list)]
    if len(types) != len(ids):
        raise file.damaged("its id columns do not agree with each other")
    style = FrameStyle(
        library,
        ids,
        tuple(pair[library != "pandas"] for pair in types),
        frame.value("time", str),
        TimeType(frame.value("time_kind", str), frame.value("time_unit", str), calendar.zone),
        frame.value("target", str),
    )

    part, history = file.section("history"), None
    if part.arrays:
        first, lengths = (part.array(name, (n_series,), kinds="i") for name in ("first", "lengths"))
        values = part.array("values", (int(lengths.sum()),))
        known = part.array("known", (len(values), n_known), finite=True)
        if lengths.min() < 1:
            raise file.damaged("a series has no history")
        tail = SeriesSet(labels, calendar, first, lengths, values, known)
        history = Data(Shards([tail]), calendar, style)
    return labels, Saved(calendar, style, season, history)


def read_bands(file: ModelFile, n_series: int, horizon: int) -> tuple[Bands, Bools]:
    """The bands, and which series have had a negative value, as `Predictor` takes them."""
    part = file.section("bands")
    bands = Bands(
        part.array("growth", (n_series + 1, horizon), finite=True),
        part.array("cumulative", EDGES.shape, finite=True),
        part.value("memory", int),
    )
    if bands.memory < 4:
        raise file.damaged("its bands look back on nothing")
    return bands, np.r_[file.array("signed", (n_series,), kinds="b"), False]
