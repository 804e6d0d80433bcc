"""Changes of level that came once, and so must not be learned as the season of a year.

A series is cut into stretches of constant level. A jump between two is seasonal if other years
have it too. Where no other year was seen, it is seasonal if it is gradual or soon undone.
"""

from collections.abc import Iterator

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.compiled import CodeMatrix, Matrix, Out, Vector, kernel
from tandemfit.forecast._windows.panel import interpolate, last_observed, observed_mean

_PENALTY = 6.0
"""Of a jump, in variances of the noise, times the logarithm of the series' length."""
_RECURS = 1 / 3
"""Another year has a jump if it has this share of it."""
# As shares of a year: what is compared on each side of a jump, how far a season may move, and how
# long a peak and a dip may last to pass for a season when they were seen once.
_SIDE, _DRIFT, _PEAK, _DIP = 1 / 8, 1 / 24, 1 / 3, 1 / 16


@kernel
def _partition(values: Matrix, penalty: Vector, previous: Out[CodeMatrix]) -> None:
    """Optimal partitioning: where the last stretch of each ``values[b, :end]`` begins."""
    width = values.shape[1]
    sums, cost = np.zeros(width + 1), np.zeros(width + 1)
    for b in range(len(values)):
        for end in range(1, width + 1):
            sums[end] = sums[end - 1] + values[b, end - 1] - values[b, 0]
            cost[end] = np.inf
            for first in range(end):
                trial = cost[first] - (sums[end] - sums[first]) ** 2 / (end - first)
                if trial + penalty[b] < cost[end]:
                    cost[end], previous[b, end] = trial + penalty[b], first


def one_off_jumps(values: Floats, year: float, block: int) -> Bools:
    """(B, n) the points that lie in the ``block`` of steps that follows a one-off jump.

    The values are averaged over each block, and a ``year`` is in steps.
    """
    batch, width = values.shape
    padded = np.pad(values, ((0, 0), (0, -width % block)), constant_values=np.nan)
    blocks = padded.reshape(batch, -1, block)
    means = np.where(np.isnan(blocks).all(axis=2), np.nan, observed_mean(blocks, 2))
    noise = observed_mean(np.abs(np.diff(means))) * np.sqrt(np.pi) / 2
    count = np.maximum((~np.isnan(means)).sum(axis=1), 2)
    penalty = np.where(noise > 0, _PENALTY * noise**2 * np.log(count), 1e300)
    carried = np.take_along_axis(means, last_observed(means), axis=1)
    filled, previous = interpolate(carried), np.zeros((batch, means.shape[1] + 1), np.intp)
    _partition(filled, penalty, previous)
    jumps = np.zeros(means.shape, dtype=bool)
    ends = last_observed(means)[:, -1] + 1
    for row in np.flatnonzero(previous[np.arange(batch), ends]):
        edges = [ends[row]]
        while edges[-1]:
            edges.append(previous[row, edges[-1]])
        own = means[row, : ends[row]], filled[row, : ends[row]]
        jumps[row, [*_one_offs(*own, np.array(edges[::-1]), year / block)]] = True
    return np.repeat(jumps, block, axis=1)[:, :width]


def _one_offs(means: Floats, filled: Floats, edges: Ints, year: float) -> Iterator[int]:
    """Those of the inner ``edges`` whose jumps are not seasonal."""
    sums = np.r_[0, np.nancumsum(means)]
    counts = np.r_[0, np.cumsum(~np.isnan(means))]

    def mean(first: Ints, end: Ints) -> Floats:
        first, end = first.clip(0, len(means)), end.clip(0, len(means))
        count = counts[end] - counts[first]
        return np.asarray((sums[end] - sums[first]) / np.where(count, count, np.nan))

    side, drift = max(round(_SIDE * year), 1), int(_DRIFT * year)
    years = np.arange(1, len(means) / year + 1)
    moves = np.round(np.r_[0, years, -years] * year).astype(np.intp)
    moves = moves[:, None] + np.arange(-drift, drift + 1)
    for before, at, after in zip(edges, edges[1:], edges[2:], strict=False):
        places = at + moves
        jumps = mean(places, places + min(after - at, side))
        jumps -= mean(places - min(at - before, side), places)
        size, others = jumps[0, drift], jumps[1:][~np.isnan(jumps[1:, drift])]
        if not abs(size) > 0:
            continue
        if len(others):
            if np.mean(np.nanmax(others / size, axis=1) > _RECURS) < 0.5:
                yield at
        elif _is_lasting_step(filled, at, size, year):
            yield at


def _is_lasting_step(values: Floats, at: int, size: float, year: float) -> bool:
    """Whether a jump is abrupt, and is neither end of a brief peak or dip."""
    near = values[max(at - 2, 0) : at + 2]
    if np.ptp(near) < np.ptp(values) / 3:
        return False
    ahead, back = (round(s * year) for s in ((_PEAK, _DIP) if size > 0 else (_DIP, _PEAK)))
    side = np.sign(size) * (values - near.mean())
    return bool((side[at + 1 : at + ahead + 1] > 0).all() and (side[: at - 1][-back:] < 0).all())
