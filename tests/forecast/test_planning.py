"""The weekly job: new rows, abnormal periods, caps, what-ifs, weather and lead times."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import poisson

from tandemfit import TandemfitError, TandemfitWarning, load
from tandemfit.forecast import Forecaster

pytestmark = pytest.mark.filterwarnings("error")


def matrix(result, column="forecast"):
    return result[column].to_numpy().reshape(result["unique_id"].nunique(), -1)


@pytest.mark.parametrize("rate", [0.5, 50])
def test_new_rows_join_the_saved_history(long, rate):
    frame = long(np.random.default_rng(0).poisson(rate, (5, 207)))
    new = frame["ds"] >= frame["ds"][200]
    model = pickle.loads(pickle.dumps(Forecaster(7).fit(frame[~new])))
    expected = model.predict(frame, quantiles=0.9)
    for rows in frame[new], frame[frame["ds"] >= frame["ds"][190]]:
        pd.testing.assert_frame_equal(model.predict(rows, quantiles=0.9), expected)
    with pytest.warns(TandemfitWarning, match="count as gaps"):
        model.predict(frame[frame["ds"] >= frame["ds"][203]])
    with pytest.warns(TandemfitWarning, match="too long after"):
        model.predict(frame.assign(ds=frame["ds"] + pd.Timedelta(days=2000)))


def test_excluded_periods_teach_nothing(long, seasonal, tmp_path):
    frame = long(seasonal(3, 100))
    periods = pd.DataFrame(
        {"start": ["2023-01-01", "2023-03-25"], "end": ["2023-01-09", "2023-04-05"]}
    ).assign(unique_id=[None, "s1"])
    odd = (frame["ds"] <= "2023-01-09") | (
        frame["ds"].between("2023-03-25", "2023-04-05") & (frame["unique_id"] == "s1")
    )
    spoiled = frame.assign(y=frame["y"] + odd * np.arange(len(frame)))
    model = Forecaster(7, exclude=periods).fit(spoiled)
    with pytest.warns(TandemfitWarning, match="missing values"):
        expected = Forecaster(7).fit(frame[~odd]).predict(level=80)
    pd.testing.assert_frame_equal(model.predict(level=80), expected)
    model.save(tmp_path / "model.npz")
    copy = load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(copy.predict(spoiled, level=80), expected)
    assert copy.set_aside().to_records() == model.set_aside().to_records()
    assert list(model.set_aside()["steps"]) == [8, 8, 12, 8]
    assert "Set aside: excluded, 36 steps of 3 series." in str(copy.summary())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclude": ["2023-01-01"]}, "must be a frame"),
        ({"exclude": pd.DataFrame({"start": ["2023-01-05"]})}, "'end'"),
        ({"exclude": pd.DataFrame({"start": ["2023-01-05"], "end": ["2023-01-04"]})}, "before it"),
        (
            {"exclude": pd.DataFrame({"start": ["2020-01-01"], "end": ["2030-01-01"]})},
            "every value",
        ),
        ({"cap": np.nan}, "cap must be a number"),
        ({"cap": "room"}, "'room'"),
    ],
)
def test_periods_and_caps_that_cannot_be_used(long, seasonal, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        Forecaster(3, **arguments).fit(long(seasonal(1, 30)))


@pytest.mark.parametrize("cap", [55, "room"])
def test_nothing_passes_a_cap(long, cap):
    frame = long(np.arange(50.0) + np.random.default_rng(0).normal(size=(2, 50))).assign(room=55)
    model = pickle.loads(pickle.dumps(Forecaster(14, cap=cap).fit(frame)))
    result = model.predict(level=95, components=True)
    assert (
        result["forecast"].min() < result["forecast"].max() == result["forecast-hi-95"].max() == 55
    )
    np.testing.assert_allclose(result.filter(like="component").sum(axis=1), result["forecast"])
    assert model.predict(quantiles=0.99, cumulative=True)["forecast-q-99"].max() <= 14 * 55
    if cap == "room":
        assert model.predict(future=result.assign(room=52))["forecast"].max() == 52
        assert not len(model.effects())


def test_a_share_levels_off_and_a_line_does_not(long):
    noise = np.random.default_rng(0).normal(0, 0.5, (1, 200))
    share = long(100 / (1 + np.exp(3.2 - np.arange(200) / 36)) + noise)
    with pytest.warns(TandemfitWarning, match="level off like a share"):
        assert Forecaster(120).fit(share).predict(level=80)["forecast-hi-80"].max() == 100
    line = long(np.linspace(5, 92, 200) + noise)
    assert Forecaster(60).fit(line).predict()["forecast"].max() > 110


def test_the_parts_of_a_hierarchy_end_together(long, seasonal):
    frame = long(seasonal(3, 60)).replace({"s0": "all", "s1": "all/a", "s2": "all/b"})[:-3]
    model = Forecaster(4).fit(frame)
    with pytest.warns(TandemfitWarning, match="'all/b' had no row"):
        assert model.predict()["ds"].nunique() == 4
    assert model.predict(origin="own")["ds"].nunique() == 7


def priced(long, price, elasticity, noise):
    values = 100 * price**elasticity * np.random.default_rng(1).lognormal(0, noise, price.shape)
    frame = long(values).assign(price=5 * price.ravel(), note="")
    coming = frame["ds"] >= frame["ds"][price.shape[1] - 7]
    model, plan = Forecaster(7, known="price").fit(frame[~coming]), frame[coming]
    low, high = (model.predict(future=plan.assign(price=p))["forecast"].sum() for p in (4.95, 5.05))
    return model, np.log(high / low) / 0.02


def test_what_ifs_agree_with_the_elasticity(long):
    model, what_if = priced(long, np.random.default_rng(0).lognormal(0, 0.1, (6, 200)), -2, 0.1)
    assert model.effects()["elasticity"][0] == pytest.approx(-2, abs=0.15)
    assert what_if == pytest.approx(-2, abs=0.15)
    assert "Unused: 'note'." in str(model.summary())


@pytest.mark.parametrize("seed", range(3))
def test_a_price_that_hardly_moved_gets_no_wild_effect(long, seed):
    rise = np.arange(300) > np.random.default_rng(seed).integers(50, 250, (4, 1))
    model, what_if = priced(long, 0.99 + 0.02 * rise, -1, 0.5)
    effects = model.effects()
    assert abs(what_if) < 2
    assert what_if == pytest.approx(effects["elasticity"][0], abs=0.5)
    assert effects["lower"][0] < -20 < effects["upper"][0]


@pytest.fixture(scope="module")
def load_by_hour(long):
    """Cooling that follows the last hours' heat, by day far more than by night."""
    random, hours = np.random.default_rng(0), np.arange(24 * 70)
    heat = 20 + lfilter([0.8], [1, -0.98], random.normal(size=len(hours)))
    day = (hours % 24 >= 9) & (hours % 24 < 19)
    felt = np.maximum(pd.Series(heat).rolling(3, min_periods=1).mean().to_numpy() - 20, 0)
    mean = 1000 + 200 * day + np.where(day, 80, 10) * felt
    frame = long((mean + random.normal(0, 10, len(hours)))[None], "h").assign(heat=heat, mean=mean)
    return frame[:-240], frame[-240:]


def test_weather_acts_by_the_hour(load_by_hour, tmp_path):
    history, plan = load_by_hour
    model = Forecaster(48, known="heat").fit(history)
    assert "trees" in model.summary()["strategy"]
    fitted = model.fitted(pd.concat(load_by_hour))[-240:]
    assert np.abs(fitted["forecast"] - plan["mean"].to_numpy()).mean() < 30
    result = model.predict(future=plan, level=80)
    assert np.abs(result["forecast"] - plan["mean"].to_numpy()[:48]).mean() < 30
    model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(
        load(tmp_path / "model.npz").predict(future=plan, level=80), result
    )


def test_a_backtest_of_totals_sums_the_steps(long, seasonal):
    frame = long(seasonal(3, 70) + np.random.default_rng(0).normal(size=(3, 70)) * [[0], [3], [1]])
    model, names = Forecaster(5), ["y", "forecast", "naive"]
    steps = model.cross_validation(frame, 2)
    totals = model.cross_validation(frame, 2, quantiles=0.95, cumulative=True)
    np.testing.assert_allclose(
        totals[names], steps.groupby(["unique_id", "cutoff"])[names].cumsum()
    )
    scores = model._backtest(frame, 2, quantiles=0.95, cumulative=True)
    assert scores.overall()["service-95"][0] == (totals["y"] <= totals["forecast-q-95"]).mean()
    assert (np.diff(scores.worst_first()["mase"]) <= 0).all()


def test_slow_movers_get_the_stock_that_they_need(long):
    random = np.random.default_rng(1)
    rate = random.gamma(1, 0.5, (80, 1))
    model = Forecaster(14).fit(long(random.poisson(rate, (80, 300))))
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        stock = matrix(model.predict(quantiles=0.9, cumulative=True), "forecast-q-90")[:, -1:]
    assert poisson.cdf(stock, 14 * rate).mean() > 0.89
    assert stock.mean() < 1.1 * poisson.ppf(0.9, 14 * rate).mean()


def test_seasonal_items_get_the_stock_of_their_season(long):
    weeks = pd.date_range(end="2024-09-23", periods=150, freq="W-MON")
    rate = 60 * np.where(np.arange(20)[:, None] < 3, weeks.month >= 10, 1)
    frame = long(np.random.default_rng(0).poisson(rate), "W-MON", weeks[0])
    result = Forecaster(13).fit(frame).predict(quantiles=0.95)
    assert matrix(result)[:3, 1:].mean() == pytest.approx(60, rel=0.1)
    assert 68 < matrix(result, "forecast-q-95")[:3, 1:].mean() < 100


def test_nights_do_not_blow_up_the_quantiles_of_days(long):
    random, hours = np.random.default_rng(0), np.arange(24 * 60)
    sun = np.maximum(np.linspace(-0.6, 0.3, len(hours)) - np.cos(2 * np.pi * hours / 24), 0)
    frame = long((4000 * sun * np.repeat(random.uniform(0.3, 1, 60), 24))[None].round(1), "h")
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        result = Forecaster(24).fit(frame[: 24 * 25]).predict(frame, quantiles=0.9)
    assert 0.6 < result["forecast-q-90"].max() / frame["y"].max() < 1.5


def test_the_band_of_negative_values_stays_near_them(long, seasonal):
    result = Forecaster(3).fit(long(-seasonal(2, 60))).predict(level=80)
    assert (result["forecast-hi-80"] - result["forecast"]).between(0, 2).all()


def test_a_file_of_format_3_forecasts_as_it_did():
    folder = Path(__file__).parents[1] / "fixtures" / "models" / "forecaster-3"
    with pytest.warns(TandemfitWarning, match="stock-out"):
        result = load(folder / "shocks.npz").predict(quantiles=[0.1, 0.9], components=True)
    pinned = pd.read_csv(folder / "shocks.csv")
    np.testing.assert_allclose(result[pinned.columns], pinned, rtol=1e-5, atol=1e-4)
