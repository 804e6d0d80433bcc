"""The largest series of a forecast's report, drawn with their bands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from tandemfit._frames.series import SeriesSet
from tandemfit._frames.series_future import read_future
from tandemfit._maths.arrays import Floats, Ints
from tandemfit._text import format_value
from tandemfit.forecast._backtest import Backtest, Rolled
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._data import Data
from tandemfit.report._figures import draw
from tandemfit.report._page import Section
from tandemfit.report._wording import names

LEVELS = (80.0, 95.0)
_MOST_SERIES = 8
_OFFSETS = ["", "%Y", "%Y", "%b %Y", "%d %b %Y", "%d %b %Y %H:%M"]
"""What stands beside ticks that are years, months, days, hours, minutes and seconds."""


@dataclass(frozen=True)
class _Shown:
    """One series, and what was forecast from its point ``origin`` on."""

    series: SeriesSet
    origin: int
    columns: Mapping[str, Floats]
    """(H,) each: ``forecast`` and its bounds."""


def series_section(
    model: BaseForecaster, history: Data | None, future: Any, backtest: Backtest | None
) -> Section:
    """The coming forecast if one can be made, and else the backtest's last."""
    title, known = "The forecast", model._roles.known
    if history is None:
        return Section("Forecast", title, ["The model was saved without its history."])
    chosen, levels = _largest(history), list(LEVELS)
    lacking = f"A forecast needs the coming values of {names(known)}, which were not given."
    text = [lacking] * bool(known and future is None)
    if model.__sklearn_is_fitted__() and not text:
        shown = _coming(model, history, future, chosen)
    elif backtest is not None:
        title, levels = "The backtest's last forecast", list(backtest.levels)
        shown = _backtested(backtest, chosen)
    else:
        return Section("Forecast", title, text)
    labels = history.census.labels.values
    bands = f", with its {names(f'{level:g}%' for level in levels)} band{'s' * (len(levels) > 1)}"
    text.append(
        f"Actual values are grey and the forecast is blue{bands * bool(levels)}."
        + f" These are the {len(shown)} largest of {len(labels):,} series."
        * (len(shown) < len(labels))
    )
    figures = [
        draw(format_value(label), partial(_draw, shown[code], levels), height=2.2)
        for code, label in zip(chosen, labels[chosen].tolist(), strict=True)
        if code in shown
    ]
    return Section("Forecast", title, text, figures)


def _largest(history: Data) -> Ints:
    labels = history.census.labels

    def measure(part: SeriesSet) -> tuple[Ints, Floats]:
        size = np.add.reduceat(np.nan_to_num(np.abs(part.values)), part.offsets) / part.lengths
        return part.labels.index_in(labels), size

    codes, sizes = map(np.concatenate, zip(*history.parts.collect(measure), strict=True))
    largest: Ints = codes[np.lexsort((codes, -sizes))[:_MOST_SERIES]]
    return largest


def _coming(model: BaseForecaster, history: Data, future: Any, chosen: Ints) -> dict[int, _Shown]:
    predictor, roles, labels = model._fitted, model._roles, history.census.labels
    horizon, shown = predictor.horizon, {}

    def needed(part: SeriesSet) -> SeriesSet:
        return part.take(np.isin(part.labels.index_in(labels), chosen) | predictor.together)

    for part in filter(len, history.parts.collect(needed)):
        extended = part.resized(part.lengths + horizon)
        if roles.known:
            steps = (extended.offsets + part.lengths)[:, None] + np.arange(horizon)
            extended.known[steps] = read_future(future, roles, part, horizon)
        columns = predictor.columns(extended if roles.known else part, part.lengths, LEVELS)
        shown |= _pick(part, part.labels.index_in(labels), chosen, part.lengths, columns)
    return shown


def _backtested(backtest: Backtest, chosen: Ints) -> dict[int, _Shown]:
    labels = backtest.data.census.labels

    def last(part: Rolled) -> dict[int, _Shown]:
        columns = {name: values[:, -1] for name, values in part.columns.items()}
        codes = part.series.labels.index_in(labels)
        return _pick(part.series, codes, chosen, part.origins[:, -1], columns)

    return {code: one for shown in backtest.parts.collect(last) for code, one in shown.items()}


def _pick(
    part: SeriesSet, codes: Ints, chosen: Ints, origins: Ints, columns: Mapping[str, Floats]
) -> dict[int, _Shown]:
    return {
        int(codes[row]): _Shown(
            part.take(codes == codes[row]),
            int(origins[row]),
            {name: values[row] for name, values in columns.items()},
        )
        for row in np.flatnonzero(np.isin(codes, chosen) & (origins > 0))
    }


def _draw(shown: _Shown, levels: Sequence[float], ax: Axes) -> str:
    series, columns, horizon = shown.series, shown.columns, len(shown.columns["forecast"])
    past = np.arange(max(shown.origin - max(4 * horizon, 42), 0), len(series.values))
    before, after = (
        series.stamps(np.zeros_like(positions), positions)
        for positions in (past, shown.origin + np.arange(horizon))
    )
    if series.calendar.clock != "integer":
        before, after = before.astype("M8[us]"), after.astype("M8[us]")
        locator = AutoDateLocator(series.calendar.zone, minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(
            ConciseDateFormatter(locator, series.calendar.zone, offset_formats=_OFFSETS)
        )
    ax.plot(before, series.values[past], color="0.25", linewidth=1)
    ax.plot(after, columns["forecast"], marker="o" * (horizon == 1))
    for level in levels:
        low, high = (columns[f"forecast-{side}-{level:.10g}"] for side in ("lo", "hi"))
        ax.fill_between(after, low, high, color="C0", alpha=0.17, linewidth=4 * (horizon == 1))
    return ""
