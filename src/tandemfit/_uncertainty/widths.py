"""Intervals that widen where the errors are larger: for cheap houses, say, or for dear ones.

Out-of-sample residuals are counted in a few bands of the prediction. Where the bands clearly
differ, each gets a factor on the noise, and one distribution serves all after that.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats
from tandemfit._engine.statistics import Statistics
from tandemfit._uncertainty.calibration import LOG_SIZES, histogram

_KNOTS = np.linspace(-1.5, 1.5, 5)
N_BANDS = len(_KNOTS)
_CHANCE = float(scipy.special.chdtri(N_BANDS - 1, 0.001))
_LARGEST = 4.0
"""A wild residual counts as this many standard deviations."""


def band_centres(statistics: Statistics) -> Floats:
    """(q, N_BANDS) predictions across the targets' range, placed by the median task."""
    d, present = statistics.n_features, statistics.weight > 0
    mean = statistics.mean[present, d:]
    within = statistics.scatter()[present, d:] / statistics.weight[present, None]
    middle = np.median(mean, axis=0)
    # The median of a squared normal is 0.455 of its mean.
    variance = np.median(within, axis=0) + np.median(np.square(mean - middle), axis=0) / 0.455
    return middle[:, None] + np.sqrt(variance)[:, None] * _KNOTS


def banded_histogram(
    scores: Floats, count: Floats | None, prediction: Floats, centres: Floats
) -> Floats:
    """(q, N_BANDS, bins) the ``histogram`` of the rows whose prediction is nearest each centre."""
    band = np.zeros(scores.shape, np.intp)
    for border in (centres[:, 1:] + centres[:, :-1]).T / 2:
        band += prediction > border
    return histogram(scores, count, band, N_BANDS).reshape(len(centres), N_BANDS, -1)


@dataclass(frozen=True)
class Widths:
    """Factors on the noise's standard deviation, at some predictions; (q, N_BANDS) each."""

    centres: Floats
    factors: Floats

    @classmethod
    def of(cls, centres: Floats, counts: Floats) -> "Widths":
        """From a ``banded_histogram``, by the mean size of each band's residuals."""
        factors, size = np.ones(centres.shape), np.minimum(np.exp(LOG_SIZES), _LARGEST)
        for result, own in zip(factors, counts, strict=True):
            rows, total = own.sum(axis=1), own.sum()
            if not total:
                continue
            mean = own.sum(axis=0) @ size / total
            spread = max(own.sum(axis=0) @ np.square(size / mean - 1) / total, 0.1)
            gap = (own @ size / mean - rows) / np.maximum(rows, 1e-300)
            # Only what exceeds chance counts, so alike bands get exactly 1.
            between = max(rows @ gap**2 - _CHANCE * spread, 0) / total
            result += gap * rows * between / (rows * between + spread)
        return cls(centres, np.maximum(factors, 1 / _LARGEST))

    def at(self, prediction: Floats) -> Floats:
        """(n, q) for predictions (n, q). Beyond the outer centres, the factor stays."""
        each = zip(prediction.T, self.centres, self.factors, strict=True)
        return np.column_stack([np.interp(*own) for own in each])

    def levelled(self, counts: Floats) -> Floats:
        """(q, bins) the histogram of all the residuals, each divided by its band's factor."""
        result = np.zeros((len(counts), len(LOG_SIZES)))
        for target, band in np.ndindex(self.factors.shape):
            running = np.cumsum(counts[target, band])
            moved = np.interp(LOG_SIZES + np.log(self.factors[target, band]), LOG_SIZES, running)
            result[target] += np.diff(moved[:-1], prepend=0, append=running[-1])
        return result
