"""Down-weight outliers: those whose leave-one-out residuals lie beyond the tail of the others'.

Gross errors distort the fit that is to find them. While a few rows hold most of the squared error,
they are therefore cut strictly, as if the noise were normal. The last verdict is then lenient, and
gives back all that skew or heavy tails can explain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import (
    RowSource,
    add_terms,
    join_terms,
    sample_size,
    split_folds,
    summarize_folds,
)
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._robust.far_features import FarFeatures
from tandemfit._robust.fences import by_chance, fences, middle
from tandemfit._robust.judging import Pilot, RowJudge, beyond, fade
from tandemfit._sources.source import Source

STRICT = 4.0
"""Standard deviations."""
_ROUNDS = 4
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
    """(3, T, q) sums of the first, second and fourth powers of the wild targets' errors."""

    @classmethod
    def none(cls, statistics: Statistics) -> "Outliers":
        n, q = statistics.n_tasks, statistics.n_targets
        return cls(np.zeros(n), np.zeros(statistics.n_features), np.zeros((3, n, q)))


class Cleaned(NamedTuple):
    cells: list[Statistics]
    """The statistics of each fold, with the outliers down-weighted."""
    pilot: Pilot
    wild: Outliers
    judge: RowJudge | None = None


def downweight_rows(
    source: RowSource,
    cells: list[Statistics],
    n_folds: int,
    bounds: Floats,
    fit: Callable[[Statistics, Pilot | None], Pilot],
) -> Cleaned:
    """Alternate between ``fit`` and the rows' weights. ``bounds`` (2, d) hold the features.

    If rows with far features all come back, ``fit`` is also given the pilot that predicted them.
    """
    whole = merge(cells)
    sample = source.thinned(sample_size(whole))
    uncut: Cleaned | None = None
    lucky = fade(np.array([[by_chance(source.n_rows)]]))[0]

    def plain(known: Pilot | None = None) -> Cleaned:
        nonlocal uncut
        uncut = uncut or Cleaned(cells, fit(whole, known), Outliers.none(whole))
        return uncut

    def refit(judge: RowJudge) -> Cleaned:
        bare = source.without_folds() if isinstance(source, Source) else source
        if bare.reduce(partial(_lightest, judge), _least) > _UNMOVED * lucky:
            return plain(judge.pilots[0] if len(judge.pilots) == 1 else None)
        stacked, wild = source.reduce(partial(_reweigh, judge, whole.n_tasks, n_folds), _merge)
        cleaned = split_folds(stacked, whole.n_tasks, n_folds)
        return Cleaned(cleaned, fit(merge(cleaned), None), Outliers(*wild), judge)

    judge = RowJudge(FarFeatures.of(sample, bounds, whole, source.n_rows))
    first = result = refit(judge) if len(judge.features.columns) else plain()
    settled = False
    for rounds_left in range(_ROUNDS, -1, -1):
        seen = _Survey(
            whole.n_tasks, *sample.reduce(partial(_survey, judge, result.pilot), join_terms)
        )
        if judge.pilots and seen.lost_signal():
            return first
        if settled or not rounds_left:
            break
        masked = rounds_left > 1 and seen.is_masked()
        strict = masked or (bool(judge.pilots) and seen.is_even())
        limits = seen.strict_limits if strict else seen.lenient_limits()
        judge, before = judge.then(result.pilot, limits), result
        if sample is source and seen.weights(limits).min() > _UNMOVED:
            return plain(result.pilot if result is first else None)
        if (result := refit(judge)).cells is cells:
            break
        # Rows outside the sample may have been hiding others.
        settled = not masked and all(_noise(result.pilot) > _noise(before.pilot) / 2)
    return result


def _noise(pilot: Pilot) -> Floats:
    inverse = np.average(1 / pilot.weights.weight, weights=pilot.factors.count)
    return pilot.solution.shared.noise * inverse


def _survey(judge: RowJudge, pilot: Pilot, rows: Rows) -> tuple[Floats | Ints, ...]:
    verdicts = judge.weigh(rows)
    start, weight = verdicts[0].weight, verdicts[-1].weight
    error, scores = pilot.leave_out(rows, weight, start < 0.5)
    earlier = judge.pilots[0].leave_out(rows, start, start < 0.5)[0] if judge.pilots else error
    count = (start >= 0.5) * (1.0 if rows.count is None else rows.count)
    trust = (judge.pilots or (pilot,))[0].weights.weight[rows.task]
    return rows.task, count, weight, trust, rows.y, scores, error, earlier


@dataclass(frozen=True)
class _Survey:
    """A sample of n rows under the latest pilot."""

    n_tasks: int
    task: Ints
    count: Floats
    """(n,) 0 for a row with far features."""
    weight: Floats
    """(n,) in that pilot."""
    trust: Floats
    """(n,) the task's weight in the first pilot."""
    y: Floats
    scores: Floats
    error: Floats
    earlier: Floats
    """(n, q) the errors of the first pilot."""

    @cached_property
    def _telling(self) -> Floats:
        """(n, q) counts without the targets that equal their median, as most of a sparse one do."""
        return self.count[:, None] * (self.y != middle(self.y, self.count))

    @cached_property
    def _spread(self) -> Floats:
        """(T, q) standard deviations from geometric means, which a few outliers barely move.

        A task's own mean is shrunk towards everyone's and raised by its standard error, so that a
        task that looks quiet by luck does not lose ordinary rows.
        """
        squares = np.square(self.scores)
        squares += 1e-12 * np.median(squares, axis=0) + 1e-300
        count = sum_by(self.task, self._telling, self.n_tasks)
        logs = sum_by(self.task, self._telling * np.log(squares), self.n_tasks)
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
        return np.repeat(STRICT * self._spread[:, None], 2, axis=1)

    def lenient_limits(self) -> Floats:
        """A row must stand out both among all the rows and by its own task's standard."""
        limits = self.strict_limits.copy()
        for j in np.flatnonzero(np.isfinite(self._spread[0])):
            scores, count, spread = self.scores[:, j], self._telling[:, j], self._spread[:, j]
            own = spread[:, None] * fences(scores / spread[self.task], count)
            limits[..., j] = np.maximum(limits[..., j], np.maximum(own, fences(scores, count)))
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

    def lost_signal(self) -> bool:
        """Whether the first pilot clearly predicts better, and not just by its mean.

        Rare large values may be the very thing to predict.
        """
        mass = self.count * self.trust
        now, before = (e - mass @ e / mass.sum() for e in (self.error, self.earlier))
        loss = ((now**2 - before**2) / (mass @ before**2 + 1e-300)).sum(axis=1) * self.trust
        return bool(self.count @ loss > 2 * np.sqrt(self.count @ loss**2))


def _least(values: list[float]) -> float:
    return min(values)


def _lightest(judge: RowJudge, rows: Rows) -> float:
    return float(judge.weigh(rows)[-1].weight.min(initial=1))


_Reweighed = tuple[Statistics, tuple[Floats, ...]]


def _reweigh(judge: RowJudge, n_tasks: int, n_folds: int, rows: Rows) -> _Reweighed:
    weight, error = judge.weigh(rows)[-1]
    index = np.flatnonzero(weight < 1)
    cut, error, lost = rows.take(index), error[index], 1 - weight[index]
    count = np.ones(len(cut)) if cut.count is None else cut.count
    far, gone = judge.features.excess(cut) > 1, count * (lost > 0.5)
    by_feature = np.zeros(rows.x.shape[1])
    by_feature[judge.features.columns] = gone @ far
    mass = count * lost * ~far.any(axis=1)
    powers = np.stack([sum_by(cut.task, error**k, n_tasks, mass) for k in (1, 2, 4)])
    wild = np.bincount(cut.task, gone, n_tasks).astype(float), by_feature, powers
    return summarize_folds(rows, n_tasks, n_folds, weight), wild


def _merge(parts: list[_Reweighed]) -> _Reweighed:
    return merge([part[0] for part in parts]), add_terms([part[1] for part in parts])
