"""Rows that are all in memory. The table is never copied whole unless it is small."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from tandemfit._columns.batch import find_classes, make_batch, target_values
from tandemfit._columns.choices import feature_sums, usable_layout
from tandemfit._columns.coded_holes import Fringes, with_codes
from tandemfit._columns.layout import infer_layout
from tandemfit._columns.outcomes import with_classes
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import survey
from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.folds import deal_folds, project, ties_are_by_chance
from tandemfit._engine.ordering import by_frequency, feature_keys, fingerprints
from tandemfit._engine.passes import add_terms, even_spread, join_terms
from tandemfit._engine.rows import Rows
from tandemfit._sources.folding import Folding, choose_folding, listed_folds, lists_rows
from tandemfit._sources.shards import Merge, R, merge_in_turn
from tandemfit._sources.source import Source, training_layout
from tandemfit._sources.weight_unit import WeightSample, needs_unit

BATCH_BYTES = 100_000_000


class MemorySource(Source):
    """One kept batch if the table is small or can be viewed; else batches encoded on each pass."""

    in_memory = True

    def __init__(
        self,
        table: Any,
        y: Any,
        sample_weight: Any,
        roles: Roles,
        *,
        n_folds: int,
        seed: int,
        schema: Schema | None = None,
    ) -> None:
        columns = as_columns(table)
        if schema is None:
            layout = infer_layout(columns, y, roles)
            if layout.family.takes_labels:
                classes = find_classes(layout, columns, y, sample_weight)
                layout = with_classes(layout, classes)
            if layout.time and not layout.cluster:
                # Passes are cheap here, so coef_table can offer errors clustered by time.
                layout = replace(layout, cluster=(layout.time,))
        else:
            layout = training_layout(schema, folds=n_folds > 0)
        if roles.reads_holes:
            found = Fringes.of(layout, columns, y, sample_weight)
            layout = with_codes(layout, found.after(schema.ranges) if schema else found)
        self._batch = make_batch(layout, columns, y, sample_weight, roles.missing)
        surveyed = survey(layout, self._batch)
        if self._batch.count is not None and needs_unit(layout, surveyed, fitted=bool(schema)):
            used = usable_layout(layout, surveyed, roles.missing)
            unit = WeightSample.of(used, self._batch).unit(layout)
            layout, surveyed = replace(layout, weight_unit=unit), surveyed.reweighted(1 / unit)
            self._batch = replace(self._batch, count=self._batch.count / unit)
        self._learn(layout, roles, surveyed, schema)
        if self.schema.roles.missing == "impute":
            self._learn_means(feature_sums(self.schema, self._batch), schema)

        self._fold: Ints | None = None
        if n_folds and lists_rows(roles.cv):
            task = self.schema.task_codes(layout.align(columns))
            fold, n_folds = listed_folds(roles.cv, table, target_values(layout, columns, y), task)
            self._fold = fold[np.asarray(self._batch.columns.rows)]
            self.folding = Folding(layout, n_folds, "a row like those that cv holds out")
        else:
            self.folding = choose_folding(layout, roles, self.survey, n_folds, seed)
        # With every row at hand, dealing beats hashing: it balances each task's folds.
        deal = self.folding.seed is not None
        self.folding = replace(self.folding, seed=None)

        self._make_rows = self._row_maker()
        self._step = max(BATCH_BYTES // (8 * max(self.schema.n_features, 1)), 1)
        viewable = self.schema.encoder.view(self._batch.columns) is not None
        whole = self.n_rows <= self._step or (viewable and not self._make_rows.has_holes)
        self._kept = self._make_rows(self._batch) if whole else None
        self._fingerprints: Floats | None = None
        if deal:
            self._deal(seed)

    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        return merge_in_turn(map(function, self.batches()), merge)

    def thinned(self, max_rows: int) -> Source:
        if self.n_rows <= max_rows:
            return self
        # The far digits of a fingerprint pick the same rows whatever their order.
        known = self._fingerprints
        spread = even_spread(self.n_rows) if known is None else known * 1009 % 1
        keep = np.flatnonzero(spread <= np.partition(spread, max_rows - 1)[max_rows - 1])
        thin = copy(self)
        thin._batch, thin.n_rows = self._batch.take(keep), len(keep)
        thin._fold = None if self._fold is None else self._fold[keep]
        thin._fingerprints = thin._whole = thin._by_fold = None
        if self._kept is not None:
            thin._kept = self._kept.take(keep)
        elif thin.n_rows <= self._step:
            thin._kept = self._make_rows(thin._batch)
        return thin

    def batches(self) -> Iterator[Rows]:
        """The rows that count, in their given order."""
        if self._kept is not None:
            yield self._kept if self._fold is None else replace(self._kept, fold=self._fold)
            return
        for start in range(0, self.n_rows, self._step):
            yield self._encode(slice(start, start + self._step))

    def _encode(self, span: slice) -> Rows:
        rows = self._make_rows(self._batch.take(span))
        return rows if self._fold is None else replace(rows, fold=self._fold[span])

    def _deal(self, seed: int) -> None:
        d, count, copies = self.schema.n_features, self._batch.count, True
        bounds, y = np.hstack([self.schema.bounds, self.survey.target_range]), self._batch.y
        ranks: Floats = np.zeros((0, 1))
        if self.schema.family.takes_labels:
            y = by_frequency(y, count)
            ranks = y[np.unique(self._batch.y, return_index=True)[1]]

        def targets(rows: Rows) -> Floats:
            return ranks[rows.y[:, 0].astype(np.intp)] if len(ranks) else rows.y

        keys = self.reduce(lambda r: feature_keys(r.x, targets(r), r.repeats, bounds), add_terms)
        order = np.argsort(keys, kind="stable")
        whole, task = self.reduce(
            lambda r: (fingerprints(r.x, targets(r), bounds, order, seed), r.task), join_terms
        )
        counted = count is not None and count.max() > 1 and not (count % 1).any()
        if counted or not np.diff(np.sort(whole)).all():
            (x,) = self.reduce(
                lambda r: (fingerprints(r.x, r.y[:, :0], bounds[:, :d], order, seed),), join_terms
            )
            x, y = (project(key, len(task), seed) for key in ([x, task], y.T))
            copies = not ties_are_by_chance(x, y, count)
        self._fingerprints = whole if copies else None
        if copies or not counted:
            self._fold = deal_folds(whole, task, self.n_folds, seed, copies=copies)
            return
        # Each repeat is an observation of its own, so a row is divided among the folds.
        order, chances = np.argsort(whole), np.full(self.n_folds, 1 / self.n_folds)
        repeats = np.asarray(count)[order].astype(np.int64)
        shares = np.random.default_rng(seed).multinomial(repeats, chances)[np.argsort(order)]
        row, self._fold = np.nonzero(shares)
        self._batch = replace(self._batch.take(row), count=shares[row, self._fold].astype(float))
        self.n_rows = len(row)
        self._kept = None if self._kept is None else self._make_rows(self._batch)
