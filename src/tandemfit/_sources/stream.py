"""Rows that are read again on every pass, chunk by chunk, here or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._columns.batch import Batch, find_classes, make_batch
from tandemfit._columns.choices import feature_sums, usable_layout
from tandemfit._columns.coded_holes import Fringes, with_codes
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout, infer_layout
from tandemfit._columns.outcomes import merge_classes, with_classes
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Ints
from tandemfit._engine.passes import add_terms, even_spread
from tandemfit._engine.rows import Rows
from tandemfit._errors import TandemfitError, notify
from tandemfit._families import family_named
from tandemfit._sources import digest
from tandemfit._sources.dask.sharded import most_merged_bytes, shard_folds
from tandemfit._sources.folding import Folding, lists_rows
from tandemfit._sources.shards import Merge, R, Shards
from tandemfit._sources.source import Chunk, RowMaker, Source, training_layout
from tandemfit._sources.weight_unit import WeightSample, needs_unit
from tandemfit._text import format_bytes

# A sample of the rows comes from this many chunks, evenly spaced, or from more if they are small.
_SAMPLED_CHUNKS = 4


class InFiles(ABC):
    """A table on disk. The readers are behind this class so that fits in memory import none."""

    @property
    @abstractmethod
    def fits_in_memory(self) -> bool: ...

    @abstractmethod
    def read(self) -> Columns:
        """All the rows."""

    @abstractmethod
    def chunks(self, y: Any, roles: Roles) -> Shards[Chunk]:
        """The table in pieces; ``y`` names its targets."""


@dataclass(frozen=True)
class Pipeline:
    """From a chunk to encoded rows, or to ``None`` if none of its rows counts."""

    layout: Layout
    missing: str
    make_rows: RowMaker
    share: float = 1.0

    def batch(self, chunk: Chunk) -> Batch:
        batch = make_batch(self.layout, *chunk, self.missing)
        return batch.take(even_spread(len(batch)) < self.share) if self.share < 1 else batch

    def __call__(self, chunk: Chunk) -> Rows | None:
        batch = self.batch(chunk)
        return self.make_rows(batch) if len(batch) else None


class StreamSource(digest.DigestSource):
    """One pass gives the schema and, as a rule, the statistics too."""

    has_rows = True

    def __init__(
        self,
        chunks: Shards[Chunk],
        roles: Roles,
        *,
        n_folds: int,
        seed: int,
        schema: Schema | None = None,
    ) -> None:
        if n_folds and lists_rows(roles.cv):
            raise TandemfitError(
                "For data in chunks, cv must be a number of folds or the name of a column of fold "
                "labels: a splitter or an array needs all the rows in one place."
            )
        # A family weighs each row again on every pass, so its statistics cannot stay on workers.
        self.chunks = chunks
        max_bytes = most_merged_bytes(chunks) if family_named(roles.family).squared_loss else np.inf
        known = None if schema is None else training_layout(schema, folds=n_folds > 0)
        if known is None and family_named(roles.family).takes_labels:
            known = _layout_with_classes(chunks, roles)
        if roles.reads_holes:
            known = known or _from_first(chunks, partial(_layout, roles))
            fringes = chunks.reduce(partial(_fringes, known), Fringes.merge, "Looking for codes")
            known = with_codes(known, fringes.after(schema.ranges) if schema else fringes)
        rules = _from_first(chunks, partial(_rules, known, roles, n_folds, seed))
        # Frozen features and blocks of time are settled only after the survey.
        later = schema is not None or (n_folds and rules.layout.time)
        rules = replace(rules, max_bytes=-1 if later else max_bytes)
        if schema is not None and rules.parts:
            rules = replace(rules, n_folds=rules.parts, parts=0)
        found = chunks.reduce(partial(_digest, rules), digest.merge_digests, "Reading the rows")
        if needs_unit(rules.layout, found.survey, fitted=bool(schema)):
            used = usable_layout(rules.layout, found.survey, roles.missing)
            weigh = partial(_on_batch, rules, partial(WeightSample.of, used))
            sample = chunks.reduce(weigh, WeightSample.merge, "Judging the weights")
            found = found.in_unit(sample.unit(used))
        rules, layout = found.rules, found.rules.layout

        if schema is None and found.size > max_bytes:
            layout = replace(layout, inferred=frozenset())  # random intercepts need the rows
        self._learn(layout, roles, found.survey, schema)
        self.folding = rules.folding(roles, found.survey)
        if found.statistics is not None:
            self._take_statistics(found)
        elif self.schema.roles.missing == "impute":
            sums = partial(_on_batch, rules, partial(feature_sums, self.schema))
            self._learn_means(chunks.reduce(sums, add_terms, "Finding the tasks' means"), schema)
        self.pipeline = Pipeline(layout, roles.missing, self._row_maker())
        self._kept: Rows | None = None
        self._samples: dict[int, Source] = {}

        n_parts, q = (
            self.schema.n_tasks * (max(self.n_folds, 1) + bool(rules.parts)),
            len(layout.targets),
        )
        size = digest.statistics_bytes(self.n_rows, n_parts, self.schema.n_features, q)
        if schema is None and found.statistics is None and size > max_bytes:
            notify(
                f"The tasks' statistics take about {format_bytes(size)}, so they stay on the "
                "workers. Single rows are then not judged: none is down-weighted, and intervals "
                "assume normal noise."
            )
            # Judging a row needs its task's factors beside it, which would mean moving them.
            shape = self.schema.n_tasks, self.schema.n_features, self.n_folds
            self._by_fold, self.has_rows = shard_folds(chunks, self.pipeline, *shape, size), False

    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        if self._kept is not None:
            return function(self._kept)
        return self.chunks.reduce(
            partial(_on_rows, self.pipeline, function), merge, "Reading again"
        )

    def without_folds(self) -> Source:
        bare, make_rows = copy(self), self.pipeline.make_rows
        make_rows = replace(make_rows, folding=Folding(self.folding.layout))
        bare.pipeline = replace(self.pipeline, make_rows=make_rows)
        return bare

    def thinned(self, max_rows: int) -> Source:
        if self.n_rows <= max_rows:
            return self
        if max_rows not in self._samples:
            thin = copy(self)
            thin.chunks, held = self._spread_chunks(max_rows)
            thin.n_rows, thin._whole, thin._by_fold = min(max_rows, held), None, None
            thin.pipeline = replace(self.pipeline, share=self.pipeline.share * max_rows / held)
            thin._kept, thin._samples = None, {}
            if thin.chunks.local:
                found = thin.chunks.collect(thin.pipeline)
                thin._kept = Rows.join([rows for rows in found if rows is not None])
            self._samples[max_rows] = thin
        return self._samples[max_rows]

    def _spread_chunks(self, max_rows: int) -> tuple[Shards[Chunk], int]:
        """A few evenly spaced chunks if they stand for the whole, else all; and their rows."""
        n_chunks = len(self.chunks)
        n_taken = max(_SAMPLED_CHUNKS, -(-max_rows * n_chunks // self.n_rows))
        if 2 * n_taken < n_chunks:
            few = self.chunks.take([i * n_chunks // n_taken for i in range(n_taken)])
            sizes: Ints = few.reduce(partial(_task_sizes, self.pipeline), add_terms, "Sampling")
            # Chunks may be empty, and a table sorted by task has few tasks in each.
            if sizes.sum() >= max_rows / 2 and np.count_nonzero(sizes) >= 0.9 * len(sizes):
                return few, int(sizes.sum())
        return self.chunks, self.n_rows


def _layout_with_classes(chunks: Shards[Chunk], roles: Roles) -> Layout:
    layout = _from_first(chunks, partial(_layout, roles))
    classes = chunks.reduce(partial(_classes, layout), merge_classes, "Finding the classes")
    return with_classes(layout, classes)


def _layout(roles: Roles, chunk: Chunk) -> Layout | None:
    return infer_layout(chunk.columns, chunk.y, roles) if len(chunk.columns) else None


def _classes(layout: Layout, chunk: Chunk) -> Labels | None:
    return find_classes(layout, *chunk) if len(chunk.columns) else None


def _fringes(layout: Layout, chunk: Chunk) -> Fringes | None:
    return Fringes.of(layout, *chunk) if len(chunk.columns) else None


def _from_first(chunks: Shards[Chunk], make: Callable[[Chunk], R | None]) -> R:
    """The columns' kinds are read from the first chunk that has rows."""
    for position in range(len(chunks)):
        for found in filter(None, chunks.take([position]).collect(make)):
            return found
    raise TandemfitError("There is nothing to fit: the data has no rows.")


def _rules(
    layout: Layout | None, roles: Roles, n_folds: int, seed: int, chunk: Chunk
) -> digest.DigestRules | None:
    if not len(chunk.columns):
        return None
    layout = layout or infer_layout(chunk.columns, chunk.y, roles)
    return digest.DigestRules.of(
        layout, roles, make_batch(layout, *chunk, roles.missing), n_folds, seed
    )


def _on_batch(rules: digest.DigestRules, function: Callable[[Batch], R], chunk: Chunk) -> R:
    return function(make_batch(rules.layout, *chunk, rules.missing))


def _digest(rules: digest.DigestRules, chunk: Chunk) -> digest.Digest:
    return _on_batch(rules, partial(digest.digest, rules), chunk)


def _task_sizes(pipeline: Pipeline, chunk: Chunk) -> Ints:
    schema = pipeline.make_rows.schema
    task = schema.task_codes(pipeline.batch(chunk).columns)
    return np.bincount(task, minlength=schema.n_tasks)


def _on_rows(pipeline: Pipeline, function: Callable[[Rows], R], chunk: Chunk) -> R | None:
    rows = pipeline(chunk)
    return None if rows is None else function(rows)
