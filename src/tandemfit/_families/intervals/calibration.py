"""Quantiles of out-of-sample residuals, from a histogram of their sizes on each side of zero."""

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints

N_BINS = 400
_LOG_LOW, _LOG_HIGH = np.log(1e-4), np.log(1e4)
LOG_SIZES = np.linspace(_LOG_LOW, _LOG_HIGH, N_BINS)
_EDGES = LOG_SIZES + (LOG_SIZES[1] - LOG_SIZES[0]) / 2
_FEWEST_BEYOND = 5
"""A quantile needs this many residuals outside it; further out, Student's tail takes over."""


def histogram(scores: Floats, count: Floats, band: Ints | int = 0, n_bands: int = 1) -> Floats:
    """(n_bands, 2, N_BINS) counts of standardised residuals (n,): below zero, then above.

    A residual is shared between its two nearest bins, so that the result moves smoothly with it.
    """
    logs = np.log(np.fmin(np.fmax(np.abs(scores), 1e-4), 1e4))
    position = (logs - _LOG_LOW) * ((N_BINS - 1) / (_LOG_HIGH - _LOG_LOW))
    lower = np.minimum(position.astype(np.intp), N_BINS - 2)
    upper_share = (position - lower) * count
    bins, size = lower + N_BINS * (2 * band + (scores > 0)), 2 * N_BINS * n_bands
    counts = np.bincount(bins, count - upper_share, size) + np.bincount(bins + 1, upper_share, size)
    return counts.astype(float).reshape(n_bands, 2, N_BINS)


def multipliers(counts: Floats, coverage: float, dof: float) -> Floats:
    """(2,) the standard deviations below and above that hold the share ``coverage`` of new rows.

    ``counts`` is (2, N_BINS), or (1, N_BINS) for both sides together. Each tail gets half.
    """

    def student(share: float) -> float:
        return float(scipy.special.stdtrit(max(dof, 2), (1 + share) / 2))

    n = float(counts.sum())
    if n < 4 * _FEWEST_BEYOND:
        return np.full(2, student(coverage))
    # A new residual is as likely to take any of the n + 1 ranks.
    seen = min(coverage, (n - _FEWEST_BEYOND) / (n + 1))
    beyond = (n + 0.5 - seen * (n + 1)) / len(counts)
    logs = [np.interp(side[-1] - beyond, side, _EDGES) for side in np.cumsum(counts, axis=1)]
    return np.exp([logs[0], logs[-1]]) * student(coverage) / student(seen)
