"""Counts and other amounts that are never negative: a log link, and a learned variance.

Given its mean μ, a target has the variance scale · μ + excess · μ². The Poisson has 1 and 0. The
first term suits events that come in clumps, and the second a rate that varies from row to row.
Only these two moments are assumed, so the target need not be whole.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.rows import Rows
from tandemfit._families.likelihoods import POISSON_SIZE, Likelihood
from tandemfit._families.outcome import offset_of, with_offset
from tandemfit._families.sites import Normal, Sites

WIDEST = 4.0
"""The most variance of a log mean that a prediction allows for. Beyond it, the lognormal's mean
comes from a tail that no data has shown."""
_LOG_RANGE = 230.0
_FIRST_EXCESS, _MOST_EXCESS = 0.3, 100.0
_FASTEST_FALL, _FASTEST_RISE = 30.0, 4.0
"""Factors on the scale in one step."""


@dataclass(frozen=True)
class Counts:
    """Each field is (q,)."""

    level: Floats
    scale: Floats
    excess: Floats
    least_scale: Floats
    """1 for whole numbers, which are taken to be no steadier than the Poisson."""
    floor: Floats
    """Positive for a target that is always zero, so that its log is finite."""
    learns: bool = True
    most_excess: float = _MOST_EXCESS

    coupled = False

    @classmethod
    def of(cls, rows: Rows, whole: Bools, n_rows: float) -> "Counts":
        """From some or all of ``n_rows`` rows. ``whole`` marks targets of whole numbers."""
        mean = np.average(rows.y, axis=0, weights=rows.count)
        floor = np.where(mean > 0, 0, 0.5 / (n_rows + 1))
        mean = mean + floor
        exposure = np.average(np.exp(offset_of(rows)[:, 0]), weights=rows.count)
        scale, least = np.where(whole, 1, mean / 10), np.where(whole, 1, mean * 1e-9)
        return cls(np.log(mean / exposure), scale, _FIRST_EXCESS * (floor == 0), least, floor)

    def plain(self) -> Self:
        """The Poisson itself."""
        return replace(self, scale=np.ones_like(self.scale), excess=0 * self.excess, learns=False)

    def frozen(self) -> Self:
        return replace(self, learns=False)

    def for_pooling(self, rows: Rows) -> Self:
        mean = np.exp(self.level + offset_of(rows))
        squares = np.average(np.square(rows.y - mean), axis=0, weights=rows.count)
        scale = np.maximum(squares / np.average(mean, axis=0, weights=rows.count), self.least_scale)
        return replace(self, scale=scale, excess=0 * self.excess, most_excess=0.0)

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, float]:
        size = 1 / np.maximum(self.excess, 1 / POISSON_SIZE)
        own = Likelihood.counts(np.maximum(rows.y, self.floor), size[None], self.scale[None])
        return own if rows.offset is None else replace(own, shift=own.shift + offset_of(rows)), 0.0

    def first_doubt(self, rows: Rows, mean: Floats) -> Floats:
        """Counts show roughly where their logs lie, and a guess must reach that far."""
        half = np.maximum(self.scale, self.floor) / 2
        guess = mean_count(with_offset(Normal(mean, 0 * mean), rows))
        gaps = np.square(np.log((rows.y + half) / (guess + half)))
        return np.maximum(np.average(gaps, axis=0, weights=rows.count), 1.0)

    def predicted(self, rows: Rows, belief: Normal) -> Floats:
        return mean_count(with_offset(belief, rows))

    def actual(self, y: Floats) -> Floats:
        return y

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        return deviance(actual, predicted)

    def evidence(self, rows: Rows, left_out: Normal, sites: Sites) -> Floats:
        """(5, q) the two scores, and the three entries of their information.

        A working row has the noise variance scale / μ + excess. Where that is right, the square of
        its left-out residual's pull equals its curvature on average.
        """
        curvature = sites.precision / (1 + sites.precision * left_out.variance)
        surprise = np.square(curvature * (sites.response - left_out.mean)) - curvature
        rarity = np.exp(-np.clip(left_out.mean + offset_of(rows), -_LOG_RANGE, _LOG_RANGE))
        rarity *= self.scale
        # The square of a small count is heavy-tailed, so it weighs less than a normal one's would.
        weight = (1 if rows.count is None else rows.count[:, None]) / (1 + rarity / 2)
        expected = 1 / (left_out.variance + rarity + self.excess)
        first, second = rarity * expected, expected
        terms = rarity * surprise, surprise, first * first, first * second, second * second
        return np.stack([(weight * term).sum(axis=0) for term in terms])

    def stepped(self, evidence: Floats) -> Self:
        """One step of Fisher scoring, in the scale's ratio to its present value and the excess."""
        scale, excess = self.scale.copy(), self.excess.copy()
        for target in np.flatnonzero(self.floor == 0):
            low = max(self.least_scale[target] / scale[target], 1 / _FASTEST_FALL) - 1
            bounds = np.array(
                [[low, -excess[target]], [_FASTEST_RISE - 1, self.most_excess - excess[target]]]
            )
            step = _newton_in_box(evidence[:2, target], evidence[[[2, 3], [3, 4]], target], bounds)
            scale[target] *= 1 + step[0]
            excess[target] += step[1]
        return replace(self, scale=np.maximum(scale, self.least_scale), excess=excess.clip(0))


def mean_count(belief: Normal) -> Floats:
    """The mean of exp(η) for a normal η."""
    log = belief.mean + np.minimum(belief.variance, WIDEST) / 2
    return np.exp(np.clip(log, -_LOG_RANGE, _LOG_RANGE))


def deviance(y: Floats, mean: Floats) -> Floats:
    """The Poisson deviance of each prediction."""
    gap = (y - mean) / mean
    # log1p keeps the digits of a near miss, and log those of a wide one.
    log = np.log(y / mean, out=np.zeros_like(gap), where=y > 0)
    np.log1p(gap, out=log, where=np.abs(gap) < 0.5)
    return np.maximum(2 * (y * log - (y - mean)), 0)


def _newton_in_box(score: Floats, information: Floats, bounds: Floats) -> Floats:
    """The s (2,) within ``bounds`` (2, 2) that maximises scoreᵀs − sᵀ information s / 2.

    Where all means are alike the two terms cannot be told apart, and a ridge keeps the step short.
    """
    (a, b), (_, c) = information * (1 + 0.02 * np.eye(2)) + 1e-150 * np.eye(2)
    inside = np.array([c * score[0] - b * score[1], a * score[1] - b * score[0]]) / (a * c - b * b)
    steps = [inside, *([(score[0] - b * second) / a, second] for second in bounds[:, 1])]
    steps += [[first, (score[1] - b * first) / c] for first in bounds[:, 0]]
    tried = np.clip(steps, *bounds)
    gain = tried @ score - np.einsum("si,ij,sj->s", tried, [[a, b], [b, c]], tried) / 2
    return tried[gain.argmax()]
