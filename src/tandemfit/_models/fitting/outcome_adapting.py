"""Add tasks to a model of classes or counts, whose shared part stays as it is."""

from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.passes import RowSource, add_terms
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import merge
from tandemfit._errors import notify
from tandemfit._families.lines import FrozenSolver, Lines
from tandemfit._families.outcome import Outcome, offset_of
from tandemfit._families.propagation import propagate
from tandemfit._families.working import Beliefs, Linearised
from tandemfit._models.fitted.families import Binomial, Poisson
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import OutcomeFit, columns_of
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.adapting import check_newcomers, with_room
from tandemfit._models.fitting.outcome_group import (
    MOST_SWEEPS,
    TOLERANCE,
    Gathered,
    gathered,
    guessed,
    settle,
    start,
    with_terms,
)
from tandemfit._models.fitting.outcome_joint import JointSolver
from tandemfit._models.fitting.outcome_losses import summed_loss
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.term_adapting import terms_with_room
from tandemfit._models.fitting.term_design import counts_of, intercepts_of, sample_share
from tandemfit._models.fitting.term_passes import gather
from tandemfit._sources import Source
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._text import counted
from tandemfit._uncertainty.assessment import Assessment


def adapt_outcomes(model: FittedModel, source: Source, existing: str) -> FittedModel:
    old, schema, count = model.schema, source.schema, source.statistics().count
    place, family = old.index_in(schema).tasks, model.family
    assert isinstance(family, Binomial | Poisson)
    check_newcomers(old, schema, count[place] > 0 if existing == "refuse" else None)
    if existing == "update" and (updated := int(np.count_nonzero(count[place]))):
        notify(
            f"The update of {counted(updated, 'task')} is approximate: their earlier rows are "
            "gone, so they keep the weights that the earlier fit gave them."
        )
    parts, members = list(model.parts), Segments.of(schema.groups, 0).members()
    terms = terms_with_room(model, schema)
    for group, (tasks, rows) in enumerate(zip(members, rows_by_group(source), strict=True)):
        if rows is not None and count[tasks].any():
            moved = np.searchsorted(tasks, place[model.members[group]])
            columns = [with_room(own, moved, len(tasks)) for own in columns_of(parts[group])]
            if terms:
                new = gather(rows, min(max(sample_share(source), 1000 / count[tasks].sum()), 1))
                terms = _with_newcomers(
                    terms, group, columns, new, count[tasks], family.outcome(group), existing
                )
            parts[group] = _refitted(
                columns,
                with_terms(gathered(source, rows), terms, group),
                count[tasks],
                family.outcome(group),
                averaged=family.averaged,
                keep_old_rows=existing == "update",
            )
    clustered = model.clustered and model.clustered.adapted(place, count > 0)
    return replace(model, schema=schema, parts=tuple(parts), clustered=clustered, terms=terms)


def _with_newcomers(
    terms: Terms,
    group: int,
    columns: list[GroupFit],
    rows: Rows,
    count: Floats,
    outcome: Outcome,
    existing: str,
) -> Terms:
    """Give new levels their intercepts, beside those of the tasks that start afresh.

    Such tasks follow the shared curves.
    """
    fresh = (count > 0) & ((columns[0].statistics.count == 0) | (existing != "update"))
    if terms.curves:
        old = terms.curves[group]
        new = replace(old, own=old.own * ~fresh[:, None, None], rows=old.rows * ~fresh + count)
        terms = replace(terms, curves=tuple(new if own is old else own for own in terms.curves))
    if (known := terms.intercepts) is None:
        return terms
    assert rows.level is not None
    seen = np.column_stack([*known.of_rows(known.rows, rows.level)]) > 0
    level: Ints = np.where(seen, -1, rows.level)
    if (level < 0).all():
        return terms
    coef = np.concatenate(
        [np.where(fresh[:, None, None], c.population, c.coef) for c in columns], 2
    )
    rows = gather(with_terms(Gathered(rows), terms, group))
    rows = replace(rows, offset=offset_of(rows) + linear_prediction(rows.x, rows.task, coef))
    free, none = 1.0 * fresh[rows.task, None], np.zeros(0, np.intp)
    design = Design(free, 1, rows.task, len(count), level, tuple(known.sizes), free[:, :0], none)
    settled = [
        Variances(np.array([own.reference.prior.isotropic().intercept + 1e-10]), np.ones(1), levels)
        for own, levels in zip(columns, known.variances.T + 1e-10, strict=True)
    ]
    solver = JointSolver(design, outcome.coupled, settled, settled=True, frozen=True)
    fit = settle(guessed(rows, outcome, 0 * outcome.level), outcome, solver).fit
    found = intercepts_of([own.fit for own in fit.latents], design, counts_of(rows))
    is_new = found.rows[:, None] > 0
    intercepts = replace(
        known,
        effects=np.where(is_new, found.effects, known.effects),
        deviations=np.where(is_new, found.deviations, known.deviations),
        rows=known.rows + found.rows,
    )
    return replace(terms, intercepts=intercepts)


def _refitted(
    columns: list[GroupFit],
    source: RowSource,
    count: Floats,
    outcome: Outcome,
    *,
    averaged: bool,
    keep_old_rows: bool,
) -> OutcomeFit:
    """Refit the tasks that have a positive ``count`` (T,) of new rows."""
    touched = count > 0
    before = []
    for own in columns:
        earlier = own.statistics.only(touched & keep_old_rows)
        frozen = replace(own.reference, shared=own.reference.shared.frozen())
        before.append(Lines.of(earlier, factorize(earlier, own.scaling), frozen))
    solver = FrozenSolver(before)
    working = start(source, Linearised(outcome, before, averaged, seen=False))
    fit = propagate(working, outcome, solver, tolerance=TOLERANCE / 10, most=MOST_SWEEPS)
    score = partial(_losses, outcome, working.beliefs(fit.latents), len(count))
    train, test = working.reduce(score, add_terms)

    def mix(kept: Floats, fresh: Floats | float) -> Floats:
        return np.where(touched.reshape(-1, *[1] * (kept.ndim - 1)), fresh, kept)

    def mean(earlier: Floats, added: Floats) -> Floats:
        known = before[0].statistics.count[:, None] * ~np.isnan(earlier)
        total = known * np.nan_to_num(earlier) + added
        return mix(earlier, total / np.maximum(known + count[:, None], 1e-300))

    return OutcomeFit.of(
        [
            replace(
                own,
                statistics=merge([own.statistics.only(~touched), lines.statistics]),
                coef=mix(own.coef, own.scaling.to_user(lines.coef)),
                noise=np.ones_like(own.noise),
                train=mean(own.train, train[:, k, None]),
                test=mean(own.test, test[:, k, None]),
                errors=Assessment(*(mix(values, 0) for values in vars(own.errors).values())),
            )
            for k, (own, lines) in enumerate(zip(columns, fit.latents, strict=True))
        ]
    )


def _losses(outcome: Outcome, beliefs: Beliefs, n_tasks: int, rows: Rows) -> tuple[Floats, ...]:
    return tuple(summed_loss(outcome, rows, belief, n_tasks) for belief in beliefs(rows))
