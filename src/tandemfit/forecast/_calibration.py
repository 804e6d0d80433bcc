"""Bands for any engine, measured on its validation forecasts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit.forecast._engine import Engine, outlook_of
from tandemfit.forecast._windows import bands, counts
from tandemfit.forecast._windows.bands import Outlook, Situation, Spread, Traits
from tandemfit.forecast._windows.panel import Panel, look_ahead, validation_origins

# Errors at neighbouring origins are nearly the same, so more origins add cost and little else.
_ORIGINS = 128
_ERRORS = 2**14


@dataclass(frozen=True)
class Bands:
    steps: Spread
    totals: Spread
    traits: Floats
    """(T, 7) the `Traits` of the fitted series."""
    memory: int
    """The points that volatility looks back on."""
    season: int

    @property
    def horizon(self) -> int:
        return int(self.steps.growth.shape[1])

    def situation(self, outlook: Outlook, task: Ints, origins: Ints) -> Situation:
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
        return Situation(outlook, traits, origins, self.memory, self.season)

    def state(self) -> Section:
        arrays: dict[str, NDArray[Any]] = {"traits": self.traits}
        for name, own in ("steps", self.steps), ("totals", self.totals):
            parts = {"growth": own.growth, "cumulative": own.cumulative, "shape": own.shape}
            arrays |= {f"{name}/{part}": array for part, array in parts.items()}
        return {"memory": self.memory}, arrays

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int, horizon: int, season: int) -> "Bands":
        if file.value("memory", int) < 4:
            raise file.damaged("its bands look back on nothing")
        steps, totals = (
            Spread(
                name == "totals",
                file.array(f"{name}/growth", (n_series + 1, horizon), finite=True),
                file.numbers(f"{name}/cumulative", len(bands.EDGES)),
                file.numbers(f"{name}/shape", horizon, 2, low=0),
            )
            for name in ("steps", "totals")
        )
        traits = file.numbers("traits", n_series, len(Traits._fields))
        return cls(steps, totals, traits, file.value("memory", int), season)


def _traits(values: Floats, ends: Ints, season: int) -> Traits:
    return Traits.of(np.where(np.arange(values.shape[1]) < ends[:, None], values, np.nan), season)


@dataclass(frozen=True)
class _Errors:
    task: Ints
    held_out: Ints
    traits: Traits
    relative: tuple[Floats, ...]
    likelihoods: tuple[Floats, ...]
    """Both for single steps, then for totals."""


def calibrate(
    engine: Engine, panels: Shards[Panel], n_series: int, horizon: int, season: int
) -> Bands:
    """Measure the bands on the validation parts, which the engine must not have trained on."""
    memory, most = 4 * max(2 * season, horizon, 12), int(np.clip(_ERRORS // n_series, 8, _ORIGINS))

    def errors(panel: Panel) -> _Errors:
        origins, real = validation_origins(panel, horizon, most)
        outlook, truth = (
            outlook_of(engine, panel, origins),
            look_ahead(panel.values, origins, horizon),
        )
        truth[~real] = np.nan
        traits = _traits(outlook.values, panel.length, season)
        before = _traits(outlook.values, panel.training, season)
        before = before._replace(
            low=traits.low,
            whole=traits.whole,
            mean=traits.mean,
            grain=traits.grain,
            lumpiness=traits.lumpiness,
        )
        situation = Situation(outlook, before, origins, memory, season)
        found = zip(
            *(situation.errors(truth, totals=totals) for totals in (False, True)), strict=True
        )
        return _Errors(panel.task, panel.length - panel.training, traits, *found)

    measured = panels.map(errors)
    (traits,) = measured.in_order(lambda own: (own.task, np.stack(own.traits, axis=1)))
    steps, totals = (_spread(measured, horizon, totals=totals) for totals in (False, True))
    return Bands(steps, totals, traits, memory, season)


def _spread(measured: Shards[_Errors], horizon: int, *, totals: bool) -> Spread:
    sums, likelihoods, held_out = measured.total(
        lambda own: (
            bands.error_sums(own.relative[totals]).sum(axis=1),
            own.likelihoods[totals],
            int(own.held_out.sum()),
        )
    )
    pooled = bands.pooled_growth(*sums)

    def own_growth(own: _Errors) -> tuple[Ints, Floats, Floats]:
        growth = bands.own_growth(own.relative[totals], pooled, own.held_out)
        return own.task, growth, bands.error_histogram(own.relative[totals], growth)

    tasks, growths, histograms = zip(*measured.collect(own_growth), strict=True)
    growth = np.concatenate(growths)[np.argsort(np.concatenate(tasks))]
    histogram, sparse = np.sum(histograms, axis=0), likelihoods[-1].sum()
    # Errors from neighbouring origins and steps overlap; this is the share that counts.
    worth = min(
        held_out / (horizon if totals else np.sqrt(horizon)) / max(histogram.sum() + sparse, 1), 1
    )
    return Spread(
        totals,
        np.r_[growth, pooled[None].astype(np.float32)],
        bands.cumulative_share(histogram, worth * histogram.sum()),
        counts.likeliest(likelihoods, worth * sparse),
    )
