"""Conditions that have always meant zero: a flag, a holiday, a weekday, an hour."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.effects import ahead
from tandemfit.forecast._windows.panel import Panel, moving_mean, observed_mean

# A condition counts once its zeros had a chance of e^−10; one of the user's flags, at e^−5 in all.
_SURPRISE, _FLAG_SURPRISE = 10.0, 5.0
_LONGEST_CYCLE = 400


@dataclass(frozen=True)
class Conditions:
    """Variables with a few levels each. The levels of all are numbered through."""

    design: Design
    sources: tuple[str, ...]

    def of(self, panel: Panel, horizon: int) -> list[tuple[int, Ints]]:
        """Each variable's count of levels and its (B, n + horizon) level; known columns first."""
        design, known = self.design, ahead(panel.known, horizon)
        variables = []
        for source in dict.fromkeys(self.sources):
            own = known[..., np.equal(self.sources, source)]
            level = np.where((own == 1).any(axis=2), own.argmax(axis=2) + 1, own.shape[2] + 1)
            variables.append((own.shape[2] + 2, np.where(own.any(axis=2), level, 0)))
        times, places, row = design.times(panel, known.shape[1])
        season = design.season if design.season <= _LONGEST_CYCLE else 1
        phase = times.ticks // design.calendar.step % season
        timed = [(season, phase)]
        if "hour" in design.blocks:
            timed += [(7, times.weekday), (7 * season, times.weekday * season + phase)]
        for named in design.holidays, design.events:
            if named.names and design.calendar.step_days <= 1.5:
                on = design.on(named, times) > 0
                name = np.where(on.any(axis=1), on.argmax(axis=1) + 1, 0)
                timed += [(2, np.minimum(name, 1)), (len(named.names) + 1, name)]
        return variables + [(count, level[places][row]) for count, level in timed]


@dataclass(frozen=True)
class Closures:
    conditions: Conditions
    table: Bools
    """(T + 1, levels); the last row holds for every series."""

    def closed(self, panel: Panel, horizon: int) -> Bools:
        """(B, n + horizon)"""
        if not self.table.any():
            return np.zeros((len(panel), panel.values.shape[1] + horizon), dtype=bool)
        return _matches(self.table[panel.task], self.conditions.of(panel, horizon))

    def shared_flags(self) -> list[tuple[int, bool]]:
        """The known columns that close every series, and whether by being on."""
        sources, first, found = self.conditions.sources, 0, []
        for source in dict.fromkeys(sources) if self.table.size else ():
            own = np.flatnonzero(np.equal(sources, source))
            off, *on = self.table[-1, first : first + len(own) + 1]
            found += [(int(own[0]), False)] * bool(off and len(own) == 1)
            found += [(int(column), True) for column in own[on]]
            first += len(own) + 2
        return found


def _matches(table: Bools, variables: list[tuple[int, Ints]]) -> Bools:
    matches, first = np.zeros(variables[0][1].shape, dtype=bool), 0
    for count, level in variables:
        if (own := table[:, first : first + count]).any():
            matches |= np.take_along_axis(own, level, axis=1)
        first += count
    return matches


class _Tally:
    """The evidence in one panel."""

    def __init__(self, panel: Panel, conditions: Conditions) -> None:
        self.task, self.variables = panel.task, conditions.of(panel, 0)
        self.counts = [count for count, _ in self.variables]
        self.n_flags = len(set(conditions.sources))
        self.zero = panel.values == 0
        zeros = np.where(np.isnan(panel.values), np.nan, self.zero)
        # Zeros come in runs, so a time is surprising only if the times around it are not zero.
        half = max(min(conditions.design.season, _LONGEST_CYCLE), 14)
        padded = np.pad(zeros, ((0, 0), (0, half)), constant_values=np.nan)
        shares = observed_mean(zeros)[:, None], moving_mean(padded, 2 * half + 1)[:, half:]
        self.surprises = [-np.log(np.where(self.zero, share, 1)) for share in shares]
        self.against = self._by_level([~self.zero & ~np.isnan(zeros)] * 2)

    def _by_level(self, weights: list[Floats] | list[Bools]) -> Floats:
        sums, series = [], np.arange(len(self.task))[:, None]
        for number, (count, level) in enumerate(self.variables):
            own = weights[number >= self.n_flags].ravel()
            sums.append(np.bincount((series * count + level).ravel(), own, len(series) * count))
        return np.hstack([own.reshape(len(series), -1) for own in sums])

    def surprise(self, table: Bools) -> Floats:
        """(B, levels) of the zeros that ``table`` does not explain yet."""
        left = ~_matches(np.broadcast_to(table, self.against.shape), self.variables)
        return self._by_level([own * left for own in self.surprises])

    def own(self, shared: Bools) -> tuple[Ints, Bools]:
        table = np.tile(shared, (len(self.task), 1))
        while (
            found := _best(self.surprise(table) * (self.against == 0), _SURPRISE, self.counts)
        ).any():
            table |= found
        return self.task, table


def _best(surprise: Floats, needed: float | Floats, counts: list[int]) -> Bools:
    """(B, levels) those levels of the one variable that explains most, which are sure enough.

    One variable at a time, so that a holiday does not close a shop that only its flag closed.
    """
    sure, variable = surprise >= needed, np.repeat(np.arange(len(counts)), counts)
    totals = (surprise * sure) @ np.equal.outer(variable, np.arange(len(counts)))
    return np.asarray(sure & (variable == np.round(totals, 6).argmax(axis=1)[:, None]))


def learn_closures(history: Shards[Panel], conditions: Conditions, n_series: int) -> Closures:
    if not history.total(lambda panel: int((panel.values == 0).sum())):
        return Closures(conditions, np.zeros((n_series + 1, 0), dtype=bool))
    tallies = history.map(lambda panel: _Tally(panel, conditions))
    counts, n_flags = tallies.collect(lambda tally: (tally.counts, tally.n_flags))[0]
    never = tallies.total(lambda tally: tally.against.sum(axis=0)) == 0
    needed = np.repeat(
        np.where(np.arange(len(counts)) < n_flags, _FLAG_SURPRISE, _SURPRISE), counts
    )
    shared = np.zeros(len(never), dtype=bool)
    while never.any():
        surprise = tallies.total(lambda tally, table=shared: tally.surprise(table).sum(axis=0))  # type: ignore[misc]
        if not (found := _best((surprise * never)[None], needed, counts)[0]).any():
            break
        shared = shared | found
    (table,) = tallies.in_order(lambda tally: tally.own(shared))
    return Closures(conditions, np.r_[table, shared[None]])
