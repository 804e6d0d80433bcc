"""Gross errors among the rows given to ``adapt``, which are too few to judge each other."""

from dataclasses import dataclass

import numpy as np

from tandemfit._columns.schema import Encoded
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.passes import SAMPLE_ROWS, gather
from tandemfit._engine.rows import Rows
from tandemfit._errors import notify
from tandemfit._models.fitted.model import FittedModel
from tandemfit._robust.recurring import Cut, recurring_side
from tandemfit._sources.changed import ChangedSource
from tandemfit._sources.source import Source
from tandemfit._text import counted

_LEVEL, _PREDICTED_ROWS = 99.9, 500
_WIDTHS, _BEYOND_TASK = 3.0, 10.0
"""An error lies so many of the expected ranges from their middle, and so many times as far as the
median of its task, which may be unlike all the others."""


def without_errors(model: FittedModel, source: Source) -> Source:
    """Without rows whose features lie far from the training rows', or targets from a new task's."""
    schema = source.schema
    if not source.has_rows or schema.n_groups > model.schema.n_groups:
        return source
    rows = gather(source.thinned(SAMPLE_ROWS))
    low, high = np.hstack([model.schema.bounds, _expected_range(model, source)])
    logged = np.append(np.zeros(schema.n_features, bool), schema.log_targets)
    fence = _Fence((low + high) / 2, np.full((schema.n_tasks, len(low)), np.inf), logged)
    gaps, reach = fence.gaps(rows), np.where(high > low, _WIDTHS * (high - low), np.inf)
    suspect = np.abs(gaps) > reach
    for task in np.unique(rows.task[suspect.any(axis=1)]):
        usual = np.quantile(np.abs(gaps[rows.task == task]), 0.5, axis=0, method="lower")
        fence.limits[task] = np.maximum(reach, _BEYOND_TASK * usual)
    d, cut = schema.n_features, ~fence.keeps(rows)
    found = Cut(gaps[cut, d:] * suspect[cut, d:], rows.y[cut], rows.repeats[cut])
    recur = recurring_side([found], rows.repeats.sum(), np.zeros(rows.y.shape[1])) != 0
    fence.limits[:, d:][:, recur] = np.inf
    fence.limits[np.bincount(rows.task, fence.keeps(rows), schema.n_tasks) == 0] = np.inf
    if (kept := fence.keeps(rows)).all():
        return source
    notify(
        f"Left out as errors: {counted(round(np.mean(~kept) * source.n_rows), 'row')} with a value "
        "far beyond the training rows' and those of its own task. To keep all rows, fit with "
        "robust=False (--no-robust in commands)."
    )
    return ChangedSource(source, fence.kept)


def _expected_range(model: FittedModel, source: Source) -> Floats:
    """(2, q) of new tasks' targets; empty for labels, and where large values are known to recur."""
    rows = gather(source.thinned(_PREDICTED_ROWS))
    if model.family.takes_labels or any(part.shift is not None for part in model.parts):
        return np.zeros((2, rows.y.shape[1]))
    unseen, group = np.full(len(rows), -1), source.schema.groups[rows.task]
    level = None if rows.level is None else np.full_like(rows.level, -1)
    x = rows.x.clip(*model.schema.bounds)
    _, lower, upper = model.predict(
        Encoded(x, unseen, group, None, unseen > 0, level, rows.offset), [_LEVEL]
    )
    return np.array([lower[0].min(axis=0), upper[0].max(axis=0)])


@dataclass(frozen=True)
class _Fence:
    """Over the m features and targets."""

    middle: Floats
    limits: Floats
    """(T, m) on the distance from that."""
    logged: Bools

    def gaps(self, rows: Rows) -> Floats:
        values = np.hstack([rows.x, rows.y])
        return np.exp(values, out=values, where=self.logged) - self.middle

    def keeps(self, rows: Rows) -> Bools:
        return np.asarray((np.abs(self.gaps(rows)) <= self.limits[rows.task]).all(axis=1))

    def kept(self, rows: Rows) -> Rows:
        return rows.take(self.keeps(rows))
