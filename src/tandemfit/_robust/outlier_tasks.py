"""Keep noisy tasks and outlier tasks from setting the amount of sharing for the others.

A noisy task gets a weight, the inverse of its noise variance. An outlier task, whose coefficients
lie far outside the prior, gets freedom: a prior of its own so wide that it neither pulls on the
shared part nor is pulled towards it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.likelihood import noise_scale
from tandemfit._engine.noise import NoisePrior, normal_score, own_noise
from tandemfit._engine.posterior import InSample, in_sample
from tandemfit._engine.priors import whiten
from tandemfit._engine.solver import Solution, white_residual
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._robust.fences import SCORE, fences

_ROUNDS = 4
_POWERS = {0.0: 0.0, 0.5: 0.002, 1.0: 0.015}
"""Each power of the precisions, and the share of the error that it must save. The weights come
from the same residuals as that estimate, which therefore flatters them."""
_MINOR = 0.05
"""New weights that move the variances by less than this share change no verdict on a task."""
_TASKS_TO_KNOW = 100
"""With so many tasks for each shared coefficient, its doubt is no part of a task's noise."""
FEWEST_TASKS = 4
"""Among fewer, there is no saying which task is the outlier."""
_NOISELESS = 1e-7
_SKEWED = 10.0
"""Where noise follows the level, gross noise begins this many times further out."""
_WIDE_GAP = 30.0
_TOKEN = 1e-30
"""A freedom that changes nothing, but marks a task as an outlier."""
SUSPECT = 16.0
"""A target this many times the median task's in mean square starts as an outlier."""


@dataclass(frozen=True)
class TaskWeights:
    weight: Floats
    """(T,)"""
    freedom: Floats
    """(T, 2) prior variances added to the slopes' and to the intercept's."""
    power: float = 0.0
    """How far ordinary differences in noise count in the weights, from 0 to 1."""

    @classmethod
    def equal(cls, n_tasks: int) -> "TaskWeights":
        return cls(np.ones(n_tasks), np.zeros((n_tasks, 2)))

    @cached_property
    def are_equal(self) -> bool:
        return bool((self.weight == 1).all() and not self.freedom.any())

    @cached_property
    def outliers(self) -> Bools:
        """(T,) the tasks that set nothing for the rest."""
        return self.freedom.any(axis=1) | (self.weight < 1e-3)

    def apply(self, factors: Factors) -> Factors:
        return factors if self.are_equal else factors.reweighted(self.weight, self.freedom)


class Weighing(NamedTuple):
    """Weights for the tasks, and a shared ridge that is tuned under them."""

    weights: TaskWeights
    solution: Solution
    noise: "_Noise | None" = None
    """``None`` where the residuals say nothing of the tasks."""


def find_outlier_tasks(factors: Factors) -> Weighing:
    """Weights and freedom for the outliers alone."""
    present = int(np.count_nonzero(factors.count))
    weights = _suspects(factors) if present >= FEWEST_TASKS else TaskWeights.equal(factors.n_tasks)
    latest = _tuned(factors, weights, None)
    # Without noise the residuals are only what the penalty costs, and say nothing of a task.
    spread = np.median(factors.collect(target_moments)[0][factors.count > 0], axis=0)
    if present < 2 or (latest.solution.shared.noise <= _NOISELESS * spread).all():
        return latest

    certain = present > _TASKS_TO_KNOW * (factors.n_features + 1)

    def fit(weights: TaskWeights) -> Solution:
        nonlocal latest
        if _stake(factors, latest, weights) > _MINOR:
            latest = _tuned(factors, weights, latest)
        solution = latest.solution
        return replace(solution, shared=solution.shared.frozen()) if certain else solution

    weights, noise = refine_weights(factors, weights, fit, present)
    return _tuned(factors, weights, latest)._replace(noise=noise)


def weigh_by_noise(factors: Factors, start: Weighing) -> Weighing:
    """Let ordinary differences in noise count too, as far as that lowers the error.

    A noisy task often has large deviations as well, and then deserves no more shrinkage than the
    rest. Whether it does here is a question of test error.
    """
    if not (noise := start.noise) or noise.follows_level or np.log(noise.precision).std() <= 0.1:
        return start
    sample, unit = factors.sample(), noise_scale(start.solution.shared) ** 2

    def error(trial: Weighing) -> float:
        errors = in_sample(trial.weights.apply(sample), trial.solution).gcv() @ unit
        mean = np.average(
            errors / trial.weights.weight, weights=sample.count * start.weights.weight
        )
        return float(mean * (1 + _POWERS[trial.weights.power]))

    best = start if sample is factors else _tuned(sample, start.weights, start, again=True)
    least = error(best)
    for power in list(_POWERS)[1:]:
        trial = _tuned(sample, _tempered(noise.precision, power, start.weights.freedom), best)
        if (found := error(trial)) >= least:
            break
        best, least = trial, found
    if not best.weights.power:
        return start
    best = _tuned(factors, best.weights, best, again=sample is not factors)
    if best.weights.power < 1:
        return best
    fit = in_sample(best.weights.apply(factors), best.solution)
    precision = _Noise.of(factors, fit, best.weights.weight, None).precision
    return _tuned(factors, _tempered(precision, 1.0, best.weights.freedom), best)


def _tuned(
    factors: Factors, weights: TaskWeights, start: Weighing | None, *, again: bool = False
) -> Weighing:
    """``start`` itself if it has these weights, unless it is to be tuned ``again``."""
    if start and not again and not _stake(factors, start, weights):
        return Weighing(weights, start.solution)
    weighted = weights.apply(factors)
    # Verdicts rest on the variances, of which a task tells no more than its coefficients do.
    enough = max(2.0, np.minimum(factors.count, factors.n_features + 1).sum() / 1000)
    solution = tune_by_likelihood(
        weighted,
        Penalties(),
        start=start.solution if start else None,
        tolerance=0.5 if start else 0.1,
        enough=enough,
        rough=True,
    )
    return Weighing(weights, solution)


def _stake(factors: Factors, old: Weighing, new: TaskWeights) -> float:
    """About the share by which ``new`` weights would move the variances of the ``old`` fit."""
    prior = old.solution.prior.isotropic()
    room = np.abs(new.freedom - old.weights.freedom).mean(axis=0)
    noise = factors.count @ np.abs(1 / new.weight - 1 / old.weights.weight) / factors.count.sum()
    return float(
        noise + (room / np.maximum(np.array([prior.slope, prior.intercept]), _TOKEN)).sum()
    )


def refine_weights(
    factors: Factors,
    weights: TaskWeights,
    fit: Callable[[TaskWeights], Solution],
    n_peers: int,
    noise_prior: NoisePrior | None = None,
) -> tuple[TaskWeights, "_Noise"]:
    """Alternate between ``fit`` and the weights; also return the tasks' noise.

    Without ``noise_prior``, it is learned too.
    """
    noise = _Noise(weights.weight, np.zeros(factors.n_tasks, bool))
    for _ in range(_ROUNDS):
        solution, freedom = fit(weights), weights.freedom
        if n_peers >= FEWEST_TASKS:
            # A task that is merely noisy must not pass for an outlier.
            least = np.minimum(weights.weight, noise.precision)
            (freedom,) = factors.collect(_freedom, solution, least, n_peers)
        freedom = noise.widened(freedom, solution)
        # Freedom comes first: a task held to a prior that it does not follow looks noisy.
        changed = bool(np.any((freedom > 2 * weights.freedom) | (weights.freedom > 2 * freedom)))
        if changed:
            weights = replace(weights, freedom=freedom)
            solution = fit(weights)
        errors = in_sample(weights.apply(factors), solution)
        noise = _Noise.of(factors, errors, weights.weight, noise_prior)
        freedom = noise.widened(freedom, solution)
        before, weights = weights, _tempered(noise.precision, weights.power, freedom)
        if np.abs(np.log(weights.weight / before.weight)).max() < 0.7 and not changed:
            break
    return weights, noise


@dataclass(frozen=True)
class _Noise:
    precision: Floats
    """(T,) relative to a typical task's."""
    gross: Bools
    """(T,) noise beyond the tail of the other tasks'."""
    follows_level: bool = False
    """Whether the high tasks are clearly the noisy ones, or the quiet ones. Weights would then
    bias the fit, and a few large values can make an ordinary task look very noisy."""

    @classmethod
    def of(
        cls, factors: Factors, fit: InSample, weight: Floats, prior: NoisePrior | None
    ) -> "_Noise":
        # A task whose target never moves, as in a shop with no sales, is not the precise one.
        # Were it counted so, many such tasks would drown out the rest.
        (variance, dof), (within, mean) = own_noise(fit, weight), factors.collect(target_moments)
        dof = dof * within.any(axis=1)
        # Newcomers, and a task among few, are judged as if all the others were alike.
        alone = prior is not None or np.count_nonzero(dof) <= FEWEST_TASKS
        prior = prior or NoisePrior.of(variance, dof)
        if not (live := prior.level > 0).any():
            return cls(np.ones(len(dof)), np.zeros(len(dof), bool))
        relative = (prior.shrink(variance, dof)[:, live] / prior.level[live]).mean(axis=1)
        spread, known = np.sqrt(relative), dof >= 0.5
        follows = not alone and _go_together(variance[known], mean[known])
        limit = SCORE if alone else fences(spread, 1.0 * known, doubt=0)[1]
        gross = spread > min(limit * (_SKEWED if follows else 1), _below_gap(spread[known]))
        return cls(1 / relative, gross, follows)

    def widened(self, freedom: Floats, solution: Solution) -> Floats:
        """(T, 2) a task that loses its weight gains as much room, and so is shrunk no further."""
        usual = solution.prior.typical().isotropic()
        room = np.maximum(np.array([usual.slope, usual.intercept]), _TOKEN)
        lost = np.maximum(1 / self.precision - 1, 0) * (self.gross | freedom.any(axis=1))
        return np.maximum(freedom, np.outer(lost, room))


def _below_gap(sizes: Floats) -> float:
    """The last size before a wide gap in the upper half. Many beyond it would pass for a tail."""
    upper = np.sort(sizes)[len(sizes) // 2 :]
    return float(upper[:-1][upper[1:] > _WIDE_GAP * upper[:-1]].min(initial=np.inf))


def _go_together(first: Floats, second: Floats) -> bool:
    """Whether the ranks in any pair of columns (T, q) are correlated beyond chance."""
    if (n := len(first)) < 2:
        return False
    a, b = (v.argsort(axis=0).argsort(axis=0) - (n - 1) / 2 for v in (first, second))
    return bool((np.abs((a * b).sum(axis=0)) * np.sqrt(n - 1) > 3 * (a * a).sum(axis=0)).any())


def _tempered(precision: Floats, power: float, freedom: Floats) -> TaskWeights:
    """The precisions to a power. The noise of a task with freedom counts whole."""
    whole = freedom.any(axis=1) & (precision < 1)
    return TaskWeights(np.where(whole, precision, precision**power), freedom, power)


def _freedom(block: Block, solution: Solution, weight: Floats, n_peers: int) -> tuple[Floats]:
    """Moment estimates of the variance that a task needs, where it needs it beyond doubt."""
    block = block.reweighted(weight)
    # Under the prior the whitened residuals are standard normal: k for the slopes, and the last
    # for the intercept.
    white, scale = whiten(block, solution.prior), noise_scale(solution.shared)
    q = max(int(np.count_nonzero(scale)), 1)
    size = squared_norm(white_residual(white, solution.shared.coef) * scale) / q
    excess = np.column_stack([size[:, :-1].sum(axis=1), size[:, -1]])
    dof = np.maximum(np.column_stack([block.rank - 1, np.ones(len(size))]), 1)
    reach = np.column_stack(
        [squared_norm(white.narrow[:, :-1]).sum(axis=1), white.narrow[:, -1, 0] ** 2]
    )
    # Targets may be correlated, so several count as no more evidence than one.
    certain = normal_score(excess / dof, dof) > np.sqrt(2 * np.log(n_peers)) + 1.5
    needed = np.divide(excess - dof, reach, out=np.zeros_like(reach), where=certain & (reach > 0))
    return (needed,)


def _suspects(factors: Factors) -> TaskWeights:
    """A start that no single task can spoil. One huge task would otherwise explain itself."""
    within, mean = factors.collect(target_moments)
    present = factors.count > 0
    between = np.square(mean - np.median(mean[present], axis=0)) * present[:, None]
    varying = within.any(axis=1)
    typical = np.median((within + between)[varying if varying.any() else present], axis=0)
    typical = np.where(typical > 0, typical, np.inf)
    scatter, offset = ((part / typical).mean(axis=1) for part in (within, between))
    weights = TaskWeights.equal(factors.n_tasks)
    weights.weight[scatter > SUSPECT] = 1 / scatter[scatter > SUSPECT]
    weights.freedom[:, 1] = np.where(offset > SUSPECT, 1e4 * offset, 0)
    return weights


def target_moments(block: Block) -> tuple[Floats, Floats]:
    squares = block.residual + squared_norm(block.targets.mT)
    return squares / np.where(block.weight > 0, block.weight, 1)[:, None], block.mean_y
