"""Learn the covariance of the tasks' deviations: the random-slopes mixed model.

Plain maximum likelihood ends on a singular matrix whenever the tasks are few or short. Here each
structure is shrunk towards the next simpler one, so the optimum is always inside.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine import likelihood, solver
from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.kernels.search import GROW_AT_MOST, SHRINK_AT_MOST
from tandemfit._engine.kernels.triangles import score_sums
from tandemfit._engine.likelihood import negligible
from tandemfit._engine.priors import Covariance, whiten
from tandemfit._engine.reduced import LARGEST_VARIANCE, SMALLEST_PENALTY, Shared

_LOG_SPREAD = 2.0
"""The standard deviation, a priori, of the logarithms of the slopes' variances."""
_TOLERANCE = 0.01
"""For each coefficient: a change of 1 in the deviance is one standard error."""


def _sums(
    block: Block, prior: Covariance, shared: Shared, *, full: bool
) -> tuple[Floats, Floats, Floats]:
    """The pulls g and the two ``score_sums``; if ``full``, along the columns of J with Ω = JJᵀ."""
    white, shared = whiten(block, prior), shared.at(block.tasks)
    loaded, m = prior.root_times(white.design) if full else white.design, white.design.shape[2]
    trace, second = np.empty((m, m if full else 2)), np.empty((m, m))
    score_sums(loaded, white.through(shared), full, trace, second)
    residual = solver.white_residual(white, shared.coef) * likelihood.noise_scale(shared)
    return (residual.mT @ loaded).reshape(-1, m), trace, second


def diagonal_scores(block: Block, prior: Covariance, shared: Shared) -> tuple[Any, ...]:
    """The block's terms of ``likelihood.Move``'s sums, for each coefficient's variance."""
    (pull, traces, fisher), own = _sums(block, prior, shared, full=False), prior.matrix
    trace, whole = traces.T * own
    return trace, own * squared_norm(pull.T), whole, own * own[:, None] * fisher


@dataclass(frozen=True)
class _DiagonalSearch:
    """Points are log-variances. The slopes' are a priori normal about their own mean."""

    bounds: Floats
    precision: Floats
    """Half the hyperprior's Hessian."""

    def prior(self, point: Floats) -> Covariance:
        return Covariance(np.exp(point))

    def penalty(self, point: Floats) -> float:
        return float(point @ self.precision @ point)

    def step(
        self, factors: Factors, point: Floats, prior: Covariance, shared: Shared
    ) -> likelihood.Step[Floats]:
        return likelihood.scoring_step(
            factors.total(diagonal_scores, prior, shared),
            point,
            self.bounds,
            n_targets=int(np.count_nonzero(shared.noise)),
            n_rows=likelihood.noise_rows(factors),
            bend=2 * self.precision,
        )


def learn_diagonal(
    factors: Factors, start: solver.Solution, enough: float = 0.0, *, warm: bool = False
) -> solver.Solution:
    """A variance for each coefficient, from an isotropic ``start`` or a ``warm`` diagonal one."""
    m = factors.n_features + 1
    unit = np.append(1.0, np.full(m - 1, factors.mean_square))
    bounds = np.log(1e-4 / (unit * factors.count.sum())), np.log(LARGEST_VARIANCE / unit)
    varies = np.append(False, factors.scaling.gain > 0)
    precision = np.diag(varies) - np.outer(varies, varies) / max(varies.sum(), 1)
    search = _DiagonalSearch(np.array(bounds), precision / _LOG_SPREAD**2)
    first = _matrix(start)
    if not warm:
        first[1:] = np.minimum(first[1:], likelihood.HIGHEST_START / factors.mean_square)
    # Variances that start as nothing would sit on a plateau, even if one of them should be large.
    faint = 0.01 * factors.n_tasks / (unit * factors.count.sum())
    if (first < faint)[varies].all():
        first = np.where(varies, faint, first)
    point = np.clip(np.log(np.maximum(first, 1e-300)), *bounds)
    if not warm and (sample := factors.sample()) is not factors:
        point, warm = np.log(_matrix(_learn(sample, search, point, negligible(sample)))), True
    # From the optimum of similar rows, one step leaves little of what only they showed.
    return _learn(factors, search, point, np.inf if warm else enough)


def full_scores(block: Block, prior: Covariance, shared: Shared) -> tuple[Any, ...]:
    """Σ Jᵀ(H − H S⁻¹ H)J, Σ Jᵀggᵀ J and Σ (JᵀHJ)² over the block."""
    pull, trace, square = _sums(block, prior, shared, full=True)
    return trace, pull.T @ pull, square


class _FullPoint(NamedTuple):
    """A root J of the covariance, with what would cost a factorisation to find from it."""

    root: Floats
    relative: Floats
    """J⁻¹ times the centre's root."""
    logdet: float
    """Of ``relative``."""

    @classmethod
    def of(cls, root: Floats, centre: Floats) -> "_FullPoint":
        relative = np.linalg.inv(root / np.sqrt(centre)[:, None])
        return cls(root, relative, float(np.linalg.slogdet(relative)[1]))


@dataclass(frozen=True)
class _FullSearch:
    """The hyperprior is worth ``pseudo_tasks`` draws from the diagonal fit, its centre."""

    pseudo_tasks: float

    def prior(self, point: _FullPoint) -> Covariance:
        return Covariance.of_root(point.root)

    def penalty(self, point: _FullPoint) -> float:
        excess = np.vdot(point.relative, point.relative) - len(point.relative)
        return float(self.pseudo_tasks * (excess - 2 * point.logdet))

    def step(
        self, factors: Factors, point: _FullPoint, prior: Covariance, shared: Shared
    ) -> likelihood.Step[_FullPoint]:
        trace, energy, square = factors.total(full_scores, prior, shared)
        q, relative = np.count_nonzero(shared.noise), point.relative
        drawn = self.pseudo_tasks * relative @ relative.T
        gradient = q * trace + self.pseudo_tasks * np.eye(len(trace)) - energy - drawn
        # Σ_t H_t ⊗ H_t is taken as one Kronecker square, which is exact for a balanced design.
        information, axes = np.linalg.eigh(q * (square + square.T) / 2 + drawn)
        gradient = axes.T @ gradient @ axes
        information = np.sqrt(np.maximum(information, self.pseudo_tasks / 2))
        change, turn = np.linalg.eigh(-gradient / np.outer(information, information))
        change = np.clip(change, SHRINK_AT_MOST - 1, GROW_AT_MOST)
        gain = -np.einsum("ij,ij,j->", gradient @ turn, turn, change)
        turn = axes @ turn

        def to(length: float) -> _FullPoint:
            stretch = np.sqrt(np.maximum(1 + length * change, SHRINK_AT_MOST))
            logdet = point.logdet - float(np.log(stretch).sum())
            return _FullPoint(point.root @ turn * stretch, (turn / stretch).T @ relative, logdet)

        return likelihood.Step(float(gain), to)


def learn_full(factors: Factors, diagonal: solver.Solution, enough: float = 0.0) -> solver.Solution:
    """A full covariance, shrunk towards the ``diagonal`` solution's.

    A step that lowers the deviance by less than ``enough`` is the last.
    """
    centre = _matrix(diagonal)
    # About a pseudo-task for each slope, and less where there are few correlations to learn.
    d = max(int(np.count_nonzero(factors.scaling.gain)), 1)
    search = _FullSearch(pseudo_tasks=d * d / (d + 3))
    root = np.diag(np.sqrt(centre))
    if (sample := factors.sample()) is not factors:
        first = _learn(sample, search, _FullPoint.of(root, centre), negligible(sample))
        root = first.prior.covariance(len(root)).root
    found = _learn(factors, search, _FullPoint.of(root, centre), enough)
    # A model file keeps the matrix alone, so the root must be the one that follows from it.
    return solver.Solution(Covariance(_matrix(found)), found.shared)


def _matrix(solution: solver.Solution) -> Floats:
    return solution.prior.covariance(solution.shared.coef.shape[-2]).matrix


def _learn(factors: Factors, search: Any, start: Any, enough: float = 0.0) -> solver.Solution:
    # Shrinking fewer than three shared slopes cannot lower their error (Stein), so leave them be.
    few = np.count_nonzero(factors.scaling.gain) < 3
    alpha_shared = SMALLEST_PENALTY * factors.mean_square if few else None
    tolerance = _TOLERANCE * (factors.n_features + 1)
    return likelihood.maximise_likelihood(factors, search, start, alpha_shared, tolerance, enough)
