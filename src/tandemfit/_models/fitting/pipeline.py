"""A fit from top to bottom, for every task estimator and every family."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from tandemfit._engine.batching import Segments
from tandemfit._engine.parallel import beside, one_blas_thread
from tandemfit._families.reliability import N_SHARES, in_shares
from tandemfit._limits import require_memory
from tandemfit._models.fitted.automatic import Automatic
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Curves, Terms
from tandemfit._models.fitting import advice, automatic
from tandemfit._models.fitting.cluster_errors import cluster_errors, wants_clusters
from tandemfit._models.fitting.direct import DirectGroup
from tandemfit._models.fitting.group import Group, LinesFit
from tandemfit._models.fitting.held_out import HeldOut, task_means
from tandemfit._models.fitting.iterated import IteratedGroup
from tandemfit._models.fitting.later import with_later
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.power import choose_power
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.small_groups import allowing_for_few_rows
from tandemfit._models.fitting.smearing import with_smearing
from tandemfit._models.fitting.stack import StackedGroups
from tandemfit._models.fitting.straightness import looks_straight
from tandemfit._models.fitting.terms.beyond import NewTasks, hold_out_tasks
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.levels import share_levels
from tandemfit._models.fitting.terms.trees import add_trees
from tandemfit._models.fitting.weighing import across_groups, with_kept_mean
from tandemfit._progress import progress
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import MODEL

_SMALL_MATRICES = 1500
"""With fewer features, BLAS's own threads cost more than they give."""


def fit_model(source: Source, method: Method) -> FittedModel:
    with _threads(source):
        if source.schema.roles.is_automatic:
            return _fit_automatic(source, method)
        return with_smearing(_fit(source, method).model, source)


def _fit_automatic(source: Source, method: Method) -> FittedModel:
    """Straight lines, and then curves and trees, weighed by their losses on held-out rows."""
    for_lines, for_curves = automatic.guards(source)
    straight = _fit(source.without_curves(), method)
    straight = straight._replace(model=replace(straight.model, automatic=for_lines))
    if not automatic.tries_curves(source, straight.model) or looks_straight(straight.model, source):
        return with_later(with_smearing(straight.model, source), source)
    method = replace(method, bounds=source.schema.bounds)
    power = choose_power(automatic.TamedSource.of(source, for_curves), straight.model, method)
    for_curves = replace(for_curves, power=power)
    curved = _fit(automatic.TamedSource.of(source, for_curves), method, for_curves)
    return with_later(with_smearing(automatic.blend(curved, straight, source), source), source)


def _fit(source: Source, method: Method, guards: Automatic | None = None) -> automatic.Member:
    """With ``guards`` it is the automatic fit of curves, beside a straight one."""
    schema, new_tasks, trusted = source.schema, [], []
    _require_room(source)
    parts, curves = dict[int, GroupFit](), dict[int, Curves]()
    outliers, tallies, of_terms = [], [], []
    of_outliers = np.zeros((schema.n_groups, len(schema.predictors)))
    with _threads(source), progress("Fitting", schema.n_groups) as advance:
        # 1. Each share_within group, or a stack of small ones, with its outliers down-weighted.
        groups = _weighed_groups(source, method)
        # 2. Any random intercepts and curves, together with lines, in one joint model.
        for group, joint in _with_terms(source, groups):
            # 3. The tasks' lines given those terms, and 4. trees, as far as they improve on them.
            if joint is None or joint.terms.basis is None:
                fit = group.fit_lines(joint)
            else:
                unseen, (curves[group.codes[0]], fit) = _with_trees(joint, guards)
                new_tasks.append(unseen)
            # 5. The errors to expect, and the intervals.
            held = fit.predictions.held_out()
            parts.update(zip(group.codes, group.parts(_assessed(group, fit, held)), strict=True))
            outliers.append(group.outliers)
            tallies += [] if held.reliability is None else [held.reliability]
            trusted.append(held.trusted)
            of_outliers[group.codes] = held.of_outliers
            of_terms.append(fit.terms)
            advance(len(group.codes))
            del group, joint, fit, held  # each is as large as the next group's
        model = FittedModel(
            schema,
            tuple(parts[code] for code in range(schema.n_groups)),
            source.folds_about,
            terms=replace(Terms.join(of_terms), curves=tuple(curves.values())),
            reliability=in_shares(np.sum(tallies, axis=0), N_SHARES) if tallies else None,
            nonnegative=np.tile(_never_negative(source), (schema.n_tasks + 1, 1)),
        )
        model = allowing_for_few_rows(model, source, method, of_outliers)
        loss = np.sum(trusted, axis=0) / max(model.errors.count.sum(), 1e-300)
        if guards is not None:
            member = automatic.Member(replace(model, automatic=guards), loss)
            return automatic.with_new_tasks(member, new_tasks)
        # 6. Errors of the coefficients that allow for clusters of rows.
        if wants_clusters(source):
            model = replace(model, clustered=cluster_errors(source, model))
    advice.advise(model, source, method, outliers)
    return automatic.Member(model, loss)


def _with_trees(
    joint: JointFit, guards: Automatic | None
) -> tuple[NewTasks | None, tuple[Curves, LinesFit]]:
    """What predicts new tasks, in an automatic fit, and side by side what predicts known ones."""

    def unseen() -> NewTasks | None:
        return None if guards is None else hold_out_tasks(joint, guards.taming)

    def known() -> tuple[Curves, LinesFit]:
        return add_trees(joint, joint.group.fit_lines(joint))

    return (unseen(), known()) if joint.terms.is_large else beside(unseen, known)


def _weighed_groups(source: Source, method: Method) -> Iterator[Group]:
    """One at a time, so that a fit without terms holds only one group's factors."""
    schema = source.schema
    kind = DirectGroup if schema.family.squared_loss else IteratedGroup
    cells = kind.summarize(source, method)
    alone = list(range(schema.n_groups))
    if stack := StackedGroups.of(source, method, cells):
        alone = sorted(set(alone) - set(stack.codes))
        yield stack
    members = Segments.of(schema.groups, 0).members()

    def weighed(method: Method, codes: list[int]) -> Iterator[Group]:
        for code, rows in zip(codes, rows_by_group(source, codes), strict=True):
            yield kind.weighed(source, method, code, members[code], rows, cells)

    # A group that took outliers for errors waits: the others may show that they recur.
    waiting = []
    for group in weighed(method, alone):
        if group.outliers.cut is None:
            yield group
        else:
            waiting.append(group)
        del group
    again = across_groups(source, method, [own.outliers for own in waiting])
    yield from weighed(again, [own.codes[0] for own in waiting]) if again else waiting


def _with_terms(source: Source, groups: Iterator[Group]) -> Iterator[tuple[Group, JointFit | None]]:
    if not source.schema.layout.has_terms:
        return map(lambda group: (group, None), groups)  # noqa: C417 (it keeps no group alive)
    # A level has one intercept across the groups, so all must be fitted before any is finished.
    joints = share_levels([JointFit.of(own) for own in sorted(groups, key=lambda own: own.codes)])
    return ((joint.group, joint.with_all_rows()) for joint in joints)


def _assessed(group: Group, fit: LinesFit, held: HeldOut) -> GroupFit:
    family, noise = fit.family.calibrated(held.unseen, fit.noise)
    errors = held.errors
    usual = None if noise is None else noise.expected_error
    test = task_means(errors.squares[:, MODEL], errors.count, usual)
    lines = fit.lines(noise, errors)
    part = GroupFit(
        family, lines, group.outliers.rows, held.train, test, held.method, errors, fit.notes
    )
    part = replace(part, least_variance=None if noise is None else noise.least)
    return with_kept_mean(part, group.outliers)


def _never_negative(source: Source) -> Any:
    """(K,) A logged target's bounds are positive anyway."""
    schema = source.schema
    never = (source.survey.target_range[0] >= 0) & ~schema.log_targets
    return np.broadcast_to(never, len(schema.predictors))


def _threads(source: Source) -> AbstractContextManager[Any]:
    return nullcontext() if source.schema.n_features >= _SMALL_MATRICES else one_blas_thread()


def _require_room(source: Source) -> None:
    schema, width = source.schema, source.schema.n_features + 1
    cells, shared = (min(source.n_rows, n * width) * width for n in (schema.n_tasks, 1))
    if not schema.family.squared_loss:
        size = 4 * len(schema.predictors) * (cells + shared + 3 * source.n_rows * source.in_memory)
        require_memory(8 * size, "this fit", "Use fewer features or classes.")
    elif source.in_memory and not schema.layout.has_terms:
        size = 3 * cells * (source.n_folds + 1) + 4 * shared
        fix = "Use fewer features, or SharedRidge, which needs no folds."
        require_memory(8 * size, "this fit", fix)
