"""From a panel of ragged series to the standardised channels that a network trains on."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import require_memory
from tandemfit.forecast._windows.panel import Panel, observed_mean
from tandemfit.neural._dlinear import DLinearU
from tandemfit.neural._windows import Windows

_SHORTEST_LOOKBACK = 2


@dataclass(frozen=True)
class Standardised:
    """T series, each scaled by its own training part."""

    panel: Panel
    centre: Floats
    scale: Floats

    @classmethod
    def of(cls, panel: Panel) -> "Standardised":
        known = panel.head(panel.training).values
        centre = observed_mean(known)
        spread = np.sqrt(observed_mean((known - centre[:, None]) ** 2))
        # A series that has been constant so far has only its level to go by.
        level = np.where(centre != 0, np.abs(centre), 1)
        return cls(panel, centre, np.where(spread > 1e-12 * level, spread, level))

    @property
    def values(self) -> Floats:
        return (self.panel.values - self.centre[:, None]) / self.scale[:, None]

    def windows(self, lookback: int, horizon: int, *, by_time: bool) -> tuple[Windows, Windows]:
        """Training and validation windows.

        Channels that are read together line up `by_time`. The others line up where their training
        ends, which leaves the fewest empty cells.
        """
        panel = self.panel
        first = (
            panel.start - panel.start.min() if by_time else panel.training.max() - panel.training
        )
        split, values = first + panel.training, self.values
        train = _spread(values, first, panel.training)
        whole = _spread(values, first, panel.length)
        return (
            Windows(train, lookback=lookback, horizon=horizon),
            Windows(whole, lookback=lookback, horizon=horizon, start=split),
        )

    def fit_closed_form(self, network: DLinearU) -> None:
        split = int(self.panel.training.max())
        table = _spread(self.values, split - self.panel.training, self.panel.length)
        try:
            network.fit_closed_form(table, train_end=split, validation_end=len(table))
        except TandemfitError as error:
            notify(f"The network starts from zero, for want of a closed-form fit. {error}")


def _spread(values: Floats, first: Ints, count: Ints) -> Floats:
    """(time, T) with the first `count` values of each series from row `first`, and NaN around."""
    rows = int((first + count).max())
    require_memory(80.0 * rows * len(values), "lining up the series", "Fit fewer at a time.")
    series, column = np.nonzero(np.arange(values.shape[1]) < count[:, None])
    table = np.full((len(values), rows), np.nan)
    table[series, first[series] + column] = values[series, column]
    return table.T


def choose_lookback(panel: Panel, horizon: int, given: int | None, usual: int) -> int:
    """The `given` look-back, or the `usual` one cut down to leave most of a series for windows."""
    typical = int(np.median(panel.training))
    lookback = given or max(min(usual, (typical - horizon) // 3), _SHORTEST_LOOKBACK)
    longest = int(panel.length.argmax())
    training, length = int(panel.training[longest]), int(panel.length[longest])
    if training < lookback + horizon + 1 or length - training < horizon:
        raise TandemfitError(
            f"A network with look-back {lookback:,} and horizon {horizon:,} needs "
            f"{lookback + horizon + 1:,} rows to train on and {horizon:,} to validate on. The "
            f"longest series has {training:,} and {length - training:,}. Shorten the horizon or "
            "the look-back, or use the linear forecaster, which needs less."
        )
    return lookback
