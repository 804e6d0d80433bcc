"""Two classes or more: the logistic and the softmax model.

Two classes have one linear predictor, the log odds of the second. More have one each, and given
the others, each is a logistic model whose shift is minus the log of the others' summed odds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.rows import Rows
from tandemfit._errors import TandemfitError
from tandemfit._families.family import Family, Targets, offset_of, with_offset
from tandemfit._families.intervals.residuals import TaskNoise, Unseen
from tandemfit._families.likelihoods import Likelihood, logistic
from tandemfit._families.sites import Normal
from tandemfit._io.records import Field, Numbers

_NARROW, _TIERS = 0.4, 6
"""Up to this standard deviation three nodes average to five digits. Twice as wide takes twice as
many, so many times over."""
_JOB_CELLS = 1 << 13
_LEAST_LIKELY = 1e-15


@dataclass(frozen=True, kw_only=True)
class Binomial(Family):
    share: Floats
    """(C,) of each class among the rows."""
    floor: float = 0.0
    """Every row counts this much towards each class, so that an absent one has finite odds."""

    stored: ClassVar[Mapping[str, Field]] = {**Family.stored, "share": Numbers("C", low=1e-300)}
    takes_labels = True
    loss_follows_variance = False
    loss_name = "log loss"
    ratio_name = "odds"

    @classmethod
    def start(cls, targets: Targets, rows: Rows | None, n_rows: float) -> Self:
        assert rows is not None
        n_classes = targets.n_classes
        counts = np.bincount(rows.y[:, 0].astype(np.intp), rows.count, n_classes)
        floor = 0.0 if counts.all() else 0.5 / (n_rows + n_classes)
        return cls(share=counts / counts.sum() * (1 - n_classes * floor) + floor, floor=floor)

    def actual(self, y: Floats) -> Floats:
        return 1.0 * (y == np.arange(len(self.share))) if self.coupled else y

    def stabilised(self, rows: Rows) -> Floats:
        return self.actual(rows.y)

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

    def calibrated(self, unseen: Unseen | None, noise: TaskNoise | None) -> tuple[Self, None]:
        return replace(self, floor=0.0), None

    def mean(self, belief: Normal) -> Floats:
        return probabilities(belief) if self.coupled else mean_logistic(*belief)

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        if self.coupled:
            return actual * log_loss(predicted)
        return log_loss(np.abs(1 - actual - predicted))

    def link(self, values: Floats) -> Floats:
        return np.log(values) if self.coupled else np.diff(np.log(values))

    def point(self, belief: Normal, *, mean: bool) -> Floats:
        """(n, classes) probabilities."""
        return probabilities(belief)

    @classmethod
    def bounds(cls, groups: Sequence[Self], belief: Normal, known: Bools, level: float) -> Floats:
        raise TandemfitError(
            "A class has no interval: its probability already says how sure the model is. Leave "
            "out the level."
        )

    def outcome_variance(self, predicted: Floats) -> Floats:
        return predicted * (1 - predicted)

    def deviance(self, actual: Floats, link: Floats) -> Floats:
        return 2 * (np.logaddexp(0, link) - actual * link)

    def derivatives(self, actual: Floats, link: Floats) -> tuple[Floats, Floats]:
        mean = logistic(link)
        return mean - actual, mean * (1 - mean)

    def shift(self, rows: Rows, belief: Normal) -> Floats:
        return self.likelihood(rows, belief)[0].shift + np.zeros_like(belief.mean)

    def shortfall(self, actual: Floats, predicted: Floats, weight: Floats) -> Floats:
        slope = weight @ self.outcome_variance(predicted) + 1
        return np.clip(weight @ (actual - predicted) / slope, -1, 1)

    def scale_name(self, label: str, column: int) -> str:
        return f"log odds of {label}" if self.coupled else "log odds"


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

    A variance v raises that log: by v/4 for two equal predictors if it is small, and by √(v/π) if
    it is large. A temperature of √(1 + 2v/3) gives both to within a tenth, and is exact at v = 0.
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
    added, behind = odds**2 * variance, np.exp(-lead)
    total = np.where(is_top, _sum(odds), 1 + behind * (_sum(odds) - odds))
    best = np.take_along_axis(variance, top, axis=1)
    added = np.where(is_top, _sum(added), best + behind**2 * (_sum(added) - added))
    rest = Normal(temperature * (second + lead * ~is_top + np.log(total)), added / total**2)
    # What is left of the error shows in probabilities that do not sum to 1. A Newton step mends it.
    each = mean_logistic(mean - rest.mean, variance + rest.variance)
    slope = _sum(each * (1 - each) / np.sqrt(1 + (variance + rest.variance) / 3))
    return Normal(rest.mean + (_sum(each) - 1) / (slope + 1e-6), rest.variance)


def _sum(values: Floats) -> Floats:
    return values.sum(axis=1, keepdims=True)
