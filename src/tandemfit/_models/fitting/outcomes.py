"""A fit to classes or counts, from top to bottom."""

import numpy as np

from tandemfit._engine.batching import Segments
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import TandemfitError
from tandemfit._families.counts import Counts
from tandemfit._families.reliability import in_shares
from tandemfit._limits import require_memory
from tandemfit._models.fitted.families import N_SHARES, Binomial, Family, Poisson
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import OutcomeFit
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.cluster_errors import cluster_errors
from tandemfit._models.fitting.outcome_group import (
    GroupResult,
    OutcomeGroup,
    OutcomeMethod,
    settle,
    whole_targets,
)
from tandemfit._models.fitting.outcome_losses import assess, new_task_loss, views_of, working_fit
from tandemfit._models.fitting.outcome_terms import fit_with_terms
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._progress import progress
from tandemfit._sources.source import Source


def fit_outcomes(source: Source, method: OutcomeMethod) -> FittedModel:
    schema, terms = source.schema, Terms()
    _require_room(source)
    members = Segments.of(schema.groups, 0).members()
    given = [own is not None for own in vars(method.penalties(schema, members[0])).values()]
    averaged = not all(given)
    with one_blas_thread(), progress("Fitting", schema.n_groups) as advance:
        groups = [
            OutcomeGroup.of(source, rows, tasks, method)
            for tasks, rows in zip(members, rows_by_group(source), strict=True)
            if rows is not None
        ]
        if not (schema.layout.groupings or schema.layout.curved):
            results = []
            for group, tasks in zip(groups, members, strict=True):
                penalties = method.penalties(schema, tasks)
                results.append(_lines_alone(source, group, penalties, method.diagonal, averaged))
                advance(1)
        elif any(given):
            raise TandemfitError(
                "For classes and counts, random_intercepts and curves are tuned together with the "
                "tasks' lines, so no penalty can be given. Leave the alpha arguments at 'auto'."
            )
        else:
            results, terms = fit_with_terms(source, groups, advance)
        parts = tuple(
            OutcomeFit.of([working_fit(own, losses, new, k) for k, own in enumerate(lines)])
            for lines, _, losses, new, _ in results
        )
        family = _family(source, results, averaged)
        asked = schema.roles.cluster is not None
        clustered = cluster_errors(source, parts, family, terms) if asked else None
    advice.warn_of_light_weights([part.statistics for part in parts], source.n_rows)
    return FittedModel(schema, family, parts, source.folds_about, clustered, terms)


def _require_room(source: Source) -> None:
    schema, width = source.schema, source.schema.n_features + 1
    cells = (min(source.n_rows, schema.n_tasks * width) + min(source.n_rows, width)) * width
    cells += source.n_rows * 3 * source.in_memory
    n_columns = len(schema.layout.classes or schema.target_names)
    require_memory(8 * 4 * n_columns * cells, "this fit", "Use fewer features or classes.")


def _lines_alone(
    source: Source, group: OutcomeGroup, penalties: Penalties, diagonal: bool, averaged: bool
) -> GroupResult:
    pooled, outcome = group.pooled(), group.outcome
    if not averaged and isinstance(outcome, Counts):
        outcome = outcome.plain()
    working = group.start(pooled, outcome, averaged=averaged)
    model = settle(working, outcome, group.solver(penalties, diagonal=diagonal), averaged=averaged)
    fit, contenders = model.fit, [model, *group.baselines(model.fit, pooled)]
    outcome = fit.outcome if averaged else group.with_dispersion(fit)
    views = views_of(contenders, source.n_folds if source.schema.roles.asks_for_folds else 0)
    losses = assess(group.source, views, outcome, whole_targets(source), group.count)
    new_task = new_task_loss(outcome, fit.latents, group.sample)
    return GroupResult(fit.latents, outcome, losses, new_task, np.zeros_like(new_task))


def _family(source: Source, results: list[GroupResult], averaged: bool) -> Family:
    found = in_shares(np.sum([own.losses.reliability for own in results], axis=0), N_SHARES)
    doubt = np.mean([own.doubt for own in results], axis=0)
    counts = [own.outcome for own in results if isinstance(own.outcome, Counts)]
    if not counts:
        return Binomial(averaged, found, doubt)
    scale, excess = np.array([(own.scale, own.excess) for own in counts]).swapaxes(0, 1)
    calibration = np.stack([own.losses.calibration for own in results])
    return Poisson(averaged, found, doubt, whole_targets(source), scale, excess, calibration)
