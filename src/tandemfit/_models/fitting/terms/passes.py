"""The passes over rows that a fit with terms makes. All that they send can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import RowSource, split_folds, summarize_folds
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._families.family import offset_of
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design, reduce_rows


def times_task_weight(weight: Floats, rows: Rows) -> Rows:
    return rows if (weight == 1).all() else replace(rows, weight=rows.trust * weight[rows.task])


@dataclass(frozen=True)
class Offsets:
    """The closed-form terms of several fits side by side: c columns, for splits and predictors."""

    basis: Basis | None = None
    coef: Floats | None = None
    """(m, c)"""
    bends: Floats | None = None
    """(T, o, c)"""
    intercepts: Intercepts | None = None
    centre: Floats | float = 0.0
    """(c,) a constant more."""

    @classmethod
    def of(cls, intercepts: Intercepts | None, curves: Curves | None) -> "Offsets":
        if curves is None:
            return cls(intercepts=intercepts)
        return cls(curves.basis, curves.coef, curves.task_coef, intercepts)

    def __call__(self, rows: Rows) -> Floats:
        """(n, c)"""
        total = np.zeros((len(rows), 1)) + self.centre
        if self.intercepts is not None:
            total = total + self.intercepts.predict(rows.level)
        if self.basis is not None and self.coef is not None:
            shared, columns = self.basis.times(rows.x, self.coef)
            total = total + shared
            if self.bends is not None:
                bends = np.pad(self.bends, [(0, 0), (1, 0), (0, 0)])
                total += linear_prediction(columns, rows.task, bends)
        return total

    def added_to(self, rows: Rows) -> Rows:
        """The rows with the terms in their offset."""
        return replace(rows, offset=offset_of(rows) + self(rows))

    def left_of(self, rows: Rows) -> Rows:
        return less_offset(self.added_to(rows))


def less_offset(rows: Rows) -> Rows:
    """With a column of y for each of the offset's, less that."""
    offset = offset_of(rows)
    y = np.tile(rows.y, -(-offset.shape[1] // rows.y.shape[1])) - offset
    return replace(rows, y=y, offset=None)


def fold_statistics(source: RowSource, n_tasks: int, n_folds: int) -> list[Statistics]:
    """Each fold's, under the rows' robust weights."""
    stacked = source.reduce(partial(_summarize, n_tasks, n_folds), merge)
    return split_folds(stacked, n_tasks, n_folds)


def _summarize(n_tasks: int, n_folds: int, rows: Rows) -> Statistics:
    rows = rows if n_folds else replace(rows, fold=None)
    return summarize_folds(rows, n_tasks, n_folds, rows.weight)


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
    def of(cls, rows: Rows) -> "Cells":
        """Of what their offsets leave."""
        assert rows.fold is not None and rows.level is not None
        y, weight = less_offset(rows).y, rows.repeats * rows.trust
        weighted = weight[:, None] * y
        sums = np.column_stack([rows.repeats, weight, weighted, weighted * y])
        return cls.merge([cls(np.column_stack([rows.fold, rows.task, rows.level]), sums)])

    def means(self) -> tuple[Rows, Floats]:
        """A row for each, and the squares (C, c) about it."""
        (count, weight), (fold, task) = self.sums.T[:2], self.keys.T[:2]
        totals, squares = np.split(self.sums[:, 2:], 2, axis=1)
        y = totals / (weight[:, None] + 1e-300)
        rows = Rows(y[:, :0], y, task, count, fold, level=self.keys[:, 2:], weight=weight / count)
        return rows, np.maximum(squares - totals * y, 0)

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
        return int(8 * len(self.y) * self.design.width + self.within.nbytes)


def _with_rows(design: Design, lines: Floats, curves: Floats, task: Ints) -> Design:
    return replace(
        design, lines=lines, curves=curves, task=task, level=np.zeros((len(task), 0), np.intp)
    )


def compress(source: RowSource, build: Callable[[Rows], Design], step: int) -> list[Compressed]:
    """For each target. The curves are built ``step`` rows at a time."""
    return source.reduce(partial(_compress, build, step), _merge_by_target)


def _compress(build: Callable[[Rows], Design], step: int, rows: Rows) -> list[Compressed]:
    weight, y, found = rows.trust * rows.repeats, rows.y, []
    for start in range(0, max(len(rows), 1), step):
        span = slice(start, start + step)
        design = build(rows.take(span))
        found.append([Compressed.of(design, own, weight[span]) for own in y[span].T])
        found = [_merge_by_target(found)]
    return found[0]


def _merge_by_target(parts: list[list[Compressed]]) -> list[Compressed]:
    return parts[0] if len(parts) == 1 else [*map(Compressed.merge, zip(*parts, strict=True))]
