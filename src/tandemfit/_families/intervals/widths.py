"""Intervals that follow the errors: wider for dear houses, say, and longer on the skewed side.

Out-of-sample residuals are counted in a few bands of the prediction. Where the bands clearly
differ in size, each gets a factor on the noise. A band then takes its quantiles from all the bands
that have its shape, and from both sides of zero unless they clearly differ too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._families.intervals.calibration import LOG_SIZES, N_BINS, histogram, multipliers

N_BANDS = 5
_BANDS_DIFFER = 18.467
"""The χ² with N_BANDS − 1 degrees of freedom that chance exceeds once in a thousand."""
_SHAPES_DIFFER = 1.63
"""The Kolmogorov–Smirnov distance that chance exceeds once in a hundred."""
_SIDES_DIFFER = 2.8
"""The same for the furthest point of a random walk, in units of the root of its steps."""
_LARGEST = 4.0
"""An outlier counts as this many standard deviations."""


class Scored(NamedTuple):
    """Rows that a fit did not see."""

    scores: Floats
    """(n, q) target less prediction, in predicted standard deviations."""
    prediction: Floats
    """(n, q)"""
    repeats: Floats
    """(n,)"""


@dataclass(frozen=True)
class Widths:
    centres: Floats
    """(q, N_BANDS) ascending predictions."""
    factors: Floats
    """(q, N_BANDS) on the noise's standard deviation."""
    counts: Floats
    """(q, bands, sides, N_BINS) of the scores over those factors. Where the bands or the two sides
    are alike, that axis has length 1."""

    @classmethod
    def normal(cls, middle: Floats, variance: Floats) -> "Widths":
        """For want of rows: normal noise, and bands across the range of the targets (q,)."""
        centres = middle[:, None] + np.sqrt(variance)[:, None] * np.linspace(-1.5, 1.5, N_BANDS)
        return cls(centres, np.ones_like(centres), np.zeros((len(centres), 1, 1, N_BINS)))

    @classmethod
    def of(cls, scored: Scored) -> "Widths":
        """From at least one row."""
        each = zip(scored.scores.T, scored.prediction.T, strict=True)
        fits = [_calibrate(scores, prediction, scored.repeats) for scores, prediction in each]
        centres, factors, counts = map(np.stack, zip(*fits, strict=True))
        if (counts == counts[:, :1]).all():
            counts = counts[:, :1]
        if (counts[:, :, 0] == counts[:, :, 1]).all():
            counts = 2 * counts[:, :, :1]
        return cls(centres, factors, np.ascontiguousarray(counts))

    def without_shape(self) -> "Widths":
        return Widths(self.centres, np.ones_like(self.factors), 0 * self.counts[:, :1, :1])

    def at(self, prediction: Floats) -> Floats:
        """(n, q) the factors for predictions (n, q). Beyond the outer centres, they stay."""
        each = zip(prediction.T, self.centres, self.factors, strict=True)
        return np.column_stack([np.interp(*own) for own in each])

    def multipliers(self, prediction: Floats, known: Bools, coverage: float, dof: float) -> Floats:
        """(2, n, q) the standard deviations below and above, for rows of ``known`` (n,) tasks."""
        result = np.empty((2, *prediction.shape))
        for target, counts in enumerate(self.counts):
            bands = np.array([multipliers(band, coverage, dof) for band in counts])
            if len(bands) == 1 or (bands == bands[0]).all():
                result[..., target] = bands[0, :, None]
                continue
            # A new task's prediction does not tell which band it belongs to.
            unknown = scipy.special.stdtrit(max(dof, 2), (1 + coverage) / 2)
            for side, values in zip(result, bands.T, strict=True):
                own = np.interp(prediction[:, target], self.centres[target], values)
                side[:, target] = np.where(known, own, unknown)
        return result


def _calibrate(scores: Floats, prediction: Floats, count: Floats) -> tuple[Floats, Floats, Floats]:
    """One target's centres, factors and counts (N_BANDS, 2, N_BINS)."""
    centres = _centres(prediction, count)
    band = np.searchsorted((centres[1:] + centres[:-1]) / 2, prediction, side="right")
    counts = histogram(scores, count, band, N_BANDS)
    if ((factors := _factors(counts.sum(axis=1))) != 1).any():
        counts = histogram(scores / factors[band], count, band, N_BANDS)
    signed = np.hstack([counts[:, 0, ::-1], counts[:, 1]])
    alike = ~_differ(signed[:, None], signed)
    counts = np.where(alike[..., None, None], counts, 0).sum(axis=1)
    # Under symmetry, the excess of one side over the other is a random walk from the tail inwards.
    excess = np.abs(np.cumsum((counts[:, 1] - counts[:, 0])[:, ::-1], axis=1))
    even = excess.max(axis=1) <= _SIDES_DIFFER * np.sqrt(counts.sum(axis=(1, 2)))
    counts[even] = counts[even].mean(axis=1, keepdims=True)
    return centres, factors, counts


def _centres(prediction: Floats, count: Floats) -> Floats:
    """Half-way between even ranks and even values, so that a few large tasks get their own."""
    order = np.argsort(prediction)
    values, rank = prediction[order], np.cumsum(count[order]) / count.sum()
    low, high = values[np.searchsorted(rank, [0.0051, 0.9949])]
    place = rank + np.clip((values - low) / (high - low), 0, 1) if high > low else 2 * rank
    return values[np.searchsorted(place, (2 * np.arange(N_BANDS) + 1.0001) / N_BANDS)]


def _factors(counts: Floats) -> Floats:
    """(N_BANDS,) by the mean size of each band's scores, from their ``counts`` (N_BANDS, bins)."""
    size = np.minimum(np.exp(LOG_SIZES), _LARGEST)
    rows, overall = np.maximum(counts.sum(axis=1), 1e-300), counts.sum(axis=0) / counts.sum()
    mean = overall @ size
    spread = max(overall @ np.square(size / mean - 1), 0.1)
    gap = (counts @ size / mean - rows) / rows
    # Only what exceeds chance counts, so alike bands get exactly 1.
    between = max(rows @ gap**2 - _BANDS_DIFFER * spread, 0) / rows.sum()
    factors = 1 + gap * rows * between / (rows * between + spread)
    # Beside bands with next to no error, one with the predicted error must not look noisy.
    largest = max(np.sqrt(counts @ size**2 / rows).max(), 1)
    return np.maximum(factors * min(largest / factors.max(), 1), 1 / _LARGEST)


def _differ(first: Floats, second: Floats) -> Bools:
    """Whether histograms (..., bins) clearly come from different distributions."""
    a, b = np.cumsum(first, axis=-1), np.cumsum(second, axis=-1)
    n, m = a[..., -1:], b[..., -1:]
    apart = np.abs(a * m - b * n) > _SHAPES_DIFFER * np.sqrt(n * m * (n + m))
    return np.asarray(apart.any(axis=-1))
