"""The out-of-sample losses of a fit to classes or counts, and the part that it leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.passes import add_terms, even_spread
from tandemfit._engine.priors import prior_variance
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import sum_by
from tandemfit._families.count_intervals import RANKS, CountDistribution, calibration_of
from tandemfit._families.counts import Counts, with_offset
from tandemfit._families.lines import Lines
from tandemfit._families.outcome import Outcome
from tandemfit._families.propagation import Propagated, Solver, propagate
from tandemfit._families.reliability import tally
from tandemfit._families.sites import Normal
from tandemfit._families.working import Beliefs, Kept, Latent, belief_at
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._robust.odd_tasks import TaskWeights
from tandemfit._uncertainty.assessment import MODEL, Assessment, unit_sums
from tandemfit._uncertainty.widths import Widths

_CALIBRATION_ROWS = 4000
"""They place a 90% interval's coverage to half a point."""


class Contender(NamedTuple):
    """The model or a baseline, with what refits it."""

    fit: Propagated[Any]
    solver: Solver[Any]


@dataclass(frozen=True)
class Losses:
    method: str
    errors: Assessment
    train: Floats
    """(T, K) sums."""
    calibration: Floats
    """(q, RANKS) for counts."""
    reliability: Floats
    """A ``tally`` of the rows that were scored."""


@dataclass(frozen=True)
class _Judge:
    """Scores batches of rows. It can be pickled."""

    outcome: Outcome
    whole: Bools
    count: Floats
    """(T,) the tasks' rows."""
    share: float
    """Of the rows, that calibrate intervals."""
    fitted: Sequence[Beliefs]
    """The model's; then the baselines', unless there are folds."""
    folds: dict[int, list[Sequence[Latent]]]

    def __call__(self, rows: Rows) -> tuple[Floats, ...]:
        found = [beliefs(rows) for beliefs in self.fitted]
        train = summed_loss(self.outcome, rows, found[MODEL][0], len(self.count))
        if not self.folds:
            return train, *self._sums(rows, [own[1] for own in found], self._resized(rows, found))
        parts = []
        for fold, fits in self.folds.items():
            held = rows.take(rows.in_fold(fold))
            parts.append(self._sums(held, [belief_at(latents, held) for latents in fits]))
        return train, *add_terms(parts)

    def _sums(
        self, rows: Rows, beliefs: list[Normal], factor: Floats | float = 1.0
    ) -> tuple[Floats, ...]:
        outcome, actual = self.outcome, self.outcome.actual(rows.y)
        predicted = [outcome.predicted(rows, belief) for belief in beliefs]
        losses = np.stack([outcome.loss(actual, own) for own in predicted], axis=1)
        weight = np.ones((len(rows), 1)) if rows.count is None else rows.count[:, None]
        found = tally(predicted[MODEL], actual, weight, bounded=not isinstance(outcome, Counts))
        sums = unit_sums(rows.task, len(self.count), losses * factor, None, rows.count)
        return self._ranks(rows, beliefs[MODEL]), found, *sums

    def _resized(self, rows: Rows, found: list[tuple[Normal, Normal]]) -> Floats | float:
        """(n, 3, K) the loss of a new row over that of one that was left out of its task.

        With a leverage h, the variance of the error is 1 + h times the noise for the one, and
        1 / (1 − h) times for the other. Only the task's level is sure to carry over to a new row.
        A deviance is in proportion to that variance; a log loss hardly depends on it.
        """
        if not isinstance(self.outcome, Counts):
            return 1.0
        leverage = np.stack(
            [1 - own.variance / np.maximum(out.variance, 1e-300) for own, out in found], 1
        )
        return 1 - np.square(np.clip(leverage, 0, 1 / self.count[rows.task, None, None]))

    def _ranks(self, rows: Rows, belief: Normal) -> Floats:
        ranks, outcome = np.zeros((len(self.whole), len(RANKS))), self.outcome
        if isinstance(outcome, Counts):
            some = np.flatnonzero(even_spread(len(rows)) < self.share)
            belief, count = (
                with_offset(belief, rows),
                None if rows.count is None else rows.count[some],
            )
            for k, whole in enumerate(self.whole):
                own = Normal(belief.mean[some, k], belief.variance[some, k])
                spread = CountDistribution.of(own, outcome.scale[k], outcome.excess[k], whole)
                ranks[k] = spread.ranks(rows.y[some, k], count)
        return ranks


def assess(contenders: Sequence[Contender], outcome: Outcome, whole: Bools, n_folds: int) -> Losses:
    """By folds if there are any. Otherwise each row's cavity is its leave-one-out posterior."""
    working = contenders[MODEL].fit.working
    count, folds = contenders[MODEL].fit.latents[0].statistics.count, {}
    if n_folds:
        (sizes,) = working.reduce(partial(_fold_sizes, n_folds), add_terms)
        used = np.flatnonzero(sizes[1:] * (sizes[1:] < sizes.sum())).tolist()
        folds = {fold: [_without(fold, *own) for own in contenders] for fold in used}
    fitted = [fit.working.beliefs(fit.latents) for fit, _ in contenders[: 1 if folds else None]]
    n_rows = len(working.rows) if isinstance(working, Kept) else working.source.n_rows
    judge = _Judge(outcome, whole, count, _CALIBRATION_ROWS / n_rows, fitted, folds)
    train, ranks, found, *sums = working.reduce(judge, add_terms)
    calibration = np.array([calibration_of(own) for own in ranks])
    errors = Assessment.of_units(tuple(sums))
    return Losses("folds" if folds else "loo", errors, train, calibration, found)


def summed_loss(outcome: Outcome, rows: Rows, belief: Normal, n_tasks: int) -> Floats:
    """(T, K)"""
    loss = outcome.loss(outcome.actual(rows.y), outcome.predicted(rows, belief))
    return sum_by(rows.task, loss, n_tasks, rows.count)


def new_task_loss(outcome: Outcome, latents: Sequence[Lines], rows: Rows) -> Floats:
    """(K,) were each of these rows' tasks unseen; NaN if there is no other."""
    n_tasks = latents[0].statistics.n_tasks
    if n_tasks < 2:
        return np.full(len(latents), np.nan)
    design, means, variances = latents[0].factors.scaling.design(rows.x), [], []
    for own in latents:
        shared, scaling = own.solution.shared, own.factors.scaling
        population = design @ shared.coef[:, 0] + scaling.centre[-1]
        # A task drew the population towards itself, by its share of all the tasks.
        means.append(population - (own.mean(rows) - population) / (n_tasks - 1))
        variances.append(prior_variance(own.solution.prior, design))
        variances[-1] += shared.variance_of(design[None])[0]
    belief = Normal(np.column_stack(means), np.column_stack(variances))
    loss = outcome.loss(outcome.actual(rows.y), outcome.predicted(rows, belief))
    return np.asarray(np.average(loss, axis=0, weights=rows.count))


def _fold_sizes(n_folds: int, rows: Rows) -> tuple[Floats]:
    assert rows.fold is not None
    return (np.bincount(rows.fold + 1, minlength=n_folds + 1) * 1.0,)


def _without(fold: int, fit: Propagated[Any], solver: Solver[Any]) -> Sequence[Latent]:
    """A refit from the sites of all rows. Where each sweep is a pass over files, it gets one."""
    working = fit.working.outside(fold)
    most = 4 if isinstance(working, Kept) else 1
    refit = propagate(working, fit.outcome, solver, tolerance=0.3, most=most, start=fit.latents)
    return refit.latents


def working_fit(lines: Lines, losses: Losses, new_task: Floats, column: int) -> GroupFit:
    """One linear predictor, as the Gaussian fit to its working rows."""
    statistics, scaling, errors = lines.statistics, lines.factors.scaling, losses.errors
    n_tasks, one = statistics.n_tasks, slice(column, column + 1)
    scored = np.where(errors.count > 0, errors.count, np.nan)[:, None]
    fit = GroupFit(
        statistics=statistics,
        scaling=scaling,
        weights=TaskWeights.equal(n_tasks),
        wild=np.zeros(n_tasks),
        rule=lines.solution,
        reference=lines.solution,
        coef=scaling.to_user(lines.coef),
        population=scaling.to_user(lines.solution.population),
        noise=np.ones((n_tasks, 1)),
        noise_prior=NoisePrior(np.ones(1), np.ones(1)),
        train=losses.train[:, one] / np.maximum(statistics.count, 1e-300)[:, None],
        test=errors.squares[:, MODEL, one] / scored,
        method=losses.method,
        errors=replace(errors, squares=errors.squares[..., one]),
        widths=Widths.normal(statistics),
        notes=(),
        chosen_error=new_task[one],
    )
    vars(fit)["factors"] = lines.factors
    return fit
