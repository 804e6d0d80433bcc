"""Time as users write it: labels, several columns, uneven grids and stamps that are off."""

import datetime
import io
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandemfit import TandemfitError, load
from tandemfit._errors import TandemfitWarning
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._io.tables.cells.periods import find_periods
from tandemfit.forecast import Forecaster
from tandemfit.forecast._data import open_data
from tandemfit.forecast._series.roles import SeriesRoles

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def read(frame, **roles):
    data = open_data(frame, SeriesRoles(**roles))
    return data, data.parts.items[0]


def coming(frame, count, **roles):
    """The time columns of the steps after the first series' end, with no model in between."""
    data, series = read(frame, **roles)
    assert not np.isnan(series.values).any()
    first = np.zeros(count, dtype=int)
    stamps = series.stamps(first, series.lengths[0] + np.arange(count))
    result = data.style.frame(series.labels, first, {data.style.time: stamps}, {})
    return result[list(result.columns[1:])]


def continues(times, name="ds", count=4, **roles):
    frame = pd.DataFrame({name: times[:-count], "y": 1.0})
    assert coming(frame, count, times=(name,), **roles)[name].tolist() == list(times[-count:])


def iso_weeks(form, start="2019-10-07", periods=67):
    """Up to the second week of 2021, after a year of 53."""
    days = pd.date_range(start, periods=periods, freq="7D")
    return [
        form.format(y=year, s=year % 100, n=week) for year, week, _ in days.isocalendar().values
    ]


def numbered(form, per_year, years=range(2018, 2023), extra=2):
    labels = [
        form.format(y=year, s=year % 100, n=number + 1, t=(year + 1) % 100, u=year + 1)
        for year in years
        for number in range(per_year)
    ]
    return labels[: len(labels) - max(per_year - extra, 0)]


@pytest.mark.parametrize(
    "labels",
    [
        *map(iso_weeks, ("{y}-W{n:02}", "{y}W{n}", "Week {n} {y}", "KW {n:02}/{y}", "{y}-{n:02}")),
        iso_weeks("FY{s} wk {n:02}"),
        list(pd.period_range("2023-11-01", periods=20, freq="W").astype(str)),
        [int(label) for label in iso_weeks("{y}{n:02}")],
        [int(label) for label in numbered("{y}{n}", 4)],
        [int(label) for label in numbered("{y}{n:02}", 4)],
        *(numbered(form, 4) for form in ("FY{s} Q{n}", "{n}Q{s}", "Q{n}-{s}", "{y}-{t} Q{n}")),
        *(numbered(form, 4) for form in ("{y}KW{n:02}", "{y}-T{n}", "Q{n} FY{y}")),
        *(numbered(form, 1, range(2000, 2016)) for form in ("{y}-{t:02}", "{y}/{u}", "FY{s:02}")),
        *(numbered(form, 1, range(1990, 2002)) for form in ("{s:02}/{t:02}", "{y} [YR{y}]")),
        numbered("{y}JJ00", 1, range(2010, 2020)),
        numbered("{y}H{n}", 2),
        numbered("{y}-P{n:02}", 13),
        numbered("FY{s}-P{n:02}", 12),
        numbered("{y}-{n:03}", 365, (2021, 2022)),
        numbered("{y}-W{n:02}", 52, (2019, 2020, 2021, 2022)),
        numbered("{y}-W{n:02}", 53, (2016, 2017, 2018, 2019)),
        [f"d_{day}" for day in range(1, 102)],
    ],
    ids=lambda labels: str(labels[-1]),
)
def test_forecasts_go_on_in_the_labels(labels):
    continues(labels)


def test_epidemiological_weeks_have_their_own_long_years():
    weeks = [f"{y}-{n:02}" for y in range(2013, 2017) for n in range(1, 53 + (y == 2014))]
    continues(weeks[:160])
    data, series = read(pd.DataFrame({"ds": weeks[52:], "y": 1.0}))
    assert data.calendar.local(series.first)[0] == np.datetime64("2013-12-29")


@settings(max_examples=25)
@given(st.dates(datetime.date(1900, 1, 1), datetime.date(2190, 1, 1)))
def test_weeks_are_those_of_the_standard_library(day):
    year, week, weekday = day.isocalendar()
    periods, label = find_periods(["2024-W07"], "ds"), f"{year}-W{week:02}"
    stamps, fits = periods.read([label])
    assert fits.all()
    assert stamps[0] // DAY == (day - datetime.date(1970, 1, 1)).days - weekday + 1
    assert periods.write(stamps) == [label]


def test_the_name_of_the_column_tells_weeks_from_months():
    labels = [f"2024-{n:02}" for n in range(1, 15)]
    continues(labels, "FiscalWeek", count=2)
    continues([int(label.replace("-", "")) for label in labels], "week", count=2)
    months = coming(pd.DataFrame({"ds": labels[:12], "y": 1.0}), 1)
    assert months["ds"][0] == pd.Timestamp("2025-01-01")


@pytest.mark.parametrize(
    ("form", "freq"),
    [("%d/%m/%Y", "D"), ("%b-%y", "MS"), ("%b %d, %Y", "7D"), ("%Y%m%d", "D"), ("%m/%d/%Y", "MS")],
)
def test_text_dates_are_read_as_in_files(form, freq):
    times = pd.date_range("1960-01-01", periods=122, freq=freq)
    result = coming(pd.DataFrame({"ds": times[:120].strftime(form), "y": 1.0}), 2)
    assert list(pd.to_datetime(result["ds"])) == list(times[120:])


@pytest.mark.parametrize("wrong", ["2020-W00", "2020-W54", "Total"])
def test_a_label_that_is_no_period_is_named(wrong):
    labels = iso_weeks("{y}-W{n:02}")
    with pytest.raises(TandemfitError, match=f"'week' holds '{wrong}' in row 67"):
        read(pd.DataFrame({"week": [*labels, wrong], "y": 1.0}), times=("week",))


_WEEKS = pd.date_range("2019-10-07", periods=67, freq="7D").isocalendar().astype(int)
_MONTHS = pd.date_range("2020-01-01", periods=26, freq="MS")
_HOURS = pd.date_range("2023-12-29", periods=74, freq="h")
_HALVES = pd.date_range("2023-12-29", periods=98, freq="30min")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "columns",
    [
        {"YEAR": _WEEKS.year, "WEEK": _WEEKS.week},
        {"wk": _WEEKS.week, "yr": _WEEKS.year},
        {"year": _MONTHS.year, "month": _MONTHS.month},
        {"year": _MONTHS.year, "month": _MONTHS.month_name()},
        {
            "FY": np.repeat(["FY21", "FY22", "FY23"], 4)[:-2],
            "Q": (["Q1", "Q2", "Q3", "Q4"] * 3)[:-2],
        },
        {"hour": _HOURS.hour, "day": _HOURS.day, "month": _HOURS.month, "year": _HOURS.year},
        {"date": _HOURS.date, "hour": _HOURS.hour},
        {"date": _HOURS.date, "hour ending": _HOURS.hour + 1},
        {"date": _HALVES.date, "clock": _HALVES.strftime("%H:%M")},
        {"date": _HALVES.date, "at": _HALVES.hour * 100 + _HALVES.minute},
        {"date": _HALVES.date, "period": _HALVES.hour * 2 + _HALVES.minute // 30 + 1},
    ],
    ids=",".join,
)
def test_time_in_several_columns(library, columns):
    columns = {name: np.asarray(cells).tolist() for name, cells in columns.items()}
    frame = library({name: cells[:-4] for name, cells in columns.items()} | {"y": 1.0})
    result = coming(frame, 4, times=tuple(columns))
    assert {name: list(result[name]) for name in result.columns} == {
        name: cells[-4:] for name, cells in columns.items()
    }


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_a_clock_may_hold_times_of_day(library):
    frame = library({"date": list(_HOURS.date), "time": list(_HOURS.time), "y": 1.0})
    assert list(coming(frame, 1, times=("date", "time"))["time"]) == ["02:00:00"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": ["x", "y"], "b": ["u", "v"]}, "do not make a time"),
        ({"year": 2023, "month": 2, "day": [28, 29]}, "in row 1 .* is not a date"),
        ({"date": "2023-01-01", "clock": ["10:00", "noon"]}, "in row 1 .* not a time of day"),
    ],
)
def test_columns_that_make_no_time(columns, message):
    with pytest.raises(TandemfitError, match=message):
        read(pd.DataFrame(columns | {"y": 1.0}), times=tuple(columns))


@pytest.mark.parametrize(
    "times",
    [range(2000, 2012), _MONTHS[:12], [f"d_{i}" for i in range(12)], iso_weeks("{y}W{n}")[:12]],
    ids=lambda times: str(times[0]),
)
def test_time_across_the_columns(times):
    values = np.arange(36.0).reshape(3, 12)
    values[1, :2] = values[2, -1] = np.nan
    pivot = pd.DataFrame(values, index=["b", "a", "c"], columns=list(times))
    long = pivot.stack().dropna().rename_axis(["unique_id", "ds"]).reset_index(name="y")
    labelled = pivot.rename(columns=str).assign(unit="kg", item=pivot.index, Total=1.0)
    for frame in (pivot, labelled, pl.from_pandas(labelled)):
        (_, ours), (_, theirs) = read(frame), read(long)
        assert ours.labels.values.tolist() == ["a", "b", "c"]
        np.testing.assert_array_equal(ours.values, theirs.values)
        np.testing.assert_array_equal(ours.first, theirs.first)


def test_rows_across_are_named_by_whole_columns():
    frame = pd.DataFrame(
        {"province": [None, "X", "Y"], "country": [*"abb"], "lat": [0.1, 0.2, 0.3]}
    )
    frame = frame.assign(**{str(year): 1.0 for year in range(2000, 2005)})
    with pytest.raises(TandemfitError, match="'province' and 'country' together"):
        read(frame)
    labels = read(frame, ids=("country", "province"))[1].labels
    assert labels.values.tolist() == [("a", ""), ("b", "X"), ("b", "Y")]


def test_series_named_by_numbers_are_not_times():
    frame = pd.DataFrame(np.ones((26, 3)), columns=["2001", "2002", "2003"]).assign(day=_MONTHS)
    assert read(frame)[1].labels.values.tolist() == ["2001", "2002", "2003"]
    with pytest.raises(TandemfitError, match="Did you mean 'day'"):
        read(frame.assign(day=range(26)), times=("dy",))


_DAYS = pd.date_range("2024-01-01", periods=70)
_CLOCK = pd.date_range("2024-03-04", periods=24 * 42, freq="h", tz="Europe/Paris")


@pytest.mark.parametrize(
    ("times", "seasons"),
    [
        (_DAYS[~_DAYS.day_of_week.isin([4, 5])], (5,)),
        (_DAYS[_DAYS.day_of_week < 6], (6,)),
        (_DAYS[_DAYS.day_of_week.isin([0, 2, 4])], (3,)),
        (_DAYS[_DAYS.day_of_week.isin([0, 1, 3, 4])], (4,)),
        (_CLOCK[_CLOCK.hour.isin(range(9, 17))], (8, 56)),
        (_CLOCK[_CLOCK.hour.isin(range(9, 17)) & (_CLOCK.day_of_week < 5)], (8, 40)),
        (_CLOCK[_CLOCK.hour.isin([8, 17])], (2, 14)),
    ],
)
def test_times_that_never_occur_are_off_the_grid(times, seasons):
    continues(times, count=9)
    frame = pd.DataFrame({"ds": times.delete(10), "y": 1.0})
    assert read(frame)[0].calendar.seasons == seasons
    assert np.isnan(read(frame)[1].values).sum() == 1


@pytest.mark.parametrize("roles", [{"freq": "D"}, {"gaps": "zero"}])
@pytest.mark.parametrize("weekdays", [[0, 2, 4], [0, 1, 2, 3, 6]])
def test_closed_days_stay_when_asked_for(roles, weekdays):
    times = _DAYS[_DAYS.day_of_week.isin(weekdays)]
    _, series = read(pd.DataFrame({"ds": times, "y": 1.0}), **roles)
    assert series.lengths[0] == (times[-1] - times[0]).days + 1


def test_sparse_rows_close_no_weekday_or_hour():
    random = np.random.default_rng(0)
    for _ in range(30):
        for times in _DAYS[:42][random.random(42) < 0.55], _HALVES[random.random(98) < 0.9]:
            assert read(pd.DataFrame({"ds": times, "y": 1.0}))[0].calendar.clock != "cycle"


def test_retail_months_with_a_53rd_week():
    weeks = np.tile([4, 5, 4], 12)
    weeks[11] += 1
    continues(pd.Timestamp("2017-01-28") + pd.to_timedelta(7 * np.cumsum(weeks), "D"))


@pytest.mark.parametrize(("freq", "seconds"), [("h", 40), ("min", 3), ("D", 900), ("MS", 900)])
@pytest.mark.parametrize("early", [0, 1])
def test_stamps_a_little_off_are_rounded(freq, seconds, early):
    times = pd.date_range("2024-01-01", periods=43, freq=freq)
    off = np.random.default_rng(0).uniform(-early * seconds, seconds, 40)
    frame = pd.DataFrame({"ds": times[:40] + pd.to_timedelta(off.round(1), "s"), "y": 1.0})
    with pytest.warns(TandemfitWarning, match="Rounded"):
        assert list(coming(frame, 3)["ds"]) == list(times[40:])


@pytest.mark.parametrize("order", [1, -1])
def test_local_clocks_that_repeat_an_hour(order):
    times = pd.date_range("2023-10-28", periods=52, freq="h", tz="Europe/Berlin").tz_localize(None)
    frame = pd.DataFrame({"ds": times[:50], "y": np.arange(50.0)})[::order]
    with pytest.raises(TandemfitError, match=r"clock change.*--time-zone"):
        read(frame)
    assert read(frame, time_zone="Europe/Berlin")[1].values.tolist() == list(range(50))
    assert list(coming(frame, 2, time_zone="Europe/Berlin")["ds"]) == list(times[50:])


@pytest.mark.parametrize("spell", [datetime.datetime.isoformat, datetime.datetime.fromisoformat])
def test_daily_stamps_with_offsets(spell):
    times = pd.date_range("2024-03-01", periods=62, tz=ZoneInfo("America/New_York"))
    cells = [time.isoformat() for time in times[:60]]
    cells = cells if spell.__name__ == "isoformat" else list(map(spell, cells))
    frame = pd.DataFrame({"ds": pd.Series(cells, dtype=object), "y": 1.0})
    assert [t.isoformat() for t in coming(frame, 2)["ds"]] == [t.isoformat() for t in times[60:]]


@pytest.mark.parametrize(
    ("freq", "resample", "whole"),
    [("D", "D", slice(None)), ("W-SAT", "W-SAT", slice(1, -1)), ("M", "MS", slice(1, -1))],
)
def test_transactions_are_gathered_into_whole_periods(freq, resample, whole):
    random = np.random.default_rng(0)
    days = pd.date_range("2024-01-10", "2024-06-12").repeat(8)
    times = days + pd.to_timedelta(random.integers(8 * 3600, 18 * 3600, len(days)), "s")
    frame = pd.DataFrame({"ds": times, "y": random.integers(1, 9, len(days))})
    expected = frame.resample(resample, on="ds")["y"].sum()[whole]
    data, series = read(frame, freq=freq, duplicates="sum")
    assert series.values.tolist() == expected.tolist()
    assert data.calendar.local(series.first)[0] == expected.index[0]


def test_quarters_beside_months_are_refused():
    frame = pd.DataFrame({"unique_id": ["m"] * 26 + ["q"] * 9, "ds": [*_MONTHS, *_MONTHS[::3]]})
    with pytest.raises(TandemfitError, match=r"differ in frequency.*'q' only every 3"):
        read(frame.assign(y=1.0))
    assert read(frame.assign(y=1.0), gaps="zero")[1].lengths.tolist() == [26, 25]


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        ({"year": _WEEKS.year.tolist(), "week": _WEEKS.week.tolist()}, {}),
        ({"date": _HOURS.date, "hour": _HOURS.hour + 1}, {"time_zone": "Europe/Paris"}),
        ({"ds": _DAYS[_DAYS.day_of_week < 4]}, {}),
    ],
)
def test_a_saved_model_keeps_its_time(tmp_path, columns, arguments):
    frame = pd.DataFrame(columns).assign(price=lambda f: f.index % 3, y=lambda f: 9.0 - f["price"])
    model = Forecaster(3, time_col=list(columns), known="price", **arguments).fit(frame[:-3])
    model.save(tmp_path / "model.npz")
    result = load(tmp_path / "model.npz").predict(future=frame[-3:])
    assert result[list(columns)].values.tolist() == frame[list(columns)][-3:].values.tolist()


def test_an_origin_and_a_backtest_in_labels():
    frame = pd.DataFrame({"ds": iso_weeks("{y}-W{n:02}"), "y": np.arange(67.0)})
    rows = Forecaster(2).cross_validation(frame, 1, origin="2021-W01")
    assert rows[["ds", "cutoff"]].values.tolist() == [[d, "2020-W52"] for d in frame["ds"][-3:-1]]
    with pytest.raises(TandemfitError, match="a period like '2024-W12'"):
        read(frame)[0].until("2021")


@pytest.mark.parametrize(
    ("header", "row", "flags", "expected"),
    [
        ("year,pupils", "20{i:02}-{j:02},{i}", [], "pupils,2012-13"),
        ("week,y", "2024-{j:02},{i}", [], "y,2024-13"),
        ("YEAR,WEEK,sold", "2024,{j},{i}", ["--time", "YEAR,WEEK"], "sold,2024,13"),
        ("Date,Time,load", "31/01/2024,{j}:00,{i}", [], "load,2024-01-31,13:00"),
        ("ds,y,note", "{i},{i},12..{i}", [], "y,12"),
    ],
)
def test_commands_answer_in_the_labels(cli, tmp_path, header, row, flags, expected):
    lines = [header, *(row.format(i=i, j=i + 1) for i in range(12))]
    (tmp_path / "data.csv").write_text("\n".join(lines))
    printed = cli("forecast", tmp_path / "data.csv", "--horizon", 1, *flags).stdout
    time, forecast = printed.splitlines()[1].rsplit(",", 1)
    assert (time, float(forecast)) == (expected, pytest.approx(12, abs=0.2))


def test_commands_add_up_each_products_transactions(cli, tmp_path):
    times = pd.date_range("2024-01-01", periods=120, freq="4h")
    frame = pd.DataFrame({"at": times, "item": ["a", "b"] * 60, "qty": [1, 2] * 60})
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    printed = cli("forecast", path, "--horizon", 1, "--freq", "D", "--duplicates", "sum").stdout
    result = pd.read_csv(io.StringIO(printed)).round(3)
    assert result.values.tolist() == [["a", "2024-01-21", 3], ["b", "2024-01-21", 6]]


def test_commands_read_years_as_columns(cli, tmp_path):
    pivot = pd.DataFrame(np.arange(24).reshape(2, 12), ["007", "07"], range(2010, 2022))
    pivot.rename_axis("code").to_csv(tmp_path / "data.csv")
    printed = cli("forecast", tmp_path / "data.csv", "--horizon", 1).stdout
    result = pd.read_csv(io.StringIO(printed), dtype={"unique_id": str})
    assert result.round().values.tolist() == [["007", 2022, 12], ["07", 2022, 24]]


def test_commands_speak_of_the_files_own_columns_and_rows(cli, tmp_path):
    frame = pd.DataFrame({"YEAR": _WEEKS.year, "WEEK": _WEEKS.week, "sold": 1})
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    flags = ["forecast", path, "--horizon", 1]
    assert "--time YEAR,WEEK" in cli(*flags, "--time", "WEEK", status=2).stderr
    path.write_text("week,sold\n2024-W01,1\n2024-W02,2\n2024-W77,3\n")
    assert "'week' holds '2024-W77' in " + f"{path}, row 4" in cli(*flags, status=2).stderr
