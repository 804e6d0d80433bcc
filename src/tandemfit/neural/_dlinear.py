"""The two linear networks."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tandemfit._errors import TandemfitError
from tandemfit.forecast._training import direct_coefficients
from tandemfit.neural._blocks import Network, RevIN


class DLinearU(Network):
    """RevIN around one linear map per channel.

    `weight` is (channels, lookback, horizon) and `bias` (channels, horizon). Both start at zero,
    which forecasts the look-back mean, so that stopping early shrinks as a ridge penalty does.
    """

    def __init__(self, channels: int, lookback: int, horizon: int) -> None:
        super().__init__(channels, lookback, horizon)
        self.revin = RevIN(channels)
        self.weight = nn.Parameter(torch.zeros(channels, lookback, horizon))
        self.bias = nn.Parameter(torch.zeros(channels, horizon))

    def fit_closed_form(self, values: ArrayLike, *, train_end: int, validation_end: int) -> None:
        """Set the weights to the shared ridge on the windows of `values` (time, channels).

        It is fitted on the rows before `train_end`, and how much the channels share is chosen on
        those from there to `validation_end`. RevIN's inverse multiplies the bias by the window's
        deviation, so the ridge's coefficient on that deviation is the bias.
        """
        channels, lookback, horizon = self.weight.shape
        table = np.asarray(values, dtype=np.float64)
        if table.shape[1:] != (channels,) or not 0 < train_end < validation_end <= len(table):
            raise TandemfitError(
                f"values must be (time, {channels}) with 0 < train_end < validation_end <= time."
            )
        coef = direct_coefficients(table.T, train_end, validation_end, lookback, horizon)
        weights = torch.from_numpy(coef)
        self.load_state_dict({"weight": weights[:, :-1], "bias": weights[:, -1]})

    def forward(self, x: Tensor) -> Tensor:
        return self.revin(x, self._forecast)

    def _forecast(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], x.transpose(0, 1), self.weight).transpose(0, 1)


class DLinearM(Network):
    """DLinear (Zeng et al. 2023): one linear map of the trend and one of the remainder.

    The trend is a moving average over `smoothing` steps, with the edges repeated. All channels
    share both maps, and windows are not normalised.
    """

    averaging: Tensor

    def __init__(self, channels: int, lookback: int, horizon: int, *, smoothing: int = 25) -> None:
        super().__init__(channels, lookback, horizon, smoothing=smoothing)
        self.trend = nn.Linear(lookback, horizon)
        self.remainder = nn.Linear(lookback, horizon)
        # Column j averages the steps around j; a step past an edge counts for the edge.
        steps = torch.arange(smoothing)[:, None] - smoothing // 2 + torch.arange(lookback)
        averaging = torch.zeros(lookback, lookback).scatter_add_(
            0, steps.clamp(0, lookback - 1), torch.full(steps.shape, 1 / smoothing)
        )
        self.register_buffer("averaging", averaging, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        trend = x @ self.averaging
        return self.trend(trend) + self.remainder(x - trend)
