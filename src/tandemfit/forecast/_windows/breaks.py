"""Lasting steps in a series' level, told from the values up to each point alone.

At every point, the last k values are set against those before them by a two-sample t statistic,
for several k. A ramp scores low, since it adds to the variance within the two samples.
"""

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.compiled import CodeMatrix, Matrix, Out, Vector, kernel
from tandemfit.forecast._windows.panel import observed_mean

# In spans: a span is one step, or a day of shorter ones.
_FEWEST, _LASTING, _MOST, _BEFORE = 3, 5, 14, 21
MEMORY = _MOST + _BEFORE
# A step has a clear score; or the least one, if it has lasted and its series never scored as high
# before. It also scores this many times what three in four points of its series do.
_LEAST_SCORE, _CLEAR_SCORE, _OVER_USUAL = 5.0, 8.0, 3.5
_MOST_STEPS, _STEPS_A_YEAR = 3, 0.75


@kernel
def _scan(
    values: Matrix,
    noise: Vector,
    fence: Vector,
    span: int,
    scores: Out[Matrix],
    starts: Out[CodeMatrix],
) -> None:
    """For each of (B, n) points, its highest score, and the column where its level began."""
    width = values.shape[1]
    sums, squares, column = np.zeros(width + 1), np.zeros(width + 1), np.zeros(width, np.intp)
    for b in range(len(values)):
        n, begin = 0, 0
        for t in range(width):
            if not np.isnan(values[b, t]):
                column[n] = t
                x = values[b, t] - values[b, column[0]]
                sums[n + 1], squares[n + 1] = sums[n] + x, squares[n] + x * x
                n += 1
                best, at = 0.0, 0
                for k in range(_FEWEST * span, _MOST * span + 1, max(span // 4, 1)):
                    cut = n - k
                    m = min(cut - begin, _BEFORE * span)
                    if m < _FEWEST * span:
                        break
                    new, old = (sums[n] - sums[cut]) / k, (sums[cut] - sums[cut - m]) / m
                    within = squares[n] - squares[cut - m] - k * new * new - m * old * old
                    variance = max(within / (k + m - 2), noise[b] ** 2)
                    score = (new - old) ** 2 / (variance * (1 / k + 1 / m))
                    if score > best:
                        # Its first span and its last two must each lie nearer to the new level.
                        holds = True
                        for first in (cut, n - 2 * span, n - span):
                            own = (sums[first + span] - sums[first]) / span
                            holds = holds and abs(own - new) < abs(own - old)
                        if holds:
                            best, at = score, cut
                scores[b, t] = np.sqrt(best)
                lasted = n - at >= _LASTING * span
                if scores[b, t] > fence[b] and (lasted or scores[b, t] > _CLEAR_SCORE):
                    begin = at
            starts[b, t] = column[begin] if begin else 0


def _scanned(values: Floats, noise: Floats, fence: Floats, span: int) -> tuple[Floats, Ints]:
    scores, starts = np.zeros(values.shape), np.zeros(values.shape, np.intp)
    _scan(values, noise, fence, span, scores, starts)
    return scores, starts


def step_fence(values: Floats, span: int, year: float) -> tuple[Floats, Floats]:
    """(B,) the standard deviation of each series' noise, and the score that makes a step.

    Steps that come several times a ``year`` are the series' nature, and no score makes one.
    """
    noise = observed_mean(np.abs(np.diff(values))) * np.sqrt(np.pi) / 2
    scores, _ = _scanned(values, noise, np.full(len(values), np.inf), span)
    rank = (~np.isnan(values)).sum(axis=1, keepdims=True) // 4
    usual = np.take_along_axis(-np.sort(-scores, axis=1), rank, axis=1)[:, 0]
    # Within days, a warm spell or a repair holds the level for a while and then lets it go.
    over = _OVER_USUAL * (2 if span > 1 else 1)
    age = np.cumsum(~np.isnan(values[:, ::-1]), axis=1)[:, ::-1]
    record = scores.max(axis=1, where=age > _MOST * span, initial=0)
    least = record.clip(_LEAST_SCORE, _CLEAR_SCORE)
    fence = np.where(noise > 0, np.maximum(over * usual, least), np.inf)
    stepping = scores.max(axis=1) > fence
    starts = level_starts(values[stepping], noise[stepping], fence[stepping], span)
    years = (~np.isnan(values[stepping])).sum(axis=1) / year
    often = (np.diff(starts) > 0).sum(axis=1) > np.maximum(_MOST_STEPS, _STEPS_A_YEAR * years)
    fence[np.flatnonzero(stepping)[often]] = np.inf
    return noise, fence


def level_starts(values: Floats, noise: Floats, fence: Floats, span: int) -> Ints:
    """(B, n) the column at which the level of each point began, as far as was known then."""
    if np.isinf(fence).all():
        return np.zeros(values.shape, np.intp)
    return _scanned(values, noise, fence, span)[1]
