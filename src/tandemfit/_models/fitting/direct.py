"""Lines under squared loss, which the estimator learns directly from the folds' statistics."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import InMemory, Mapped, RowSource, add_terms, gather
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError
from tandemfit._families.intervals.residuals import TaskNoise
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.direct_terms import Baselines, fit_beside_terms
from tandemfit._models.fitting.folds import Folds, worth_keeping_apart
from tandemfit._models.fitting.group import Group, JointStart, LinesFit, drops_slopes, targets_of
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.sums import FoldSums
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.passes import fold_statistics
from tandemfit._models.fitting.training import Learned, Training
from tandemfit._models.fitting.weighing import (
    RowWeights,
    column_bounds,
    shifted,
    weigh,
    with_weights,
)
from tandemfit._solving.working import guessed
from tandemfit._sources.source import Source
from tandemfit._sources.weight_unit import as_observations
from tandemfit._uncertainty.assessment import Assessment

_SHORT_TASK = 5
"""Distinct rows for each of a task's coefficients. Beyond that, copies hide little of the noise."""


@dataclass(frozen=True, kw_only=True)
class DirectGroup(Group):
    training: Training | None
    """Of the rows as they are. Beside terms, only the ``baselines`` are left of it."""
    baselines: Baselines | None = None

    @staticmethod
    def summarize(source: Source, method: Method) -> list[Statistics]:
        """The first pass: the statistics of the folds, and then of any other rows."""
        if source.schema.layout.has_terms and not source.has_rows:
            raise TandemfitError(
                "The tasks' statistics are too large to leave the workers, and random_intercepts "
                "and curves need them in one place. Use fewer features or fewer tasks."
            )
        if not (n_folds := worth_keeping_apart(source)):
            return [source.statistics()]
        if drops_slopes(source, method):
            # Where tasks have only their intercepts, those judge the rows well enough.
            bare = Mapped(source, _without_features)
            return fold_statistics(bare, source.schema.n_tasks, n_folds)
        return source.fold_statistics(n_folds)

    @classmethod
    def weighed(
        cls,
        source: Source,
        method: Method,
        code: int,
        tasks: Ints,
        rows: RowSource | None,
        cells: list[Statistics],
    ) -> "DirectGroup":
        """The only group empties ``cells``, which are as large as its factors."""
        schema, n_folds, d = source.schema, worth_keeping_apart(source), cells[0].n_features
        unit = rows_a_weight(source, cells)
        # The groups share their levels, and so must hold out the same folds.
        for_terms = Folds.of(source, fold_sizes(source, cells), terms=True)
        cells = cells if schema.n_groups == 1 else [cell.take(tasks) for cell in cells]
        folds = Folds.of(source, np.array([unit * cell.count.sum() for cell in cells]))
        n_repeats = None
        if (merged := _short_tasks_merged(source, method, tasks, rows, cells)) is not None:
            n_repeats, rows = float(sum(cell.count.sum() for cell in cells)), InMemory(merged)
            read = rows if d == schema.n_features else Mapped(rows, _without_features)
            cells[:] = fold_statistics(read, len(tasks), n_folds)
        judged = rows and (rows if d == schema.n_features else Mapped(rows, _without_features))
        family = schema.family.start(
            targets_of(source), None, float(sum(cell.count.sum() for cell in cells))
        )
        weighed = weigh(cells, n_folds, judged, column_bounds(source, d), method, family)
        judged = judged and shifted(judged, family, weighed.outliers.shift)
        cells.clear()
        # The judge's pilots are as large again.
        judge, weighed = schema.layout.has_terms and weighed.judge, weighed._replace(judge=None)
        advice.warn_of_repeats(weighed.plain)
        training = Training.of(tasks, folds, judged, *weighed[:-1])
        count, outliers = training.statistics.count, training.outliers
        scaling, baselines = weighed.plain.scaling, None
        if rows is not None and schema.layout.has_terms:
            outliers = outliers._replace(
                by_feature=np.resize(outliers.by_feature, schema.n_features)
            )
            if judge:
                rows, outliers = with_weights(source, rows, RowWeights(judge, family, d), outliers)
            folds = for_terms
            baselines, scaling = Baselines.of(source, method, rows, training)
        return cls(
            source=source,
            method=method,
            codes=[code],
            tasks=tasks,
            family=family,
            folds=folds,
            rows=rows,
            count=count,
            scaling=scaling,
            task_weight=training.weights.weight,
            outliers=outliers,
            training=None if baselines else training,
            baselines=baselines,
            n_repeats=n_repeats,
        )

    def start_joint(self, rows: Rows) -> JointStart:
        slopes = not drops_slopes(self.source, self.method) and np.any(
            self.penalties.task != np.inf
        )
        return JointStart(guessed(rows, self.family, self.family.level), self.family, bool(slopes))

    def fit_lines(self, joint: JointFit | None) -> LinesFit:
        if joint is not None:
            assert self.baselines is not None
            return fit_beside_terms(joint, self.baselines)
        assert self.training is not None
        training, learned = self.training, self.method.learn(self.training, self.schema)
        if not (self.method.chooses_form or training.start):
            # A blend has the baselines among its members. Otherwise they start from the model.
            training = replace(training, start=learned.references[0].solution)
        noise = TaskNoise.of(training.statistics, learned.references[0].errors, self.task_weight)
        lines = partial(_lines, training, learned)
        return LinesFit(self.family, FoldSums(training, learned), noise, lines, (*learned.notes,))


def _short_tasks_merged(
    source: Source, method: Method, tasks: Ints, rows: RowSource | None, cells: list[Statistics]
) -> Rows | None:
    """The rows with their copies counted once, if lines could otherwise pass through them."""
    given = any(own is not None for own in vars(method.penalties(source.schema, tasks)).values())
    n_repeats = sum(cell.count.sum() for cell in cells)
    most = _SHORT_TASK * (source.schema.n_features + 1) * len(tasks)
    if rows is None or given or not (source.in_memory or rows.n_rows < min(n_repeats, most)):
        return None
    # Rows with different targets are no copies, and most tables show that at a glance.
    n_targets = rows.reduce(_n_distinct_targets, add_terms)
    if n_targets > most or n_targets == n_repeats:
        return None
    return None if (merged := as_observations(some := gather(rows), most)) is some else merged


def _n_distinct_targets(rows: Rows) -> int:
    return int(np.count_nonzero(np.diff(np.sort(rows.y[:, 0]), prepend=np.nan)))


def fold_sizes(source: Source, cells: list[Statistics]) -> Floats:
    """In rows. Later folds that share a cell are as large as each other."""
    sizes = [rows_a_weight(source, cells) * cell.count.sum() for cell in cells]
    if later := source.n_folds - worth_keeping_apart(source):
        sizes[-1:] = [sizes[-1] / later] * later
    return np.array(sizes)


def rows_a_weight(source: Source, cells: list[Statistics]) -> float:
    """The rows that a unit of the users' weights stands for."""
    return source.n_rows / float(sum(cell.count.sum() for cell in cells))


def _without_features(rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :0])


def _lines(
    training: Training, learned: Learned, noise: TaskNoise | None, errors: Assessment
) -> tuple[Lines]:
    return (learned.lines(Lines, training, noise, errors),)
