"""Bands for any engine, measured on its validation forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit.forecast._engine import Engine, outlook_of
from tandemfit.forecast._windows import bands, counts
from tandemfit.forecast._windows.bands import Outlook, Situation, Spread, Traits, band_shares
from tandemfit.forecast._windows.panel import (
    Panel,
    before_a_step,
    look_ahead,
    observed_mean,
    validation_origins,
)

# Errors at neighbouring origins are nearly the same, so more origins add cost and little else.
_ORIGINS = 64
_ERRORS = 2**10
_BRIEF_HORIZONS = 3
_EARLIER_ORIGINS = 8
_COMMON = 0.5
_POWERS = (0.0, 0.25, 0.5)
_TIMES = 2**12


@dataclass(frozen=True)
class Bands:
    steps: Spread
    totals: Spread | None
    """None if the errors of running totals were not measured."""
    traits: Floats
    """(T, 8) the `Traits` of the fitted series."""
    memory: int
    """The points that volatility looks back on."""
    season: int
    disagreement: float = 1.0
    """The weight of the candidates' standard deviation beside the volatility."""
    power: float = 0.0

    @property
    def horizon(self) -> int:
        return int(self.steps.growth.shape[1])

    def bounds(
        self,
        outlook: Outlook,
        task: Ints,
        origins: Ints,
        levels: Sequence[float],
        quantiles: Sequence[float],
        totals: bool,
    ) -> Floats:
        """(2 levels + quantiles, B, m, H) each band's two ends, then the quantiles."""
        situation, ends = self._situation(outlook, task, origins), band_shares(levels)
        spread, traits = self.totals if totals else self.steps, situation.traits
        assert spread is not None
        found = spread.quantiles(situation, task, np.r_[ends, quantiles])
        # A band holds its forecast and has a width, also where nearly all values are zero.
        forecast, opened = outlook.forecast, ~outlook.closed
        if totals:
            forecast, opened = forecast.cumsum(axis=2), opened.cumsum(axis=2) > 0
        whole, grain = traits.whole[:, None, None] > 0, traits.grain[:, None, None]
        low = np.where(whole, np.floor(forecast + 1e-6), forecast)
        high = np.where(situation.sparse[..., None] & opened, np.maximum(forecast, grain), forecast)
        high = np.where(whole, np.ceil(high - 1e-6) + 0.0, high)
        found[: len(ends) : 2] = np.minimum(found[: len(ends) : 2], low)
        found[1 : len(ends) : 2] = np.maximum(found[1 : len(ends) : 2], high)
        return found

    def extremes(self, task: Ints) -> Floats:
        """(B, 2) the lowest and highest fitted value; NaN for a series that was not fitted."""
        return np.where(task[:, None] >= 0, self.traits[task, :2], np.nan)

    def _situation(self, outlook: Outlook, task: Ints, origins: Ints) -> Situation:
        """A fitted series keeps its traits, as far as its newer values allow."""
        own, fitted = (
            _traits(outlook.values, origins.min(axis=1), self.season),
            Traits(*self.traits[task].T),
        )
        merged = fitted._replace(
            low=np.minimum(own.low, fitted.low),
            high=np.maximum(own.high, fitted.high),
            whole=own.whole * fitted.whole,
        )
        traits = Traits(*np.where((task >= 0) & (fitted.change > 0), merged, own))
        return Situation(
            outlook, traits, origins, self.memory, self.season, self.disagreement, self.power
        )

    def state(self) -> Section:
        arrays: dict[str, NDArray[Any]] = {"traits": self.traits}
        for name, own in ("steps", self.steps), ("totals", self.totals):
            for part in ("growth", "edges", "cumulative", "shape") if own else ():
                arrays[f"{name}/{part}"] = getattr(own, part)
        header = {
            "memory": self.memory,
            "season": self.season,
            "disagreement": self.disagreement,
            "power": self.power,
        }
        return header, arrays

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int, horizon: int) -> "Bands":
        season = file.value("season", int)
        if file.value("memory", int) < 4 or not 1 <= season <= file.value("memory", int):
            raise file.damaged("its bands look back on nothing")

        def spread(name: str) -> Spread:
            edges = file.numbers(f"{name}/edges", None)
            return Spread(
                name == "totals",
                file.array(f"{name}/growth", (n_series + 1, horizon), finite=True),
                edges,
                file.numbers(f"{name}/cumulative", len(edges)),
                file.numbers(f"{name}/shape", horizon, 2, low=0),
            )

        totals = spread("totals") if file.section("totals").arrays else None
        traits = file.numbers("traits", n_series, len(Traits._fields))
        sizes = (
            file.value("memory", int),
            season,
            file.value("disagreement", float),
            file.value("power", float),
        )
        return cls(spread("steps"), totals, traits, *sizes)


def _traits(values: Floats, ends: Ints, season: int) -> Traits:
    return Traits.of(np.where(np.arange(values.shape[1]) < ends[:, None], values, np.nan), season)


@dataclass(frozen=True)
class _Errors:
    task: Ints
    held_out: Ints
    shocks: Floats
    traits: Traits
    relative: tuple[Floats, ...]
    likelihoods: tuple[Floats, ...]
    earlier: tuple[Floats, ...]
    """Each for single steps, then for totals."""


def calibrate(
    engine: Engine, panels: Shards[Panel], n_series: int, horizon: int, season: int
) -> Bands:
    """Measure the bands on the validation parts, which the engine must not have trained on."""
    memory, most = 4 * max(2 * season, horizon, 12), int(np.clip(_ERRORS // n_series, 12, _ORIGINS))

    # Volatility must be measured alike in validation and later, so on changes that both have.
    if panels.total(lambda panel: int(np.sign(panel.training - 1.5 * season).sum())) < 0:
        season = 1

    def tried(panel: Panel) -> tuple[Panel, Situation, Floats, int]:
        origins, real = validation_origins(panel, horizon, most)
        held_out, count = panel.length - panel.training, origins.shape[1]
        # So short a stretch may have been a calm one. The errors before it are the fit's own, and
        # so too small, but they can show that.
        brief = (held_out < _BRIEF_HORIZONS * horizon) & (panel.training > 2 * horizon)
        if brief.any():
            before = replace(
                panel, length=panel.training, training=np.maximum(panel.training // 2, 1)
            )
            earlier, counted = validation_origins(before, horizon, _EARLIER_ORIGINS)
            origins, real = np.c_[origins, earlier], np.c_[real, counted & brief[:, None]]
        outlook = outlook_of(engine, panel, origins)
        scored = real[..., None] & before_a_step(outlook.steps, origins, horizon)
        truth = np.where(scored, look_ahead(outlook.values, origins, horizon), np.nan)
        change = _traits(outlook.values, panel.training, season).change
        traits = _traits(outlook.values, panel.length, season)._replace(change=change)
        return panel, Situation(outlook, traits, origins, memory, season), truth, count

    trials = panels.map(tried)
    power = _likeliest_power(trials, horizon)

    def errors(trial: tuple[Panel, Situation, Floats, int]) -> _Errors:
        panel, situation, truth, count = trial
        situation, origins = replace(situation, power=power), situation.origins
        traits = _traits(situation.outlook.values, panel.length, season)
        found = [situation.errors(truth, count, totals=totals) for totals in (False, True)]
        return _Errors(
            panel.task,
            panel.length - panel.training,
            _shocks(panel, origins[:, :count], found[0][0]),
            traits,
            *zip(*found, strict=True),
        )

    measured = trials.map(errors)
    (traits,) = measured.in_order(lambda own: (own.task, np.stack(own.traits, axis=1)))
    # Errors that the series have in common are one draw, however many series there are. The fewer
    # horizons were held out, the less is known of their size.
    (total, squares, count), held_out = measured.total(lambda own: (own.shocks, own.held_out.sum()))
    common = (
        (total @ total - squares.sum())
        / max(count @ (count - 1), 1)
        * count.sum()
        / max(squares.sum(), 1e-9)
    )
    unsure = 1 + _COMMON * np.clip(common, 0, 1) / np.sqrt(max(held_out / n_series / horizon, 1))
    steps, totals = (_spread(measured, horizon, unsure, totals=totals) for totals in (False, True))
    return Bands(steps, totals, traits, memory, season, power=power)


def _likeliest_power(trials: Shards[tuple[Panel, Situation, Floats, int]], horizon: int) -> float:
    """How errors grow with the forecast: the posterior mean over a few powers."""

    def misfits(trial: tuple[Panel, Situation, Floats, int]) -> tuple[Floats, int]:
        panel, situation, truth, _ = trial
        each = [replace(situation, power=power).misfit(truth) for power in _POWERS]
        return np.stack(each, axis=1), int((panel.length - panel.training).sum())

    (sizes, logs, count), held_out = trials.total(misfits)
    loss = (count * np.log(np.maximum(sizes, 1e-300) / np.maximum(count, 1)) + logs).sum(axis=1)
    independent = min(held_out / np.sqrt(horizon) / max(count[0].sum(), 1), 1)
    return float(softmax(-independent * loss) @ _POWERS)


def _shocks(panel: Panel, origins: Ints, relative: Floats) -> Floats:
    """(3, times) sums, squares and counts of the series' mean errors, by the time of the origin."""
    mean = observed_mean(np.clip(relative, -20, 20).astype(np.float64), 2)
    time, seen = (panel.start[:, None] + origins) % _TIMES, mean != 0
    return np.stack([np.bincount(time[seen], own[seen], _TIMES) for own in (mean, mean**2, seen)])


def _spread(measured: Shards[_Errors], horizon: int, unsure: float, *, totals: bool) -> Spread:
    sums, earlier, likelihoods, held_out = measured.total(
        lambda own: (
            bands.error_sums(own.relative[totals]).sum(axis=1),
            bands.error_sums(own.earlier[totals]).sum(axis=1),
            own.likelihoods[totals],
            int(own.held_out.sum()),
        )
    )
    pooled = bands.pooled_growth(*sums)

    def own_growth(own: _Errors) -> tuple[Ints, Floats, Floats]:
        growth, unfitted = bands.own_growth(own.relative[totals], pooled, own.held_out)
        return own.task, growth, bands.error_histogram(own.relative[totals], unfitted)

    tasks, growths, histograms = zip(*measured.collect(own_growth), strict=True)
    growth = np.concatenate(growths)[np.argsort(np.concatenate(tasks))]
    histogram, sparse = np.sum(histograms, axis=0), likelihoods[-1].sum()
    # Errors from neighbouring origins and steps overlap; this is the share that counts.
    worth = min(
        held_out / (horizon if totals else np.sqrt(horizon)) / max(histogram.sum() + sparse, 1), 1
    )
    wider = np.maximum(bands.pooled_growth(*earlier) / pooled, 1) if earlier.any() else 1.0
    growth = np.maximum.accumulate(np.r_[growth, pooled[None]] * wider * unsure, axis=1).astype(
        np.float32
    )
    return Spread(
        totals,
        growth,
        bands.EDGES,
        bands.cumulative_share(histogram, worth * histogram.sum()),
        counts.likeliest(likelihoods, worth * sparse),
    )
