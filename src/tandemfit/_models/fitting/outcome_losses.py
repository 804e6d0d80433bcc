"""The out-of-sample losses of a fit to classes or counts, and the part that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource, add_terms, even_spread
from tandemfit._engine.priors import prior_variance
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import sum_by
from tandemfit._families.count_intervals import RANKS, CountDistribution, calibration_of
from tandemfit._families.counts import Counts
from tandemfit._families.lines import Lines
from tandemfit._families.outcome import Outcome, with_offset
from tandemfit._families.propagation import Propagated, Solver, propagate
from tandemfit._families.reliability import tally
from tandemfit._families.sites import Normal
from tandemfit._families.working import Beliefs, Kept, Predictor
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._robust.odd_tasks import TaskWeights
from tandemfit._uncertainty.assessment import MODEL, Assessment, unit_sums
from tandemfit._uncertainty.widths import Widths

_JOB_ROWS = 1 << 16
_CALIBRATION_ROWS = 4000
"""They place a 90% interval's coverage to half a point."""


class Contender(NamedTuple):
    """The model or a baseline, with what refits it."""

    fit: Propagated[Any]
    solver: Solver[Any]


class Seen(NamedTuple):
    """What a fit believes of some of its rows."""

    fitted: Normal
    held: Normal
    """In a fit without the row, or without its fold."""
    scored: Bools | None = None
    """The rows that some fold holds out; ``None`` for leave-one-out."""
    factor: Floats | float = 1.0
    """(n, 1) on the losses of ``held``."""

    def take(self, span: slice) -> "Seen":
        fitted, held = (
            Normal(own.mean[span], own.variance[span]) for own in (self.fitted, self.held)
        )
        scored = None if self.scored is None else self.scored[span]
        return Seen(
            fitted,
            held,
            scored,
            self.factor[span] if isinstance(self.factor, np.ndarray) else self.factor,
        )


View = Callable[[Rows], Seen]


@dataclass(frozen=True)
class Losses:
    method: str
    errors: Assessment
    train: Floats
    """(T, K) means."""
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
    views: Sequence[View]

    def __call__(self, rows: Rows) -> tuple[Floats, ...]:
        found, step = [see(rows) for see in self.views], max(_JOB_ROWS, 4 * len(self.count))

        def some(start: int) -> tuple[Floats, ...]:
            span = slice(start, start + step)
            return self._sums(rows.take(span), [own.take(span) for own in found])

        return add_terms([*parallel_map(some, range(0, max(len(rows), 1), step))])

    def _sums(self, rows: Rows, found: list[Seen]) -> tuple[Floats, ...]:
        outcome, n_tasks = self.outcome, len(self.count)
        train = summed_loss(outcome, rows, found[MODEL].fitted, n_tasks)
        actual, scored = outcome.actual(rows.y), found[MODEL].scored
        predicted = [outcome.predicted(rows, own.held) for own in found]
        losses = [
            outcome.loss(actual, mean) * own.factor * self._resized(rows, own)
            for mean, own in zip(predicted, found, strict=True)
        ]
        weight = (np.ones(len(rows)) if rows.count is None else rows.count) * (
            True if scored is None else scored
        )
        bounded = not isinstance(outcome, Counts)
        return (
            train,
            np.array(scored is not None),
            self._ranks(rows, found[MODEL].held, weight),
            tally(predicted[MODEL], actual, weight[:, None], bounded=bounded),
            *unit_sums(rows.task, n_tasks, np.stack(losses, axis=1), None, weight),
        )

    def _resized(self, rows: Rows, seen: Seen) -> Floats | float:
        """(n, K) the loss of a new row over that of one that was left out of its task.

        With a leverage h, the variance of the error is 1 + h times the noise for the one, and
        1 / (1 − h) times for the other. Only the task's level is sure to carry over to a new row.
        A deviance is in proportion to that variance; a log loss hardly depends on it.
        """
        if seen.scored is not None or not isinstance(self.outcome, Counts):
            return 1.0
        leverage = 1 - seen.fitted.variance / np.maximum(seen.held.variance, 1e-300)
        return 1 - np.square(np.clip(leverage, 0, 1 / self.count[rows.task, None]))

    def _ranks(self, rows: Rows, belief: Normal, weight: Floats) -> Floats:
        ranks, outcome = np.zeros((len(self.whole), len(RANKS))), self.outcome
        if isinstance(outcome, Counts):
            some = np.flatnonzero(even_spread(len(rows)) < self.share)
            mean, variance = with_offset(belief, rows)
            for k, whole in enumerate(self.whole):
                own = Normal(mean[some, k], variance[some, k])
                spread = CountDistribution.of(own, outcome.scale[k], outcome.excess[k], whole)
                ranks[k] = spread.ranks(rows.y[some, k], weight[some])
        return ranks


def views_of(contenders: Sequence[Contender], n_folds: int) -> list[View]:
    """By folds if there are any. Otherwise each row's cavity is its leave-one-out posterior."""
    folds = []
    if n_folds:
        (sizes,) = contenders[MODEL].fit.working.reduce(partial(_fold_sizes, n_folds), add_terms)
        folds = np.flatnonzero(sizes[1:] * (sizes[1:] < sizes.sum())).tolist()
    return [
        partial(
            _see, fit.working.beliefs(fit.latents), {k: _without(k, fit, solver) for k in folds}
        )
        for fit, solver in contenders
    ]


def _see(beliefs: Beliefs, folds: dict[int, Predictor], rows: Rows) -> Seen:
    fitted, left_out = beliefs(rows)
    if not folds:
        return Seen(fitted, left_out)
    held, scored = Normal(*map(np.array, left_out)), np.zeros(len(rows), bool)
    for fold, predictor in folds.items():
        if (own := rows.in_fold(fold)).any():
            held.mean[own], held.variance[own] = predictor(rows, own)
            scored |= own
    return Seen(fitted, held, scored)


def assess(
    source: RowSource, views: Sequence[View], outcome: Outcome, whole: Bools, count: Floats
) -> Losses:
    """Of the model and its two baselines, whose tasks have ``count`` (T,) rows in ``source``."""
    judge = _Judge(outcome, whole, count, _CALIBRATION_ROWS / source.n_rows, views)
    train, folded, ranks, found, *sums = source.reduce(judge, add_terms)
    return Losses(
        "folds" if folded else "loo",
        Assessment.of_units(tuple(sums)),
        _means(train, count),
        np.array([calibration_of(own) for own in ranks]),
        found,
    )


def _means(sums: Floats, count: Floats) -> Floats:
    """(T, K) A task without rows gets the mean of all."""
    overall = np.tile(sums.sum(axis=0) / max(count.sum(), 1e-300), (len(count), 1))
    return np.divide(sums, count[:, None], out=overall, where=count[:, None] > 0)


def summed_loss(outcome: Outcome, rows: Rows, belief: Normal, n_tasks: int) -> Floats:
    """(T, K)"""
    loss = outcome.loss(outcome.actual(rows.y), outcome.predicted(rows, belief))
    return sum_by(rows.task, loss, n_tasks, rows.count)


def new_task_loss(
    outcome: Outcome, latents: Sequence[Lines], rows: Rows, doubt: Floats | float = 0.0
) -> Floats:
    """(K,) were each row's task unseen; NaN if there is no other. Terms add their ``doubt``."""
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
    belief = Normal(np.column_stack(means), np.column_stack(variances) + doubt)
    loss = outcome.loss(outcome.actual(rows.y), outcome.predicted(rows, belief))
    return np.asarray(np.average(loss, axis=0, weights=rows.count))


def _fold_sizes(n_folds: int, rows: Rows) -> tuple[Floats]:
    assert rows.fold is not None
    return (np.bincount(rows.fold + 1, minlength=n_folds + 1) * 1.0,)


def _without(fold: int, fit: Propagated[Any], solver: Solver[Any]) -> Predictor:
    """A refit from the sites of all rows. Where each sweep is a pass over files, it gets one."""
    working = fit.working.outside(fold)
    most = 4 if isinstance(working, Kept) else 1
    refit = propagate(working, fit.outcome, solver, tolerance=0.3, most=most, start=fit.latents)
    return working.predictor(refit.latents)


def working_fit(lines: Lines, losses: Losses, new_task: Floats, column: int) -> GroupFit:
    """One linear predictor, as the Gaussian fit to its working rows."""
    statistics, scaling, errors = lines.statistics, lines.factors.scaling, losses.errors
    n_tasks, one = statistics.n_tasks, slice(column, column + 1)
    # The loss on new tasks rests on a fit to all of them, so it can come out too low.
    known = errors.squares[:, MODEL].sum() / max(errors.count.sum(), 1e-300)
    new_task = new_task * np.maximum(known / (new_task.sum() + 1e-300), 1)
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
        train=losses.train[:, one],
        test=_means(errors.squares[:, MODEL, one], errors.count),
        method=losses.method,
        errors=replace(errors, squares=errors.squares[..., one]),
        widths=Widths.normal(statistics),
        notes=(),
        chosen_error=new_task[one],
    )
    vars(fit)["factors"] = lines.factors
    return fit
