"""The passes over rows that a fit with terms makes. All that they send can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.passes import (
    Mapped,
    RowSource,
    even_spread,
    split_folds,
    summarize_folds,
)
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._models.fitted.terms import Intercepts, Terms
from tandemfit._models.fitting.term_design import counts_of
from tandemfit._robust.judging import RowJudge
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design, reduce_rows

Weigh = Callable[[Rows], Floats]
"""Gives (n,) each row's robust weight."""


@dataclass(frozen=True)
class RobustWeights:
    """Rows' weights, as a function that can be sent to them."""

    judge: RowJudge | None
    n_features: int
    """Of the features, the judge saw only the first so many."""
    by_task: Floats | None = None
    far_levels: tuple[Bools, ...] = ()
    """For each grouping, the levels whose rows keep their weight; and last, no level."""

    def __call__(self, rows: Rows) -> Floats:
        weight: Floats = np.ones(len(rows))
        if self.judge is not None and len(rows):
            weight = self.judge.weigh(first_features(self.n_features, rows))[-1].weight
        for far, code in zip(
            self.far_levels, () if rows.level is None else rows.level.T, strict=False
        ):
            weight = np.where(far[code], 1, weight)
        return weight if self.by_task is None else weight * self.by_task[rows.task]


def first_features(n_features: int, rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :n_features])


def gather(source: RowSource, share: float = 1.0) -> Rows:
    """A ``share`` of the rows, from every batch, in one place."""
    batches = source.reduce(partial(_some, share), _chained)
    return batches[0] if len(batches) == 1 else Rows.join(batches)


def _some(share: float, rows: Rows) -> list[Rows]:
    return [rows if share >= 1 else rows.take(even_spread(len(rows)) < share)]


def _chained(lists: list[list[Rows]]) -> list[Rows]:
    return list(chain(*lists))


@dataclass(frozen=True)
class Offsets:
    """The closed-form terms of several fits side by side: c columns, for splits and targets."""

    basis: Basis | None = None
    coef: Floats | None = None
    """(m, c)"""
    own: Floats | None = None
    """(T, o, c)"""
    intercepts: Intercepts | None = None
    centre: Floats | float = 0.0
    """(c,) a constant more."""

    def __call__(self, rows: Rows) -> Floats:
        """(n, c)"""
        total = np.zeros((len(rows), 1)) + self.centre
        if self.intercepts is not None:
            total = total + self.intercepts.predict(rows.level)
        if self.basis is not None and self.coef is not None and self.own is not None:
            shared, columns = self.basis.times(rows.x, self.coef)
            own = np.pad(self.own, [(0, 0), (1, 0), (0, 0)])
            total = total + shared + linear_prediction(columns, rows.task, own)
        return total

    def left_of(self, rows: Rows) -> Rows:
        """The rows with a column of y for each of the c, less its terms."""
        terms = self(rows)
        return replace(rows, y=np.tile(rows.y, -(-terms.shape[1] // rows.y.shape[1])) - terms)


def fold_statistics(
    source: RowSource, weigh: Weigh, offsets: Offsets, n_tasks: int, n_folds: int
) -> list[Statistics]:
    """Each fold's statistics of what the ``offsets`` leave."""
    stacked = source.reduce(partial(_summarize, weigh, offsets, n_tasks, n_folds), merge)
    return split_folds(stacked, n_tasks, n_folds)


def _summarize(
    weigh: Weigh, offsets: Offsets, n_tasks: int, n_folds: int, rows: Rows
) -> Statistics:
    weight, left = weigh(rows), offsets.left_of(rows)
    left = left if n_folds else replace(left, fold=None)
    return summarize_folds(left, n_tasks, n_folds, None if (weight == 1).all() else weight)


def with_targets(statistics: Statistics, targets: slice) -> Statistics:
    """The same, with only some of their targets."""
    d = statistics.n_features
    columns = np.append(np.arange(d), d + np.arange(targets.start, targets.stop))
    return replace(
        statistics,
        mean=statistics.mean.take(columns, axis=1),
        products=statistics.products.take(columns, axis=2),
        squares=statistics.squares[:, targets].copy(),
        values=statistics.values.take(columns, axis=1),
    )


@dataclass(frozen=True)
class Cells:
    """Rows that agree in fold, task and levels, taken together: all that intercepts need."""

    keys: Ints
    """(C, 2 + G) the fold, the task and the levels."""
    sums: Floats
    """(C, 2 + 2c) the count, the weight, and the weighted sums of y and of y²."""

    @classmethod
    def of(cls, rows: Rows, weight: Floats) -> "Cells":
        assert rows.fold is not None and rows.level is not None
        weighted = weight[:, None] * rows.y
        sums = np.column_stack([counts_of(rows), weight, weighted, weighted * rows.y])
        return cls.merge([cls(np.column_stack([rows.fold, rows.task, rows.level]), sums)])

    @classmethod
    def merge(cls, parts: Sequence["Cells"]) -> "Cells":
        keys = np.concatenate([part.keys for part in parts])
        code, first = np.zeros(len(keys), np.int64), np.zeros(0, np.intp)
        for column in keys.T + 1:
            size = int(column.max(initial=0)) + 1
            if int(code.max(initial=0)) >= 2**62 // size:
                code = np.unique(code, return_inverse=True)[1]
            code = code * size + column
        _, first, code = np.unique(code, return_index=True, return_inverse=True)
        return cls(keys[first], sum_by(code, np.concatenate([p.sums for p in parts]), len(first)))

    def __sizeof__(self) -> int:
        return int(self.keys.nbytes + self.sums.nbytes)


def cells(source: RowSource, weigh: Weigh, offsets: Offsets, lines: Floats) -> Cells:
    """Of what the ``offsets`` and the tasks' ``lines`` (T, 1 + d, c) leave."""
    return source.reduce(partial(_cells, weigh, offsets, lines), Cells.merge)


def _cells(weigh: Weigh, offsets: Offsets, lines: Floats, rows: Rows) -> Cells:
    y = np.tile(rows.y, lines.shape[2] // rows.y.shape[1]) - offsets(rows)
    left = replace(rows, y=y - linear_prediction(rows.x, rows.task, lines))
    return Cells.of(left, weigh(rows) * counts_of(rows))


@dataclass(frozen=True)
class Compressed:
    """A few pseudo-rows a task, and the cross-products that those lack, for one target."""

    design: Design
    y: Floats
    within: Floats

    @classmethod
    def of(
        cls, design: Design, y: Floats, weight: Floats, within: Floats | float = 0.0
    ) -> "Compressed":
        if not len(y):
            return cls(design, y, within + np.zeros((design.width + 1,) * 2))
        reduced, size = reduce_rows(design, y, weight, with_basis=False), design.lines.shape[1]
        task = np.concatenate(
            [np.repeat(s.tasks, s.of(reduced.pseudo).shape[1]) for s in reduced.stacks]
        )
        real = reduced.pseudo.any(axis=1)
        table, task = reduced.pseudo[real], task[real]
        return cls(
            _with_rows(design, table[:, :size], table[:, size:-1], task),
            table[:, -1],
            reduced.within + within,
        )

    @classmethod
    def merge(cls, parts: Sequence["Compressed"]) -> "Compressed":
        each = ((p.design.lines, p.design.curves, p.design.task, p.y) for p in parts)
        *columns, y = map(np.concatenate, zip(*each, strict=True))
        within = sum(part.within for part in parts)
        return cls.of(_with_rows(parts[0].design, *columns), y, np.ones(len(y)), within)

    def __sizeof__(self) -> int:
        return int(self.design.lines.nbytes + self.design.curves.nbytes + self.within.nbytes)


def _with_rows(design: Design, lines: Floats, curves: Floats, task: Ints) -> Design:
    return replace(
        design, lines=lines, curves=curves, task=task, level=np.zeros((len(task), 0), np.intp)
    )


def compress(
    source: RowSource, weigh: Weigh, offsets: Offsets, build: Callable[[Rows], Design], step: int
) -> list[Compressed]:
    """For each target, what the ``offsets`` leave. The curves are built ``step`` rows at a time."""
    return source.reduce(partial(_compress, weigh, offsets, build, step), _merge_by_target)


def _compress(
    weigh: Weigh, offsets: Offsets, build: Callable[[Rows], Design], step: int, rows: Rows
) -> list[Compressed]:
    weight, y, found = weigh(rows) * counts_of(rows), offsets.left_of(rows).y, []
    for start in range(0, max(len(rows), 1), step):
        span = slice(start, start + step)
        design = build(rows.take(span))
        found.append([Compressed.of(design, own, weight[span]) for own in y[span].T])
        found = [_merge_by_target(found)]
    return found[0]


def _merge_by_target(parts: list[list[Compressed]]) -> list[Compressed]:
    return parts[0] if len(parts) == 1 else [*map(Compressed.merge, zip(*parts, strict=True))]


def less_terms(source: RowSource, terms: Terms, group: int) -> RowSource:
    """A group's rows, with what the closed-form ``terms`` leave of their targets."""
    offsets = Offsets(intercepts=terms.intercepts)
    if terms.curves:
        curves = terms.curves[group]
        offsets = replace(offsets, basis=curves.basis, coef=curves.coef, own=curves.own)
    return Mapped(source, offsets.left_of) if terms else source
