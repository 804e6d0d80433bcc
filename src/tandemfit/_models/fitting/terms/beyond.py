"""Hold out whole tasks: what is best for a known task often fails on a new one."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.rows import Rows
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.automatic import Taming
from tandemfit._models.fitting.group import LinesFit
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.trees import boost
from tandemfit._solving.joint import JointPosterior
from tandemfit._solving.working import Kept
from tandemfit._terms.boosting import MANY_ROWS
from tandemfit._terms.forest import Trees

_TASK_FOLDS = 3
FOLDS_EXCESS = 1 / (2 * _TASK_FOLDS - 1)
"""The share of the gap between the held-out loss and the training loss that comes from leaving a
fold out. Where estimation costs e, it adds e k / (k − 1) to the one and takes e from the other."""
_FEWEST_TASKS = 8
"""Fewer cannot tell one blend from another."""


@dataclass(frozen=True)
class NewTasks:
    """One group's rows, each predicted without its task. Their tasks have the schema's codes."""

    rows: Rows
    belief: Normal
    trees: tuple[Trees | None, ...]


def _refit(joint: JointFit, absent: Bools) -> list[JointPosterior]:
    working = joint.model.working
    assert isinstance(working, Kept)
    working = replace(working, rows=replace(working.rows, fold=absent - 1))
    return replace(joint.model, working=working).without(0, most=1).latents


def _belief(latents: list[JointPosterior], rows: Rows) -> Normal:
    variances = [np.zeros(len(rows)) if p.row_variance is None else p.row_variance for p in latents]
    means = np.column_stack([p.mean(rows) for p in latents])
    return Normal(means, np.column_stack(variances).clip(0))


def _of_schema(joint: JointFit, index: Bools) -> Rows:
    rows = joint.rows.take(index)
    return replace(rows, task=joint.group.tasks[rows.task])


def as_new_tasks(schema: Schema, x: Floats, taming: Taming | None = None) -> Floats:
    """Training rows with their flagged holes filled as a new task's are, by the overall mean."""
    if schema.means is None or not (names := schema.layout.flagged & schema.encoder.spans.keys()):
        return x
    x, fill = x.copy(), schema.means[-1:] if taming is None else taming(schema.means[-1:])
    for span in map(schema.encoder.unflagged, names):
        x[x[:, span.stop] == 1, span] = fill[:, span]
    return x


def hold_out_tasks(joint: JointFit, fit: LinesFit, taming: Taming) -> NewTasks | None:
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

    x = as_new_tasks(joint.group.schema, rows.x, taming)
    slopes = np.column_stack([joint.terms.line(own)[1:] for own in joint.splits[0]])
    belief.mean[:] += (x - rows.x) @ slopes

    def features(k: int) -> tuple[Floats, Floats]:
        return (both := np.column_stack([x, *levels[k]])), both

    boosted = boost(joint, fit.family, belief, belief.mean, features, fold)
    held = Normal(boosted.held[fold >= 0], belief.variance[fold >= 0])
    return NewTasks(_of_schema(joint, fold >= 0), held, boosted.trees)
