"""What a forecasting method must offer, and the two naive methods."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import Section
from tandemfit.forecast._windows.bands import Outlook
from tandemfit.forecast._windows.panel import Panel, look_back, staleness


class Engine(Protocol):
    """A trained method. It can be pickled, since Dask sends it to the workers."""

    @property
    def context(self) -> int:
        """The most points before an origin that a forecast reads."""

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        """(B, m, horizon) finite forecasts, in the panel's units, from (B, m) origins in 1..n.

        Nothing in ``panel.values`` at or after an origin may change its forecast.
        """

    def state(self) -> Section:
        """A JSON header and arrays for the model file."""


@runtime_checkable
class Explained(Protocol):
    """An engine that can say more than its forecast."""

    def outlook(self, panel: Panel, origins: Ints) -> Outlook: ...

    def components(self, panel: Panel, origins: Ints) -> dict[str, Floats]: ...

    def next_step(self) -> Engine: ...


def outlook_of(engine: Engine, panel: Panel, origins: Ints) -> Outlook:
    if isinstance(engine, Explained):
        return engine.outlook(panel, origins)
    forecast = engine.forecast(panel, origins)
    never = np.zeros(forecast.shape)
    return Outlook(forecast, panel.values, never > 0, never, np.zeros(panel.values.shape))


@dataclass(frozen=True)
class Naive:
    """Repeats the last season, or with a season of 1 the last value."""

    horizon: int
    season: int = 1

    @property
    def context(self) -> int:
        return 4 * self.season

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        last = look_back(panel.values, origins, 1)
        if self.season == 1:
            return np.repeat(last, self.horizon, axis=2)
        cycle = look_back(panel.values, origins, self.season)
        # What is missing at the very end is better taken from the season before than carried.
        stale = staleness(panel.values, origins)
        if stale.any():
            earlier = look_back(panel.values, np.maximum(origins - self.season, 1), self.season)
            cycle = np.where(np.arange(self.season, 0, -1) <= stale[..., None], earlier, cycle)
        cycle = np.where(origins[..., None] >= self.season, cycle, last)
        return cycle[..., np.arange(self.horizon) % self.season]

    def state(self) -> Section:
        return {"season": self.season}, {}
