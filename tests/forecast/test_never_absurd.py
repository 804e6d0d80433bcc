"""Whatever the panel, a forecast stays near what its history supports, or its user is told."""

import warnings

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemfitWarning
from tandemfit.forecast import Forecaster

pytestmark = pytest.mark.filterwarnings("error")
YEAR = np.array([150, 190, 235, 310, 410, 460, 510, 480, 390, 295, 215, 610])


def test_a_covariate_that_the_season_explains(long):
    random, weekend = np.random.default_rng(8), np.arange(164) % 7 >= 5
    frame = long(100 - 30 * weekend + random.normal(0, 5, (5, 164))).assign(
        weekend=np.tile(weekend, 5)
    )
    coming = frame["ds"] >= frame["ds"][150]
    result = Forecaster(14, known="weekend").fit(frame[~coming]).predict(future=frame[coming])
    np.testing.assert_allclose(result["forecast"], 100 - 30 * frame["weekend"][coming], atol=6)


@pytest.mark.parametrize(("months", "noise"), [(14, 0.02), (15, 0.02), (16, 0.05), (17, 0.1)])
def test_series_of_little_over_a_year_repeat_it(long, months, noise):
    random = np.random.default_rng(months)
    mean = random.uniform(0.3, 1.5, (10, 1)) * np.resize(YEAR, months + 12)
    values = mean * (1 + noise * random.normal(size=mean.shape))
    result = Forecaster(12).fit(long(values[:, :months], "MS")).predict(level=90)
    np.testing.assert_allclose(result["forecast"], mean[:, months:].ravel(), rtol=0.1 + 2 * noise)
    truth = pd.Series(values[:, months:].ravel())
    assert truth.between(result["forecast-lo-90"], result["forecast-hi-90"]).mean() > 0.75


def test_one_series_whose_months_repeat_exactly(long):
    result = Forecaster(12).fit(long(np.resize(YEAR, (1, 18)), "MS")).predict()
    np.testing.assert_allclose(result["forecast"], np.roll(YEAR, -6), rtol=0.01)


@pytest.mark.parametrize(("back", "spike"), [(1, 5000), (4, 5000), (4, -5000), (2, 0)])
def test_a_recent_spike_is_left_out_and_named(long, seasonal, back, spike):
    values = seasonal(1, 107)
    history = values[:, :100].copy()
    history[0, -back] = spike
    model = Forecaster(7).fit(long(history))
    with pytest.warns(TandemfitWarning, match=f"such as {spike:,} at 2023-04-{12 - back:02}"):
        result = model.predict(level=80)
    np.testing.assert_allclose(result.iloc[:, 2:], np.tile(values[:, 100:].T, 3), atol=1.6)


def test_a_lasting_jump_and_regular_peaks_are_no_spikes(long):
    values = np.random.default_rng(0).normal(50, 1, (2, 200))
    values[0, -30:] += 500
    values[1, 4::10] += 500
    result = Forecaster(10, season_length=10).fit(long(values)).predict()["forecast"]
    np.testing.assert_allclose(result[[*range(10), 14]], 550, rtol=0.15)


@pytest.mark.parametrize(("freq", "length", "dead"), [("D", 200, 60), ("MS", 72, 20)])
def test_a_dead_product_stays_dead_until_it_sells(long, freq, length, dead):
    season = np.resize(YEAR[: 7 if freq == "D" else 12], length + 1)
    values = np.random.default_rng(0).poisson(season, (5, length + 1))
    values[0, -dead:-1] = 0
    model = Forecaster(6).fit(long(values[:, :-1], freq))
    with pytest.warns(TandemfitWarning, match="'s0' have lasted far longer"):
        assert (model.predict(quantiles=0.5).iloc[:6, 2:] == 0).all(axis=None)
    assert model.predict(long(values, freq))["forecast"][:6].sum() > 0


def test_a_product_of_the_summer_comes_back(long):
    days = pd.date_range("2020-01-01", "2023-06-21")
    values = np.random.default_rng(0).poisson(50, (3, len(days))) * np.isin(days.month, [6, 7, 8])
    result = Forecaster(21).fit(long(values[:, :-21], start=days[0])).predict(level=95)
    assert 35 < result["forecast"].mean() < 60
    assert (result["forecast-hi-95"] > 50).all()


def test_fast_growth_turns_into_a_line_and_is_pointed_out(long):
    noise = np.random.default_rng(0).normal(size=(5, 40))
    values = np.exp(0.2 * np.arange(40) + 0.01 * noise)
    model = Forecaster(24, season_length=1).fit(long(values))
    with pytest.warns(TandemfitWarning, match="far outside its history"):
        last = model.predict()["forecast"][23]
    assert 2 < last / values[0, -1] < 10  # undamped, 120


def generated(random):
    """A panel with some of everything that has thrown a forecast, and covariates to match."""
    freq, season = [("D", 7), ("W", 52), ("MS", 12), ("QS", 4), ("h", 24)][random.integers(5)]
    count, length = (
        random.choice([1, 3, 10]),
        int(season * random.uniform(0.6, 3) + random.integers(4, 40)),
    )
    horizon = int(random.integers(1, min(length - 2, 20)))
    steps, shape = np.arange(length + horizon), (count, length + horizon)
    pattern = random.normal(0, random.choice([0, 0.2, 0.6]), season)[steps % season]
    wander = random.normal(0, random.choice([0, 0.03]), shape).cumsum(axis=1)
    noise = random.normal(0, random.choice([0, 0.02, 0.3]), shape)
    values = np.exp(pattern + wander + noise + random.choice([0, -0.5, 0.5]) * steps / length)
    values = [
        values * 10.0 ** random.integers(-6, 9),
        values - 1,
        random.poisson(values * random.choice([0.1, 2, 50])) * 1.0,
        values * (steps < random.integers(length // 2, length)),
    ][random.integers(4)]
    values[:, 1:length][random.random((count, length - 1)) < random.choice([0, 0.1])] = np.nan
    known = [
        steps % season == 1,
        steps,
        1 + 1e-12 * random.normal(size=shape),
        random.lognormal(0, 1.5, shape),
        steps >= length - 2,
        np.sin(2 * np.pi * steps / season),
    ]
    chosen = {
        f"x{i}": np.broadcast_to(known[i], shape).ravel()
        for i in random.permutation(6)[: random.integers(3)]
    }
    return values, freq, horizon, chosen


@pytest.mark.parametrize("seed", range(30))
def test_generated_panels(long, seed):
    values, freq, horizon, known = generated(np.random.default_rng(seed))
    frame, past = long(values, freq).assign(**known), values[:, :-horizon]
    coming = frame["ds"] >= frame["ds"][past.shape[1]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TandemfitWarning)
        model = Forecaster(horizon, known=list(known)).fit(frame[~coming])
        plan = frame[coming] if known else None
        result = model.predict(future=plan, quantiles=[0.1, 0.5, 0.9], level=80, components=True)
    assert np.isfinite(result.iloc[:, 2:]).all(axis=None)
    forecast = result["forecast"].to_numpy().reshape(len(values), -1)
    assert (np.abs(forecast).max(axis=1) <= 3 * np.nanmax(np.abs(values), axis=1) + 1e-300).all()
    assert (forecast[np.nanmin(past, axis=1) >= 0] >= 0).all()
    assert (np.diff(result.filter(like="-q-")) >= 0).all()
    assert (
        result["forecast"]
        .between(result["forecast-lo-80"] - 1e-5, result["forecast-hi-80"] + 1e-5)
        .all()
    )
    parts = result.filter(like="component-").to_numpy()
    np.testing.assert_allclose(parts.sum(axis=1), forecast.ravel(), atol=1e-9 * np.abs(parts).max())
