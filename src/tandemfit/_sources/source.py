"""What all sources have in common: the survey, the encoding of batches and the merging."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeVar

from tandemfit._frames.batch import Batch
from tandemfit._frames.labels import Labels
from tandemfit._frames.layout import Layout
from tandemfit._frames.learning import (
    add_sums,
    feature_sums,
    grow_schema,
    learn_schema,
    require_rows,
    with_means,
)
from tandemfit._frames.roles import Roles
from tandemfit._frames.schema import Schema
from tandemfit._frames.survey import Survey, merge_surveys, survey
from tandemfit._maths.rows import Rows
from tandemfit._sources.folding import Folding

R = TypeVar("R")
Merge = Callable[[list[R]], R]


class Source(ABC):
    """Training rows that can be passed over any number of times."""

    schema: Schema
    survey: Survey
    folding: Folding
    n_rows: int
    """Rows that count: they have a positive weight, a task and their targets."""
    in_memory = False
    """Whether a further pass is cheap, and per-row results may be kept."""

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

    @abstractmethod
    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        """Apply ``function`` to every batch of rows, none of them empty, and merge the results.

        Both must be picklable, and ``merge`` associative.
        """

    @abstractmethod
    def thinned(self, max_rows: int) -> "Source":
        """A source of about ``max_rows`` of these rows, with their folds; itself if no larger."""

    @abstractmethod
    def _reduce_batches(self, function: Callable[[Batch], R], merge: Merge[R]) -> R:
        """The same for batches that are not yet encoded, and may be empty."""

    def _learn(self, layout: Layout, roles: Roles, fitted: Schema | None) -> None:
        self.survey = self._reduce_batches(partial(survey, layout), merge_surveys)
        require_rows(self.survey)
        self.n_rows = self.survey.n_rows
        if fitted is None:
            schema = learn_schema(layout, roles, self.survey)
        else:
            schema = grow_schema(fitted, self.survey, new_categories=False)
        if schema.roles.missing == "impute":
            totals = self._reduce_batches(partial(feature_sums, schema), add_sums)
            schema = with_means(schema, totals, fitted and fitted.tasks.index_in(schema.tasks))
        self.schema = schema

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
        return Rows(x, batch.y, task, batch.count, self.folding.of(batch, x), cluster)


def training_layout(fitted: Schema, *, folds: bool) -> Layout:
    """A fitted layout for further rows, which need time and fold columns only to make folds."""
    return fitted.layout if folds else replace(fitted.layout, time=None, fold=None, cluster=())


def merge_in_turn(results: Iterable[R], merge: Merge[R]) -> R:
    """Merge results as they come, so that only two are ever held."""
    return reduce(lambda merged, result: merge([merged, result]), results)
