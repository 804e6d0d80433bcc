"""Surprises: what a series' own last values did not foresee of its next one.

Two series that merely wander alike have unrelated surprises, so these show who leads whom. They are
the errors of a shared autoregression: the prewhitening of Box and Jenkins.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._io.model_file import ModelFile, Section
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._transform import logged, root_mean_square
from tandemfit.forecast._windows import moments
from tandemfit.forecast._windows.moments import WindowMoments
from tandemfit.forecast._windows.panel import (
    Panel,
    interpolate,
    last_observed,
    look_back,
    moving_sum,
    observed_mean,
    slices,
)

# A change is an outlier at three times the fifth largest in the fit, so those that recur are not.
_OUTLYING, _RANK = 3.0, 5


def _column(prepared: Prepared, column: int, log: Bools) -> Floats:
    """(B, n) for column 0 the values, or their logarithms, less the effects; else a past column."""
    panel = prepared.panel
    columns = np.arange(panel.values.shape[1])
    if column:
        return np.where(columns < panel.length[:, None], panel.past[..., column - 1], np.nan)
    return _logged(prepared.genuine, log[:, None]) - _effects(panel, log)[:, columns]


def _logged(values: Floats, log: Bools) -> Floats:
    return np.where(log, logged(values, log=True), values) if log.any() else values


def _effects(panel: Panel, log: Bools) -> Floats:
    assert panel.effects is not None
    return np.where(log[:, None], panel.effects[..., 1], panel.effects[..., 0])


def _changes(values: Floats) -> Floats:
    """(B, n) the distance of each value from the last one before it; 0 in gaps."""
    carried = np.take_along_axis(values, last_observed(values), axis=1)
    return np.nan_to_num(np.abs(np.diff(carried, prepend=np.nan)))


def _usable(values: Floats, fence: Floats, lookback: int) -> Bools:
    """(B, n) the values that end a whole window without an outlier or a step in it."""
    calm = moving_sum(1.0 * (_changes(values) > fence[:, None]), lookback) == 0
    return calm & (np.arange(values.shape[1]) >= lookback) & ~np.isnan(values)


def shared_ridge(parts: Iterable[WindowMoments]) -> Floats:
    """(T, d) each task's coefficients, with the penalties that the likelihood chooses."""
    count, products, squares = map(
        np.concatenate, zip(*((p.count, p.products, p.squares) for p in parts), strict=True)
    )
    d = products.shape[1]
    if not squares.any():
        return np.zeros((len(count), d))
    statistics = Statistics.from_moments(count, np.zeros((len(count), d + 1)), products, squares)
    factors = factorize(statistics, Scaling(np.zeros(d + 1), np.ones(d), False))
    return tune_by_likelihood(factors, Penalties(), rough=True).coefficients(factors)[:, 1:, 0]


@dataclass(frozen=True)
class Surprises:
    """Those of some series, end to end in one array, to be read by the time."""

    start: Ints
    length: Ints
    offset: Ints
    values: Floats

    @classmethod
    def of(cls, found: Sequence[tuple[Panel, Floats]], n_series: int) -> "Surprises":
        (start, length, offset), at = np.zeros((3, n_series), np.intp), 1
        for panel, own in found:
            start[panel.task], length[panel.task] = panel.start, own.shape[1]
            offset[panel.task] = at + own.shape[1] * np.arange(len(panel))
            at += own.size
        values = np.concatenate([[np.nan], *(own.ravel() for _, own in found)])
        return cls(start, length, offset, values)

    def between(self, task: Ints, first: Ints | int, count: int) -> Floats:
        """(B, count) from the (B,) calendar places ``first`` on; NaN where there is none."""
        column = (first - self.start[task])[:, None] + np.arange(count)
        inside = (column >= 0) & (column < self.length[task, None])
        return self.values[(self.offset[task, None] + column) * inside]


@dataclass(frozen=True)
class Autoregression:
    """One step of one column of T series, from a window less its mean, and a constant."""

    coef: Floats
    """(T, L + 1), the constant in the series' units."""
    unit: Floats
    """(T,) the root mean square of the surprises; infinite where there were none."""
    fence: Floats
    """(T,) the largest change that is no outlier."""
    log: Bools
    """(T,) whether it is of logarithms."""

    @property
    def lookback(self) -> int:
        return int(self.coef.shape[1]) - 1

    @classmethod
    def fit(
        cls, prepared: Sequence[Prepared], column: int, lookback: int, log: Bools
    ) -> "Autoregression":
        """On the ``training`` points, with logarithms for those of ``log`` that have them."""
        histories, parts, (unit, fence), log = [], [], np.empty((2, len(log))), log.copy()
        for own in prepared:
            task, trained = own.panel.task, own.panel.training[:, None]
            unseen = np.arange(own.genuine.shape[1]) >= trained
            log[task] &= ~((own.genuine <= 0) & ~unseen).any(axis=1) & (own.shift == 0)
            values = np.where(unseen, np.nan, _column(own, column, log[task]))
            changes = _changes(values)
            fence[task] = _OUTLYING * np.sort(changes)[:, -_RANK:][:, 0]
            usable = _usable(values, fence[task], lookback)
            change = root_mean_square(np.where(usable, changes, np.nan))
            # What the effects leave of a constant series is rounding.
            varies = change > 1e-9 * observed_mean(np.abs(values))
            unit[task] = np.where(varies, change, np.inf)
            scaled = (values - observed_mean(values)[:, None]) / unit[task, None]
            starts = np.roll(usable & varies[:, None], -lookback, axis=1)
            parts.append(
                moments.window_moments(scaled, starts, lookback, np.arange(1), spread=False)
            )
            histories.append((task, values))
        coef = shared_ridge(parts)[np.argsort(np.concatenate([task for task, _ in histories]))]
        coef[:, -1] *= np.where(unit < np.inf, unit, 0)
        for task, values in histories:
            size = root_mean_square(_errors(values, coef[task], fence[task]))
            unit[task] = np.where(size > 1e-6 * unit[task], size, np.inf)
        return cls(coef, unit, fence, log)

    def surprises(self, prepared: Iterable[Prepared], column: int) -> Surprises:
        """In their units. Each reads only values up to its own time."""
        found = []
        for own in prepared:
            task = own.panel.task
            errors = _errors(
                _column(own, column, self.log[task]), self.coef[task], self.fence[task]
            )
            found.append((own.panel, errors / self.unit[task, None]))
        return Surprises.of(found, len(self.unit))

    def applies(self, prepared: Prepared, origins: Ints) -> Bools:
        """(B, m) whether the window before an origin has no outlier, and any logarithms needed."""
        task = prepared.panel.task
        outlier = _changes(_column(prepared, 0, self.log[task])) > self.fence[task, None]
        outlier |= self.log[task, None] & (prepared.genuine <= 0)
        return np.asarray(
            np.take_along_axis(moving_sum(1.0 * outlier, self.lookback), origins - 1, 1) == 0
        )

    def correction(
        self, prepared: Prepared, origins: Ints, forecast: Floats, added: Floats, share: Floats
    ) -> Floats:
        """(B, m, H) what moves a forecast towards this one's by a ``share``, and adds ``added``."""
        panel, horizon, log = prepared.panel, forecast.shape[2], self.log[prepared.panel.task]
        windows = look_back(_column(prepared, 0, log), origins, self.lookback)
        own = moments.held_forecast(windows, self.coef[panel.task], horizon)
        own += slices(_effects(panel, log), origins, horizon)
        change = np.nan_to_num(added + share * (own - _logged(forecast, log[:, None, None])))
        change[log] = forecast[log] * np.expm1(np.minimum(change[log], 250))
        return np.asarray(change)

    def response(self, task: Ints, horizon: int) -> Floats:
        """(B, horizon) what a surprise of 1 becomes, held to the pace of a trend."""
        steps = np.arange(1, horizon + 1)
        found = np.nan_to_num(moments.impulse_response(self.coef[task], horizon))
        return np.clip(found, -steps, steps)

    def state(self) -> Section:
        return {}, dict(vars(self))

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int) -> "Autoregression":
        coef, unit = file.numbers("coef", n_series, None), file.array("unit", (n_series,))
        if coef.shape[1] < 2 or not (unit > 0).all():
            raise file.damaged("its surprises have no window or no unit")
        log = file.array("log", (n_series,), kinds="b")
        return cls(coef, unit, file.numbers("fence", n_series), log)


def _errors(values: Floats, coef: Floats, fence: Floats) -> Floats:
    """(B, n) one-step errors; NaN for the values that are not usable."""
    lookback, errors = coef.shape[1] - 1, np.full(values.shape, np.nan)
    if values.shape[1] > lookback:
        windows = sliding_window_view(interpolate(values)[:, :-1], lookback, axis=1)
        forecast = np.vecdot(windows, moments.lag_weights(coef)[:, None]) + coef[:, -1:]
        errors[:, lookback:] = values[:, lookback:] - forecast
    return np.where(_usable(values, fence, lookback), errors, np.nan)
