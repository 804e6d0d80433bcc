"""What all sources have in common: the survey, the encoding of batches and the merging."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tandemfit._columns import choices
from tandemfit._columns.batch import Batch
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.outcomes import log_exposure
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Survey
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import split_folds, summarize_folds
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, summarize
from tandemfit._engine.statistics import merge as merge_statistics
from tandemfit._families.power import Power
from tandemfit._sources.folding import Folding
from tandemfit._sources.shards import Merge, R


class Chunk(NamedTuple):
    """Some rows, as they would be passed to ``fit``."""

    columns: Columns
    y: Any
    sample_weight: Any = None


class Source(ABC):
    """Training rows that can be passed over any number of times."""

    schema: Schema
    survey: Survey
    folding: Folding
    n_rows: int
    """Rows that count: they have a positive weight, a task and their targets."""
    in_memory = False
    """Whether a further pass is cheap, and per-row results may be kept."""
    has_rows = True
    """False once only statistics are left: ``reduce`` and ``thinned`` then raise."""
    power: Power | None = None
    """The roots that the rows hold in place of the targets."""
    _whole: Statistics | None = None
    _by_fold: list[Statistics] | None = None

    @property
    def n_folds(self) -> int:
        """Folds are numbered below this; 0 if there are none. Some may be empty in a tiny table."""
        return self.folding.n_folds

    @property
    def folds_about(self) -> str:
        """The kind of new row whose error the folds estimate, as a noun phrase."""
        return self.folding.about

    @property
    def n_clusters(self) -> int:
        return len(self.survey.clusters) if self.schema.layout.cluster else 0

    def statistics(self) -> Statistics:
        """The statistics of all rows, under the user's weights alone."""
        if self._whole is None:
            if self._by_fold is not None:
                self._whole = merge_statistics(self._by_fold)
            else:
                function = partial(summarize, n_tasks=self.schema.n_tasks)
                self._whole = self.reduce(function, merge_statistics)
        return self._whole

    def fold_statistics(self, n_folds: int | None = None) -> list[Statistics]:
        """Those of each fold, or of the first few; then, if there are any, of the other rows."""
        n_tasks, n_folds = self.schema.n_tasks, n_folds or self.n_folds
        if self._by_fold is not None:
            others = self._by_fold[n_folds:]
            return self._by_fold[:n_folds] + ([merge_statistics(others)] if others else [])
        function = partial(summarize_folds, n_tasks=n_tasks, n_folds=n_folds)
        return split_folds(self.reduce(function, merge_statistics), n_tasks, n_folds)

    @abstractmethod
    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        """Apply ``function`` to every batch of rows, none of them empty, and merge the results.

        Both must be picklable, and ``merge`` associative.
        """

    @abstractmethod
    def thinned(self, max_rows: int) -> "Source":
        """A source of about ``max_rows`` of these rows, with their folds; itself if no larger."""

    def without_curves(self) -> "Source":
        """The same rows, for a fit of straight lines."""
        straight = copy(self)
        straight.schema = self.schema.without_curves()
        return straight

    def without_folds(self) -> "Source":
        """The same rows, for a pass that does not read their folds, which may be work to find."""
        return self

    def _learn(self, layout: Layout, roles: Roles, survey: Survey, fitted: Schema | None) -> None:
        choices.require_rows(layout, survey)
        self.survey, self.n_rows = survey, survey.n_rows
        self.schema = (
            choices.learn_schema(layout, roles, survey)
            if fitted is None
            else choices.grow_schema(fitted, survey)
        )

    def _learn_means(self, totals: Floats, fitted: Schema | None = None) -> None:
        kept = None if fitted is None else fitted.tasks.index_in(self.schema.tasks)
        self.schema = choices.with_means(self.schema, totals, kept)

    def _row_maker(self) -> "RowMaker":
        holes = any(name in self.schema.layout.features for name in self.survey.holes)
        return RowMaker(self.schema, self.folding, self.survey.clusters, holes)


@dataclass(frozen=True)
class RowMaker:
    """Encodes surveyed batches. It holds no rows, so it can be sent to workers."""

    schema: Schema
    folding: Folding
    clusters: Labels
    has_holes: bool

    def __call__(self, batch: Batch) -> Rows:
        schema, columns = self.schema, batch.columns
        x, task = schema.encoder.features(columns), schema.task_codes(columns)
        if self.has_holes:
            x, _ = schema.impute(x, task)
        factors = [columns.factor(name) for name in self.folding.layout.cluster]
        cluster = self.clusters.locate(factors, len(batch)) if factors else None
        fold, level = self.folding.of(batch), schema.level_codes(columns)
        offset = log_exposure(schema.layout, columns)
        return Rows(x, batch.y, task, batch.count, fold, cluster, level, offset)


def training_layout(fitted: Schema, *, folds: bool) -> Layout:
    """A fitted layout for further rows, which need time and fold columns only to make folds."""
    return fitted.layout if folds else replace(fitted.layout, time=None, fold=None, cluster=())
