"""What is kept of a fit: coefficients for any task, from that task's statistics alone."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._subspace.correction import correct, slack_at
from tandemfit._subspace.departures import Departures, Evidence, far_tasks, wild_tasks
from tandemfit._subspace.intercepts import Levels
from tandemfit._subspace.paper import StepPenalties
from tandemfit._subspace.sine import SineProblem
from tandemfit._subspace.spectrum import CommonSubspace
from tandemfit._subspace.tasks import TINY, Tasks, fit_inside


@dataclass(frozen=True)
class Steps:
    """The result of the two steps."""

    slopes: Floats
    """(U, p)"""
    noise: Floats
    """(U,)"""


@dataclass(frozen=True)
class SubspaceRule:
    """C2 counts standard deviations of the noise, and C1 those times a typical coordinate of θ."""

    family: CommonSubspace
    penalties: StepPenalties
    levels: Levels
    unit: Floats
    """(q,) the family and the levels describe the targets divided by this."""
    objective: float = np.nan
    converged: bool = True

    @property
    def basis(self) -> Floats:
        return self.family.basis

    @property
    def population(self) -> Floats:
        """(1 + p, q) the coefficients of a task without rows."""
        slopes = self.family.mean + self.levels.slopes
        return np.vstack([self.levels.intercept, slopes.T]) * self.unit

    def coefficients(self, factors: Factors) -> Floats:
        """(T, 1 + p, q) for the tasks that the rule was learned from: steps 1 and 2."""
        return self.assemble(factors, self.steps(self.tasks(factors), newcomers=False))

    def transfer(self, factors: Factors) -> Floats:
        """(T, 1 + p, q) for new tasks: the fit inside the basis, then step 2."""
        return self.assemble(factors, self.steps(self.tasks(factors), newcomers=True))

    def tasks(self, factors: Factors) -> Tasks:
        tasks = Tasks.of(factors).in_units(self.unit)
        return replace(tasks, targets=tasks.targets - tasks.fitted(tasks.each(self.levels.slopes)))

    def problem(self, tasks: Tasks) -> SineProblem:
        """Step 1 for these tasks."""
        rank, family = self.basis.shape[1], self.family
        strength = np.full(len(tasks), np.inf)
        if rank and np.isfinite(self.penalties.subspace):
            strength = self.penalties.subspace * np.sqrt(rank) * self._noise_reach(tasks)
            strength *= tasks.each(np.sqrt(family.spread + squared_norm(family.mean) / rank))
        return SineProblem(tasks, strength, *self._ridge(tasks))

    def steps(self, tasks: Tasks, *, newcomers: bool, evidence: Evidence | None = None) -> Steps:
        noise = self.family.prior.own_noise(tasks)
        if self.penalties.task is not None:
            centres = self._centres(tasks, newcomers)[1]
            slack: Floats = np.zeros(len(tasks))
            if np.isfinite(self.penalties.task):
                slack = slack_at(tasks, centres, self.penalties.task * self._noise_reach(tasks))
        else:
            found = self._departures(tasks, newcomers, evidence)
            inside, centres = self._centres(tasks.damped(found.slack), newcomers)
            # An outlier has no basis near the central one, and step 1 could only bend its fit.
            far = np.repeat(far_tasks(tasks, found), tasks.n_targets)
            centres = np.where(far[:, None], inside, centres)
            slack, noise = _slack_left(tasks, found.slack, inside, centres), found.noise
        slopes = correct(tasks, centres, slack)
        empty = tasks.count[:, None] == 0
        return Steps(np.where(empty, tasks.each(self.family.mean), slopes), noise)

    def outliers(self, factors: Factors, newcomers: Bools) -> Bools:
        """(T,) the tasks that do not belong to the family."""
        tasks = self.tasks(factors)
        found = self._departures(tasks, np.repeat(newcomers, tasks.n_targets), None)
        far = far_tasks(tasks, found) & bool(self.basis.shape[1])
        return wild_tasks(tasks, self.family.prior) | far

    def implied_task_penalties(self, factors: Factors, slopes: Floats) -> Floats:
        """(T, q) the C2 that balances the loss's gradient at step 2's ``slopes`` (T, q, p)."""
        tasks = self.tasks(factors)
        errors = tasks.targets - tasks.fitted(
            (slopes / self.unit[:, None]).reshape(len(tasks), tasks.n_features)
        )
        pull = np.sqrt(np.vecdot(tasks.eigen, np.square(errors)))
        return tasks.per_task(pull / (self._noise_reach(tasks) + TINY))

    def assemble(self, factors: Factors, steps: Steps) -> Floats:
        """Add the intercepts to the slopes, and undo the units."""
        slopes = (
            steps.slopes.reshape(factors.n_tasks, factors.n_targets, factors.n_features)
            + self.levels.slopes
        )
        intercepts: Floats = np.zeros(slopes.shape[:2])
        if factors.scaling.intercept:
            levels, sampling, _ = raw_levels(factors, self.unit, slopes, steps.noise)
            present = factors.count[:, None] > 0
            intercepts = np.where(
                present, self.levels.shrink(levels, sampling), self.levels.intercept
            )
        coef: Floats = np.concatenate([intercepts[:, None], slopes.mT], axis=1)
        return coef * self.unit

    def _ridge(self, tasks: Tasks) -> tuple[Floats, Floats]:
        return self.family.ridge(tasks), self.family.mean

    def _noise_reach(self, tasks: Tasks) -> Floats:
        """(U,) about the length of the loss's gradient at the true slopes: √(n (p + log T)) σ."""
        variance = self.family.prior.own_noise(tasks) * tasks.information
        return np.sqrt(self.penalties.complexity * variance)

    def _centres(self, tasks: Tasks, newcomers: bool) -> tuple[Floats, Floats]:
        """The fits inside the basis, and step 1's, which for newcomers are the same."""
        inside = fit_inside(tasks, self.basis, *self._ridge(tasks)).theta @ self.basis.T
        if newcomers or np.isinf(self.penalties.subspace) or not self.basis.shape[1]:
            return inside, inside
        problem = self.problem(tasks)
        return inside, problem.slopes(problem.minimize(self.basis, None, 1e-5).point)

    def _departures(
        self, tasks: Tasks, newcomers: bool | Bools, evidence: Evidence | None
    ) -> Departures:
        family, prior = self.family, self.family.prior
        fit = fit_inside(tasks, family.basis, family.ridge(tasks), family.mean)
        variance = family.basis_variance(fit.theta)
        evidence = evidence or Evidence(tasks, prior.slacks)
        # A task's leverage depends on its slack and the reverse, so start from the typical slack.
        information = (tasks.eigen / (1 + prior.slacks[prior.typical] * tasks.eigen)).sum(axis=1)
        leverage = variance * information / (prior.own_noise(tasks) * max(tasks.n_features, 1))
        # A member's errors are short by its leverage, and a newcomer's long by the basis's error.
        sign = np.where(newcomers, -1, 1)
        found = evidence.sums(fit, sign * leverage).posterior(prior)
        leverage = np.where(newcomers, leverage, variance * found.information(tasks))
        found = evidence.sums(fit, sign * leverage).posterior(prior)
        return replace(found, slack=found.slack + newcomers * variance / found.noise)


def _slack_left(tasks: Tasks, slack: Floats, inside: Floats, centres: Floats) -> Floats:
    """What is left for step 2 of a ``slack`` (U,) of which step 1 has already taken a part."""
    before, after = (squared_norm(tasks.targets - tasks.fitted(b)) for b in (inside, centres))
    left = np.sqrt((after + TINY) / (before + TINY))
    return np.clip(left * slack - (1 - left) / (tasks.mean_eigen + TINY), 0, slack)


def raw_levels(
    factors: Factors, unit: Floats, slopes: Floats, noise: Floats
) -> tuple[Floats, Floats, Floats]:
    """The best intercepts (T, q) for ``slopes`` (T, q, p), their variances, the means (T, p)."""
    mean_x, mean_y, weight = factors.collect(_means)
    levels = mean_y / unit - np.vecdot(slopes, mean_x[:, None])
    return levels, noise.reshape(levels.shape) / np.where(weight > 0, weight, 1)[:, None], mean_x


def _means(block: Block) -> tuple[Floats, ...]:
    return block.mean_x, block.mean_y, block.weight
