"""Add tasks to a model of classes or counts, whose shared part stays as it is."""

from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.batching import Segments
from tandemfit._engine.factors import factorize
from tandemfit._engine.passes import RowSource, add_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import merge
from tandemfit._errors import notify
from tandemfit._families.lines import FrozenSolver, Lines
from tandemfit._families.outcome import Outcome
from tandemfit._families.propagation import propagate
from tandemfit._families.working import Beliefs, Linearised
from tandemfit._models.fitted.families import Binomial, Poisson
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import OutcomeFit, columns_of
from tandemfit._models.fitting.adapting import check_newcomers, with_room
from tandemfit._models.fitting.outcome_losses import summed_loss
from tandemfit._models.fitting.outcomes import MOST_SWEEPS, TOLERANCE, gathered, start_working
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._sources import Source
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
    for group, (tasks, rows) in enumerate(zip(members, rows_by_group(source), strict=True)):
        if rows is not None and count[tasks].any():
            moved = np.searchsorted(tasks, place[model.members[group]])
            columns = [with_room(own, moved, len(tasks)) for own in columns_of(parts[group])]
            parts[group] = _refitted(
                columns,
                rows,
                gathered(source, rows),
                count[tasks],
                family.outcome(group),
                averaged=family.averaged,
                keep_old_rows=existing == "update",
            )
    clustered = model.clustered and model.clustered.adapted(place, count > 0)
    return replace(model, schema=schema, parts=tuple(parts), clustered=clustered)


def _refitted(
    columns: list[GroupFit],
    source: RowSource,
    rows: Rows | None,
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
    working = start_working(source, rows, Linearised(outcome, before, averaged, seen=False))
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
