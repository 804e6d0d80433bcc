"""The layout of a forecaster's file. Later releases must go on reading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.schema_file import read_labels, write_labels
from tandemfit._engine.arrays import Bools
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._sources.shards import Shards
from tandemfit._text import jsonable
from tandemfit.forecast._calibration import Bands
from tandemfit.forecast._data import Data
from tandemfit.forecast._predictor import Predictor
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.storage import read_calendar, read_style, read_tail, write_layout
from tandemfit.forecast._series.writing import FrameStyle


@dataclass(frozen=True)
class Saved:
    """What is known of the fitted series, apart from the model."""

    calendar: Calendar
    style: FrameStyle
    season: int
    history: Data | None


def section(arguments: Mapping[str, Any], predictor: Predictor, saved: Saved) -> Section:
    sections = {"bands": predictor.bands.state(), "engine": predictor.engine.state()}
    if predictor.layer is not None:
        sections["layer"] = predictor.layer.state()
    parts, arrays = nest(sections)
    arrays["signed"] = predictor.signed[:-1]
    arrays["caps"] = predictor.caps.limits
    labels = write_labels(predictor.labels, "series", arrays)
    tail = None
    # Series on a cluster stay there.
    if saved.history is not None and saved.history.parts.local:
        (tail,) = saved.history.parts.collect(lambda part: part)
    layout, history = write_layout(saved.calendar, saved.style, tail)
    header = {
        "arguments": jsonable(arguments),
        # JSON has no infinity.
        "infinite": [k for k, v in arguments.items() if isinstance(v, float) and v == np.inf],
        "season": saved.season,
        **layout,
        "series": labels,
        **parts,
    }
    return header, arrays | history


def read_series(file: ModelFile, roles: SeriesRoles) -> tuple[Labels, Saved]:
    calendar, season = read_calendar(file), file.value("season", int)
    if season < 1:
        raise file.damaged("its season has no steps")
    style = read_style(file, roles, calendar)
    labels = read_labels(file, file.value("series", list), "series", len(style.ids))
    tail = read_tail(file, labels, calendar, len(style.covariates), len(roles.past))
    history = None if tail is None else Data(Shards([tail]), calendar, style, roles.gaps)
    return labels, Saved(calendar, style, season, history)


def read_bands(file: ModelFile, n_series: int, horizon: int) -> tuple[Bands, Bools]:
    """The bands, and which series have had a negative value, as `Predictor` takes them."""
    signed = np.r_[file.array("signed", (n_series,), kinds="b"), False]
    return Bands.from_file(file.section("bands"), n_series, horizon), signed
