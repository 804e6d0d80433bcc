"""All that is settled before any window is regressed: closures, effects, spikes and deaths."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects import screening
from tandemfit.forecast._effects.closures import Closures, Conditions, learn_closures
from tandemfit.forecast._effects.days import NamedDays
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.effects import Effects, series_unit
from tandemfit.forecast._effects.learning import LearnedEffects, Start, is_positive, learn_effects
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows.panel import Panel

_LEAST_DAYS_DEAD = 14
_MOST_SPIKED = 0.1


@dataclass(frozen=True)
class Prepared:
    """A panel as the candidates see it."""

    panel: Panel
    """With its effects, and with ordinary values in place of spikes and closures."""
    closed: Bools
    """(B, n + horizon)"""
    spikes: Floats
    """(B, n) by how much each value was changed as a spike; mostly 0."""
    dead: Bools
    """(B, n) as of each point."""

    @property
    def genuine(self) -> Floats:
        """(B, n) the values, with NaN for those that were put in."""
        closed = self.closed[:, : self.spikes.shape[1]]
        return np.where(closed | (self.spikes != 0), np.nan, self.panel.values)


@dataclass(frozen=True)
class Adjustment:
    closures: Closures
    effects: Effects | None
    screens: Floats
    """(T, 4) whether spikes are told by ratios, the unit, the spikes' fence, and the patience."""

    @property
    def design(self) -> Design:
        return self.closures.conditions.design

    @property
    def context(self) -> int:
        """Closed points do not count towards a run of zeros, so more is kept than it needs."""
        patience = self.screens[:, 3]
        return (
            int(
                patience.max(initial=0, where=patience < np.inf)
                * (1 + 2 * self.closures.table.any())
            )
            + 1
        )

    def prepare(self, panel: Panel, horizon: int, visible: Ints) -> Prepared:
        """Series that were not fitted are measured on their first ``visible`` (B,) points."""
        closed, width = self.closures.closed(panel, horizon), panel.values.shape[1]
        shut = closed[:, :width] & (panel.values == 0)
        opened = replace(panel, values=np.where(shut, np.nan, panel.values))
        effects: Floats = np.zeros((*closed.shape, 2))
        if self.effects is not None:
            effects = self.effects.total(opened, horizon, visible)
        screens, past = self.screens[panel.task], effects[:, :width]
        if (unseen := panel.task < 0).any():
            history = opened.take(unseen).head(visible[unseen]).values
            screens[unseen] = _screens(history, past[unseen, : history.shape[1]], self.design)
        ratios, (unit, fence, patience) = screens[:, 0] > 0, screens.T[1:]
        left = screening.without_effects(opened.values, past, ratios, unit)
        spikes = screening.departures(left, ratios) > fence[:, None]
        dead, values = screening.zero_runs(opened.values) >= patience[:, None], panel.values
        if (replaced := spikes | shut).any():
            usual = screening.ordinary_values(np.where(spikes, np.nan, left), past, ratios)
            signed = np.logical_or.accumulate(values < 0, axis=1)
            values = np.where(replaced, np.where(signed, usual, np.maximum(usual, 0)), values)
        excess = np.where(spikes, panel.values - values, 0)
        return Prepared(replace(panel, values=values, effects=effects), closed, excess, dead)

    def parts(self, panel: Panel, horizon: int, visible: Ints) -> dict[str, Floats]:
        """(B, n + horizon, 2) effects by component, which add up to the prepared panel's."""
        if self.effects is None:
            return {}
        return self.effects.parts(_opened(panel, self.closures), horizon, visible)

    def state(self) -> Section:
        design = self.design
        sections = {"holidays": design.holidays.state(), "events": design.events.state()}
        if self.effects is not None:
            sections["effects"] = self.effects.state()
        header, arrays = nest(sections, blocks=list(design.blocks))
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
        design = Design(calendar, season, tuple(file.value("blocks", list)), holidays, events)
        effects = None
        if file.optional("effects", dict) is not None:
            effects = Effects.from_file(file.section("effects"), design, sources, n_series)
        table = file.array("closures", (n_series + 1, None), kinds="b")
        screens = file.array("screens", (n_series, 4))
        return cls(Closures(Conditions(design, sources), table), effects, screens)


def _opened(panel: Panel, closures: Closures) -> Panel:
    shut = closures.closed(panel, 0) & (panel.values == 0)
    return replace(panel, values=np.where(shut, np.nan, panel.values))


def _least_patience(design: Design) -> float:
    return max(_LEAST_DAYS_DEAD / design.calendar.step_days, 1) if design.calendar.dated else 1


def _screens(values: Floats, effects: Floats, design: Design) -> Floats:
    ratios, unit = is_positive(values), series_unit(values)
    left = screening.without_effects(values, effects, ratios, unit)
    fence = screening.spike_fence(screening.departures(left, ratios))
    return np.c_[ratios, unit, fence, screening.patience(values, _least_patience(design))]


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
        history = history.map(lambda panel: _opened(panel, closures))
        living = history.map(lambda panel: _living(panel, design))
        learned = self._effects(living, design, start)
        adjustment = self._screened(history, closures, learned)
        prepared = self._prepared(panels, adjustment)
        # A spike makes its series look noisy, which then leans on the others, if there are enough.
        if learned is not None and prepared.total(_spiked) > _MOST_SPIKED * self.n_series:
            calm = prepared.map(lambda own: _living(_genuine(own), design))
            learned = self._effects(calm, design, start)
            adjustment = self._screened(history, closures, learned)
            prepared = self._prepared(panels, adjustment)
        return adjustment, prepared, learned

    def _effects(
        self, living: Shards[Panel], design: Design, start: Start
    ) -> LearnedEffects | None:
        if not design.blocks and not self.sources:
            return None
        return learn_effects(living, design, self.sources, self.kinds, start)

    def _prepared(self, panels: Shards[Panel], adjustment: Adjustment) -> Shards[Prepared]:
        horizon = self.horizon
        return panels.map(lambda panel: adjustment.prepare(panel, horizon, panel.training))

    @staticmethod
    def _screened(
        history: Shards[Panel], closures: Closures, learned: LearnedEffects | None
    ) -> Adjustment:
        effects = None if learned is None else learned.effects

        def measure(panel: Panel) -> tuple[Ints, Floats]:
            total: Floats = np.zeros((*panel.values.shape, 2))
            if effects is not None:
                total = effects.total(panel, 0, panel.length)
            return panel.task, _screens(panel.values, total, closures.conditions.design)

        return Adjustment(closures, effects, *history.in_order(measure))


def _genuine(prepared: Prepared) -> Panel:
    return replace(prepared.panel, values=prepared.genuine).head(prepared.panel.training)


def _spiked(prepared: Prepared) -> int:
    """The series whose spikes outweigh all their other changes, and so have bent their effects."""
    panel = prepared.panel
    spikes = prepared.spikes * (np.arange(panel.values.shape[1]) < panel.training[:, None])
    changes = np.nansum(np.diff(panel.head(panel.training).values) ** 2, axis=1)
    return int((np.square(spikes).sum(axis=1) > changes / 2).sum())


def _living(panel: Panel, design: Design) -> Panel:
    """Without the zeros before a launch and after a death, which no effect has moved."""
    values = panel.values
    patience, runs = (
        screening.patience(values, _least_patience(design)),
        screening.zero_runs(values),
    )
    alive, sold = screening.lifetime(values), np.logical_or.accumulate(np.abs(values) > 0, axis=1)
    unborn = ~sold & ((~sold).sum(axis=1) >= patience)[:, None]
    dead = sold & ~alive & (runs[:, -1] >= patience)[:, None]
    return replace(panel, values=np.where(unborn | dead, np.nan, values))


def _covered(spans: Ints) -> int:
    """The steps that lie in any of the (T, 2) ranges."""
    first, end = spans[np.argsort(spans[:, 0])].T
    reached = np.maximum.accumulate(end)
    return int(np.maximum(end - np.maximum(first, np.r_[first[0], reached[:-1]]), 0).sum())
