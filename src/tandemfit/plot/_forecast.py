"""Series with their forecasts and bands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.periods import Periods
from tandemfit._levels import band_names, checked_levels
from tandemfit._text import listing, quoted
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._data import Data
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.time_type import JOINT
from tandemfit.plot._axes import axes_or_new, plain_label

_PERIOD_TICKS = 4
# By default days are bare numbers beside the last tick's month, which most of them are not in.
_DATE_FORMATS = {
    "formats": ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S.%f"],
    "zero_formats": ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"],
    "offset_formats": ["", "%Y", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d %H:%M"],
}


@dataclass(frozen=True)
class Trace:
    """One series: its latest values, and its forecast's columns. Times are local."""

    label: object
    past: NDArray[Any]
    values: Floats
    coming: NDArray[Any]
    columns: Mapping[str, Floats]
    periods: Periods | None = None
    """The user's labels for the times."""


def forecast(
    model: BaseForecaster,
    df: Any = None,
    *,
    series: object = None,
    future: Any = None,
    level: float | Sequence[float] | None = (80, 95),
    ax: Axes | None = None,
) -> Axes:
    """The latest values of one series, by default the first, and its forecast with bands.

    ``df``, ``future`` and ``level`` are as in ``predict``.
    """
    data, levels = model._recent(df), checked_levels(level)
    labels = data.census.labels
    code = 0 if series is None else int(labels.codes([series])[0])
    if code < 0:
        raise TandemfitError(
            f"There is no series {quoted(series)}. There are {listing(labels.values.tolist())}."
        )
    (trace,) = traces(model, data, np.array([code]), future, levels)
    return draw_trace(trace, levels, axes_or_new(ax))


def traces(
    model: BaseForecaster,
    data: Data,
    codes: Ints,
    future: Any,
    levels: Sequence[float],
    *,
    components: bool = False,
) -> list[Trace]:
    """The series with the given codes among the data's labels, from one prediction."""
    labels, horizon, periods = data.census.labels, model.horizon, data.calendar.periods
    predict = model._forecasting(data, levels, components=components)
    shown = max(4 * horizon, 3 * model.season_length_)

    def chosen(part: SeriesSet, plan: Any) -> list[tuple[int, Trace]]:
        own = part.labels.index_in(labels)
        rows = np.flatnonzero(np.isin(own, codes))
        columns, found = predict(part, plan) if len(rows) else {}, []
        for row in rows:
            length = part.lengths[row]
            positions = np.arange(max(length - shown, 0), length + horizon)
            times = plotted_times(part, int(row), positions)
            values = part.values[part.offsets[row] + positions[:-horizon]]
            ahead = {name: column[row] for name, column in columns.items()}
            label = part.labels.values[row]
            found.append(
                (own[row], Trace(label, times[:-horizon], values, times[-horizon:], ahead, periods))
            )
        return found

    plan = future.compute() if hasattr(future, "compute") else future
    by_code = dict(pair for part in data.parts.collect(lambda p: chosen(p, plan)) for pair in part)
    return [by_code[code] for code in codes]


def plotted_times(series: SeriesSet, row: int, positions: Ints) -> NDArray[Any]:
    return (series.local if series.calendar.dated else series.stamps)(np.array([row]), positions)


def label_times(trace: Trace, ax: Axes) -> None:
    if trace.periods is not None:
        times = np.union1d(trace.past, trace.coming)
        places = np.asarray(ax.convert_xunits(times))  # type: ignore[no-untyped-call]
        left, right = ax.get_xlim()
        times = times[(left <= places) & (places <= right)]
        times = times[:: -(-len(times) // _PERIOD_TICKS)]
        labels = trace.periods.write(times.astype(np.int64))
        ax.set_xticks(times, [plain_label(label.replace(JOINT, "-")) for label in labels])
    elif trace.past.dtype.kind == "M":
        locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        formatter = ConciseDateFormatter(locator, **_DATE_FORMATS)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(formatter)


def draw_trace(trace: Trace, levels: Sequence[float], ax: Axes) -> Axes:
    # Lines leave out a point that stands alone, as one between two gaps or a horizon of 1 does.
    marker: dict[str, Any] = {"marker": ".", "markersize": 3}
    ax.plot(trace.past, trace.values, color="0.25", linewidth=1, label="history", **marker)
    ax.plot(trace.coming, trace.columns["forecast"], color="C0", label="forecast", **marker)
    for rank, level in enumerate(sorted(levels)):
        low, high = (trace.columns[name] for name in band_names("forecast", level))
        width = 0 if len(low) > 1 else 4
        shade = {"color": "C0", "alpha": 0.25 / (1 + rank), "linewidth": width}
        ax.fill_between(trace.coming, low, high, label=f"{level:g}%", **shade)  # type: ignore[arg-type]
    label_times(trace, ax)
    ax.set_title(plain_label(trace.label), loc="left")
    ax.legend(
        frameon=False,
        ncols=2 + len(levels),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        fontsize="small",
    )
    return ax
