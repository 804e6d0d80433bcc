"""Whether weights count observations, or only say how much each row matters, as in a survey.

A weight of 1,500 claims 1,500 observations that agree exactly. A table of counts, such as hits out
of trials, can make that claim: it lists each outcome once for the same features, so its rows with
equal features agree *less* often than any two rows do. Rows that are single observations agree at
least as often. Their weights are divided by their mean, which is the unit found here. So are
small weights, such as shares that sum to 1, which would claim that most rows were never seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tandemfit._columns.batch import Batch
from tandemfit._columns.layout import Layout
from tandemfit._columns.survey import Survey
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.folds import hash_folds, merge_copies, project
from tandemfit._engine.rows import Rows
from tandemfit._errors import notify
from tandemfit._sources.folding import feature_values, label_values

_SMALL, _LARGE = 0.5, 5.0
"""A mean weight between these is always taken as it is."""
_MOST_COPIES = 50.0
"""Whole numbers with a smaller mean may well count copies of rows."""
_ROWS_TO_JUDGE = 30
_SAMPLE = 50_000
_KEYS = 2**31
_FEWEST_CELLS, _TABULATED = 5.0, 0.6
"""The shortfall in agreement must have room to show, and reach this share of a full table's."""
_UNEVEN = 3.0
_FEW_COPIES = 1.1
"""With no more repeats than this for each distinct row, a table is left as it is."""


@dataclass(frozen=True)
class WeightSample:
    """Rows by cell and outcome, where a cell is a task and a value of every feature. They merge."""

    totals: Floats
    """Of all rows: their number, their weight, and how many have a weight that is no whole number,
    a target that is none, and a product of the two that is none."""
    keys: Ints
    """(k,) increasing: a hash of the cell, then one of the outcome. Only the smallest are kept."""
    sums: Floats
    """(2, k) the number of rows with each key, and their weight."""

    @classmethod
    def of(cls, layout: Layout, batch: Batch) -> "WeightSample":
        n, y = len(batch), batch.y
        weights = np.ones(n) if batch.count is None else batch.count
        labels = (label_values(batch.columns, name) for name in (*layout.task, *layout.groupings))
        cell = hash_folds(chain(labels, feature_values(layout, batch)), n, _KEYS, 0)
        broken = [_n_fractional(v) for v in (weights[:, None], y, y * weights[:, None])]
        keys = cell * _KEYS + hash_folds(y.T, n, _KEYS, 0)
        own = cls(np.array([n, weights.sum(), *broken]), keys, np.stack([np.ones(n), weights]))
        return cls.merge([own])

    @classmethod
    def merge(cls, parts: Sequence["WeightSample"]) -> "WeightSample":
        keys, index = np.unique(np.concatenate([p.keys for p in parts]), return_inverse=True)
        sums: Floats = np.array(
            [np.bincount(index, own) for own in np.hstack([p.sums for p in parts])]
        )
        return cls(np.sum([p.totals for p in parts], axis=0), keys[:_SAMPLE], sums[:, :_SAMPLE])

    def unit(self, layout: Layout) -> float:
        """What to divide the weights by, with a notice if that is not 1."""
        n, total, fractional, rates, amounts = self.totals.tolist()
        if total < n * _SMALL:
            notify(
                f"The weights average {total / n:.2g}, so they cannot count repeats of their rows. "
                "They were scaled to average 1."
            )
            return float(total / n)
        if n < _ROWS_TO_JUDGE or total < n * (_LARGE if fractional else _MOST_COPIES):
            return 1.0
        if layout.family.takes_exposure and rates and not amounts:
            return 1.0  # counts over their exposures, which are the weights
        if self._is_table_of_counts(whole=not fractional):
            return 1.0
        notify(
            f"The weights average {total / n:,.0f}, but the rows look like single observations and "
            "not like a table of counts. So they were scaled to average 1, as a survey's are."
        )
        return float(total / n)

    def _is_table_of_counts(self, *, whole: bool) -> bool:
        cell, outcome = (np.unique(k, return_inverse=True)[1] for k in np.divmod(self.keys, _KEYS))
        rows, weight = self.sums
        in_cell, of_outcome = np.bincount(cell, rows), np.bincount(outcome, rows)
        chance = of_outcome @ (of_outcome - 1) / (rows.sum() * (rows.sum() - 1))
        expected = chance * in_cell * (in_cell - 1)
        # A cell of n rows that lists its outcomes equally often falls short by n (1 − chance).
        room = np.minimum(expected, in_cell * (1 - chance)).sum()
        if room >= _FEWEST_CELLS and expected.sum() - rows @ (rows - 1) > _TABULATED * room:
            return True
        # Rare hits are often not listed at all. They share their cells with far heavier misses.
        mass = np.bincount(outcome, weight)
        rare = outcome != mass.argmax()
        beside = np.bincount(cell, ~rare)[cell[rare]] > 0
        if not whole or rows[rare] @ beside <= rows[rare].sum() / 2:
            return False
        usual, others = (weight[own].sum() / rows[own].sum() for own in (~rare, rare))
        return bool(usual > _UNEVEN * others)


def needs_unit(layout: Layout, survey: Survey, *, fitted: bool = False) -> bool:
    """Whether the weights are far enough from 1 to be judged, and a model has not done so.

    Beside the rows of a ``fitted`` model, small weights have a meaning.
    """
    small = 0 < survey.mean_weight < _SMALL and not fitted
    return layout.weight_unit == 1 and (small or survey.mean_weight >= _LARGE)


def as_observations(rows: Rows, most: float = np.inf) -> Rows:
    """Each row once, with weights that average 1, unless equal rows are separate observations.

    A likelihood would take a row's copies for evidence that there is no noise, and a row that is
    held out would be predicted by them. With more distinct rows than ``most``, nothing changes.
    """
    distinct = len(np.unique(project([*rows.x.T, rows.task, *rows.y.T], len(rows), 0)))
    if distinct > most or rows.repeats.sum() <= _FEW_COPIES * distinct:
        return rows
    if (merged := merge_copies(rows)) is None:
        return rows
    return replace(merged, count=merged.repeats / merged.repeats.mean())


def _n_fractional(values: Floats) -> int:
    """Rows (n, k) with a value that is not a whole number, apart from rounding."""
    return int((np.abs(values - np.rint(values)) > 1e-6).any(axis=1).sum())
