"""Fitting the layer: one set of links after another, each kept where held-out origins gain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._limits import require_memory
from tandemfit.forecast._blend import ForecastBlend
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._leads.layer import Layer, Links
from tandemfit.forecast._leads.search import best_leaders, shortlist
from tandemfit.forecast._leads.surprises import Autoregression, Surprises, shared_ridge
from tandemfit.forecast._windows.moments import WindowMoments
from tandemfit.forecast._windows.panel import (
    Panel,
    before_a_step,
    look_ahead,
    validation_origins,
)

_MOST_LEADERS = 3
_LEAST_GAIN = 0.01
"""Of the held-out squared error."""
_SHORTEST_WINDOW, _LONGEST_WINDOW = 24, 168
_MARGIN = 12
"""The lags that are tried past the horizon, and that a link has past its last clear one."""
_ORIGINS, _ALL_ORIGINS = 128, 2**14
_POOLED_ORIGINS = 4
"""What all series' gain from a past column counts for, in the bands of one."""
_TIMES = 2**13
"""The latest times that links are learned from. A lead that they do not show is worth nothing."""
_CELLS, _PRODUCTS = 2**22, 2**26
"""The numbers in a batch of windows, and in the cross-products of all series' windows."""


class _Surprised:
    """The surprises of all series on one calendar, and what the links so far leave of them."""

    def __init__(self, blend: ForecastBlend, prepared: Sequence[Prepared], lookback: int) -> None:
        self.horizon, everyone = blend.horizon, np.arange(len(blend.adjustment.screens))
        # Positive series are read in logarithms if the best forecast reads them so.
        logs = [own.form.log for own in blend.candidates] + [False, False]
        log = np.full(len(everyone), logs[int(blend.errors[:-1].argmin())])
        self.autoregressions = [
            Autoregression.fit(prepared, column, lookback, log & (column == 0))
            for column in range(1 + prepared[0].panel.past.shape[2])
        ]
        self.surprises = [own.surprises(prepared, n) for n, own in enumerate(self.autoregressions)]
        task, start, training = (
            np.concatenate([getattr(own.panel, name) for own in prepared])
            for name in ("task", "start", "training")
        )
        # Series that lie far apart in time must not make the calendar much larger than the data.
        end = int((start + training).max())
        first = max(int(start.min()), end - min(4 * int(training.mean()), _TIMES))
        self.aligned = [own.between(everyone, first, end - first) for own in self.surprises]
        trained = np.arange(first, end) < (start + training)[np.argsort(task), None]
        self.left = np.where(trained, self.aligned[0], np.nan)

    def fit(self, column: int, follower: Ints, source: Ints, reach: Ints) -> Links:
        """Each follower is a task of one shared ridge on its source's last ``reach`` surprises."""
        lags = int(reach.max())
        require_memory(
            24.0 * len(follower) * lags**2,
            f"leads of {lags:,} steps for {len(follower):,} series",
            "Give a shorter horizon, or cross_series=False and no past columns.",
        )
        used = np.arange(lags) < reach[:, None]
        links = Links(
            column, follower, source, 1.0 * used, np.ones((len(follower), 2, self.horizon))
        )

        def sums(rows: slice, windows: Floats) -> WindowMoments:
            target = self.left[follower[rows], :, None]
            seen = ~np.isnan(target)
            both = np.concatenate([windows * used[rows, None], np.nan_to_num(target)], axis=2)
            both *= seen
            products = both.mT @ both
            return WindowMoments(1.0 * seen.sum((1, 2)), products[:, :-1], products[:, -1, -1:])

        return replace(links, coef=shared_ridge(sums(*own) for own in self._windows(links)) * used)

    def subtract(self, links: Links) -> None:
        for rows, windows in self._windows(links):
            self.left[links.follower[rows]] -= np.vecdot(windows, links.coef[rows, None])

    def _windows(self, links: Links) -> Iterator[tuple[slice, Floats]]:
        """For batches of links, the source's (B, n, L) surprises before each time."""
        lags = links.coef.shape[1]
        batch = max(_CELLS // (self.left.shape[1] * lags), 1)
        for first in range(0, len(links.source), batch):
            rows = slice(first, first + batch)
            values = np.nan_to_num(self.aligned[links.column][links.source[rows], :-1])
            padded = np.pad(values, ((0, 0), (lags, 0)))
            yield rows, sliding_window_view(padded, lags, axis=1)[..., ::-1]


class _HeldOut:
    """The blend's forecasts at the validation origins of some series, and their errors."""

    def __init__(self, blend: ForecastBlend, panels: Sequence[Panel], task: Ints) -> None:
        most, horizon = int(np.clip(_ALL_ORIGINS // len(task), 4, _ORIGINS)), blend.horizon
        self.parts: list[tuple[Panel, Ints, Floats, Floats]] = []
        self.origins = np.zeros(sum(map(len, panels)))
        self.squares = np.zeros((len(self.origins), 2, horizon))
        """What the links so far leave."""
        for panel in filter(len, (own.take(np.isin(own.task, task)) for own in panels)):
            origins, real = validation_origins(panel, horizon, most)
            outlook = blend.outlook(panel, origins)
            scored = real[..., None] & before_a_step(outlook.steps, origins, horizon)
            errors = look_ahead(outlook.values, origins, horizon) - outlook.forecast
            errors[~scored] = np.nan
            self.parts.append((panel, origins, outlook.forecast, errors))
            self.origins[panel.task], self.squares[panel.task] = real.sum(axis=1), _squares(errors)

    def confirmed(self, layer: Layer, surprises: Sequence[Surprises]) -> Links:
        """Those of the layer's last links that lower the errors, with what they leave of them."""
        links, squares = layer.links[-1], np.zeros_like(self.squares)
        for panel, origins, forecast, errors in self.parts:
            added = layer.correction(surprises, panel, origins, forecast).forecast
            squares[panel.task] = _squares(errors - added)
        sums = np.array([self.squares, squares])[:, links.follower]
        sums /= np.maximum(sums[:, :, :1].sum(axis=(0, 3), keepdims=True), 1e-300)
        before, after = sums[:, :, 0].sum(axis=2)
        if links.column:
            # A past column is one link for all series, so their evidence is pooled.
            before, after = np.full_like(before, before.sum()), after.sum()
            weight = _POOLED_ORIGINS / np.maximum(self.origins[links.follower, None, None], 1)
            sums += weight * sums.mean(axis=1, keepdims=True)
        left = np.divide(sums[1], sums[0], out=np.ones_like(sums[0]), where=sums[1] < sums[0])
        links = replace(links, left=left).take(np.flatnonzero(after < (1 - _LEAST_GAIN) * before))
        self.squares[links.follower] = squares[links.follower]
        return links


def _squares(errors: Floats) -> Floats:
    """(B, 2, H) sums over the origins of the squared errors of steps, and of running totals."""
    return np.nansum(np.stack([errors, np.nancumsum(errors, axis=2)], axis=1) ** 2, axis=2)


def learn_layer(
    blend: ForecastBlend, panels: Sequence[Panel], prepared: Sequence[Prepared], *, across: bool
) -> Layer | None:
    """Links from the past columns and, if ``across``, from other series; None if none helps."""
    horizon, n_past = blend.horizon, panels[0].past.shape[2]
    training = np.concatenate([panel.training for panel in panels])
    quarter = int(training.mean()) // 4
    lookback = min(max(2 * horizon, blend.season + 1, _SHORTEST_WINDOW), _LONGEST_WINDOW, quarter)
    lookback = min(lookback, math.isqrt(_PRODUCTS // len(training)))
    lags = min(horizon + max(min(horizon, _LONGEST_WINDOW), _MARGIN), 2 * quarter, _TIMES // 8)
    if lookback < 2 or not (across or n_past):
        return None
    data, kept = _Surprised(blend, prepared, lookback), list[Links]()
    varying: Ints = np.flatnonzero(data.autoregressions[0].unit < np.inf)
    held_out: _HeldOut | None = None

    def add(column: int, follower: Ints, source: Ints, reach: Ints) -> Ints:
        """Fit and try the links. The followers that keep theirs are returned."""
        nonlocal held_out
        if not len(follower):
            return follower
        # Later followers are among the first ones.
        held_out = held_out or _HeldOut(blend, panels, follower)
        trial = [*kept, data.fit(column, follower, source, reach)]
        layer = Layer(blend.adjustment, data.autoregressions, trial)
        if len((links := held_out.confirmed(layer, data.surprises)).follower):
            kept.append(links)
            data.subtract(links)
        return links.follower

    for column in range(1, 1 + n_past):
        add(column, varying, varying, np.full(len(varying), lags))
    if across and len(follower := varying):
        tried = shortlist(data.aligned[0], data.left, lags, horizon)
        for _ in range(_MOST_LEADERS):
            follower, source, last = best_leaders(
                data.left[follower], follower, data.aligned[0], tried, lags, horizon
            )
            follower = add(0, follower, source, np.minimum(last + _MARGIN, lags))
    return Layer(blend.adjustment, data.autoregressions, kept) if kept else None


def refit_layer(layer: Layer, blend: ForecastBlend, prepared: Sequence[Prepared]) -> Layer:
    """The same links, fitted on the ``training`` points of other panels."""
    data = _Surprised(blend, prepared, layer.autoregressions[0].lookback)
    fitted = []
    for old in layer.links:
        reach = old.coef.shape[1] - (old.coef[:, ::-1] != 0).argmax(axis=1)
        new = data.fit(old.column, old.follower, old.source, reach)
        fitted.append(replace(new, left=old.left))
        data.subtract(new)
    return Layer(blend.adjustment, data.autoregressions, fitted)
