"""How the known columns enter the regression: standardised, bent, delayed, and by time of day.

A saved model holds the names of its parts, so a part's columns must never change.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.design import Design, Times, crossed, tents, waves
from tandemfit.forecast._windows.panel import Panel, observed_mean

# Buildings and people answer to the weather of the last few hours, and of the last few days.
_LAG_DAYS = (1 / 8, 1, 3)
_LAGS_SEEN = 100
"""A mean over a span is learned only from a history of this many spans."""


@dataclass(frozen=True)
class KnownColumns:
    """The k known columns."""

    sources: tuple[str, ...]
    """(k,) the user's column behind each; the labels of a text column have one source."""
    parts: tuple[str, ...]
    """What a column has beside its slope and its bends: ``weekday``, ``hour`` and ``lags``."""
    lags: tuple[int, ...]
    """How many steps each lagged mean covers."""
    flag: Bools
    """(k,) whether it holds only 0 and 1."""
    centred: Bools
    """(k,) whether it is measured from the series' mean, and not from 0."""
    relative: Bools
    """(k,) whether it is measured in units of the series' mean, as prices of unlike goods are."""
    scale: Floats
    """(k,) 0 for a column that never varies."""
    knots: Floats
    """(k, bends) in standard units."""
    limits: Floats
    """(k, 2) in standard units: no effect is extrapolated past them."""

    def gain(self, mean: Floats) -> Floats:
        """(B, k) standard units in one of the user's, given the series' means."""
        unit = np.where(self.relative, np.abs(mean), 1) * self.scale
        return np.asarray(np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0))

    def standard(self, known: Floats, mean: Floats) -> Floats:
        """(B, n, k) in standard units, not yet limited."""
        return (known - (mean * self.centred)[:, None]) * self.gain(mean)[:, None]

    def block(self, source: str) -> str:
        return f"known/{self.sources.index(source)}"

    def source(self, block: str) -> str:
        return self.sources[int(block.split("/")[1])]

    def blocks(
        self, known: Floats, mean: Floats, times: Times, place: Ints
    ) -> Iterator[tuple[str, Floats]]:
        """Each block's name and (B, n, c) columns, for points at (B, n) places among the times."""
        if not self.sources:
            return
        standard = np.clip(self.standard(known, mean), self.limits[:, 0], self.limits[:, 1])
        for source in dict.fromkeys(self.sources):
            own, block = np.flatnonzero(np.equal(self.sources, source)), self.block(source)
            values, number = standard[..., own], not self.flag[own[0]]
            whole, knots = values.sum(axis=2, keepdims=True), self.knots[own[0]]
            yield block, values
            if number:
                yield f"{block}/bends", _bends(values, knots)
            if "weekday" in self.parts:
                yield f"{block}/weekday", whole * (np.eye(7) - 1 / 7)[times.weekday[place]]
            if "hour" in self.parts:
                working = (times.weekday < 5)[place, None]
                cycle = waves(times.days % 1, 3)[place]
                if number:
                    bent = np.dstack([values, _bends(values, knots)])
                    yield f"{block}/hour", crossed(bent, cycle)
                    yield f"{block}/working hour", values * (working - 5 / 7) * cycle
                else:
                    # A day off turns a working day's hours into a weekend's.
                    hours = tents(times.days % 1, min(round(1 / times.calendar.step_days), 24))
                    yield f"{block}/working hour", whole * working * hours[place]
            if self.lags and (number or "hour" in self.parts):
                means = [_lagged_mean(whole, steps) for steps in self.lags]
                yield f"{block}/lags", np.dstack(means)
                if number:
                    yield f"{block}/lagged bends", np.dstack([_bends(m, knots) for m in means])

    def sizes(self, design: Design) -> dict[str, int]:
        point, origin = np.ones((1, 1, len(self.sources))), np.zeros((1, 1), np.int64)
        blocks = self.blocks(point, point[0], Times(design.calendar, origin[0]), origin)
        return {name: columns.shape[2] for name, columns in blocks}


def _bends(values: Floats, knots: Floats) -> Floats:
    return np.abs(values - knots) - np.abs(knots)


def _lagged_mean(values: Floats, steps: int) -> Floats:
    """(B, n, 1) the mean of the steps before each point, the first value standing for earlier."""
    total = np.pad(values, ((0, 0), (steps + 1, 0), (0, 0)), mode="edge").cumsum(axis=1)
    return (total[:, steps:-1] - total[:, : -steps - 1]) / steps


def standardise(
    history: Shards[Panel], design: Design, sources: tuple[str, ...], mean: Floats
) -> KnownColumns:
    """Choose each known column's units, given the series' (T, k) means."""

    def measure(panel: Panel) -> tuple[Ints, Floats, Floats, Floats, Bools]:
        seen, known = ~np.isnan(panel.values)[..., None], panel.known
        squares = np.where(seen, (known - mean[panel.task, None]) ** 2, np.nan)
        low = known.min(1, where=seen, initial=np.inf)
        high = known.max(1, where=seen, initial=-np.inf)
        binary = ((known == 0) | (known == 1)).all(axis=1)
        return panel.task, np.sqrt(observed_mean(squares)), low, high, binary

    spread, low, high, binary = history.in_order(measure)
    flag, varies = binary.all(axis=0), spread > 1e-9 * np.abs(mean)
    flag &= np.array([flag[np.equal(sources, source)].all() for source in sources], dtype=bool)
    centred = ~flag & (low.min(axis=0) != 0)

    def unevenness(sizes: Floats) -> Floats:
        logs = np.log(np.where(varies, sizes, np.nan))
        return observed_mean((logs - observed_mean(logs, 0)) ** 2, 0)

    shares = spread / np.where(mean > 0, mean, 1)
    relative = centred & (low.min(axis=0) > 0) & (unevenness(shares) < 0.8 * unevenness(spread))
    scale = np.sqrt(
        observed_mean(np.where(varies, np.where(relative, shares, spread) ** 2, np.nan), 0)
    )
    scale = np.where(flag, varies.any(axis=0), scale)
    parts = tuple(part for part in ("weekday", "hour") if part in design.blocks)
    lags: tuple[int, ...] = ()
    if "weekday" in parts:
        steps = {max(round(days / design.calendar.mean_days), 1) for days in _LAG_DAYS}
        longest = max(history.collect(lambda panel: int(panel.length.max())))
        lags = tuple(lag for lag in sorted(steps) if _LAGS_SEEN * lag <= longest)
    unknown = np.zeros(0)
    known = KnownColumns(sources, parts, lags, flag, centred, relative, scale, unknown, unknown)
    ends = np.stack([np.minimum(low, mean), mean, np.maximum(high, mean)], axis=1)
    lowest, middle, highest = np.moveaxis(known.standard(ends, mean), 1, 0)
    lowest, highest = lowest.min(axis=0), highest.max(axis=0)
    knots = middle.mean(axis=0)[:, None] + ([-1, 0, 1, 2] if "hour" in parts else [-1, 0, 1])
    reach = np.where(flag, 1, highest - lowest)
    return replace(known, knots=knots, limits=np.c_[lowest - reach, highest + reach])
