"""Hold out whole tasks: what is best for a known task often fails on a new one."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.rows import Rows
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.automatic import Taming
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.trees import boost
from tandemfit._solving.working import Kept
from tandemfit._terms.boosting import MANY_ROWS
from tandemfit._terms.forest import Trees
from tandemfit._terms.new_tasks import predict_without_tasks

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


def hold_out_tasks(joint: JointFit, taming: Taming) -> NewTasks | None:
    rows, order = joint.rows, joint.terms.order.tasks
    sizes = np.bincount(rows.task, rows.repeats)
    if np.count_nonzero(sizes) < _FEWEST_TASKS:
        return None
    # Dealt by size, so that no fold gets all the large ones.
    rank = np.argsort(order[np.argsort(-sizes[order], kind="stable")])
    fold: Ints = rank[rows.task] % _TASK_FOLDS
    if len(rows) >= MANY_ROWS:
        fold = np.where(fold == _TASK_FOLDS - 1, 0, -1)
    working, variance = joint.model.working, not joint.model.family.squared_loss
    assert isinstance(working, Kept)
    found = [
        predict_without_tasks(own.design, y, own.weight, own.fit, fold, variance=variance)
        for own, y in zip(joint.model.latents, working.sites.response.T, strict=True)
    ]
    means, variances, levels = zip(*found, strict=True)
    belief = Normal(np.column_stack(means), np.column_stack(variances))
    x = as_new_tasks(joint.group.schema, rows.x, taming)
    slopes = np.column_stack([joint.terms.line(own)[1:] for own in joint.splits[0]])
    belief.mean[:] += (x - rows.x) @ slopes

    def features(k: int) -> tuple[Floats, Floats]:
        return (both := np.column_stack([x, *levels[k]])), both

    boosted = boost(joint, joint.model.family, belief, belief.mean, features, fold)
    held = Normal(boosted.held[fold >= 0], belief.variance[fold >= 0])
    return NewTasks(_of_schema(joint, fold >= 0), held, boosted.trees)
