"""Down-weight wild rows, found by their leave-one-out residuals.

A row's weight is a function of the row and of earlier fits, so no per-row state is kept and any
source can be passed over again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.passes import SAMPLE_ROWS, RowSource, add_terms, split_folds, summarize_folds
from tandemfit._engine.posterior import leave_one_out, leverage_bound, residuals
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._robust.odd_tasks import TaskWeights

WILD = 4.0
"""Rows within this many standard deviations keep their whole weight; beyond, it falls as z⁻⁴."""
_ROUNDS = 4
_LEAST_SLACK = 0.1
"""Nearer to interpolation a plain residual is mostly rounding, and clears no row."""
# The mean and variance of log χ² with one degree of freedom.
_LOG_MEAN, _LOG_VARIANCE = -1.2704, 4.9348


def tame(squares: Floats) -> Floats:
    """(n,) the weights of rows with squared residuals (n, q), in units of the noise variance."""
    return np.clip(squares.max(axis=1) / WILD**2, 1, 1e50) ** -2


@dataclass(frozen=True)
class Pilot:
    """A fit that judges rows."""

    factors: Factors
    """Before the task weights."""
    weights: TaskWeights
    solution: Solution

    def leave_out(self, rows: Rows, row_weight: Floats) -> tuple[Floats, Floats]:
        """Leave-one-out residuals (n, q), and their squares without the part due to leverage."""
        own = self.weights.weight[rows.task]
        factors = self.weights.apply(self.factors)
        errors, variance = leave_one_out(factors, [self.solution], rows, row_weight * own)
        return errors[0], np.square(errors[0]) / (1 + own * variance[0])[:, None]

    def weigh(self, rows: Rows, row_weight: Floats, scale: Floats) -> Floats:
        """(n,) new weights, given the tasks' noise variances ``scale`` (T, q).

        The square from ``leave_out`` is at most e² / (1 − h). In a tall task that clears nearly
        every row in d operations, where leaving it out takes d².
        """
        slack = 1 - row_weight * leverage_bound(self.factors, rows)
        limit = WILD**2 * scale[rows.task] * np.maximum(slack, 1e-300)[:, None]
        clear = (slack > _LEAST_SLACK) & (residuals(rows, self._coef) ** 2 < limit).all(axis=1)
        doubtful = np.flatnonzero(~clear) if clear.any() else slice(None)
        weight, rest = np.ones(len(rows)), rows.take(doubtful)
        weight[doubtful] = tame(self.leave_out(rest, row_weight[doubtful])[1] / scale[rest.task])
        return weight

    @cached_property
    def _coef(self) -> Floats:
        coef = self.solution.coefficients(self.weights.apply(self.factors))
        return self.factors.scaling.to_user(coef)


@dataclass(frozen=True)
class RowJudge:
    """A chain of pilots, each fitted under the weights that the one before it gave."""

    pilots: tuple[Pilot, ...] = ()
    scales: tuple[Floats, ...] = ()
    """For each pilot, the tasks' robust noise variances (T, q)."""

    def weigh(self, rows: Rows) -> list[Floats]:
        """The weights (n,) before and after every pilot."""
        weights: list[Floats] = [np.ones(len(rows))]
        for pilot, scale in zip(self.pilots, self.scales, strict=True):
            weights.append(pilot.weigh(rows, weights[-1], scale))
        return weights


class Cleaned(NamedTuple):
    """The statistics of each fold with the wild rows down-weighted."""

    cells: list[Statistics]
    pilot: Pilot
    wild: Floats
    """(T,) rows that lost more than half of their weight."""


def downweight_rows(
    source: RowSource, cells: list[Statistics], n_folds: int, fit: Callable[[Statistics], Pilot]
) -> Cleaned:
    """Alternate between ``fit`` and the rows' weights, starting from the plain ``cells``."""
    n_tasks = cells[0].n_tasks
    plain = result = Cleaned(cells, fit(merge(cells)), np.zeros(n_tasks))
    sample, judge = source.thinned(SAMPLE_ROWS), RowJudge()
    settled = False
    for rounds_left in range(_ROUNDS, -1, -1):
        survey = partial(_survey, judge, result.pilot)
        count, logs, loss, loss_squares = sample.reduce(survey, add_terms)
        # Rare large values may be the very thing to predict. Then dropping them shows as a loss.
        if loss > 2 * np.sqrt(loss_squares):
            return plain
        if settled or not rounds_left:
            break
        scale = _robust_scale(count, logs, result.pilot.solution.shared.noise)
        judge = RowJudge((*judge.pilots, result.pilot), (*judge.scales, scale))
        stacked, wild, moved, limits = source.reduce(partial(_reweigh, judge, n_folds), _merge)
        # If the other rows all hold one value, the wild ones are all there is to the target.
        if ((limits[0] >= limits[1]) & np.isfinite(scale[0])).any():
            return plain
        if moved < 0.1:
            break
        cells = split_folds(stacked, n_tasks, n_folds)
        before, result = result, Cleaned(cells, fit(merge(cells)), wild)
        # Another round can only find rows that the ones just dropped were hiding.
        settled = bool((_typical_noise(result.pilot) >= 0.8 * _typical_noise(before.pilot)).all())
    return result


def _typical_noise(pilot: Pilot) -> Floats:
    return pilot.solution.shared.noise * np.average(
        1 / pilot.weights.weight, weights=pilot.factors.count
    )


def _survey(judge: RowJudge, pilot: Pilot, rows: Rows) -> tuple[Floats, Floats, float, float]:
    """Per task, the rows and their log squared residuals; and the loss against the first pilot."""
    weight: Floats = np.ones(len(rows))
    errors = []
    for earlier, scale in zip(judge.pilots, judge.scales, strict=True):
        error, squares = earlier.leave_out(rows, weight)
        weight = tame(squares / scale[rows.task])
        errors.append(error)
    error, squares = pilot.leave_out(rows, weight)
    n_tasks, count = pilot.factors.n_tasks, np.ones(len(rows)) if rows.count is None else rows.count
    floor = 1e-12 * pilot.solution.shared.noise + 1e-300
    logs = sum_by(rows.task, np.log(squares + floor), n_tasks, count)
    loss = np.zeros(len(rows))
    if errors:
        unit = judge.pilots[0].solution.shared.noise + 1e-300
        loss = ((np.square(error) - np.square(errors[0])) / unit).sum(axis=1)
        loss *= judge.pilots[0].weights.weight[rows.task]
    return sum_by(rows.task, count, n_tasks), logs, count @ loss, count @ np.square(loss)


def _robust_scale(count: Floats, logs: Floats, noise: Floats) -> Floats:
    """(T, q) noise variances from geometric means, which a few wild rows barely move.

    A task's own mean is shrunk towards everyone's and raised by its standard error, so that a
    task that looks quiet by luck does not lose ordinary rows.
    """
    overall = logs.sum(axis=0) / count.sum()
    rows = np.maximum(count, 1e-300)[:, None]
    gap = (logs - overall * count[:, None]) / rows
    excess = count @ np.square(gap) - _LOG_VARIANCE * (np.count_nonzero(count) - 1)
    between = np.maximum(excess / count.sum(), 0)
    trust = rows * between / (rows * between + _LOG_VARIANCE)
    doubt = np.sqrt(between * (1 - trust))
    scale: Floats = np.exp(overall + trust * gap + doubt - _LOG_MEAN)
    return np.where(noise > 0, scale, np.inf)


class _Reweighed(NamedTuple):
    statistics: Statistics
    wild: Floats
    moved: float
    """The largest change in the logarithm of a weight."""
    limits: Floats
    """(2, q) the smallest and largest target among the rows that are not wild."""


def _reweigh(judge: RowJudge, n_folds: int, rows: Rows) -> _Reweighed:
    *_, before, weight = judge.weigh(rows)
    n_tasks = judge.pilots[0].factors.n_tasks
    kept = rows.y[weight >= 0.5]
    return _Reweighed(
        summarize_folds(rows, n_tasks, n_folds, weight),
        sum_by(rows.task, (weight < 0.5).astype(float), n_tasks, rows.count),
        float(np.abs(np.log(weight / before)).max(initial=0)),
        np.stack([kept.min(axis=0, initial=np.inf), kept.max(axis=0, initial=-np.inf)]),
    )


def _merge(parts: list[_Reweighed]) -> _Reweighed:
    statistics, wild, moved, ends = zip(*parts, strict=True)
    limits = np.stack([np.min(ends, axis=0)[0], np.max(ends, axis=0)[1]])
    return _Reweighed(merge(statistics), np.sum(wild, axis=0), max(moved), limits)
