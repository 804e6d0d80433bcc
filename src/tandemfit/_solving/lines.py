"""The engine's solve of working rows, for each linear predictor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, Protocol

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.compiled import Codes, Matrix, Out, Strided, Vector, kernel
from tandemfit._engine.covariance import diagonal_scores, learn_diagonal
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.pace import Pace
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.posterior import fitted_variance, in_sample
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution, solve
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._engine.tuning import Penalties, isotropic_scores, tune_by_likelihood
from tandemfit._families.sites import Normal

WIDEST_TASKS, WIDEST_SHARED = 100.0, 400.0
"""The largest tuned variances of a task's deviations, and of the shared slopes. Where classes are
perfectly separated the likelihood rises for ever, though predictions have long stopped changing."""
MOST_TUNED = 20
"""After this many solves the variances stay. With one event in all, they would wander for ever."""
_FASTEST_GROWTH, _SMALL = 3.0, 0.02
"""A variance grows by at most this factor in a solve, or to this size: working rows describe the
likelihood only near the posterior that they were made for."""
_SKEWED, _WORTH_WIDENING = 0.18, 1.03
"""Fitted so that the tasks' variance is that of exact quadrature, with 2 and 5 rows a task."""
_OVERCOUNTED, _MOST_WIDENED = 0.7, 1.6
"""Fitted to simulations with 3 to 8 classes and 2 to 50 rows a task."""
_JOB_ROWS, _DESIGN_CELLS = 1 << 16, 1 << 22
_MANY_ROWS, _TALL, _SMALL_VARIANCE, _SMALL_LEVERAGE = 100_000, 10, 0.5, 0.15
_MOST_DIAGONAL = 300
_STANDS_OUT = 1.5
"""By this many standard errors beyond the largest of d chance scores, a slope varies on its own."""


class Working(Protocol):
    """The Gaussian rows that stand for the real ones."""

    def statistics(self, n_tasks: int) -> list[Statistics]:
        """For each linear predictor."""


@dataclass(frozen=True)
class LinePosterior:
    """The posterior of every task's line."""

    statistics: Statistics
    factors: Factors
    solution: Solution
    coef: Floats
    """(T, 1 + d, 1) in scaled units."""
    pace: Pace | None = None
    """Of the prior's variances; ``None`` after the first solve."""
    n_solves: int = 1
    hurried: bool = False
    """Whether a variance was sent further than tuning asked, which unsettles the next step."""

    @classmethod
    def of(
        cls, statistics: Statistics, factors: Factors, solution: Solution, **history: Any
    ) -> "LinePosterior":
        return cls(statistics, factors, solution, solution.coefficients(factors), **history)

    def mean(self, rows: Rows) -> Floats:
        """(n,)"""
        coef, task = self.factors.scaling.to_user(self.coef)[..., 0], self._task(rows)
        result = np.empty(len(rows))
        spans = [slice(start, start + _JOB_ROWS) for start in range(0, len(rows), _JOB_ROWS)]
        parallel_each(lambda own: _on_lines(rows.x[own], task[own], coef, result[own]), spans)
        return result

    def at(self, rows: Rows, precision: Floats | None = None) -> Normal:
        """(n,) each. ``precision`` (n,) says that these are the fit's rows, with those sites."""
        task, variance = self._task(rows), np.empty(len(rows))
        exact: Ints | None = None
        if precision is not None and len(rows) > _MANY_ROWS:
            # Each row's own variance costs more than the rest of a sweep. In a tall task it is
            # small, and so close to the task's average as to change no site.
            fit, weight = in_sample(self.factors, self.solution), self.statistics.weight
            usual = (fit.count - fit.slack) / np.maximum(weight, 1e-300)
            tall = (fit.count > _TALL * len(self.coef[0])) & (usual < _SMALL_VARIANCE)
            variance = np.where(tall, usual, np.inf)[task]
            exact = np.flatnonzero(variance * precision > _SMALL_LEVERAGE)
        step = max(_DESIGN_CELLS // len(self.coef[0]), 1)
        for start in range(0, len(rows) if exact is None else len(exact), step):
            index = slice(start, start + step) if exact is None else exact[start : start + step]
            variance[index] = self._variance(rows.x[index], task[index])
        return Normal(self.mean(rows), variance)

    @property
    def slopes_vary(self) -> bool:
        """Whether an isotropic variance of the slopes lies a standard error or more above zero."""
        prior = self.solution.prior.isotropic()
        fisher = self.factors.total(isotropic_scores, prior, self.solution.shared)[3]
        return bool(fisher[0, 0] > 2)

    def _variance(self, x: Floats, task: Ints) -> Floats:
        design = self.factors.scaling.design(x)
        if len(self.coef) == 1 and not _variances(self.solution.prior).any():
            return self.solution.shared.variance_of(design[None])[0]
        return fitted_variance(self.factors, self.solution, design, task)

    def _task(self, rows: Rows) -> Ints:
        return rows.task if len(self.coef) > 1 else np.zeros_like(rows.task)


@kernel
def _on_lines(x: Strided, task: Codes, coef: Matrix, result: Out[Vector]) -> None:
    for i in range(len(task)):
        own, total = coef[task[i]], 0.0
        for j in range(x.shape[1]):
            total += x[i, j] * own[j + 1]
        result[i] = own[0] + total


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
    coupled: bool = False
    """Whether the predictors are those of competing classes, which have one prior."""
    prior: Prior | None = None
    """Of the tasks, if it is settled."""
    tolerance: float = 0.002
    """The deviance that a step of tuning must promise."""

    def __call__(
        self, working: Working, before: Sequence[LinePosterior] | None
    ) -> list[LinePosterior]:
        statistics = working.statistics(self.n_tasks)
        factors = [factorize(s, column_scaling(self.scaling, k)) for k, s in enumerate(statistics)]
        sets = [slice(None)] if self.coupled else [slice(k, k + 1) for k in range(len(factors))]
        return [
            lines
            for own in sets
            for lines in self._alike(statistics[own], factors[own], before[own] if before else None)
        ]

    def _alike(
        self,
        statistics: list[Statistics],
        factors: list[Factors],
        before: Sequence[LinePosterior] | None,
    ) -> list[LinePosterior]:
        """Predictors with one prior."""
        first = before[0] if before else None
        if first and first.n_solves >= MOST_TUNED:
            kept = [
                solve(own, first.solution.prior, first.solution.shared.alpha) for own in factors
            ]
            each = zip(statistics, factors, kept, strict=True)
            return [LinePosterior.of(*own, n_solves=first.n_solves) for own in each]
        tuned, hurried = self._tuned(factors, before), False
        prior, unit, given = tuned[0].prior, factors[0].mean_square, self.penalties
        found = np.array([_variances(own.prior) for own in tuned])
        wanted = np.average(found, axis=0, weights=[own.weight.sum() for own in statistics])
        last = _variances(first.solution.prior) if first else wanted
        pace = Pace.none(wanted) if first else None
        units = np.append(1, np.full(len(wanted) - 1, unit))
        if first and self.prior is None and type(first.solution.prior) is type(prior):
            asked, small = wanted, _SMALL / units
            wanted, pace = (first.pace or Pace.none(asked)).move(last, asked)
            wanted = np.minimum(wanted, np.maximum(_FASTEST_GROWTH * last, small))
            hurried = bool((np.abs(wanted - asked) > 0.05 * asked + small).any())
        wanted = np.minimum(wanted, WIDEST_TASKS / units)
        shared = float(np.mean([own.shared.variance for own in tuned]))
        if given.shared is None:
            shared = min(shared, WIDEST_SHARED / unit)
        if not (found == wanted).all() or any(own.shared.variance != shared for own in tuned):
            prior = _with_variances(prior, wanted, given)
            tuned = [solve(own, prior, 1 / shared if shared else np.inf) for own in factors]
        n_solves, each = (
            1 + (first.n_solves if first else 0),
            zip(statistics, factors, tuned, strict=True),
        )
        return [
            LinePosterior.of(*own, pace=pace, n_solves=n_solves, hurried=hurried) for own in each
        ]

    def _tuned(
        self, factors: list[Factors], before: Sequence[LinePosterior] | None
    ) -> list[Solution]:
        if self.prior is not None:
            return [solve(own, self.prior, self.penalties.shared) for own in factors]
        tune = partial(tune_by_likelihood, penalties=self.penalties, tolerance=self.tolerance)
        if not before:
            return [tune(own, enough=4.0) for own in factors]
        pairs = [(own, lines.solution) for own, lines in zip(factors, before, strict=True)]
        if isinstance(before[0].solution.prior, Covariance):
            return [learn_diagonal(own, start, warm=True) for own, start in pairs]
        pairs = [(own, tune(own, start=start, enough=np.inf)) for own, start in pairs]
        if self.diagonal and before[0].pace is None and any(starmap(_slopes_differ, pairs)):
            return list(starmap(learn_diagonal, pairs))
        return [solution for _, solution in pairs]

    def widened(self, fit: Sequence[LinePosterior]) -> "LineSolver":
        prior, first = fit[0].solution.prior, fit[0].statistics
        if self.prior is not None or self.n_tasks == 1:
            return self
        if self.coupled:
            factor = widening(sum(own.statistics.weight.sum() for own in fit) / first.count.sum())
        else:
            # A posterior from few rows is skewed, and its Gaussian sites show too little spread.
            level, seen = float(np.max(prior.isotropic().intercept)), first.count > 0
            variance = level / (1 + level * first.weight[seen]) / np.maximum(first.count[seen], 1)
            factor = min(1 + _SKEWED * float(variance.mean()), _MOST_WIDENED)
        if factor < _WORTH_WIDENING:
            return self
        return replace(
            self, prior=_with_variances(prior, factor * _variances(prior), self.penalties)
        )


@dataclass(frozen=True)
class FrozenSolver:
    """Fits tasks under a shared part and a prior that stay as they are."""

    earlier: list[LinePosterior]
    """From working rows that the tasks keep. Their real rows are gone, so they stay as they are."""

    def __call__(
        self, working: Working, before: Sequence[LinePosterior] | None
    ) -> list[LinePosterior]:
        result, new = [], working.statistics(self.earlier[0].statistics.n_tasks)
        for own, added in zip(self.earlier, new, strict=True):
            statistics = merge([own.statistics, added])
            factors = factorize(statistics, own.factors.scaling)
            result.append(LinePosterior.of(statistics, factors, own.solution))
        return result

    def widened(self, fit: Sequence[LinePosterior]) -> "FrozenSolver":
        return self


def widening(precision: float) -> float:
    """The factor on competing classes' tuned variances, from a row's summed ``precision``.

    Each class is solved as if the others were known, so K deviations of a task count as seen where
    only their K − 1 differences are, and the variances come out too small by about 1 / K. Here K
    counts the classes that are in play for a row, whose precisions sum to 1 − 1 / K. To correct
    each step of tuning instead would be unstable in short tasks.
    """
    return min(1 / (1 - _OVERCOUNTED * max(1 - precision, 0)), _MOST_WIDENED)


def _variances(prior: Prior) -> Floats:
    """The intercept's, then that of all the slopes or of each."""
    if isinstance(prior, Covariance):
        return prior.matrix
    typical = prior.typical().isotropic()
    return np.array([typical.intercept, typical.slope])


def _with_variances(prior: Prior, variances: Floats, given: Penalties) -> Prior:
    if not isinstance(prior, Isotropic):
        return Covariance(variances)
    intercept = float(variances[0]) if given.intercept is None else prior.intercept
    return Isotropic(float(variances[1]) if given.task is None else prior.slope, intercept)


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
