"""The engine's solve of working rows, for one linear predictor."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.covariance import diagonal_scores, learn_diagonal
from tandemfit._engine.factors import Factors, factorize
from tandemfit._engine.posterior import fitted_variance, linear_prediction
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution, solve
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._families.sites import Normal

WIDEST_TASKS, WIDEST_SHARED = 100.0, 400.0
"""The largest tuned variances of a task's deviations, and of the shared slopes. Where classes are
perfectly separated the likelihood rises for ever, though predictions have long stopped changing."""
_TOLERANCE = 0.02
_MOST_DIAGONAL = 300
_STANDS_OUT = 1.5
"""By this many standard errors beyond the largest of d chance scores, a slope varies on its own."""


class Working(Protocol):
    """The Gaussian rows that stand for the real ones."""

    def statistics(self, column: int, n_tasks: int) -> Statistics: ...


@dataclass(frozen=True)
class Lines:
    """The posterior of every task's line."""

    statistics: Statistics
    factors: Factors
    solution: Solution
    coef: Floats
    """(T, 1 + d, 1) in scaled units."""
    n_solves: int = 1

    @classmethod
    def of(
        cls, statistics: Statistics, factors: Factors, solution: Solution, before: "Lines | None"
    ) -> "Lines":
        n_solves = 1 + (before.n_solves if before else 0)
        return cls(statistics, factors, solution, solution.coefficients(factors), n_solves)

    def mean(self, rows: Rows) -> Floats:
        """(n,)"""
        coef = self.factors.scaling.to_user(self.coef)
        return linear_prediction(rows.x, self._task(rows), coef)[:, 0]

    def at(self, rows: Rows) -> Normal:
        """(n,) each."""
        design = self.factors.scaling.design(rows.x)
        variance = fitted_variance(self.factors, self.solution, design, self._task(rows))
        return Normal(self.mean(rows), variance)

    def _task(self, rows: Rows) -> Ints:
        return rows.task if len(self.coef) > 1 else np.zeros_like(rows.task)


@dataclass(frozen=True)
class LineSolver:
    """Solves, and takes one step in tuning: the working rows are about to change anyway."""

    scaling: Scaling
    """Its centre holds that of each predictor."""
    n_tasks: int
    """1 pools all tasks."""
    penalties: Penalties
    diagonal: bool = False
    """Whether each slope may get a variance of its own."""

    def __call__(self, working: Working, column: int, before: Lines | None) -> Lines:
        statistics = working.statistics(column, self.n_tasks)
        factors = factorize(statistics, column_scaling(self.scaling, column))
        start = before.solution if before else None
        if start and isinstance(start.prior, Covariance):
            solution = learn_diagonal(factors, start, warm=True)
        else:
            solution = tune_by_likelihood(
                factors,
                self.penalties,
                start=start,
                tolerance=_TOLERANCE,
                enough=np.inf if start else 4.0,
            )
            second = before and before.n_solves == 1
            if self.diagonal and second and _slopes_differ(factors, solution):
                solution = learn_diagonal(factors, solution)
        return Lines.of(statistics, factors, self._bounded(factors, solution), before)

    def _bounded(self, factors: Factors, solution: Solution) -> Solution:
        prior, unit, given = solution.prior, factors.mean_square, self.penalties
        bounded: Prior = prior
        if isinstance(prior, Covariance):
            most = WIDEST_TASKS / np.append(1, np.full(factors.n_features, unit))
            if (prior.matrix > most).any():
                bounded = Covariance(np.minimum(prior.matrix, most))
        elif isinstance(prior, Isotropic):
            if given.task is None and prior.slope > WIDEST_TASKS / unit:
                bounded = prior = replace(prior, slope=WIDEST_TASKS / unit)
            if given.intercept is None and prior.intercept > WIDEST_TASKS:
                bounded = replace(prior, intercept=WIDEST_TASKS)
        alpha = solution.shared.alpha
        if given.shared is None:
            alpha = max(alpha, unit / WIDEST_SHARED)
        same = bounded is solution.prior and alpha == solution.shared.alpha
        return solution if same else solve(factors, bounded, alpha)


@dataclass(frozen=True)
class FrozenSolver:
    """Fits tasks under a shared part and a prior that stay as they are. One for each predictor."""

    scalings: list[Scaling]
    solutions: list[Solution]
    earlier: list[Statistics]
    """Of working rows that the tasks keep. Their real rows are gone, so they stay as they are."""

    def __call__(self, working: Working, column: int, before: Lines | None) -> Lines:
        earlier = self.earlier[column]
        statistics = merge([earlier, working.statistics(column, earlier.n_tasks)])
        factors = factorize(statistics, self.scalings[column])
        return Lines.of(statistics, factors, self.solutions[column], before)


def column_scaling(scaling: Scaling, column: int) -> Scaling:
    d = len(scaling.gain)
    return replace(scaling, centre=np.append(scaling.centre[:d], scaling.centre[d + column]))


def _slopes_differ(factors: Factors, solution: Solution) -> bool:
    """A score test of each slope's variance against the common one."""
    d = int(np.count_nonzero(factors.scaling.gain))
    if not 1 < d <= factors.n_features <= _MOST_DIAGONAL or np.count_nonzero(factors.count) < 2:
        return False
    prior = solution.prior.covariance(factors.n_features + 1)
    trace, energy, _, fisher = factors.total(diagonal_scores, prior, solution.shared)
    scores = (energy - trace)[1:] / np.sqrt(2 * np.diagonal(fisher)[1:] + 1e-300)
    return bool(scores.max() > np.sqrt(2 * np.log(d)) + _STANDS_OUT)
