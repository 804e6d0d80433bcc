"""The joint model's predictions for tasks that it was fitted without.

Once the tasks are eliminated, the cross-products are a sum over them. So each fold of tasks is
eliminated once, and a fit without one fold adds up the others. The variances stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._terms.design import Design, reduce_rows
from tandemfit._terms.joint import Joint
from tandemfit._terms.posterior import TUNING_TOLERANCE
from tandemfit._terms.system import Eliminated, System


class AsNewTasks(NamedTuple):
    mean: Floats
    """(n,)"""
    variance: Floats
    """(n,) in units of the noise, and 0 unless it was asked for."""
    levels: Floats
    """(G, n) the intercepts' part of the mean."""


@dataclass(frozen=True)
class _Sum:
    parts: Sequence[Eliminated]

    @cached_property
    def gram(self) -> Floats:
        return np.sum([part.gram for part in self.parts], axis=0)

    @cached_property
    def level_cross(self) -> Floats:
        return np.sum([part.level_cross for part in self.parts], axis=0)

    def level_times(self, effects: Floats) -> Floats:
        return np.sum([part.level_times(effects) for part in self.parts], axis=0)


def predict_without_tasks(
    design: Design, y: Floats, weight: Floats, fit: Joint, fold: Ints, *, variance: bool
) -> AsNewTasks:
    """Each row without its ``fold`` (n,) of tasks, beside the ``fit`` to all of them.

    Rows of fold -1 are never left out, and are predicted along with fold 0.
    """
    n, prior, size = len(y), fit.variances, design.lines.shape[1]
    centre, own = fit.shared[0] * design.lines[:, 0], prior.own * design.own_factor
    held = [*range(fold.max() + 1)]
    used = [j for j in np.unique(fold) if any(j != k for k in held)]

    def eliminate(j: int) -> Eliminated:
        reduced = reduce_rows(
            design, y - centre, weight * (fold == j), with_basis=False, n_solves=1
        )
        return Eliminated(reduced, own)

    parts = dict(zip(used, parallel_map(eliminate, used), strict=True))
    found = AsNewTasks(centre.copy(), np.zeros(n), np.zeros((len(design.n_levels), n)))
    penalty, level_penalty = prior.penalties(design)

    def fill(k: int) -> Floats:
        others = [part for j, part in parts.items() if j != k]
        system, rows = System(_Sum(others), penalty, level_penalty), np.maximum(fold, 0) == k
        effects: Floats = np.zeros(0)
        if design.n_levels:
            information = np.sum([part.level_information for part in others], axis=0)
            side, start = system.level_target()[:, None], np.zeros((len(level_penalty), 1))
            solved = system.solve_levels(side, start, information, TUNING_TOLERANCE, design.width)
            effects = solved.value[:, 0]
            found.levels[:, rows] = design.of_levels(effects)[:, rows]
            if variance:
                of_levels = design.of_levels(1 / (information + level_penalty))
                found.variance[rows] = of_levels[:, rows].sum(axis=0)
        if variance:
            index = np.flatnonzero(rows)
            found.variance[index] += np.vecdot(
                design.own_columns(index) ** 2, own[design.task[index]]
            )
            # Rows that are never left out are many, and the shared part's variance is then slight.
            index = np.flatnonzero(fold == k)
            table = design.table(index, y, np.ones(len(index)))
            found.variance[index] += system.variance_of(table[:, :-1])
        return system.shared_given(effects)

    shared = np.column_stack([*parallel_map(fill, held)])
    common = design.lines @ shared[:size] + design.curves @ shared[size:]
    found.mean[:] += common[np.arange(n), np.maximum(fold, 0)] + found.levels.sum(axis=0)
    return found
