"""Quantiles of forecasts, and of their running totals, from out-of-sample errors.

A series that is never negative is measured on the scale of square roots, so its errors grow with
its level and lean upwards. There an error is

    (volatility(series, origin) + doubt(series, origin, step)) × growth(series, step) × ε,

with one distribution of ε for all. Volatility is read from the values before the origin, so it
exists for series that were never fitted; growth and ε are measured on validation forecasts, as sums
over series. Series that are often zero take their quantiles from `counts` instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import stdtr

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit.forecast._windows import counts
from tandemfit.forecast._windows.panel import last_observed, moving_sum, observed_mean, staleness

_REACH, _BINS = 11.0, 880
EDGES = 0.02 * np.sinh(np.linspace(-_REACH, _REACH, _BINS + 1))
"""Upper edges of the bins of ε."""

# With little to measure, the bands lean on a random walk with Student's errors. These say how many
# independent errors that prior is worth, and how many horizons earn a series its own growth.
_PRIOR_ERRORS = 2.0
_PRIOR_FREEDOM = 3
_OWN_HORIZONS = 2.0
# One error after a flat stretch can be any multiple of the volatility. It must not set the mean.
_LARGEST_ERROR = 20.0
_LEAN_ERRORS = 100
"""The independent errors at which half of a measured skew is believed."""
_ROOTS_LEAN = 0.1
_POWER = 0.5
_SEASONAL = 0.8
"""In volatility, the weight of changes over a season beside those from step to step."""
_LIFELONG = 0.1
"""The weight of a series' whole past in its volatility, which keeps it above zero."""
_AT_ZERO = 0.1
"""The share of its volatility that a series keeps where the forecast is zero."""
_FORESEEN = 0.15
"""Zeros come in blocks, as nights and off-seasons do, if fewer sales are followed by one."""
_SPARSE_ZEROS, _SPARSE_MEAN = 0.3, 5.0
_LEAST_MEAN = 0.02
"""The share of its lifelong mean that a sparse series may still sell when the forecast is zero."""


class Outlook(NamedTuple):
    """Forecasts from (B, m) origins, with what else their errors depend on."""

    forecast: Floats
    """(B, m, H)"""
    values: Floats
    """(B, n) the history, with NaN for closures and spikes."""
    closed: Bools
    """(B, m, H) where the value is sure to be zero."""
    doubt: Floats
    """(B, m, H) the spread of the forecasts that were averaged."""
    steps: Floats
    """(B, n) how many lasting steps the level has taken up to each point."""
    narrowing: tuple[Floats | float, Floats | float] = (1.0, 1.0)
    """(B, m, H) what other series leave of the error of a step, and of a running total."""


class Traits(NamedTuple):
    """(B,) each, of a series' whole past."""

    low: Floats
    high: Floats
    whole: Floats
    """1 if it holds only whole numbers."""
    change: Floats
    """The mean absolute change, on the scale of its errors."""
    mean: Floats
    grain: Floats
    lumpiness: Floats
    """Variance over mean, in grains."""
    unforeseen: Floats
    """The share of sales that a zero follows, after a step or after a season, whichever is less."""

    @classmethod
    def of(cls, values: Floats, season: int) -> "Traits":
        seen, sold = ~np.isnan(values), values > 0
        low, high = (
            values.min(1, where=seen, initial=np.inf),
            values.max(1, where=seen, initial=-np.inf),
        )
        low, high = (np.where(seen.any(axis=1), end, 0) for end in (low, high))
        whole = ((values == np.round(values)) | ~seen).all(axis=1)
        size = observed_mean(np.where(sold, values, np.nan))
        grain = np.maximum(values.min(1, where=sold, initial=np.inf), size / 10)
        # A few sales cannot show that a count never is 1.
        grain = np.where(whole, np.maximum(size / 10, 1), np.where(size > 0, grain, 1))
        mean = observed_mean(values)
        squares = [observed_mean(own**2) for own in _changes(values, season)]
        variance = np.where(squares[1] > 0, np.minimum(*squares), squares[0]) / 2
        lumpiness = variance / np.where(mean > 0, mean * grain, np.inf)
        change = observed_mean(np.abs(_changes(_bent(values, low < 0), season)[0]))
        before = np.pad(sold, ((0, 0), (season, 0)))
        after_sale = (before[:, season - lag :][:, : sold.shape[1]] & seen for lag in (1, season))
        shares = [((own & ~sold).sum(axis=1) + 1) / (own.sum(axis=1) + 1) for own in after_sale]
        lumpiness = np.maximum(lumpiness, 1)
        return cls(low, high, 1.0 * whole, change, mean, grain, lumpiness, np.minimum(*shares))


def band_shares(levels: Sequence[float]) -> Floats:
    """The lower and the upper quantile of each level in turn."""
    return np.array([0.5 + side * level / 200 for level in levels for side in (-1, 1)])


def _bent(values: Floats, signed: Bools) -> Floats:
    """On the scale of the errors; the first axis is the series'."""
    signed = signed.reshape(-1, *[1] * (values.ndim - 1))
    return np.where(signed, values, np.maximum(values, 0) ** _POWER)


def _changes(values: Floats, season: int) -> tuple[Floats, Floats]:
    """(B, n) since the last value, and since a season before."""
    padded = np.pad(values, ((0, 0), (season, 0)), constant_values=np.nan)
    before = padded[:, season - 1 : -1]
    last = np.take_along_axis(before, last_observed(before), axis=1)
    return values - last, values - padded[:, :-season]


@dataclass(frozen=True)
class Situation:
    """An outlook as the bands see it: for single steps, or for running totals."""

    outlook: Outlook
    traits: Traits
    origins: Ints
    memory: int
    season: int
    disagreement: float = 1.0
    power: float = 0.0
    """Volatility grows as the forecast to this power: at ½, errors are shares of it."""

    @cached_property
    def signed(self) -> Bools:
        return self.traits.low < 0

    @cached_property
    def stale(self) -> Ints:
        """(B, m) the points since the last value."""
        return staleness(self.outlook.values, self.origins)

    def _recent(self, array: Floats) -> tuple[Floats, Floats]:
        """(B, m) the mean up to the last value, weighing the latest most, and its count."""
        at = np.maximum(self.origins - 1 - self.stale, 0)
        total, count = (
            np.take_along_axis(
                moving_sum(a, self.memory) + 4 * moving_sum(a, self.memory // 4), at, 1
            )
            for a in (array, 1.0 * ~np.isnan(array))
        )
        return np.maximum(total, 0) / np.maximum(count, 1), count

    @cached_property
    def sparse(self) -> Bools:
        """(B, m)"""
        values = self.outlook.values
        zeros, _ = self._recent(np.where(np.isnan(values), np.nan, values == 0))
        mean, count = self._recent(values)
        few = (self.traits.whole > 0)[:, None] & (mean < _SPARSE_MEAN)
        zeros = zeros * (self.traits.unforeseen >= _FORESEEN)[:, None]
        # A few equal sales do not make a constant.
        varies = (self.traits.low < self.traits.high)[:, None] | ((count < 25) & (mean > 0))
        return np.asarray(((zeros >= _SPARSE_ZEROS) | few) & varies & ~self.signed[:, None])

    @cached_property
    def _unit(self) -> Floats:
        """(B, m, H) volatility and doubt."""
        values, forecast = _bent(self.outlook.values, self.signed), self.outlook.forecast
        # A change across a lasting step is no noise.
        crossings = _changes(np.where(np.isnan(values), np.nan, self.outlook.steps), self.season)
        (change, count), (seasonal, cycles) = (
            self._recent(np.where(crossed > 0, np.nan, np.abs(own)))
            for own, crossed in zip(_changes(values, self.season), crossings, strict=True)
        )
        seasonal = np.where(cycles >= 10, np.maximum(seasonal, 0.05 * change), change)
        change = change ** (1 - _SEASONAL) * seasonal**_SEASONAL
        change = change + _LIFELONG * self.traits.change[:, None]
        # A mean of few changes is itself uncertain, and a single point says nothing but its size.
        alone = np.abs(self._recent(values)[0]) / 4
        unsure = 5 / np.maximum(count, 5)
        volatility = change * (count > 0) * (1 + unsure) + alone * unsure**2 * (count < 25)
        doubt = _bent(forecast + self.outlook.doubt, self.signed) - _bent(forecast, self.signed)
        grown: Floats | float = 1.0
        if self.power:
            usual = self._recent(np.maximum(self.outlook.values, 0) ** self.power)[0][..., None]
            grown = np.maximum(forecast, 0) ** self.power / np.where(usual > 0, usual, np.nan)
            grown = np.where(self.signed[:, None, None], 1, np.nan_to_num(grown, nan=1))
            grown = _AT_ZERO + (1 - _AT_ZERO) * grown
        return grown * volatility[..., None] + self.disagreement * doubt

    def scale(self, counted: Bools, *, totals: bool) -> tuple[Floats, Floats]:
        """(B, m, H) the forecast of the ``counted`` steps, and the unit of its error."""
        forecast, unit = self.outlook.forecast * counted, self._unit * counted
        narrowing = self.outlook.narrowing[totals]
        if not totals:
            return forecast, unit * narrowing
        # Independent errors make a total whose error is one such unit at every step.
        steps = np.maximum(counted.cumsum(axis=2), 1)
        power = np.where(self.signed, 1, _POWER)[:, None, None]
        return forecast.cumsum(axis=2), unit.cumsum(axis=2) * steps ** (power - 1.5) * narrowing

    def grains(self, counted: Bools, *, totals: bool) -> Floats:
        """(B, m, H) the mean of a sparse series, which is never quite zero."""
        traits = self.traits
        mean = np.maximum(self.outlook.forecast, _LEAST_MEAN * traits.mean[:, None, None]) * counted
        return (mean.cumsum(axis=2) if totals else mean) / traits.grain[:, None, None]

    def misfit(self, truth: Floats) -> Floats:
        """(3, H) for Laplace's likelihood: sums of |errors| in units, of log units, and of 1."""
        error = np.abs(_bent(truth, self.signed) - _bent(self.outlook.forecast, self.signed))
        counted = (
            ~np.isnan(error) & ~self.outlook.closed & ~self.sparse[..., None] & (self._unit > 0)
        )
        unit = np.where(counted, self._unit, 1)
        terms = (
            np.where(counted, np.minimum(error / unit, 5 * _LARGEST_ERROR), 0),
            np.log(unit),
            counted,
        )
        return np.sum(terms, axis=(1, 2))

    def errors(self, truth: Floats, count: int, *, totals: bool) -> tuple[Floats, Floats, Floats]:
        """From the first ``count`` origins, then from the rest: errors in their unit.

        They are (B, m, H), and NaN for sparse series, whose likelihoods stand between the two.
        """
        counted = ~np.isnan(truth) & ~self.outlook.closed
        truth = np.where(counted, truth, 0)
        truth = truth.cumsum(axis=2) if totals else truth
        forecast, unit = self.scale(counted, totals=totals)
        sparse, traits = self.sparse[..., None], self.traits
        error = _bent(truth, self.signed) - _bent(forecast, self.signed)
        relative = error / np.where(counted & ~sparse & (unit > 0), unit, np.nan)
        likelihoods = counts.likelihoods(
            truth / traits.grain[:, None, None],
            self.grains(counted, totals=totals),
            traits.lumpiness[:, None, None],
            counted & sparse & (np.arange(truth.shape[1]) < count)[:, None],
        )
        return (
            relative[:, :count].astype(np.float32),
            likelihoods,
            relative[:, count:].astype(np.float32),
        )


@dataclass(frozen=True)
class Spread:
    """What validation showed of the errors of single steps, or of running totals."""

    totals: bool
    growth: Floats
    """(T + 1, H); the last row is the population's, for series that were not fitted."""
    edges: Floats
    cumulative: Floats
    """The share of ε up to each of the ``edges``."""
    shape: Floats
    """(H, 2) of sparse series."""

    def quantiles(self, situation: Situation, task: Ints, shares: Floats) -> Floats:
        """(shares, B, m, H)"""
        counted, traits, signed = ~situation.outlook.closed, situation.traits, situation.signed
        forecast, unit = situation.scale(counted, totals=self.totals)
        size = unit * self._growth(task, situation.stale)
        multiples = np.interp(shares, self.cumulative, self.edges)
        found = _bent(forecast, signed) + np.multiply.outer(multiples, size)
        found = np.where(signed[:, None, None], found, np.maximum(found, 0) ** (1 / _POWER))
        mean = situation.grains(counted, totals=self.totals)
        if (sparse := situation.sparse[..., None] & (mean > 0)).any():
            series, _, step = np.nonzero(sparse)
            grains = counts.quantiles(
                mean[sparse], traits.lumpiness[series], self.shape[step], shares
            )
            found[:, sparse] = grains * traits.grain[series]
        if self.totals:
            found[:, ~signed] = np.maximum.accumulate(found[:, ~signed], axis=3)
        return np.where(traits.whole[:, None, None] > 0, np.ceil(found - 0.5) + 0.0, found)

    def _growth(self, task: Ints, stale: Ints) -> Floats:
        """(B, m, H). After a gap at the history's end, each step is that much further ahead."""
        horizon, pooled = self.growth.shape[1], self.growth[-1]
        if self.totals:
            return self.growth[task, None] * np.sqrt(1 + stale[..., None] / horizon)
        steps = np.arange(horizon) + stale[..., None]
        growth = self.growth[task[:, None, None], np.minimum(steps, horizon - 1)]
        # Past the horizon errors go on as they grew within it, at most as a random walk's.
        power = np.log(pooled[-1] / pooled[0]) / np.log(horizon) if horizon > 1 else 0.5
        return growth * np.maximum((steps + 1) / horizon, 1) ** np.clip(1.25 * power, 0.25, 0.5)


def error_sums(relative: Floats) -> Floats:
    """(2, B, H) sums and counts of the absolute relative errors over the origins."""
    cap = _LARGEST_ERROR * np.sqrt(np.arange(1, relative.shape[2] + 1))
    return np.stack([np.nansum(np.minimum(np.abs(relative), cap), 1), (~np.isnan(relative)).sum(1)])


def pooled_growth(total: Floats, count: Floats) -> Floats:
    """(H,) mean relative error by step, made non-decreasing, from sums over all series."""
    walk = np.sqrt(np.arange(1, len(total) + 1))
    # The prior has the shape of a random walk, at the size that the measured steps have.
    size = (total.sum() + _PRIOR_ERRORS) / (count @ walk + _PRIOR_ERRORS)
    weight = count + _PRIOR_ERRORS
    return isotonic_regression((total + _PRIOR_ERRORS * size * walk) / weight, weights=weight).x


def own_growth(relative: Floats, pooled: Floats, held_out: Ints) -> tuple[Floats, Floats]:
    """(B, H) growth per series: its own as far as its (B,) held-out points can show it.

    The second is to measure ε by. It follows these errors less, or they would seem too alike.
    """
    total, count = error_sums(relative)
    evidence = np.minimum(np.maximum(held_out / len(pooled) - 1, 0)[:, None], count)
    trust = evidence / (evidence + _OWN_HORIZONS)
    growth, unfitted = (
        np.maximum.accumulate(share * total / np.maximum(count, 1) + (1 - share) * pooled, axis=1)
        for share in (trust, trust**2)
    )
    return growth.astype(np.float32), unfitted


def error_histogram(relative: Floats, growth: Floats) -> Floats:
    """Counts of ε in the bins that end at ``EDGES``."""
    size = relative / growth[:, None]
    place = (np.arcsinh(size[~np.isnan(size)] / 0.02) / _REACH + 1) * (_BINS / 2)
    index = np.clip(np.ceil(place), 0, _BINS).astype(np.intp)
    return np.bincount(index, minlength=len(EDGES)).astype(np.float64)


def cumulative_share(histogram: Floats, independent: float) -> Floats:
    """The distribution of ε, mixed with the prior by how few independent errors there were."""
    share = histogram / max(histogram.sum(), 1)
    measured = share.cumsum()
    low, median, high = np.interp([0.001, 0.5, 0.999], measured, EDGES)
    # A median that misses the forecast is the mark of skew, as far as the mean lies on its other
    # side. Any more is a bias, which says more of that stretch of time than of the future.
    skew = median - share @ np.clip(EDGES, low, high)
    # Square roots have taken half of a lean upwards away, and give even errors one downwards.
    skew = 2 * (skew - np.clip(skew, 0, _ROOTS_LEAN))
    bias = float(median - np.clip(median, min(skew, 0), max(skew, 0)))
    centred = np.interp(EDGES + bias, EDGES, measured)
    # It takes many errors to show a lean.
    trust = independent / (independent + _LEAN_ERRORS)
    measured = trust * centred + (1 - trust) * (measured + 1 - measured[::-1]) / 2
    prior = stdtr(_PRIOR_FREEDOM, EDGES / 1.5)
    return (independent * measured + _PRIOR_ERRORS * prior) / (independent + _PRIOR_ERRORS)
