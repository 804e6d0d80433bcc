"""One intercept for each level, across all the rows and all the ``share_within`` groups.

Where a joint fit saw only some of the rows, the intercepts are fitted again, beside those of the
tasks, to rows without features. Many more of those fit in memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import Mapped, RowSource, gather
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._errors import notify
from tandemfit._families.family import offset_of
from tandemfit._models.fitted.terms import Intercepts
from tandemfit._models.fitting.terms.design import SAMPLE_CELLS, intercepts_of
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.passes import Cells, Offsets, times_task_weight
from tandemfit._solving.joint import JointPosterior, JointSolver
from tandemfit._solving.loop import ROUGH, iterate, settle
from tandemfit._solving.working import belief_at, guessed, held_in
from tandemfit._terms.design import Design


def share_levels(joints: list[JointFit]) -> list[JointFit]:
    first = joints[0]
    if not first.group.schema.levels:
        return joints
    rows, is_final = first.rows, first.complete and len(joints) == 1
    splits = [fit.latents for fit in (first.model, *first.refits.values())]
    if not is_final:
        rows, splits = _fit_again(joints)
    kept = [rows.repeats, *(rows.repeats * ~held_in(rows, k) for k in first.folds.held)]
    levels: list[Intercepts | None] = [
        intercepts_of([own.fit for own in latents], latents[0].design, count)
        for latents, count in zip(splits, kept, strict=False)
    ]
    if levels[0] is not None and splits[0][0].row_variance is not None:
        of_lines = first.line_variance_of_rows if is_final else _of_tasks(splits[0], rows)
        levels[0] = _with_variance_of(splits[0], levels[0], rows, of_lines)
    return [replace(joint, levels=levels) for joint in joints]


def _fit_again(joints: list[JointFit]) -> tuple[Rows, list[list[JointPosterior]]]:
    """The rows without features, and the fits to them: for each split that the lines read."""
    group = max(joints, key=lambda joint: joint.group.count.sum())
    schema, family, source = group.group.schema, group.model.family.frozen(), group.group.source
    if family.squared_loss:
        # Rows that agree in fold, task and levels count only through their sums.
        each = [_bare(joint, len(joint.splits)).reduce(Cells.of, Cells.merge) for joint in joints]
        (rows, within), folds = Cells.merge(each).means(), group.folds.held
    else:
        share = SAMPLE_CELLS / (source.n_rows * (10 + 2 * len(schema.levels)))
        if share < 1:
            notify(
                f"The random intercepts were learned from {share:.0%} of the rows, which is as "
                "many as fit in memory. The tasks' lines were learned from all."
            )
        rows, within, folds = Rows.join([gather(_bare(j, 1), share) for j in joints]), None, []
    assert rows.level is not None
    ones, sizes = (
        np.full((len(rows), 1), float(group.group.method.intercept)),
        map(len, schema.levels),
    )
    design = Design.of_intercepts(ones, rows.task, schema.n_tasks, rows.level, (*sizes,))
    q, splits = len(schema.target_names), list[list[JointPosterior]]()
    for i, fold in enumerate([None, *folds]):
        columns = slice(i * q, i * q + q)
        working = guessed(replace(rows, y=rows.y[:, columns]), family, 0 * family.level)
        solver = JointSolver(design, family, within=None if within is None else within[:, columns])
        if fold is None:
            splits.append(settle(working, family, solver).latents)
        else:
            splits.append(
                iterate(working.outside(fold), family, solver, ROUGH, 1, splits[0]).latents
            )
    return rows, splits


def _bare(joint: JointFit, n_splits: int) -> RowSource:
    """A group's rows, with each split's slopes, curves and shared intercept as their offsets."""
    group, scaling, lines = joint.group, joint.terms.scaling, []
    assert group.rows is not None
    for fit in (fit for split in joint.splits[:n_splits] for fit in split):
        slopes = fit.coef(joint.terms.design)[:, 1:] * scaling.gain
        level = fit.shared[0] - slopes @ scaling.centre[: len(scaling.gain)]
        lines.append(np.column_stack([level, slopes]))
    curves, weighed = (
        joint.offsets(n_splits, levels=False),
        partial(times_task_weight, group.task_weight),
    )
    strip = partial(_stripped, np.stack(lines, axis=-1), curves, group.tasks)
    return Mapped(Mapped(group.rows, weighed), strip)


def _stripped(lines: Floats, curves: Offsets, tasks: Ints, rows: Rows) -> Rows:
    offset = offset_of(rows) + curves(rows) + linear_prediction(rows.x, rows.task, lines)
    x, weight = np.zeros((len(rows), 0)), rows.trust
    return replace(rows, x=x, task=tasks[rows.task], offset=offset, weight=weight)


def _of_tasks(latents: Sequence[JointPosterior], rows: Rows) -> Floats:
    """(n, K) the variances of the tasks' intercepts."""
    each = [1 / (np.bincount(rows.task, p.weight) + 1 / p.fit.variances.own[0]) for p in latents]
    return np.column_stack(each)[rows.task] * latents[0].design.lines


def _with_variance_of(
    joint: Sequence[JointPosterior], intercepts: Intercepts, rows: Rows, of_lines: Floats
) -> Intercepts:
    """Set the noise that a level's rows seem to have, so that predictions are as sure as the fit.

    A prediction adds the variances of its lines and its levels, which overlap where those are
    nested. The mean of a count depends on that sum, so it must not run high.
    """
    weight = np.column_stack([own.weight for own in joint])
    wanted = (weight * (belief_at(joint, rows).variance - of_lines)).sum(axis=0)
    noise = rows.repeats.sum() / weight.sum(axis=0)
    for _ in range(4):
        found = (weight * replace(intercepts, noise=noise).variance(rows.level)).sum(axis=0)
        noise = noise * np.clip(wanted / np.maximum(found, 1e-300), 0.3, 1.5)
    return replace(intercepts, noise=noise)
