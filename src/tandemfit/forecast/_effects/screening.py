"""Values that must not steer a forecast, and the limits by which each series' are told."""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit.forecast._effects import zeros
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.effects import series_unit
from tandemfit.forecast._effects.learning import is_positive
from tandemfit.forecast._windows import breaks
from tandemfit.forecast._windows.panel import (
    is_intermittent,
    last_observed,
    moving_mean,
    observed_mean,
    packed,
)

# A spike departs this many times as far as nine in ten values do, and as far as all but the
# hundredth that depart most. So peaks that come regularly are never spikes.
_OVER_USUAL, _OVER_RARE = 10.0, 3.0
_FEWEST_DEPARTURES = 10
# Bulk orders depart this many times as far as nine in ten values do, and recur.
_BULK_OVER_USUAL, _FEWEST_BULK = 4.0, 5
# Added effects are out of scale once the level has doubled or halved, unless adding leaves clearly
# less than multiplying, or they are under this share of the level.
_RESCALE, _CLEARLY, _LEAST_SWING = 2.0, 0.8, 0.02
_LEVEL_POINTS = 7
_STOCK_OUT_POINTS = 28
_LEAST_DAYS_DEAD = 14
# Logarithms are taken of values that lie at least this share of their median above zero, if
# they reach zero or are counts of fewer than so many.
_LEAST_SHARE, _FEW = 0.1, 5


class Screens(NamedTuple):
    """(B,) each."""

    ratios: Floats
    """1 where spikes and steps are told by ratios."""
    unit: Floats
    fence: Floats
    """The departure that makes a spike."""
    patience: Floats
    """The run of zeros that makes a death."""
    stock_out: Floats
    """The run of zeros that makes a stock-out."""
    shift: Floats
    """What is added to the values, so that they have logarithms."""
    noise: Floats
    step: Floats
    """The score that makes a lasting step."""
    start: Floats
    """Where the series began, as `Panel.start`."""
    bulk: Floats
    """The departure that makes a bulk order, in a series where they recur."""
    bulk_mean: Floats
    rescale: Floats
    """The factor by which the level may leave ``unit`` before added effects are out of scale."""

    @classmethod
    def of_zeros(cls, raw: Floats, opened: Floats, start: Ints, design: Design) -> "Screens":
        """Those that need no effects, from the values with and without the zeros of closures."""
        patience = zeros.patience(opened, least_dead(design))
        stock_out = zeros.shortest_stock_out(raw, round(design.year))
        screens = cls(*np.full((len(cls._fields), len(raw)), np.inf))._replace(
            patience=patience, stock_out=stock_out, shift=np.zeros(len(raw)), start=1.0 * start
        )
        return screens._replace(shift=_shift(screens.on_sale(raw, opened)))

    def absent(self, raw: Floats) -> Bools:
        """(B, n) the zeros of stock-outs."""
        return zeros.run_lengths(raw) >= self.stock_out[:, None]

    def on_sale(self, raw: Floats, opened: Floats) -> Floats:
        """(B, n) the shifted values, without the zeros of stock-outs and after a death."""
        ended = zeros.zero_runs(opened)[:, -1] >= self.patience
        last = np.logical_and.accumulate(~(np.abs(opened[:, ::-1]) > 0), axis=1)[:, ::-1]
        gone = self.absent(raw) | (last & ended[:, None])
        return np.where(gone, np.nan, opened + self.shift[:, None])

    def measured(self, values: Floats, effects: Floats, design: Design) -> "Screens":
        """With the limits of spikes and steps, from the values `on_sale` and their effects."""
        ratios, unit = is_positive(values), series_unit(values)
        left = without_effects(values, effects, ratios, unit)
        departure = departures(left, ratios)
        fence = spike_fence(departure)
        spikes = departure > fence[:, None]
        bulk, bulk_mean = _bulk_orders(
            np.where(spikes, np.nan, values), departure * ~spikes, design
        )
        calm = np.where(departure > np.minimum(fence, bulk)[:, None], np.nan, left)
        noise, step = breaks.step_fence(calm, design.span, design.year)
        limits = {"fence": fence, "noise": noise, "step": step, "bulk": bulk}
        limits["rescale"] = np.where(ratios & _multiplies(values, effects, unit), _RESCALE, np.inf)
        return self._replace(ratios=1.0 * ratios, unit=unit, bulk_mean=bulk_mean, **limits)


def _multiplies(values: Floats, effects: Floats, unit: Floats) -> Bools:
    """(B,) whether a series has effects to speak of, and they do not clearly add."""
    both = np.ones(len(values), dtype=bool)
    adding, multiplying = (
        np.abs(np.diff(without_effects(values, effects, ratios, unit))) for ratios in (~both, both)
    )
    own = np.where(np.isnan(values), np.nan, effects[..., 0])
    swing = observed_mean(np.abs(own - observed_mean(own)[:, None]))
    adds = observed_mean(adding) < _CLEARLY * observed_mean(multiplying * values[:, 1:])
    return (swing > _LEAST_SWING * unit) & ~adds


def _bulk_orders(values: Floats, departure: Floats, design: Design) -> tuple[Floats, Floats]:
    """(B,) the departure that makes a bulk order, or infinity, and what they add to a step.

    They are large values that come singly, often, and at no regular times.
    """
    fence, mean = np.full(len(values), np.inf), np.zeros(len(values))
    descending = -np.sort(-departure, axis=1)
    usual = np.take_along_axis(descending, (descending > 0).sum(axis=1, keepdims=True) // 10, 1)
    large = departure > _BULK_OVER_USUAL * usual
    for row in np.flatnonzero((large.sum(axis=1) >= _FEWEST_BULK) & (design.span == 1)):
        gaps, others = np.diff(np.flatnonzero(large[row])), np.nanmean(values[row, ~large[row]])
        upwards = np.mean(values[row, large[row]] > others)
        if min(np.mean(gaps > 2), upwards) >= 0.75 and gaps.std() > 0.3 * gaps.mean():
            fence[row] = _BULK_OVER_USUAL * usual[row, 0]
            mean[row] = np.nansum(values[row, large[row]] - others) / (~np.isnan(values[row])).sum()
    return fence, mean


def least_dead(design: Design) -> float:
    """The steps for which zeros may last and be a mere stock-out, whatever came before."""
    return max(_LEAST_DAYS_DEAD / design.calendar.step_days, 1) if design.calendar.dated else 1


def _shift(values: Floats) -> Floats:
    seen = ~np.isnan(values)
    ordered = np.sort(np.where(seen.any(axis=1, keepdims=True), values, 0), axis=1)
    low, median = ordered[:, 0], ordered[np.arange(len(values)), seen.sum(axis=1) // 2]
    counts = ((values == np.round(values)) | ~seen).all(axis=1)
    least = np.maximum(_LEAST_SHARE * median, counts)
    needed = ((low == 0) | (counts & (low > 0) & (low < _FEW))) & ~is_intermittent(values)
    return np.where(needed, np.maximum(least - low, 0), 0)


def without_effects(values: Floats, effects: Floats, ratios: Bools, unit: Floats) -> Floats:
    """(B, n) what (B, n, 2) effects leave: of the values, or where ``ratios`` their logarithms."""
    logs = np.log(np.where(values > 0, values, np.where(unit > 0, 1e-3 * unit, 1)[:, None]))
    left = np.where(ratios[:, None], logs - effects[..., 1], values - effects[..., 0])
    return np.where(np.isnan(values), np.nan, left)


def departures(left: Floats, ratios: Bools) -> Floats:
    """(B, n) distances from the median of the last five values: as a share where ``ratios``.

    A lasting jump departs only twice, for then the median has followed it.
    """
    if left.shape[1] < 5:
        return np.zeros_like(left)
    order = np.argsort(np.isnan(left), axis=1, kind="stable")
    seen = np.take_along_axis(left, order, axis=1)
    a, b, c, d, e = (seen[:, i : seen.shape[1] - 4 + i] for i in range(5))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    median = np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), e))
    distance = np.nan_to_num(np.abs(seen - np.pad(median, ((0, 0), (4, 0)), mode="edge")))
    distance[ratios] = np.expm1(np.minimum(distance[ratios], 100))
    found = np.empty_like(distance)
    np.put_along_axis(found, order, distance, axis=1)
    return found


def spike_fence(departure: Floats) -> Floats:
    """(B,) the departure beyond which a value is a spike."""
    descending = -np.sort(-departure, axis=1)
    count = (descending > 1e-9 * descending[:, :1]).sum(axis=1)
    ranks = np.minimum(np.c_[count // 10, 2 + count // 100], departure.shape[1] - 1)
    fence = (np.take_along_axis(descending, ranks, axis=1) * [_OVER_USUAL, _OVER_RARE]).max(axis=1)
    return np.where(count >= _FEWEST_DEPARTURES, fence, np.inf)


def ordinary_values(left: Floats, effects: Floats, ratios: Bools, absent: Bools) -> Floats:
    """(B, n) what each point would have been at the level of the last few that are not NaN.

    The ``absent`` points come in long runs, and so need a surer level.
    """
    level = moving_mean(left, _LEVEL_POINTS)
    if absent.any():
        latest = np.maximum((~np.isnan(left)).cumsum(axis=1) - 1, 0)
        surer = np.take_along_axis(moving_mean(packed(left), _STOCK_OUT_POINTS), latest, axis=1)
        level = np.where(absent, surer, level)
    first = np.isnan(level).argmin(axis=1)[:, None]
    level = np.nan_to_num(
        np.take_along_axis(level, np.maximum(last_observed(level), first), axis=1)
    )
    logs = np.where(ratios[:, None], level + effects[..., 1], 0)
    return np.where(ratios[:, None], np.exp(np.minimum(logs, 250)), level + effects[..., 0])
