"""Tell real large values from errors: an isolated few outliers are errors, and many are real."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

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


class Cut(NamedTuple):
    """The m rows that lost their weight for their targets."""

    error: Floats
    """(m, q)"""
    y: Floats
    repeats: Floats
    """(m,)"""


def recurring_side(cuts: Sequence[Cut], n_rows: float, usual_size: Floats) -> Floats:
    """(q,) 1 where outliers recur above the fit, −1 below, and else 0."""
    error, y, count = map(np.concatenate, zip(*cuts, strict=True))
    net = count @ np.sign(error)
    recur = (net**2 >= _FEWEST * max(count.sum(), 1)) & (np.abs(net) >= _RAREST * n_rows)
    for j in np.flatnonzero(recur):
        # One large number in nearly all of them is a code for "missing".
        values = y[error[:, j] * net[j] > 0, j]
        usual = np.quantile(values, 0.5, method="lower")
        recur[j] = np.mean(values == usual) < 0.9 or abs(usual) < usual_size[j]
    return np.asarray(np.sign(net) * recur)


def recurring_limits(cut: Cut, side: Floats) -> Floats:
    """(2, q) how far below and above the fit outliers are real, or 0.

    Those have a tail of their own, and a typing error among them lies beyond it.
    """
    limits = np.zeros((2, len(side)))
    for j, error in enumerate(cut.error.T):
        if (own := error * side[j] > 0).any():
            limits[int(side[j] > 0), j] = fences(np.abs(error[own]), cut.repeats[own])[1]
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
