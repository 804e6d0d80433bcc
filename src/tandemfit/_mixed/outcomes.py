"""Rows of successes or counts: their whole likelihood, and what a search needs of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln, logit

from tandemfit._engine.arrays import Floats
from tandemfit._families.likelihoods import POISSON_SIZE, Likelihood

_SUMMED = 1000
"""Sums over more counts than this are finished by Euler and Maclaurin's formula."""


@dataclass(frozen=True)
class Outcome:
    y: Floats
    """(n,) successes or counts."""
    trials: Floats | None
    """None for counts."""
    alpha: float = 0.0
    """Counts have variance μ + αμ²."""

    @cached_property
    def likelihood(self) -> Likelihood:
        if self.trials is not None:
            return Likelihood.binomial(self.y, self.trials)
        return Likelihood.counts(self.y, 1 / self.alpha if self.alpha else POISSON_SIZE)

    @cached_property
    def constant(self) -> float:
        """What ``likelihood.log`` leaves out, summed over the rows."""
        if self.trials is not None:
            ways = gammaln(self.trials + 1) - gammaln(self.trials - self.y + 1)
            return float((ways - gammaln(self.y + 1)).sum())
        return float((self._sums()[0] if self.alpha else 0) - gammaln(self.y + 1).sum())

    def start(self) -> Floats:
        """(n,) a finite η near each row's own."""
        if self.trials is not None:
            return logit((self.y + self.y.sum() / self.trials.sum()) / (self.trials + 1))
        return np.log(self.y + min(self.y.mean(), 0.5))

    def expected_weights(self, eta: Floats) -> tuple[Floats, Floats]:
        """The negative binomial's expected information, and its derivative in η."""
        mean = np.exp(eta)
        excess = 1 + self.alpha * mean
        return mean / excess, mean / excess**2

    def by_alpha(self, eta: Floats) -> Floats:
        """The log-density's derivative in α. The rows share that of the constant equally."""
        mean = np.exp(eta)
        excess = 1 + self.alpha * mean
        own = mean**2 * (1 / excess - _log_remainder(self.alpha * mean)) - self.y * mean / excess
        return own + self._sums()[1] / len(self.y)

    def _sums(self) -> tuple[float, float]:
        """Σ log(1 + jα) over the rows and j < y, and its derivative.

        The usual difference of log-gammas would lose every digit as α nears zero.
        """
        alpha, ends = self.alpha, np.minimum(self.y, _SUMMED).astype(np.intp)
        above = len(ends) - np.bincount(ends).cumsum()
        j = np.arange(len(above))
        total = np.array([above @ np.log1p(j * alpha), above @ (j / (1 + j * alpha))])
        if len(large := self.y[self.y > _SUMMED]):
            y = np.append(large, _SUMMED)
            x = alpha * y
            logs = (y + 1 / alpha - 0.5) * np.log1p(x) - y + alpha / (12 * (1 + x))
            slopes = y**2 * _log_remainder(x) - y / (2 * (1 + x)) + 1 / (12 * (1 + x) ** 2)
            total += [(logs - logs[-1]).sum(), (slopes - slopes[-1]).sum()]
        return total[0], total[1]


def _log_remainder(x: Floats) -> Floats:
    """(x - log(1 + x)) / x²"""
    large = np.maximum(x, 1e-3)
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))
    return np.where(x < 1e-3, series, (large - np.log1p(large)) / large**2)
