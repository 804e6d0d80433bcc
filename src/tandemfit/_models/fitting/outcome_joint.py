"""The joint solve of lines, intercepts and curves, for working rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._families.lines import WIDEST_SHARED, WIDEST_TASKS, widening
from tandemfit._families.sites import Normal
from tandemfit._families.working import Kept, row_weight
from tandemfit._models.fitting.term_design import counts_of
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint, Variances, fit_joint

_STEPS = 2
_ENOUGH, _NEGLIGIBLE = 0.1, 5e-5
"""A step of tuning must promise this much deviance in all, and this much for each row."""


@dataclass(frozen=True)
class JointPosterior:
    """Of one linear predictor. It speaks only of the design's rows."""

    design: Design
    fit: Joint
    weight: Floats
    """(n,) of the working rows."""
    n_rows: float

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
    """As ``LineSolver``, it takes only a little tuning at a time."""

    design: Design
    coupled: bool
    settled: Sequence[Variances] = ()
    """For each predictor, if they are not to be tuned."""
    frozen: bool = False
    """Whether the shared coefficients are zero."""

    def __call__(
        self, working: Kept, before: Sequence[JointPosterior] | None
    ) -> list[JointPosterior]:
        responses, count = working.sites.response.T, counts_of(working.rows)
        starts: list[Variances | None] = [None] * len(responses)
        if self.settled:
            starts = [*self.settled]
        elif self.coupled and before:
            starts = [_tied(before)] * len(responses)
        elif before:
            starts = [own.fit.variances for own in before]
        result = []
        for k, (y, start) in enumerate(zip(responses, starts, strict=True)):
            weight = row_weight(working.rows, working.sites, k) * count
            solve = partial(
                fit_joint,
                self.design,
                y,
                weight,
                n_rows=float(count.sum()),
                known_noise=True,
                enough=max(_ENOUGH, _NEGLIGIBLE * float(count.sum())),
                tolerance=1e-3,
                row_variance=True,
                frozen=self.frozen,
            )
            fit = solve(start=start, steps=0 if self.settled else _STEPS)
            if not self.settled and (bounded := _bounded(fit.variances)) is not fit.variances:
                fit = solve(start=bounded, steps=0)
            result.append(JointPosterior(self.design, fit, weight, float(count.sum())))
        return result

    def widened(self, fit: Sequence[JointPosterior]) -> "JointSolver":
        if self.settled:
            return self
        precision = sum(own.weight.sum() for own in fit) / fit[0].n_rows
        tied, factor = _tied(fit), widening(precision)
        wider = replace(tied, own=factor * tied.own, levels=factor * tied.levels)
        return replace(self, settled=[wider] * len(fit))


def _tied(fit: Sequence[JointPosterior]) -> Variances:
    each, weights = [own.fit.variances.flat for own in fit], [own.weight.sum() for own in fit]
    return fit[0].fit.variances.like(np.average(each, axis=0, weights=weights))


def _bounded(variances: Variances) -> Variances:
    """The same object, if it is within the bounds of the lines."""
    most = np.full(len(variances.flat), WIDEST_TASKS)
    most[len(variances.own) :][: len(variances.shared)] = WIDEST_SHARED
    if (variances.flat <= most).all():
        return variances
    return variances.like(np.minimum(variances.flat, most))
