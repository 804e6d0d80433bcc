"""An engine with its bands: all that turns series into forecasts, here or on a worker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import TandemfitError, notify
from tandemfit._levels import band_names
from tandemfit._text import listing
from tandemfit.forecast._calibration import Bands
from tandemfit.forecast._caps import Caps
from tandemfit.forecast._engine import Engine, Explained, outlook_of
from tandemfit.forecast._leads.layer import Correction, Corrector, Layer
from tandemfit.forecast._remarks import Remarks
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.panel import Panel

_FITTED_CELLS = 2**22
_COMPONENTS = ("baseline", "season", "holidays", "events", "closed", "leaders")


def checked_quantiles(quantiles: object) -> list[float]:
    """None, one quantile or several, as a list that holds each once."""
    if quantiles is None:
        return []
    several = isinstance(quantiles, Iterable) and not isinstance(quantiles, str)
    shares = []
    for share in quantiles if several else [quantiles]:  # type: ignore[attr-defined]
        if not isinstance(share, Real) or not 0 < float(share) < 1:
            raise TandemfitError(
                f"A quantile is a share above 0 and below 1, such as 0.5 or 0.9, not {share!r}."
            )
        shares.append(float(share))
    return list(dict.fromkeys(shares))


def quantile_name(name: str, share: float) -> str:
    return f"{name}-q-{100 * share:.10g}"


@dataclass(frozen=True)
class Predictor:
    engine: Engine
    bands: Bands
    labels: Labels
    """The fitted series."""
    signed: Bools
    """(T + 1,) whether a fitted series has had a negative value; False for unseen ones."""
    together: bool
    """Whether the engine needs all series in one panel."""
    caps: Caps
    layer: Layer | None = None

    @property
    def context(self) -> int:
        """The most points before an origin that a forecast reads."""
        return max(self.engine.context, self.layer.context if self.layer else 0)

    @property
    def horizon(self) -> int:
        return self.bands.horizon

    def require(self, *, spread: bool, cumulative: bool, components: bool) -> None:
        """Refuse what this model cannot give."""
        if components and not isinstance(self.engine, Explained):
            raise TandemfitError(
                "A network's forecast has no components. Use the linear Forecaster."
            )
        if cumulative and spread and self.bands.totals is None:
            raise TandemfitError(
                "This model was saved before the errors of running totals were measured. Fit it "
                "again to get their bands and quantiles."
            )

    @one_blas_thread()
    def columns(
        self,
        series: SeriesSet,
        origins: Ints,
        levels: Sequence[float],
        name: str = "forecast",
        *,
        quantiles: Sequence[float] = (),
        cumulative: bool = False,
        components: bool = False,
        tell: bool = False,
        saved: SeriesSet | None = None,
    ) -> dict[str, Floats]:
        """(T, horizon) forecasts, bounds and parts from (T,) origins, by the name of their column.

        With ``tell``, what a user should know of them is given as notices. Leaders that are
        not among the series are read from the ``saved`` history.
        """
        task, result = series.labels.index_in(self.labels), dict[str, Floats]()
        names = [bound for level in levels for bound in band_names(name, level)]
        names += [quantile_name(name, share) for share in quantiles]
        remarks = Remarks(series)
        panels = [
            _until_training(panel) for panel in series.panels(task, origins, together=self.together)
        ]
        correct = self._corrector(panels, saved)
        for panel in panels:
            at = origins[panel.row, None]
            cap, panel = self.caps.ahead(panel, at, self.horizon), self.caps.for_engine(panel)
            floor, outlook = self._floor(panel, at[:, 0]), outlook_of(self.engine, panel, at)
            correction = correct and correct(panel, at, outlook.forecast)
            outlook = correction.applied(outlook) if correction else outlook
            if self.caps.inferred:
                remarks.capped[panel.row] = (outlook.forecast > cap).any(axis=(1, 2))
            outlook = outlook._replace(forecast=np.clip(outlook.forecast, floor, cap))
            found = {name: outlook.forecast.cumsum(axis=2) if cumulative else outlook.forecast}
            if names:
                bounds = self.bands.bounds(outlook, panel.task, at, levels, quantiles, cumulative)
                cap = cap.cumsum(axis=2) if cumulative else cap
                found |= dict(zip(names, np.clip(bounds, floor, cap), strict=True))
            if components:
                parts = self._components(panel, at, outlook.forecast, correction)
                found |= {key: a.cumsum(axis=2) if cumulative else a for key, a in parts.items()}
            for key, array in found.items():
                column = result.setdefault(key, np.empty((len(series), self.horizon)))
                column[panel.row] = array[:, 0]
            if tell:
                remarks.add(self.engine, panel, at, outlook, self.bands.extremes(panel.task))
        if tell:
            remarks.tell()
        return result or {key: np.zeros((0, self.horizon)) for key in [name, *names]}

    def _corrector(self, panels: list[Panel], saved: SeriesSet | None) -> Corrector | None:
        if self.layer is None or not panels:
            return None
        if saved is not None:
            given = np.concatenate([panel.task for panel in panels])
            absent = np.setdiff1d(self.layer.leaders(given), given)
            saved = saved.take(np.isin(saved.labels.index_in(self.labels), absent))
            latest = max(int((panel.start + panel.training).max()) for panel in panels)
            if (stale := saved.last // saved.calendar.step + 1 < latest).any():
                notify(
                    f"There are no new rows of {listing(saved.labels.values[stale].tolist())}, so "
                    "the series that it leads are forecast less well. Give its rows too."
                )
            panels = panels + saved.panels(saved.labels.index_in(self.labels), saved.lengths)
        return self.layer.reading([self.caps.for_engine(panel) for panel in panels])

    def _floor(self, panel: Panel, ends: Ints) -> Floats:
        """(B, 1, 1) zero for a series that has never been negative."""
        before = np.arange(panel.values.shape[1]) < ends[:, None]
        signed = self.signed[panel.task] | ((panel.values < 0) & before).any(axis=1)
        return np.where(signed, -np.inf, 0)[:, None, None]

    def _components(
        self, panel: Panel, at: Ints, forecast: Floats, correction: Correction | None
    ) -> dict[str, Floats]:
        assert isinstance(self.engine, Explained)
        parts = self.engine.components(panel, at)
        if correction:
            parts["leaders"] = correction.forecast
        named = {"component-baseline": forecast - sum(parts.values())}
        for key, part in parts.items():
            # A known column may have the name of another component.
            short = key.removeprefix("known/")
            clash = short != key and short in _COMPONENTS
            named[f"component-{'known-' * clash}{short}"] = part
        return named

    def fitted(self, series: SeriesSet, saved: SeriesSet | None = None) -> Floats:
        """(N,) each point's forecast from the points before it; NaN for a series' first."""
        engine = self.engine.next_step() if isinstance(self.engine, Explained) else self.engine
        task, found = series.labels.index_in(self.labels), np.full(len(series.values), np.nan)
        panels = series.panels(task, series.lengths, together=self.together)
        correct = self._corrector(panels, saved)
        for panel in panels:
            chunk = max(_FITTED_CELLS // (len(panel) * max(engine.context, self.horizon)), 64)
            for first in range(1, panel.values.shape[1], chunk):
                steps = np.arange(first, min(first + chunk, panel.values.shape[1]))
                at = np.minimum(steps, panel.length[:, None])
                forecast = engine.forecast(self.caps.for_engine(panel), at)[..., :1]
                if correct:
                    forecast = (
                        forecast + correct(self.caps.for_engine(panel), at, forecast).forecast
                    )
                limits = self._floor(panel, panel.length), self.caps.ahead(panel, at, 1)
                forecast = np.clip(forecast, *limits)[..., 0]
                real = steps < panel.length[:, None]
                found[(series.offsets[panel.row, None] + steps)[real]] = forecast[real]
        return found


def _until_training(panel: Panel) -> Panel:
    """With nothing but the known columns after its ``training`` points."""
    before = np.arange(panel.values.shape[1]) < panel.training[:, None]
    past = np.where(before[..., None], panel.past, np.nan)
    return replace(panel, values=np.where(before, panel.values, np.nan), past=past)
