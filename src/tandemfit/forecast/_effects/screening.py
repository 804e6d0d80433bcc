"""Values that must not steer a forecast: lone spikes, and the sales of a product that has died.

Both are told from the values before a point alone, so no forecast learns of its own future.
"""

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit.forecast._windows.panel import last_observed, moving_mean

# A spike departs this many times as far as nine in ten values do, and as far as all but the
# hundredth that depart most. So peaks that come regularly are never spikes.
_OVER_USUAL, _OVER_RARE = 10.0, 3.0
_FEWEST_DEPARTURES = 10
_LEVEL_POINTS = 7
# A series has died once its zeros have lasted twice as long as ever before, and for as long as
# seven sales used to take.
_OVER_LONGEST, _SALES_MISSED = 2, 7
_LONGEST_PATIENCE = 2000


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
    packed = np.take_along_axis(left, order, axis=1)
    a, b, c, d, e = (packed[:, i : packed.shape[1] - 4 + i] for i in range(5))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    median = np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), e))
    distance = np.nan_to_num(np.abs(packed - np.pad(median, ((0, 0), (4, 0)), mode="edge")))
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


def ordinary_values(left: Floats, effects: Floats, ratios: Bools) -> Floats:
    """(B, n) what each point would have been at the level of the last few that are not NaN."""
    level = moving_mean(left, _LEVEL_POINTS)
    first = np.isnan(level).argmin(axis=1)[:, None]
    level = np.nan_to_num(
        np.take_along_axis(level, np.maximum(last_observed(level), first), axis=1)
    )
    logs = np.where(ratios[:, None], level + effects[..., 1], 0)
    return np.where(ratios[:, None], np.exp(np.minimum(logs, 250)), level + effects[..., 0])


def zero_runs(values: Floats) -> Floats:
    """(B, n) the zeros since the last other value, up to and including each point."""
    zeros = np.cumsum(values == 0, axis=1, dtype=np.float64)
    return zeros - np.maximum.accumulate(np.where(np.abs(values) > 0, zeros, 0), axis=1)


def lifetime(values: Floats) -> Bools:
    """(B, n) the points from the first value that is not zero to the last."""
    sold = np.abs(values) > 0
    return np.asarray(
        np.logical_or.accumulate(sold, 1) & np.logical_or.accumulate(sold[:, ::-1], 1)[:, ::-1]
    )


def patience(values: Floats, least: float) -> Floats:
    """(B,) the run of zeros after which a series counts as dead."""
    alive = lifetime(values) & ~np.isnan(values)
    longest = zero_runs(np.where(alive, values, np.nan)).max(axis=1)
    wait = alive.sum(axis=1) / np.maximum((np.abs(values) > 0).sum(axis=1), 1)
    needed = np.maximum(_OVER_LONGEST * longest, _SALES_MISSED * wait)
    needed = np.maximum(needed, least)
    # A model keeps that many points of every series.
    return np.where(needed <= _LONGEST_PATIENCE, needed, np.inf)
