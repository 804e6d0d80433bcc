"""The largest series of a forecast's report, drawn with their bands."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._text import format_value
from tandemfit.forecast._backtest import Backtest, Rolled
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._data import Data
from tandemfit.forecast._forecaster import Forecaster
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.plot._forecast import Trace, draw_trace, plotted_times, traces
from tandemfit.report._figures import draw
from tandemfit.report._page import Section
from tandemfit.report._wording import names

LEVELS = (80.0, 95.0)
_MOST_SERIES = 8


def series_section(
    model: BaseForecaster, history: Data | None, future: Any, backtest: Backtest | None
) -> tuple[Section, list[Trace]]:
    """The coming forecast if one can be made, and else the backtest's last; and its series."""
    title, known, text = "The forecast", model._roles.known, []
    if history is None:
        return Section("Forecast", title, ["The model was saved without its history."]), []
    fitted, chosen, levels = model.__sklearn_is_fitted__(), _largest(history), list(LEVELS)
    planned = all(history.parts.collect(lambda part: part.plan.shape[1] >= model.horizon))
    if fitted and known and future is None and not planned:
        text.append(f"A forecast needs the coming values of {names(known)}, which were not given.")
    if fitted and not text:
        shown = traces(
            model, history, chosen, future, levels, components=isinstance(model, Forecaster)
        )
    elif backtest is not None:
        title, levels = "The backtest's last forecast", list(backtest.levels)
        shown = _last_window(backtest, chosen)
    else:
        return Section("Forecast", title, text), []

    key = "Actual values are grey and the forecast is blue."
    if levels:
        key += f" The shading should hold {names(f'{level:g}%' for level in levels)} of outcomes."
    if len(shown) < len(history.census.labels):
        key += f" These are the {len(shown)} largest of {len(history.census.labels):,} series."
    figures = [
        draw(format_value(trace.label), partial(_draw, trace, levels), height=2.2)
        for trace in shown
    ]
    return Section("Forecast", title, [*text, key], figures), shown


def _draw(trace: Trace, levels: Sequence[float], ax: Axes) -> str:
    # The page has the title and the key, once for all.
    draw_trace(trace, levels, ax).set_title("", loc="left")
    ax.legend().remove()
    return ""


def _largest(history: Data) -> Ints:
    """The codes of the series with the largest mean size."""
    labels = history.census.labels

    def measure(part: SeriesSet) -> tuple[Ints, Floats]:
        size = np.add.reduceat(np.nan_to_num(np.abs(part.values)), part.offsets) / part.lengths
        return part.labels.index_in(labels), size

    codes, sizes = map(np.concatenate, zip(*history.parts.collect(measure), strict=True))
    return codes[np.lexsort((codes, -sizes))[:_MOST_SERIES]]


def _last_window(backtest: Backtest, chosen: Ints) -> list[Trace]:
    """Traces whose actual values run on through the forecast."""
    labels, horizon = backtest.data.census.labels, backtest.horizon
    length, periods = max(4 * horizon, 3 * backtest.season), backtest.data.calendar.periods

    def trace(part: Rolled, row: int) -> Trace:
        series, origin = part.series, part.origins[row, -1]
        positions = np.arange(max(origin - length, 0), origin + horizon)
        times = plotted_times(series, row, positions)
        values = series.values[series.offsets[row] + positions]
        columns = {name: column[row, -1] for name, column in part.columns.items()}
        return Trace(series.labels.values[row], times, values, times[-horizon:], columns, periods)

    def in_part(part: Rolled) -> dict[int, Trace]:
        codes = part.series.labels.index_in(labels)
        rows = np.flatnonzero(np.isin(codes, chosen) & (part.origins[:, -1] > 0))
        return {int(codes[row]): trace(part, int(row)) for row in rows}

    found = {code: one for part in backtest.parts.collect(in_part) for code, one in part.items()}
    return [found[code] for code in chosen if code in found]
