"""A row's weight, as a function of the row and of earlier fits.

No per-row state is kept, so any source can be passed over again.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.posterior import leave_one_out, left_out, leverage_bound, residuals
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._robust.far_values import FarValues
from tandemfit._robust.outlier_tasks import TaskWeights, Weighing

_LIGHTEST = 1e-96
"""No weight is 0, so that every task with rows has a mean."""
_LEAST_SLACK = 0.1
"""Nearer to interpolation a plain residual is mostly rounding, and clears no row."""


def fade(excess: Floats) -> Floats:
    """(n,) the weights of rows whose values (n, k) lie at these multiples of their limits.

    They fall faster than a value can grow whose logarithm was judged.
    """
    return np.exp(2 - 2 * np.minimum(excess.max(axis=1, initial=1), 10) ** 4).clip(_LIGHTEST)


def beyond(scores: Floats, limits: Floats) -> Floats:
    """(n, q) the ``scores`` over their ``limits`` (n, 2, q) below and above zero."""
    return np.maximum(-scores / limits[:, 0], scores / limits[:, 1])


class Verdict(NamedTuple):
    weight: Floats
    """(n,)"""
    error: Floats
    """(n, q) out of sample, for the rows that lost weight."""
    far: Bools
    """(n,) the rows with a far feature."""
    real: Bools
    """(n,) the outliers that recur."""


@dataclass(frozen=True)
class PilotFit:
    """A fit that judges rows."""

    factors: Factors
    """Before the task weights."""
    weighing: Weighing

    @property
    def weights(self) -> TaskWeights:
        return self.weighing.weights

    @property
    def solution(self) -> Solution:
        return self.weighing.solution

    def leave_out(self, rows: Rows, row_weight: Floats, far: Bools) -> tuple[Floats, Floats]:
        """Leave-one-out residuals (n, q), and the same without the part due to leverage.

        Leverage is no excuse for a row whose features are ``far`` (n,).
        """
        own = self.weights.weight[rows.task]
        factors = self.weights.apply(self.factors)
        errors, variance = leave_one_out(factors, [self.solution], rows, row_weight * own)
        return errors[0], errors[0] / np.sqrt(1 + own * variance[0] * ~far)[:, None]

    def weigh(
        self, rows: Rows, row_weight: Floats, start: Floats, limits: Floats
    ) -> tuple[Floats, Floats]:
        """New weights and errors, given ``limits`` (T, 2, q) and the features' weights ``start``.

        The squared score from ``leave_out`` is at most e² / (1 − h). In a tall task that clears
        nearly every row in d operations, where leaving it out takes d².
        """
        slack = 1 - row_weight * left_out(rows) * leverage_bound(self.factors, rows)
        error, far = residuals(rows, self._coef), start < 0.5
        limit = np.square(limits.min(axis=1))[rows.task] * np.maximum(slack, 1e-300)[:, None]
        clear = (slack > _LEAST_SLACK) & (error**2 < limit).all(axis=1) & ~far
        doubtful = np.flatnonzero(~clear) if clear.any() else slice(None)
        weight, rest = np.ones(len(rows)), rows.take(doubtful)
        error[doubtful], scores = self.leave_out(rest, row_weight[doubtful], far[doubtful])
        weight[doubtful] = fade(beyond(scores, limits[rest.task]))
        return np.where(far & (weight < 1), np.minimum(start, weight), weight), error

    @cached_property
    def _coef(self) -> Floats:
        coef = self.solution.coefficients(self.weights.apply(self.factors))
        return self.factors.scaling.to_user(coef)


@dataclass(frozen=True)
class RowJudge:
    """A chain of pilots, each fitted under the weights that the one before it gave."""

    values: FarValues
    pilots: tuple[PilotFit, ...] = ()
    limits: tuple[Floats, ...] = ()
    """For each pilot, how far the tasks' scores may lie below and above zero (T, 2, q)."""
    recurring: Floats | None = None
    """(2, q) how far below and above the last pilot outliers are real."""
    restores: bool = False
    """Whether those get their weight back. If not, they lose all of it."""

    def then(self, pilot: PilotFit, limits: Floats) -> "RowJudge":
        return RowJudge(self.values, (*self.pilots, pilot), (*self.limits, limits))

    def weigh(self, rows: Rows) -> Verdict:
        """By the far values alone, and then by every pilot in turn."""
        start, of_targets = map(fade, self.values.excess(rows))
        weight: Floats = start * of_targets
        error: Floats = np.zeros_like(rows.y)
        far, real = start < 0.5, np.zeros(len(rows), bool)
        for pilot, limits in zip(self.pilots, self.limits, strict=True):
            weight, error = pilot.weigh(rows, weight, start, limits)
        if self.recurring is not None:
            limits = np.maximum(self.limits[-1][rows.task], self.recurring)
            real = (weight < 1) & ~far & (beyond(error, limits) <= 1).all(axis=1)
            weight = np.where(real, 1 if self.restores else _LIGHTEST, weight)
        return Verdict(weight, error, far, real)
