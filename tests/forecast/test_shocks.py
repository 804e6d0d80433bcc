"""Steps, slumps, launches and stock-outs, drawn into panels whose true means are known."""

import warnings

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemfitWarning
from tandemfit.forecast import Forecaster
from tandemfit.forecast._effects import shocks
from tandemfit.forecast._windows import breaks, smoothing

pytestmark = pytest.mark.filterwarnings("error")
SHAPES = [("D", 7, 800, 28), ("W-MON", 52, 160, 13), ("MS", 12, 72, 6)]


def matrix(result, column="forecast"):
    return result[column].to_numpy().reshape(result["unique_id"].nunique(), -1)


def drawn(seed):
    """Means with a season, and noise to multiply them by."""
    random, (freq, season, length, horizon) = np.random.default_rng(seed), SHAPES[seed % 3]
    shape = random.choice([1, 4]), length + horizon
    wave = 1 + random.choice([0, 0.15]) * np.sin(2 * np.pi * np.arange(shape[1]) / season)
    mean = random.uniform(200, 2000, (shape[0], 1)) * wave
    return random, freq, length, horizon, mean, random.lognormal(0, 0.04, shape)


def check(long, freq, horizon, mean, noise, tolerance=0.1):
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        model = Forecaster(horizon).fit(long((mean * noise)[:, :-horizon], freq))
        miss = matrix(model.predict()) / mean[:, -horizon:] - 1
    assert np.abs(miss).mean(axis=1).max() < tolerance
    assert np.abs(miss).max() < 2 * tolerance
    return model


@pytest.mark.parametrize("seed", range(6))
def test_a_new_level_is_followed_within_a_few_steps(long, seed):
    random, freq, length, horizon, mean, noise = drawn(seed)
    mean[0, length - random.integers(4, 12) :] *= random.choice([0.3, 3])
    assert "new level" in check(long, freq, horizon, mean, noise).set_aside()["reason"]


@pytest.mark.parametrize(("freq", "length"), [("D", 400), ("W-MON", 130)])
def test_three_times_the_noise_is_a_step_after_five_values_but_not_after_three(long, freq, length):
    values = 100 + np.random.default_rng(0).normal(size=(100, length))
    values[:20, -5:] += 3
    values[20:40, -3:] += 3
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        moved = matrix(Forecaster(8).fit(long(values, freq)).predict()).mean(axis=1) - 100
    assert moved[:20].mean() == pytest.approx(3, rel=0.25)
    assert moved[20:40].mean() < 1.8
    assert np.sqrt(np.mean(moved[40:] ** 2)) < 0.3


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("lasts", [False, True])
def test_last_year_s_step_or_slump_does_not_come_back(long, seed, lasts):
    random, freq, length, horizon, mean, noise = drawn(seed)
    start = length - {"D": 365, "W-MON": 52, "MS": 12}[freq] + random.integers(1, horizon // 2)
    mean[:, start : None if lasts else start + 2 * horizon // 3] *= random.choice([0.2, 0.5])
    check(long, freq, horizon, mean, noise)


@pytest.mark.parametrize("seed", range(6))
def test_zeros_before_a_launch_and_in_a_stock_out_are_no_demand(long, seed):
    random, freq, length, horizon, mean, noise = drawn(seed)
    mean, noise = np.r_[mean, mean[:1]], np.r_[noise, noise[:1]]
    noise[-1, : length - random.integers(3, 20)] = 0
    back = length - random.integers(1, 5)
    noise[0, back - random.integers(2, 10) : back] = 0
    found = check(long, freq, horizon, mean, noise).set_aside()
    assert {"before launch", "stock-out"} <= set(found["reason"])


def test_a_stock_out_at_the_end_is_no_death(long):
    values = np.random.default_rng(0).poisson(50, (3, 200))
    values[0, -5:] = values[1, -21:] = 0
    with pytest.warns(TandemfitWarning, match="'s0' and 's1' look like a stock-out"):
        result = Forecaster(14).fit(long(values)).predict(quantiles=0.95)
    np.testing.assert_allclose(matrix(result)[0], 50, rtol=0.1)
    assert (np.diff(matrix(result)[1]) > -1).all()
    assert 25 < matrix(result)[1, -1] < 50 < matrix(result, "forecast-q-95")[1, -1]


def test_one_sale_after_many_zeros_is_no_launch(long):
    values = np.random.default_rng(0).poisson(0.3, (4, 120))
    values[0] = np.arange(120) == 118
    assert matrix(Forecaster(7).fit(long(values)).predict())[0].max() < 0.3


def test_a_launch_with_a_few_single_sales_gets_the_quantiles_of_a_count(long):
    values = np.random.default_rng(0).poisson(0.4, (30, 45))
    values[0] = np.arange(45) >= 42
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        result = Forecaster(6).fit(long(values, "MS")).predict(quantiles=0.9)
    assert 1 < matrix(result, "forecast-q-90")[0].max() < 5


def test_a_new_weekly_pattern_is_followed_after_three_weeks(long):
    weekend = np.arange(314) % 7 >= 5
    mean = np.tile(np.where(weekend, 450.0, 500), (8, 1))
    mean[0, -35:] = np.where(weekend[-35:], 150, 600)
    check(long, "D", 14, mean, np.random.default_rng(0).lognormal(0, 0.03, mean.shape))


@pytest.mark.parametrize(("count", "noise"), [(1, 0.02), (30, 0.2)])
def test_an_unfinished_last_period_is_no_fall(long, count, noise):
    values = 1000 * np.random.default_rng(0).lognormal(0, noise, (count, 60))
    values[:, -1] *= 0.5
    with pytest.warns(TandemfitWarning, match="as if its period were unfinished"):
        model = Forecaster(4).fit(long(values, "W-MON"))
    assert model.predict()["forecast"].mean() == pytest.approx(1000, rel=0.06)


def test_a_fall_that_comes_every_year_is_kept(long):
    values = np.where(np.arange(49) % 12 == 0, 500, 1000) + np.random.default_rng(0).normal(size=49)
    assert not len(Forecaster(4).fit(long(values[None], "MS")).set_aside())


def test_bulk_orders_that_recur_keep_their_mean(long):
    random, shape = np.random.default_rng(0), (10, 730)
    values = random.poisson(10, shape) + (random.random(shape) < 0.02) * 200
    result = Forecaster(14).fit(long(values)).predict(quantiles=0.5)
    assert result["forecast"].mean() == pytest.approx(values.mean(), rel=0.05)
    assert result["forecast-q-50"].mean() == pytest.approx(10, abs=2)


def test_one_odd_series_does_not_choose_for_the_others(long):
    random = np.random.default_rng(0)
    price = random.lognormal(0, 0.1, (31, 66))
    values = 1000 * price**-2 * random.lognormal(0, 0.1, price.shape)
    values[-1] = np.r_[random.uniform(0.1, 0.3, 50), random.uniform(20, 600, 16)]
    frame = long(values, "MS").assign(price=price.ravel())
    coming = frame["ds"] >= frame["ds"][60]
    model, plan = Forecaster(6, known="price").fit(frame[~coming]), frame[coming]
    with warnings.catch_warnings(action="ignore"):
        base, dearer = (
            matrix(model.predict(future=plan.assign(price=k * plan["price"])))[:-1]
            for k in (1, 1.1)
        )
    assert dearer.sum() / base.sum() == pytest.approx(1.1**-2, abs=0.025)
    assert np.abs(base / values[:-1, 60:] - 1).mean() < 0.1


def test_a_decline_among_steady_series_goes_on(long):
    random, mean = np.random.default_rng(0), np.full((20, 143), 500.0)
    mean[0] *= np.exp(-0.04 * np.maximum(np.arange(143) - 90, 0))
    frame = long((mean * random.lognormal(0, 0.05, mean.shape))[:, :130], "W-MON")
    forecast = matrix(Forecaster(13).fit(frame).predict())
    np.testing.assert_allclose(forecast[1:], 500, rtol=0.05)
    assert forecast[0, 0] == pytest.approx(mean[0, 130], rel=0.15)
    assert forecast[0, -1] < 0.8 * forecast[0, 0]


def test_a_saved_end_forecasts_as_the_whole_history_does(long):
    random = np.random.default_rng(0)
    values = np.exp(5 + random.normal(0, 0.02, (2, 800)).cumsum(axis=1))
    model = Forecaster(7).fit(frame := long(values))
    pd.testing.assert_frame_equal(model.predict(), model.predict(frame))


def test_smoothing_agrees_with_a_plain_loop():
    window = np.random.default_rng(0).normal(size=30).cumsum()
    window[[0, 11]] = np.nan
    forecasts, weights, discount = [], [], 0.5 ** (5 / 30)
    for alpha, beta, phi in smoothing.PACES:
        level, trend, errors = window[1], 0, []
        for x in window[2:]:
            level, trend = level + phi * trend, phi * trend
            if not np.isnan(x):
                errors.append(error := x - level)
                level, trend = (
                    level + max(alpha, 1 / (len(errors) + 1)) * error,
                    trend + beta * error,
                )
        recency = discount ** np.arange(len(errors))[::-1]
        weights.append((0.3 if beta else 1) * (recency @ np.square(errors)) ** -(recency.sum() / 2))
        forecasts.append(level + trend * np.cumsum(phi ** np.arange(1, 5)))
    expected = np.average(forecasts, 0, weights)
    np.testing.assert_allclose(smoothing.smoothed_forecast(window[None], 4)[0], expected)


def test_a_step_s_score_is_the_two_sample_t_statistic():
    from scipy.stats import ttest_ind

    values = np.random.default_rng(0).normal(size=40) + 20 * (np.arange(40) >= 35)
    scores, starts = breaks._scanned(values[None], np.zeros(1), np.full(1, np.inf), 1)
    assert scores[0, -1] == pytest.approx(ttest_ind(values[35:], values[14:35]).statistic)
    assert not starts.any()
    found = breaks.level_starts(values[None], np.ones(1), np.full(1, 8.0), 1)[0]
    assert list(found) == [0] * 37 + [35] * 3


def test_the_partition_is_the_best_of_all():
    values, previous = np.random.default_rng(0).normal(size=9), np.zeros((1, 10), np.intp)
    shocks._partition(values[None], np.full(1, 0.3), previous)

    def cost(cuts):
        return sum(0.3 + len(part) * part.var() for part in np.split(values, cuts))

    every = (np.flatnonzero([code >> bit & 1 for bit in range(8)]) + 1 for code in range(256))
    edges = [9]
    while edges[0]:
        edges.insert(0, previous[0, edges[0]])
    assert edges[1:-1] == list(min(every, key=cost))
