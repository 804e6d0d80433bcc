"""Choose the shared ridge's three penalties: by likelihood, leave-one-out or the risk estimate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
import scipy

from tandemfit._engine import likelihood, solver
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.kernels.arrows import arrow_scores
from tandemfit._engine.passes import RowSource, add_terms
from tandemfit._engine.posterior import in_sample, leave_one_out
from tandemfit._engine.priors import SMALLEST_INTERCEPT_PENALTY, Isotropic, whiten
from tandemfit._engine.reduced import LARGEST_VARIANCE, SMALLEST_PENALTY, Shared
from tandemfit._engine.rows import Rows

VARIANCES = np.array([[1e-12], [LARGEST_VARIANCE]])
"""The least and the most that tuning gives a variance."""
FIRST_GUESS = 0.3
"""Of the noise variance: what the intercepts, and all the slopes together, are taken to add."""
_COSTLY = 2e8
"""A step must lower the deviance by 1 for so many of its operations to be followed by another."""


@dataclass(frozen=True)
class Penalties:
    """The three penalties; ``None`` is to be tuned, and infinity is exact."""

    shared: float | None = None
    task: float | Floats | None = None
    intercept: float | None = None


SEPARATE = Penalties(shared=np.inf, intercept=0.0)


@dataclass(frozen=True)
class _IsotropicSearch:
    """Points are the logarithms of the slope and intercept variances; fixed ones are ignored."""

    fixed: tuple[float | Floats | None, float | Floats | None]
    bounds: Floats
    """(2, 2) the least, then the most."""

    @classmethod
    def of(cls, factors: Factors, penalties: Penalties) -> "_IsotropicSearch":
        # A lone task has nobody to differ from: its shared part is its own.
        alone = np.count_nonzero(factors.count) < 2
        slope = intercept = None
        if penalties.task is not None:
            slope = 1 / np.maximum(penalties.task, SMALLEST_PENALTY * factors.mean_square)
        elif alone and penalties.shared != np.inf:
            slope = 0.0
        if penalties.intercept is not None:
            intercept = 1 / max(penalties.intercept, SMALLEST_INTERCEPT_PENALTY)
        elif alone or not factors.scaling.intercept:
            intercept = 0.0
        unit = np.array([factors.mean_square, 1.0])
        return cls((slope, intercept), np.log(VARIANCES / unit))

    @property
    def free(self) -> list[bool]:
        return [variance is None for variance in self.fixed]

    def prior(self, point: Floats) -> Isotropic:
        slope, intercept = (
            float(np.exp(log)) if fixed is None else fixed
            for log, fixed in zip(point, self.fixed, strict=True)
        )
        return Isotropic(slope, intercept)

    def point(self, prior: Isotropic) -> Floats:
        variances = np.array([np.min(prior.slope), np.min(prior.intercept)])
        return np.clip(np.log(np.maximum(variances, 1e-300)), *self.bounds)

    def penalty(self, point: Floats) -> float:
        return 0.0

    def step(
        self, factors: Factors, point: Floats, prior: Isotropic, shared: Shared
    ) -> likelihood.Step[Floats]:
        if not any(self.free):
            return likelihood.Step(0.0, lambda _: point)
        trace, energy, full_trace, fisher = factors.total(isotropic_scores, prior, shared)
        n_rows, flat = likelihood.noise_rows(factors), solver.free_intercepts(factors, prior)
        if flat > 1:
            n_rows, trace[1], full_trace[1] = n_rows - flat, 0, 0
        return likelihood.scoring_step(
            (trace, energy, full_trace, fisher),
            point,
            np.where(self.free, self.bounds, point),
            n_targets=int(np.count_nonzero(shared.noise)),
            n_rows=n_rows,
        )


def isotropic_scores(block: Block, prior: Isotropic, shared: Shared) -> tuple[Any, ...]:
    """The block's terms of ``likelihood.Move``'s sums, for the slope and the intercept variance."""
    (sums,) = scores_by(block, prior, shared, np.zeros(len(block.tasks), np.intp), 1)
    return sums[0, 0], sums[0, 1], sums[0, 2], sums[0, 3:]


def scores_by(
    block: Block, prior: Isotropic, shared: Shared, part: Ints, n_parts: int
) -> tuple[Floats]:
    """(n_parts, 5, 2) the same, each task added to its ``part`` (B,)."""
    white, shared = whiten(block, prior), shared.at(block.tasks)
    residual = solver.white_residual(white, shared.coef) * likelihood.noise_scale(shared)
    sums, variances = np.zeros((n_parts, 10)), prior.of_tasks(block.tasks)
    arrow_scores(white.narrow, white.through(shared), residual, variances, part, sums)
    return (sums.reshape(n_parts, 5, 2),)


@singledispatch
def tune_by_likelihood(
    factors: Factors,
    penalties: Penalties,
    *,
    start: solver.Solution | None = None,
    tolerance: float = likelihood.TOLERANCE,
    enough: float = 0.0,
    rough: bool = False,
) -> solver.Solution:
    """Solve with the free penalties set where the marginal likelihood is highest.

    Among many tasks, a sample gives the start; and for a ``rough`` fit, the variances too.
    """
    search = _IsotropicSearch.of(factors, penalties)
    if any(search.free) and (rough or not start) and (sample := factors.sample()) is not factors:
        start = tune_by_likelihood(sample, penalties, start=start, tolerance=0.1, enough=enough)
        if rough:
            prior = search.prior(search.point(start.prior.isotropic()))
            return solver.solve(factors, prior, penalties.shared)
    slope = FIRST_GUESS / (max(factors.n_features, 1) * factors.mean_square)
    prior = start.prior.isotropic() if start else Isotropic(slope, FIRST_GUESS)
    d = factors.n_features
    work = np.minimum(factors.count, d + 1).sum() * d * d
    enough = max(enough, min(work / _COSTLY, 2))
    prior = replace(
        prior, slope=np.minimum(prior.slope, likelihood.HIGHEST_START / factors.mean_square)
    )
    near = start.shared.variance if start else slope
    return likelihood.maximise_likelihood(
        factors, search, search.point(prior), penalties.shared, tolerance, enough, near
    )


def tune_by_error(
    factors: Factors,
    penalties: Penalties,
    error: Callable[[solver.Solution], Floats],
    start: solver.Solution,
) -> solver.Solution:
    """Lower an estimate of each target's test error (q,), from the likelihood's solution.

    The targets' logarithms are summed, so that their units do not matter.
    """
    search = _IsotropicSearch.of(factors, penalties)
    free = np.array([*search.free, penalties.shared is None])
    varying = start.shared.noise > 0
    if not (free.any() and varying.any()):
        return start
    low, high = (np.append(bound, bound[0]) for bound in search.bounds)
    first = np.append(
        search.point(start.prior.isotropic()), np.log(max(start.shared.variance, 1e-300))
    )
    # A variance that the likelihood drove to nothing sits on a plateau with no slope to follow.
    first = np.maximum(first, high - np.log(10 * LARGEST_VARIANCE * factors.count.sum()))
    floor = 1e-12 * start.shared.noise[varying]

    def solution(logs: Floats) -> solver.Solution:
        point = first.copy()
        point[free] = logs
        alpha_shared = float(np.exp(-point[2])) if free[2] else penalties.shared
        return solver.solve(factors, search.prior(point[:2]), alpha_shared)

    def objective(candidate: solver.Solution) -> float:
        return float(np.log(error(candidate)[varying] + floor).mean())

    result = scipy.optimize.minimize(
        lambda logs: 100 * objective(solution(logs)),
        first[free],
        method="L-BFGS-B",
        bounds=list(zip(low[free], high[free], strict=True)),
        options={"eps": 1e-5, "gtol": 1e-3, "ftol": 0, "maxiter": 50},
    )
    return solution(result.x) if result.fun < 100 * objective(start) else start


def gcv_error(factors: Factors, solution: solver.Solution) -> Floats:
    """(q,) the random-matrix estimate of the test error, with every row weighing the same."""
    return factors.count @ in_sample(factors, solution).gcv() / factors.count.sum()


def loo_error(
    factors: Factors, source: RowSource, held_fold: int, solution: solver.Solution
) -> Floats:
    """(q,) the mean squared leave-one-out residual of the rows outside ``held_fold``, if ≥ 0."""
    squares = source.reduce(partial(_loo_squares, factors, solution, held_fold), add_terms)[0]
    return np.asarray(squares / factors.count.sum())


def _loo_squares(
    factors: Factors, solution: solver.Solution, held_fold: int, rows: Rows
) -> tuple[Floats]:
    rows = rows if held_fold < 0 else rows.take(~rows.in_fold(held_fold))
    squares = np.square(leave_one_out(factors, [solution], rows)[0][0])
    return (squares.sum(axis=0) if rows.count is None else rows.count @ squares,)
