"""Sliding windows as views of the series, and the error on them."""

import copy

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tandemfit._errors import TandemfitError


class Windows:
    """Every stride-1 window of `values` (time, channels) with its targets in rows start:stop.

    Inputs may reach back before `start`. `windows[index]` gives inputs (batch, channels, lookback)
    and targets (batch, channels, horizon); only that batch is ever copied.

    NaN marks a missing value. An input repeats the last value seen, so nothing comes from beyond
    the origin. A target stays NaN and is not scored, nor is a channel that has not begun.
    """

    def __init__(
        self,
        values: ArrayLike,
        *,
        lookback: int,
        horizon: int,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        table = np.asarray(values, dtype=np.float32)
        if table.ndim != 2 or np.isinf(table).any():
            raise TandemfitError("values must be a (time, channels) array of finite values or NaN.")
        if lookback < 1 or horizon < 1:
            raise TandemfitError("lookback and horizon must be at least 1.")
        table = table[:stop]
        origin = max(start, lookback)
        if len(table) < origin + horizon:
            raise TandemfitError(
                f"A window of {lookback} past and {horizon} future values with targets from row "
                f"{origin} needs {origin + horizon} rows, and there are {len(table)}. "
                "Shorten the look-back or the horizon."
            )
        self.lookback, self.horizon = lookback, horizon
        series = torch.from_numpy(table.T.copy())
        seen = ~series.isnan()
        self._targets = series[:, origin:]
        self._inputs = fill_forward(series)[:, origin - lookback : -horizon]
        self._begun = (seen.cumsum(1) > 0)[:, origin - 1 : -horizon]
        scored = seen[:, origin:].unfold(1, horizon, 1).any(2) & self._begun
        self._positions = scored.any(0).nonzero()[:, 0]
        self._complete = bool(seen.all())
        if not len(self):
            raise TandemfitError(f"Rows {origin} to {len(table)} hold no value to forecast.")

    @property
    def channels(self) -> int:
        return len(self._inputs)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        at = self._positions[index]
        inputs = self._inputs.unfold(1, self.lookback, 1).transpose(0, 1).index_select(0, at)
        targets = self._targets.unfold(1, self.horizon, 1).transpose(0, 1).index_select(0, at)
        if not self._complete:
            targets.masked_fill_(~self._begun.T[at, :, None], torch.nan)
        return inputs, targets

    def to(self, device: torch.device) -> "Windows":
        """The same windows, with the series held on `device`."""
        moved = copy.copy(self)
        for name in ("_inputs", "_targets", "_begun", "_positions"):
            setattr(moved, name, getattr(self, name).to(device))
        return moved


def fill_forward(series: Tensor) -> Tensor:
    """Replace NaN along the last axis by the last value seen; before the first, by that one."""
    seen = ~series.isnan()
    if seen.all():
        return series
    first = seen.byte().argmax(-1, keepdim=True)
    latest = torch.where(seen, torch.arange(series.shape[-1]), first).cummax(-1).values
    return series.gather(-1, latest).nan_to_num()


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
