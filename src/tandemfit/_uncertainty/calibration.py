"""Interval widths from the sizes of out-of-sample residuals, kept as a histogram that merges."""

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints

N_BINS = 400
_LOG_LOW, _LOG_HIGH = np.log(1e-4), np.log(1e4)
LOG_SIZES = np.linspace(_LOG_LOW, _LOG_HIGH, N_BINS)
_FEWEST_BEYOND = 5
"""A quantile needs this many residuals above it; further out, Student's tail takes over."""


def histogram(
    scores: Floats, count: Floats | None, band: Ints | int = 0, n_bands: int = 1
) -> Floats:
    """(q, N_BINS) counts of standardised residuals (n, q) by the logarithm of their size.

    A residual is shared between its two nearest bins, so that the result moves smoothly with it.
    With a ``band`` (n, q) for each residual, each target has ``n_bands`` rows in turn.
    """
    logs = np.log(np.clip(np.nan_to_num(np.abs(scores)), 1e-4, 1e4))
    position = (logs - _LOG_LOW) * ((N_BINS - 1) / (_LOG_HIGH - _LOG_LOW))
    lower = np.clip(position.astype(np.intp), 0, N_BINS - 2)
    weight = 1.0 if count is None else count[:, None]
    upper_share = (position - lower) * weight
    bins = (lower + N_BINS * (band + n_bands * np.arange(scores.shape[1]))).ravel()
    size = N_BINS * n_bands * scores.shape[1]
    counts = np.bincount(bins, (weight - upper_share).ravel(), size)
    counts += np.bincount(bins + 1, upper_share.ravel(), size)
    return counts.astype(float).reshape(-1, N_BINS)


def multiplier(counts: Floats, coverage: float, dof: float) -> Floats:
    """(q,) how many predicted standard deviations hold the share ``coverage`` of new rows."""

    def student(share: float) -> float:
        return float(scipy.special.stdtrit(max(dof, 2), (1 + share) / 2))

    n = float(counts[0].sum())
    if n < 4 * _FEWEST_BEYOND:
        return np.full(len(counts), student(coverage))
    # A new residual is as likely to take any of the n + 1 ranks.
    seen = min(coverage, (n - _FEWEST_BEYOND) / (n + 1))
    edges = LOG_SIZES + (LOG_SIZES[1] - LOG_SIZES[0]) / 2
    logs = [np.interp(seen * (n + 1) - 0.5, np.cumsum(own), edges) for own in counts]
    return np.exp(logs) * student(coverage) / student(seen)
