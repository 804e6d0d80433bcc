"""Two classes or more: the logistic and the softmax model.

Two classes have one linear predictor, the log odds of the second. More have one each, and given
the others, each is a logistic model whose shift is minus the log of the others' summed odds.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.rows import Rows
from tandemfit._families.likelihoods import Likelihood
from tandemfit._families.outcome import offset_of, with_offset
from tandemfit._families.sites import Normal, Sites

_NARROW, _TIERS = 0.4, 6
"""Up to this standard deviation three nodes average to five digits. Twice as wide takes twice as
many, so many times over."""
_JOB_CELLS = 1 << 13
_LEAST_LIKELY = 1e-15


@dataclass(frozen=True)
class Classes:
    share: Floats
    """(C,) of each class among the rows."""
    floor: float = 0.0
    """Every row counts this much towards each class, so that an absent one has finite odds."""

    learns = False

    @classmethod
    def of(cls, rows: Rows, n_classes: int, n_rows: float) -> "Classes":
        """From some or all of ``n_rows`` rows."""
        counts = np.bincount(rows.y[:, 0].astype(np.intp), rows.count, n_classes)
        floor = 0.0 if counts.all() else 0.5 / (n_rows + n_classes)
        return cls(counts / counts.sum() * (1 - n_classes * floor) + floor, floor)

    @property
    def level(self) -> Floats:
        logs = np.log(self.share)
        return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

    @property
    def coupled(self) -> bool:
        return len(self.share) > 2

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, Floats | float]:
        hits = self.actual(rows.y)
        if self.floor:
            hits = hits * (1 - len(self.share) * self.floor) + self.floor
        shift = 0.0 if rows.offset is None else offset_of(rows)
        if not self.coupled:
            return Likelihood(hits, 1.0, shift), 0.0
        rest = _rivals(with_offset(left_out, rows))
        return Likelihood(hits, 1.0, shift - rest.mean), rest.variance

    def first_doubt(self, rows: Rows, mean: Floats) -> Floats:
        return np.ones(mean.shape[1])

    def predicted(self, rows: Rows, belief: Normal) -> Floats:
        belief = with_offset(belief, rows)
        return probabilities(belief) if self.coupled else mean_logistic(*belief)

    def actual(self, y: Floats) -> Floats:
        return 1.0 * (y == np.arange(len(self.share))) if self.coupled else y

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        if self.coupled:
            return actual * log_loss(predicted)
        return log_loss(np.abs(1 - actual - predicted))

    def evidence(self, rows: Rows, left_out: Normal, sites: Sites) -> Floats:
        return np.zeros(0)

    def stepped(self, evidence: Floats) -> Self:
        return self

    def frozen(self) -> Self:
        return self

    def for_pooling(self, rows: Rows) -> Self:
        return self


def log_loss(probability: Floats) -> Floats:
    return -np.log(np.maximum(probability, _LEAST_LIKELY))


def probabilities(belief: Normal) -> Floats:
    """(n, C) averaged over a belief about the linear predictors (n, K)."""
    mean, variance = belief
    if mean.shape[1] == 1:
        rarer = np.maximum(mean_logistic(-np.abs(mean), variance), 1e-300)
        return np.where((mean > 0) == np.array([True, False]), rarer, 1 - rarer)
    rest = _rivals(belief)
    each = np.maximum(mean_logistic(mean - rest.mean, variance + rest.variance), 1e-300)
    return each / each.sum(axis=1, keepdims=True)


def mean_logistic(mean: Floats, variance: Floats) -> Floats:
    """The mean of logistic(η) for a normal η, by Gauss–Hermite quadrature."""
    centre, spread, result = mean.ravel(), np.sqrt(variance).ravel(), np.empty(mean.size)

    def fill(start: int) -> None:
        span = slice(start, start + _JOB_CELLS)
        tier = np.ceil(np.log2(np.clip(spread[span] / _NARROW, 1, 2**_TIERS))).astype(np.intp)
        for own in range(tier.min(), tier.max() + 1):
            index, (nodes, weights) = start + np.flatnonzero(tier == own), _rule(3 << own)
            # To a still wider normal the logistic is a step, and only mean / spread matters.
            shrink = np.minimum(_NARROW * 2**own / (spread[index] + 1e-300), 1)
            points = nodes[:, None] * (spread[index] * shrink) - centre[index] * shrink
            np.exp(np.minimum(points, 700, out=points), out=points)
            points += 1
            result[index] = weights @ np.reciprocal(points, out=points)

    parallel_each(fill, range(0, mean.size, _JOB_CELLS))
    return result.reshape(mean.shape)


@cache
def _rule(n_nodes: int) -> tuple[Floats, Floats]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    return nodes, weights / weights.sum()


def _rivals(belief: Normal) -> Normal:
    """For each class, the log of the other classes' summed odds.

    Doubt raises that log: by v/4 for two equal predictors of small variance v, and by √(v/π) for a
    large one. A temperature of √(1 + 2v/3) gives both to within a tenth, and is exact at v = 0.
    """
    mean, variance = belief
    top = mean.argmax(axis=1)[:, None]
    is_top = np.arange(mean.shape[1]) == top
    odds = np.exp(mean - mean.max(axis=1, keepdims=True))
    typical = _sum(odds * variance) / _sum(odds)
    temperature = np.sqrt(1 + 2 / 3 * typical)
    # The rivals are measured against the second best, since the best may dwarf them.
    scaled = np.where(is_top, -np.inf, mean / temperature)
    second = scaled.max(axis=1, keepdims=True)
    odds, lead = np.exp(scaled - second), mean.max(axis=1, keepdims=True) / temperature - second
    doubt, behind = odds**2 * variance, np.exp(-lead)
    total = np.where(is_top, _sum(odds), 1 + behind * (_sum(odds) - odds))
    best = np.take_along_axis(variance, top, axis=1)
    doubt = np.where(is_top, _sum(doubt), best + behind**2 * (_sum(doubt) - doubt))
    rest = Normal(temperature * (second + lead * ~is_top + np.log(total)), doubt / total**2)
    # What is left of the error shows in probabilities that do not sum to 1. A Newton step mends it.
    each = mean_logistic(mean - rest.mean, variance + rest.variance)
    slope = _sum(each * (1 - each) / np.sqrt(1 + (variance + rest.variance) / 3))
    return Normal(rest.mean + (_sum(each) - 1) / (slope + 1e-6), rest.variance)


def _sum(values: Floats) -> Floats:
    return values.sum(axis=1, keepdims=True)
