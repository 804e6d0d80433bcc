"""An engine with its intervals: all that turns series into forecasts, here or on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._levels import band_names
from tandemfit._sources.shards import Shards
from tandemfit.forecast._engine import Engine
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows import bands
from tandemfit.forecast._windows.panel import Panel, look_ahead, validation_origins

# Errors at neighbouring origins are nearly the same, so more origins add cost and little else.
_CALIBRATION_ORIGINS = 128


@dataclass(frozen=True)
class Predictor:
    engine: Engine
    bands: bands.Bands
    labels: Labels
    """The fitted series."""
    signed: Bools
    """(T + 1,) whether a fitted series has had a negative value; False for unseen ones."""
    together: bool
    """Whether the engine needs all series in one panel."""

    @property
    def horizon(self) -> int:
        return int(self.bands.growth.shape[1])

    def columns(
        self, series: SeriesSet, origins: Ints, levels: Sequence[float], name: str = "forecast"
    ) -> dict[str, Floats]:
        """(T, horizon) forecasts and bounds from (T,) origins, by the name of their column."""
        task = series.labels.index_in(self.labels)
        result = np.empty((1 + 2 * len(levels), len(series), self.horizon))
        for panel in series.panels(task, origins, together=self.together):
            at = origins[panel.row, None]
            forecast = self.engine.forecast(panel, at)
            before = np.arange(panel.values.shape[1]) < at
            signed = self.signed[panel.task] | ((panel.values < 0) & before).any(axis=1)
            floor = np.where(signed, -np.inf, 0)[:, None, None]
            forecast = np.maximum(forecast, floor)
            width = self.bands.half_widths(panel.values, panel.task, at, np.array(levels))
            result[0, panel.row] = forecast[:, 0]
            result[1::2, panel.row] = np.maximum(forecast - width, floor)[:, :, 0]
            result[2::2, panel.row] = (forecast + width)[:, :, 0]
        names = [bound for level in levels for bound in band_names(name, level)]
        return dict(zip([name, *names], result, strict=True))


def calibrate(
    engine: Engine, panels: Shards[Panel], n_series: int, horizon: int, season: int
) -> bands.Bands:
    """Measure the bands on the validation parts, which the engine must not have trained on."""
    memory = 4 * max(2 * season, horizon, 12)

    def errors(panel: Panel) -> tuple[Ints, Ints, Floats]:
        origins, counts = validation_origins(panel, horizon, _CALIBRATION_ORIGINS)
        error = look_ahead(panel.values, origins, horizon) - engine.forecast(panel, origins)
        error[~counts] = np.nan
        relative = bands.relative_errors(error, panel.values, origins, memory)
        return panel.task, panel.length - panel.training, relative

    measured = panels.map(errors)
    pooled = bands.pooled_growth(
        *measured.total(lambda part: bands.error_sums(part[2]).sum(axis=1))
    )

    def spread(part: tuple[Ints, Ints, Floats]) -> tuple[Ints, Floats, Floats, int]:
        task, held_out, relative = part
        own = bands.own_growth(relative, pooled, held_out)
        return task, own, bands.error_histogram(relative, own), int(held_out.sum())

    tasks, owns, histograms, held_out = zip(*measured.collect(spread), strict=True)
    growth = np.tile(pooled.astype(np.float32), (n_series + 1, 1))
    growth[np.concatenate(tasks)] = np.concatenate(owns)
    share = bands.cumulative_share(np.sum(histograms, axis=0), sum(held_out), horizon)
    return bands.Bands(growth, share, memory)
