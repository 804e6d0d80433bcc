"""How the sum of a model's terms relates to its targets: the link, the loss and the intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats

Spread = Callable[[], tuple[Floats, Floats]]
"""Gives the variance (n, q) of rows' errors, and the intervals' reach below and above
(2, levels, n, q). It is costly."""


class Family(Protocol):
    """A new one is a file here, and a line in ``storage.regression.FAMILIES``."""

    def link(self, values: Floats) -> Floats:
        """Targets (n, q) on the scale on which the terms add."""

    def loss(self, actual: Floats, centre: Floats) -> Floats:
        """(n, q) for targets in their own units, and the terms' sum."""

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        """(n, q) predictions in the targets' units: their ``mean``, or else the family's own."""

    def bounds(self, centre: Floats, spread: Spread) -> tuple[Floats, Floats]:
        """Lower and upper bounds (levels, n, q) in the targets' units."""


@dataclass(frozen=True)
class Gaussian:
    """Squared loss, on each target or on its logarithm."""

    logged: Bools
    """(q,)"""

    def link(self, values: Floats) -> Floats:
        return np.log(values, out=values.copy(), where=self.logged)

    def loss(self, actual: Floats, centre: Floats) -> Floats:
        return np.square(centre - self.link(actual))

    def point(self, centre: Floats, spread: Spread, *, mean: bool) -> Floats:
        if mean and self.logged.any():
            centre = centre + self.logged * spread()[0] / 2
        return self._undo_log(centre)

    def bounds(self, centre: Floats, spread: Spread) -> tuple[Floats, Floats]:
        below, above = spread()[1]
        return self._undo_log(centre - below), self._undo_log(centre + above)

    def _undo_log(self, values: Floats) -> Floats:
        if not self.logged.any():
            return values
        with np.errstate(over="ignore"):
            return np.where(self.logged, np.exp(values), values)
