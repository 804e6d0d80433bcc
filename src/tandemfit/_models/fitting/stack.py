"""Many small ``share_within`` groups, stacked into one fit and taken apart again.

A fit of a few dozen rows is nearly all overhead. In the stack each group keeps its own units,
population, noise and ridge penalties. What its rows could not tell anyway is learned from all the
groups: the blend's weights, the covariances and the shape of the errors.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, TypeVar

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import stable_order
from tandemfit._engine.factoring import factorize
from tandemfit._engine.group_tuning import tune_each_group
from tandemfit._engine.groups import GroupedFactors, each_solution
from tandemfit._engine.likelihood import TOLERANCE
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.passes import Mapped, RowSource, add_terms, sample_size
from tandemfit._engine.posterior import in_sample
from tandemfit._engine.priors import whitened_under
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling, group_moments
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.rules import Blend, Rule
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.direct import DirectGroup, rows_a_weight
from tandemfit._models.fitting.folds import Folds
from tandemfit._models.fitting.group import targets_of
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.training import ROUGH, Training
from tandemfit._models.fitting.weighing import column_bounds
from tandemfit._robust.far_values import FarValues
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._robust.outliers import Outliers
from tandemfit._robust.troubled_groups import with_outlier_tasks, with_outliers, with_own_directions
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import Assessment

Record = TypeVar("Record")

FEWEST_GROUPS = 30
"""Fewer are fitted one by one in about a second."""
MOST_ROWS, _MOST_FEATURES = 2000, 40
"""In a larger group the arithmetic outweighs the overhead."""
_LEAST_DOF = 5.0
"""A group's noise is the unit in which it is compared with others, so its rows must show it."""


@dataclass(frozen=True)
class Stack:
    """G groups, and their T tasks in the order of the groups."""

    source: Source
    chosen: Ints
    """(G,) the groups' codes in the schema."""
    tasks: Ints
    """(T,) the tasks' codes."""
    groups: Ints
    """(T,) each task's place in ``chosen``."""
    whole: Statistics
    """In the user's units."""
    centre: Floats
    """(G, d + q)"""
    gain: Floats
    """(G, d + q) standardises a group's features, and gives its targets a noise of 1."""
    dof: Floats
    """(G,) behind that noise."""

    def keeping(self, kept: Bools) -> "Stack | None":
        if np.count_nonzero(kept) < FEWEST_GROUPS / 3:
            return None
        own = np.flatnonzero(kept[self.groups])
        groups = (np.cumsum(kept) - 1)[self.groups[own]]
        by_group = self.centre[kept], self.gain[kept], self.dof[kept]
        by_task = self.tasks[own], groups, self.whole.take(own)
        return Stack(self.source, self.chosen[kept], *by_task, *by_group)

    def scaled(self, statistics: Statistics) -> Statistics:
        """For statistics of just these tasks."""
        return statistics.rescaled(self.centre[self.groups], self.gain[self.groups])

    @cached_property
    def factors(self) -> GroupedFactors:
        d, q = self.whole.n_features, self.whole.n_targets
        scaling = replace(Scaling.identity(d, q), intercept=True)
        return GroupedFactors.of(factorize(self.scaled(self.whole), scaling), self.groups)

    @property
    def rows(self) -> RowSource | None:
        if not self.source.has_rows:
            return None
        place = np.full(self.source.schema.n_tasks, -1)
        place[self.tasks] = np.arange(len(self.tasks))
        return Mapped(self.source, partial(_scaled, place, self.groups, self.centre, self.gain))


def _scaled(place: Ints, groups: Ints, centre: Floats, gain: Floats, rows: Rows) -> Rows:
    task, d = place[rows.task], rows.x.shape[1]
    if (task < 0).any():
        rows, task = rows.take(task >= 0), task[task >= 0]
    values = np.hstack([rows.x, rows.y]) - centre.take(groups[task], axis=0)
    values *= gain.take(groups[task], axis=0)
    return replace(rows, x=values[:, :d], y=values[:, d:], task=task)


@dataclass(frozen=True, kw_only=True)
class StackedGroups(DirectGroup):
    stack: Stack

    @classmethod
    def of(cls, source: Source, method: Method, cells: list[Statistics]) -> "StackedGroups | None":
        if not cells or (stack := _stack_groups(source, cells, method)) is None:
            return None
        whole, weights = stack.scaled(stack.whole), TaskWeights.equal(len(stack.tasks))
        unit = rows_a_weight(source, cells)
        cells = [stack.scaled(cell.take(stack.tasks)) for cell in cells] if source.n_folds else []
        folds = Folds.of(source, np.array([unit * cell.count.sum() for cell in cells]))
        advice.warn_of_repeats(stack.factors)
        given = (
            cells,
            whole,
            stack.factors,
            weights,
            Outliers.none(whole.n_tasks, whole.n_features, whole.n_targets),
        )
        training = Training.of(stack.tasks, folds, stack.rows, *given)
        grouped = [GroupedFactors.of(split.plain, stack.groups) for split in training.splits]
        each = zip(training.splits, grouped, strict=True)
        return cls(
            source=source,
            method=method,
            codes=stack.chosen.tolist(),
            tasks=stack.tasks,
            family=source.schema.family.start(targets_of(source), None, float(whole.count.sum())),
            folds=folds,
            rows=stack.rows,
            count=whole.count,
            scaling=stack.factors.scaling,
            task_weight=weights.weight,
            outliers=training.outliers,
            training=replace(training, splits=[replace(s, train=f, plain=f) for s, f in each]),
            stack=stack,
        )

    def parts(self, fit: GroupFit) -> list[GroupFit]:
        if self.method.chooses_form:
            note = f"{len(self.codes):,} small groups were fitted together, and share one blend."
            fit = replace(fit, notes=(*fit.notes, note))
        return _unstack(self.stack, fit)


def _stack_groups(source: Source, cells: list[Statistics], method: Method) -> Stack | None:
    """The groups that can be fitted together, if they are many. ``cells`` are the folds'."""
    schema, d = source.schema, source.schema.n_features
    stacks = (
        method.stacks and method.intercept and method.standardize and not schema.layout.has_terms
    )
    if not stacks or schema.n_groups < FEWEST_GROUPS or not 0 < d <= _MOST_FEATURES:
        return None
    tasks, everything = stable_order(schema.groups), merge(cells)
    if type(everything) is not Statistics or not everything.count.all():
        return None
    groups, whole, n = schema.groups[tasks], everything.take(tasks), schema.n_groups
    centre, spread = group_moments(whole, groups)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    rows = np.array([np.bincount(schema.groups, cell.count) for cell in cells])
    total, others = rows.sum(axis=0), rows.sum(axis=0) - rows.max(axis=0) * (len(cells) > 1)
    stack = Stack(source, np.arange(n), tasks, groups, whole, centre, gain, total)
    kept = (total <= MOST_ROWS) & (others > _LEAST_DOF) & spread[:, d:].all(axis=1)
    if method.robust and source.has_rows and kept.any():
        kept &= np.bincount(schema.groups, _far_rows(source, everything)) == 0
    return None if (found := stack.keeping(kept)) is None else _with_noise(found, method)


def _far_rows(source: Source, whole: Statistics) -> Floats:
    """(T,) the rows whose features lie beyond the tail of all the groups'."""
    sample = source.thinned(sample_size(whole))
    far = FarValues.of(sample, column_bounds(source), whole, source.n_rows)
    if not (far.columns < whole.n_features).any():
        return np.zeros(whole.n_tasks)
    return source.reduce(partial(_count_far, far), add_terms)


def _count_far(far: FarValues, rows: Rows) -> Floats:
    return np.bincount(rows.task, (far.excess(rows)[0] > 1).any(axis=1), len(far.task_mean)) * 1.0


def _with_noise(stack: Stack, method: Method) -> Stack | None:
    """Find each group's noise by its ridge, and keep the groups that it suits."""
    factors, (n, d) = stack.factors, (len(stack.chosen), stack.whole.n_features)
    penalties = method.penalties(stack.source.schema, stack.tasks)
    start = tune_each_group(
        factors, penalties, tolerance=ROUGH if method.chooses_form else TOLERANCE
    )
    white = whitened_under(factors, start.prior)
    assert isinstance(white, GroupedFactors)
    variance, task_dof = own_noise(errors := in_sample(white, start))
    dof = sum_by(stack.groups, task_dof, n)
    noise = sum_by(stack.groups, variance, n, task_dof) / np.maximum(dof, 1e-300)[:, None]
    kept = (sum_by(stack.groups, errors.slack, n) >= _LEAST_DOF) & (noise > 1e-7).all(axis=1)
    if method.chooses_form:
        kept &= ~with_own_directions(white, start)
    if method.robust:
        kept &= ~with_outlier_tasks(white, start, variance, task_dof)
        if (rows := stack.rows) is not None:
            kept &= ~with_outliers(white, start, rows)
    gain = stack.gain.copy()
    gain[kept, d:] /= np.sqrt(noise[kept])
    return replace(stack, gain=gain, dof=dof).keeping(kept)


def _unstack(stack: Stack, fit: GroupFit) -> list[GroupFit]:
    """Each group's part of the ``fit`` to the stack, in the user's units."""
    d, groups = stack.whole.n_features, stack.groups
    edges = np.searchsorted(groups, np.arange(len(stack.chosen) + 1)).tolist()
    members, unit = [*starmap(slice, pairwise(edges))], 1 / stack.gain[:, d:]
    square = np.square(unit)

    def by_task(values: Any) -> list[Any]:
        return [values[own] for own in members]

    def to_user(coef: Floats, own: Ints | slice) -> Floats:
        coef, centre = coef * unit[own, None], stack.centre[own]
        coef[:, 1:] *= stack.gain[own, :d, None]
        coef[:, 0] += centre[:, d:] - np.einsum("gd,gdq->gq", centre[:, :d], coef[:, 1:])
        return coef

    errors, lines, family = fit.errors, fit.first, fit.family
    references, rule = each_solution(lines.reference, members, unit), lines.other_rule
    weights, prior = lines.weights, lines.noise_prior
    chosen = square * (np.nan if lines.chosen_error is None else lines.chosen_error)
    each_lines = _records(
        Lines,
        statistics=stack.whole.split(members),
        scaling=map(partial(Scaling, intercept=True), stack.centre, stack.gain[:, :d]),
        weights=map(TaskWeights, by_task(weights.weight), by_task(weights.freedom)),
        reference=references,
        other_rule=[None] * len(members) if rule is None else _rules(rule, members, unit),
        coef=by_task(to_user(lines.coef, groups)),
        population=to_user(lines.population, slice(None)),
        noise=by_task(lines.noise * square[groups]),
        noise_prior=(NoisePrior(level, prior.strength) for level in prior.level * square),
        scored=by_task(lines.scored),
        chosen_error=(None if np.isnan(error[0]) else error for error in chosen),
    )
    scored = by_task(errors.count), by_task(errors.squares * square[groups, None])
    covariance = by_task(errors.covariance * np.square(square).mean(axis=1)[groups, None, None])
    rows = sum_by(groups, stack.whole.count, len(members))
    return _records(
        partial(GroupFit, method=fit.method, notes=fit.notes),
        family=family.in_units(stack.centre[:, d:], unit, stack.dof, rows),
        lines=((own,) for own in each_lines),
        outlier_rows=by_task(fit.outlier_rows),
        train=by_task(fit.train * square[groups]),
        test=by_task(fit.test * square[groups]),
        errors=map(Assessment, *scored, covariance),
    )


def _records(make: Callable[..., Record], **fields: Iterable[Any]) -> list[Record]:
    return [make(**dict(zip(fields, v, strict=True))) for v in zip(*fields.values(), strict=True)]


def _rules(blend: Rule, members: list[slice], unit: Floats) -> list[Blend]:
    assert isinstance(blend, Blend)
    solutions = {name: rule for name, rule in blend.rules.items() if isinstance(rule, Solution)}
    each = zip(*(each_solution(rule, members, unit) for rule in solutions.values()), strict=True)
    return [
        Blend(blend.weights, dict(zip(solutions, own, strict=True)), population)
        for own, population in zip(each, blend.population * unit[:, None], strict=True)
    ]
