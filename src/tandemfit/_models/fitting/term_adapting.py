"""Give new tasks their own curves, and new levels their intercepts. What is known stays."""

from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Curves, Intercepts, Terms
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.term_design import counts_of, design_of, intercepts_of, sample_share
from tandemfit._models.fitting.term_passes import gather, less_terms
from tandemfit._sources.source import Source
from tandemfit._terms.joint import Variances, fit_joint


def terms_with_room(model: FittedModel, schema: Schema) -> Terms:
    """The terms under a grown ``schema``, whose new tasks and levels have nothing yet."""
    old, intercepts = model.schema, model.terms.intercepts
    place, local = old.index_in(schema).tasks, Segments.of(schema.groups, 0).positions()
    curves = []
    for own, tasks, size in zip(
        model.terms.curves, model.members, np.bincount(schema.groups), strict=False
    ):
        moved = local[place[tasks]]
        curves.append(
            replace(own, own=_spread(own.own, moved, size), rows=_spread(own.rows, moved, size))
        )
    if intercepts is not None:
        sizes = np.array([*map(len, schema.levels)])
        each = zip(old.levels, schema.levels, np.cumsum(sizes) - sizes, strict=True)
        moved = np.concatenate([before.index_in(after) + start for before, after, start in each])
        deviations = np.sqrt(np.repeat(intercepts.variances, sizes, axis=0))
        deviations[moved] = intercepts.deviations
        effects, rows = (
            _spread(a, moved, sizes.sum()) for a in (intercepts.effects, intercepts.rows)
        )
        intercepts = replace(
            intercepts, sizes=sizes, effects=effects, deviations=deviations, rows=rows
        )
    return replace(model.terms, intercepts=intercepts, curves=tuple(curves))


def _spread(values: Floats, place: Ints, size: int) -> Floats:
    result = np.zeros((size, *values.shape[1:]))
    result[place] = values
    return result


def adapt_terms(model: FittedModel, source: Source, *, keep_old_rows: bool) -> Terms:
    """Fit new tasks' lines and curves and new levels together, and keep all but the lines."""
    schema = source.schema
    rows = gather(source, sample_share(source))
    terms, place = terms_with_room(model, schema), model.schema.index_in(schema).tasks
    intercepts, curves = terms.intercepts, list(terms.curves)
    local, fresh = Segments.of(schema.groups, 0).positions(), np.ones(schema.n_tasks, bool)
    fresh[place] = not keep_old_rows
    lines = np.stack([part.scaling.to_user(part.rule.population) for part in model.parts])[
        schema.groups
    ]
    lines[~fresh] = model.coef[: len(place)][~fresh[place]]
    y = rows.y - linear_prediction(rows.x, rows.task, lines)
    for group in np.unique(schema.groups[rows.task]):
        mine = schema.groups[rows.task] == group
        own = replace(rows.take(mine), y=y[mine], task=local[rows.task[mine]])
        found = _adapt_group(
            model,
            group,
            own,
            fresh[schema.groups == group],
            intercepts,
            curves[group] if curves else None,
        )
        intercepts = found[0]
        if found[1] is not None:
            curves[group] = found[1]
    return replace(model.terms, intercepts=intercepts, curves=tuple(curves))


def _adapt_group(
    model: FittedModel,
    group: int,
    rows: Rows,
    fresh: Bools,
    intercepts: Intercepts | None,
    curves: Curves | None,
) -> tuple[Intercepts | None, Curves | None]:
    """``rows.y`` is what the lines leave. Only the ``fresh`` (T,) tasks are free to move."""
    part, count, y, n_levels = model.parts[group], counts_of(rows), rows.y, ()
    added = sum_by(rows.task, count, len(fresh))
    fresh = fresh & (added > 0)
    if curves is not None:
        curves = replace(
            curves, own=curves.own * ~fresh[:, None, None], rows=curves.rows * ~fresh + added
        )
        y = y - np.add(*curves.closed(rows.x, rows.task))
    if intercepts is not None and rows.level is not None:
        y = y - intercepts.predict(rows.level)
        known = np.column_stack([*intercepts.of_rows(intercepts.rows, rows.level)]) > 0
        rows, n_levels = (
            replace(rows, level=np.where(known, -1, rows.level)),
            tuple(intercepts.sizes),
        )
    design = design_of(
        rows, part.scaling, len(fresh), n_levels, curves.basis if curves else None, True
    )
    size, free = design.lines.shape[1], fresh[rows.task, None]
    columns = design.curves[:, : design.n_own - size] * free
    design = replace(
        design,
        lines=design.lines * free,
        curves=columns,
        blocks=np.zeros(columns.shape[1], np.intp),
    )
    matrix, fits = part.reference.prior.covariance(size).matrix, []
    for j, noise in enumerate(part.reference.shared.noise + 1e-300):
        own = np.append(
            matrix if matrix.ndim == 1 else matrix.diagonal(),
            curves.own_variance[:, j] / noise if curves else [],
        )
        levels = intercepts.variances[:, j] / noise if intercepts else np.zeros(0)
        start = Variances(own + 1e-12, np.ones(1 + bool(columns.size)), levels + 1e-12)
        fits.append(
            replace(
                fit_joint(design, y[:, j], count, start=start, steps=0, frozen=True), noise=noise
            )
        )
    if curves is not None:
        curves = replace(
            curves, own=curves.own + np.stack([fit.own[:, size:] for fit in fits], axis=-1)
        )
    if intercepts is not None:
        new = intercepts_of(fits, design, count)
        intercepts = replace(
            intercepts,
            effects=intercepts.effects + new.effects,
            deviations=np.where(new.rows[:, None] > 0, new.deviations, intercepts.deviations),
            rows=intercepts.rows + new.rows,
        )
    return intercepts, curves


def statistics_less_terms(source: Source, terms: Terms) -> Statistics:
    """The statistics of what the ``terms`` leave, for all the schema's tasks."""
    schema, parts = source.schema, []
    members = Segments.of(schema.groups, 0).members()
    for group, (tasks, rows) in enumerate(zip(members, rows_by_group(source), strict=True)):
        assert rows is not None
        if source.statistics().count[tasks].any():
            found = less_terms(rows, terms, group).reduce(
                partial(summarize, n_tasks=len(tasks)), merge
            )
            parts.append(found.expand(tasks, schema.n_tasks))
    return merge(parts)
