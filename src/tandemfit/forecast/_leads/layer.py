"""The fitted layer, and the corrections that it makes.

A link says that a follower's surprise e(t) is partly foreseen by a source's earlier ones:

    e(t) = Σ_k b[k] x(t − k) + noise,   k = 1..L.

At an origin o the x before it are known, and the rest are expected to be zero. So are those of a
source that has ended or has a gap. A surprise goes on as the impulse response ψ, so step h gains

    Σ_i G[i, h] x(o − i),   G[i, h] = Σ_j ψ[h − j] b[i + j],   i = 1..L, j = 0..h.

Surprises are uncorrelated with variance 1, so the x that are known explain a share
κ = Σ_i G[i, h]² / Σ_j ψ[j]² of the error variance. The gain is exact only for the autoregression
that defines the surprises, so the blend's forecast also moves towards that one's by κ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._text import counted, listing, quoted
from tandemfit.forecast._effects.adjustment import Adjustment
from tandemfit.forecast._leads.surprises import Autoregression, Surprises
from tandemfit.forecast._windows.bands import Outlook
from tandemfit.forecast._windows.panel import Panel, moving_mean, moving_sum, slices

_RECENT, _LOG_ODDS = 24, 5.0
"""The steps on which a link is checked before each forecast, and the prior odds that it holds."""
_TRUSTED = 0.8
"""Of the variance that a link explains. A close link must not be dropped for one miss."""
_NAMED = 5
_ARRAYS = ("follower", "source", "coef", "left")


class Correction(NamedTuple):
    """From (B, m) origins."""

    forecast: Floats
    """(B, m, H) what is added."""
    left: Floats
    """(2, B, m, H) the share of the error variance that is left: of steps, and of totals."""

    def applied(self, outlook: Outlook) -> Outlook:
        narrowing = np.sqrt(self.left[0]), np.sqrt(self.left[1])
        return outlook._replace(forecast=outlook.forecast + self.forecast, narrowing=narrowing)


Corrector = Callable[[Panel, Ints, Floats], Correction]
"""From a panel, its origins and the blend's forecast."""


@dataclass(frozen=True)
class Links:
    """One source for each of F followers."""

    column: int
    """0 for a series' values, or the number of a past column."""
    follower: Ints
    """(F,) in rising order."""
    source: Ints
    """(F,) the series whose column is read."""
    coef: Floats
    """(F, L) by rising lag."""
    left: Floats
    """(F, 2, H) the share of the held-out squared errors that it left: of steps, and of totals."""

    def take(self, index: Ints) -> "Links":
        return replace(self, **{name: getattr(self, name)[index] for name in _ARRAYS})

    def foreseen(
        self,
        own: Autoregression,
        surprises: Sequence[Surprises],
        panel: Panel,
        origins: Ints,
        horizon: int,
    ) -> Floats:
        """(4, B, m, H) what is added, κ, and the `Correction.left` of steps and of totals."""
        found = np.zeros((4, *origins.shape, horizon))
        found[2:] = 1
        if not len(rows := np.flatnonzero(np.isin(panel.task, self.follower))):
            return found
        links = self.take(np.searchsorted(self.follower, panel.task[rows]))
        lags, at = self.coef.shape[1], origins[rows]
        first = at.min(axis=1) - _RECENT
        start, at = panel.start[rows] + first, at - first[:, None]
        source = surprises[self.column].between(links.source, start - lags, at.max() + lags)
        came = surprises[0].between(links.follower, start, at.max())
        holds = np.take_along_axis(_holds(source, came, links.coef), at - 1, axis=1)[..., None]
        windows = slices(source, at, lags)[..., ::-1]
        response, seen = own.response(links.follower, horizon), holds * ~np.isnan(windows)
        weights, unit = _weights(links.coef, response), own.unit[links.follower, None, None]
        found[0, rows] = np.nan_to_num(windows) @ weights * np.nan_to_num(unit, posinf=0) * holds
        found[1, rows] = seen @ weights**2 / (response**2).cumsum(axis=1)[:, None]
        for kind, squares in enumerate((weights**2, weights.cumsum(axis=2) ** 2)):
            # A source with gaps brings only a part of the gain.
            part = seen @ squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)
            found[2 + kind, rows] -= np.minimum(part, 1) * (1 - links.left[:, None, kind, :horizon])
        return found

    def state(self) -> Section:
        return {"column": self.column}, {name: getattr(self, name) for name in _ARRAYS}

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int, n_columns: int, horizon: int) -> "Links":
        column, follower = file.value("column", int), file.codes("follower", n_series)
        count = len(follower)
        coef = file.numbers("coef", count, None)
        if not (0 <= column < n_columns and coef.size and (np.diff(follower) > 0).all()):
            raise file.damaged("its links between series are out of order")
        left = file.numbers("left", count, 2, horizon, low=0)
        return cls(column, follower, file.codes("source", n_series, count), coef, left)


def _holds(source: Floats, came: Floats, coef: Floats) -> Floats:
    """(F, n) the chance that a link still holds, by its likelihood ratio on the latest surprises.

    The source's (F, L + n) begin L steps before the follower's.
    """
    expected, explained = (
        np.vecdot(sliding_window_view(x[:, :-1], coef.shape[1], axis=1), b[:, None, ::-1])
        for x, b in ((np.nan_to_num(source), coef), (1.0 * ~np.isnan(source), coef**2))
    )
    noise = 1 - _TRUSTED * np.minimum(explained, 1)
    # Without the link the surprises are as large as ever, or the follower has shrunk.
    size = np.clip(moving_mean(came**2, _RECENT), 1e-9, 1)
    count, squares = (moving_sum(a, _RECENT) for a in (1.0 * ~np.isnan(came), came**2))
    without = np.nan_to_num(squares / size + count * np.log(size))
    deviance = moving_sum((came - expected) ** 2 / noise + np.log(noise), _RECENT)
    return np.asarray(expit(_LOG_ODDS + (without - deviance) / 2))


def _weights(coef: Floats, response: Floats) -> Floats:
    """(F, L, H) G, by G[i, h] = b[i] ψ[h] + G[i + 1, h − 1]."""
    weights = coef[..., None] * response[:, None]
    for lag in range(coef.shape[1] - 2, -1, -1):
        weights[:, lag, 1:] += weights[:, lag + 1, :-1]
    return weights


@dataclass(frozen=True)
class Layer:
    adjustment: Adjustment
    """The blend's."""
    autoregressions: Sequence[Autoregression]
    """Of the values, then of each past column."""
    links: Sequence[Links]
    """Each was fitted to what those before it left."""

    @property
    def context(self) -> int:
        """The most points before an origin that a correction reads."""
        lags = max(links.coef.shape[1] for links in self.links)
        return _RECENT + lags + self.autoregressions[0].lookback + self.adjustment.lead_in

    def leaders(self, task: Ints) -> Ints:
        """The other series that the given ones read."""
        found = [own.source[np.isin(own.follower, task)] for own in self.links if not own.column]
        return np.unique(np.concatenate([task[:0], *found]))

    def overhang(self, ends: Ints) -> Ints:
        """(T,) by how many steps each series' end lies after those of the series that read it."""
        found = np.zeros_like(ends)
        for links in self.links:
            np.maximum.at(found, links.source, ends[links.source] - ends[links.follower])
        return found

    def note(self, labels: Labels, past: Sequence[str]) -> str:
        """A line for each past column, and for each of the series that lead the most."""
        lines, names = [], labels.values.tolist()
        led: dict[int, list[tuple[int, int]]] = {}
        for links in self.links:
            if links.column:
                lag = int((links.coef**2).sum(axis=0).argmax()) + 1
                lines.append(f"{quoted(past[links.column - 1])} leads by {counted(lag, 'step')}.")
                continue
            lags = (np.abs(links.coef).argmax(axis=1) + 1).tolist()
            for source, follower, lag in zip(links.source, links.follower, lags, strict=True):
                led.setdefault(source, []).append((follower, lag))
        ranked = sorted(led, key=lambda source: -len(led[source]))
        for source in ranked[:_NAMED]:
            followers, steps = zip(*led[source], strict=True)
            span = f"{min(steps):,} to " * (min(steps) < max(steps)) + counted(max(steps), "step")
            whom = listing([names[follower] for follower in sorted(set(followers))])
            lines.append(f"{quoted(names[source])} leads {whom} by {span}.")
        if rest := [names[source] for source in ranked[_NAMED:]]:
            lines.append(f"Further leaders: {listing(rest)}.")
        return "\n".join(lines)

    def reading(self, panels: Sequence[Panel]) -> Corrector:
        """For these series, or stretches of them. A source that is not among them adds nothing."""
        read = np.concatenate([np.r_[links.source, links.follower] for links in self.links])
        sources = filter(len, (panel.take(np.isin(panel.task, read)) for panel in panels))
        prepared = [self.adjustment.prepare(panel, 0, panel.length) for panel in sources]
        surprises = [own.surprises(prepared, n) for n, own in enumerate(self.autoregressions)]
        return partial(self.correction, surprises)

    def correction(
        self, surprises: Sequence[Surprises], panel: Panel, origins: Ints, forecast: Floats
    ) -> Correction:
        """Of the blend's (B, m, H) ``forecast``, given each column's surprises."""
        own, horizon = self.autoregressions[0], forecast.shape[2]
        result = Correction(np.zeros(forecast.shape), np.ones((2, *forecast.shape)))
        led = np.any([np.isin(panel.task, links.follower) for links in self.links], axis=0)
        if not led.any():
            return result
        panel, origins, forecast = panel.take(led), origins[led], forecast[led]
        found = np.array(
            [links.foreseen(own, surprises, panel, origins, horizon) for links in self.links]
        )
        prepared = self.adjustment.prepare(panel, horizon, panel.length)
        added, share = found[:, 0].sum(axis=0), np.minimum(found[:, 1].sum(axis=0), 1)
        # After a lasting step it takes a whole window to have surprises, and some to check a link.
        settled = prepared.ages(origins) >= own.lookback + _RECENT // 4
        usual = (settled & own.applies(prepared, origins))[..., None] & (
            prepared.on_sale(origins, horizon) == 1
        )
        result.forecast[led] = usual * own.correction(prepared, origins, forecast, added, share)
        result.left[:, led] = np.where(usual, found[:, 2:].prod(axis=0), 1)
        return result

    def state(self) -> Section:
        sections = {f"links{i}": own.state() for i, own in enumerate(self.links)}
        sections |= {f"column{i}": own.state() for i, own in enumerate(self.autoregressions)}
        return nest(sections, links=len(self.links))

    @classmethod
    def from_file(
        cls, file: ModelFile, adjustment: Adjustment, n_past: int, horizon: int
    ) -> "Layer":
        n_series, columns = len(adjustment.screens), range(1 + n_past)
        autoregressions = [
            Autoregression.from_file(file.section(f"column{i}"), n_series) for i in columns
        ]
        links = [
            Links.from_file(file.section(f"links{i}"), n_series, len(columns), horizon)
            for i in range(max(file.value("links", int), 1))
        ]
        return cls(adjustment, autoregressions, links)
