"""Who leads whom: each series' likeliest leader, in time linear in the number of series."""

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc

from tandemfit._engine.arrays import Floats, Ints

_TRIALS, _FEWEST_TRIED = 2**13, 32
"""The pairs of a leader and a lag that are tried on a series, and the fewest leaders."""
_COMPONENTS, _COMPONENT_TIMES = 8, 1024
_FALSE_DISCOVERIES = 0.01
_FADING = 0.75
"""A lead may be spread over several lags, so their sums with these fading weights are tried too."""
_CLIP = 1.5
"""In standard deviations. Large values swell the denominator of z², which hides a short lead."""


def shortlist(surprises: Floats, known: Floats, lags: int, horizon: int) -> Ints:
    """The series that may lead: all, or among many those that best lead the principal components.

    ``surprises`` (T, n) are the series', and ``known`` the same with NaN for those held out.
    """
    most = max(_TRIALS // lags, _FEWEST_TRIED)
    if len(surprises) <= most:
        return np.arange(len(surprises))
    times = slice(-max(_COMPONENT_TIMES, 2 * lags), None)
    recent = _tamed(known[:, times])
    width = recent.shape[1]
    _, components = eigh(
        recent.T @ recent, subset_by_index=[max(width - _COMPONENTS, 0), width - 1]
    )
    worth, _, _ = _leads(components.T * width**0.5, surprises[:, times], lags, horizon, 0.0)
    return np.sort(np.argsort(-worth.max(axis=0), kind="stable")[:most])


def best_leaders(
    left: Floats, follower: Ints, surprises: Floats, tried: Ints, lags: int, horizon: int
) -> tuple[Ints, Ints, Ints]:
    """The followers whose (F, n) ``left`` a series clearly leads, that series, and its last lag."""
    trials, rows = 2 * len(tried) * lags, np.arange(len(follower))
    worth, peak, last = _leads(left, surprises[tried], lags, horizon, 2 * np.log(trials))
    worth[follower[:, None] == tried] = -1
    best = worth.argmax(axis=1)
    # Bonferroni's correction for a follower's trials, then Benjamini and Hochberg's for followers.
    chance = np.where(worth[rows, best] > 0, trials * chdtrc(1, peak[rows, best]), 1)
    order = np.argsort(chance)
    passed = chance[order] <= _FALSE_DISCOVERIES * (rows + 1) / len(rows)
    clear = np.sort(order[: np.max((rows + 1) * passed, initial=0)])
    return follower[clear], tried[best[clear]], last[clear, best[clear]]


def _leads(
    targets: Floats, sources: Floats, lags: int, horizon: int, threshold: float
) -> tuple[Floats, Floats, Ints]:
    """(F, S) for each target and source, of the lags past the threshold: worth, top z², the last.

    z² = (Σ yx)² / Σ y²x² allows for gaps, and for times at which both are restless: one coincidence
    gives at most 1. A lag of k serves k steps, so it is worth its z² over the threshold k times.
    """
    y, x = _tamed(targets), _tamed(sources)
    y_squares, x_squares = y * y, x * x
    (worth, peak), last = np.zeros((2, len(y), len(x))), np.zeros((len(y), len(x)), np.intp)
    sums = np.zeros((2, *worth.shape), np.float32)
    for lag in range(1, min(lags + 1, y.shape[1])):
        products, squares = y[:, lag:] @ x[:, :-lag].T, y_squares[:, lag:] @ x_squares[:, :-lag].T
        squares += 1e-6
        sums[0], sums[1] = _FADING * sums[0] + products, _FADING**2 * sums[1] + squares
        scores = np.maximum(products**2 / squares, sums[0] ** 2 / sums[1])
        clear = np.nonzero(scores > threshold)
        worth[clear] = np.maximum(worth[clear], (scores[clear] - threshold) * min(lag, horizon))
        peak[clear], last[clear] = np.maximum(peak[clear], scores[clear]), lag
    return worth, peak, last


def _tamed(surprises: Floats) -> Floats:
    return np.nan_to_num(np.clip(surprises, -_CLIP, _CLIP).astype(np.float32), copy=False)
