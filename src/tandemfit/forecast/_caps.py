"""What a forecast cannot pass: the user's cap, or the whole of a share."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._sources.shards import Shards
from tandemfit.forecast._windows.panel import Panel, slices

_WHOLES = (1.0, 100.0)
# A share is levelling off once it is this near its whole, has risen by this much of it, and rises
# at under this share of its fastest pace.
_NEAR, _RISEN, _SLOWED = 0.8, 0.2, 0.6
_STRETCHES = 8


@dataclass(frozen=True)
class Caps:
    limits: Floats
    """(T + 1,) for each fitted series, then for others; mostly infinite."""
    column: int | None = None
    """Which of the known values is a cap."""
    hidden: bool = False
    """Whether that column is only a cap, and so is the last, which engines must not see."""
    inferred: bool = False

    def for_engine(self, panel: Panel) -> Panel:
        return replace(panel, known=panel.known[..., :-1]) if self.hidden else panel

    def ahead(self, panel: Panel, origins: Ints, horizon: int) -> Floats:
        """(B, m, horizon)"""
        if self.column is not None:
            values = np.pad(panel.known[..., self.column], ((0, 0), (0, horizon)), mode="edge")
            return slices(values, origins, horizon)
        limits = self.limits[panel.task]
        if self.inferred:
            # What has since passed its whole was no share.
            limits = np.where((panel.values > limits[:, None]).any(axis=1), np.inf, limits)
        return np.broadcast_to(limits[:, None, None], (*origins.shape, horizon))


def wholes_of_shares(panels: Shards[Panel]) -> Floats:
    """(T + 1,) 1 or 100 for the series that level off towards it, if no series ever passes it."""

    def measure(panel: Panel) -> tuple[Ints, Floats]:
        # The means of equal stretches of each series, of which the last ends with it.
        ends = panel.length[:, None] * np.arange(1, _STRETCHES + 1) // _STRETCHES
        sums, counts = (
            np.diff(
                np.take_along_axis(np.pad(a.cumsum(axis=1), ((0, 0), (1, 0))), ends, 1), prepend=0
            )
            for a in (np.nan_to_num(panel.values), ~np.isnan(panel.values))
        )
        means = sums / np.where(counts, counts, np.nan)
        rises = np.diff(means)
        slowed = (rises[:, -1] < _SLOWED * rises.max(axis=1)) & (
            2 * rises.min(axis=1) > -rises.max(axis=1)
        )
        low, high = np.nanmin(panel.values, axis=1), np.nanmax(panel.values, axis=1)
        return panel.task, np.c_[low, high, means[:, -1], rises.sum(axis=1) * slowed]

    (table,) = panels.in_order(measure)
    low, high, last, risen = table.T
    whole = next((own for own in _WHOLES if high.max() <= own and low.min() >= 0), np.inf)
    return np.r_[np.where((last > _NEAR * whole) & (risen > _RISEN * whole), whole, np.inf), np.inf]
