"""Quantiles and bands hold what they say: of single steps and totals, of amounts and counts."""

import numpy as np
import pytest
from scipy import stats

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit.forecast import Forecaster
from tandemfit.forecast._windows import counts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def matrix(result, column):
    return result[column].to_numpy().reshape(result["unique_id"].nunique(), -1)


@pytest.mark.parametrize("lean", [1, -1])
def test_quantiles_lean_as_the_errors_do(long, lean):
    values = lean * np.random.default_rng(0).exponential(size=(100, 107)) - lean
    result = (
        Forecaster(7, season_length=1).fit(long(values[:, :100])).predict(quantiles=[0.1, 0.5, 0.9])
    )
    found = [matrix(result, f"forecast-q-{share}") for share in (10, 50, 90)]
    np.testing.assert_allclose(
        [np.mean(values[:, 100:] <= q) for q in found], [0.1, 0.5, 0.9], atol=0.06
    )
    low, middle, high = np.mean(found, axis=(1, 2))
    assert ((high - middle) / (middle - low)) ** lean > 1.7


def test_the_forecast_of_skewed_amounts_is_their_mean(long):
    values = np.random.default_rng(0).lognormal(3, 0.7, (60, 150))
    result = Forecaster(7, season_length=1, log=True).fit(long(values)).predict(quantiles=0.5)
    assert result["forecast"].mean() == pytest.approx(values.mean(), rel=0.05)
    assert result["forecast-q-50"].mean() == pytest.approx(np.exp(3), rel=0.1)


@pytest.fixture(scope="module", params=[0, 4])
def intermittent(request, long):
    """Single sales, or lumps of them; the model, and the 14 days that follow."""
    random = np.random.default_rng(0)
    sales = random.poisson(random.uniform(0.05, 0.6, (200, 1)), (200, 134))
    values = sales + random.poisson(request.param * sales)
    return Forecaster(14).fit(long(values[:, :120])), values[:, 120:]


def test_safety_stock_covers_two_weeks_of_intermittent_demand(intermittent):
    model, truth = intermittent
    totals = model.predict(quantiles=[0.5, 0.9], cumulative=True)
    stock = matrix(totals, "forecast-q-90")
    assert 0.87 <= np.mean(truth.sum(axis=1) <= stock[:, -1]) <= 0.96
    assert (np.diff(stock) >= 0).all()
    steps = model.predict(quantiles=0.9)
    np.testing.assert_allclose(matrix(totals, "forecast"), matrix(steps, "forecast").cumsum(axis=1))
    assert stock[:, -1].mean() < 0.7 * matrix(steps, "forecast-q-90").sum(axis=1).mean()
    assert steps["forecast"].mean() == pytest.approx(truth.mean(), rel=0.12)


def test_the_bands_of_counts_are_whole_have_a_width_and_hold_the_forecast(intermittent):
    model, truth = intermittent
    result = model.predict(level=[50, 95], quantiles=[0.5, 0.975])
    assert (result.iloc[:, 3:] % 1 == 0).all(axis=None)
    assert (result["forecast-q-50"] == 0).mean() > 0.8
    assert result["forecast"].between(result["forecast-lo-50"], result["forecast-hi-50"]).all()
    assert (result["forecast-lo-50"] < result["forecast-hi-50"]).all()
    assert 0.96 < np.mean(truth <= matrix(result, "forecast-q-97.5")) < 0.995


@pytest.mark.parametrize("walk", [False, True])
def test_totals_follow_how_errors_add_up(long, walk):
    noise = np.random.default_rng(0).normal(size=(200, 70))
    values = 100 + (noise.cumsum(axis=1) if walk else noise)
    result = (
        Forecaster(10, season_length=1).fit(long(values[:, :60])).predict(level=80, cumulative=True)
    )
    low, high = (matrix(result, f"forecast-{side}-80") for side in ("lo", "hi"))
    truth = values[:, 60:].cumsum(axis=1)
    np.testing.assert_allclose(((low <= truth) & (truth <= high)).mean(axis=0), 0.82, atol=0.09)


def test_a_flat_stretch_leaves_the_band_a_width(long):
    values = np.random.default_rng(0).normal(100, 5, (4, 200))
    values[0, 100:] = 100.5
    result = Forecaster(7).fit(long(values)).predict(level=80)
    assert (result["forecast-hi-80"] - result["forecast-lo-80"] > 0.1).all()


@pytest.mark.parametrize("level", [10, 10_000])
def test_after_a_long_stop_the_band_follows_the_volatility(long, level):
    values = level + 0.1 * np.random.default_rng(0).normal(size=(30, 150)).cumsum(axis=1)
    frame = long(values)
    frame = frame[(frame["unique_id"] >= "s10") | (frame["ds"] < frame["ds"][150 - 70])]
    with pytest.warns(TandemfitWarning, match="had no row"):
        result = Forecaster(7).fit(frame).predict(level=80, origin="common")
    width = (matrix(result, "forecast-hi-80") - matrix(result, "forecast-lo-80"))[:10]
    assert np.median(width) == pytest.approx(2 * 1.28 * 0.1 * np.sqrt(74), rel=0.35)


def test_count_quantiles_are_scipy_s():
    mean, shares = np.array([0.05, 0.7, 3, 40]), np.array([0.1, 0.5, 0.9, 0.99])
    found = counts.quantiles(mean, np.full(4, 2.0), np.tile([1.0, 0.1], (4, 1)), shares)
    variance = 2 * mean + 0.1 * mean**2
    expected = stats.nbinom.ppf(shares[:, None], mean**2 / (variance - mean), mean / variance)
    np.testing.assert_array_equal(np.ceil(found - 0.5), expected)


@pytest.mark.parametrize("share", [0, 1, 90, "0.5"])
def test_quantiles_are_shares(intermittent, share):
    with pytest.raises(TandemfitError, match="share above 0 and below 1"):
        intermittent[0].predict(quantiles=[share])
