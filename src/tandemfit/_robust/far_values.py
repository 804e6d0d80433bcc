"""Features and targets far beyond their column's tail, such as typing errors and codes.

Such a row draws the fit to itself, and so hides its own residual, or makes its whole task look
noisy. It is left out of the first fit, and comes back if that fit predicts it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import RowSource, even_spread, join_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._robust.fences import by_chance, fences, middle

FAR_SAMPLE_ROWS = 4096
_GAP = 3.0
"""A far value lies at least this many times as far from the median as any that belongs."""


@dataclass(frozen=True)
class FarValues:
    """Among the features and then the targets, the k columns that reach beyond their fences."""

    columns: Ints
    centre: Floats
    """(k,) medians."""
    limits: Floats
    """(2, k) the distances below and above them."""
    task_mean: Floats
    """(T, k); of a feature, the centre for a task too small to have a place of its own."""

    @classmethod
    def of(
        cls, sample: RowSource, bounds: Floats, statistics: Statistics, n_rows: int
    ) -> "FarValues":
        """``bounds`` (2, d + q) are the columns' smallest and largest values."""
        columns, centre, limits = far_columns(sample, bounds, n_rows)
        placed = (statistics.count[:, None] > 2) | (columns >= statistics.n_features)
        return cls(columns, centre, limits, np.where(placed, statistics.mean[:, columns], centre))

    def excess(self, rows: Rows) -> list[Floats]:
        """(n, k) distances over the limits, 0 where most of a task lies out there; split into the
        features' and the targets'."""
        first = int(np.searchsorted(self.columns, d := rows.x.shape[1]))
        values = np.hstack([rows.x[:, self.columns[:first]], rows.y[:, self.columns[first:] - d]])
        gaps, mean = values - self.centre, self.task_mean[rows.task]
        apart = np.abs(values - mean) > np.abs(mean - self.centre)
        return np.hsplit(np.maximum(-gaps / self.limits[0], gaps / self.limits[1]) * apart, [first])


def far_columns(sample: RowSource, bounds: Floats, n_rows: int) -> tuple[Ints, Floats, Floats]:
    """The first three fields of ``FarValues``."""
    x, count = sample.reduce(partial(_some, -(-sample.n_rows // FAR_SAMPLE_ROWS)), join_terms)
    if not len(x):
        x, count = bounds.mean(axis=0, keepdims=True), np.ones(1)
    # A label or a flag has no tail, and a text feature may have brought a thousand.
    between = ((x > bounds[0]) & (x < bounds[1])).any(axis=0)
    spread = np.flatnonzero(between & ((bounds[0] != 0) | (bounds[1] != 1)))
    x = x[:, spread]
    centre = middle(x, count)
    gaps, reach = x - centre, np.abs(bounds[:, spread] - centre)
    # Rows on the median say nothing of the tail, and most of a rare amount's are. Nor do the
    # holes in it, which were filled with its mean.
    moved = count[:, None] * (gaps != 0)
    for j in np.flatnonzero(2 * moved.sum(axis=0) < count.sum()):
        moved[:, j] *= np.abs(gaps[:, j]) > 2 * np.average(np.abs(gaps[:, j]), weights=count)
    # No fence is nearer than this, which spares most columns the search.
    near = (moved * (_GAP * np.abs(gaps) < reach.max(axis=0))).sum(axis=0)
    columns = np.flatnonzero(near > 0.8 * moved.sum(axis=0))
    limits = np.array([_past_the_tail(gaps[:, j], moved[:, j]) for j in columns]).reshape(-1, 2).T
    beyond = (reach[:, columns] > limits * by_chance(n_rows * bounds.shape[1])).any(axis=0)
    return spread[columns[beyond]], centre[columns[beyond]], limits[:, beyond]


def _past_the_tail(gaps: Floats, count: Floats) -> Floats:
    """(2,) the fences, moved out to the first wide gap: lot areas thin out, and a typo is alone."""
    limits = fences(gaps, count)
    for side, sizes in enumerate((-gaps, gaps)):
        for size in np.unique(sizes[_GAP * sizes > limits[side]]):
            if size <= limits[side]:
                limits[side] = _GAP * size
    return limits


def _some(step: int, rows: Rows) -> tuple[Floats, Floats]:
    rows = rows.take(slice(None) if step == 1 else even_spread(len(rows)) < 1 / step)
    return np.hstack([rows.x, rows.y]), rows.repeats
