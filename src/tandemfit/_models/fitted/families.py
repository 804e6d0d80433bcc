"""How the sum of a model's terms relates to its targets: the link, the mean and the intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._families.classes import Classes, probabilities
from tandemfit._families.count_intervals import CountDistribution
from tandemfit._families.counts import Counts, mean_count
from tandemfit._families.sites import Normal

Spread = Callable[[], tuple[Floats, Floats]]
"""Gives the variance (n, q) of rows' errors, and the intervals' reach below and above
(2, levels, n, q). It is costly. For classes and counts, the error is that of the terms' sum."""

N_SHARES = 10


class Family(Protocol):
    """A new one is a class here, and a reader in ``storage.families``."""

    loss: ClassVar[str]
    """The name of what a model's errors measure."""

    def link(self, values: Floats) -> Floats:
        """Targets or predictions on the scale on which the terms add, (n, q)."""

    def needs_spread(self, *, mean: bool) -> bool:
        """Whether ``point`` does."""

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        """Predictions in the targets' units: their ``mean``, or else the family's own."""

    def bounds(
        self, centre: Floats, spread: Spread, group: Ints, levels: list[float]
    ) -> tuple[Floats, Floats]:
        """Lower and upper bounds (levels, n, q) in the targets' units."""


@dataclass(frozen=True)
class Gaussian:
    """Squared loss, on each target or on its logarithm."""

    logged: Bools
    """(q,)"""

    loss: ClassVar[str] = "squared error"

    def link(self, values: Floats) -> Floats:
        return np.log(values, out=values.copy(), where=self.logged)

    def needs_spread(self, *, mean: bool) -> bool:
        return mean and bool(self.logged.any())

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        if self.needs_spread(mean=mean):
            centre = centre + self.logged * spread()[0] / 2
        return self._undo_log(centre)

    def bounds(
        self, centre: Floats, spread: Spread, group: Ints, levels: list[float]
    ) -> tuple[Floats, Floats]:
        below, above = spread()[1]
        return self._undo_log(centre - below), self._undo_log(centre + above)

    def _undo_log(self, values: Floats) -> Floats:
        if not self.logged.any():
            return values
        with np.errstate(over="ignore"):
            return np.where(self.logged, np.exp(values), values)


@dataclass(frozen=True)
class Linked:
    """What classes and counts have in common."""

    averaged: bool
    """Whether a prediction is a mean over the posterior, and not the link of its mode."""
    reliability: Floats
    """(K, N_SHARES, 3) from the lowest out-of-sample predictions of the training rows to the
    highest: the rows, and the sums of their predictions and of their outcomes."""
    doubt: Floats
    """(K,) the variance that shared curves add to a typical row's linear predictors."""

    loss: ClassVar[str]

    def needs_spread(self, *, mean: bool) -> bool:
        return self.averaged

    def _belief(self, centre: Floats, spread: Spread) -> Normal:
        return Normal(centre, spread()[0] + self.doubt if self.averaged else np.zeros_like(centre))


@dataclass(frozen=True)
class Binomial(Linked):
    """The terms add to the second class's log odds; or, of three or more, to a score for each."""

    loss: ClassVar[str] = "log loss"

    def link(self, values: Floats) -> Floats:
        logs = np.log(values)
        return np.diff(logs) if values.shape[1] == 2 else logs

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        """(n, classes) probabilities."""
        return probabilities(self._belief(centre, spread))

    def bounds(
        self, centre: Floats, spread: Spread, group: Ints, levels: list[float]
    ) -> tuple[Floats, Floats]:
        raise TandemfitError(
            "A class has no interval: its probability already says how sure the model is. Leave "
            "out the level."
        )

    def outcome(self, group: int) -> Classes:
        n_classes = max(len(self.reliability), 2)
        return Classes(np.full(n_classes, 1 / n_classes))


@dataclass(frozen=True)
class Poisson(Linked):
    """The terms add to the log of a mean μ, about which the variance is scale · μ + excess · μ²."""

    whole: Bools
    """(q,) whether a target is a whole number."""
    scale: Floats
    """(G, q) for each ``share_within`` group."""
    excess: Floats
    calibration: Floats
    """(G, q, ranks) of the intervals."""

    loss: ClassVar[str] = "Poisson deviance"

    def link(self, values: Floats) -> Floats:
        return np.log(values)

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        return mean_count(self._belief(centre, spread))

    def bounds(
        self, centre: Floats, spread: Spread, group: Ints, levels: list[float]
    ) -> tuple[Floats, Floats]:
        result, variance = np.empty((2, len(levels), *centre.shape)), spread()[0] + self.doubt
        for own in np.unique(group).tolist():
            rows = np.flatnonzero(group == own)
            # An unseen group gets the groups' mean.
            scale, excess, calibration = (
                values[own] if own >= 0 else values.mean(axis=0)
                for values in (self.scale, self.excess, self.calibration)
            )
            for k, whole in enumerate(self.whole):
                belief = Normal(centre[rows, k], variance[rows, k])
                counts = CountDistribution.of(belief, scale[k], excess[k], whole)
                for i, level in enumerate(levels):
                    result[:, i, rows, k] = counts.interval(level / 100, calibration[k])
        return result[0], result[1]

    def outcome(self, group: int) -> Counts:
        scale, none = self.scale[group], np.zeros(len(self.whole))
        counts = Counts(none, scale, self.excess[group], scale, none, learns=False)
        return counts if self.averaged else counts.plain()
