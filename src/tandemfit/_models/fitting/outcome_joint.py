"""The joint solve of lines, intercepts and curves, for working rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._families.lines import MOST_TUNED, WIDEST_SHARED, WIDEST_TASKS, widening
from tandemfit._families.pace import Pace
from tandemfit._families.sites import Normal
from tandemfit._families.working import Kept, row_weight
from tandemfit._models.fitting.term_design import counts_of
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint, Variances, fit_joint

_ENOUGH, _NEGLIGIBLE = 0.5, 2e-4
"""A step of tuning must promise this much deviance in all, and this much for each row."""
_FIRST_PACE, _FASTEST, _LONGEST = 2.0, 5.0, 1.0


@dataclass(frozen=True)
class JointPosterior:
    """Of one linear predictor. It speaks only of the design's rows."""

    design: Design
    fit: Joint
    weight: Floats
    """(n,) of the working rows."""
    n_rows: float
    pace: Pace | None
    """By which its variances were reached."""
    n_solves: int

    hurried = False

    @cached_property
    def _mean(self) -> Floats:
        return self.fit.predict(self.design)

    def mean(self, rows: Rows) -> Floats:
        return self._mean

    def at(self, rows: Rows, precision: Floats | None = None) -> Normal:
        assert self.fit.row_variance is not None
        return Normal(self._mean, np.maximum(self.fit.row_variance, 0))


@dataclass(frozen=True)
class JointSolver:
    """Each solve is at the variances that the one before asked for."""

    design: Design
    coupled: bool
    first: Sequence[Variances] = ()
    """For each predictor, if there is better than a guess."""
    settled: bool = False
    """Whether those are not to be tuned."""
    frozen: bool = False
    """Whether the shared coefficients are zero."""

    def __call__(
        self, working: Kept, before: Sequence[JointPosterior] | None
    ) -> list[JointPosterior]:
        responses, count = working.sites.response.T, counts_of(working.rows)
        starts: list[tuple[Variances | None, Pace | None]] = [(None, None)] * len(responses)
        if self.first:
            starts = [(self.first[0] if self.coupled else own, None) for own in self.first]
        if before and not self.settled:
            starts = [_next(before)] * len(before) if self.coupled else [_next([b]) for b in before]
        n_solves = 1 + (before[0].n_solves if before else 0)
        result, n_rows = [], float(count.sum())
        for k, (y, (start, pace)) in enumerate(zip(responses, starts, strict=True)):
            weight = row_weight(working.rows, working.sites, k) * count
            fit = fit_joint(
                self.design,
                y,
                weight,
                n_rows=n_rows,
                known_noise=True,
                start=start,
                steps=0,
                tolerance=3e-3,
                row_variance=True,
                frozen=self.frozen,
            )
            result.append(JointPosterior(self.design, fit, weight, n_rows, pace, n_solves))
        return result

    def widened(self, fit: Sequence[JointPosterior]) -> "JointSolver":
        if self.settled or not self.coupled:
            return self
        precision = sum(own.weight.sum() for own in fit) / fit[0].n_rows
        tied, factor = fit[0].fit.variances, widening(precision)
        wider = replace(tied, own=factor * tied.own, levels=factor * tied.levels)
        return replace(self, first=[wider] * len(fit), settled=True)


def _next(alike: Sequence[JointPosterior]) -> tuple[Variances, Pace | None]:
    """The next variances of predictors that have one prior."""
    design, last, pace = alike[0].design, alike[0].fit.variances, alike[0].pace
    steps, dofs = np.array([own.fit.next_step for own in alike]).swapaxes(0, 1)
    ratio, dof = np.average(np.exp(steps), axis=0, weights=dofs + 1e-300), dofs.mean(axis=0)
    if pace is None:
        # The update covers as much of the way as a coefficient is determined by its rows.
        blocks = [design.lines.shape[1] - 1, *np.bincount(design.blocks)]
        sizes = np.array([*[design.n_tasks] * design.n_own, *blocks, *design.n_levels])
        pace = Pace(0 * dof, np.clip(sizes / (dof + 1e-300), 1, _FIRST_PACE))
    moved, next_pace = pace.move(last.flat, last.flat * ratio, _FASTEST, _LONGEST)
    most = np.full(len(moved), WIDEST_TASKS)
    most[len(last.own) :][: len(last.shared)] = WIDEST_SHARED
    moved = np.clip(moved, np.maximum(last.flat / 20, 1e-10), np.minimum(last.flat * 20, most))
    gain = len(alike) * dof @ (np.log(ratio) * np.log(moved / last.flat))
    if alike[0].n_solves >= MOST_TUNED or gain < max(_ENOUGH, _NEGLIGIBLE * alike[0].n_rows):
        return last, alike[0].pace
    return last.like(moved), next_pace
