"""A holiday has one name in every year, and days that move are learned."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemfitWarning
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
