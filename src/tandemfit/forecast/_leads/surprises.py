"""Surprises: what a series' own last values did not foresee of its next one.

Two series that merely wander alike have unrelated surprises, so these show who leads whom. They are
the errors of a shared autoregression: the prewhitening of Box and Jenkins.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._io.model_file import ModelFile, Section
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._windows import moments
from tandemfit.forecast._windows.moments import WindowMoments
from tandemfit.forecast._windows.panel import Panel, interpolate, look_back, observed_mean, slices

_LARGEST = 10.0
"""In standard deviations. A typing error in one series must not run through its followers."""


def column_of(prepared: Prepared, column: int) -> Floats:
    """(B, n) the values without their effects for column 0, and else that past column."""
    panel = prepared.panel
    if column:
        inside = np.arange(panel.values.shape[1]) < panel.length[:, None]
        return np.where(inside, panel.past[..., column - 1], np.nan)
    assert panel.effects is not None
    return prepared.genuine - panel.effects[:, : panel.values.shape[1], 0]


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

    @property
    def lookback(self) -> int:
        return int(self.coef.shape[1]) - 1

    @classmethod
    def fit(cls, prepared: Sequence[Prepared], column: int, lookback: int) -> "Autoregression":
        """On the ``training`` points."""
        task = np.concatenate([own.panel.task for own in prepared])
        histories, parts, unit = [], [], np.empty(len(task))
        for own in prepared:
            panel, values = own.panel, column_of(own, column)
            values = np.where(np.arange(values.shape[1]) < panel.training[:, None], values, np.nan)
            change = np.sqrt(observed_mean(np.diff(values) ** 2))
            # What the effects leave of a constant series is rounding.
            varies = change > 1e-9 * observed_mean(np.abs(values))
            unit[panel.task] = np.where(varies, change, np.inf)
            scaled = (values - observed_mean(values)[:, None]) / unit[panel.task, None]
            usable = moments.usable_windows(values, lookback, 1, 0 * panel.task, panel.training)
            usable &= varies[:, None]
            histories.append((panel.task, values))
            parts.append(
                moments.window_moments(scaled, usable, lookback, np.arange(1), spread=False)
            )
        coef = shared_ridge(parts)[np.argsort(task)]
        coef[:, -1] *= np.where(unit < np.inf, unit, 0)
        for own_task, values in histories:
            size = np.sqrt(observed_mean(_errors(values, coef[own_task]) ** 2))
            unit[own_task] = np.where(size > 1e-6 * unit[own_task], size, np.inf)
        return cls(coef, unit)

    def surprises(self, prepared: Iterable[Prepared], column: int) -> Surprises:
        """In their units. Each reads only values up to its own time."""
        found = []
        for own in prepared:
            task = own.panel.task
            errors = _errors(column_of(own, column), self.coef[task]) / self.unit[task, None]
            found.append((own.panel, np.clip(errors, -_LARGEST, _LARGEST)))
        return Surprises.of(found, len(self.unit))

    def forecast(self, prepared: Prepared, origins: Ints, horizon: int) -> Floats:
        """(B, m, horizon) of the values, with their effects."""
        panel, windows = prepared.panel, look_back(column_of(prepared, 0), origins, self.lookback)
        assert panel.effects is not None
        found = moments.held_forecast(windows, self.coef[panel.task], horizon)
        return found + slices(panel.effects[..., 0], origins, horizon)

    def response(self, task: Ints, horizon: int) -> Floats:
        """(B, horizon) what a surprise of 1 becomes, held to the pace of a trend."""
        steps = np.arange(1, horizon + 1)
        found = np.nan_to_num(moments.impulse_response(self.coef[task], horizon))
        return np.clip(found, -steps, steps)

    def state(self) -> Section:
        return {}, {"coef": self.coef, "unit": self.unit}

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int) -> "Autoregression":
        coef, unit = file.numbers("coef", n_series, None), file.array("unit", (n_series,))
        if coef.shape[1] < 2 or not (unit > 0).all():
            raise file.damaged("its surprises have no window or no unit")
        return cls(coef, unit)


def _errors(values: Floats, coef: Floats) -> Floats:
    """(B, n) one-step errors; NaN in gaps, and before a whole window has been seen."""
    lookback, errors = coef.shape[1] - 1, np.full(values.shape, np.nan)
    if values.shape[1] > lookback:
        windows = sliding_window_view(interpolate(values)[:, :-1], lookback, axis=1)
        forecast = np.vecdot(windows, moments.lag_weights(coef)[:, None]) + coef[:, -1:]
        errors[:, lookback:] = values[:, lookback:] - forecast
    return errors
