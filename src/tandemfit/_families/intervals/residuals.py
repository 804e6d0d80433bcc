"""From out-of-sample residuals to the tasks' noise and the intervals' widths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.passes import even_spread, join_terms
from tandemfit._engine.posterior import InSample
from tandemfit._engine.statistics import Statistics
from tandemfit._families.intervals.widths import Scored, Widths

_LEVELS, _STRENGTHS = (1.0, 1.5, 2.25), (1.0, 3.0, 9.0)
_NORMAL = 0.58
"""The squared mean size of normal scores is 0.64 of their mean square; of heavy tails, less."""
_CLEAR = 4.0
"""The log-likelihood that another prior must gain."""
_SEARCHED_ROWS = 10_000
_SPARSE = 1.5
"""The mean inflation from which a task's line rests on little more than a row a coefficient."""


class Unseen(NamedTuple):
    """Rows that a fit did not see. Arrays are (n, K) unless marked.

    Under squared loss, a row's error has the variance noise · ``inflation`` + ``variance``.
    """

    actual: Floats
    mean: Floats
    """Of the linear predictors, with any offset."""
    variance: Floats
    repeats: Floats
    """(n,) 0 for a row that is not to count."""
    trust: Floats
    """(n,) robust weights."""
    inflation: Floats
    noise: Floats
    """The task's variance as that fit's residuals show it."""
    dof: Floats
    """(n,) its degrees of freedom."""

    @classmethod
    def join(cls, parts: Sequence["Unseen"]) -> "Unseen":
        return cls(*join_terms(parts))

    def take(self, index: Ints | Bools) -> "Unseen":
        return Unseen(*(term[index] for term in self))

    @property
    def error(self) -> Floats:
        """Without the part due to leverage."""
        return (self.actual - self.mean) / np.sqrt(self.inflation)

    def spread(self, prior: NoisePrior) -> Floats:
        return np.sqrt(np.maximum(prior.shrink(self.noise, self.dof), 1e-300))


@dataclass(frozen=True)
class TaskNoise:
    """Each task's noise variance, from the residuals of a fit to all the rows."""

    statistics: Statistics
    unshrunk: Floats
    """(T, q)"""
    dof: Floats
    """(T,)"""
    prior: NoisePrior
    inflation: Floats
    """(T,) as in ``InSample``."""
    understated: bool = False
    """Whether terms have taken a part of the noise. The residuals then only say how the tasks
    differ, and held-out rows must set their level."""
    least: Floats | None = None
    """(q,) the least variance of a new row, where leverage cannot be trusted to show it."""

    @classmethod
    def of(cls, statistics: Statistics, fit: InSample, task_weight: Floats) -> "TaskNoise":
        variance, dof = own_noise(fit, task_weight)
        return cls(statistics, variance, dof, NoisePrior.of(variance, dof), fit.inflation)

    @property
    def variance(self) -> Floats:
        """(T, q)"""
        return self.prior.shrink(self.unshrunk, self.dof)

    @property
    def expected_error(self) -> Floats:
        """(T, q) for tasks with no rows held out."""
        return self.variance * self.inflation[:, None]

    def targets(self) -> tuple[Floats, Floats]:
        """(q,) the median task's mean, and a task's median variance about that."""
        statistics = self.statistics
        d, present = statistics.n_features, statistics.weight > 0
        mean = statistics.mean[present, d:]
        within = statistics.scatter(d)[present] / statistics.weight[present, None]
        middle = np.median(mean, axis=0)
        return middle, np.median(within + np.square(mean - middle), axis=0)


def calibrate(unseen: Unseen, noise: TaskNoise) -> tuple[TaskNoise, Widths]:
    """The tasks' noise, and the widths under it. Every row must count."""
    if noise.understated:
        unseen, noise = _rescaled(unseen, noise)
    prior = _for_heavy_tails(unseen, noise.prior)
    scores = unseen.error / unseen.spread(prior)
    return replace(noise, prior=prior), Widths.of(Scored(scores, unseen.mean, unseen.repeats))


def _rescaled(unseen: Unseen, noise: TaskNoise) -> tuple[Unseen, TaskNoise]:
    """Raise the noise until it explains the held-out errors, and fold ``variance`` into it."""
    # Without residuals to tell the tasks apart, all get one noise.
    told, mass = noise.prior.level > 0, unseen.repeats * unseen.trust
    prior = NoisePrior(np.where(told, noise.prior.level, 1), noise.prior.strength)
    seen, squares = np.where(told, unseen.noise, 1), np.square(unseen.actual - unseen.mean)
    relative = prior.shrink(seen, unseen.dof)
    scale = mass @ squares / (mass @ relative)
    for _ in range(3):
        inflation = unseen.inflation + unseen.variance / (scale * relative + 1e-300)
        scale = mass @ (squares / inflation) / (mass @ relative)
    least = _least_variance(unseen, inflation)
    if least is not None:
        inflation = np.maximum(inflation, least / (scale * relative + 1e-300))
    prior, unshrunk = replace(prior, level=scale * prior.level), np.where(told, noise.unshrunk, 1)
    return (
        unseen._replace(variance=0 * inflation, inflation=inflation, noise=scale * seen),
        replace(noise, unshrunk=scale * unshrunk, prior=prior, understated=False, least=least),
    )


def _least_variance(unseen: Unseen, inflation: Floats) -> Floats | None:
    """(q,) the error of the rows that look safest, if the tasks' lines nearly pass through theirs.

    Such lines take up the errors of the terms too, so they only seem sure near their rows.
    """
    if np.average(np.minimum(unseen.inflation[:, 0], 4), weights=unseen.repeats) < _SPARSE:
        return None
    safest = (inflation <= np.median(inflation, axis=0)) * (unseen.repeats * unseen.trust)[:, None]
    return np.asarray(np.average(np.square(unseen.actual - unseen.mean), axis=0, weights=safest))


def _for_heavy_tails(residuals: Unseen, prior: NoisePrior) -> NoisePrior:
    """The prior under which the residuals are likeliest as Laplace's.

    The given one takes the noise for normal. Under heavy tails, most small tasks then look quiet
    by luck, and the tasks look more different than they are.
    """
    if (n := len(residuals.repeats)) > _SEARCHED_ROWS:
        some = np.flatnonzero(even_spread(n) * n < _SEARCHED_ROWS)
        residuals = residuals.take(some)
    share = residuals.repeats / residuals.repeats.sum()
    sizes = np.minimum(np.abs(residuals.error) / residuals.spread(prior), 1e4)
    heavy = (np.square(share @ sizes) < _NORMAL * (share @ sizes**2)) & (prior.level > 0)
    if not heavy.any():
        return prior

    def loss(level: float) -> Floats:
        strengths = np.multiply.outer(_STRENGTHS, prior.strength)[:, None]
        spread = residuals.spread(NoisePrior(level * prior.level, strengths))
        size = share @ (np.abs(residuals.error) / spread)
        return residuals.repeats.sum() * (np.log(size + 1e-300) + share @ np.log(spread))

    factors = np.array([*product(_LEVELS, _STRENGTHS)])
    losses = np.concatenate([*map(loss, _LEVELS)])
    losses[0] -= _CLEAR
    level, strength = factors[losses.argmin(axis=0) * heavy].T
    return NoisePrior(level * prior.level, strength * prior.strength)
