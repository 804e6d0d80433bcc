"""Positive amounts whose standard deviation is in proportion to their mean μ, with a log link.

This is the Poisson family's variance scale · μ + excess · μ² without its first term, and 1 / excess
is the gamma's shape. Its likelihood, −shape · (η + y e^−η), is that of a negative binomial count in
ever finer units.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.rows import Rows
from tandemfit._families.family import Targets, offset_of
from tandemfit._families.intervals.counts import CountDistribution, mean_count
from tandemfit._families.likelihoods import Likelihood
from tandemfit._families.poisson import FASTEST_FALL, FASTEST_RISE, Poisson, least_dispersion
from tandemfit._families.sites import Normal

_UNITS = 1e7
"""So many to a value. The limit is then off by their inverse, and rounding by less."""
_LEAST_EXCESS = 1e-10


@dataclass(frozen=True, kw_only=True)
class Gamma(Poisson):
    loss_name = "gamma deviance"
    ratio_name = "mean"
    usual_variance = ""

    @staticmethod
    def impossible(y: Floats) -> Bools:
        return y <= 0

    @classmethod
    def start(cls, targets: Targets, rows: Rows | None, n_rows: float) -> Self:
        first = super().start(targets, rows, n_rows)
        assert rows is not None
        least = np.maximum(least_dispersion(np.log(rows.y), rows, n_rows), _LEAST_EXCESS)
        return replace(first, scale=0 * least, excess=np.ones_like(least), least_scale=least)

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, float]:
        shape = 1 / self.excess[None] if self.averaged else np.ones((1, 1))
        shift = np.log(_UNITS / rows.y) + offset_of(rows)
        return Likelihood(_UNITS * shape, (_UNITS + 1) * shape, shift), 0.0

    def stepped(self, evidence: Floats) -> Self:
        ratio = 1 + evidence[1] / (evidence[4] * self.excess + 1e-300)
        excess = self.excess * ratio.clip(1 / FASTEST_FALL, FASTEST_RISE)
        return replace(self, excess=excess.clip(self.least_scale, self.most_excess))

    def for_pooling(self, rows: Rows) -> Self:
        return self

    def distribution(self, belief: Normal, k: int) -> CountDistribution:
        column = Normal(belief.mean[:, k], belief.variance[:, k])
        return CountDistribution.of(column, mean_count(column) / _UNITS, self.excess[k], False)

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        return self.deviance(actual, np.log(predicted))

    def deviance(self, actual: Floats, link: Floats) -> Floats:
        gap = np.log(actual) - link
        return 2 * (np.expm1(gap) - gap)

    def derivatives(self, actual: Floats, link: Floats) -> tuple[Floats, float]:
        return 1 - actual * np.exp(-link), 1.0
