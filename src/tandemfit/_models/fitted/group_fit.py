"""The fit of one set of tasks that share: all of a model, or one ``share_within`` group."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.rows import Rows
from tandemfit._families.family import Family
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.summaries import Pilot
from tandemfit._uncertainty.assessment import Assessment


@dataclass(frozen=True)
class GroupFit:
    """T tasks, numbered from 0, and K linear predictors."""

    family: Family
    lines: tuple[Lines, ...]
    """Under squared loss one for all the targets, and otherwise one for each predictor."""
    outlier_rows: Floats
    """(T,) the rows that were down-weighted."""
    train: Floats
    """(T, K) mean losses on the training rows."""
    test: Floats
    """(T, K) the same, estimated for new rows."""
    method: str
    errors: Assessment
    notes: tuple[str, ...]
    shift: Floats | None = None
    """(K,) the part of the intercepts that is the mean of large values that recur."""
    least_variance: Floats | None = None
    """(K,) of a new row, where the group or its tasks are too small for leverage to show it."""
    pilot: Pilot | None = None
    """What a plan reads, once the statistics are gone."""
    weight_unit: float = 1.0
    """The repeats of a row that the fit counted as one observation."""

    def counted(self, rows: Rows) -> Rows:
        """With their repeats as the fit counts them."""
        unit = self.weight_unit
        return rows if unit == 1 else replace(rows, count=rows.repeats / unit)

    def bulk(self, mean: Floats, task: Ints) -> Floats:
        """(n, K) linear predictors without the ``shift``, which tasks from ``adapt`` never got."""
        if self.shift is None:
            return mean
        return mean - np.outer(np.append(self.first.original, True)[task], self.shift)

    @property
    def first(self) -> Lines:
        """All the ``lines`` count the rows and scale the features as this one does."""
        return self.lines[0]

    @property
    def count(self) -> Floats:
        """(T,) observations."""
        return self.first.statistics.count

    def side_by_side(self, value: Callable[[Lines], Floats]) -> Floats:
        """(..., K)"""
        if len(self.lines) == 1:
            return value(self.first)
        return np.concatenate([*map(value, self.lines)], axis=-1)

    @property
    def coef(self) -> Floats:
        """(T, 1 + d, K)"""
        return self.side_by_side(lambda lines: lines.coef)

    @property
    def population(self) -> Floats:
        """(1 + d, K)"""
        return self.side_by_side(lambda lines: lines.population)
