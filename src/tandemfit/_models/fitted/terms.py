"""What a model adds to its tasks' lines, on the scale of its link: intercepts, curves and trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tandemfit._columns.schema import Encoded
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._terms.basis import Basis
from tandemfit._terms.forest import Trees


@dataclass(frozen=True)
class Intercepts:
    """The L levels of G groupings, one grouping after another."""

    sizes: Ints
    """(G,)"""
    effects: Floats
    """(L, q)"""
    deviations: Floats
    """(L, q) their posterior standard deviations."""
    rows: Floats
    """(L,)"""
    variances: Floats
    """(G, q) of a grouping's intercepts."""
    noise: Floats
    """(q,) the variance beside which those were learned."""

    @cached_property
    def spans(self) -> list[slice]:
        stops = np.cumsum(self.sizes).tolist()
        return [slice(stop - n, stop) for stop, n in zip(stops, self.sizes.tolist(), strict=True)]

    def of_rows(self, values: Floats, level: Ints | None) -> Iterator[Floats]:
        """For each grouping, the ``values`` (L, ...) of rows' levels (n, G); 0 if unseen."""
        assert level is not None
        for span, code in zip(self.spans, level.T, strict=True):
            found = values[span].take(code, axis=0)
            found[code < 0] = 0
            yield found

    def predict(self, level: Ints | None) -> Floats:
        """(n, q)"""
        return sum(self.of_rows(self.effects, level), np.zeros(1))

    def variance(self, level: Ints | None) -> Floats:
        """(n, q) what not knowing its levels adds to the variance of a row's error.

        Most of a level's own deviation may be shared with its tasks or the overall intercept, and
        cancels in their sum. So this is the variance that is left when those are known.
        """
        total = np.zeros(1)
        for prior, rows in zip(self.variances, self.of_rows(self.rows, level), strict=True):
            total = total + prior * self.noise / (self.noise + rows[:, None] * prior + 1e-300)
        return total


@dataclass(frozen=True)
class Curves:
    """Those of one ``share_within`` group, with T tasks numbered from 0."""

    basis: Basis
    coef: Floats
    """(m, q)"""
    task_coef: Floats
    """(T, o, q) each task's coefficients on the basis's own columns."""
    task_variance: Floats
    """(o, q) their prior variances."""
    new_task_variance: Floats
    """(q,) the variance that the curves add to the error on an unseen task."""
    profile: Floats
    """(knots, q) each feature's curve, centred on the training rows."""
    mean: Floats
    """(q,) what the curves and trees add to the average training row."""
    band: Floats
    """(knots, q) the standard deviation of that plus the feature's shared line."""
    line: Floats
    """(1 + d, q) the shared line beside which the curves were learned."""
    rows: Floats
    """(T,)"""
    trees: tuple[Trees | None, ...]
    """For each target."""
    trees_see_prediction: bool
    task_profile: Floats | None
    """(knots, o) what each of a task's ``task_coef`` adds to the ``profile``."""

    def closed(self, x: Floats, task: Ints) -> tuple[Floats, Floats]:
        """(n, q) the shared curves, and the task's own bend of them. A task of -1 is unseen."""
        shared, columns = self.basis.times(x, self.coef)
        bends = np.einsum("no,noq->nq", columns, self.task_coef.take(task, axis=0))
        return shared, bends * (task >= 0)[:, None]

    def imputation_variance(self, imputed: Bools) -> Floats:
        """(n, q) what the curves add to the cost of not knowing the ``imputed`` (n, d) features."""
        basis, added = self.basis, np.zeros((imputed.shape[1], self.coef.shape[1]))
        for position in basis.ramps:
            span, feature = basis.span(position), basis.features[position]
            share = np.gradient(basis.quantiles(position)) + 1e-300
            share /= share.sum()
            line = (basis.knots[span] - share @ basis.knots[span])[:, None] * self.line[1 + feature]
            added[feature] = share @ (np.square(line + self.profile[span]) - np.square(line))
        return imputed @ added.clip(0)

    def predict(
        self, x: Floats, task: Ints, before: Floats, levels: "Levels", factor: Floats
    ) -> Floats:
        """(n, q) for rows whose other terms sum to ``before``. ``factor`` (n,) is on the trees."""
        shared, bends = self.closed(x, task)
        result, sizes = shared + bends, [self.rows[task] * (task >= 0), *levels.rows]
        for j, trees in enumerate(self.trees):
            if trees is not None and factor.any():
                closed = before[:, j] + result[:, j]
                common = shared[:, j] + self.line[0, j] + x @ self.line[1:, j]
                known = [closed - common, *sizes, *[closed] * self.trees_see_prediction]
                features = tree_features(x, self.basis, [*known, *levels.effects[..., j]])
                result[:, j] += factor * trees.predict(features, closed)
        return result


class Levels(NamedTuple):
    """Those of n rows, in G groupings; 0 where one is unseen."""

    rows: Floats
    """(G, n) the training rows behind each."""
    effects: Floats
    """(G, n, q)"""

    @classmethod
    def of(cls, intercepts: Intercepts | None, level: Ints | None, n: int, q: int) -> "Levels":
        if intercepts is None:
            return cls(np.zeros((0, n)), np.zeros((0, n, q)))
        each = intercepts.rows, intercepts.effects
        return cls(*(np.array([*intercepts.of_rows(values, level)]) for values in each))

    def take(self, index: Ints | slice) -> "Levels":
        return Levels(self.rows[:, index], self.effects[:, index])


def tree_features(x: Floats, basis: Basis, known: Sequence[Floats]) -> Floats:
    """(n, f) the curved features, and what is ``known`` (n,) of a row's task and levels.

    Where some features are to stay straight that is left out, for it would bend them.
    """
    return (
        x[:, basis.features] if len(basis.features) < x.shape[1] else np.column_stack([x, *known])
    )


@dataclass(frozen=True)
class Terms:
    intercepts: Intercepts | None = None
    curves: tuple[Curves, ...] = ()
    """For each ``share_within`` group, or none."""
    line_variance: Floats | None = None
    """(groups, 1 + d, q) what not knowing the terms adds to the variances of the coefficients."""
    row_variance: Floats | None = None
    """(q,) what not knowing them adds to a typical row's linear predictors, beyond the rest."""

    @classmethod
    def join(cls, groups: Sequence["Terms"]) -> "Terms":
        """Of all the groups, which have the same intercepts."""
        lines = [own.line_variance for own in groups if own.line_variance is not None]
        rows = [own.row_variance for own in groups if own.row_variance is not None]
        return cls(
            groups[0].intercepts,
            line_variance=np.concatenate(lines) if lines else None,
            row_variance=np.mean(rows, axis=0) if rows else None,
        )

    def __bool__(self) -> bool:
        return bool(self.intercepts or self.curves)

    def of_group(self, group: int) -> tuple[Intercepts | None, Curves | None]:
        return self.intercepts, self.curves[group] if self.curves else None

    def add(self, rows: Encoded, local: Ints, lines: Floats, tree_factor: Floats) -> Floats:
        """(n, q) the ``lines`` plus the terms. ``local`` (n,) numbers tasks within their groups."""
        levels = Levels.of(self.intercepts, rows.level, *lines.shape)
        total = lines + levels.effects.sum(axis=0)
        strangers = np.flatnonzero(rows.group < 0)
        for curves, index in self.by_group(rows):
            own = levels.take(index)
            total[index] += curves.predict(
                rows.x[index], local[index], total[index], own, tree_factor[index]
            )
            if len(strangers):
                total[strangers] += curves.closed(rows.x[strangers], local[strangers])[0] / len(
                    self.curves
                )
        return total

    def variance(self, rows: Encoded) -> Floats:
        """(n, q) what not knowing the terms adds to the variance of a row's error."""
        total = np.zeros((len(rows.x), 1)) + (0 if self.row_variance is None else self.row_variance)
        if self.intercepts is not None:
            total = total + self.intercepts.variance(rows.level)
        if self.curves:
            added = np.stack([curves.new_task_variance for curves in self.curves])
            total = (
                total
                + np.vstack([added, added.mean(axis=0)])[rows.group] * (rows.task < 0)[:, None]
            )
        if rows.imputed is not None:
            for curves, index in self.by_group(rows):
                total[index] += curves.imputation_variance(rows.imputed[index])
        return total

    def by_group(self, rows: Encoded) -> Iterator[tuple[Curves, Ints | slice]]:
        """Each group's curves, with its rows."""
        if len(self.curves) == 1 and not rows.group.any():
            yield self.curves[0], slice(None)
        elif self.curves:
            members = Segments.of(rows.group + 1, len(self.curves) + 1).members()
            yield from zip(self.curves, members[1:], strict=True)
