"""A trained network as a forecasting engine: series in the user's units in, forecasts out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import Section
from tandemfit._text import counted
from tandemfit.forecast._windows.panel import Panel, look_back
from tandemfit.neural._catalogue import Channels
from tandemfit.neural._devices import flushed_denormals, precision
from tandemfit.neural._multi_task import MultiTaskLayer
from tandemfit.neural._storage import network_state
from tandemfit.neural._training import History

# Channel windows per call of the network: enough to hide its overhead, few enough for the cache.
ROWS_PER_CALL = 1024


@dataclass(frozen=True)
class NeuralEngine:
    """Forecasts run on the CPU, so a model predicts the same wherever it was trained."""

    network: nn.Module
    channels: Channels
    lookback: int
    horizon: int
    centre: Floats
    scale: Floats
    """(T,) each: the network reads and writes (value − centre) / scale."""
    histories: tuple[History, ...]
    """Of the base network, then of the layer if there is one."""

    @property
    def context(self) -> int:
        return self.lookback

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        result = np.empty((*origins.shape, self.horizon))
        seen = panel.task >= 0
        if seen.any():
            fitted = panel.take(seen)
            method = self._together if self.channels == "mixed" else self._apart
            centre, scale = self.centre[fitted.task, None], self.scale[fitted.task, None]
            forecast = method(fitted, (fitted.values - centre) / scale, origins[seen])
            result[seen] = centre[..., None] + scale[..., None] * forecast
        if not seen.all():
            result[~seen] = self._unseen(
                look_back(panel.values[~seen], origins[~seen], self.context)
            )
        if not np.isfinite(result).all():
            raise TandemfitError(
                "The network's forecast is not finite. Check that the series are in the units "
                "that it was fitted on."
            )
        return result

    def _apart(self, panel: Panel, values: Floats, origins: Ints) -> Floats:
        """Series do not meet, so the channels of one input can come from different times."""
        windows = look_back(values, origins, self.lookback)
        if self.channels == "shared":
            rows = _run(self.network, windows.reshape(-1, 1, self.lookback))
            return rows.reshape(*origins.shape, -1)
        inputs = np.zeros((origins.shape[1], len(self.centre), self.lookback), np.float32)
        inputs[:, panel.task] = windows.swapaxes(0, 1)
        return _run(self.network, inputs)[:, panel.task].swapaxes(0, 1)

    def _together(self, panel: Panel, values: Floats, origins: Ints) -> Floats:
        """One input for each distinct time, holding every series as it was at that time."""
        if absent := len(self.centre) - len(panel):
            raise TandemfitError(
                f"This network reads all {len(self.centre):,} fitted series together, and the data "
                f"lack {counted(absent, 'of them', 'of them')}. Give every series' history."
            )
        times, which = np.unique(panel.start[:, None] + origins, return_inverse=True)
        which = which.reshape(origins.shape)
        # A look-back past its end, a series reads as its last value however much later it is.
        values = np.pad(values, ((0, 0), (0, self.lookback)), constant_values=np.nan)
        result = np.empty((*origins.shape, self.horizon))
        step = max(64 * ROWS_PER_CALL // len(panel), 1)
        for first in range(0, len(times), step):
            at = times[first : first + step] - panel.start[:, None]
            windows = look_back(values, at.clip(1, values.shape[1]), self.lookback)
            windows[at < 1] = 0
            forecasts = _run(self.network, windows[np.argsort(panel.task)].swapaxes(0, 1))
            series, column = np.nonzero((first <= which) & (which < first + step))
            result[series, column] = forecasts[which[series, column] - first, panel.task[series]]
        return result

    def _unseen(self, windows: Floats) -> Floats:
        """The base network's mean forecast over its channels, when all of them hold the window."""
        network = self.network.base if isinstance(self.network, MultiTaskLayer) else self.network
        centre, scale = windows.mean(2, keepdims=True), windows.std(2, keepdims=True)
        rows = ((windows - centre) / np.where(scale > 0, scale, 1)).reshape(-1, 1, self.lookback)
        copies = 1 if self.channels == "shared" else len(self.centre)
        forecasts = _run(network, np.broadcast_to(rows, (len(rows), copies, self.lookback)))
        return centre + scale * forecasts.mean(1).reshape(*windows.shape[:2], -1)

    def state(self) -> Section:
        header, arrays = network_state(self.network)
        header["validation"] = [list(history.validation) for history in self.histories]
        return header, {**arrays, "centre": self.centre, "scale": self.scale}


@torch.no_grad()
def _run(network: nn.Module, inputs: NDArray[Any]) -> Floats:
    """(n, channels, horizon) forecasts from (n, channels, lookback) inputs."""
    step, dtype = max(ROWS_PER_CALL // inputs.shape[1], 1), precision(network)
    with flushed_denormals():
        parts = [
            network(torch.from_numpy(np.array(inputs[at : at + step], order="C")).to(dtype))
            for at in range(0, len(inputs), step)
        ]
    return np.asarray(torch.cat(parts), dtype=np.float64)
