"""A holiday has one name in every year, and days that move are learned."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from numpy.testing import assert_allclose

from tandemfit import TandemfitWarning, load
from tandemfit.forecast import Forecaster
from tandemfit.forecast._effects.days import days_since_1970, read_holidays

pytestmark = pytest.mark.filterwarnings("error")
SPAN = days_since_1970(date(2022, 1, 1)), days_since_1970(date(2024, 12, 1))


def days_of(code, name, year):
    days = [
        np.datetime64(day, "D").item()
        for day, own in read_holidays(code, *SPAN).pairs()
        if name in own
    ]
    return [f"{day:%m-%d}" for day in days if day.year == year]


@pytest.mark.parametrize("code", ["NG", "CN", "TH", "KR", "JP", "US"])
def test_names_hold_no_remarks(code):
    names = " ".join(read_holidays(code, *SPAN).names).lower()
    assert "day off in lieu" in names
    assert not any(word in names for word in ("estimated", "observed", "substitut", "(in lieu)"))


@pytest.mark.parametrize(("code", "day"), [("RU", "05-05"), ("EG", "05-05"), ("US", "03-31")])
def test_easter_is_that_of_the_country_s_church(code, day):
    assert days_of(code, "Easter Sunday", 2024) == [day]


def test_a_long_holiday_takes_in_its_weekend_and_its_days_in_lieu():
    expected = [f"{day:%m-%d}" for day in pd.date_range("2025-01-28", "2025-02-04")]
    assert days_of("CN", "Spring Festival", 2025) == expected


@pytest.mark.parametrize(("name", "code"), [("GB-England", "GB-ENG"), ("us-new york", "US-NY")])
def test_regions_by_name(name, code):
    assert read_holidays(name, *SPAN).pairs() == read_holidays(code, *SPAN).pairs()


def test_an_empty_calendar_is_said():
    with pytest.warns(TandemfitWarning, match="no holiday in 2023, 2024 and 2025"):
        assert not days_of("UA", "", 2024)


def test_days_of_trade_are_found_where_they_stand_out(long):
    days = pd.date_range("2022-06-01", "2024-11-20")
    fridays = pd.to_datetime(["2022-11-25", "2023-11-24"])
    mean = 100 * (1 + 5 * days.isin(fridays) + 3 * days.isin(fridays + pd.Timedelta(days=3)))
    values = np.random.default_rng(0).poisson(mean, (3, len(days)))
    model = Forecaster(14).fit(long(values, start=days[0]))
    assert list(model.effects()["term"]) == ["Black Friday", "Cyber Monday"]
    expected = np.tile([*[100] * 8, 600, 100, 100, 400, 100, 100], 3)
    np.testing.assert_allclose(model.predict()["forecast"], expected, rtol=0.12)


@pytest.mark.parametrize(("first_day", "week"), [(0, "2024-07-01"), (-6, "2024-07-08")])
def test_a_week_holds_its_holiday_whether_it_is_dated_by_its_start_or_its_end(
    first_day, week, tmp_path
):
    mondays, rng = pd.date_range("2019-01-07", periods=260, freq="W-MON"), np.random.default_rng(0)
    days = [mondays + pd.Timedelta(days=first_day + k) for k in range(7)]
    holds = np.any([own.strftime("%m-%d") == "07-04" for own in days], axis=0)
    sales = pd.concat(
        pd.DataFrame({"unique_id": i, "ds": mondays, "y": rng.normal(1000, 20, 260) + 300 * holds})
        for i in range(12)
    )
    model = Forecaster(horizon=30, holidays="US").fit(sales)
    effect = model.effects().to_pandas().set_index("term").loc["Independence Day"]
    assert effect.estimate == pytest.approx(300, abs=15)
    forecast = model.predict().groupby("ds").forecast.mean()
    assert_allclose(forecast, 1000 + 300 * (forecast.index == week), atol=30)
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict().forecast, model.predict().forecast)


def test_a_holiday_that_is_always_in_one_month_has_no_effect_apart_from_the_season():
    months, rng = pd.date_range("2011-01-01", periods=96, freq="MS"), np.random.default_rng(0)
    peaks = 300 * (months.month == 7) + 100 * (
        months.month == [easter(y).month for y in months.year]
    )
    sales = pd.concat(
        pd.DataFrame({"unique_id": i, "ds": months, "y": rng.normal(1000, 20, 96) + peaks})
        for i in range(12)
    )
    effects = Forecaster(horizon=12, holidays="US").fit(sales).effects().to_pandas()
    estimate = effects.set_index("term").estimate
    assert "Independence Day" not in estimate
    assert estimate["Easter Sunday"] == pytest.approx(100, abs=15)
