"""Sliding windows as views of the series, and the error on them."""

import copy

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tandemfit._errors import TandemfitError
from tandemfit.forecast._windows.panel import interpolate, last_observed, moving_sum


class Windows:
    """Every stride-1 window of `values` (time, channels) with its targets in rows start:stop.

    Inputs may reach back before `start`, which is one row or a row per channel. `windows[index]`
    gives inputs (batch, channels, lookback) and targets (batch, channels, horizon); only that
    batch is ever copied.

    NaN marks a missing value. A missing target stays NaN and is not scored. A gap in the inputs
    is interpolated if it closes before the origin, and otherwise repeats the last value. A channel
    that has not begun reads as zeros and is not scored.
    """

    def __init__(
        self,
        values: ArrayLike,
        *,
        lookback: int,
        horizon: int,
        start: ArrayLike = 0,
        stop: int | None = None,
    ) -> None:
        table, first = np.asarray(values, dtype=np.float64), np.asarray(start).reshape(-1, 1)
        if table.ndim != 2 or np.isinf(table).any():
            raise TandemfitError("values must be a (time, channels) array of finite values or NaN.")
        if lookback < 1 or horizon < 1:
            raise TandemfitError("lookback and horizon must be at least 1.")
        if len(first) not in (1, table.shape[1]):
            raise TandemfitError(f"start must be one row, or one per channel ({table.shape[1]}).")
        series, earliest = table[:stop].T, max(int(first.min()), lookback)
        origins = np.arange(earliest, series.shape[1] - horizon + 1)
        if not len(origins):
            raise TandemfitError(
                f"A window of {lookback:,} past and {horizon:,} future values with targets from "
                f"row {earliest:,} needs {earliest + horizon:,} rows, and there are "
                f"{series.shape[1]:,}. Shorten the look-back or the horizon."
            )
        seen = ~np.isnan(series)
        begun = np.logical_or.accumulate(seen, axis=1)[:, origins - 1]
        ahead = moving_sum(seen.astype(np.float64), horizon)[:, origins + horizon - 1]
        scored = begun & (origins >= first) & (ahead > 0)
        kept = scored.any(axis=0)
        if not kept.any():
            raise TandemfitError(f"No value from row {earliest:,} on can be forecast and scored.")
        origins = origins[kept]
        self.lookback, self.horizon, self.channels = lookback, horizon, len(series)
        self._complete = bool(seen.all() and scored.all())
        self._origins = torch.from_numpy(origins)
        self._targets = _tensor(series)
        self._inputs = self._targets if self._complete else _tensor(interpolate(series))
        # (windows, channels, 1) each.
        self._begun = torch.from_numpy(begun.T[kept, :, None])
        self._scored = torch.from_numpy(scored.T[kept, :, None])
        self._latest = torch.from_numpy(last_observed(series).T[origins - 1, :, None])

    def __len__(self) -> int:
        return len(self._origins)

    def __getitem__(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        origins = self._origins[index]
        inputs = _slices(self._inputs, origins - self.lookback, self.lookback)
        targets = _slices(self._targets, origins, self.horizon)
        if self._complete:
            return inputs, targets
        # Interpolation past the latest value seen would have read beyond the origin.
        latest = self._latest[index]
        rows = origins[:, None, None] + torch.arange(-self.lookback, 0, device=origins.device)
        carried = self._inputs.T.gather(0, latest[..., 0])[..., None]
        inputs = torch.where(rows > latest, carried, inputs).masked_fill_(~self._begun[index], 0)
        return inputs, targets.masked_fill_(~self._scored[index], torch.nan)

    def to(self, device: torch.device) -> "Windows":
        """The same windows, with the series held on `device`."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(moved, name, value.to(device))
        return moved


def _tensor(series: ArrayLike) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(series, dtype=np.float32))


def _slices(series: Tensor, first: Tensor, length: int) -> Tensor:
    return series.unfold(1, length, 1).transpose(0, 1).index_select(0, first)


def errors(forecast: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Forecast minus target, zero where the target is missing, and the number of targets."""
    if forecast.shape != targets.shape:
        raise TandemfitError(
            f"The network returned shape {tuple(forecast.shape)} where the targets have "
            f"{tuple(targets.shape)}. It must map (batch, channels, lookback) to "
            "(batch, channels, horizon)."
        )
    missing = targets.isnan()
    return (forecast - targets).masked_fill(missing, 0), missing.numel() - missing.count_nonzero()


def mean_squared_error(forecast: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that are not missing."""
    error, count = errors(forecast, targets)
    return error.square().sum() / count.clamp(min=1)
