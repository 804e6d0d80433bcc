"""A fit to classes or counts: a pooled model to start from, the model, and its two baselines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.passes import RowSource, even_spread
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import notify
from tandemfit._families.classes import Classes
from tandemfit._families.counts import Counts
from tandemfit._families.lines import Lines, LineSolver
from tandemfit._families.outcome import Outcome
from tandemfit._families.propagation import Propagated, propagate
from tandemfit._families.reliability import in_shares
from tandemfit._families.sites import Normal, Sites
from tandemfit._families.working import Kept, Linearised, Streamed, first_stride, mean_at, new_sites
from tandemfit._limits import require_memory
from tandemfit._models.fitted.families import N_SHARES, Binomial, Family, Poisson
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import OutcomeFit
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.cluster_errors import cluster_errors
from tandemfit._models.fitting.outcome_losses import Contender, assess, new_task_loss, working_fit
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._progress import progress
from tandemfit._sources.source import Source

KEPT_CELLS = 1 << 25
"""Rows from files or a cluster are gathered if they hold at most this many numbers."""
TOLERANCE, MOST_SWEEPS = 0.02, 60
"""In posterior standard deviations: what is left moves the loss by a few parts in 100,000."""
_EXACT, _MOST_EXACT = 1e-9, 500
_ROUGH, _MOST_ROUGH = 0.3, 6
"""For fits that only serve to be scored, or to start others."""
_PILOT_ROWS = 20_000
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


@dataclass(frozen=True)
class _Group:
    """The tasks that share with each other."""

    source: RowSource
    rows: Rows | None
    """All of them, if they fit in memory."""
    sample: Rows
    outcome: Outcome
    scaling: Scaling
    n_tasks: int

    def solver(self, n_tasks: int, penalties: Penalties, *, diagonal: bool = False) -> LineSolver:
        return LineSolver(self.scaling, n_tasks, penalties, diagonal, self.outcome.coupled)

    def start(self, linearised: Linearised) -> Kept | Streamed:
        return start_working(self.source, self.rows, linearised)


def fit_outcomes(source: Source, method: OutcomeMethod) -> FittedModel:
    schema = source.schema
    n_columns = len(schema.layout.classes or schema.target_names)
    cells = min(source.n_rows, schema.n_tasks * (schema.n_features + 1)) * (schema.n_features + 1)
    require_memory(8 * 8 * n_columns * cells, "this fit", "Use fewer features or classes.")
    whole = np.array([name not in source.survey.fractional_targets for name in schema.target_names])
    parts, outcomes, calibrations, found = [], [], [], np.zeros(1)
    with one_blas_thread(), progress("Fitting", schema.n_groups) as advance:
        members = Segments.of(schema.groups, 0).members()
        averaged = not _all_given(method.penalties(schema, members[0]))
        for tasks, rows in zip(members, rows_by_group(source), strict=True):
            assert rows is not None
            group = _group(source, rows, tasks, whole, method)
            penalties = method.penalties(schema, tasks)
            solver = group.solver(group.n_tasks, penalties, diagonal=method.diagonal)
            contenders = _fit_group(group, solver, averaged)
            outcome = contenders[0].fit.outcome
            if not averaged and isinstance(outcome, Counts):
                outcome = _with_dispersion(group, contenders[0].fit)
            losses = assess(contenders, outcome, whole, source.n_folds)
            latents = contenders[0].fit.latents
            new_task = new_task_loss(outcome, latents, group.sample)
            columns = [working_fit(own, losses, new_task, k) for k, own in enumerate(latents)]
            parts.append(OutcomeFit.of(columns))
            found = found + losses.reliability
            outcomes.append(outcome)
            calibrations.append(losses.calibration)
            advance(1)
    advice.warn_of_light_weights([part.statistics for part in parts], source.n_rows)
    family = _family(outcomes, calibrations, whole, averaged, in_shares(found, N_SHARES))
    asked = schema.roles.cluster is not None
    clustered = cluster_errors(source, parts, family) if asked else None
    return FittedModel(schema, family, tuple(parts), source.folds_about, clustered)


def gathered(source: Source, rows: RowSource) -> Rows | None:
    """The rows in one place, unless they are too many for that."""
    room = KEPT_CELLS * (4 if source.in_memory else 1)
    return _join(rows) if source.n_rows * (source.schema.n_features + 8) <= room else None


def start_working(source: RowSource, rows: Rows | None, linearised: Linearised) -> Kept | Streamed:
    stride = first_stride(linearised.outcome)
    if rows is None:
        return Streamed(source, linearised, stride)
    return Kept(rows, linearised(rows)[1], stride, linearised.averaged)


def _join(source: RowSource) -> Rows:
    batches = source.reduce(_listed, _chained)
    return batches[0] if len(batches) == 1 else Rows.join(batches)


def _listed(rows: Rows) -> list[Rows]:
    return [rows]


def _chained(lists: list[list[Rows]]) -> list[Rows]:
    return list(chain(*lists))


def _thinned(share: float, rows: Rows) -> list[Rows]:
    return [rows.take(even_spread(len(rows)) < share)]


def _group(
    source: Source, own: RowSource, tasks: Ints, whole: Bools, method: OutcomeMethod
) -> _Group:
    if (rows := gathered(source, own)) is None:
        statistics = source.statistics().take(tasks)
        n_rows = source.n_rows * statistics.count.sum() / source.statistics().count.sum()
        sample = Rows.join(own.reduce(partial(_thinned, _PILOT_ROWS / n_rows), _chained))
    else:
        statistics, share = summarize(replace(rows, task=0 * rows.task), 1), _PILOT_ROWS / len(rows)
        sample = rows if share >= 0.5 else _thinned(share, rows)[0]
    total = float(statistics.count.sum())
    classes = source.schema.layout.classes
    known = sample if rows is None else rows
    outcome = Classes.of(known, len(classes), total) if classes else Counts.of(known, whole, total)
    scaling = Scaling.of(statistics, intercept=method.intercept, standardize=method.standardize)
    centre = np.append(scaling.centre[: len(scaling.gain)], outcome.level * method.intercept)
    scaling = replace(scaling, centre=centre, known_noise=True)
    return _Group(own, rows, sample, outcome, scaling, len(tasks))


def _all_given(penalties: Penalties) -> bool:
    return all(value is not None for value in vars(penalties).values())


def _fit_group(group: _Group, solver: LineSolver, averaged: bool) -> list[Contender]:
    """The model, one pooled fit, and separate fits."""
    rough = partial(propagate, tolerance=_ROUGH, most=_MOST_ROUGH)
    sample = group.sample
    outcome = group.outcome.for_pooling(sample)
    pooling = group.solver(1, Penalties())
    level = np.tile(outcome.level, (len(sample), 1))
    guess = Normal(level, 0 * level + outcome.first_doubt(sample, level))
    sites = new_sites(outcome, sample, guess, Sites.none())
    pooled = rough(Kept(sample, sites, first_stride(outcome)), outcome, pooling)

    outcome = group.outcome
    if not averaged and isinstance(outcome, Counts):
        outcome = outcome.plain()
    doubt = outcome.first_doubt(sample, mean_at(pooled.latents, sample))
    working = group.start(Linearised(outcome, pooled.latents, averaged, False, doubt))
    tolerance, most = (TOLERANCE, MOST_SWEEPS) if averaged else (_EXACT, _MOST_EXACT)
    model = propagate(working, outcome, solver, tolerance=tolerance, most=most)
    if averaged and outcome.coupled and group.n_tasks > 1:
        solver, working = solver.widened(model.latents), model.working
        model = propagate(
            working, outcome, solver, tolerance=tolerance, most=most, start=model.latents
        )
    if not model.settled:
        notify(
            f"The fit was still moving after {most} rounds. It is usable, but its coefficients may "
            "be short of their best values, as when features separate the outcomes perfectly."
        )

    if sample is not group.rows:
        # From so near, one Newton step on all the rows is enough.
        outcome = pooled.outcome.frozen()
        working = group.start(Linearised(outcome, pooled.latents, True, False, 0 * doubt))
        pooled = propagate(
            working, outcome, pooling, tolerance=_ROUGH, most=1, start=pooled.latents
        )
    contenders = [Contender(model, solver), Contender(pooled, pooling)]
    if group.n_tasks == 1:
        return [*contenders, contenders[1]]
    separating = group.solver(group.n_tasks, _SEPARATE)
    separate = rough(model.working.outside(None), model.outcome.frozen(), separating)
    return [*contenders, Contender(separate, separating)]


def _with_dispersion(group: _Group, fit: Propagated[Lines]) -> Outcome:
    """Given penalties ask for the Poisson's own fit, but the intervals still need the variance."""
    beliefs, outcome = fit.working.beliefs(fit.latents), group.outcome
    for _ in range(_MOST_ROUGH):
        evidence = fit.working.reduce(partial(_evidence, outcome, beliefs), partial(np.sum, axis=0))
        outcome = outcome.stepped(evidence)
    return outcome


def _evidence(outcome: Outcome, beliefs: Any, rows: Rows) -> Floats:
    left_out = beliefs(rows)[1]
    return outcome.evidence(rows, left_out, new_sites(outcome, rows, left_out, Sites.none()))


def _family(
    outcomes: list[Any], calibrations: list[Floats], whole: Bools, averaged: bool, found: Floats
) -> Family:
    if isinstance(outcomes[0], Classes):
        return Binomial(averaged, found)
    scale, excess = np.array([(own.scale, own.excess) for own in outcomes]).swapaxes(0, 1)
    return Poisson(averaged, found, whole, scale, excess, np.stack(calibrations))
