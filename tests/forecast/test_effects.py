"""Seasons, holidays, events and known columns, shared between series."""

import pickle

import holidays
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.linalg import block_diag

from tandemfit import TandemfitError, TandemfitWarning, load
from tandemfit._sources.shards import Shards
from tandemfit.forecast import Forecaster
from tandemfit.forecast._effects import nested
from tandemfit.forecast._effects.pace import innovations

pytestmark = pytest.mark.filterwarnings("error")
DAYS = pd.date_range("2022-01-03", "2023-12-31")
FAIRS = pd.to_datetime(
    ["2022-03-09", "2022-06-18", "2022-10-04", "2023-04-20", "2023-08-11", "2023-12-13"]
)
EVENTS = pd.DataFrame({"day": FAIRS, "name": "Fair"})
HORIZON = 21


def split(frame, horizon):
    coming = frame.groupby("unique_id").cumcount(ascending=False) < horizon
    return frame[~coming], frame[coming].reset_index(drop=True)


@pytest.fixture(scope="module")
def shops(long):
    """Under two years of shops that close on Sundays, with their true means."""
    random, shape = np.random.default_rng(0), (6, len(DAYS))
    promo = random.choice(["none", "flyer", "tv"], shape, p=[0.7, 0.2, 0.1])
    opened = (DAYS.day_of_week != 6) & (random.random(shape) > 0.02)
    off = DAYS.isin(pd.to_datetime(list(holidays.country_holidays("US", years=[2022, 2023]))))
    mean = (
        np.geomspace(100, 1000, 6)[:, None]
        * (1 + 0.3 * np.cos(2 * np.pi * DAYS.day_of_year.to_numpy() / 365))
        * np.where(DAYS.day_of_week == 5, 1.4, 1)
        * np.where(promo == "flyer", np.where(DAYS.day_of_week == 0, 1.6, 1.2), 1)
        * np.where(promo == "tv", 2, 1)
        * np.where(off, 0.5, 1)
        * np.where(
            DAYS.isin(FAIRS), 1.5, np.where(DAYS.isin(FAIRS - pd.Timedelta(days=1)), 1.25, 1)
        )
        * opened
    )
    frame = long(mean * (1 + 0.05 * random.normal(size=shape)), start=DAYS[0])
    return split(frame.assign(promo=promo.ravel(), open=opened.ravel(), mean=mean.ravel()), HORIZON)


@pytest.fixture(scope="module")
def model(shops):
    return Forecaster(HORIZON, known=["promo", "open"], holidays="US", events=EVENTS).fit(shops[0])


def test_every_effect_is_forecast_and_closed_days_are_zero(model, shops):
    plan = shops[1]
    result, opened = model.predict(future=plan, quantiles=0.99, level=95), plan["open"]
    assert (result.iloc[:, 2:][~opened] == 0).all(axis=None)
    miss = (result["forecast"] / plan["mean"] - 1)[opened].abs()
    assert miss.mean() < 0.035
    days = plan["ds"][opened]
    monday_flyers = (
        (plan["promo"][opened] == "flyer") & (days.dt.day_of_week == 0) & (days.dt.day != 25)
    )
    for rows in days == "2023-12-25", days == "2023-12-13", days == "2023-12-12", monday_flyers:
        assert miss[rows].mean() < 0.1


def test_effects_are_told_with_their_uncertainty(model):
    table = model.effects().to_pandas().set_index("term")
    percent = table["percent"]
    expected = {"promo=tv": 100, "promo=flyer": 27, "Fair": 50, "Labor Day": -50, "open=0": -100}
    np.testing.assert_allclose(percent[list(expected)], list(expected.values()), atol=12)
    assert list(table["kind"][["promo=tv", "Labor Day", "Fair"]]) == ["known", "holiday", "event"]
    assert table["std_error"]["Labor Day"] > 2 * table["std_error"]["promo=flyer"] > 0
    narrow = model.effects(50).to_pandas().set_index("term")
    assert table["lower"]["Fair"] < narrow["lower"]["Fair"] < table["estimate"]["Fair"]


def test_the_intervals_of_effects_hold_the_truth_also_under_common_shocks(long):
    scores = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        flag, price = np.tile(random.random(70) < 0.2, (8, 1)), random.normal(5, 1, (8, 70))
        noise = random.normal(size=(8, 70)) + 2 * random.normal(size=70)
        frame = long(50 + 4 * flag - 2 * price + noise).assign(
            flag=flag.ravel(), price=price.ravel()
        )
        fixed = {"season_length": 1, "lookback": 2, "log": False}
        table = Forecaster(1, known=["flag", "price"], **fixed).fit(frame).effects()
        scores.append((table["estimate"] - [4, -2]) / table["std_error"])
    assert (np.abs(np.sqrt(np.mean(np.square(scores), axis=0)) - 1.05) < 0.5).all()


def test_components_add_up_and_go_to_their_causes(model, shops):
    plan = shops[1]
    result = model.predict(future=plan, components=True)
    parts = result.filter(like="component-").rename(columns=lambda name: name[10:])
    assert list(parts) == ["baseline", "season", "holidays", "events", "promo", "open", "closed"]
    np.testing.assert_allclose(parts.sum(axis=1), result["forecast"], atol=1e-9)
    shares = parts.div(result["forecast"], axis=0)[plan["open"]]
    assert (parts["promo"][plan["promo"] == "none"] == 0).all()
    assert shares["promo"][plan["promo"] == "tv"].median() == pytest.approx(0.45, abs=0.1)
    assert (shares["holidays"][plan["ds"] == "2023-12-25"] < -0.5).all()
    baseline = parts["baseline"].groupby(plan["unique_id"])
    assert (baseline.std() < 0.05 * baseline.mean()).all()
    totals = model.predict(future=plan, components=True, cumulative=True)
    np.testing.assert_allclose(
        totals.iloc[:, 2:], result.iloc[:, 2:].groupby(plan["unique_id"]).cumsum()
    )


def test_fitted_values_are_the_forecasts_from_the_day_before(model, shops):
    history, day = shops[0], pd.Timestamp("2023-06-06")
    fitted = model.fitted()
    assert list(fitted) == ["unique_id", "ds", "y", "forecast"]
    assert len(fitted) == len(history) - 6
    ahead = model.predict(history, origin=day - pd.Timedelta(days=1), future=history)
    np.testing.assert_allclose(
        fitted["forecast"][fitted["ds"] == day], ahead["forecast"][::HORIZON]
    )


def test_a_file_keeps_the_days_the_effects_and_the_quantiles(model, shops, tmp_path, monkeypatch):
    model.save(tmp_path / "model.npz")
    monkeypatch.delattr(holidays, "country_holidays")
    options = {"future": shops[1], "quantiles": 0.9, "cumulative": True, "components": True}
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_frame_equal(copy.predict(**options), model.predict(**options))
        assert str(copy.effects()) == str(model.effects())
        assert list(copy.events.iloc[:, 0]) == list(FAIRS)
    with pytest.warns(TandemfitWarning, match="only the end of its history"):
        assert 0 < len(copy.fitted()) < len(model.fitted())


def test_a_short_or_new_series_takes_the_season_of_its_kind(long):
    random, month = np.random.default_rng(0), np.arange(60) % 12
    peaks = np.repeat([np.where(month == 11, 2, 1), np.where(month == 6, 1.5, 1)], 5, axis=0)
    mean = random.uniform(50, 500, (10, 1)) * peaks
    frame = long(mean * (1 + 0.03 * random.normal(size=mean.shape)), "MS", "2019-01-01")
    frame = frame.assign(kind=np.repeat(["toys", "ice"], 300), mean=mean.ravel())
    history, coming = split(frame, 6)
    history = history[~history["unique_id"].isin(["s0", "s9"]) | (history["ds"] >= "2023-01-01")]
    model = Forecaster(6, share_within="kind").fit(history[history["unique_id"] != "s9"])
    with pytest.warns(TandemfitWarning, match="not seen 's9'"):
        np.testing.assert_allclose(model.predict(history)["forecast"], coming["mean"], rtol=0.1)
    assert Forecaster(6).fit(history).predict()["forecast"][5] < 0.85 * coming["mean"][5]


def test_weekly_series_learn_the_year_from_one_and_a_quarter(long):
    random, weeks = np.random.default_rng(0), pd.date_range("2021-09-06", periods=78, freq="W-MON")
    mean = random.uniform(50, 500, (12, 1)) * np.where(weeks.month == 12, 1.8, 1)
    values = mean * (1 + 0.04 * random.normal(size=mean.shape))
    result = Forecaster(13).fit(long(values[:, :65], "W-MON", weeks[0])).predict()
    assert np.abs(result["forecast"] / mean[:, 65:].ravel() - 1).mean() < 0.06


def test_hourly_series_learn_the_week_beside_the_day(long):
    random, hours = np.random.default_rng(0), pd.date_range("2023-01-02", periods=24 * 28, freq="h")
    mean = 50 + np.where(hours.day_of_week < 5, 30, 5) * np.sin(np.pi * hours.hour / 24) ** 2
    values = mean.to_numpy() + 2 * random.normal(size=(3, len(hours)))
    result = Forecaster(48).fit(long(values[:, :-48], "h")).predict()
    assert np.abs(result["forecast"] - np.tile(mean[-48:], 3)).mean() < 2.5


def test_the_effect_of_a_number_may_bend_and_is_not_carried_far(long):
    random = np.random.default_rng(0)
    warmth = random.uniform(0, 30, (4, 107))
    frame = long(100 + 3 * np.abs(warmth - 15) + random.normal(size=warmth.shape))
    history, plan = split(frame.assign(warmth=warmth.ravel()), 7)
    model = Forecaster(7, known="warmth").fit(history)
    assert np.abs(model.predict(future=plan)["forecast"] - plan["y"]).mean() < 2
    with pytest.warns(TandemfitWarning) as caught:
        assert model.predict(future=plan.assign(warmth=1e6))["forecast"].max() < 400
    assert any("coming values of 'warmth'" in str(notice.message) for notice in caught)


def test_a_holiday_closes_only_the_shops_that_it_always_closed(long):
    random = np.random.default_rng(0)
    holiday = np.tile(np.arange(107) % 13 == 11, (2, 1))
    values = random.normal(100, 5, (2, 107)) * ~(holiday & [[True], [False]])
    history, plan = split(long(values).assign(holiday=holiday.ravel()), 7)
    result = Forecaster(7, known="holiday").fit(history).predict(future=plan)["forecast"]
    assert list(result == 0) == list(plan["y"] == 0)
    np.testing.assert_allclose(result[result > 0], 100, rtol=0.08)


def test_what_cannot_be_learned_is_named(long, seasonal):
    frame = long(seasonal(2, 40)).assign(size=1.5)
    with pytest.warns(TandemfitWarning, match="No effect of 'size'"):
        Forecaster(3, known="size").fit(frame)
    events = pl.DataFrame({"name": ["Final"], "date": ["2023-02-12"]})
    with pytest.warns(TandemfitWarning, match="no day of 'Final'"):
        assert not len(Forecaster(3, events=events).fit(frame).effects())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"holidays": "Atlantis"}, "no holidays for 'Atlantis'"),
        ({"holidays": "DE-XX"}, "no region 'XX'.*'BY'"),
        ({"holidays": EVENTS}, "country's code"),
        ({"events": ["2023-01-01"]}, "must be a frame"),
        ({"events": EVENTS.drop(columns="name")}, "needs two columns"),
        ({"events": EVENTS.assign(name=None)}, "lacks a date or a name"),
        ({"holidays": "US", "time_col": "step"}, "need dates"),
    ],
)
def test_days_that_cannot_be_used(long, seasonal, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        Forecaster(3, **arguments).fit(long(seasonal(1, 30)).assign(step=range(30)))


def test_three_levels_agree_with_one_dense_ridge():
    random, parent, d = np.random.default_rng(0), np.array([0, 0, 1, 1, 1, 2]), 4
    x, y = random.normal(size=(6, 3, d)), random.normal(size=(6, 3, 2))
    variances = nested.Variances(
        np.array([0, 0, 1, 1]), random.random((3, 4)), random.normal(size=d)
    )
    series = nested.Children.of(np.arange(6), parent, x.mT @ np.dstack([x, y]))
    eliminated = series.eliminated(variances.root(nested.SERIES))
    upper = nested.solve_upper(eliminated.sums(3), variances)

    # The unknowns are the shared coefficients, two kinds' departures and six series'.
    own, kind, shared = (root @ root.T for root in map(variances.root, range(3)))
    owners = np.kron(np.c_[np.ones(6), np.eye(3)[parent, :2], np.eye(6)], np.eye(d))
    design = block_diag(*x) @ owners
    prior = block_diag(shared, *[kind] * 2, *[own] * 6)
    covariance = np.linalg.inv(design.T @ design + np.linalg.inv(prior))
    expected = owners @ covariance @ design.T @ y.reshape(-1, 2)
    np.testing.assert_allclose(
        eliminated.coefficients(upper.kinds).reshape(-1, 2), expected, atol=1e-9
    )
    np.testing.assert_allclose(upper.covariance, covariance[:d, :d], atol=1e-9)


def test_tuning_finds_which_blocks_differ_between_series():
    random = np.random.default_rng(0)
    x, coef = (
        random.normal(size=(200, 30, 4)),
        1 + random.normal(size=(200, 4, 1)) * [[2], [2], [0], [0]],
    )
    y = x @ coef + random.normal(size=(200, 30, 1))
    series = nested.Children.of(np.arange(200), np.zeros(200, int), x.mT @ np.dstack([x, y]))
    start = nested.Variances(np.array([0, 0, 1, 1]), np.tile([0.1, 0.1, 0, 0], (3, 1)), np.zeros(4))
    found = nested.tune(Shards([series]), 0, start, 6).values[nested.SERIES]
    assert found[0] == pytest.approx(4, rel=0.2)
    assert found[1] < 0.02


def test_smoothing_agrees_with_weighted_means():
    rows = np.random.default_rng(0).normal(size=(2, 9, 3))
    left = innovations(rows, 0.3, np.arange(9) == 5)
    assert not left[:, 4].any()
    for at in 1, 2, 3, 4, 6, 7, 8:
        before = rows[:, 5 * (at > 5) : at]
        weights = 0.7 ** np.arange(before.shape[1])[::-1]
        departure = rows[:, at] - np.average(before, 1, weights)
        np.testing.assert_allclose(left[:, at - 1], departure / np.sqrt(1 + 1 / weights.sum()))
