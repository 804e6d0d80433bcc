"""From statistics to a rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._maths.arrays import Floats
from tandemfit._maths.factors import Factors
from tandemfit._maths.subspace.basis import fit_basis, spectral_basis
from tandemfit._maths.subspace.departures import Evidence, typical_variance
from tandemfit._maths.subspace.intercepts import Levels, between_axes, learn_levels
from tandemfit._maths.subspace.rule import Penalties, SubspaceRule, raw_levels
from tandemfit._maths.subspace.survey import Survey, settle, survey
from tandemfit._maths.subspace.tasks import Tasks

_EXACT_TOLERANCE = 1e-8
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Settings:
    """``None`` leaves a choice to the data."""

    rank: int | None = None
    spectral: bool = False
    task_penalty: float | None = None
    exact: bool = False
    """As in `Penalties`."""


def learn(
    factors: Factors,
    settings: Settings,
    subspace_penalties: Sequence[float] = (np.inf,),
    warm_start: Sequence[SubspaceRule] | None = None,
) -> list[SubspaceRule]:
    """A rule for each of the ``subspace_penalties``, which share the work before step 1."""
    tasks = Tasks.of(factors)
    complexity = tasks.n_features + np.log(max(np.count_nonzero(factors.count), 1))
    penalties = [
        Penalties(
            np.inf if settings.spectral else c, settings.task_penalty, complexity, settings.exact
        )
        for c in subspace_penalties
    ]
    if settings.exact:
        starts = warm_start or [None] * len(penalties)
        return [
            _learn_exact(tasks, settings, *pair) for pair in zip(penalties, starts, strict=True)
        ]

    unit = np.sqrt(typical_variance(tasks))
    evidence = Evidence.on_default_grid(tasks.in_units(unit))
    found = survey(evidence, settings.rank)
    flat = Levels.none(tasks.n_features, tasks.n_targets)
    axes = between_axes(tasks) if factors.scaling.intercept else None
    rules = []
    for penalty in penalties:
        rule = SubspaceRule(found.family.basis, found.family, penalty, flat, unit)
        if not settings.spectral:
            rule = _step_one(rule, evidence, found)
        rules.append(rule if axes is None else _with_levels(rule, factors, evidence, axes))
    return rules


def _learn_exact(
    tasks: Tasks, settings: Settings, penalties: Penalties, warm_start: SubspaceRule | None
) -> SubspaceRule:
    """The paper's estimator. The survey gives only a rank, a start and the diagnostics."""
    if warm_start is None or settings.rank is None:
        family = survey(Evidence.on_default_grid(tasks), settings.rank).family
    else:
        family = warm_start.family
    rank, flat = family.basis.shape[1], Levels.none(tasks.n_features, tasks.n_targets)
    warm = warm_start is not None and warm_start.basis.shape[1] == rank and not settings.spectral
    start = warm_start.basis if warm_start and warm else spectral_basis(tasks.own_fits(), rank)
    rule = SubspaceRule(start, family, penalties, flat, np.ones(tasks.n_targets))
    problem, weights = rule.problem(tasks), np.full(len(tasks), tasks.n_targets / tasks.count.sum())
    if settings.spectral:
        return replace(rule, objective=float(weights @ problem.minimize(start, None, 1).values))
    fit = fit_basis(problem, weights, start, _EXACT_TOLERANCE)
    return replace(rule, basis=fit.basis, objective=fit.value, converged=fit.converged)


def _step_one(rule: SubspaceRule, evidence: Evidence, found: Survey) -> SubspaceRule:
    """Step 1 without the outliers, each task weighted by its precision about the subspace."""
    tasks, departures = evidence.tasks, found.departures
    members = np.repeat(~found.outliers, tasks.n_targets)
    weights = members / (departures.noise * (1 + departures.slack * tasks.mean_eigen))
    weights *= tasks.n_targets / tasks.count.sum()
    fit = fit_basis(rule.problem(tasks), weights, rule.basis, _TOLERANCE)
    family = settle(evidence, fit.basis, found, ~found.outliers).family
    return replace(
        rule, basis=fit.basis, family=family, objective=fit.value, converged=fit.converged
    )


def _with_levels(
    rule: SubspaceRule, factors: Factors, evidence: Evidence, axes: Floats
) -> SubspaceRule:
    tasks, present = evidence.tasks, factors.count > 0
    steps = rule.steps(tasks, newcomers=False, evidence=evidence)
    levels, sampling, means = raw_levels(
        factors, rule.unit, tasks.per_task(steps.slopes), steps.noise
    )
    return replace(
        rule, levels=learn_levels(levels[present], sampling[present], means[present], axes)
    )
