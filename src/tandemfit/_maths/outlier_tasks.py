"""Keep noisy tasks and odd tasks from setting the amount of sharing for the others.

A noisy task gets a weight, the inverse of its noise variance. An odd task, whose coefficients lie
far outside the prior, gets freedom: a prior of its own so wide that it neither pulls on the shared
part nor is pulled towards it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._maths.arrays import Floats
from tandemfit._maths.factors import Block, Factors, squared_norm
from tandemfit._maths.likelihood import noise_scale
from tandemfit._maths.noise import NoisePrior, normal_score, own_noise
from tandemfit._maths.posterior import in_sample
from tandemfit._maths.priors import whiten
from tandemfit._maths.solver import Solution, white_residual
from tandemfit._maths.tuning import Penalties, tune_by_likelihood

_ROUNDS = 4
_FEWEST_TASKS = 4
"""Among fewer, there is no saying which task is the odd one."""
_HEAVIEST = 100.0
"""A task without noise, such as a stuck sensor, must not outweigh all the others."""
_SUSPECT = 16.0
"""A target this many times the median task's in mean square starts as an outlier."""


@dataclass(frozen=True)
class TaskWeights:
    weight: Floats
    """(T,)"""
    freedom: Floats
    """(T, 2) prior variances added to the slopes' and to the intercept's."""

    @classmethod
    def equal(cls, n_tasks: int) -> "TaskWeights":
        return cls(np.ones(n_tasks), np.zeros((n_tasks, 2)))

    @cached_property
    def are_equal(self) -> bool:
        return bool((self.weight == 1).all() and not self.freedom.any())

    def apply(self, factors: Factors) -> Factors:
        return factors if self.are_equal else factors.reweighted(self.weight, self.freedom)


def weigh_tasks(factors: Factors) -> tuple[TaskWeights, Solution]:
    """Weights and freedom for every task, and the tuned shared ridge under them."""
    latest: Solution | None = None

    def tuned(weighted: Factors) -> Solution:
        nonlocal latest
        latest = tune_by_likelihood(weighted, Penalties(), start=latest, tolerance=0.1)
        return latest

    present = np.count_nonzero(factors.count)
    weights = _suspects(factors) if present >= _FEWEST_TASKS else TaskWeights.equal(factors.n_tasks)
    if present > 1:
        weights = refine_weights(factors, weights, tuned, present)
    return weights, tuned(weights.apply(factors))


def refine_weights(
    factors: Factors,
    weights: TaskWeights,
    fit: Callable[[Factors], Solution],
    n_peers: int,
    noise_prior: NoisePrior | None = None,
) -> TaskWeights:
    """Alternate between ``fit`` and the weights. Without ``noise_prior``, it is learned too."""
    for _ in range(_ROUNDS):
        weighted = weights.apply(factors)
        solution, freedom = fit(weighted), weights.freedom
        if n_peers >= _FEWEST_TASKS:
            bound = factors.reweighted(weights.weight) if freedom.any() else weighted
            (freedom,) = bound.collect(_freedom, solution, np.sqrt(2 * np.log(n_peers)) + 1.5)
        # Freedom comes first: a task held to a prior that it does not follow looks noisy.
        changed = bool(np.any((freedom > 2 * weights.freedom) | (weights.freedom > 2 * freedom)))
        if changed:
            weighted = factors.reweighted(weights.weight, freedom)
            solution = fit(weighted)
        own = own_noise(in_sample(weighted, solution), weights.weight)
        prior = noise_prior or NoisePrior.of(*own)
        live = prior.level > 0
        if not live.any():
            return TaskWeights(weights.weight, freedom)
        relative = (prior.shrink(*own)[:, live] / prior.level[live]).mean(axis=1)
        weight = 1 / np.maximum(relative, 1 / _HEAVIEST)
        moved = np.abs(np.log(weight / weights.weight)).max()
        weights = TaskWeights(weight, freedom)
        if moved < 0.7 and not changed:
            break
    return weights


def _freedom(block: Block, solution: Solution, threshold: float) -> tuple[Floats]:
    """Moment estimates of the variance that a task needs, where it needs it beyond doubt."""
    # Under the prior the whitened residuals are standard normal: k for the slopes, and the last
    # for the intercept.
    white, scale = whiten(block, solution.prior), noise_scale(solution)
    q = max(np.count_nonzero(scale), 1)
    size = squared_norm(white_residual(white, solution.shared.coef) * scale) / q
    excess = np.column_stack([size[:, :-1].sum(axis=1), size[:, -1]])
    dof = np.maximum(np.column_stack([block.rank - 1, np.ones(len(size))]), 1)
    reach = np.column_stack(
        [squared_norm(white.design[:, :-1]).sum(axis=1), white.design[:, -1, 0] ** 2]
    )
    # Targets may be correlated, so several count as no more evidence than one.
    odd = (normal_score(excess / dof, dof) > threshold) & (reach > 0)
    return (np.divide(excess - dof, reach, out=np.zeros_like(reach), where=odd),)


def _suspects(factors: Factors) -> TaskWeights:
    """A start that no single task can spoil. One huge task would otherwise explain itself."""
    within, mean = factors.collect(_target_moments)
    present = factors.count > 0
    between = np.square(mean - np.median(mean[present], axis=0)) * present[:, None]
    typical = np.median((within + between)[present], axis=0)
    typical = np.where(typical > 0, typical, np.inf)
    scatter, offset = ((part / typical).mean(axis=1) for part in (within, between))
    weights = TaskWeights.equal(factors.n_tasks)
    weights.weight[scatter > _SUSPECT] = 1 / scatter[scatter > _SUSPECT]
    weights.freedom[:, 1] = np.where(offset > _SUSPECT, 1e4 * offset, 0)
    return weights


def _target_moments(block: Block) -> tuple[Floats, Floats]:
    squares = block.residual + squared_norm(block.targets.mT)
    return squares / np.where(block.weight > 0, block.weight, 1)[:, None], block.mean_y
