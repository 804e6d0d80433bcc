"""Tell real large values from errors: an isolated few outliers are errors, and many are real."""

from collections.abc import Iterator

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.rows import Rows
from tandemfit._robust.fences import fences

_FEWEST, _RAREST = 8, 0.005
"""So many on one side of the fit recur, if they are also this share of the rows. Errors of either
sign lean as clearly to one side in one table of 200."""
_CUTS = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)
_CHANCE = 0.01


def recurring_limits(rows: Rows, error: Floats, cut: Bools) -> Floats:
    """(2, q) how far below and above the fit outliers recur, or 0, given the ``cut`` (n,) rows.

    Those have a tail of their own, and a typing error among them lies beyond it.
    """
    limits = np.zeros((2, error.shape[1]))
    count = np.maximum(np.floor(rows.repeats[cut]), 1)
    for j, (e, y) in enumerate(zip(error[cut].T, rows.y[cut].T, strict=True)):
        net = count @ np.sign(e)
        side = np.sign(e) == np.sign(net)
        if net**2 < _FEWEST * max(count.sum(), 1) or abs(net) < _RAREST * rows.repeats.sum():
            continue
        # One large number in nearly all of them is a code for "missing".
        usual = np.quantile(y[side], 0.5, method="lower")
        if np.mean(y[side] == usual) < 0.9 or abs(usual) < np.median(np.abs(rows.y[:, j])):
            limits[int(net > 0), j] = fences(np.abs(e[side]), count[side])[1]
    return limits


def are_predictable(rows: Rows, large: Bools) -> bool:
    """Whether the ``large`` (n,) rows gather in a task, a level or a stretch of a feature."""
    least, tests = 1.0, 0
    for cell in _partitions(rows):
        n, k = np.bincount(cell), np.bincount(cell, large).astype(np.intp)
        # Exact binomial tails, which hold in cells of one row too.
        tails = scipy.special.bdtr(k, n, large.mean()), scipy.special.bdtrc(k - 1, n, large.mean())
        least, tests = min(least, np.min(tails)), tests + 2 * int(np.count_nonzero(n))
    return bool(least * tests < _CHANCE)


def _partitions(rows: Rows) -> Iterator[Ints]:
    yield rows.task
    yield from () if rows.level is None else rows.level.T + 1
    for x in rows.x.T:
        cuts = np.quantile(x, _CUTS, method="lower")
        yield np.searchsorted(cuts, x, "left") + np.searchsorted(cuts, x, "right")
