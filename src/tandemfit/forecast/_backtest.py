"""Rolling-origin backtests beside the naive forecasts, and their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._levels import band_names
from tandemfit._progress import progress
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, counted, format_percent, listing
from tandemfit.forecast._calibration import calibrate
from tandemfit.forecast._dask import series_frame
from tandemfit.forecast._data import Data
from tandemfit.forecast._engine import Naive
from tandemfit.forecast._predictor import Predictor, quantile_name
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.panel import Panel, observed_mean, training_lengths

MODELS = ("forecast", "naive", "seasonal_naive")
USUAL_QUANTILES = (0.1, 0.5, 0.9)
"""Those that the pinball loss is taken at, unless others are asked for."""


@dataclass(frozen=True)
class Rolled:
    """T series and what was forecast for them in W windows."""

    series: SeriesSet
    origins: Ints
    """(T, W); below 1 where the series had not begun."""
    columns: dict[str, Floats]
    """(T, W, H) each: the forecasts and their bounds."""
    cumulative: bool
    """Whether all are running totals."""

    def truth(self, horizon: int) -> Floats:
        """(T, W, H), NaN where there is nothing to score."""
        steps = np.maximum(self.origins, 0)[..., None] + np.arange(horizon)
        steps = np.minimum(steps, self.series.lengths[:, None, None] - 1)
        values = self.series.values[self.series.offsets[:, None, None] + steps]
        values = np.where(self.origins[..., None] > 0, values, np.nan)
        return values.cumsum(axis=2) if self.cumulative else values


@dataclass(frozen=True)
class Backtest:
    data: Data
    parts: Shards[Rolled]
    horizon: int
    season: int
    levels: Sequence[float]
    quantiles: Sequence[float]
    cumulative: bool

    def frame(self) -> Any:
        """A row for every series, cutoff and step that has a true value."""
        style, horizon = self.data.style, self.horizon
        if taken := {*style.ids, style.time, style.target} & {"cutoff", *MODELS}:
            raise TandemfitError(f"The result has its own column {listing(taken)}. Rename yours.")

        # The usual quantiles are scored, but nobody asked to see them.
        unasked = () if self.quantiles else USUAL_QUANTILES
        hidden = {quantile_name(model, share) for model in MODELS for share in unasked}

        def rows(part: Rolled, _: None) -> Any:
            truth = part.truth(horizon)
            scored = ~np.isnan(truth)
            series, window, step = np.nonzero(scored)
            origins = part.origins[series, window]
            times = {
                style.time: part.series.stamps(series, origins + step),
                "cutoff": part.series.stamps(series, origins - 1),
            }
            columns = {style.target: truth, **part.columns}
            values = {name: a[scored] for name, a in columns.items() if name not in hidden}
            return style.frame(part.series.labels, series, times, values)

        return series_frame(self.parts, rows)

    def overall(self) -> Table:
        """A row for each model."""
        scores = [self._scores(sums.sum(axis=1)) for sums in self._sums[1]]
        columns = {name: [float(score[name]) for score in scores] for name in scores[0]}
        return self._table(
            {"model": list(MODELS), **columns}, "Backtest" + " of running totals" * self.cumulative
        )

    def by_step(self) -> Table:
        steps = {"step": np.arange(1, self.horizon + 1)}
        return self._table(steps | self._beside_naive(self._sums[0]), "By step")

    def by_series(self) -> Table:
        names = {"series": self.data.census.labels.values}
        return self._table(names | self._beside_naive(self._sums[1]), "By series")

    def worst_first(self) -> Table:
        """`by_series`, by falling MASE."""
        table = self.by_series()
        table.title += ", the worst first"
        return table.take(np.argsort(-np.nan_to_num(table["mase"], nan=-1), kind="stable"))

    @cached_property
    def _sums(self) -> tuple[Floats, Floats]:
        """(models, terms, H) by step and (models, terms, T) by series."""
        labels, horizon, season = self.data.census.labels, self.horizon, self.season
        levels, quantiles = self.levels, self.quantiles or USUAL_QUANTILES
        cumulative, asked = self.cumulative, self.quantiles

        def sums(part: Rolled) -> tuple[Ints, Floats, Floats]:
            truth = part.truth(horizon)
            scale, square = _naive_errors(part.series, part.origins[:, 0], season)[..., None, None]
            if cumulative:
                summed = np.arange(1, horizon + 1)
                scale, square = scale * summed, square * summed**2
            by_step, by_series = [], []
            for model in MODELS:
                error = part.columns[model] - truth
                scaled = np.abs(error) / scale
                pinball = np.zeros_like(truth)
                for share in quantiles:
                    miss = truth - part.columns[quantile_name(model, share)]
                    pinball += np.maximum(share * miss, (share - 1) * miss) / len(quantiles)
                terms = [~np.isnan(truth), np.abs(truth), np.abs(error), error, error**2, pinball]
                terms += [scaled, ~np.isnan(scaled)]
                for level in levels:
                    low, high = (part.columns[name] for name in band_names(model, level))
                    terms.append((low <= truth) & (truth <= high))
                terms += [truth <= part.columns[quantile_name(model, share)] for share in asked]
                # RMSSE takes each series' root before series are averaged.
                step_roots, roots = (_root_mean(error**2 / square, over) for over in (1, (1, 2)))
                by_step.append([np.nansum(term, axis=(0, 1)) for term in terms])
                by_step[-1] += [np.nansum(step_roots, axis=0), (~np.isnan(step_roots)).sum(axis=0)]
                by_series.append([np.nansum(term, axis=(1, 2)) for term in terms])
                by_series[-1] += [np.nan_to_num(roots), ~np.isnan(roots)]
            return part.series.labels.index_in(labels), np.array(by_step), np.array(by_series)

        tasks, by_step, by_series = zip(*self.parts.collect(sums), strict=True)
        order = np.argsort(np.concatenate(tasks))
        return np.sum(by_step, axis=0), np.concatenate(by_series, axis=2)[..., order]

    def _scores(self, sums: Floats) -> dict[str, Floats]:
        count, size, absolute, signed, squared, pinball, scaled, scalable, *rest = sums
        *covered, roots, rooted = rest
        shares = [f"coverage-{level:g}" for level in self.levels]
        shares += [f"service-{100 * share:.10g}" for share in self.quantiles]

        def ratio(top: Floats, bottom: Floats) -> Floats:
            return top / np.where(bottom > 0, bottom, np.nan)

        return {
            "wape": ratio(absolute, size),
            "mase": ratio(scaled, scalable),
            "mae": ratio(absolute, count),
            "rmse": np.sqrt(ratio(squared, count)),
            "bias": ratio(signed, count),
            **{name: ratio(inside, count) for name, inside in zip(shares, covered, strict=True)},
            "rmsse": ratio(roots, rooted),
            "pinball": ratio(pinball, count),
        }

    def _beside_naive(self, sums: Floats) -> dict[str, Floats]:
        own, *naive = (self._scores(model) for model in sums)
        return own | {f"{name}_wape": s["wape"] for name, s in zip(MODELS[1:], naive, strict=True)}

    @staticmethod
    def _table(columns: dict[str, Any], title: str) -> Table:
        shares = [
            name for name in columns if name.startswith(("coverage", "service")) or "wape" in name
        ]
        return Table(columns, title=title, formats=dict.fromkeys(shares, format_percent))


def roll(
    data: Data,
    fit: Callable[[Data], tuple[Predictor, int]],
    horizon: int,
    n_windows: int,
    step: int,
    levels: Sequence[float],
    quantiles: Sequence[float],
    *,
    refit: bool,
    cumulative: bool,
) -> Backtest:
    """Forecast ``n_windows`` windows, of which the last ends with each series."""
    census, span = data.census, horizon + (n_windows - 1) * step
    if (longest := int(census.lengths.max())) < span + horizon + 2:
        raise TandemfitError(
            f"A backtest of {counted(n_windows, 'window')} of {counted(horizon, 'step')}, {step:,} "
            f"apart, needs a series of at least {span + horizon + 2:,} rows, and the longest has "
            f"{longest:,}. Use fewer windows, a smaller step or a shorter horizon."
        )
    if (short := census.lengths <= span).any():
        names = listing(census.labels.values[short].tolist())
        notify(f"Too short for every window, and left out of the earlier ones or all: {names}.")
    cuts = span - step * np.arange(n_windows)

    def begin(series: SeriesSet) -> Rolled:
        return Rolled(series, series.lengths[:, None] - cuts, {}, cumulative)

    parts = data.parts.map(begin)
    with progress("Backtest", n_windows) as advance:
        for window, cut in enumerate(cuts):
            if refit or window == 0:
                history = data.without_last(int(cut))
                predictor, season = fit(history)
                naive = [_naive(history, predictor, period) for period in (1, season)]
            parts = parts.map(
                _window(window, [predictor, *naive], levels, quantiles or USUAL_QUANTILES)
            )
            advance()
    return Backtest(data, parts, horizon, season, levels, quantiles, cumulative)


def _window(
    window: int,
    predictors: Sequence[Predictor],
    levels: Sequence[float],
    quantiles: Sequence[float],
) -> Callable[[Rolled], Rolled]:
    def forecast(part: Rolled) -> Rolled:
        origins = part.origins[:, window]
        begun = origins > 0
        series, columns = part.series.take(begun), dict(part.columns)
        for model, predictor in zip(MODELS, predictors, strict=True):
            own = predictor.columns(
                series,
                origins[begun],
                levels,
                model,
                quantiles=quantiles,
                cumulative=part.cumulative,
            )
            for name, found in own.items():
                column = np.full((len(origins), 1, predictor.horizon), np.nan)
                column[begun, 0] = found
                columns[name] = np.hstack([columns[name], column]) if window else column
        return replace(part, columns=columns)

    return forecast


def _naive(history: Data, predictor: Predictor, season: int) -> Predictor:
    labels, horizon = predictor.labels, predictor.horizon

    def cut(part: SeriesSet) -> list[Panel]:
        return part.panels(part.labels.index_in(labels), training_lengths(part.lengths, horizon))

    engine = Naive(horizon, season)
    bands = calibrate(engine, history.parts.expand(cut), len(labels), horizon, season)
    return replace(predictor, engine=engine, bands=bands, together=False, layer=None)


def _naive_errors(series: SeriesSet, ends: Ints, season: int) -> Floats:
    """(2, T) the mean absolute and squared seasonal differences before ``ends``; NaN for zero."""
    scales = np.zeros((2, len(series)))
    for panel in series.panels(ends, ends):
        values = panel.head(np.maximum(panel.training, 1)).values
        change = np.abs(values[:, season:] - values[:, :-season])
        scales[:, panel.row] = observed_mean(change), observed_mean(change**2)
    return np.where(scales > 0, scales, np.nan)


def _root_mean(squares: Floats, axis: int | tuple[int, ...]) -> Floats:
    count = (~np.isnan(squares)).sum(axis=axis)
    return np.asarray(np.sqrt(np.nansum(squares, axis=axis) / np.where(count, count, np.nan)))
