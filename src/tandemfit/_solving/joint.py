"""The joint solve of lines, intercepts and curves, for each linear predictor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.pace import Pace
from tandemfit._engine.rows import Rows
from tandemfit._families.family import Family
from tandemfit._families.sites import Normal
from tandemfit._solving.lines import MOST_TUNED, WIDEST_SHARED, WIDEST_TASKS, widening
from tandemfit._solving.working import Kept, row_weight
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint, Variances
from tandemfit._terms.posterior import TUNING_TOLERANCE, Problem, Whole
from tandemfit._terms.tuning import MOST_STEPS, Stopping, tune

_ENOUGH, _NEGLIGIBLE = 0.5, 2e-4
"""Between sweeps, a step of tuning must promise this much deviance in all, and for each row."""
_NEGLIGIBLE_ERROR = 5e-4
"""Under squared loss, tuning for prediction stops once a step would save less of the error."""
_ROWS_A_VARIANCE = 2000
"""With so many, the folds keep the variances of all rows, which flatters their error by 0.1%."""
_CELLS_TO_RETUNE = 40_000
"""So they do in a design larger than this, and their error is charged for it."""
ROWS_A_DOF = 100
"""With so many, random folds also keep the shared curves, and are charged for those too."""
_USUAL_SOLVES = 5
_ROWS_TO_CONVERGE = 8000
"""From so many on, the likeliest variances predict best, and tuning does not stop early."""
_EARLY_SOLVES, _FAR = 4, 5e-3
"""After so many sweeps that only predict, a step must promise this much for each row."""
_FIRST_PACE, _FASTEST, _LONGEST = 2.0, 5.0, 1.0


@dataclass(frozen=True)
class JointPosterior:
    """Of one linear predictor. It speaks only of the design's rows."""

    design: Design
    fit: Joint
    weight: Floats
    """(n,) of the working rows."""
    n_rows: float
    line_variance: Floats | None = None
    """(1 + d, 1 + d) what not knowing the terms adds to the shared line's; under squared loss."""
    row_variance: Floats | None = None
    """(n,) This and the rest serve the next sweep, of which squared loss has none."""
    next_step: tuple[Floats, Floats] | None = None
    pace: Pace | None = None
    """By which its variances were reached."""
    n_solves: int = 1
    for_folds: Whole | None = None

    hurried = False

    @cached_property
    def _mean(self) -> Floats:
        return self.fit.predict(self.design)

    def mean(self, rows: Rows) -> Floats:
        return self._mean

    def at(self, rows: Rows, precision: Floats | None = None) -> Normal:
        assert self.row_variance is not None
        return Normal(self._mean, np.maximum(self.row_variance, 0))

    @cached_property
    def _lent(self) -> tuple[Floats, Floats]:
        """The coefficients of the curves on which no task deviates, and (n,) their sum."""
        coef = self.fit.shared[self.design.of_tasks.width :]
        return coef, self.design.curves @ np.pad(coef, (self.design.own_curves.shape[1], 0))

    @property
    def lends_curves(self) -> bool:
        return 0 < ROWS_A_DOF * self.fit.curves_dof(self.design) < self.n_rows

    def beside_curves(self, y: Floats, weight: Floats, n_rows: float) -> "JointPosterior":
        """A fit to some of its rows that keeps its variances and its shared curves."""
        (coef, curves), dof = self._lent, self.fit.curves_dof(self.design)
        problem = Problem(
            self.design.of_tasks, y - curves, weight, n_rows, like=self.fit, n_solves=1
        )
        fit = problem.solve(self.fit.variances).fit(TUNING_TOLERANCE, tuned=False)
        fit = replace(
            fit,
            shared=np.append(fit.shared, coef),
            spread=self.fit.spread,
            inflation=fit.inflation + dof / n_rows,
            borrowed_dof=dof,
        )
        return JointPosterior(self.design, fit, weight, n_rows)


@dataclass(frozen=True)
class JointSolver:
    design: Design
    family: Family
    first: Sequence[Variances] = ()
    """For each predictor, if there is better than a guess."""
    settled: bool = False
    """Whether those are not to be tuned."""
    frozen: bool = False
    """Whether the shared coefficients are zero."""
    given: Variances | None = None
    """Those that stay as they are, and NaN for the others."""
    within: Floats | None = None
    """(n, K) where each row is a mean, the squares of its rows about it."""
    only_predicts: bool = False
    """Whether no variance is a result in itself, so that tuning may stop early."""
    has_copies: bool = False
    """Whether a row's repeats are copies. Those count once as evidence of the noise: they agree
    exactly, so a model that can pass through its rows would find none."""
    folds_are_random: bool = False
    """Whether each is like the other rows, as a block of time or of tasks is not."""

    def __call__(
        self, working: Kept, before: Sequence[JointPosterior] | None
    ) -> list[JointPosterior]:
        if not self.family.squared_loss:
            return self._one_step(working, before)
        predictors = range(working.sites.response.shape[1])
        return [self._all_steps(working, k, before[k] if before else None) for k in predictors]

    def _start(self, k: int) -> Variances:
        if not self.first:
            return Variances.guess(self.design)
        return self.first[0 if self.family.coupled else k]

    def _all_steps(self, working: Kept, k: int, whole: JointPosterior | None) -> JointPosterior:
        """Tune as far as is needed. A fold starts from the fit to the ``whole``."""
        design, rows = self.design, working.rows
        kept = np.ones(len(rows), bool) if working.absent is None else ~working.absent
        weight = row_weight(rows, working.sites, k) * rows.repeats * kept
        count = np.minimum(rows.repeats, 1) if self.has_copies else rows.repeats
        n_rows = float(count @ kept)
        y, like = working.sites.response[:, k], whole.fit if whole else None
        start = like.variances if like else self._start(k)
        enough = max(0.3, _NEGLIGIBLE_ERROR * (whole.n_rows if whole else n_rows))
        early = self.only_predicts and design.n_own > 1 and len(rows) < _ROWS_TO_CONVERGE
        if self.settled:
            stopping, tolerance = Stopping(steps=0), 1e-9
        elif whole:
            settles = whole.n_rows > _ROWS_A_VARIANCE * len(start.flat)
            settles |= self.only_predicts and whole.n_rows * design.width > _CELLS_TO_RETUNE
            stopping = Stopping(enough, steps=MOST_STEPS * (not settles), early=early)
            tolerance = 3e-3
        elif self.only_predicts:
            stopping, tolerance = Stopping(enough, early=early), 1e-4
        else:
            stopping, tolerance = Stopping(enough / 30, level_change=0.01), 1e-8
        if whole and self.folds_are_random and not stopping.steps and whole.lends_curves:
            return whole.beside_curves(y, weight, n_rows)
        within = np.zeros((design.width + 1,) * 2)
        within[-1, -1] = 0 if self.within is None else self.within[:, k] @ kept
        problem = Problem(
            *(design, y, weight, n_rows),
            within=within,
            frozen=self.frozen,
            like=like,
            whole=whole.for_folds if whole else None,
            n_solves=_USUAL_SOLVES if stopping.steps else 1,
        )
        posterior = tune(problem, start, stopping, self.given)
        fit = posterior.fit(tolerance, tuned=stopping.steps > 0)
        added = None if whole or self.settled else posterior.line_variance()
        for_folds = None if whole else Whole(problem.centre, problem.reduced.tall)
        return JointPosterior(design, fit, weight, n_rows, added, for_folds=for_folds)

    def _one_step(
        self, working: Kept, before: Sequence[JointPosterior] | None
    ) -> list[JointPosterior]:
        """Solve at the variances that the solve before asked for."""
        responses, count = working.sites.response.T, working.rows.repeats
        starts: list[tuple[Variances, Pace | None]]
        if not before or self.settled:
            starts = [(self._start(k), None) for k in range(len(responses))]
        elif self.family.coupled:
            starts = [_next(before, self.only_predicts)] * len(before)
        else:
            starts = [_next([last], self.only_predicts) for last in before]
        n_solves, n_rows = 1 + (before[0].n_solves if before else 0), float(count.sum())

        def solve(k: int) -> JointPosterior:
            (start, pace), weight = starts[k], row_weight(working.rows, working.sites, k) * count
            posterior = Problem(
                self.design,
                responses[k],
                weight,
                n_rows,
                known_noise=True,
                frozen=self.frozen,
                n_solves=1,
            ).solve(start)
            fit = posterior.fit(TUNING_TOLERANCE, tuned=False)
            sweep = posterior.row_variance(), posterior.step(), pace, n_solves
            return JointPosterior(self.design, fit, weight, n_rows, None, *sweep)

        return [*map(solve, range(len(responses)))]

    def widened(self, fit: Sequence[JointPosterior]) -> "JointSolver":
        if self.settled or not self.family.coupled:
            return self
        precision = sum(own.weight.sum() for own in fit) / fit[0].n_rows
        tied, factor = fit[0].fit.variances, widening(precision)
        wider = replace(tied, own=factor * tied.own, levels=factor * tied.levels)
        return replace(self, first=[wider] * len(fit), settled=True)


def _next(alike: Sequence[JointPosterior], early: bool) -> tuple[Variances, Pace | None]:
    """The next variances of predictors that have one prior."""
    design, last, pace = alike[0].design, alike[0].fit.variances, alike[0].pace
    steps, dofs = np.array([own.next_step for own in alike]).swapaxes(0, 1)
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
    n_solves, n_rows = alike[0].n_solves, alike[0].n_rows
    least = _FAR if early and n_solves >= _EARLY_SOLVES else _NEGLIGIBLE
    if n_solves >= MOST_TUNED or gain < max(_ENOUGH, least * n_rows):
        return last, alike[0].pace
    return last.like(moved), next_pace
