"""Forecast intervals from out-of-sample errors.

An error is modelled as  volatility(series, origin) × growth(series, step) × ε,  with one
distribution of |ε| for all. Volatility is read from the values before the origin, so it exists for
series that were never fitted; growth and ε are measured on validation forecasts. Both measurements
are sums over series.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import stdtr

from tandemfit._engine.arrays import Floats, Ints
from tandemfit.forecast._windows.panel import last_observed, moving_sum, staleness

EDGES = np.geomspace(1e-3, 1e3, 601)
"""Upper edges of the bins of |ε|."""

# With little to measure, the bands lean on a random walk with Student's errors. These say how many
# independent errors that prior is worth, and how many horizons earn a series its own growth.
_PRIOR_ERRORS = 2.0
_PRIOR_FREEDOM = 3
_OWN_HORIZONS = 4.0
# One error after a flat stretch can be any multiple of the volatility. It must not set the mean.
_LARGEST_ERROR = 20.0


@dataclass(frozen=True)
class Bands:
    """Half-widths of intervals, in units of a series' volatility."""

    growth: Floats
    """(T + 1, H); the last row is the population's, for series that were not fitted."""
    cumulative: Floats
    """The share of |ε| up to each of ``EDGES``."""
    memory: int
    """The points that volatility looks back on."""

    def half_widths(self, values: Floats, task: Ints, origins: Ints, levels: Floats) -> Floats:
        """(levels, B, m, H) for (B, n) values, (B, m) origins and levels in percent."""
        horizon = self.growth.shape[1]
        # After a gap at the end of the history, step h is that much further from any data.
        steps = np.arange(horizon) + staleness(values, origins)[..., None]
        growth = self.growth[task[:, None, None], np.minimum(steps, horizon - 1)]
        growth = growth * np.sqrt(np.maximum((steps + 1) / horizon, 1))
        size = volatility(values, origins, self.memory)[..., None] * growth
        return np.asarray(np.multiply.outer(np.interp(levels / 100, self.cumulative, EDGES), size))


def volatility(values: Floats, origins: Ints, memory: int) -> Floats:
    """(B, m) mean absolute change before each origin, weighing the latest most."""
    carried = np.take_along_axis(values, last_observed(values), axis=1)
    change = np.abs(values - np.c_[np.full(len(values), np.nan), carried[:, :-1]])
    seen = (~np.isnan(change)).astype(np.float64)

    def before_origin(array: Floats) -> Floats:
        weighted = moving_sum(array, memory) + 4 * moving_sum(array, memory // 4)
        return np.take_along_axis(weighted, origins - 1, axis=1)

    total, count = before_origin(change), before_origin(seen)
    # A mean of few changes is itself uncertain, and a single point says nothing but its size.
    measured = total / np.maximum(count, 1) * (1 + 5 / np.maximum(count, 1))
    alone = np.abs(np.take_along_axis(carried, origins - 1, axis=1)) / 4
    return np.where(count > 0, measured, alone)


def relative_errors(errors: Floats, values: Floats, origins: Ints, memory: int) -> Floats:
    """(B, m, H) absolute errors in units of volatility; NaN where either is lacking."""
    unit = volatility(values, origins, memory)[..., None]
    return (np.abs(errors) / np.where(unit > 0, unit, np.nan)).astype(np.float32)


def error_sums(relative: Floats) -> Floats:
    """(2, B, H) sums and counts of the relative errors over the origins."""
    cap = _LARGEST_ERROR * np.sqrt(np.arange(1, relative.shape[2] + 1))
    return np.stack([np.nansum(np.minimum(relative, cap), 1), (~np.isnan(relative)).sum(1)])


def pooled_growth(total: Floats, count: Floats) -> Floats:
    """(H,) mean relative error by step, made non-decreasing, from sums over all series."""
    walk = np.sqrt(np.arange(1, len(total) + 1))
    # The prior has the shape of a random walk, at the size that the measured steps have.
    size = (total.sum() + _PRIOR_ERRORS) / (count @ walk + _PRIOR_ERRORS)
    weight = count + _PRIOR_ERRORS
    return isotonic_regression((total + _PRIOR_ERRORS * size * walk) / weight, weights=weight).x


def own_growth(relative: Floats, pooled: Floats, held_out: Ints) -> Floats:
    """(B, H) growth per series: its own as far as its (B,) held-out points can show it."""
    total, count = error_sums(relative)
    evidence = np.minimum(np.maximum(held_out / len(pooled) - 1, 0)[:, None], count)
    trust = evidence / (evidence + _OWN_HORIZONS)
    growth = trust * total / np.maximum(count, 1) + (1 - trust) * pooled
    return np.maximum.accumulate(growth, axis=1).astype(np.float32)


def error_histogram(relative: Floats, growth: Floats) -> Floats:
    """Counts of |ε| in the bins that end at ``EDGES``."""
    size = relative / growth[:, None]
    size = np.maximum(size[~np.isnan(size)], EDGES[0])
    bins = np.ceil(np.log(size / EDGES[0]) / np.log(EDGES[1] / EDGES[0]))
    index = np.clip(bins, 0, len(EDGES) - 1).astype(np.intp)
    return np.bincount(index, minlength=len(EDGES)).astype(np.float64)


def cumulative_share(histogram: Floats, held_out: float, horizon: int) -> Floats:
    """The distribution of |ε|, mixed with the prior by how few independent errors there were."""
    independent = min(histogram.sum(), held_out / np.sqrt(horizon))
    measured = histogram.cumsum() / max(histogram.sum(), 1)
    prior = 2 * stdtr(_PRIOR_FREEDOM, EDGES / 1.5) - 1
    return (independent * measured + _PRIOR_ERRORS * prior) / (independent + _PRIOR_ERRORS)
