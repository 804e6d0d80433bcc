"""Intervals for counts and amounts.

A new row is a negative binomial whose log mean is uncertain. Real counts have other shapes too, so
the distribution is recalibrated by where the left-out training rows fell within theirs.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._families.sites import Normal

WIDEST = 4.0
"""The most variance of a log mean that a prediction allows for. Beyond it, the lognormal's mean
comes from a tail that no data has shown."""
LOG_RANGE = 230.0
_TAILS = np.array([0, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4])
RANKS = np.concatenate([_TAILS, [0.5], 1 - _TAILS[::-1]])
"""The cumulative probabilities at which the calibration is kept. They are part of the format."""
_PRIOR_ROWS = 200.0
"""The distribution as it stands is worth this many left-out rows."""
_SHORTFALL = 0.25
"""A last count is left out if less than this share of its probability is needed. Always to round
up would make the 90% intervals of rare events hold 96%."""
_ONE_GAMMA = 0.2
"""Up to this variance, a lognormal is as good as a gamma."""
_ON_NODES = 0.75
"""Beyond it, five nodes carry this share of the variance, and the gamma smooths between them."""
_CONTINUOUS = 1000.0
"""From this mean, a count is as good as a gamma, whose distribution is far cheaper."""


def mean_count(belief: Normal) -> Floats:
    """The mean of exp(η) for a normal η."""
    log = belief.mean + np.minimum(belief.variance, WIDEST) / 2
    return np.exp(np.clip(log, -LOG_RANGE, LOG_RANGE))


@dataclass(frozen=True)
class CountDistribution:
    """Of n rows of one target, in whole multiples of a unit."""

    mean: Floats
    """(n,) in units."""
    variance: Floats
    """(n,) of the log mean."""
    scale: float
    """In units, so at least 1."""
    excess: float
    unit: Floats | float
    whole: bool

    @classmethod
    def of(
        cls, belief: Normal, scale: Floats | float, excess: float, whole: bool
    ) -> "CountDistribution":
        """An amount that is not whole comes in clumps of its ``scale``, which may be each row's."""
        unit, variance = 1.0 if whole else scale, np.minimum(belief.variance, 4 * WIDEST)
        # The median stays where the belief has it, however little of the variance the mean uses.
        mean = mean_count(Normal(belief.mean + variance / 2, 0 * variance)) / unit
        return cls(mean, variance, float(scale) if whole else 1.0, excess, unit, whole)

    def ranks(self, y: Floats, weight: Floats) -> Floats:
        """At each of ``RANKS``, the weight of the rows that fall below it in their distribution.

        A whole number covers a stretch of cumulative probability, and is spread evenly over it.
        """
        rows, k = np.arange(len(y)), np.rint(y / self.unit)
        low, high = self._cdf(rows, k - 1), self._cdf(rows, k)
        below = np.clip((RANKS[:, None] - low) / np.maximum(high - low, 1e-12), 0, 1)
        below[-1] = 1
        return below @ weight

    def interval(
        self, coverage: float, calibration: Floats, ratios: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Bounds (n,) that hold ``coverage`` or a little more, the bounds themselves included.

        Large values that recur lie beyond the distribution, and their ``ratios`` to the mean at
        each of ``RANKS`` then take over.
        """
        rows = np.arange(len(self.mean))
        nominal = np.interp((1 - coverage) / 2, calibration, RANKS)
        lower = self._quantile(np.full(len(rows), nominal))
        under, upto = (
            np.interp(self._cdf(rows, k), RANKS, calibration) for k in (lower - 1, lower)
        )
        # What the lower tail cannot spend goes to the upper, as far as intervals stay nested.
        reach = np.maximum(coverage + under, 1 - upto)
        rank = np.interp(reach, calibration, RANKS)
        upper = self._quantile(rank)
        before, after = self._cdf(rows, upper - 1), self._cdf(rows, upper)
        upper = np.maximum(upper - (rank - before < _SHORTFALL * (after - before)), lower)
        if ratios is not None:
            large = np.ceil(self.mean * np.interp(reach, RANKS, ratios))
            upper = np.where(reach > calibration[-2], np.maximum(upper, large), upper)
        if self.whole:
            return lower, upper
        return np.maximum(lower - 0.5, 0) * self.unit, (upper + 0.5) * self.unit

    def _quantile(self, rank: Floats) -> Floats:
        """(n,) the least count whose cumulative probability reaches ``rank``, by bisection."""
        rank = np.clip(rank, 1e-12, 1 - 1e-12)
        spread = np.sqrt(self.mean * (self.scale + self.mean * self._excess(self.variance)))
        # Cantelli's and Markov's inequalities.
        low = np.floor(self.mean - spread * np.sqrt((1 - rank) / rank)).clip(0) - 1
        high = self.mean + spread * np.sqrt(rank / (1 - rank))
        high = np.ceil(np.minimum(high, self.mean / (1 - rank)))
        while len(
            rows := np.flatnonzero(high - low > np.maximum(1, 1e-3 * np.minimum(spread, high)))
        ):
            middle = np.floor((low[rows] + high[rows]) / 2)
            reached = self._cdf(rows, middle) >= rank[rows]
            stuck = (middle == low[rows]) | (middle == high[rows])  # past the last digit
            high[rows[reached]], low[rows[~reached]] = middle[reached], middle[~reached]
            low[rows[stuck]] = high[rows[stuck]]
        return high

    def _excess(self, variance: Floats) -> Floats:
        return self.excess + (1 + self.excess) * np.expm1(variance)

    def _cdf(self, rows: Ints, k: Floats) -> Floats:
        mean, variance, result = self.mean[rows], self.variance[rows], np.empty(len(rows))
        wide = variance > _ONE_GAMMA
        result[~wide] = self._nbinom(k[~wide], mean[~wide], variance[~wide])
        nodes, weights = np.polynomial.hermite_e.hermegauss(5)
        # A wider gamma would be nearly all zeros.
        smooth = (1 - _ON_NODES) * np.minimum(variance[wide], WIDEST)
        spread = np.sqrt(variance[wide] - smooth)
        means = mean[wide] * np.exp(nodes[:, None] * spread - spread**2 / 2)
        each = self._nbinom(k[wide], means, smooth)
        result[wide] = weights @ each / weights.sum()
        return result

    def _nbinom(self, k: Floats, mean: Floats, variance: Floats) -> Floats:
        # The variance over the mean, less one. The floor stands for the Poisson.
        over = np.maximum(self.scale - 1 + mean * self._excess(variance), 1e-7)
        k, result = np.broadcast_to(k, mean.shape), np.zeros(mean.shape)
        large, small = (k >= 0) & (mean > _CONTINUOUS), (k >= 0) & (mean <= _CONTINUOUS)
        ratio = 1 + over[large]
        result[large] = scipy.special.gammainc(mean[large] / ratio, (k[large] + 0.5) / ratio)
        over = over[small]
        result[small] = scipy.special.betainc(mean[small] / over, k[small] + 1, 1 / (1 + over))
        return result


def calibration_of(ranks: Floats) -> Floats:
    """The real cumulative probability at each of ``RANKS``, from summed ``ranks``."""
    return (ranks + _PRIOR_ROWS * RANKS) / (ranks[-1] + _PRIOR_ROWS)
