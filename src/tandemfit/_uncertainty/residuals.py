"""From out-of-sample residuals to the tasks' noise and the intervals' widths."""

from itertools import product
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.passes import even_spread
from tandemfit._uncertainty.widths import Scored, Widths

_LEVELS, _STRENGTHS = (1.0, 1.5, 2.25), (1.0, 3.0, 9.0)
_NORMAL = 0.58
"""The squared mean size of normal scores is 0.64 of their mean square; of heavy tails, less."""
_CLEAR = 4.0
"""The log-likelihood that another prior must gain."""
_SEARCHED_ROWS = 10_000


class Unseen(NamedTuple):
    """Rows that a fit did not see, beside what the fit knew of their tasks' noise."""

    error: Floats
    """(n, q) target less prediction, without the part due to leverage."""
    prediction: Floats
    """(n, q)"""
    repeats: Floats
    """(n,) 0 for a row that is not to count."""
    variance: Floats
    """(n, q) the task's own estimate."""
    dof: Floats
    """(n,) its degrees of freedom."""

    def spread(self, prior: NoisePrior) -> Floats:
        return np.sqrt(np.maximum(prior.shrink(self.variance, self.dof), 1e-300))


def calibrate(residuals: Unseen, prior: NoisePrior) -> tuple[NoisePrior, Widths]:
    """The prior of the tasks' noise, and the widths under it. Some row must count."""
    if not residuals.repeats.all():
        residuals = Unseen(*(term[residuals.repeats > 0] for term in residuals))
    prior = _for_heavy_tails(residuals, prior)
    scores = residuals.error / residuals.spread(prior)
    return prior, Widths.of(Scored(scores, residuals.prediction, residuals.repeats))


def _for_heavy_tails(residuals: Unseen, prior: NoisePrior) -> NoisePrior:
    """The prior under which the residuals are likeliest as Laplace's.

    The given one takes the noise for normal. Under heavy tails, most small tasks then look quiet
    by luck, and the tasks look more different than they are.
    """
    if (n := len(residuals.repeats)) > _SEARCHED_ROWS:
        some = np.flatnonzero(even_spread(n) * n < _SEARCHED_ROWS)
        residuals = Unseen(*(term[some] for term in residuals))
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
