"""All that is settled before any window is regressed: closures, effects, and what is set aside."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects import screening, zeros
from tandemfit.forecast._effects.closures import Closures, Conditions, learn_closures
from tandemfit.forecast._effects.days import NamedDays
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.effects import Effects, series_unit
from tandemfit.forecast._effects.learning import LearnedEffects, Start, is_positive, learn_effects
from tandemfit.forecast._effects.pace import Whitening
from tandemfit.forecast._effects.screening import Screens
from tandemfit.forecast._effects.shocks import one_off_jumps
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows import breaks
from tandemfit.forecast._windows.panel import Panel, moving_mean, slices

INPUTS = ("known", "holidays", "events")
_COMEBACK = 2.0
"""The Pareto index of the lengths of long stock-outs."""


@dataclass(frozen=True)
class Prepared:
    """A panel as the candidates see it."""

    panel: Panel
    """Shifted, with its effects, and with ordinary values in place of those set aside."""
    shift: Floats
    """(B,)"""
    bulk_mean: Floats
    """(B,) what bulk orders add to a step. The panel goes without them."""
    genuine: Floats
    """(B, n) the values as they were, with NaN for those set aside."""
    closed: Bools
    """(B, n + horizon)"""
    spikes: Floats
    """(B, n) by how much each value was changed as a spike; mostly 0."""
    absent: Bools
    """(B, n) the zeros of stock-outs."""
    idle: Floats
    """(B, n) as of each point, the zeros of a long stock-out; infinite after a death, else 0."""
    resized: Bools
    """(B, n) where the level is so far from the fitted one that added effects are out of scale."""
    unkept: Floats
    """(B,) the points that a series had before the panel's first."""
    starts: Ints
    """(B, n) as of each point, the column of the last lasting step; mostly 0."""

    def unshifted(self, forecast: Floats) -> Floats:
        """A (..., B, m, horizon) forecast of the panel, as one of the values."""
        return forecast + (self.bulk_mean - self.shift)[:, None, None]

    def on_sale(self, origins: Ints, horizon: int) -> Floats:
        """(B, m, horizon) the chance of being open and in stock.

        The longer a stock-out has lasted, the longer it is likely to go on.
        """
        idle = np.take_along_axis(self.idle, origins - 1, axis=1)[..., None]
        steps = np.arange(1, horizon + 1)
        return (1 - (1 - steps / (idle + steps)) ** _COMEBACK) * ~slices(
            self.closed, origins, horizon
        )

    @property
    def steps(self) -> Floats:
        """(B, n) how many lasting steps the level has taken up to each point."""
        assert self.panel.restarts is not None
        return self.panel.restarts.cumsum(axis=1, dtype=np.float64)

    def ages(self, origins: Ints) -> Ints:
        """(B, m) the points that each origin has at its level."""
        return origins - np.take_along_axis(self.starts, origins - 1, axis=1)


@dataclass(frozen=True)
class Adjustment:
    closures: Closures
    effects: Effects | None
    screens: Floats
    """(T, 12) the `Screens` of the fitted series."""
    inputs: tuple[str, ...] = INPUTS
    """The components that every forecast takes, also one that goes without the seasons."""

    @property
    def design(self) -> Design:
        return self.closures.conditions.design

    @property
    def context(self) -> int:
        """The points that tell a death. Closed ones do not count, so more are kept."""
        patience = Screens(*self.screens.T).patience
        longest = patience.max(initial=0, where=patience < np.inf)
        return int(longest * (1 + 2 * self.closures.table.any())) + 1

    @property
    def lead_in(self) -> int:
        """The points before a window that bear on its values and on its level's age."""
        lags = self.effects.known.lags if self.effects else ()
        return max(lags, default=0) + breaks.MEMORY * self.design.span

    def prepare(self, panel: Panel, horizon: int, visible: Ints) -> Prepared:
        """Series that were not fitted are measured on their first ``visible`` (B,) points."""
        raw, closed = panel.values, self.closures.closed(panel, horizon)
        shut = closed[:, : raw.shape[1]] & (raw == 0)
        opened = np.where(shut, np.nan, raw)
        screens, effects = self._screens(panel, opened, horizon, visible)
        past, ratios, shift = effects[:, : raw.shape[1]], screens.ratios > 0, screens.shift[:, None]
        absent = screens.absent(raw)
        values = np.where(absent, np.nan, opened + shift)
        left = screening.without_effects(values, past, ratios, screens.unit)
        departure = screening.departures(left, ratios)
        bulk = (departure > screens.bulk[:, None]) & (departure <= screens.fence[:, None])
        spikes = bulk | (departure > screens.fence[:, None])
        starts = breaks.level_starts(left, screens.noise, screens.step, self.design.span)
        # The first values at a new level have passed for spikes, so it begins after them.
        for _ in range(2):
            starts += np.take_along_axis(spikes, starts, axis=1) & (starts > 0)
        values, restarts = raw + shift, np.zeros(raw.shape, dtype=bool)
        np.put_along_axis(restarts, starts, starts > 0, axis=1)
        if (aside := spikes | shut | absent).any():
            usual = screening.ordinary_values(np.where(spikes, np.nan, left), past, ratios, absent)
            signed = np.logical_or.accumulate(raw < 0, axis=1)
            values = np.where(aside, np.where(signed, usual, np.maximum(usual, shift)), values)
        runs, design = zeros.zero_runs(opened), self.design
        long = absent & (runs >= screening.least_dead(design))
        size = moving_mean(values, 3 if design.span == 1 else 7 * design.span)
        size /= np.where(screens.unit > 0, screens.unit, np.inf)[:, None]
        resized = (size > screens.rescale[:, None]) | (np.abs(size) < 1 / screens.rescale[:, None])
        fresh = (starts > 0) & (np.arange(raw.shape[1]) - starts < 3)
        return Prepared(
            replace(panel, values=values, effects=effects, restarts=restarts),
            screens.shift,
            screens.bulk_mean,
            np.where(aside & ~bulk | closed[:, : raw.shape[1]], np.nan, raw),
            closed,
            np.where(spikes & ~bulk, raw + shift - values, 0),
            absent & ~shut,
            np.where(runs >= screens.patience[:, None], np.inf, runs * long),
            resized | (fresh & np.isfinite(screens.rescale)[:, None]),
            np.maximum(panel.start - screens.start, 0),
            starts,
        )

    def _screens(
        self, panel: Panel, opened: Floats, horizon: int, visible: Ints
    ) -> tuple[Screens, Floats]:
        """The panel's screens, and its (B, n + horizon, 4) effects."""
        table, unseen = self.screens[panel.task], panel.task < 0
        if unseen.any():
            hidden = np.arange(opened.shape[1]) >= visible[unseen, None]
            raw, past_open = (np.where(hidden, np.nan, a[unseen]) for a in (panel.values, opened))
            first = Screens.of_zeros(raw, past_open, panel.start[unseen], self.design)
            table[unseen] = np.column_stack(first)
        on_sale = replace(panel, values=Screens(*table.T).on_sale(panel.values, opened))
        effects = _total(self.effects, on_sale, horizon, visible, self.inputs)
        if unseen.any():
            past = effects[unseen, : opened.shape[1]]
            found = first.measured(first.on_sale(raw, past_open), past, self.design)
            table[unseen] = np.column_stack(found)
        return Screens(*table.T), effects

    def parts(self, prepared: Prepared, horizon: int, visible: Ints) -> dict[str, Floats]:
        """(B, n + horizon, 2) effects by component, which add up to the prepared panel's."""
        if self.effects is None:
            return {}
        values = prepared.genuine + prepared.shift[:, None]
        return self.effects.parts(replace(prepared.panel, values=values), horizon, visible)

    def state(self) -> Section:
        design = self.design
        sections = {"holidays": design.holidays.state(), "events": design.events.state()}
        if self.effects is not None:
            sections["effects"] = self.effects.state()
        header, arrays = nest(
            sections, blocks=list(design.blocks), dated_by=design.dated_by, inputs=list(self.inputs)
        )
        own: dict[str, NDArray[Any]] = {"closures": self.closures.table, "screens": self.screens}
        return header, {**arrays, **own}

    @classmethod
    def from_file(
        cls,
        file: ModelFile,
        calendar: Calendar,
        season: int,
        sources: tuple[str, ...],
        n_series: int,
    ) -> "Adjustment":
        holidays, events = (NamedDays.from_file(file.section(n)) for n in ("holidays", "events"))
        blocks, dated_by = tuple(file.value("blocks", list)), file.optional("dated_by", str)
        design = Design(calendar, season, blocks, holidays, events, dated_by)
        effects = None
        if file.optional("effects", dict) is not None:
            effects = Effects.from_file(file.section("effects"), design, sources, n_series)
        table = file.array("closures", (n_series + 1, None), kinds="b")
        screens = file.array("screens", (n_series, len(Screens._fields)))
        inputs = tuple(map(str, file.value("inputs", list)))
        return cls(Closures(Conditions(design, sources), table), effects, screens, inputs)


def _total(
    effects: Effects | None, panel: Panel, horizon: int, visible: Ints, inputs: tuple[str, ...]
) -> Floats:
    if effects is None:
        return np.zeros((len(panel), panel.values.shape[1] + horizon, 4))
    return effects.total(panel, horizon, visible, inputs)


@dataclass(frozen=True)
class Adjuster:
    """Learns an `Adjustment` from the ``training`` points of panels."""

    design: Design
    sources: tuple[str, ...]
    kinds: tuple[str, ...]
    n_series: int
    horizon: int

    def learn(
        self, panels: Shards[Panel], start: Start
    ) -> tuple[Adjustment, Shards[Prepared], LearnedEffects | None]:
        """The adjustment, the panels under it, and the effects with their uncertainty."""
        history = panels.map(lambda panel: panel.head(panel.training))
        spans = np.concatenate(history.collect(lambda p: np.c_[p.start, p.start + p.length]))
        design = self.design.over(_covered(spans))
        closures = learn_closures(history, Conditions(design, self.sources), self.n_series)

        def on_sale(panel: Panel) -> tuple[Panel, Screens]:
            shut = closures.closed(panel, 0) & (panel.values == 0)
            opened = np.where(shut, np.nan, panel.values)
            screens = Screens.of_zeros(panel.values, opened, panel.start, design)
            return replace(panel, values=screens.on_sale(panel.values, opened)), screens

        selling = history.map(on_sale)
        learned = self._effects(selling.map(lambda own: own[0]), design, start)
        effects = None if learned is None else learned.effects

        def measure(own: tuple[Panel, Screens]) -> tuple[Ints, Floats]:
            panel, screens = own
            total = _total(effects, panel, 0, panel.length, ())
            return panel.task, np.column_stack(screens.measured(panel.values, total, design))

        adjustment, horizon = (
            Adjustment(closures, effects, *selling.in_order(measure)),
            self.horizon,
        )
        prepared = panels.map(lambda panel: adjustment.prepare(panel, horizon, panel.training))
        return adjustment, prepared, learned

    def _effects(
        self, panels: Shards[Panel], design: Design, start: Start
    ) -> LearnedEffects | None:
        """A first fit shows each series' spikes, shocks and pace, and a second allows for them."""
        if not design.blocks and not self.sources:
            return None
        model = design, self.sources, self.kinds
        first = learn_effects(panels, *model, start, Whitening.usual(design, self.n_series))
        effects = first.effects
        calm = panels.map(lambda panel: _calmed(panel, effects))
        whitening = Whitening(*calm.in_order(lambda own: (own[0].task, *own[1])))
        return learn_effects(calm.map(lambda own: own[0]), *model, first.start, whitening)


def _calmed(panel: Panel, effects: Effects) -> tuple[Panel, Whitening]:
    """The panel without its spikes and one-off shocks, and how what is left wanders."""
    design, values = effects.design, panel.values
    total = effects.total(panel, 0, panel.length, INPUTS)
    ratios, unit = is_positive(values), series_unit(values)
    departure = screening.departures(screening.without_effects(values, total, ratios, unit), ratios)
    calm = np.where(departure > screening.spike_fence(departure)[:, None], np.nan, values)
    restarts = None
    if "year" in design.blocks or "cycle" in design.blocks:
        left = screening.without_effects(values, total[..., 2:], ratios, unit)
        week = design.calendar.week if "weekday" in design.blocks else 1
        year = design.year if "year" in design.blocks else design.season
        restarts = one_off_jumps(left, year, week)
        if week > 1:
            # The jump lies somewhere in the week before, or the week after.
            calm = np.where(restarts | np.roll(restarts, -week, axis=1), np.nan, calm)
    left = screening.without_effects(calm, total, ratios, unit)
    return replace(panel, values=calm, restarts=restarts), Whitening.of(left, design)


def _covered(spans: Ints) -> int:
    """The steps that lie in any of the (T, 2) ranges."""
    first, end = spans[np.argsort(spans[:, 0])].T
    reached = np.maximum.accumulate(end)
    return int(np.maximum(end - np.maximum(first, np.r_[first[0], reached[:-1]]), 0).sum())
