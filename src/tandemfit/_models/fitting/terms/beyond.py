"""Hold out whole tasks, and the last period: what is best for a known task often fails there."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.rows import Rows
from tandemfit._families.sites import Normal
from tandemfit._models.fitting.group import LinesFit
from tandemfit._models.fitting.held_out import RowPredictions
from tandemfit._models.fitting.terms.design import design_of
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.trees import boost, known_features
from tandemfit._solving.joint import JointPosterior
from tandemfit._solving.working import Kept
from tandemfit._terms.boosting import MANY_ROWS
from tandemfit._terms.forest import Trees
from tandemfit._uncertainty.assessment import MODEL

_TASK_FOLDS = 3
_FEWEST_TASKS = 8
"""Fewer cannot tell one blend from another."""
_EARLY = 0.8
"""The share of the rows from which the rest are predicted."""
_FEWEST_LATE = 20


@dataclass(frozen=True)
class Beyond:
    """One group's rows that were held out so. Their tasks have the schema's codes."""

    rows: Rows
    belief: Normal


@dataclass(frozen=True)
class NewTasks(Beyond):
    trees: tuple[Trees | None, ...]


@dataclass(frozen=True)
class LastPeriod(Beyond):
    """The ``belief`` is with the clock stopped where the earlier rows end."""

    trend: Floats
    """(n, K) what the clock's slope would add."""
    gap: Floats
    """(n, K) from the belief to the trees alone."""
    ahead: Floats
    """(n,) how far after those rows."""


def _refit(joint: JointFit, absent: Bools) -> list[JointPosterior]:
    working = joint.model.working
    assert isinstance(working, Kept)
    working = replace(working, rows=replace(working.rows, fold=absent - 1))
    return replace(joint.model, working=working).without(0).latents


def _belief(latents: list[JointPosterior], rows: Rows) -> Normal:
    variances = [np.zeros(len(rows)) if p.row_variance is None else p.row_variance for p in latents]
    means = np.column_stack([p.mean(rows) for p in latents])
    return Normal(means, np.column_stack(variances).clip(0))


def _of_schema(joint: JointFit, index: Bools) -> Rows:
    rows = joint.rows.take(index)
    return replace(rows, task=joint.group.tasks[rows.task])


def hold_out_tasks(joint: JointFit, fit: LinesFit) -> NewTasks | None:
    rows, order = joint.rows, joint.terms.order.tasks
    sizes = np.bincount(rows.task, rows.repeats)
    if np.count_nonzero(sizes) < _FEWEST_TASKS:
        return None
    # Dealt by size, so that no fold gets all the large ones.
    rank = np.argsort(order[np.argsort(-sizes[order], kind="stable")])
    fold: Ints = rank[rows.task] % _TASK_FOLDS
    if len(rows) >= MANY_ROWS:
        fold = np.where(fold == _TASK_FOLDS - 1, 0, -1)
    belief, folds = _belief(joint.model.latents, rows), range(fold.max() + 1)
    levels = np.zeros((belief.mean.shape[1], len(joint.terms.n_levels), len(rows)))
    for k, latents in zip(
        folds, parallel_map(lambda k: _refit(joint, fold == k), folds), strict=True
    ):
        # Rows that are never held out only train the trees, and need their levels too.
        own, found = (fold == k) | (fold < 0), _belief(latents, rows)
        belief.mean[own], belief.variance[own] = found.mean[own], found.variance[own]
        for effects, latent in zip(levels, latents, strict=True):
            effects[:, own] = latent.design.of_levels(latent.fit.effects)[:, own]

    def features(k: int) -> tuple[Floats, Floats]:
        return (both := np.column_stack([rows.x, *levels[k]])), both

    boosted = boost(joint, fit.family, belief, belief.mean, features, fold)
    held = Normal(boosted.held[fold >= 0], belief.variance[fold >= 0])
    return NewTasks(_of_schema(joint, fold >= 0), held, boosted.trees)


def hold_out_last_period(joint: JointFit, fit: LinesFit, clock: int) -> LastPeriod | None:
    """By the feature ``clock``, or for -1 by the folds, which are then blocks of time."""
    rows, terms, predictions = joint.rows, joint.terms, fit.predictions
    assert rows.fold is not None and isinstance(predictions, RowPredictions)
    when = rows.x[:, clock] if clock >= 0 else rows.fold * 1.0
    first_late = np.quantile(when, _EARLY + 1e-9, weights=rows.repeats, method="inverted_cdf")
    late = when >= first_late
    if np.count_nonzero(late) < _FEWEST_LATE or 3 * np.count_nonzero(~late) < len(rows):
        return None
    latents, ahead = _refit(joint, late), when[late] - when[~late].max()
    stopped, fits = rows.take(late), [terms.straightened(p.fit) for p in latents]
    trend = np.zeros((len(stopped), len(fits)))
    if clock >= 0:
        stopped.x[:, clock] -= ahead
        slopes = np.column_stack([own.coef(terms.design)[:, 1 + clock] for own in fits])
        trend = slopes[stopped.task] * terms.scaling.gain[clock] * ahead[:, None]
    design = design_of(terms.scaling, terms.n_tasks, (), terms.basis, terms.slopes, stopped)
    whole = latents[0].design
    design = replace(design, level=whole.level[late], n_levels=whole.n_levels)

    seen = predictions.views[MODEL](rows)
    belief = Normal(*map(np.array, seen.held))
    belief.mean[late] = np.column_stack([own.predict(design) for own in fits])
    belief.variance[late] = _belief(latents, rows).variance[late]
    full = predictions.refitted and len(rows) >= MANY_ROWS

    def features(k: int) -> tuple[Floats, Floats]:
        found = known_features(joint, seen, k, informed=predictions.refitted, full=full)[0]
        if predictions.refitted:
            found[late, rows.x.shape[1]] = belief.mean[late, k] - fits[k].common(design)
            found[late, found.shape[1] - len(design.n_levels) :] = design.of_levels(
                fits[k].effects
            ).T
        if full:
            found[late, -1 - len(design.n_levels)] = belief.mean[late, k]
        return found, found

    gap = boost(joint, fit.family, belief, belief.mean, features, late - 1, trial=True).gap[late]
    held = Normal(belief.mean[late], belief.variance[late])
    return LastPeriod(_of_schema(joint, late), held, trend, gap, ahead)
