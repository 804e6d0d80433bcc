"""The last look at a forecast: what its user should be told."""

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import notify
from tandemfit._text import format_number, listing, quoted
from tandemfit.forecast._blend import ForecastBlend
from tandemfit.forecast._effects import zeros
from tandemfit.forecast._effects.design import Times
from tandemfit.forecast._engine import Engine
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.bands import Outlook
from tandemfit.forecast._windows.panel import Panel, slices

# A forecast is far out when it passes a series' extremes by this many times their distance apart.
_FAR = 2.0
_RECENT = 14
_STOCKED_OUT = (
    "The last zeros of {} look like a stock-out, so the forecast expects sales to come back. If "
    "you know when they will, give a flag of stock as a known column."
)
_DEAD = (
    "The zeros of {} have lasted far longer than ever before, so it counts as dead, and is "
    "forecast as zero until it sells. If it is only out of stock, name that period in exclude= "
    "(--exclude)."
)
_CAPPED = (
    "The values of {} level off like a share, so the forecast stops at the whole of it. If they "
    "are no share, give cap=inf (--cap inf)."
)


class Remarks:
    """Gathers from the panels of some series, and gives one notice of each kind."""

    def __init__(self, series: SeriesSet) -> None:
        self.series = series
        self.extremes = np.zeros((len(series), 4))
        """The lowest and highest of each history, then of each forecast."""
        self.spike = np.full(len(series), -1)
        self.stocked_out, self.dead, self.capped = np.zeros((3, len(series)), dtype=bool)
        self.beyond: dict[str, list[int]] = {}
        self.no_holidays = False

    def add(self, engine: Engine, panel: Panel, at: Ints, outlook: Outlook, fitted: Floats) -> None:
        """``at`` (B, 1) are the origins, and ``fitted`` (B, 2) the extremes that the fit saw."""
        past = np.c_[panel.head(at[:, 0]).values, fitted]
        low, high = np.nanmin(past, axis=1), np.nanmax(past, axis=1)
        opened = np.where(outlook.closed, high[:, None, None], outlook.forecast)
        self.extremes[panel.row] = np.c_[
            low, high, opened.min(axis=(1, 2)), opened.max(axis=(1, 2))
        ]
        if not isinstance(engine, ForecastBlend):
            return
        column, horizon = np.arange(panel.values.shape[1]), engine.horizon
        recent = (column < at) & (column >= at - max(_RECENT, engine.season))
        prepared = engine.adjustment.prepare(panel, horizon, at[:, 0])
        start = np.take_along_axis(prepared.starts, at - 1, axis=1)
        settled = (start > 0) & (column < start + 2)
        dead = np.isinf(np.take_along_axis(prepared.idle, at - 1, axis=1))
        absent = np.take_along_axis(prepared.absent, at - 1, axis=1)
        dropouts = (zeros.run_lengths(panel.values) == 1) & prepared.absent & ~absent
        spikes = recent & ((prepared.spikes != 0) | dropouts) & ~settled & ~dead
        self.spike[panel.row] = np.where(spikes, column, -1).max(axis=1)
        self.dead[panel.row] = dead[:, 0] & (high > 0)
        self.stocked_out[panel.row] = (absent & ~dead)[:, 0]
        design, effects = engine.adjustment.design, engine.adjustment.effects
        if design.holidays.names:
            ends = panel.first + (at[:, 0] + horizon) * design.calendar.step
            self.no_holidays |= (
                Times(design.calendar, ends).day.max() > design.holidays.days[-1] + 366
            )
        if effects is not None and effects.known.sources:
            standard = effects.known.standard(panel.known, effects.of_series(panel, at[:, 0])[1])
            for j, (least, most) in enumerate(effects.known.limits):
                coming = slices(standard[..., j], at, horizon)[:, 0]
                rows = panel.row[((coming < least) | (coming > most)).any(axis=1)].tolist()
                self.beyond.setdefault(effects.known.sources[j], []).extend(rows)

    def tell(self) -> None:
        self._tell_of_spikes()
        for marked, message in (
            (self.stocked_out, _STOCKED_OUT),
            (self.dead, _DEAD),
            (self.capped, _CAPPED),
        ):
            if marked.any():
                notify(message.format(self._names(np.flatnonzero(marked))))
        for source, rows in self.beyond.items():
            if rows:
                notify(
                    f"The coming values of {quoted(source)} in {self._names(np.unique(rows))} lie "
                    "far outside those that were fitted. Its effect is not carried that far; check "
                    "its units."
                )
        if self.no_holidays:
            notify("The model's holidays end before these times. Fit it again.")
        self._tell_of_far_forecasts()

    def _names(self, rows: Ints) -> str:
        return listing(self.series.labels.values[rows].tolist())

    def _tell_of_spikes(self) -> None:
        if len(rows := np.flatnonzero(self.spike >= 0)):
            series, first = self.series, rows[:1]
            value = series.values[series.offsets[first] + self.spike[first]][0]
            time = series.calendar.show(series.stamps(first, self.spike[first])[0])
            notify(
                f"A recent value of {self._names(rows)} is far from those before it, such as "
                f"{format_number(value)} at {time}. The forecast takes it for a lone spike, and "
                "leaves it out."
            )

    def _tell_of_far_forecasts(self) -> None:
        low, high, least, most = self.extremes.T
        reach = _FAR * np.maximum(high - low, np.maximum(-low, high) / 2)
        excess = np.maximum(most - high, low - least) / np.where(reach > 0, reach, np.inf)
        if len(far := np.argsort(-excess)[: (excess > 1).sum()]):
            low, high, least, most = self.extremes[far[0]]
            notify(
                f"The forecast of {self._names(far)} is far outside its history: it reaches "
                f"{format_number(most if most - high > low - least else least)}, where the "
                f"values lay between {format_number(low)} and {format_number(high)}. Check it "
                "before you use it, and any known values for those times."
            )
