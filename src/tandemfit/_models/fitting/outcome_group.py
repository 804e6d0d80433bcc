"""One ``share_within`` group in a fit to classes or counts: the model and its two baselines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.passes import Mapped, Result, RowSource
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import notify
from tandemfit._families.classes import Classes
from tandemfit._families.counts import Counts
from tandemfit._families.lines import Lines, LineSolver
from tandemfit._families.outcome import Outcome, offset_of
from tandemfit._families.propagation import Propagated, propagate
from tandemfit._families.sites import Normal, Sites
from tandemfit._families.working import Kept, Linearised, Streamed, first_stride, mean_at, new_sites
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.outcome_losses import Contender, Losses
from tandemfit._models.fitting.term_passes import Offsets, gather
from tandemfit._sources.source import Source

KEPT_CELLS = 1 << 25
"""Rows from files or a cluster are gathered if they hold at most this many numbers."""
TOLERANCE, MOST_SWEEPS = 0.02, 60
"""In posterior standard deviations: what is left moves a probability by less than 0.005."""
_EXACT, _MOST_EXACT = 1e-9, 500
_rough = partial(propagate, tolerance=0.3, most=6)
"""For fits that only serve to be scored, or to start others."""
_ROUGH_TUNING = 0.5
_PILOT_ROWS, _DISPERSION_STEPS = 20_000, 12
_SEPARATE = Penalties(shared=np.inf, intercept=1 / 9)
"""A task with one class has no finite intercept of its own, so it gets a wide prior."""


@dataclass(frozen=True)
class OutcomeMethod:
    """What an estimator asks of a fit to classes or counts."""

    penalties: Callable[[Schema, Ints], Penalties]
    """For some tasks, by their codes."""
    intercept: bool
    standardize: bool
    diagonal: bool
    """Whether each slope may get a variance of its own."""


class GroupResult(NamedTuple):
    lines: list[Lines]
    outcome: Outcome
    losses: Losses
    new_task: Floats
    """(K,) the loss on a task without rows."""
    doubt: Floats
    """(K,) the variance that curves add."""


class ModelSolver(Protocol):
    def __call__(self, working: Any, before: Any) -> list[Any]: ...

    def widened(self, fit: Any) -> "ModelSolver": ...


@dataclass(frozen=True)
class Gathered:
    """Rows in one place, as a source."""

    rows: Rows

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return function(self.rows)

    def thinned(self, max_rows: int) -> "Gathered":
        return Gathered(gather(self, max_rows / self.n_rows))


@dataclass(frozen=True)
class OutcomeGroup:
    """Its tasks are numbered from 0."""

    source: RowSource
    sample: Rows
    outcome: Outcome
    scaling: Scaling
    count: Floats
    """(T,)"""

    @classmethod
    def of(
        cls, source: Source, own: RowSource, tasks: Ints, method: OutcomeMethod
    ) -> "OutcomeGroup":
        if isinstance(own := gathered(source, own), Gathered):
            rows, share = own.rows, _PILOT_ROWS / own.n_rows
            statistics = summarize(replace(rows, task=0 * rows.task), 1)
            count = np.bincount(rows.task, rows.count, len(tasks)) * 1.0
            sample = rows if share >= 0.5 else gather(own, share)
        else:
            statistics = source.statistics().take(tasks)
            count = statistics.count
            share = _PILOT_ROWS / source.n_rows * source.statistics().count.sum() / count.sum()
            rows = sample = gather(own, share)
        classes, total = source.schema.layout.classes, float(count.sum())
        outcome: Outcome = (
            Classes.of(rows, len(classes), total)
            if classes
            else Counts.of(rows, whole_targets(source), total)
        )
        scaling = Scaling.of(statistics, intercept=method.intercept, standardize=method.standardize)
        centre = np.append(scaling.centre[: len(scaling.gain)], outcome.level * method.intercept)
        return cls(own, sample, outcome, replace(scaling, centre=centre, known_noise=True), count)

    def solver(self, penalties: Penalties, *, diagonal: bool = False) -> LineSolver:
        return LineSolver(self.scaling, len(self.count), penalties, diagonal, self.outcome.coupled)

    def pooled(self) -> Propagated[Lines]:
        """One model for the sample's rows."""
        outcome = self.outcome.for_pooling(self.sample)
        return _rough(guessed(self.sample, outcome, outcome.level), outcome, self._pooling)

    @property
    def _pooling(self) -> LineSolver:
        return replace(self.solver(Penalties()), n_tasks=1, tolerance=_ROUGH_TUNING)

    def start(
        self, pooled: Propagated[Lines], outcome: Outcome, *, averaged: bool = True
    ) -> Kept | Streamed:
        doubt = outcome.first_doubt(self.sample, mean_at(pooled.latents, self.sample))
        return start(self.source, Linearised(outcome, pooled.latents, averaged, False, doubt))

    def baselines(self, model: Propagated[Any], pooled: Propagated[Lines]) -> list[Contender]:
        """One pooled fit, and separate fits."""
        if not (isinstance(self.source, Gathered) and self.sample is self.source.rows):
            # From so near, one Newton step on all the rows is enough.
            outcome, latents = pooled.outcome.frozen(), pooled.latents
            working = start(
                self.source, Linearised(outcome, latents, True, False, 0 * outcome.level)
            )
            pooled = propagate(working, outcome, self._pooling, tolerance=0, most=1, start=latents)
        if len(self.count) == 1:
            return [Contender(pooled, self._pooling)] * 2
        separating = replace(self.solver(_SEPARATE), tolerance=_ROUGH_TUNING)
        separate = _rough(model.working.outside(None), model.outcome.frozen(), separating)
        return [Contender(pooled, self._pooling), Contender(separate, separating)]

    def with_dispersion(self, fit: Propagated[Lines]) -> Outcome:
        """Given penalties ask for the Poisson's own fit, but intervals still need the variance."""
        beliefs, outcome = fit.working.beliefs(fit.latents), self.outcome
        for _ in range(_DISPERSION_STEPS * outcome.learns):
            on_rows = partial(_evidence, outcome, beliefs)
            outcome = outcome.stepped(self.source.reduce(on_rows, partial(np.sum, axis=0)))
        return outcome


def whole_targets(source: Source) -> Bools:
    fractional = source.survey.fractional_targets
    return np.array([name not in fractional for name in source.schema.target_names])


def gathered(source: Source, rows: RowSource) -> RowSource:
    """Some of a source's ``rows``: in one place, unless the source is too large for that."""
    room = KEPT_CELLS * (4 if source.in_memory else 1)
    return (
        Gathered(gather(rows)) if source.n_rows * (source.schema.n_features + 8) <= room else rows
    )


def with_terms(source: RowSource, terms: Terms, group: int) -> RowSource:
    """A group's rows, with the closed-form ``terms`` in their offset."""
    offsets = Offsets(intercepts=terms.intercepts)
    if terms.curves:
        curves = terms.curves[group]
        offsets = replace(offsets, basis=curves.basis, coef=curves.coef, own=curves.own)
    if isinstance(source, Gathered):
        return Gathered(_shifted(offsets, source.rows)) if terms else source
    return Mapped(source, partial(_shifted, offsets)) if terms else source


def _shifted(offsets: Offsets, rows: Rows) -> Rows:
    return replace(rows, offset=offset_of(rows) + offsets(rows))


def start(source: RowSource, linearised: Linearised) -> Kept | Streamed:
    stride = first_stride(linearised.outcome)
    if not isinstance(source, Gathered):
        return Streamed(source, linearised, stride)
    return Kept(source.rows, linearised(source.rows)[1], stride, linearised.averaged)


def guessed(rows: Rows, outcome: Outcome, level: Floats) -> Kept:
    """A start from linear predictors (K,) that are the same for all rows."""
    mean = np.tile(level, (len(rows), 1))
    guess = Normal(mean, 0 * mean + outcome.first_doubt(rows, mean))
    return Kept(rows, new_sites(outcome, rows, guess, Sites.none()), first_stride(outcome))


def settle(
    working: Kept | Streamed, outcome: Outcome, solver: ModelSolver, *, averaged: bool = True
) -> Contender:
    """A fit that is to be kept."""
    tolerance, most = (TOLERANCE, MOST_SWEEPS) if averaged else (_EXACT, _MOST_EXACT)
    run = partial(propagate, working, outcome, tolerance=tolerance, most=most)
    fit = run(solver)
    classes = averaged and isinstance(outcome, Classes)
    if classes and (wider := solver.widened(fit.latents)) is not solver:
        solver, fit = wider, run(wider, start=fit.latents)
    if not fit.settled:
        notify(
            f"The fit was still moving after {most} rounds. It is usable, but its coefficients may "
            "be short of their best values, as when features separate the outcomes perfectly."
        )
    return Contender(fit, solver)


def _evidence(outcome: Outcome, beliefs: Any, rows: Rows) -> Floats:
    left_out = beliefs(rows)[1]
    return outcome.evidence(rows, left_out, new_sites(outcome, rows, left_out, Sites.none()))
