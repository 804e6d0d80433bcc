"""A batch of series as one array, and the windows that forecasts are made from.

An *origin* is the number of points of a series that a forecast may see: the forecast from origin
``o`` reads ``values[:o]`` and is compared with ``values[o : o + horizon]``.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Panel:
    """B series on a regular grid, each starting in column 0 with an observed value."""

    values: Floats
    """(B, n) in the user's units; NaN in gaps and past a series' end."""
    known: Floats
    """(B, n, k) covariates, finite everywhere. When forecasting they reach past the origin."""
    past: Floats
    """(B, n, p) columns that are known only up to the origin; NaN in gaps."""
    length: Ints
    """(B,) points up to each series' end, gaps included."""
    training: Ints
    """(B,) points that training may use. The rest, up to ``length``, is for validation."""
    start: Ints
    """(B,) place of column 0 on the calendar, so that ``start + column`` is comparable."""
    task: Ints
    """(B,) index among the fitted series, or -1 for a series that the fit has not seen."""
    row: Ints
    """(B,) index among the series that the panel was cut from."""
    first: Ints
    """(B,) the calendar's tick at column 0."""
    kind: NDArray[np.object_]
    """(B,) the label of ``share_within``, or ''."""
    effects: Floats | None = None
    """(B, at least n, 4) what is known to add to the values and logarithms: `Effects.total`."""
    restarts: Bools | None = None
    """(B, n) where the level has nothing to do with the one before."""

    @classmethod
    def aligned(cls, values: Floats, training: int) -> "Panel":
        """(B, n) series that start and end together, without covariates."""
        index, known = np.arange(len(values)), np.empty((*values.shape, 0))
        length, split, start = (np.full(len(values), n) for n in (values.shape[1], training, 0))
        return cls(
            values,
            known,
            known,
            length,
            split,
            start,
            index,
            index,
            start,
            np.full(len(values), "", object),
        )

    def __len__(self) -> int:
        return len(self.length)

    def take(self, index: Ints | Bools | slice) -> "Panel":
        return Panel(**{name: a[index] for name, a in vars(self).items() if a is not None})

    def since(self, column: int, step: int) -> "Panel":
        """Without the first columns, in which no series may end. ``step`` is the grid's."""
        return replace(
            self,
            values=self.values[:, column:],
            known=self.known[:, column:],
            past=self.past[:, column:],
            length=self.length - column,
            training=np.maximum(self.training - column, 0),
            start=self.start + column,
            first=self.first + column * step,
        )

    def head(self, length: Ints) -> "Panel":
        """The panel as it was when each series had only ``length`` (B,) points."""
        length = np.minimum(length, self.length)
        width = int(length.max(initial=1))
        return replace(
            self,
            values=np.where(np.arange(width) < length[:, None], self.values[:, :width], np.nan),
            known=self.known[:, :width],
            past=self.past[:, :width],
            length=length,
            training=np.minimum(self.training, length),
        )


def last_observed(values: Floats) -> Ints:
    """For every column of (B, n) values, the latest observed column at or before it, else 0."""
    columns = np.where(np.isnan(values), 0, np.arange(values.shape[1]))
    return np.maximum.accumulate(columns, axis=1)


def packed(values: Floats) -> Floats:
    """(B, n) values with their gaps closed up, and moved to the end."""
    return np.take_along_axis(values, np.argsort(np.isnan(values), axis=1, kind="stable"), axis=1)


def interpolate(values: Floats) -> Floats:
    """Bridge the gaps of (B, n) values with lines, and carry the outermost values outwards."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    width = values.shape[1]
    columns = np.arange(width)
    before = last_observed(values)
    after = np.minimum.accumulate(np.where(missing, width - 1, columns)[:, ::-1], axis=1)[:, ::-1]
    series, column = np.nonzero(missing)
    before, after = before[missing], after[missing]
    left, right = values[series, before], values[series, after]
    left, right = np.where(np.isnan(left), right, left), np.where(np.isnan(right), left, right)
    filled = values.copy()
    filled[missing] = left + (right - left) * (column - before) / np.maximum(after - before, 1)
    return np.nan_to_num(filled, copy=False)


def slices(values: NDArray[Any], first: Ints, length: int) -> NDArray[Any]:
    """``values[b, first[b, j] :][:length]`` as (B, m, length). Every slice must lie inside."""
    windows: NDArray[Any] = sliding_window_view(values, length, axis=1)
    return windows[np.arange(len(values))[:, None], first]


def look_back(values: Floats, origins: Ints, length: int) -> Floats:
    """The (B, m, length) inputs before (B, m) origins in 1..n, without gaps.

    A gap is interpolated only if it closes before the origin; otherwise the last value is carried,
    so nothing is read from beyond the origin. A short history is extended with its first value.
    """
    padded = np.pad(interpolate(values), ((0, 0), (length, 0)), mode="edge")
    windows = slices(padded, origins, length)
    stale = staleness(values, origins)
    if stale.any():
        carried = np.take_along_axis(padded, length + origins - 1 - stale, axis=1)
        np.copyto(windows, carried[..., None], where=np.arange(length, 0, -1) <= stale[..., None])
    return windows


def staleness(values: Floats, origins: Ints) -> Ints:
    """(B, m) missing points between each origin and the last value before it."""
    if not np.isnan(np.take_along_axis(values, origins - 1, axis=1)).any():
        return np.zeros_like(origins)
    return origins - 1 - np.take_along_axis(last_observed(values), origins - 1, axis=1)


def look_ahead(values: Floats, origins: Ints, horizon: int) -> Floats:
    """The (B, m, horizon) values after (B, m) origins; NaN where there is nothing to score."""
    padded = np.pad(values, ((0, 0), (0, horizon)), constant_values=np.nan)
    return slices(padded, origins, horizon)


def before_a_step(steps: Floats, origins: Ints, horizon: int) -> Bools:
    """(B, m, horizon) where the (B, n) count of steps is as at the origin. None can be foreseen."""
    then = np.take_along_axis(steps, origins - 1, axis=1)
    return np.asarray(look_ahead(steps, origins, horizon) == then[..., None])


def validation_origins(panel: Panel, horizon: int, most: int) -> tuple[Ints, Bools]:
    """Up to ``most`` origins spread over each series' validation part, and which of them count.

    Both are (B, m). Origins followed by a whole horizon come first; where the part holds too few,
    those in the first half of the last horizon join them.
    """
    held_out = panel.length - panel.training
    span = np.maximum(held_out - horizon + 1, np.minimum(most, (held_out + 1) // 2))
    count = np.minimum(span, most)
    column = np.arange(max(int(count.max(initial=0)), 1))
    # Evenly spaced origins could all fall on the same hour of the day. Placing each one within
    # its stretch by multiples of the golden ratio avoids that, and needs no seed.
    jitter = column * 0.6180339887498949 % 1
    stretch = span / np.maximum(count, 1)
    origins = panel.training[:, None] + ((column + jitter) * stretch[:, None]).astype(np.intp)
    return np.minimum(origins, panel.length[:, None]), column < count[:, None]


def observed_mean(values: Floats, axis: int | tuple[int, ...] = 1) -> Floats:
    """The mean of the values that are not NaN, and 0 where there are none."""
    seen = ~np.isnan(values)
    return np.where(seen, values, 0).sum(axis) / np.maximum(seen.sum(axis), 1)


def is_intermittent(values: Floats) -> Bools:
    """(B,) whether a third of the values or more are zero."""
    return np.asarray(3 * (values == 0).sum(axis=1) >= (~np.isnan(values)).sum(axis=1))


def moving_sum(values: Floats, length: int) -> Floats:
    """(B, n) sums of the ``length`` columns up to and including each, NaN counting as 0."""
    total = np.nancumsum(values, axis=1, dtype=np.float64)
    total[:, length:] -= total[:, :-length].copy()
    return total


def moving_mean(values: Floats, length: int) -> Floats:
    """(B, n) means of the observed values among the last ``length``; NaN where there are none."""
    count = moving_sum((~np.isnan(values)).astype(np.float64), length)
    return moving_sum(values, length) / np.where(count > 0, count, np.nan)


def training_lengths(lengths: Ints, horizon: int) -> Ints:
    """What is left for training: a fifth is held out, at least a horizon but at most half."""
    return lengths - np.minimum(np.maximum(horizon, lengths // 5), lengths // 2)
