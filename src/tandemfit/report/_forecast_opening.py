"""The first screen of a forecast's report: the backtest's findings in plain sentences."""

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._text import counted, format_number, format_percent
from tandemfit.forecast._backtest import Backtest
from tandemfit.report._page import Bar, Comparison, Sentence
from tandemfit.report._wording import names, percent

MODEL_NAMES = ("This model", "Naive", "Seasonal naive")
_NAIVE = ("repeating the last value", "repeating the last season")
_TIE = 0.01
"""Errors within this share of each other count as the same."""
_NEAR = 0.05
"""A band is about right within this share of its level, and within half of what it should miss."""


def opening(backtest: Backtest) -> list[Sentence]:
    overall = backtest.overall()
    wape, mae = overall["wape"][0], overall["mae"][0]
    if np.isnan(mae):
        return [Sentence("The backtest found no values to score.")]
    size = format_number(mae, 3) if np.isnan(wape) else f"{percent(wape)} of the actual values"
    windows = backtest.parts.collect(lambda part: part.origins.shape[1])[0]
    error = Sentence(
        f"Expect forecasts to be off by about {size}.",
        f"That is the mean absolute error{f' ({format_number(mae, 3)})' * bool(wape > 0)} in a "
        f"backtest: {counted(windows, 'window')} of {counted(backtest.horizon, 'step')}, forecast "
        "from earlier data alone.",
    )
    return [error, _against_naive(backtest), *_series(backtest), *_bands(backtest)]


def comparison(backtest: Backtest) -> Comparison | None:
    errors = backtest.overall()["wape"][: n_models(backtest)]
    if not np.isfinite(errors).all():
        return None
    bars = [Bar(name, e, format_percent(e)) for name, e in zip(MODEL_NAMES, errors, strict=False)]
    return Comparison("Error in the backtest", bars, "Absolute error as a share of actual (WAPE).")


def n_models(backtest: Backtest) -> int:
    """Without a season, the seasonal naive forecast is the naive one."""
    return 2 + (backtest.season > 1)


def against_best_naive(backtest: Backtest) -> tuple[Floats, Bools, Bools]:
    """(T,) the share of the better naive forecast's error that is saved; who is better; worse."""
    table = backtest.by_series()
    best = np.minimum(table["naive_wape"], table["seasonal_naive_wape"])
    own = table["wape"]
    gain = 1 - np.divide(own, best, out=np.full_like(best, np.nan), where=best > 0)
    return gain, own < (1 - _TIE) * best, own > (1 + _TIE) * best + 1e-9


def _against_naive(backtest: Backtest) -> Sentence:
    own, *naive = backtest.overall()["mae"][: n_models(backtest)]
    clauses = []
    for error, way in zip(naive, _NAIVE, strict=False):
        if np.isclose(own, error, rtol=_TIE, atol=0):
            clauses.append(f"about that of {way}")
        elif error == 0:
            clauses.append(f"higher than that of {way}, which is exact")
        else:
            side = "lower" if own < error else "higher"
            clauses.append(f"{percent(abs(1 - own / error))} {side} than that of {way}")
    if np.isclose(own, min(naive), rtol=_TIE, atol=0):
        claim = "A naive forecast does as well."
    elif own < min(naive):
        claim = f"The model beats the naive forecast{'s' * (len(naive) > 1)}."
    else:
        claim = "A naive forecast did better."
    return Sentence(claim, f"The model's error is {', and '.join(clauses)}.")


def _series(backtest: Backtest) -> list[Sentence]:
    gain, better, worse = against_best_naive(backtest)
    if len(gain) == 1 or not (better | worse).any():
        return []
    losers = np.flatnonzero(worse)[np.argsort(np.nan_to_num(gain[worse], nan=-np.inf))]
    labels = backtest.data.census.labels.values[losers].tolist()
    return [
        Sentence(
            f"It does better in {better.sum():,} of {len(gain):,} series",
            "than the best naive forecast for that series"
            + (f", and worse in {len(labels):,}: {names(labels)}." if labels else "."),
        )
    ]


def _bands(backtest: Backtest) -> list[Sentence]:
    if not backtest.levels:
        return []
    overall = backtest.overall()
    held = {level: overall[f"coverage-{level:.10g}"][0] for level in backtest.levels}
    first, *others = (
        f"{level:g}% band held {format_percent(share, decimals=0)}" for level, share in held.items()
    )
    gaps = [
        (share - level / 100) / min(_NEAR, (1 - level / 100) / 2) for level, share in held.items()
    ]
    verdict = (
        "too narrow" if min(gaps) < -1 else "wider than needed" if max(gaps) > 1 else "about right"
    )
    rest = "".join(f", and the {other}" for other in others)
    return [Sentence(f"The bands were {verdict}.", f"The {first} of the actual values{rest}.")]
