"""The sections of a forecast's report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._errors import TandemfitError
from tandemfit._text import Table, counted, format_percent
from tandemfit.forecast._backtest import Backtest
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._data import Data
from tandemfit.forecast._forecaster import Forecaster
from tandemfit.forecast._series.roles import DEFAULT_TARGET
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.plot._backtest import error_by_step
from tandemfit.report import _forecast_effects as effects
from tandemfit.report import _forecast_opening as opening
from tandemfit.report._figures import draw
from tandemfit.report._forecast_series import LEVELS, series_section
from tandemfit.report._notices import collect_notices
from tandemfit.report._page import Page, Section, Sentence
from tandemfit.report._tables import Column, Grid, columns_of, fixed, sortable
from tandemfit.report._wording import aligned, names, percent, settings_grid

_MOST_WINDOWS = 3
_EXPLAINED = 1
"""Series whose components are drawn."""


def forecast_page(model: BaseForecaster, data: Any, future: Any, notes: Sequence[str]) -> Page:
    backtest = data if isinstance(data, Backtest) else None
    findings = [Sentence("There is no backtest,", "since the report was not given the data.")]
    with collect_notices() as on_reading:
        history = backtest.data if backtest else _history(model, data)
    with collect_notices() as on_backtest:
        if backtest is None and data is not None and history is not None:
            try:
                backtest = _run_backtest(model, history)
            except TandemfitError as error:
                findings = [Sentence("There is no backtest.", str(error))]
    with collect_notices() as on_forecast:
        section, shown = series_section(model, history, future, backtest)
    learned = effects.learned_effects(model)
    sections = [
        section,
        *effects.effects_section(learned, shown[:_EXPLAINED]),
    ]
    if backtest is not None:
        findings = opening.opening(backtest)
        sections += [_backtest(backtest, on_backtest), *_by_series(backtest)]
    if model.__sklearn_is_fitted__():
        sections.append(_chosen(model))
    whole = history if data is not None else None
    sections.append(_input(model, whole, [*notes, *on_reading, *on_forecast]))

    n_series = len(model.series_ if history is None else history.census.labels)
    season = backtest.season if backtest else model.season_length_
    # The default name of the values says nothing about them.
    subject = (
        counted(n_series, "series", "series")
        if model.target_col == DEFAULT_TARGET
        else names([model.target_col])
    )
    return Page(
        f"Forecasting {subject}, {counted(model.horizon, 'step')} ahead",
        [
            type(model).__name__,
            counted(n_series, "series", "series"),
            f"frequency {model.freq_ if history is None else history.calendar.name}",
            f"a season of {season:,}" if season > 1 else "no season",
        ],
        [*effects.opening(learned), *findings],
        opening.comparison(backtest) if backtest else None,
        sections,
    )


def _history(model: BaseForecaster, data: Any) -> Data | None:
    _ = model._fitted  # refuses a model that is not fitted
    return model._history if data is None else model._recent(data)


def _run_backtest(model: BaseForecaster, history: Data) -> Backtest:
    # Holding out more than a third of a typical series would judge a much weaker model.
    room = int(np.median(history.census.lengths)) // (3 * model.horizon)
    windows = min(max(room, 1), _MOST_WINDOWS)
    return model._backtest(history, windows, level=LEVELS, refit=False)


def _backtest(backtest: Backtest, notices: Sequence[str]) -> Section:
    def by_step(ax: Axes) -> str:
        error_by_step(backtest, ax)
        seasonal = " and the seasonal naive one the last season" * (backtest.season > 1)
        return f"The naive forecast repeats the last value{seasonal}."

    def coverage(ax: Axes) -> str:
        table = backtest.by_step()
        for level in backtest.levels:
            held = 100 * table[f"coverage-{level:.10g}"]
            marker = "o" if len(table) <= 30 else ""
            (line,) = ax.plot(table["step"], held, marker=marker, ms=3.5, label=f"{level:g}% band")
            ax.axhline(level, color=line.get_color(), linestyle=":", linewidth=1)
        ax.set(xlabel="steps ahead", ylabel="actual values inside (%)", ylim=(None, 101))
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 0.99))
        return "A band that keeps its promise stays near its dotted line, give or take chance."

    figures = [draw("Error at each step", by_step)]
    if backtest.levels:
        figures.append(draw("How often the bands held", coverage))
    overall = backtest.overall().take(range(opening.n_models(backtest)))
    show = aligned(np.array(overall["mae"]))
    columns = [
        Column("Forecast", opening.MODEL_NAMES[: len(overall)], kind="label"),
        Column("WAPE", overall["wape"], format_percent),
        Column("MASE", overall["mase"], aligned(np.array(overall["mase"]))),
        Column("RMSSE", overall["rmsse"], aligned(np.array(overall["rmsse"]))),
        Column("MAE", overall["mae"], show),
        Column("RMSE", overall["rmse"], show),
        Column("Pinball", overall["pinball"], show),
        Column("Bias", overall["bias"], show),
        *_coverage_columns(backtest, overall),
    ]
    note = (
        "WAPE is the absolute error as a share of the actual values, so large series count most. "
        "MASE and RMSSE scale each series by its past seasonal changes, so all count alike. "
        "Pinball is the quantiles' loss. A positive bias means that forecasts ran high."
    )
    return Section(
        "Backtest", "How past forecasts fared", (), figures, notices, [_by_score(columns, note)]
    )


def _by_score(columns: Sequence[Column], note: str) -> Grid:
    """A row for each score, since a phone has room for three models but not for nine scores."""
    models, *scores = columns
    turned = [
        Column(name, [score.show(score.values[row]) for score in scores], str)
        for row, name in enumerate(models.values)
    ]
    return fixed(
        [Column("Score", [score.heading for score in scores], kind="label"), *turned], note
    )


def _coverage_columns(backtest: Backtest, table: Table) -> list[Column]:
    whole = partial(format_percent, decimals=0)
    return [
        Column(f"In {level:g}% band", table[f"coverage-{level:.10g}"], whole)
        for level in backtest.levels
    ]


def _by_series(backtest: Backtest) -> list[Section]:
    table = backtest.by_series()
    if len(table) == 1:
        return []
    gain, better, worse = opening.against_best_naive(backtest)
    naive = [("Naive", "naive_wape"), ("Seasonal naive", "seasonal_naive_wape")]
    columns = [
        Column("Series", table["series"], kind="label"),
        Column("MAE", table["mae"], aligned(table["mae"]), "Mean absolute error"),
        Column("WAPE", table["wape"], format_percent, "Absolute error as a share of actual"),
        *(
            Column(name, table[key], format_percent, minor=True)
            for name, key in naive[: opening.n_models(backtest) - 1]
        ),
        Column("Gain", gain, partial(format_percent, signed=True, decimals=0)),
        *(replace(column, minor=True) for column in _coverage_columns(backtest, table)[:1]),
        Column(
            "Against naive",
            np.select([better, worse], ["better", "worse"], ""),
            kind="tag",
            minor=True,
        ),
    ]
    note = (
        "Gain is the share of the better naive forecast's WAPE that the model saved. "
        "One series gives few values to score, so part of any difference is chance."
    )
    grid = sortable(columns, "series", np.nan_to_num(table["mae"]), keep=worse, note=note)
    return [Section("Series", "The error in each series", grids=[grid])]


def _chosen(model: BaseForecaster) -> Section:
    table: Table = model.summary()
    if not isinstance(model, Forecaster):
        grid = fixed(columns_of(table), table.note)
        return Section("Model", "How the network was trained", grids=[grid])
    weight = np.array(table["weight"])
    used = table.take(np.argsort(-weight, kind="stable")[: np.count_nonzero(weight >= 5e-4)])
    text = (
        f"Of {counted(len(table), 'forecast')} tried on the end of each series, the model averages "
        f"those below. Their weight goes to {_kinds_of_sharing(used, len(model.series_))}."
    )
    columns = [
        replace(column, minor=column.heading in ("transform", "alpha_shared", "alpha_task"))
        for column in columns_of(used)
    ]
    return Section("Sharing", "The sharing chosen", [text], grids=[fixed(columns, used.note)])


def _kinds_of_sharing(table: Table, n_series: int) -> str:
    shares: Counter[str] = Counter()
    rows = zip(table["weight"], table["alpha_shared"], table["alpha_task"], strict=True)
    for weight, shared, own in rows:
        if own is None:
            kind = "simple forecasts that need no regression"
        elif n_series == 1:
            kind = "regressions on the one series, which has none to share with"
        elif np.isinf(own):
            kind = "regressions that are the same for all series"
        elif np.isinf(shared):
            kind = "a separate regression for each series"
        else:
            kind = "regressions whose coefficients are partially pooled across series"
        shares[kind] += weight
    return " and to ".join(f"{kind} ({percent(share)})" for kind, share in shares.most_common())


def _input(model: BaseForecaster, history: Data | None, notes: Sequence[str]) -> Section:
    return Section(
        "Input",
        "What was done to the input",
        [] if history is None else [_extent(history)],
        notes=list(dict.fromkeys(notes)),
        grids=[settings_grid(model)],
    )


def _extent(history: Data) -> str:
    def count_missing(part: SeriesSet) -> int:
        return int(np.isnan(part.values).sum())

    census, calendar = history.census, history.calendar
    first = census.last - (census.lengths - 1) * calendar.step
    start, end = map(calendar.show, calendar.stamps(np.array([first.min(), census.last.max()])))
    lengths = " to ".join(dict.fromkeys(f"{n:,}" for n in np.sort(census.lengths)[[0, -1]]))
    missing = history.parts.total(count_missing)
    return f"The data runs from {start} to {end}, with {lengths} points in a series. " + (
        f"Missing values: {missing:,}." if missing else "No value is missing."
    )
