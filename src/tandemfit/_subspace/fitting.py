"""From statistics to a rule."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.posterior import squared_errors
from tandemfit._subspace.basis import fit_basis
from tandemfit._subspace.departures import Evidence
from tandemfit._subspace.intercepts import Levels, between_axes, learn_levels
from tandemfit._subspace.paper import PaperRule, StepPenalties, learn_as_published
from tandemfit._subspace.rule import Steps, SubspaceRule, raw_levels
from tandemfit._subspace.spectrum import Spectrum, passes, settle, survey
from tandemfit._subspace.tasks import TINY, Tasks

SUBSPACE_PENALTIES = (np.inf, 1.0, 0.5)
"""What "auto" tries. At 1 a task leaves the subspace just when noise cannot explain its pull."""
_ENOUGH_ROWS = 3000
"""Held-out rows that settle the choice among those."""
_TOLERANCE = 1e-7
_FOLD_TOLERANCE = 1e-4
"""A fold's fit only feeds an error estimate, whose own uncertainty is far above this."""


@dataclass(frozen=True)
class Settings:
    """``None`` leaves a choice to the data."""

    rank: int | None = None
    spectral: bool = False
    subspace_penalty: float = np.inf
    task_penalty: float | None = None
    exact: bool = False
    """The estimator as published, which needs numbers for the penalties that it uses."""


def learn(
    factors: Factors, settings: Settings, warm_start: SubspaceRule | PaperRule | None = None
) -> SubspaceRule | PaperRule:
    """Learn from all tasks. A fold gives the rule of all rows as its ``warm_start``."""
    tolerance = _TOLERANCE if warm_start is None else _FOLD_TOLERANCE
    if settings.exact:
        return _learn_exact(Tasks.of(factors), settings, warm_start, tolerance)
    study = _Study(factors)
    return study.fit(survey(study.evidence, settings.rank), settings, tolerance)[0]


def learn_if_low_rank(factors: Factors, most_passes: int | None = None) -> SubspaceRule | None:
    """The spectral method with every choice automatic, if the tasks differ in few directions.

    Otherwise it would only repeat what a shared ridge does, and it stops as soon as that shows.
    """
    study = _Study(factors)
    tasks = study.evidence.tasks
    information = np.median(tasks.information)
    low = range(1, tasks.n_features // 2 + 1)
    (found,) = deque(islice(passes(study.evidence, None, low), most_passes), maxlen=1)
    if found is None:
        return None
    family, prior = found.family, found.family.prior
    apart = prior.noise * (1 + prior.slacks[prior.typical] * information)
    if np.all(family.spread * information < 2 * apart):
        return None
    return study.fit(found, Settings(spectral=True), _TOLERANCE)[0]


def learn_family(factors: Factors, rank: int) -> SubspaceRule:
    """The survey alone, without step 1 or intercepts: enough to name the outliers."""
    study = _Study(factors)
    return study.unrefined(survey(study.evidence, rank), Settings(spectral=True))


def choose_subspace_penalty(
    folds: Iterable[tuple[Factors, Factors]], settings: Settings
) -> tuple[float, list[SubspaceRule]]:
    """The penalty with the least error on the held-out halves of ``folds``.

    Also returns its rules for the first folds, as many as the choice has needed. Each task's
    error counts relative to its own average, so that no task's units decide for the others.
    """
    rules: list[list[SubspaceRule]] = []
    errors, rows = np.zeros(1), np.zeros(1)
    for train, held_out in folds:
        study = _Study(train)
        found = survey(study.evidence, settings.rank)
        trials = (replace(settings, subspace_penalty=penalty) for penalty in SUBSPACE_PENALTIES)
        fits = [study.fit(found, trial, _FOLD_TOLERANCE) for trial in trials]
        rules.append([rule for rule, _ in fits])
        coefs = (rule.assemble(train, steps) for rule, steps in fits)
        squares = np.stack([squared_errors(held_out, coef) for coef in coefs])
        errors = errors + squares * ~found.outliers[:, None]
        rows = rows + held_out.count * ~found.outliers
        if rows.sum() >= _ENOUGH_ROWS:
            break
    if not rules:
        return SUBSPACE_PENALTIES[0], []
    scores = (errors / (errors.mean(axis=0) + TINY)).mean(axis=2) @ rows
    # Penalties under which no task leaves the subspace tie, up to the folds' tolerance.
    best = int(np.argmax(scores <= scores.min() * (1 + 10 * _FOLD_TOLERANCE)))
    return SUBSPACE_PENALTIES[best], [trials[best] for trials in rules]


def _penalties(tasks: Tasks, settings: Settings) -> StepPenalties:
    n_tasks = max(int(np.count_nonzero(tasks.count)) // tasks.n_targets, 1)
    return StepPenalties(
        subspace=np.inf if settings.spectral else settings.subspace_penalty,
        task=settings.task_penalty,
        complexity=float(tasks.n_features + np.log(n_tasks)),
    )


def _learn_exact(
    tasks: Tasks, settings: Settings, warm_start: SubspaceRule | PaperRule | None, tolerance: float
) -> PaperRule:
    rank = settings.rank
    if rank is None:
        rank = survey(Evidence.on_default_grid(tasks), None).family.basis.shape[1]
    penalties = _penalties(tasks, settings)
    if settings.spectral:
        return learn_as_published(tasks, rank, penalties, None, None)
    start = warm_start.basis if warm_start and warm_start.basis.shape[1] == rank else None
    return learn_as_published(tasks, rank, penalties, start, tolerance)


class _Study:
    """What every rule for the same rows has in common."""

    def __init__(self, factors: Factors) -> None:
        tasks = Tasks.of(factors)
        self.factors, self.unit = factors, np.sqrt(tasks.typical_variance)
        self.evidence = Evidence.on_default_grid(tasks.in_units(self.unit))

    def unrefined(self, found: Spectrum, settings: Settings) -> SubspaceRule:
        tasks = self.evidence.tasks
        flat = Levels.none(tasks.n_features, tasks.n_targets)
        return SubspaceRule(found.family, _penalties(tasks, settings), flat, self.unit)

    def fit(
        self, found: Spectrum, settings: Settings, tolerance: float
    ) -> tuple[SubspaceRule, Steps]:
        """Step 1 without the outliers, each task weighted for its noise; then the intercepts."""
        tasks, departures = self.evidence.tasks, found.departures
        rule = self.unrefined(found, settings)
        members = np.repeat(~found.outliers, tasks.n_targets)
        weights = members / departures.noise * tasks.n_targets / tasks.count.sum()
        weighted = tasks.damped(departures.slack) if settings.task_penalty is None else tasks
        effort = None if settings.spectral else tolerance
        fit = fit_basis(rule.problem(weighted), weights, rule.basis, effort)
        rule = replace(rule, objective=fit.value, converged=fit.converged)
        if not settings.spectral:
            family = settle(self.evidence, fit.basis, found, ~found.outliers).family
            rule = replace(rule, family=family)
        steps = rule.steps(tasks, newcomers=False, evidence=self.evidence)
        if not self.factors.scaling.intercept:
            return rule, steps
        raw = raw_levels(self.factors, self.unit, tasks.per_task(steps.slopes), steps.noise)
        levels, sampling, means = (array[self.factors.count > 0] for array in raw)
        return replace(rule, levels=learn_levels(levels, sampling, means, self._between)), steps

    @cached_property
    def _between(self) -> Floats:
        return between_axes(self.evidence.tasks)
