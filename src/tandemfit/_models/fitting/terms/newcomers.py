"""Give new tasks their own curves, and new levels their intercepts. What is known stays."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._families.family import offset_of
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.terms.design import design_of, intercepts_of
from tandemfit._models.fitting.terms.passes import Offsets
from tandemfit._solving.joint import JointSolver
from tandemfit._solving.loop import settle
from tandemfit._solving.working import guessed
from tandemfit._terms.joint import Variances


def placed(values: NDArray[Any], place: Ints, size: int, fill: float = 0) -> NDArray[Any]:
    """With entry t moved to ``place[t]``, among new ones."""
    result = np.full((size, *values.shape[1:]), fill, values.dtype)
    result[place] = values
    return result


def terms_with_room(model: FittedModel, schema: Schema) -> Terms:
    """The terms under a grown ``schema``, whose new tasks and levels have nothing yet."""
    old, intercepts = model.schema, model.terms.intercepts
    place, local = old.index_in(schema).tasks, Segments.of(schema.groups, 0).positions()
    curves = []
    for own, tasks, size in zip(
        model.terms.curves, model.members, np.bincount(schema.groups), strict=False
    ):
        coef, rows = (placed(v, local[place[tasks]], size) for v in (own.task_coef, own.rows))
        curves.append(replace(own, task_coef=coef, rows=rows))
    if intercepts is not None:
        sizes = np.array([*map(len, schema.levels)])
        each = zip(old.levels, schema.levels, np.cumsum(sizes) - sizes, strict=True)
        moved = np.concatenate([before.index_in(after) + start for before, after, start in each])
        deviations = np.sqrt(np.repeat(intercepts.variances, sizes, axis=0))
        deviations[moved] = intercepts.deviations
        effects, rows = (
            placed(v, moved, sizes.sum()) for v in (intercepts.effects, intercepts.rows)
        )
        intercepts = replace(
            intercepts, sizes=sizes, effects=effects, deviations=deviations, rows=rows
        )
    return replace(model.terms, intercepts=intercepts, curves=tuple(curves))


def with_newcomers(
    terms: Terms, group: int, part: GroupFit, rows: Rows, count: Floats, fresh: Bools
) -> Terms:
    """Fit the ``fresh`` (T,) tasks' lines and bends and the new levels together; keep the terms.

    The ``rows`` are a sample of those that the group's tasks ``count`` (T,).
    """
    intercepts, curves = terms.of_group(group)
    if curves is not None:
        coef = curves.task_coef * ~fresh[:, None, None]
        curves = replace(curves, task_coef=coef, rows=curves.rows * ~fresh + count)
    population = part.side_by_side(lambda lines: lines.scaling.to_user(lines.rule.population))
    lines = linear_prediction(
        rows.x, rows.task, np.where(fresh[:, None, None], population, part.coef)
    )
    rows, n_levels = Offsets.of(intercepts, curves).added_to(rows), tuple[int, ...]()
    rows = replace(rows, offset=offset_of(rows) + lines)
    if intercepts is not None and rows.level is not None:
        known = np.column_stack([*intercepts.of_rows(intercepts.rows, rows.level)]) > 0
        rows, n_levels = replace(rows, level=np.where(known, -1, rows.level)), (*intercepts.sizes,)
    design = design_of(
        part.first.scaling, len(fresh), n_levels, curves.basis if curves else None, True, rows
    )
    size, free = design.lines.shape[1], fresh[rows.task, None]
    columns = design.own_curves * free
    blocks = np.zeros(columns.shape[1], np.intp)
    design = replace(design, lines=design.lines * free, curves=columns, blocks=blocks)

    noise, variances = part.side_by_side(lambda lines: lines.reference.shared.noise) + 1e-300, []
    priors = [lines.reference.prior for lines in part.lines for _ in lines.noise.T]
    for k, prior in enumerate(priors):
        matrix = prior.covariance(size).matrix
        bends = curves.task_variance[:, k] / noise[k] if curves else []
        own = np.append(matrix if matrix.ndim == 1 else matrix.diagonal(), bends)
        levels = intercepts.variances[:, k] / noise[k] if intercepts else np.zeros(0)
        variances.append(Variances(own + 1e-12, np.ones(1 + bool(columns.size)), levels + 1e-12))
    family = part.family
    solver = JointSolver(design, family, variances, settled=True, frozen=True)
    latents = settle(guessed(rows, family, 0 * family.level), family, solver).latents
    fits = [replace(own.fit, noise=v) for own, v in zip(latents, noise, strict=True)]

    if curves is not None:
        added = np.stack([fit.own[:, size:] for fit in fits], axis=-1)
        curves = replace(curves, task_coef=curves.task_coef + added)
        terms = replace(terms, curves=(*terms.curves[:group], curves, *terms.curves[group + 1 :]))
    if intercepts is not None:
        new = intercepts_of(fits, design, rows.repeats)
        intercepts = replace(
            intercepts,
            effects=intercepts.effects + new.effects,
            deviations=np.where(new.rows[:, None] > 0, new.deviations, intercepts.deviations),
            rows=intercepts.rows + new.rows,
        )
    return replace(terms, intercepts=intercepts)
