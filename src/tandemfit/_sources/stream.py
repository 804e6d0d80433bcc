"""Rows that are read again on every pass, chunk by chunk, here or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._columns.batch import Batch, make_batch
from tandemfit._columns.choices import add_sums, feature_sums
from tandemfit._columns.layout import Layout, infer_layout
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Ints
from tandemfit._engine.passes import add_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError, notify
from tandemfit._sources.digest import (
    Digest,
    DigestRules,
    DigestSource,
    digest,
    merge_digests,
    statistics_bytes,
)
from tandemfit._sources.folding import choose_folding, lists_rows
from tandemfit._sources.source import Merge, R, RowMaker, Source, even_spread, training_layout
from tandemfit._text import format_bytes

# A sample of the rows comes from this many chunks, evenly spaced, or from more if they are small.
_SAMPLED_CHUNKS = 4


class Chunk(NamedTuple):
    """Some rows, as they would be passed to ``fit``."""

    columns: Columns
    y: Any
    sample_weight: Any = None


class Chunks(ABC):
    """The pieces of a table, and the means to run a function on each."""

    @property
    @abstractmethod
    def max_bytes(self) -> float:
        """The largest statistics that should be merged in one place."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, positions: list[int]) -> "Chunks": ...

    @abstractmethod
    def reduce(self, function: Callable[[Chunk], R], merge: Merge[R], doing: str) -> R:
        """Map and merge, in order. ``doing`` labels the progress."""

    def sample(self, function: Callable[[Chunk], Rows | None]) -> Rows | None:
        """The function's results joined, if they may be kept in this process."""
        return None

    def shard(self, source: "StreamSource", size: float) -> list[Statistics]:
        """The folds' statistics, of about ``size`` bytes, which is over ``max_bytes``."""
        raise NotImplementedError


class InFiles(ABC):
    """A table on disk. The readers are behind this class so that fits in memory import none."""

    @property
    @abstractmethod
    def fits_in_memory(self) -> bool: ...

    @abstractmethod
    def read(self) -> Columns:
        """All the rows."""

    @abstractmethod
    def chunks(self, y: Any, roles: Roles) -> Chunks:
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


class StreamSource(DigestSource):
    """One pass gives the schema and, as a rule, the statistics too."""

    has_rows = True

    def __init__(
        self, chunks: Chunks, roles: Roles, *, n_folds: int, seed: int, schema: Schema | None = None
    ) -> None:
        if n_folds and lists_rows(roles.cv):
            raise TandemfitError(
                "For data in chunks, cv must be a number of folds or the name of a column of fold "
                "labels: a splitter or an array needs all the rows in one place."
            )
        self.chunks = chunks
        known = None if schema is None else training_layout(schema, folds=n_folds > 0)
        recipe = _first_recipe(chunks, partial(_recipe, known, roles, n_folds, seed))
        layout = recipe.layout
        # Frozen features and blocks of time are settled only after the survey.
        later = schema is not None or (n_folds and layout.time)
        recipe = replace(recipe, max_bytes=-1 if later else chunks.max_bytes)
        found = chunks.reduce(partial(_digest, recipe), merge_digests, "Reading the rows")

        self._learn(layout, roles, found.survey, schema)
        self.folding = choose_folding(layout, roles, found.survey, n_folds, seed)
        if found.statistics is not None:
            self._take_statistics(found)
        elif self.schema.roles.missing == "impute":
            sums = partial(_on_batch, recipe, partial(feature_sums, self.schema))
            self._learn_means(chunks.reduce(sums, add_sums, "Finding the tasks' means"), schema)
        self.pipeline = Pipeline(layout, roles.missing, self._row_maker())
        self._kept: Rows | None = None
        self._samples: dict[int, Source] = {}

        n_parts, q = self.schema.n_tasks * max(self.n_folds, 1), len(layout.targets)
        size = statistics_bytes(self.n_rows, n_parts, self.schema.n_features, q)
        if schema is None and found.statistics is None and size > chunks.max_bytes:
            notify(
                f"The tasks' statistics take about {format_bytes(size)}, so they stay on the "
                "workers. Single rows are then not judged: none is down-weighted, and intervals "
                "assume normal noise."
            )
            # Judging a row needs its task's factors beside it, which would mean moving them.
            self._by_fold, self.has_rows = chunks.shard(self, size), False

    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        if self._kept is not None:
            return function(self._kept)
        on_chunk = partial(_on_rows, self.pipeline, function)
        found: list[R] = self.chunks.reduce(on_chunk, partial(_merge_some, merge), "Reading again")
        return found[0]

    def thinned(self, max_rows: int) -> Source:
        if self.n_rows <= max_rows:
            return self
        if max_rows not in self._samples:
            thin = copy(self)
            thin.chunks, held = self._spread_chunks(max_rows)
            thin.n_rows, thin._whole, thin._by_fold = min(max_rows, held), None, None
            thin.pipeline = replace(self.pipeline, share=self.pipeline.share * max_rows / held)
            thin._kept, thin._samples = thin.chunks.sample(thin.pipeline), {}
            self._samples[max_rows] = thin
        return self._samples[max_rows]

    def _spread_chunks(self, max_rows: int) -> tuple[Chunks, int]:
        """A few evenly spaced chunks if they stand for the whole, else all; and their rows."""
        n_chunks = len(self.chunks)
        n_taken = max(_SAMPLED_CHUNKS, -(-max_rows * n_chunks // self.n_rows))
        if 2 * n_taken < n_chunks:
            few = self.chunks.take([i * n_chunks // n_taken for i in range(n_taken)])
            (sizes,) = few.reduce(partial(_task_sizes, self.pipeline), add_terms, "Sampling")
            # Chunks may be empty, and a table sorted by task has few tasks in each.
            if sizes.sum() >= max_rows / 2 and np.count_nonzero(sizes) >= 0.9 * len(sizes):
                return few, int(sizes.sum())
        return self.chunks, self.n_rows


def _first_recipe(chunks: Chunks, make: Callable[[Chunk], list[DigestRules]]) -> DigestRules:
    """The columns' kinds are read from the first chunk that has rows."""
    for position in range(len(chunks)):
        if found := chunks.take([position]).reduce(make, _first, "Reading the first rows"):
            return found[0]
    raise TandemfitError("There is nothing to fit: the data has no rows.")


def _first(results: list[R]) -> R:
    return results[0]


def _recipe(
    layout: Layout | None, roles: Roles, n_folds: int, seed: int, chunk: Chunk
) -> list[DigestRules]:
    if not len(chunk.columns):
        return []
    layout = layout or infer_layout(chunk.columns, chunk.y, roles)
    return [DigestRules.of(layout, roles, make_batch(layout, *chunk, roles.missing), n_folds, seed)]


def _on_batch(recipe: DigestRules, function: Callable[[Batch], R], chunk: Chunk) -> R:
    return function(make_batch(recipe.layout, *chunk, recipe.missing))


def _digest(recipe: DigestRules, chunk: Chunk) -> Digest:
    return _on_batch(recipe, partial(digest, recipe), chunk)


def _task_sizes(pipeline: Pipeline, chunk: Chunk) -> tuple[Ints]:
    schema = pipeline.make_rows.schema
    task = schema.task_codes(pipeline.batch(chunk).columns)
    return (np.bincount(task, minlength=schema.n_tasks),)


def _on_rows(pipeline: Pipeline, function: Callable[[Rows], R], chunk: Chunk) -> list[R]:
    """A list of one result, or of none for a chunk without rows."""
    rows = pipeline(chunk)
    return [] if rows is None else [function(rows)]


def _merge_some(merge: Merge[R], parts: list[list[R]]) -> list[R]:
    results = [result for part in parts for result in part]
    return [merge(results)] if len(results) > 1 else results
