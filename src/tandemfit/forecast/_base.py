"""All that forecasters have in common: frames, dates, intervals, backtests and files.

A subclass trains an `Engine` on panels of arrays, and restores one from a file.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from tandemfit._arguments import require_count
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile, Saveable, Section
from tandemfit._levels import checked_levels
from tandemfit._limits import MAX_HORIZON, require_at_most
from tandemfit._sources.shards import Shards
from tandemfit._text import counted, listing
from tandemfit.forecast import _storage
from tandemfit.forecast._backtest import Backtest, roll
from tandemfit.forecast._calibration import Bands, calibrate
from tandemfit.forecast._caps import Caps
from tandemfit.forecast._dask import series_frame
from tandemfit.forecast._data import Data, open_data
from tandemfit.forecast._engine import Engine
from tandemfit.forecast._history import joined
from tandemfit.forecast._leads.layer import Layer
from tandemfit.forecast._predictor import Predictor, checked_quantiles
from tandemfit.forecast._series.future import with_future
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.panel import Panel, training_lengths
from tandemfit.forecast._windows.seasons import find_season, variogram_sums

LEAD_IN = 12
"""Points kept beyond those that are read, for the screens that judge each by the few before it."""


class Learned(NamedTuple):
    engine: Engine
    bands: Bands
    layer: Layer | None = None


class UnfittedError(TandemfitError, NotFittedError):  # type: ignore[misc]
    """A forecaster was used before ``fit``."""


@dataclass(eq=False, repr=False)
class BaseForecaster(Saveable, BaseEstimator):  # type: ignore[misc]
    """The arguments, the fit and the forecasts that all forecasters have in common."""

    _together = False
    """Whether the engine needs all series in one panel, in the order of their labels."""

    horizon: int
    _: KW_ONLY
    freq: str | int | None = None
    season_length: int | None = None
    known: str | Sequence[str] | None = None
    id_col: str | Sequence[str] = "unique_id"
    time_col: str | Sequence[str] = "ds"
    target_col: str = "y"
    gaps: str = "interpolate"
    duplicates: str = "error"
    missing_value: float | None = None
    time_zone: str | None = None

    def _train(self, panels: Shards[Panel]) -> Engine:
        """Fit on each panel's ``training`` points, and choose on the points after them.

        ``series_``, ``season_length_`` and ``freq_`` are already set.
        """
        raise NotImplementedError

    def _learn(self, data: Data, panels: Shards[Panel], *, refit: bool) -> Learned:
        """With ``refit`` the engine may train on everything, once its bands are measured."""
        engine = self._train(panels)
        return Learned(engine, self._calibrate(engine, panels))

    def _calibrate(self, engine: Engine, panels: Shards[Panel]) -> Bands:
        return calibrate(engine, panels, len(self.series_), int(self.horizon), self.season_length_)

    def _restore(self, file: ModelFile) -> Engine:
        """The engine whose ``state()`` the file holds. The fitted attributes are already set."""
        raise NotImplementedError

    def _check_arguments(self) -> None:
        require_count("horizon", self.horizon)
        require_at_most(
            self.horizon, MAX_HORIZON, "steps ahead", "Resample to a coarser frequency."
        )
        if self.season_length is not None:
            require_count("season_length", self.season_length)
        self._roles.check()

    @property
    def _roles(self) -> SeriesRoles:
        return SeriesRoles.of(self.get_params(deep=False))

    def _open(self, df: Any) -> Data:
        self._check_arguments()
        return self._screened(open_data(df, self._roles))

    def _screened(self, data: Data, saved: Data | None = None) -> Data:
        """The data without what must teach nothing. It may continue a ``saved`` history."""
        return data

    def _limits(self, panels: Shards[Panel]) -> Floats:
        """(T + 1,) what the forecasts of the fitted series, and of others, cannot pass."""
        return np.full(len(self.series_) + 1, np.inf)

    def _caps(self, limits: Floats) -> Caps:
        return Caps(limits)

    def fit(self, df: Any) -> Self:
        """Fit on a long frame (id, time, target) or a wide one (time, a column per series).

        The end of each series is held out to make every choice and to measure the intervals.
        """
        return self._fit(self._open(df))

    def _fit(self, data: Data, training: Ints | None = None) -> Self:
        """With ``training`` (T,) points per series given, the rest is never trained on."""
        census, horizon, refit = data.census, int(self.horizon), training is None
        if (longest := int(census.lengths.max())) < horizon + 2:
            raise TandemfitError(
                f"Forecasting {counted(horizon, 'step')} ahead needs a series of at least "
                f"{horizon + 2:,} rows, and the longest has {longest:,}. Shorten the horizon, or "
                "give more history."
            )
        split = training_lengths(census.lengths, horizon) if training is None else training
        labels, together = census.labels, self._together

        def cut(part: SeriesSet) -> list[Panel]:
            task = part.labels.index_in(labels)
            return part.panels(task, split[task], together=together)

        panels = data.parts.expand(cut)
        # A fit that fails must not leave the old model beside the new series.
        self.__dict__.pop("_predictor", None)
        self._calendar, self._style = data.calendar, data.style
        self._fitted_with = self.get_params()
        self.series_, self.freq_ = labels.values, data.calendar.name
        self.season_length_ = self._season(panels, longest)
        caps = self._caps(self._limits(panels))
        with one_blas_thread():
            engine, bands, layer = self._learn(data, panels.map(caps.for_engine), refit=refit)
        signed = np.r_[census.signed, False]
        self._predictor = Predictor(engine, bands, labels, signed, together, caps, layer)
        kept = max(self._predictor.context, bands.memory + self.season_length_) + LEAD_IN
        longer = layer.overhang(census.last // data.calendar.step) if layer else 0
        tails = data.parts.map(lambda part: part.tail(kept + longer))
        self._history: Data | None = replace(data, parts=tails)
        self._whole: Data | None = data
        return self

    def _season(self, panels: Shards[Panel], longest: int) -> int:
        if self.season_length is not None:
            return int(self.season_length) if self.season_length < longest else 1
        if self._calendar.seasons:
            return self._calendar.seasons[0] if self._calendar.seasons[0] < longest else 1
        if self._calendar.days:
            return 1
        return find_season(panels.total(lambda p: variogram_sums(p.head(p.training).values)))

    def __sklearn_is_fitted__(self) -> bool:
        return self._has_model()

    def _has_model(self) -> bool:
        return hasattr(self, "_predictor")

    @property
    def _fitted(self) -> Predictor:
        if not self._has_model():
            raise UnfittedError(f"This {type(self).__name__} is not fitted. Call fit(df) first.")
        return self._predictor

    def predict(
        self,
        df: Any = None,
        *,
        future: Any = None,
        level: float | Sequence[float] | None = None,
        origin: Any = "auto",
        quantiles: float | Sequence[float] | None = None,
        cumulative: bool = False,
        components: bool = False,
    ) -> Any:
        """Forecast ``horizon`` steps, as a long frame: id, time, ``forecast`` (the mean) and more.

        Parameters
        ----------
        df
            Newer rows, or other series, to forecast from without refitting. Rows that continue
            the fitted history are joined to it. An unseen series gets what the fitted ones share.
            By default the fitted series are continued.
        future
            The ``known`` columns for every step to forecast, with the id and the time.
        level
            Percentages; 80 adds ``forecast-lo-80`` and ``forecast-hi-80``.
        origin
            ``"own"`` continues each series from its own end, and ``"common"`` from the latest
            end of all. A time forecasts what follows it, and reads nothing later. ``"auto"`` is
            ``"common"`` for a hierarchy, whose ids are like ``north`` and ``north/shop``.
        quantiles
            Shares; 0.9 adds ``forecast-q-90``. Those of counts are whole numbers.
        cumulative
            Whether every column is of the running total from the first step, as for safety stock.
        components
            Whether to add the ``component-`` columns, which sum to the forecast.
        """
        options = checked_quantiles(quantiles), bool(cumulative), bool(components)
        levels, data = checked_levels(level), self._recent(df, origin)
        predict = self._forecasting(data, levels, *options)
        data.check_future(future, self._roles)
        data.tell_of_early_ends()
        horizon, style = self._fitted.horizon, data.style

        def rows(part: SeriesSet, plan: Any) -> Any:
            series = np.repeat(np.arange(len(part)), horizon)
            stamps = part.stamps(series, (part.lengths[:, None] + np.arange(horizon)).ravel())
            values = {name: array.ravel() for name, array in predict(part, plan).items()}
            return style.frame(part.labels, series, {style.time: stamps}, values)

        return series_frame(data.parts, rows, future)

    def _predictor_for(self, data: Data) -> tuple[Predictor, SeriesSet | None]:
        """The predictor, and the saved history in which it may look for a leader."""
        predictor = self._fitted
        if predictor.layer is None or self._history is None:
            return predictor, None
        if not data.parts.local:
            notify(
                "On a cluster each series is forecast from its own values alone, so this model "
                "goes without its leaders and past columns. Give a frame in memory to use them."
            )
            return replace(predictor, layer=None), None
        return predictor, self._history.parts.items[0]

    def _forecasting(
        self,
        data: Data,
        levels: Sequence[float],
        quantiles: Sequence[float] = (),
        cumulative: bool = False,
        components: bool = False,
    ) -> Callable[[SeriesSet, Any], dict[str, Floats]]:
        """A function from series and their future to (T, horizon) columns. Workers can run it."""
        (predictor, saved), roles, style = self._predictor_for(data), self._roles, self._style
        options = {"cumulative": cumulative, "components": components}
        predictor.require(spread=bool(levels or quantiles), **options)

        def predict(part: SeriesSet, plan: Any) -> dict[str, Floats]:
            extended = with_future(part, plan, roles, style, predictor.horizon)
            return predictor.columns(
                extended,
                part.lengths,
                levels,
                "forecast",
                quantiles=quantiles,
                tell=True,
                saved=saved,
                **options,
            )

        return predict

    def fitted(self, df: Any = None) -> Any:
        """The history beside what the model forecasts of each value, one step before.

        The long frame has the id, the time, the target and ``forecast``, for every value but a
        series' first. The model has seen these values, so a backtest errs more. By default ``df``
        is what was fitted, of which a model from a file has only the end.
        """
        whole = self._whole if df is None and self._has_model() else None
        data = whole or self._recent(df)
        predictor, saved = self._predictor_for(data)
        if df is None and self._whole is None:
            notify("A saved model has only the end of its history. For all of it give fitted(df).")
        style = data.style

        def rows(part: SeriesSet, _: None) -> Any:
            forecast, (series, position) = predictor.fitted(part, saved), part.points()
            kept = ~np.isnan(forecast + part.values)
            times = {style.time: part.stamps(series[kept], position[kept])}
            values = {style.target: part.values[kept], "forecast": forecast[kept]}
            return style.frame(part.labels, series[kept], times, values)

        return series_frame(data.parts, rows)

    def _recent(self, df: Any, origin: Any = "auto") -> Data:
        """The history to forecast from."""
        labels = self._fitted.labels
        if df is not None:
            data = open_data(df, self._roles, (self._calendar, self._style))
            unseen = data.census.labels.index_in(labels) < 0
            if unseen.any():
                names = listing(data.census.labels.values[unseen].tolist())
                notify(f"The fit has not seen {names}; it uses what the fitted series share.")
            if self._history is not None:
                data = joined(data, self._history)
            return self._screened(data.until(origin), self._history)
        if self._history is None:
            raise TandemfitError("This model was saved without its history. Give predict(df).")
        data = self._history.until(origin)
        if data.census.last.max() < self._history.census.last.max():
            raise TandemfitError(
                f"The origin {origin} lies inside the fitted data, of which the model keeps only "
                "the end. Give predict(df, origin=...), or use cross_validation for a backtest."
            )
        return data

    def cross_validation(
        self,
        df: Any,
        n_windows: int = 3,
        *,
        step_size: int | None = None,
        level: float | Sequence[float] | None = None,
        refit: bool = True,
        origin: Any = "auto",
        quantiles: float | Sequence[float] | None = None,
        cumulative: bool = False,
    ) -> Any:
        """Rolling-origin forecasts beside the truth and the two naive forecasts.

        The long frame has the id, the time, ``cutoff``, the target, and ``forecast``, ``naive``
        and ``seasonal_naive`` with their bands and quantiles. Missing targets have no row. Cutoffs
        lie ``step_size`` (by default ``horizon``) apart, and the last window ends at ``origin``,
        which is as in `predict`; but ``"auto"`` gives series on one clock the same cutoffs.
        Copies are fitted on the data up to each cutoff, or only up to the first if ``refit`` is
        false; this forecaster is left as it is. With ``cumulative`` the target and the forecasts
        are running totals from the cutoff, up to the first missing value.
        """
        options = level, refit, origin, quantiles, bool(cumulative)
        return self._backtest(df, n_windows, step_size, *options).frame()

    def _backtest(
        self,
        df: Any,
        n_windows: int = 3,
        step_size: int | None = None,
        level: object = None,
        refit: bool = True,
        origin: Any = "auto",
        quantiles: object = None,
        cumulative: bool = False,
    ) -> Backtest:
        levels, shares = checked_levels(level), checked_quantiles(quantiles)
        require_count("n_windows", n_windows)
        if step_size is not None:
            require_count("step_size", step_size)
        data = self._open(df).for_backtest(origin)

        def fit(history: Data) -> tuple[Predictor, int]:
            fitted = clone(self)._fit(history)
            return fitted._predictor, fitted.season_length_

        horizon = int(self.horizon)
        windows = horizon, n_windows, step_size or horizon
        return roll(data, fit, *windows, levels, shares, refit=refit, cumulative=cumulative)

    def _to_file(self) -> Section:
        """The file also holds the last points of every series."""
        predictor = self._fitted
        saved = _storage.Saved(self._calendar, self._style, self.season_length_, self._history)
        return _storage.section(self._plain_arguments(), predictor, saved)

    def _plain_arguments(self) -> dict[str, Any]:
        """Those of the fit that JSON can hold."""
        return dict(self._fitted_with)

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        infinite: dict[str, Any] = dict.fromkeys(file.value("infinite", list), np.inf)
        model = cls(**file.value("arguments", dict) | infinite)
        model._check_arguments()
        model._fitted_with = model.get_params()
        labels, saved = _storage.read_series(file, model._roles)
        model._calendar, model._style, model._history = saved.calendar, saved.style, saved.history
        model.series_, model.freq_ = labels.values, saved.calendar.name
        model.season_length_, model._whole = saved.season, None
        engine = model._restore(file.section("engine"))
        bands, signed = _storage.read_bands(file, len(labels), model.horizon)
        caps = model._caps(file.array("caps", (len(labels) + 1,)))
        model._predictor = Predictor(engine, bands, labels, signed, cls._together, caps)
        return model
