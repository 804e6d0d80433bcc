"""Boosted trees over all series, for known columns that act by the hour, as weather does.

A row is a series, an origin and a step. The trees learn how the value departs from the usual one
at that hour, in units of the series' recent variation, so one forest serves series of any size.
"""

from dataclasses import asdict, dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import notify
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit._terms.booster import Binned, Booster, Style
from tandemfit._terms.forest import Forest
from tandemfit.forecast._candidate import Form
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._effects.effects import Effects, ahead
from tandemfit.forecast._transform import Adjusted
from tandemfit.forecast._windows.panel import Panel, last_observed, moving_mean

_WEEKS, _FEWEST_WEEKS = 4, 2
"""How far features look back, and how much of that a series must have."""
_DAYS = 14
_DAY_WEIGHTS = 0.9 ** np.arange(_DAYS)
_ROWS, _FEWEST_ROWS, _BLOCK_ROWS = 30_000, 500, 2**16
_COMMON, _A_FLAG, _A_NUMBER = 20, 5, 9
"""The features that every row has, and that each known column adds."""
_ROUNDS = 150
_STYLE = Style(
    rate=0.25, penalty=1, longest=np.inf, feature_share=0.5, fewest_rows=40, exact=False, leaves=31
)
_HUBER = 2.0


class _Rows:
    """The features of a panel's rows. None reads a value at or after its origin."""

    def __init__(self, panel: Panel, effects: Effects, horizon: int, visible: Ints) -> None:
        design, known = effects.design, effects.known
        self.day, self.week = design.span, design.calendar.week
        self.values = y = np.take_along_axis(panel.values, last_observed(panel.values), axis=1)
        self.means = [moving_mean(y, span) for span in (self.day, self.week, 2 * self.week)]
        self.variation = moving_mean(np.abs(y - self.means[1]), 2 * self.week)
        times, places, row = design.times(panel, y.shape[1] + horizon)
        named = sum(design.on(days, times).sum(axis=1) for days in (design.holidays, design.events))
        clock = np.c_[times.days % 1, times.weekday, times.weekday >= 5, named]
        self.clock = clock[places[row]]
        _, mean = effects.of_series(panel, visible)
        self.known = np.moveaxis(known.standard(ahead(panel.known, horizon), mean), 2, 0)
        spans = max(self.day // 6, 1), self.day, 2 * self.week
        self.known_means = [[moving_mean(x, span) for span in spans] for x in self.known]
        self.flag = known.flag
        assert panel.effects is not None
        # Fitted to too short a history for a day's lag, they fit its rows better than any others.
        self.log_effects = panel.effects[..., 1] * (self.day in known.lags)

    def at(self, series: Ints, origin: Ints, step: Ints) -> tuple[Floats, Floats, Floats]:
        """(n, f) features, and the (n,) usual value and unit that a target is measured by."""
        y, time, last, own = self.values, origin + step, origin - 1, series[:, None]
        days, weeks = (
            _same_phase(time, origin, period, count)
            for period, count in ((self.day, _DAYS), (self.week, _WEEKS))
        )
        clock = self.clock[series, time]
        alike = ((self.clock[own, days, 2] == clock[:, 2:3]) + 1e-6) * _DAY_WEIGHTS
        alike /= alike.sum(axis=1, keepdims=True)
        by_day, by_week = y[own, days], y[own, weeks]
        daily, weekly = np.vecdot(by_day, alike), by_week.mean(axis=1)
        today, this_week, level = (mean[series, last] for mean in self.means)
        values = [daily, weekly, by_day[:, 0], by_week[:, 0], np.median(by_week, axis=1)]
        values += [by_day[:, :7].mean(axis=1), np.median(by_day[:, :7], axis=1)]
        values += [y[series, last], today, this_week]
        day_ago, week_ago = (np.maximum(last - period, 0) for period in (self.day, self.week))
        changes = [value - level for value in values]
        changes += [y[series, last] - y[series, then] for then in (day_ago, week_ago)]
        changes += [today - self.means[0][series, week_ago]]
        unit = self.variation[series, last]
        features = [step, *clock.T, self.clock[series, last, 1]]
        features += [change / np.where(unit > 0, unit, np.inf) for change in changes]
        linear = self.log_effects
        usual = (np.vecdot(linear[own, days], alike) + linear[own, weeks].mean(axis=1)) / 2
        features += [linear[series, time] - usual]
        for x, (hours, day, fortnight), flag in zip(
            self.known, self.known_means, self.flag, strict=True
        ):
            now = x[series, time]
            features += [now, hours[series, time], now - np.vecdot(x[own, days], alike)]
            features += [day[series, last], fortnight[series, last]]
            if not flag:
                before = x[series, days[:, 0]], x[own, weeks].mean(axis=1), x[series, last]
                features += [day[series, time], *(now - then for then in before)]
        return np.nan_to_num(np.stack(features, axis=1)), (daily + weekly) / 2, unit


def _same_phase(time: Ints, origin: Ints, period: int, count: int) -> Ints:
    """(n, count) the latest columns before each origin that lie whole periods before its time."""
    latest = np.maximum(time - period * ((time - origin) // period + 1), 0)[:, None]
    columns = latest - period * np.arange(count)
    return np.where(columns < 0, latest, columns)


@dataclass(frozen=True)
class TreeCandidate:
    """It forecasts as a `Candidate` does."""

    forest: Forest
    effects: Effects
    """Its calendar, and the units of its known columns."""
    alpha_task = alpha_shared = np.nan

    @property
    def form(self) -> Form:
        return Form("trees", (_WEEKS + 1) * self.effects.design.calendar.week, effects=True)

    def available(self, panel: Panel, adjusted: Adjusted, origins: Ints, ages: Ints) -> Bools:
        return ages >= _FEWEST_WEEKS * self.effects.design.calendar.week

    def forecast(
        self, panel: Panel, adjusted: Adjusted, origins: Ints, ages: Ints, horizon: int
    ) -> Floats:
        rows = _Rows(panel, self.effects, horizon, origins.min(axis=1))
        forecast = np.empty((*origins.shape, horizon))
        for first in range(0, forecast.size, _BLOCK_ROWS):
            flat = np.arange(first, min(first + _BLOCK_ROWS, forecast.size))
            series, origin, step = np.unravel_index(flat, forecast.shape)
            features, usual, unit = rows.at(series, origins[series, origin], step)
            forecast.flat[flat] = usual + unit * self.forest.predict(features)
        return forecast

    def state(self) -> Section:
        return {"strategy": "trees"}, asdict(self.forest)

    @classmethod
    def from_file(cls, file: ModelFile, effects: Effects | None) -> "TreeCandidate":
        value = file.numbers("value", None)
        left = file.array("left", [len(value)], kinds="i")
        if effects is None:
            raise file.damaged("its trees have no calendar")
        n_features = _COMMON + int(np.where(effects.known.flag, _A_FLAG, _A_NUMBER).sum())
        feature = file.codes("feature", n_features, len(left))
        forest = Forest(file.codes("roots", len(value)), left, feature, value)
        if fault := forest.fault():
            raise file.damaged(fault)
        return cls(forest, effects)


def grow_trees(prepared: Shards[Prepared], effects: Effects, horizon: int) -> TreeCandidate | None:
    """Trees on a sample of the training rows; None if there are too few, or none can be grown."""
    least = _FEWEST_WEEKS * effects.design.calendar.week
    points = prepared.total(lambda own: int(np.maximum(own.panel.training - least, 0).sum()))
    if points < _FEWEST_ROWS:
        return None
    if not prepared.local:
        notify("Trees need rows, which stay on the cluster, so the forecast goes without trees.")
        return None

    def sample(own: Prepared) -> tuple[Floats, Floats]:
        panel, random = own.panel, np.random.default_rng(0)
        room = np.maximum(panel.training - least, 0)
        series = np.repeat(np.arange(len(panel)), random.poisson(room * _ROWS / points))
        time = least + random.integers(room[series])
        step = random.integers(np.minimum(horizon, time - least + 1))
        rows = _Rows(panel, effects, horizon, panel.training)
        features, usual, unit = rows.at(series, time - step, step)
        target = own.genuine[series, time] + own.shift[series] - usual
        kept = ~np.isnan(target) & (unit > 0)
        return features[kept], target[kept] / unit[kept]

    features, target = map(np.concatenate, zip(*prepared.collect(sample), strict=True))
    # Huber's loss turns from squares to absolute values at a multiple of the typical miss.
    if len(target) < _FEWEST_ROWS or not (typical := float(np.median(np.abs(target)))):
        return None
    target, ones, start = target / typical, np.ones(len(target)), float(np.median(target / typical))
    booster = Booster(Binned.of(features, 63), np.arange(len(target)), start * ones, [_STYLE], 0)
    booster.advance(lambda link: (np.clip(link - target, -_HUBER, _HUBER), ones), _ROUNDS)
    return TreeCandidate(booster.forest(_ROUNDS, typical).plus(start * typical), effects)
