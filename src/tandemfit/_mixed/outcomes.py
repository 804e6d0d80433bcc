"""Rows that are not Gaussian: their whole likelihood, and what a search needs of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import digamma, gammaln, logit

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._families.likelihoods import POISSON_SIZE, Likelihood, logistic, softplus

_SUMMED = 1000
"""Sums over more counts than this are finished by Euler and Maclaurin's formula."""


@dataclass(frozen=True)
class Outcome(ABC):
    y: Floats
    count: Floats
    """(n,) how many times each row counts."""
    shape: Floats = field(default_factory=lambda: np.zeros(0), kw_only=True)
    """(s,) ψ: parameters of the distribution, which are searched for with the coefficients."""
    alpha: float = field(default=0.0, kw_only=True)
    """The negative binomial's."""

    @abstractmethod
    def log(self, eta: Floats) -> Floats:
        """Each row's log-density, without ``constant``."""

    @cached_property
    def constant(self) -> float:
        return 0.0

    @abstractmethod
    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """The score, which is the slope of ``log``; minus its slope; and the slope of that."""

    @abstractmethod
    def start(self) -> Floats:
        """(n,) a finite η near each row's own."""

    @property
    @abstractmethod
    def information(self) -> float:
        """Roughly, what all the rows tell of a common η."""

    def working_weights(self, eta: Floats) -> Floats:
        return self.derivatives(eta)[1]

    def by_shape(self, eta: Floats, mass: Floats) -> Floats:
        """(n, s) the log-density's derivatives in ψ, summed over (nodes, n) values of η."""
        return np.zeros((len(self.y), 0))

    def through_shape(self, eta: Floats, by_score: Floats, by_curvature: Floats) -> Floats:
        """(s,) the derivatives in ψ of a sum of the rows' scores and curvatures."""
        return np.zeros(0)

    @property
    def n_trials(self) -> float:
        return max(float(self.count.sum()), len(self.y))

    @property
    def may_be_overdispersed(self) -> Bools:
        return np.zeros(len(self.y), bool)


@dataclass(frozen=True)
class Successes(Outcome):
    trials: Floats

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood.binomial(self.count * self.y, self.count * self.trials)

    def log(self, eta: Floats) -> Floats:
        return self._likelihood.log(eta)

    @cached_property
    def constant(self) -> float:
        ways = gammaln(self.trials + 1) - gammaln(self.trials - self.y + 1) - gammaln(self.y + 1)
        return float(self.count @ ways)

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        return self._likelihood.derivatives(eta)

    def start(self) -> Floats:
        return logit((self.y + self.y.sum() / self.trials.sum()) / (self.trials + 1))

    @property
    def information(self) -> float:
        hits = float(self.count @ self.y)
        return hits * (1 - hits / float(self.count @ self.trials))

    @property
    def n_trials(self) -> float:
        return max(float(self.count @ self.trials), len(self.y))

    @property
    def may_be_overdispersed(self) -> Bools:
        return self.trials > 1


class Amounts(Outcome):
    """Gamma, with shape k = exp(ψ)."""

    @property
    def _weight(self) -> Floats:
        return self.count * np.exp(self.shape[0])

    def log(self, eta: Floats) -> Floats:
        excess = np.log(self.y) - eta
        return self._weight * (excess - np.expm1(excess))

    @cached_property
    def constant(self) -> float:
        k = np.exp(self.shape[0])
        return float(self.count @ (k * np.log(k) - k - gammaln(k) - np.log(self.y)))

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        curvature = self._weight * self.y * np.exp(-eta)
        return curvature - self._weight, curvature, -curvature

    def start(self) -> Floats:
        return np.log(self.y)

    @property
    def information(self) -> float:
        return float(self._weight.sum())

    def working_weights(self, eta: Floats) -> Floats:
        return self._weight

    def by_shape(self, eta: Floats, mass: Floats) -> Floats:
        constant = self._weight * (self.shape[0] - digamma(np.exp(self.shape[0])))
        return ((mass * self.log(eta)).sum(axis=0) + constant)[:, None]

    def through_shape(self, eta: Floats, by_score: Floats, by_curvature: Floats) -> Floats:
        score, curvature, _ = self.derivatives(eta)
        return np.array([by_score @ score + by_curvature @ curvature])


class Ratings(Outcome):
    """Ordered categories, y being a place from 0. ψ holds the logarithms of the thresholds' gaps.

    A row between the thresholds a and b has the chance σ(b - η) σ(η - a) (1 - exp(a - b)).
    """

    @classmethod
    def of(cls, y: Floats, count: Floats) -> "Ratings":
        """With the thresholds that suit the categories' shares."""
        return cls(y, count, shape=np.log(np.diff(cls(y, count)._log_odds)))

    @cached_property
    def _places(self) -> Ints:
        return self.y.astype(np.intp)

    @property
    def _log_odds(self) -> Floats:
        return logit(np.bincount(self._places, self.count).cumsum()[:-1] / self.count.sum())

    @cached_property
    def threshold_slopes(self) -> Floats:
        """(J - 1, s) the derivatives of the thresholds, which are also their parts."""
        parts = np.tri(len(self.shape) + 1, len(self.shape), -1) * np.exp(self.shape)
        return parts - parts.mean(axis=0)

    @property
    def thresholds(self) -> Floats:
        """They sum to zero."""
        return self.threshold_slopes.sum(axis=1)

    @cached_property
    def _edges(self) -> tuple[Floats, Floats]:
        edges = np.concatenate([[-np.inf], self.thresholds, [np.inf]])
        return edges[self._places], edges[self._places + 1]

    def log(self, eta: Floats) -> Floats:
        a, b = self._edges
        return -self.count * (softplus(a - eta) + softplus(eta - b))

    @cached_property
    def constant(self) -> float:
        a, b = self._edges
        return float(self.count @ np.log(-np.expm1(a - b)))

    def _tails(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Each (2, ...): the chances of a lower and of a higher category, and two derivatives."""
        beyond = np.stack([self._edges[0] - eta, eta - self._edges[1]])
        p, q = logistic(beyond), logistic(-beyond)
        return p, p * q, p * q * (q - p)

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        p, slope, bend = (self.count * each for each in self._tails(eta))
        return p[0] - p[1], slope[0] + slope[1], bend[1] - bend[0]

    def start(self) -> Floats:
        return np.full(len(self.y), -self._log_odds.mean())

    @property
    def information(self) -> float:
        return float(self.derivatives(self.start())[1].sum())

    def by_shape(self, eta: Floats, mass: Floats) -> Floats:
        p, gap = (mass * self._tails(eta)[0]).sum(axis=1), self._edges[1] - self._edges[0]
        return self._chained(-p[0] - 1 / np.expm1(gap), p[1] + 1 / np.expm1(gap))

    def through_shape(self, eta: Floats, by_score: Floats, by_curvature: Floats) -> Floats:
        _, slope, bend = self._tails(eta)
        by_a = by_score * slope[0] + by_curvature * bend[0]
        return self._chained(by_a, by_score * slope[1] - by_curvature * bend[1]).sum(axis=0)

    def _chained(self, by_a: Floats, by_b: Floats) -> Floats:
        slopes = np.pad(self.threshold_slopes, ((1, 1), (0, 0)))
        own = by_a[:, None] * slopes[self._places] + by_b[:, None] * slopes[self._places + 1]
        return self.count[:, None] * own


class Counts(Outcome):
    """With variance μ + αμ²."""

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood.counts(self.y, 1 / self.alpha if self.alpha else POISSON_SIZE)

    def log(self, eta: Floats) -> Floats:
        return self.count * self._likelihood.log(eta)

    @cached_property
    def constant(self) -> float:
        return float((self._sums()[0] if self.alpha else 0) - self.count @ gammaln(self.y + 1))

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        score, curvature, slope = self._likelihood.derivatives(eta)
        return self.count * score, self.count * curvature, self.count * slope

    def start(self) -> Floats:
        return np.log(self.y + min(self.y.mean(), 0.5))

    @property
    def information(self) -> float:
        return float(self.count @ self.y)

    @property
    def n_trials(self) -> float:
        return max(super().n_trials, self.information)

    @property
    def may_be_overdispersed(self) -> Bools:
        return np.ones(len(self.y), bool)

    def working_weights(self, eta: Floats) -> Floats:
        return self.expected_weights(eta)[0]

    def expected_weights(self, eta: Floats) -> tuple[Floats, Floats]:
        """The expected information, and its derivative in η."""
        mean = np.exp(eta)
        excess = 1 + self.alpha * mean
        return self.count * mean / excess, self.count * mean / excess**2

    def by_alpha(self, eta: Floats) -> Floats:
        """The log-density's derivative in α. The rows share that of the constant equally."""
        mean = np.exp(eta)
        excess = 1 + self.alpha * mean
        own = mean**2 * (1 / excess - _log_remainder(self.alpha * mean)) - self.y * mean / excess
        return self.count * own + self._sums()[1] / len(self.y)

    def _sums(self) -> tuple[float, float]:
        """Σ log(1 + jα) over the rows and j < y, and its derivative.

        The usual difference of log-gammas would lose every digit as α nears zero.
        """
        alpha, ends = self.alpha, np.minimum(self.y, _SUMMED).astype(np.intp)
        above = self.count.sum() - np.bincount(ends, self.count).cumsum()
        j = np.arange(len(above))
        total = np.array([above @ np.log1p(j * alpha), above @ (j / (1 + j * alpha))])
        if len(large := self.y[self.y > _SUMMED]):
            y = np.append(large, _SUMMED)
            x = alpha * y
            logs = (y + 1 / alpha - 0.5) * np.log1p(x) - y + alpha / (12 * (1 + x))
            slopes = y**2 * _log_remainder(x) - y / (2 * (1 + x)) + 1 / (12 * (1 + x) ** 2)
            count = np.append(self.count[self.y > _SUMMED], 0)
            total += [count @ (logs - logs[-1]), count @ (slopes - slopes[-1])]
        return total[0], total[1]


def _log_remainder(x: Floats) -> Floats:
    """(x - log(1 + x)) / x²"""
    large = np.maximum(x, 1e-3)
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))
    return np.where(x < 1e-3, series, (large - np.log1p(large)) / large**2)
