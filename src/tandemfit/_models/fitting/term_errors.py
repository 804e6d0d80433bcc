"""The errors, noise and intervals of a model with terms, from its held-out rows."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, sum_by
from tandemfit._models.fitting.assessing import ErrorEstimate
from tandemfit._models.fitting.term_design import counts_of
from tandemfit._uncertainty.assessment import Assessment, unit_sums
from tandemfit._uncertainty.residuals import Residuals, calibrate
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


def assess_terms(
    held: HeldOut, gains: Floats, statistics: Statistics, noise: Floats
) -> tuple[ErrorEstimate, Floats]:
    """The estimate, and each task's noise variance (T, q).

    ``gains`` (T, 3) correct the three errors for the folds' smaller training sets. ``noise`` (q,)
    is the likelihood's, for want of held-out rows.
    """
    n_tasks, index = statistics.n_tasks, np.flatnonzero(held.scored)
    rows, error = held.rows.take(index), held.errors[index, 0]
    task, count = rows.task, counts_of(rows)
    sums = unit_sums(
        held.rows.task, n_tasks, np.square(held.errors), None, counts_of(held.rows) * held.counted
    )
    assessment = Assessment.of_units(sums).scaled(gains)
    if not len(index):
        prior = NoisePrior.of(noise[None], np.ones(1))
        estimate = ErrorEstimate("folds", assessment, prior, Widths.normal(statistics))
        return estimate, np.tile(noise, (n_tasks, 1))

    mass = count * held.weight[index]
    dof, own = sum_by(task, mass, n_tasks), np.tile(noise, (n_tasks, 1))
    for _ in range(3):
        inflation = 1 + held.leverage[index, None] + held.doubt[index] / (own[task] + 1e-300)
        squares = np.square(error) / inflation
        total = sum_by(task, squares, n_tasks, mass)
        variance = total / np.maximum(dof, 1e-300)[:, None]
        prior = NoisePrior.of(variance, dof)
        own = prior.shrink(variance, dof)
    # A row must not vouch for itself through its task's noise.
    rest = np.maximum(dof[task] - mass, 0)
    others = np.maximum(total[task] - squares * mass[:, None], 0) / np.maximum(rest, 0.5)[:, None]
    residuals = Residuals(error / np.sqrt(inflation), rows.y - error, count, others, rest)
    prior, widths = calibrate(residuals, prior)
    return ErrorEstimate("folds", assessment, prior, widths), prior.shrink(variance, dof)
