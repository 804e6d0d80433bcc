"""Down-weight outliers: those whose leave-one-out residuals lie beyond the tail of the others'.

Gross errors distort the fit that is to find them. While a few rows hold most of the squared error,
they are therefore cut strictly, as if the noise were normal. The last verdict is then lenient, and
gives back all that skew or heavy tails can explain.

Of what it cuts, an isolated few are errors. Outliers that recur are real, and the fit keeps their
mean. Where the tasks or features tell which rows they strike, they are signal, and stay whole.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import (
    RowSource,
    add_terms,
    gather,
    join_terms,
    sample_size,
    split_folds,
    summarize_folds,
)
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._robust.far_values import FarValues
from tandemfit._robust.fences import ANY_SKEW, by_chance, fences, middle
from tandemfit._robust.judging import PilotFit, RowJudge, beyond, fade
from tandemfit._robust.recurring import Cut, are_predictable, recurring_limits, recurring_side
from tandemfit._sources.source import Source

STRICT = 4.0
"""Standard deviations."""
_ROUNDS = 4
_ROWS_TO_COUNT = 20_000
_UNMOVED = 0.9
"""Weights above this are not worth another fit."""
# The mean and variance of log χ² with one degree of freedom.
LOG_MEAN, _LOG_VARIANCE = -1.2704, 4.9348


def tame(squares: Floats) -> Floats:
    """(n,) the strict weights of squared residuals (n, q), in units of the noise variance."""
    return fade(np.sqrt(squares) / STRICT)


class Outliers(NamedTuple):
    """What was taken out."""

    rows: Floats
    """(T,) those that lost more than half of their weight."""
    by_feature: Floats
    """(d,) the same, for a far value of each feature."""
    powers: Floats
    """(3, T, q) sums of the first, second and fourth powers of the targets' errors."""
    recurring: float = 0.0
    """How many of the ``rows`` are real."""
    shift: Floats | None = None
    """(q,) what the linear predictors gain to keep the mean of those."""
    saving: Floats | float = 0.0
    """(q,) the loss that this saves on an average row."""
    cut: Cut | None = None
    """Those that seem errors here, but may recur across groups."""

    @classmethod
    def none(cls, n_tasks: int, n_features: int, n_targets: int) -> "Outliers":
        return cls(np.zeros(n_tasks), np.zeros(n_features), np.zeros((3, n_tasks, n_targets)))


class Cleaned(NamedTuple):
    cells: list[Statistics]
    """The statistics of each fold, with the outliers down-weighted."""
    pilot: PilotFit
    outliers: Outliers
    judge: RowJudge | None = None


def downweight_rows(
    source: RowSource,
    cells: list[Statistics],
    n_folds: int,
    bounds: Floats,
    fit: Callable[[Statistics], PilotFit],
    *,
    shifts: bool,
    skew: float = ANY_SKEW,
    side: Floats | None = None,
) -> Cleaned:
    """Alternate between ``fit`` and the rows' weights. ``bounds`` (2, d + q) hold the columns.

    Unless the caller ``shifts`` its fit by their mean, outliers that recur get their weight back.
    Other groups may have shown on which ``side`` (q,) they recur.
    """
    whole = merge(cells)
    sample = source.thinned(sample_size(whole))
    none = Outliers.none(whole.n_tasks, whole.n_features, whole.n_targets)
    lucky = fade(np.array([[by_chance(source.n_rows)]]))[0]

    @cache
    def plain() -> Cleaned:
        return Cleaned(cells, fit(whole), none)

    def refit(judge: RowJudge) -> Cleaned:
        bare = source.without_folds() if isinstance(source, Source) else source
        if bare.reduce(partial(_lightest, judge), _least) > _UNMOVED * lucky:
            return plain()
        stacked, sums = source.reduce(partial(_reweigh, judge, whole.n_tasks, n_folds), _merge)
        cleaned = split_folds(stacked, whole.n_tasks, n_folds)
        return Cleaned(cleaned, fit(merge(cleaned)), Outliers(*sums), judge)

    judge = RowJudge(FarValues.of(sample, bounds, whole, source.n_rows))
    result = refit(judge) if len(judge.values.columns) else plain()
    for rounds_left in range(_ROUNDS, 0, -1):
        surveyed = sample.reduce(partial(_survey, judge, result.pilot), join_terms)
        seen = _Survey(whole.n_tasks, *surveyed)
        masked = rounds_left > 1 and seen.is_masked()
        strict = masked or (bool(judge.pilots) and seen.is_even())
        limits = seen.strict_limits if strict else seen.lenient_limits(skew)
        judge, before = judge.then(result.pilot, limits), result
        if sample is source and seen.weights(limits).min() > _UNMOVED:
            return plain()
        if (result := refit(judge)).judge is None:
            return result
        # Rows outside the sample may have been hiding others.
        if not masked and all(_noise(result.pilot) > _noise(before.pilot) / 2):
            break
    some = gather(sample.thinned(_ROWS_TO_COUNT))
    verdict = judge.weigh(some)
    cut = (verdict.weight < 0.5) & ~verdict.far
    found = Cut(verdict.error[cut], some.y[cut], np.maximum(np.floor(some.repeats[cut]), 1))
    own = recurring_side([found], some.repeats.sum(), np.median(np.abs(some.y), axis=0))
    limits = recurring_limits(found, own if side is None else np.where(own, own, side))
    if not limits.any():
        return result._replace(outliers=result.outliers._replace(cut=found))
    restores = not shifts or are_predictable(some, cut)
    return refit(replace(judge, recurring=limits, restores=restores))


def _noise(pilot: PilotFit) -> Floats:
    inverse = np.average(1 / pilot.weights.weight, weights=pilot.factors.count)
    return pilot.solution.shared.noise * inverse


def _survey(judge: RowJudge, pilot: PilotFit, rows: Rows) -> tuple[Floats | Ints, ...]:
    weight, _, far, _ = judge.weigh(rows)
    return rows.task, ~far * rows.repeats, weight, rows.y, pilot.leave_out(rows, weight, far)[1]


@dataclass(frozen=True)
class _Survey:
    """A sample of n rows under the latest pilot."""

    n_tasks: int
    task: Ints
    count: Floats
    """(n,) 0 for a row with far features."""
    weight: Floats
    """(n,) in that pilot."""
    y: Floats
    scores: Floats

    @cached_property
    def _telling(self) -> Floats:
        """(n, q) counts without the targets that equal their median, as most of a sparse one do."""
        return self.count[:, None] * (self.y != middle(self.y, self.count))

    @cached_property
    def _median(self) -> Floats:
        """(q,) Outliers on one side drag the fit away from all the other rows."""
        return np.asarray(np.median(self.scores, axis=0))

    @cached_property
    def _spread(self) -> Floats:
        """(T, q) standard deviations from geometric means, which a few outliers barely move.

        A task's own mean is shrunk towards everyone's and raised by its standard error, so that a
        task that looks quiet by luck does not lose ordinary rows.
        """
        squares = np.square(self.scores - self._median)
        # The median of an odd number is one of them, whose logarithm would outweigh a few others.
        telling = self._telling * (squares > 0)
        squares += 1e-12 * np.median(squares, axis=0) + 1e-300
        count = sum_by(self.task, telling, self.n_tasks)
        logs = sum_by(self.task, telling * np.log(squares), self.n_tasks)
        rows, total = np.maximum(count, 1e-300), np.maximum(count.sum(axis=0), 1e-300)
        overall = logs.sum(axis=0) / total
        gap = (logs - overall * count) / rows
        chance = _LOG_VARIANCE * (np.count_nonzero(count, axis=0) - 1).clip(0)
        between = np.maximum((count * np.square(gap)).sum(axis=0) - chance, 0) / total
        trust = rows * between / (rows * between + _LOG_VARIANCE)
        spread = np.exp((overall + trust * gap + np.sqrt(between * (1 - trust)) - LOG_MEAN) / 2)
        # Without noise, the residuals are rounding.
        noisy = np.exp(overall / 2) > 1e-9 * np.abs(self.y).mean(axis=0)
        return np.where(count.any(axis=0) & noisy, spread, np.inf)

    @cached_property
    def strict_limits(self) -> Floats:
        return np.repeat(STRICT * self._spread[:, None] + np.abs(self._median), 2, axis=1)

    def lenient_limits(self, skew: float) -> Floats:
        """A row must stand out both among all the rows and by its own task's standard."""
        limits = self.strict_limits.copy()
        for j in np.flatnonzero(np.isfinite(self._spread[0])):
            scores, count, spread = self.scores[:, j], self._telling[:, j], self._spread[:, j]
            own = spread[:, None] * fences(scores / spread[self.task], count, skew=skew)
            below, above = overall = fences(scores, count, skew=skew)
            # A large value that stays may draw the fit as far away from its neighbours.
            sizes = np.abs(scores) * ((-below < scores) & (scores < above))
            own = np.maximum(own, np.maximum(overall, sizes.max()))
            limits[..., j] = np.maximum(limits[..., j], own)
        return limits

    def weights(self, limits: Floats) -> Floats:
        return fade(beyond(self.scores, limits[self.task]))

    def is_masked(self) -> bool:
        """Whether a strict cut would remove most of the squared error that the pilot has."""
        squares = self.count[:, None] * np.square(self.scores)
        return bool((self.weights(self.strict_limits) @ squares < self.weight @ squares / 2).any())

    def is_even(self) -> bool:
        """Whether a strict cut takes as much from either side, and so biases no mean."""
        cut = (1 - self.weights(self.strict_limits))[:, None] * self.scores
        net, gross = np.abs(self.count @ cut), self.count @ np.abs(cut)
        return bool((net <= np.minimum(gross / 2, 2.5 * np.sqrt(self.count @ cut**2))).all())


def _least(values: list[float]) -> float:
    return min(values)


def _lightest(judge: RowJudge, rows: Rows) -> float:
    return float(judge.weigh(rows).weight.min(initial=1))


_Reweighed = tuple[Statistics, tuple[Floats, Floats, Floats]]


def _reweigh(judge: RowJudge, n_tasks: int, n_folds: int, rows: Rows) -> _Reweighed:
    weight, error, *_ = judge.weigh(rows)
    index = np.flatnonzero(weight < 1)
    cut, error, lost = rows.take(index), error[index], 1 - weight[index]
    far, gone = judge.values.excess(cut)[0] > 1, cut.repeats * (lost > 0.5)
    by_feature = np.zeros(rows.x.shape[1])
    by_feature[judge.values.columns[: far.shape[1]]] = gone @ far
    mass = cut.repeats * lost * ~far.any(axis=1)
    powers = np.stack([sum_by(cut.task, error**k, n_tasks, mass) for k in (1, 2, 4)])
    sums = np.bincount(cut.task, gone, n_tasks).astype(float), by_feature, powers
    return summarize_folds(rows, n_tasks, n_folds, weight), sums


def _merge(parts: list[_Reweighed]) -> _Reweighed:
    return merge([part[0] for part in parts]), add_terms([part[1] for part in parts])
