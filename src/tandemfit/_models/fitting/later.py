"""What carries over to rows after the training period, and how fast their errors grow.

Nothing is refitted. With the model's clock stopped at the end, what a row lacks is the work of
time. From several origins, that is forecast for the rows that follow, as the model would: by a
shared line in time, each task's own, and their recent levels. Those forecasts show how much of the
trend goes on, how much of a task's own effect lasts, and what is lost beyond the usual error.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.passes import gather, join_terms
from tandemfit._engine.posterior import left_out
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import sum_by
from tandemfit._families.sites import Normal, Sites
from tandemfit._models.fitted.automatic import Holes, Later, faded
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.automatic import as_encoded, linear_predictors, mean_loss
from tandemfit._sources.source import Source

_ROWS, _FEWEST_ROWS = 20_000, 30
_ORIGINS, _HORIZON = (0.4, 0.5, 0.6, 0.7, 0.8), 0.2
"""As shares of the rows."""
_RECENT = 0.1
"""The share of the period over which a row's say in the recent level falls to 1 / e."""
_LARGEST = 4.0
"""In standard deviations: an outlier is no drift."""
_SHARES = np.linspace(1, 0, 11)
_TREE_ODDS = 3.0
"""Trees cannot run away, so on later rows the odds of their weight are this much higher."""


def with_later(model: FittedModel, source: Source) -> FittedModel:
    """As it is, unless it has a clock, or a ``time`` by which its folds are blocks."""
    schema = model.schema
    if not source.has_rows or (schema.clock is None and not schema.layout.time):
        return model
    if (later := _later(model, gather(source.thinned(_ROWS)))) is None:
        return model
    return replace(
        _carrying(model, later), straight=model.straight and _carrying(model.straight, later)
    )


def _later(model: FittedModel, rows: Rows) -> Later | None:
    schema, clock = model.schema, -1 if model.schema.clock is None else model.schema.clock
    when = rows.x[:, clock] if clock >= 0 else np.asarray(rows.fold, float)
    start, end = map(float, schema.bounds[:, clock] if clock >= 0 else (0, when.max()))
    origins = np.unique(np.quantile(when, _ORIGINS, weights=rows.repeats, method="inverted_cdf"))
    if len(rows) < _FEWEST_ROWS or not len(origins := origins[origins < when.max()]):
        return None
    if len(origins) > 1 and origins[0] == when.min():
        origins = origins[1:]  # a line needs two times
    closed = _closed(model)
    fitted = linear_predictors(closed, rows, new=False)
    unit = model.noise(as_encoded(model, rows, new=False), fitted)
    history = _History.of(closed, rows, (when - end) / (end - start), fitted, unit)
    found = _Forecasts(*join_terms([*map(history.forecasts, (origins - end) / (end - start))]))
    step = float(np.average(found.ahead, weights=found.weight.sum(axis=1)))
    steps = found.ahead / step if clock >= 0 else np.ones(len(found.ahead))
    grid = list(product(_SHARES if clock >= 0 else [0.0], _SHARES))
    errors = np.array([found.error(trend, faded(kept, steps)) for trend, kept in grid])
    # Rounding must not decide between shares that make no difference.
    best = int(np.log(errors + 1e-300).sum(axis=1).round(9).argmin())
    excess = np.maximum(errors[best] - np.average(found.usual, 0, found.weight), 0)
    if not history.bends:
        # A line falls further behind the longer its past, of which the forecasts had only a part.
        excess /= np.mean(_ORIGINS)
    # A task whose effects fade gets that share of a new task's variance already.
    fading = (1 - grid[best][1]) * np.average(np.square(history.own), 0, history.weight)
    moves = (sign * np.sqrt(excess * unit) for sign in (-1, 0, 1))
    below, at, above = (mean_loss(model, rows, Normal(fitted + own, 0 * own)) for own in moves)
    trees = [own.share for curves in model.terms.curves for own in curves.trees if own]
    drift, holes = _holes(schema, rows, when > origins[-1])
    return Later(
        clock=clock,
        start=start,
        end=end,
        step=step * (end - start),
        trend=float(grid[best][0]),
        tree_factor=_TREE_ODDS / (1 + (_TREE_ODDS - 1) * float(np.mean(trees or 1))),
        drift=drift,
        variance=np.maximum(excess - fading, 0) / Later.growth(np.ones(1))[0],
        loss=model.known_task_error + np.maximum((below + above) / 2 - at, 0),
        persistence=float(grid[best][1]),
        last_year=float(np.clip(2 - (end - start), 0, 0.5)) * _has_seasons(schema),
        from_forecasts=True,
        holes=holes,
    )


def _closed(model: FittedModel) -> FittedModel:
    """Without trees, and with one blend for all tasks, so that only their own effects differ.

    Trees remember the shocks of their rows' dates, and would flatter the prediction for a new task.
    """
    assert model.automatic is not None
    curves = tuple(replace(own, trees=(None,) * len(own.trees)) for own in model.terms.curves)
    share = model.automatic.straight_share
    share = None if share is None else share[[0, 0]]
    automatic = replace(model.automatic, new_task_trees=(), straight_share=share)
    return replace(model, terms=replace(model.terms, curves=curves), automatic=automatic)


def _has_seasons(schema: Schema) -> bool:
    names = (name for name, span in schema.encoder.spans.items() if span.start == schema.clock)
    return any("season" in schema.layout.cycles.get(name, ()) for name in names)


def _carrying(model: FittedModel, later: Later) -> FittedModel:
    assert model.automatic is not None
    return replace(model, automatic=replace(model.automatic, later=later))


class _Forecasts(NamedTuple):
    """Of rows after an origin. Arrays are (n, K), in units of the tasks' noise."""

    left: Floats
    """What the shared level at the origin leaves."""
    own: Floats
    """The task's departure from that level."""
    shared_trend: Floats
    own_trend: Floats
    usual: Floats
    """The squared error where time does not matter."""
    weight: Floats
    ahead: Floats
    """(n,)"""

    def error(self, trend: float, kept: Floats) -> Floats:
        """(K,) if this share of the ``trend`` goes on, and ``kept`` (n, 1) of a task's effect."""
        left = self.left - trend * self.shared_trend - kept * (self.own + trend * self.own_trend)
        return np.asarray(np.average(np.square(left), axis=0, weights=self.weight))


@dataclass(frozen=True)
class _History:
    """Working rows. Arrays are (n, K), in units of the tasks' noise."""

    task: Ints
    group: Ints
    time: Floats
    """(n,) from −1 to 0."""
    weight: Floats
    residual: Floats
    moved: Floats
    """The residual, plus what the clock adds to the prediction."""
    own: Floats
    """What knowing its task adds to that."""
    trends: bool
    """Whether the model has lines in time."""
    bends: bool
    """Whether it also follows the recent level."""

    @classmethod
    def of(
        cls, model: FittedModel, rows: Rows, time: Floats, fitted: Floats, noise: Floats
    ) -> Self:
        """Given the ``fitted`` linear predictors, and each row's ``noise`` variance."""
        sites, stopped = model.family.sites(rows, Normal(fitted, 0 * fitted), Sites.none()), fitted
        weight = sites.precision * (rows.repeats / left_out(rows))[:, None]
        unit = np.sqrt(noise) + 1e-9 * np.abs(fitted).mean(axis=0) + 1e-150
        if (clock := model.schema.clock) is not None:
            rows = replace(rows, x=rows.x.copy())
            rows.x[:, clock] = model.schema.bounds[1, clock]
            stopped = linear_predictors(model, rows, new=False)
        residual, largest = (sites.response - fitted) / unit, _LARGEST / np.sqrt(sites.precision)
        residual = np.clip(residual - np.median(residual, axis=0), -largest, largest)
        residual -= np.average(residual, 0, weight)
        moved = residual + (fitted - stopped) / unit
        own = (stopped - linear_predictors(model, rows, new=True)) / unit
        trends, bends = clock is not None, clock is not None and bool(model.terms.curves)
        return cls(
            rows.task,
            model.schema.groups[rows.task],
            time,
            weight,
            residual,
            moved,
            own,
            trends,
            bends,
        )

    def sums(self, values: Floats) -> Floats:
        """Over each row's task."""
        return sum_by(self.task, values, int(self.task.max()) + 1)[self.task]

    def shared(self, values: Floats, weight: Floats) -> Floats:
        """The mean in each row's group."""
        sums = sum_by(self.group, np.stack([weight * values, weight], 1), int(self.group.max()) + 1)
        return np.asarray(sums[:, 0] / (sums[:, 1] + 1e-300))[self.group]

    def forecasts(self, origin: float) -> _Forecasts:
        after, sums = self.time > origin, self.sums
        time = self.trends * (self.time[:, None] - origin)
        past, whole = self.weight * ~after[:, None], sums(self.weight) + 1e-300
        noise = np.average(np.square(self.residual), 0, self.weight) * self.weight.mean(axis=0)
        noise += 1e-300
        level = sums(self.weight * self.own) / whole
        shrinkage = noise / (np.average(np.square(level), 0, self.weight) + 1e-9 * noise)

        # The shared line, through the origin.
        centred = time - np.sum(past * time, 0) / past.sum(axis=0)
        slope = np.sum(past * centred * self.moved, 0) / (np.sum(past * centred**2, 0) + 1e-9)
        shared = self.shared(self.moved - slope * time, past)
        left = self.moved + level - shared - slope * time

        # Each task's own, shrunk.
        mass = sums(past)
        within = time - sums(past * time) / (mass + 1e-300)
        scatter, cross = sums(past * within**2), sums(past * within * left)
        # The variance of the tasks' slopes, by moments. Each task counts once.
        once = past / (mass + 1e-300) * (scatter > 1e-9 * mass)
        explained = np.sum(once * (cross**2 / (scatter + 1e-300) - noise), axis=0)
        spread = explained.clip(0) / (np.sum(once * scatter, axis=0) + 1e-300)
        slopes = cross * spread / (scatter * spread + noise)
        own = sums(past * left) / (mass + shrinkage) + slopes * (within - time)

        if self.bends:
            left = left - own - slopes * time
            recent = past * np.exp(time.clip(max=0) / _RECENT)
            shared = shared + (lately := self.shared(left, recent))
            own = own + sums(recent * (left - lately)) / (sums(recent) + shrinkage)

        known, count = mass > 0, self.weight.sum(axis=1)[after]
        share = min(_HORIZON * self.weight.sum() / count.sum(), 1)
        last = np.quantile(self.time[after], share, weights=count, method="inverted_cdf")
        found = (
            self.moved + known * self.own - shared,
            own + known * (self.own - level),
            slope * time,
            slopes * time,
            np.square(self.residual / (1 - known * self.weight / (whole + shrinkage)).clip(0.5)),
            self.weight,
            self.time - origin,
        )
        return _Forecasts(*(values[after & (self.time <= last)] for values in found))


def _holes(schema: Schema, rows: Rows, recent: Bools) -> tuple[Floats, Holes | None]:
    """A task's mean, which fills its holes, is moved to where the ``recent`` (n,) rows lie.

    A kind of hole that had died out by then says nothing of a later one, so its flag fades too.
    """
    if schema.means is None:
        return np.zeros(schema.n_features), None
    count, (gain, flag_gain) = rows.repeats * recent, np.ones((2, schema.n_features))
    now, before = (np.average(x, 0, count) for x in (rows.x, schema.means[rows.task]))
    # In proportion to the distance from the nearer bound, or large tasks' drift would swamp small.
    low, high = schema.bounds
    bound = np.where(before - low <= high - before, low, high)
    np.divide(
        now - bound, before - bound, out=gain, where=abs(before - bound) > 1e-9 * (high - low)
    )
    for name in schema.layout.flagged & schema.encoder.spans.keys():
        flag = rows.x[:, column := schema.encoder.spans[name].stop - 1]
        seen, expected = flag[recent].sum(), flag.mean() * recent.sum()
        flag_gain[column] = min((seen + 3 * np.sqrt(seen + 1)) / (expected + 1e-300), 1)
    return bound * (1 - gain), Holes(gain, flag_gain, schema.means[-1])
