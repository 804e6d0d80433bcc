"""Each task's noise, and how far its slopes depart from the subspace: the "auto" task penalty.

One threshold cannot serve related and unrelated tasks alike. So task t's departure is taken to
have covariance σ_t² slack_t I, which makes step 2 at that slack its posterior mean. The slack is
drawn from a distribution on a grid, learned from all tasks, and σ_t² from an inverse gamma that
integrates out. A short task then borrows the others' slack, and a long one speaks for itself.
Everything is a ratio to the task's own noise, so no unit enters.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import squared_norm
from tandemfit._subspace.tasks import TINY, InsideFit, Tasks, typical

_GRID = np.concatenate([[0], np.geomspace(0.03, 300, 11), [1e3, 1e4, 1e6, 1e8, 1e11]])
"""Departure variance over the sampling variance of a typical task."""
_PRIOR_ROWS = 6.0
"""The typical noise counts as this many rows of each task."""
_MAX_LEVERAGE = 0.9
_WILD_NOISE = 30.0**2
_FAR, _VERY_FAR = 5.0, 50.0
_ROUNDING = 1e-13
_FALSE_ALARMS = 0.01
"""The chance of calling any of T like tasks an outlier."""


@dataclass(frozen=True)
class DeparturePrior:
    slacks: Floats
    """(G,) ascending from 0."""
    shares: Floats
    """(G,) their probabilities."""
    noise: Floats
    """(q,) a typical task's noise variance."""

    def own_noise(self, tasks: Tasks) -> Floats:
        """(U,) the noise variance, from what no slopes could explain."""
        total: Floats = _PRIOR_ROWS * tasks.each(self.noise) + tasks.residual
        return total / (_PRIOR_ROWS + tasks.spare)

    @property
    def typical(self) -> int:
        """The place of the median slack."""
        return int(np.searchsorted(np.cumsum(self.shares), 0.5))


@dataclass(frozen=True)
class Departures:
    """The posterior of each regression; all are (U,)."""

    slack: Floats
    noise: Floats
    excess: Floats
    """The F statistic of the departure against a typical task's."""
    freedom: Floats
    """That statistic's degrees of freedom."""
    unexplained: Floats
    """The share of the task's own fit that lies outside the subspace."""

    def precision(self, tasks: Tasks) -> Floats:
        """(U, K) the inverse variance of each pseudo-row about the subspace."""
        return tasks.observed / (self.noise[:, None] * (1 + self.slack[:, None] * tasks.eigen))

    def information(self, tasks: Tasks) -> Floats:
        """(U,) what the regression tells about one coordinate of the subspace."""
        information: Floats = np.vecdot(self.precision(tasks), tasks.eigen)
        return information / max(tasks.n_features, 1)


class Evidence:
    """The likelihood of every slack on a grid, for any fit of the same tasks."""

    def __init__(self, tasks: Tasks, slacks: Floats) -> None:
        self.tasks, self.slacks = tasks, slacks
        inflation = 1 + slacks[:, None] * tasks.eigen[:, None]
        self._log_inflation = np.log(inflation)
        self._damping = np.reciprocal(inflation, out=inflation)

    @classmethod
    def on_default_grid(cls, tasks: Tasks) -> "Evidence":
        informed = tasks.mean_eigen[tasks.mean_eigen > 0]
        return cls(tasks, _GRID / (np.median(informed) if len(informed) else 1))

    def sums(self, fit: InsideFit, leverage: Floats) -> "Sums":
        """``leverage`` (U,) is the share of its own errors that a task took into the basis.

        Dividing by 1 − leverage gives the errors of a basis learned without the task. It is
        negative for a newcomer, whose errors hold those of the basis as well.
        """
        squares = np.square(fit.errors) / (1 - np.minimum(leverage, _MAX_LEVERAGE))[:, None]
        return Sums(
            self.tasks,
            self.slacks,
            squares=(self._damping @ squares[..., None])[..., 0],
            volume=(self._log_inflation @ fit.freedom[..., None])[..., 0],
            freedom=fit.freedom.sum(axis=1),
        )


@dataclass(frozen=True)
class Sums:
    tasks: Tasks
    slacks: Floats
    squares: Floats
    """(U, G) the errors' squares, each over its variance in units of the noise."""
    volume: Floats
    """(U, G) the log-determinant of those variances."""
    freedom: Floats
    """(U,)"""

    def learn(self, members: Bools) -> DeparturePrior:
        """The prior that best explains the regressions in ``members`` (U,)."""
        noises = self._typical_noise(members)
        fit = self._log_likelihood(noises)[members]
        # A task that fits no common slack must not choose it for the others.
        common = int(np.maximum(fit - fit.max(axis=1, keepdims=True), -10).sum(axis=0).argmax())
        noise = noises[:, common]
        fit = self._log_likelihood(noise[:, None])[members]
        likelihood = np.exp(fit - fit.max(axis=1, keepdims=True))
        # EM, with one imaginary task: half of it at the common slack and half anywhere.
        imagined = np.full(len(self.slacks), 0.5 / len(self.slacks))
        imagined[common] += 0.5
        shares = imagined
        for _ in range(10):
            counts = shares * ((1 / (likelihood @ shares)) @ likelihood)
            shares = (counts + imagined) / (len(likelihood) + 1)
        return DeparturePrior(self.slacks, shares, noise)

    def posterior(self, prior: DeparturePrior) -> Departures:
        tasks = self.tasks
        fit = self._log_likelihood(prior.noise[:, None]) + np.log(prior.shares)
        odds = np.exp(fit - fit.max(axis=1, keepdims=True))
        # Average what the slack does, the share of the errors that it leaves, not the slack.
        left = odds / (1 + self.slacks * tasks.mean_eigen[:, None])
        slack = left @ self.slacks / left.sum(axis=1)
        total = self._total(prior.noise[:, None])
        rows = _PRIOR_ROWS + tasks.spare + self.freedom
        noise = odds.sum(axis=1) / np.vecdot(odds, 1 / total) / rows
        expected = prior.own_noise(tasks) * np.maximum(self.freedom, 1)
        excess = self.squares[:, prior.typical] / expected
        unexplained = self.squares[:, 0] / (squared_norm(tasks.targets) + TINY)
        return Departures(slack, noise, excess, self.freedom, unexplained)

    def _total(self, noise: Floats) -> Floats:
        imagined = _PRIOR_ROWS * self.tasks.each(noise)
        return imagined + self.tasks.residual[:, None] + self.squares

    def _log_likelihood(self, noise: Floats) -> Floats:
        """(U, G) Student's t, for the typical ``noise`` (q, G) or (q, 1)."""
        rows = (_PRIOR_ROWS + self.tasks.spare + self.freedom)[:, None]
        scale = _PRIOR_ROWS * self.tasks.each(np.log(noise))
        twice: Floats = scale - self.volume - rows * np.log(self._total(noise))
        return twice / 2

    def _typical_noise(self, members: Bools) -> Floats:
        """(q, G) a location of the tasks' noise variances that wild tasks cannot move."""
        tasks = self.tasks
        rows = tasks.per_task((tasks.spare + self.freedom) * members)[..., None]
        total = tasks.per_task(tasks.residual[:, None] + self.squares)
        least = _ROUNDING * tasks.typical_variance[:, None]
        noise = typical(total[..., len(self.slacks) // 3], rows[..., 0])[:, None] + least
        # Newton's method for the maximum likelihood in log noise, where it is concave.
        for _ in range(6):
            share = _PRIOR_ROWS * noise / (_PRIOR_ROWS * noise + total)
            weight = (rows > 0) * (_PRIOR_ROWS + rows)
            slope = ((rows > 0) * _PRIOR_ROWS - weight * share).sum(axis=0)
            step = slope / ((weight * share * (1 - share)).sum(axis=0) + TINY)
            noise = np.maximum(noise * np.exp(np.clip(step, -2, 2)), least)
            if np.abs(step).max() < 0.05:
                break
        return noise


def wild_tasks(tasks: Tasks, prior: DeparturePrior) -> Bools:
    """(T,) tasks whose noise is out of all proportion, as when a target is in other units."""
    noise = prior.own_noise(tasks)
    usual = np.maximum(_WILD_NOISE * prior.noise, tasks.typical_variance)
    return (tasks.per_task(noise) > usual).any(axis=1)


def far_tasks(tasks: Tasks, departures: Departures) -> Bools:
    """(T,) tasks that depart several times further than a typical one, and not by chance.

    A task that is still two thirds explained by the subspace is similar, and no outlier, unless its
    departure is of another order.
    """
    freedom = tasks.per_task(np.maximum(departures.freedom, 1))
    excess = np.average(tasks.per_task(departures.excess), weights=freedom, axis=1)
    rows = tasks.per_task(_PRIOR_ROWS + tasks.spare).sum(axis=1)
    chance = scipy.special.fdtrc(freedom.sum(axis=1), rows, excess)
    unrelated = tasks.per_task(departures.unexplained).mean(axis=1) > 1 / 3
    return (excess > np.where(unrelated, _FAR, _VERY_FAR)) & (
        chance < _FALSE_ALARMS / tasks.n_tasks
    )
