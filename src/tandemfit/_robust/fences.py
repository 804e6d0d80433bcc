"""How far out a value can lie and still belong with the others.

Skew and heavy tails are ordinary, so no multiple of the spread will do. The tail is extrapolated
instead, by Tukey's g family: the size at normal score z is proportional to (exp(g z) − 1) / g. That
is the normal at g = 0 and the log-normal at g = σ, and two quantiles give g.
"""

import numpy as np

from tandemfit._engine.arrays import Floats

SCORE = 5.5
"""The normal score to which the tail is followed."""
ANY_SKEW, SKEW_OF_LOGS = 10.0, 0.15
"""The largest g. Logarithms have lost their skew, and what few of them show of it is chance."""
_FEW = 100_000
"""Of so many normal values, one passes that score in one table of 250."""
_ONE_AND_TWO = np.array([0.6827, 0.9545])
"""The shares of a normal's sizes below scores of 1 and 2."""
_DOUBT = 20.0
"""The quantiles of few values are rough. Among this many, the fences stand twice as far out."""
_BULK = 0.8001
"""The search starts from this share of the values, so the rest may be corrupt."""


def fences(
    values: Floats, count: Floats, *, doubt: float = _DOUBT, skew: float = ANY_SKEW
) -> Floats:
    """(2,) the furthest that ``values`` (n,), each ``count`` times, lead below and above zero.

    ``skew`` is the largest g.
    """
    if not count.any():
        return np.full(2, np.inf)
    order = np.argsort(np.abs(values))
    values, count = values[order], count[order]
    sizes, running = np.abs(values), np.cumsum(count)
    start = 3 * sizes[np.searchsorted(running, _BULK * running[-1])]
    if not start:
        return np.full(2, np.inf)
    sides = (values < 0) & (count > 0), (values > 0) & (count > 0)
    limits = np.array([_follow(sizes[side], np.cumsum(count[side]), start, skew) for side in sides])
    return limits * (1 + doubt / running[-1])


def middle(values: Floats, count: Floats) -> Floats:
    """(k,) a median of each column of ``values`` (n, k) that is one of its values."""
    if (count == 1).all():
        return np.sort(values, axis=0)[int(np.ceil(0.5001 * len(values))) - 1]
    return np.quantile(values, 0.5001, axis=0, weights=count + 1e-300, method="inverted_cdf")


def by_chance(n: float) -> float:
    """How many times its fence the largest of ``n`` normal values may lie, by luck alone.

    Among millions a few pass the fence, and finding them would cost passes over all the rows.
    """
    return float(np.sqrt(1 + 2 * np.log(max(n / _FEW, 1)) / SCORE**2))


def _follow(sizes: Floats, running: Floats, limit: float, skew: float) -> float:
    """Move the limit outwards, for as long as the ascending ``sizes`` within it lead to more."""
    inside = 0
    while (reached := int(np.searchsorted(sizes, limit, side="right"))) > inside:
        inside = reached
        one, two = sizes[np.searchsorted(running, _ONE_AND_TWO * running[inside - 1])]
        growth = np.clip(np.log(max(two / one - 1, 1)), 1e-6, skew)
        limit = max(limit, one * np.expm1(growth * SCORE) / np.expm1(growth))
    return limit
