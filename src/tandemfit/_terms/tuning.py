"""The joint model's variances, by MacKay's updates with longer strides."""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.pace import Pace
from tandemfit._terms.joint import Variances
from tandemfit._terms.posterior import Posterior, Problem

_LOWEST, _HIGHEST = 1e-10, 1e8
_FEW_ROWS = 20_000
MOST_STEPS = 60
_EARLY_STEPS, _FAR = 3, 0.05
"""Past so many, a step of an early stop must promise this much deviance for each row."""


class Stopping(NamedTuple):
    enough: float = 0.01
    """The deviance that a further step must promise."""
    level_change: float = np.inf
    """A step that would change a grouping's variance by this share is taken all the same."""
    steps: int = MOST_STEPS
    early: bool = False
    """Whether to take a few plain steps. With a variance for every slope, the likeliest variances
    predict worse than those on the way to them: by 2% on the published tables."""


def tune(
    problem: Problem, start: Variances, stopping: Stopping, given: Variances | None = None
) -> Posterior:
    """The variances that are ``given``, and not NaN, stay."""
    free = np.ones(len(start.flat), bool) if given is None else np.isnan(given.flat)
    if given is not None:
        start = start.like(np.where(free, start.flat, given.flat.clip(1e-30, 1e12)))
    watches = stopping.level_change < np.inf
    watched = (np.arange(len(free)) >= len(free) - len(start.levels)) & watches
    care = 0.01 if watches and len(problem.weight) < _FEW_ROWS else 1.0
    posterior, pace = problem.solve(start, care=care), Pace.none(start.flat)
    for taken in range(stopping.steps):
        (step, dof), last = posterior.step(), posterior.variances.flat
        moved, enough = last * np.exp(step * free), stopping.enough
        if not stopping.early:
            moved, pace = pace.move(last, moved, np.where(watched, 30, 6), 3.0)
        elif taken >= _EARLY_STEPS:
            enough = max(enough, _FAR * problem.n_rows)
        moved = np.clip(moved, last * np.exp(-3), last * np.exp(3)).clip(_LOWEST, _HIGHEST)
        change = np.log(moved / last) * free
        # A variance of few degrees of freedom can be far off at next to no cost in deviance.
        still = np.abs(change)[watched & (dof > 0.02)] < stopping.level_change
        if dof @ (step * change) < enough and still.all():
            break
        posterior = problem.solve(start.like(last * np.exp(change)), posterior, care)
    return posterior
