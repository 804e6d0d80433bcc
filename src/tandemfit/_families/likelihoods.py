"""The binomial, Poisson and negative binomial likelihoods, which are one function.

As functions of the linear predictor η, and up to a constant, all three are

    hits · η − trials · log(1 + exp(η + shift))

A negative binomial count y of size r is y hits in y + r trials, shifted by −log r; and the Poisson
is its limit as r grows.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats

POISSON_SIZE = 1e30
"""A size at which the negative binomial equals the Poisson to the last digit."""


def softplus(x: Floats) -> Floats:
    """log(1 + exp(x))"""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def logistic(x: Floats) -> Floats:
    """1 / (1 + exp(−x)), with all its digits near 0."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


@dataclass(frozen=True)
class Likelihood:
    """Of some rows. Each field is a number or an array that broadcasts against η."""

    hits: Floats
    trials: Floats | float
    shift: Floats | float

    @classmethod
    def binomial(cls, hits: Floats, trials: Floats | float = 1.0) -> "Likelihood":
        """η is the log odds."""
        return cls(hits, trials, 0.0)

    @classmethod
    def counts(
        cls, y: Floats, size: Floats | float = POISSON_SIZE, scale: Floats | float = 1.0
    ) -> "Likelihood":
        """η is the log of a mean μ, and the variance is scale · μ + μ² / size."""
        hits = y / scale
        return cls(hits, hits + size, -np.log(size * scale))

    def log(self, eta: Floats) -> Floats:
        return self.hits * eta - self.trials * softplus(eta + self.shift)

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """The slope of ``log``, minus its second derivative, and the slope of that."""
        p, q = logistic(eta + self.shift), logistic(-(eta + self.shift))
        weight = self.trials * p * q
        return self.hits * q - (self.trials - self.hits) * p, weight, weight * (q - p)
