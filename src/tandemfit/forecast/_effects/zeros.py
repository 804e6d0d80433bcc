"""Runs of zeros that are not demand: before a launch, during a stock-out, and after a death."""

import numpy as np
from scipy.special import betaln

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit.forecast._windows.panel import observed_mean

# A series has died once its zeros have lasted twice as long as ever before, and for as long as
# seven sales used to take.
_OVER_LONGEST, _SALES_MISSED = 2, 7
_LONGEST_PATIENCE = 2000
_CHANCE = 1e-3
"""A run of zeros is no accident if a whole series would hold one less often than this."""
_SALES_A_STOCK_OUT = 30
"""Where long runs come more often than this, as nights do, they are the series' nature."""
_DENSE = 4.0
"""Sales that lie this many of their usual changes above zero never are zero by chance."""


def zero_runs(values: Floats) -> Floats:
    """(B, n) the zeros since the last other value, up to and including each point."""
    zeros = np.cumsum(values == 0, axis=1, dtype=np.float64)
    return zeros - np.maximum.accumulate(np.where(np.abs(values) > 0, zeros, 0), axis=1)


def run_lengths(values: Floats) -> Floats:
    """(B, n) for each zero the length of its whole run, and 0 for other points."""
    return (values == 0) * (zero_runs(values) + zero_runs(values[:, ::-1])[:, ::-1] - 1)


def lifetime(values: Floats) -> Bools:
    """(B, n) the points from the first value that is not zero to the last."""
    sold = np.abs(values) > 0
    return np.asarray(
        np.logical_or.accumulate(sold, 1) & np.logical_or.accumulate(sold[:, ::-1], 1)[:, ::-1]
    )


def patience(values: Floats, least: float) -> Floats:
    """(B,) the run of zeros after which a series counts as dead.

    It is at least twice the ``least`` stock-out that is in doubt, and four times for a series that
    has come back before.
    """
    alive = lifetime(values) & ~np.isnan(values)
    longest = zero_runs(np.where(alive, values, np.nan)).max(axis=1)
    wait = alive.sum(axis=1) / np.maximum((np.abs(values) > 0).sum(axis=1), 1)
    needed = np.maximum(_OVER_LONGEST * longest, _SALES_MISSED * wait)
    needed = np.maximum(needed, least * np.where(longest > 0, 4, 2))
    # A model keeps that many points of every series.
    return np.where(needed <= _LONGEST_PATIENCE, needed, np.inf)


def shortest_stock_out(values: Floats, year: int) -> Floats:
    """(B,) the shortest run of zeros that chance does not explain; infinite if none is a stock-out.

    The chance of a zero is that of one after a sale, which long runs do not raise. Runs that come
    back after a ``year`` of steps are a season.
    """
    sold, runs = values > 0, zero_runs(values)
    sales, begun = sold.sum(axis=1), (runs == 1) & (values == 0)
    chance = np.minimum((begun.sum(axis=1) + 1) / (sales + 2), 0.99)
    least = np.ceil(np.log(_CHANCE / (sales + 1)) / np.log(chance))
    amounts = np.where(sold, values, np.nan)
    dense = observed_mean(amounts) > _DENSE * observed_mean(np.abs(np.diff(amounts)))
    least = np.where(dense & (_SALES_A_STOCK_OUT * chance < 1), 1, least)
    long = run_lengths(values) >= least[:, None]
    natural = _SALES_A_STOCK_OUT * ((long & begun).sum(axis=1) - 1) > sales
    twice = ~np.isnan(values[:, year:] + values[:, :-year])
    now, then = long[:, year:] & twice, long[:, :-year] & twice
    seasonal = 2 * (now & then).sum(axis=1) > (now | then).sum(axis=1)
    return np.where(natural | seasonal | (values < 0).any(axis=1), np.inf, least)


def launches(values: Floats) -> Ints:
    """(B,) how many zeros come before each series' launch; 0 where chance explains them.

    The share of zeros has a beta posterior from the later points. Large sales count as further
    evidence against zeros, so that one week at 100 makes a launch, and one sale of 1 does not.
    """
    sold = values > 0
    first = sold.argmax(axis=1)
    later = np.where(np.arange(values.shape[1]) >= first[:, None], values, np.nan)
    size = np.log(np.maximum(observed_mean(np.where(sold, values, np.nan)), 1))
    zeros, sales = (later == 0).sum(axis=1) + 0.5, sold.sum(axis=1) + size + 1e-9
    surprise = betaln(zeros, sales) - betaln(zeros + first, sales)
    unlike = first > zero_runs(later).max(axis=1)
    return np.where(unlike & (surprise > -np.log(_CHANCE)) & ~(values < 0).any(axis=1), first, 0)
