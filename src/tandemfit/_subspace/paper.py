"""The estimator as published: penalties in the data's units, no intercept, ridge or weights."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._subspace.basis import fit_basis, spectral_basis
from tandemfit._subspace.correction import correct, slack_at
from tandemfit._subspace.sine import SineProblem
from tandemfit._subspace.tasks import Tasks, fit_inside

_NEARLY_SINGULAR = 1e-6


@dataclass(frozen=True)
class StepPenalties:
    """The paper's λ = C1 √(r (p + log T)) and γ = C2 √(p + log T)."""

    subspace: float
    """C1."""
    task: float | None
    """C2, or ``None`` for one chosen by each task."""
    complexity: float
    """p + log T."""


@dataclass(frozen=True)
class PaperRule:
    basis: Floats
    """(p, r) the central basis."""
    mean: Floats
    """(q, p) the tasks' average slopes inside it. The paper has nothing for a task without rows."""
    penalties: StepPenalties
    objective: float = np.nan
    converged: bool = True

    @property
    def population(self) -> Floats:
        return np.pad(self.mean.T, ((1, 0), (0, 0)))

    def coefficients(self, factors: Factors) -> Floats:
        """(T, 1 + p, q) for the tasks that the rule was learned from: steps 1 and 2."""
        tasks = Tasks.of(factors)
        return self._step_two(tasks, self.centres(tasks))

    def transfer(self, factors: Factors) -> Floats:
        """(T, 1 + p, q) for new tasks: least squares inside the basis, then step 2."""
        tasks = Tasks.of(factors)
        return self._step_two(tasks, self._inside(tasks))

    def centres(self, tasks: Tasks) -> Floats:
        """(U, p) step 1's A_t θ_t."""
        if np.isinf(self.penalties.subspace):
            return self._inside(tasks)
        problem = self.problem(tasks)
        return problem.slopes(problem.minimize(self.basis, None, 1e-6).point)

    def problem(self, tasks: Tasks) -> SineProblem:
        """Step 1 for these tasks."""
        rank = self.basis.shape[1]
        penalty = self.penalties.subspace * np.sqrt(rank) if rank else np.inf
        origin = np.zeros_like(self.mean)
        return SineProblem(tasks, self._scaled(penalty, tasks), tasks.least_ridge, origin)

    def _scaled(self, penalty: float, tasks: Tasks) -> Floats:
        if np.isinf(penalty):
            return np.full(len(tasks), np.inf)
        reach: Floats = np.sqrt(self.penalties.complexity * tasks.count)
        return penalty * reach

    def _inside(self, tasks: Tasks) -> Floats:
        fit = fit_inside(tasks, self.basis, tasks.least_ridge, np.zeros_like(self.mean))
        return fit.theta @ self.basis.T

    def _step_two(self, tasks: Tasks, centres: Floats) -> Floats:
        slack = slack_at(tasks, centres, self._scaled(self.penalties.task or 0, tasks))
        empty = tasks.count[:, None] == 0
        coef = np.zeros((tasks.n_tasks, 1 + tasks.n_features, tasks.n_targets))
        slopes = np.where(empty, tasks.each(self.mean), correct(tasks, centres, slack))
        coef[:, 1:] = tasks.per_task(slopes).mT
        return coef


def learn_as_published(
    tasks: Tasks, rank: int, penalties: StepPenalties, start: Floats | None, tolerance: float | None
) -> PaperRule:
    """Step 1 from ``start``, or from the spectral basis, which no ``tolerance`` leaves as it is."""
    basis = spectral_basis(tasks.own_fits(), rank) if start is None else start
    rule = PaperRule(basis, np.zeros((tasks.n_targets, tasks.n_features)), penalties)
    weights = np.full(len(tasks), tasks.n_targets / tasks.count.sum())
    fit = fit_basis(rule.problem(tasks), weights, basis, tolerance)
    theta = (weights * tasks.count)[:, None] * fit.centres @ fit.basis
    mean = tasks.per_task(theta).sum(axis=0) @ fit.basis.T
    return replace(rule, basis=fit.basis, mean=mean, objective=fit.value, converged=fit.converged)


def count_nearly_singular(tasks: Tasks) -> int:
    """The tasks whose slopes can grow unseen by their rows, which takes a sine to 0 for free."""
    eigen = tasks.per_task(tasks.eigen)[:, 0]
    seen = np.count_nonzero(eigen > _NEARLY_SINGULAR * eigen[:, :1], axis=1)
    return int(np.count_nonzero(seen < tasks.n_features))
