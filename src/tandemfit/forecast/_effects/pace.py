"""Making the errors of a regression on time independent.

They are a level that wanders, plus noise. Taking from every column what exponential smoothing
predicts of it leaves the innovations. The pace is the weight of the latest point in that level.
"""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.compiled import Flags, Out, Stack, kernel
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._windows.panel import packed

_USUAL = {1.5: 0.05, 20: 0.15, np.inf: 0.3}
"""By the most days in a step."""
_FASTER = (0.15, 0.3, 0.6, 0.9)


class Whitening(NamedTuple):
    """(B,) each."""

    pace: Floats
    worth: Floats
    """The share of the innovations that counts as independent."""

    @classmethod
    def usual(cls, design: Design, n_series: int) -> "Whitening":
        step = design.calendar.step_days if design.calendar.dated else np.inf
        pace = next(own for most, own in _USUAL.items() if step <= most)
        return cls(np.full(n_series, pace), np.ones(n_series))

    @classmethod
    def of(cls, residuals: Floats, design: Design) -> "Whitening":
        """The pace at which (B, n) residuals wander, and the persistence that it leaves."""
        usual, year = float(cls.usual(design, 1).pace[0]), round(design.year)
        # What comes back a year later is a season that was missed, and no wandering.
        yearly = np.pad(
            residuals[:, year:] - residuals[:, :-year], ((0, 0), (year, 0)), constant_values=np.nan
        )
        enough = (year > 1) & (2 * (~np.isnan(yearly)).sum(axis=1, keepdims=True) >= year)
        left = packed(np.where(enough, yearly[:, -residuals.shape[1] :], residuals))[..., None]
        # Within a day, errors persist for some hours and then fade, which no faster level mends.
        paces = np.array([usual, *(own for own in _FASTER if own > usual and design.span == 1)])
        never, sizes, lagged = np.zeros(left.shape[1], dtype=bool), [], []
        for pace in paces:
            rows = np.nan_to_num(innovations(left, pace, never)[..., 0])
            sizes.append(np.abs(rows).sum(axis=1) * np.sqrt(1 + pace))
            lagged.append(
                np.vecdot(rows[:, 1:], rows[:, :-1]) / np.maximum(np.vecdot(rows, rows), 1e-300)
            )
        best = np.argmin(sizes, axis=0)
        persistence = np.maximum(np.choose(best, lagged), 0)
        return cls(paces[best], (1 - persistence) / (1 + persistence))


@kernel
def _smooth_away(rows: Stack, weight: float, restarts: Flags, left: Out[Stack]) -> None:
    """How each of (B, n, c) rows but the first departs from the smoothed rows before it."""
    level = np.empty(rows.shape[2])
    for b in range(rows.shape[0]):
        memory = 0.0
        for j in range(len(level)):
            level[j] = 0.0
        for i in range(rows.shape[1] - 1):
            memory = 1 if restarts[i] else memory * (1 - weight) + 1
            # The level of the first few rows is less certain, so they count less.
            gain, trust = 1 / memory, 0 if restarts[i + 1] else (1 + 1 / memory) ** -0.5
            for j in range(len(level)):
                level[j] += gain * (rows[b, i, j] - level[j])
                left[b, i, j] = trust * (rows[b, i + 1, j] - level[j])


def innovations(rows: Floats, pace: float, restarts: Bools) -> Floats:
    """(B, n − 1, c) from (B, n, c): rows whose errors are independent."""
    left = np.empty((len(rows), rows.shape[1] - 1, rows.shape[2]))
    _smooth_away(rows, pace, restarts, left)
    return left
