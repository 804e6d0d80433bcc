"""The errors, noise and intervals of a model with terms, from its held-out rows."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._models.fitting.assessing import ErrorEstimate
from tandemfit._models.fitting.term_design import counts_of
from tandemfit._uncertainty.assessment import Assessment, unit_sums
from tandemfit._uncertainty.residuals import Unseen, calibrate
from tandemfit._uncertainty.widths import Widths


@dataclass(frozen=True)
class HeldOut:
    """Some rows as the fits that left them out see them."""

    rows: Rows
    scored: Bools
    """(n,) those that a fold left out."""
    counted: Bools
    """(n,) those, and any others whose errors stand in for held-out ones."""
    weight: Floats
    """(n,) robust weights."""
    errors: Floats
    """(n, 3, q) of the model, of one pooled line, and of separate lines."""
    leverage: Floats
    """(n,) the variance of the task's line, in units of its noise."""
    doubt: Floats
    """(n, q) that of the levels' intercepts."""
    variance: Floats
    """(n, q) the task's noise as that fit's residuals show it, on the scale of the whole fit's."""
    dof: Floats
    """(n,) the degrees of freedom of that."""


def assess_terms(
    held: HeldOut, gains: Floats, statistics: Statistics, noise: Floats, own: tuple[Floats, Floats]
) -> tuple[ErrorEstimate, Floats]:
    """The estimate, and each task's noise variance (T, q).

    ``gains`` (T, 3) correct the three errors for the folds' smaller training sets. ``noise`` (q,)
    is the likelihood's, for want of held-out rows. ``own`` has the tasks' noise variances (T, q)
    and their degrees of freedom, from the residuals of all the rows. Terms make those too small, so
    they only say how the tasks differ, and the held-out rows set their level.
    """
    n_tasks, index = statistics.n_tasks, np.flatnonzero(held.scored)
    rows, error = held.rows.take(index), held.errors[index, 0]
    count = counts_of(rows)
    sums = unit_sums(
        held.rows.task, n_tasks, np.square(held.errors), None, counts_of(held.rows) * held.counted
    )
    assessment = Assessment.of_units(sums).scaled(gains)
    if not len(index):
        prior = NoisePrior.of(noise[None], np.ones(1))
        estimate = ErrorEstimate("folds", assessment, prior, Widths.normal(statistics))
        return estimate, np.tile(noise, (n_tasks, 1))

    (variance, dof), mass = own, count * held.weight[index]
    prior = NoisePrior.of(variance, dof)
    # Without residuals to tell the tasks apart, all get one noise.
    told = prior.level > 0
    prior = NoisePrior(np.where(told, prior.level, 1), prior.strength)
    variance, seen = np.where(told, variance, 1), np.where(told, held.variance[index], 1)
    relative = prior.shrink(seen, held.dof[index])
    scale = mass @ np.square(error) / (mass @ relative)
    for _ in range(3):
        inflation = 1 + held.leverage[index, None] + held.doubt[index] / (scale * relative + 1e-300)
        scale = mass @ (np.square(error) / inflation) / (mass @ relative)
    residuals = Unseen(
        error / np.sqrt(inflation), rows.y - error, count, scale * seen, held.dof[index]
    )
    prior, widths = calibrate(residuals, NoisePrior(scale * prior.level, prior.strength))
    return ErrorEstimate("folds", assessment, prior, widths), prior.shrink(scale * variance, dof)
