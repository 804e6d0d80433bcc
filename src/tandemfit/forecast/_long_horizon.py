"""The long-horizon benchmark protocol: fixed splits, standardised channels, every test window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._progress import progress
from tandemfit._sources.shards import Shards
from tandemfit.forecast._base import LEAD_IN, BaseForecaster
from tandemfit.forecast._data import Data
from tandemfit.forecast._engine import Naive
from tandemfit.forecast._series.grid import read_by_position
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.panel import Panel, look_ahead, observed_mean

_CHUNK_CELLS = 2**21


@dataclass(frozen=True)
class SplitScores:
    """Errors in standardised units, averaged over every test window, step and channel."""

    mse: float
    mae: float
    windows: int
    mse_by_step: Floats
    mse_by_series: Floats
    naive_mse: float
    """Of repeating the last value."""


def score_split(forecaster: BaseForecaster, table: Any, split: Sequence[int]) -> SplitScores:
    """Fit ``forecaster`` in place by the protocol, and score it on the test rows.

    ``split`` holds the rows at which training, validation and test end. Rows are taken by
    position, and the time column only names the season. The test rows are cut off before the
    forecaster sees anything, and it is not refitted on the validation rows.
    """
    forecaster._check_arguments()
    horizon = forecaster.horizon
    series, style = read_by_position(table, forecaster._roles)
    train_end, validation_end, test_end = _checked(split, horizon, int(series.lengths.min()))
    series = _standardised(series.resized(np.full(len(series), test_end)), train_end)
    visible = series.resized(np.full(len(series), validation_end))
    training = np.full(len(series), train_end)
    forecaster._fit(Data(Shards([visible]), series.calendar, style), training)

    predictor = forecaster._predictor
    engine, layer = predictor.engine, predictor.layer
    origins = np.arange(validation_end, test_end - horizon + 1)
    panels = series.panels(np.arange(len(series)), training, together=forecaster._together)
    sums, correct = np.zeros((4, len(series), horizon)), layer and layer.reading(panels)
    with progress("Scoring", len(series) * len(origins)) as advance:
        for panel in panels:
            chunk = max(_CHUNK_CELLS // (len(panel) * max(horizon, engine.context // 2)), 256)
            complete = np.flatnonzero(~np.isnan(panel.values).any(axis=0))
            for first in range(0, len(origins), chunk):
                at = np.tile(origins[first : first + chunk], (len(panel), 1))
                # What no forecast reads is cut off, up to a time at which every series has a value.
                unread = complete[complete <= at[0, 0] - predictor.context - LEAD_IN].max(initial=0)
                part = panel.head(at[:, -1] + horizon).since(int(unread), series.calendar.step)
                forecast = engine.forecast(part, at - unread)
                if correct:
                    forecast += correct(part, at - unread, forecast).forecast
                sums[:, panel.row] += _error_sums(forecast, part, at - unread)
                advance(at.size)
    count, squared, absolute, naive = sums
    if not count.any():
        raise TandemfitError("The test rows hold no value to score.")
    return SplitScores(
        mse=float(squared.sum() / count.sum()),
        mae=float(absolute.sum() / count.sum()),
        windows=len(origins),
        mse_by_step=squared.sum(axis=0) / np.maximum(count.sum(axis=0), 1),
        mse_by_series=squared.sum(axis=1) / np.maximum(count.sum(axis=1), 1),
        naive_mse=float(naive.sum() / count.sum()),
    )


def _error_sums(forecast: Floats, panel: Panel, origins: Any) -> Floats:
    """(4, B, H) counts, squared and absolute errors, and the naive forecast's squared errors."""
    truth = look_ahead(panel.values, origins, forecast.shape[2])
    scored = ~np.isnan(truth)
    error, naive = (
        np.where(scored, own - truth, 0) for own in (forecast, Naive(1).forecast(panel, origins))
    )
    squares = (np.einsum("bmh,bmh->bh", e, e) for e in (error, naive))
    return np.stack([scored.sum(axis=1), next(squares), np.abs(error).sum(axis=1), next(squares)])


def _checked(split: Sequence[int], horizon: int, rows: int) -> Sequence[int]:
    if len(split) != 3 or not 0 < split[0] < split[1] < split[2]:
        raise TandemfitError(
            "The split is three increasing row counts: where training, validation and test end."
        )
    if split[2] > rows:
        raise TandemfitError(f"The split needs {split[2]:,} rows, and a series has only {rows:,}.")
    sizes = np.diff([0, *split])
    for name, size in zip(("training", "validation", "test"), sizes, strict=True):
        if size < (needed := horizon + 2 * (name == "training")):
            raise TandemfitError(
                f"At horizon {horizon:,} the {name} part needs {needed:,} rows, and has {size:,}."
            )
    return split


def _standardised(series: SeriesSet, train_end: int) -> SeriesSet:
    values = series.values.reshape(len(series), -1)
    values = values - observed_mean(values[:, :train_end])[:, None]
    spread = np.sqrt(observed_mean(values[:, :train_end] ** 2))
    return replace(series, values=(values / np.where(spread > 0, spread, 1)[:, None]).ravel())
