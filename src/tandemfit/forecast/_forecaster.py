"""The closed-form forecaster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, cast

import numpy as np

from tandemfit._arguments import require_choice, require_count
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._levels import checked_level
from tandemfit._limits import MAX_FEATURES, require_at_most
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, counted, format_number, format_percent, listing, quoted
from tandemfit.forecast._base import BaseForecaster, Learned
from tandemfit.forecast._blend import ForecastBlend
from tandemfit.forecast._caps import Caps, wholes_of_shares
from tandemfit.forecast._data import Data
from tandemfit.forecast._effects.adjustment import Adjuster
from tandemfit.forecast._effects.days import read_events, read_holidays
from tandemfit.forecast._effects.design import Design, Times
from tandemfit.forecast._effects.found_days import with_moving_days, with_weeks_placed
from tandemfit.forecast._engine import Engine
from tandemfit.forecast._exclusions import Exclusions
from tandemfit.forecast._history import from_launch, without_unfinished
from tandemfit.forecast._leads.layer import Layer
from tandemfit.forecast._leads.learning import learn_layer, refit_layer
from tandemfit.forecast._plan import Planner
from tandemfit.forecast._series.covariates import Covariates
from tandemfit.forecast._set_aside import SetAside
from tandemfit.forecast._training import Trainer
from tandemfit.forecast._windows.panel import Panel

_SMALLEST_PENALTY = 1e-8


@dataclass(eq=False, repr=False, kw_only=True)
class Forecaster(BaseForecaster, home="tandemfit.forecast"):
    """Forecast many related series with ridge regressions that share their coefficients.

    Each series is a task, and a row is a window of past values. A candidate minimises

        Σ_t ‖Y_t − X_t (B_0 + V_t)‖² + alpha_shared ‖B_0‖² + alpha_task Σ_t ‖V_t‖²

    for one strategy, look-back and transform, once another shared ridge has taken out the effects
    of the calendar and the known columns. The penalties, and the weights with which the
    candidates and the naive forecasts are averaged, are chosen on the end of each series. Then
    everything is fitted again on all the data.

    Parameters
    ----------
    horizon
        The steps to forecast.
    freq
        A pandas frequency such as ``"h"`` or ``"MS"``, or the step of integer time. Inferred if
        not given.
    season_length
        The steps in a season; 1 for none. By default the calendar's shortest cycle, or else what
        the training data shows.
    known
        Columns whose future is known, such as a price. No other column is used as a covariate.
    id_col, time_col, target_col
        The frame's columns, and the result's. ``id_col`` may be a list.
    gaps
        ``"interpolate"`` fills inputs and never scores a missing target, ``"zero"`` takes what is
        missing as zero, and ``"error"`` refuses.
    duplicates
        What to do with a repeated time: ``"error"``, ``"first"`` or ``"mean"``.
    missing_value
        A number that stands for a missing value, such as -9999.
    strategy
        ``"direct"`` fits all steps at once, and ``"recursive"`` iterates one step.
    lookback
        The points in a window: one number, or several to average.
    log
        Whether to model logarithms, for the series that are positive.
    alpha_shared, alpha_task
        The penalties, on series scaled to vary by about 1. An infinite ``alpha_task`` is one pooled
        model, and an infinite ``alpha_shared`` a separate model for each series.
    holidays
        A code of the ``holidays`` package, such as ``"US"`` or ``"DE-BY"``.
    events
        A frame of dates and names, for the past and the future. Days of one name share an effect.
    share_within
        A column that tells kinds of series. A series' season and effects lean on those of its kind.
    exclude
        A frame of abnormal periods, which teach nothing: ``start``, ``end``, and optionally the id.
    cap
        A number, or a column, that no forecast or quantile passes.
    past
        Columns of numbers that are known only up to the origin and may lead the target, such as
        visits before sales.
    cross_series
        ``"auto"`` corrects a series' forecast by the series that lead it, where held-out origins
        gain by that. With ``False`` no series reads another.

    Attributes
    ----------
    series_
        The sorted ids.
    freq_, season_length_
        The frequency and the season in use. `summary` shows the other choices.
    """

    strategy: str = "auto"
    lookback: int | Sequence[int] | str = "auto"
    log: bool | str = "auto"
    alpha_shared: float | str = "auto"
    alpha_task: float | str = "auto"
    holidays: str | None = None
    events: Any = None
    share_within: str | Sequence[str] | None = None
    exclude: Any = None
    cap: float | str | None = None
    past: str | Sequence[str] | None = None
    cross_series: bool | str = "auto"

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not isinstance(self.holidays, str | None):
            raise TandemfitError(
                "holidays must be a country's code, such as 'US' or 'DE-BY'. Give dates of your "
                "own as events= (--events)."
            )
        if not (
            isinstance(self.cap, str | None)
            or (isinstance(self.cap, Real) and float(self.cap) > -np.inf)
        ):
            raise TandemfitError(f"cap must be a number or a column's name, not {self.cap!r}.")
        require_choice("strategy", self.strategy, ("auto", "direct", "recursive"))
        if self._lookbacks == []:
            raise TandemfitError("lookback must be 'auto', a number or a list of numbers.")
        for lookback in self._lookbacks or ():
            require_count("lookback", lookback)
            require_at_most(lookback, MAX_FEATURES, "points of look-back")
        if self.log not in ("auto", True, False):
            raise TandemfitError(f"log must be 'auto', True or False, not {self.log!r}.")
        if self.cross_series not in ("auto", False):
            raise TandemfitError(
                f"cross_series must be 'auto' or False, not {self.cross_series!r}."
            )
        for name in ("alpha_shared", "alpha_task"):
            value = getattr(self, name)
            if value != "auto" and not (isinstance(value, Real) and float(value) >= 0):
                raise TandemfitError(f"{name} must be 'auto' or at least 0, not {value!r}.")

    @property
    def _lookbacks(self) -> list[Any] | None:
        if isinstance(self.lookback, str) and self.lookback == "auto":
            return None
        return list(np.ravel(self.lookback).tolist())

    @property
    def _covariates(self) -> Covariates:
        """The known columns that have effects."""
        read = self._style.covariates
        count = len(read.columns) - self._roles.hidden_cap
        return Covariates(read.columns[:count], read.labels[:count])

    def _screened(self, data: Data, saved: Data | None = None) -> Data:
        exclude = self.exclude if saved is None else self._fitted_with["exclude"]
        if exclude is not None:
            exclusions = Exclusions.read(exclude, data.calendar, data.style)
            if saved is None:
                exclusions.tell_of_unknown(data.census.labels)
            data = exclusions.apply(data)
        return without_unfinished(from_launch(data, saved))

    def _limits(self, panels: Shards[Panel]) -> Floats:
        if self.cap is None:
            return wholes_of_shares(panels)
        limits = np.full(
            len(self.series_) + 1, np.inf if isinstance(self.cap, str) else self.cap, float
        )
        caps = self._caps(limits)

        def passed(panel: Panel) -> int:
            cap = caps.ahead(panel, np.zeros((len(panel), 1), np.intp), panel.values.shape[1])
            return int((panel.values > cap[:, 0]).sum())

        if count := panels.total(passed):
            notify(f"The history has {counted(count, 'value')} above the cap. Check its units.")
        return limits

    def _caps(self, limits: Floats) -> Caps:
        if not isinstance(self.cap, str):
            return Caps(limits, inferred=self.cap is None)
        read = self._style.covariates
        if self.cap in read.text:
            raise TandemfitError(f"The cap {quoted(self.cap)} must be a column of numbers.")
        return Caps(limits, read.sources.index(self.cap), self._roles.hidden_cap)

    def _learn(self, data: Data, panels: Shards[Panel], *, refit: bool) -> Learned:
        if self.past and not panels.local:
            raise TandemfitError(
                "past= (--past) needs the series in memory. Compute the Dask frame, or leave out "
                "--scheduler; a past column that is lagged by the horizon can be a known one."
            )
        horizon, season, covariates = int(self.horizon), self.season_length_, self._covariates
        kinds = tuple(sorted(set(data.census.kinds.tolist()) - {""}))
        design, unused = self._design(data, panels)
        adjuster = Adjuster(design, tuple(covariates.sources), kinds, len(self.series_), horizon)
        alpha_task, alpha_shared = (
            None if alpha == "auto" else max(float(alpha), _SMALLEST_PENALTY)
            for alpha in (self.alpha_task, self.alpha_shared)
        )
        trainer = Trainer(adjuster, tuple(covariates.names), alpha_task, alpha_shared)
        log = None if self.log == "auto" else bool(self.log)
        if refit:
            panels = panels.map(lambda panel: _with_a_season_to_train_on(panel, season))
        trained = trainer.train(
            panels, Planner(season, horizon, self.strategy, self._lookbacks, log)
        )
        if not trained.blend.candidates and trained.blend.errors[-1] > 0:
            notify("There are too few unbroken values to fit anything, so forecasts are naive.")
        bands = self._calibrate(trained.blend, panels)
        layer, across = None, bool(self.cross_series) and len(self.series_) > 1
        if panels.local:
            layer = learn_layer(trained.blend, panels.items, trained.prepared.items, across=across)
        elif across:
            notify(
                "On a cluster no series is corrected by those that lead it. cross_series=False "
                "(--no-cross-series) silences this."
            )
        if refit:
            trained = trainer.refit(panels.map(lambda p: replace(p, training=p.length)), trained)
            layer = layer and refit_layer(layer, trained.blend, trained.prepared.items)
        if trained.learned is not None:
            still = trained.learned.effects.known.scale == 0
            for column, _ in trained.blend.adjustment.closures.shared_flags():
                still[column] = False
            if names := np.array(covariates.names)[still].tolist():
                unused |= dict.fromkeys(names, "never changes")
                notify(
                    f"No effect of {listing(names)} can be "
                    "learned: it never changes within a series, on the steps that are open."
                )
        leading = {links.column for links in layer.links} if layer else set()
        if idle := [name for n, name in enumerate(self._roles.past, 1) if n not in leading]:
            unused |= dict.fromkeys(idle, "does not lead")
            notify(
                f"The past of {listing(idle)} did not help on held-out origins, and is not used."
            )
        unused |= dict.fromkeys(data.unread, "not named in known")
        self._set_aside: SetAside | None = SetAside.of(data, trained.prepared, unused)
        return Learned(trainer.explained(trained), bands, layer)

    def _design(self, data: Data, panels: Shards[Panel]) -> tuple[Design, dict[str, str]]:
        """The design, and the events that it cannot learn."""
        calendar, census, events = self._calendar, data.census, read_events(self.events)
        first, last = int(census.first.min()), int(census.last.max())
        days = [0, 0]
        if calendar.dated:
            days = Times(calendar, np.array([first, last])).day.tolist()
        elif self.holidays is not None or self.events is not None:
            raise TandemfitError(
                "holidays and events need dates, and the times are whole numbers. Convert the time "
                "column, or give such days as a known column."
            )
        past = events.count(np.array(days[:1]), np.array(days[1:]) + 1)[0]
        if unseen := [name for name, count in zip(events.names, past, strict=True) if not count]:
            notify(
                f"The history has no day of {listing(unseen)}, so its effect is taken from the "
                "other events, if there are any. Give its past dates too."
            )
        holidays = read_holidays(self.holidays, *days)
        every = range(days[0], days[1] + 1)
        if calendar.dated and self.season_length_ > 1:
            holidays = with_moving_days(holidays, events, panels, calendar, every)
        span = (last - first) // calendar.step + 1
        design = Design.of(calendar, self.season_length_, span, holidays, events)
        return with_weeks_placed(design, panels, every), dict.fromkeys(unseen, "no past date")

    def _restore(self, file: ModelFile) -> Engine:
        sizes = self.horizon, self.season_length_, len(self.series_)
        sources = tuple(self._covariates.sources)
        blend = ForecastBlend.from_file(file, self._calendar, *sizes, sources)
        if blend.adjustment.design.events.names:
            self.events = self._fitted_with["events"] = blend.adjustment.design.events.frame()
        return blend

    def _plain_arguments(self) -> dict[str, Any]:
        return {**self._fitted_with, "events": None, "exclude": None}

    def _to_file(self) -> Section:
        header, arrays = super()._to_file()
        sections = {} if self._set_aside is None else {"set_aside": self._set_aside.state()}
        if (exclude := self._fitted_with["exclude"]) is not None:
            sections["exclude"] = Exclusions.read(exclude, self._calendar, self._style).state()
        own, nested = nest(sections)
        return header | own, arrays | nested

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        model = super()._from_file(file)
        model._set_aside, predictor = None, model._predictor
        if (part := file.section("layer")).header:
            adjustment = cast(ForecastBlend, predictor.engine).adjustment
            layer = Layer.from_file(part, adjustment, len(model._roles.past), model.horizon)
            model._predictor = replace(predictor, layer=layer)
        if (part := file.section("set_aside")).header:
            model._set_aside = SetAside.from_file(part, len(model.series_))
        if (part := file.section("exclude")).header:
            periods = Exclusions.from_file(part).frame(model._calendar, model._style)
            model.exclude = model._fitted_with["exclude"] = periods
        return model

    def set_aside(self) -> Table:
        """Every stretch of a series that the fit set aside, and what it did not use, with why."""
        labels = self._fitted.labels
        if self._set_aside is None:
            raise TandemfitError("This model was saved without that list. Fit it again.")
        return self._set_aside.table(labels, self._calendar)

    def effects(self, level: float = 95) -> Table:
        """What each known column, holiday and event adds to a step of the average series.

        ``estimate``, ``std_error``, ``lower`` and ``upper`` are in the target's units: for a flag,
        a label or a day against its absence, and for a number per unit. ``percent`` is the estimate
        beside the level without it, ``elasticity`` the percentage change for one percent more of a
        positive number, and ``rows`` counts the values that it was learned from.
        """
        terms = cast(ForecastBlend, self._fitted.engine).terms
        if terms is None:
            raise TandemfitError("This model was saved without its effects. Fit it again.")
        return terms.table(checked_level(level))

    def summary(self) -> Table:
        """What was chosen: a row for each forecast in the average, and a line for each leader.

        ``error`` is the validation error relative to that of repeating the last value.
        """
        blend = cast(ForecastBlend, self._fitted.engine)
        candidates, blank = blend.candidates, [None, None]
        forms = [candidate.form for candidate in candidates]
        known, always = bool(self._covariates), "known" in blend.adjustment.inputs
        steps = [
            [
                ("log", form.log),
                ("covariates", known and (form.effects or always)),
                ("calendar", form.effects and bool(blend.adjustment.design.blocks)),
                ("profile", form.profile),
            ]
            for form in forms
        ]
        columns = {
            "strategy": [form.strategy for form in forms] + ["naive", "seasonal naive"],
            "lookback": [form.lookback for form in forms] + [1, blend.season],
            "transform": [", ".join(n for n, on in s if on) or "none" for s in steps] + blank,
            "alpha_shared": [candidate.alpha_shared for candidate in candidates] + blank,
            "alpha_task": [candidate.alpha_task for candidate in candidates] + blank,
            "error": blend.errors[:-1].tolist(),
            "weight": blend.weights.mean(axis=0).tolist(),
        }
        season = f"a season of {blend.season:,}" if blend.season > 1 else "no season"
        title = (
            f"{counted(len(self.series_), 'series', 'series')} at frequency {self.freq_}, with "
            f"{season}; {counted(blend.horizon, 'step')} ahead"
        )
        note = (
            f"Errors are relative to the naive forecast's; the weighted average has "
            f"{format_number(float(blend.errors[-1]), 3)} on the data that chose it.\n"
            "The larger alpha_task, the more the series share; at inf they have one model."
        )
        if (layer := self._fitted.layer) is not None:
            note = f"{note}\n{layer.note(self._fitted.labels, self._roles.past)}"
        if self._set_aside is not None:
            note = f"{note}\n{self._set_aside.note(self._calendar.step)}".rstrip()
        formats = {"weight": format_percent, "error": lambda error: format_number(error, 3)}
        table = Table(columns, title=title, note=note, formats=formats)
        return table.take(range(len(table) - (blend.season == 1)))


def _with_a_season_to_train_on(panel: Panel, season: int) -> Panel:
    """Under three seasons, hold out at most half of what follows the first.

    A fit on less than a season would be judged on a pattern that it cannot know.
    """
    least = np.minimum((panel.length + season) // 2, 2 * season)
    return replace(
        panel,
        training=np.where(panel.length > season, np.maximum(panel.training, least), panel.training),
    )
