"""Times, ids, gaps and repeats, as users bring them."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tandemfit import TandemfitError
from tandemfit._errors import TandemfitWarning
from tandemfit.forecast import Forecaster


def predict(frame, horizon=3, **arguments):
    return Forecaster(horizon, lookback=2, log=False, **arguments).fit(frame).predict()


def line(times):
    return pd.DataFrame({"ds": times, "y": np.arange(len(times)) + 1.0})


@pytest.mark.filterwarnings("ignore:Found")
@pytest.mark.parametrize(
    "freq",
    [
        "10min",
        "h",
        "D",
        "3D",
        "B",
        "W-MON",
        "2W-SUN",
        "MS",
        "ME",
        "BME",
        "BMS",
        "SMS",
        "QS",
        "QE-NOV",
        "YS",
        "YE",
    ],
)
def test_the_grid_is_inferred_despite_gaps_and_continued(freq):
    times = pd.date_range("1990-01-03", periods=33, freq=freq)
    frame = line(times[:30]).drop([4, 11, 12])
    result = predict(frame)
    assert list(result["ds"]) == list(times[30:])
    np.testing.assert_allclose(result["forecast"], [31, 32, 33], atol=0.1)
    pd.testing.assert_frame_equal(predict(frame, freq=freq), result)


def test_a_day_of_the_month_survives_february():
    times = [pd.Timestamp("2021-01-30") + pd.DateOffset(months=i) for i in range(27)]
    assert list(predict(line(times[:24]))["ds"]) == times[24:]


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("zone", "start", "freq"),
    [
        ("Europe/Paris", "2024-03-29 20:00", "h"),
        ("Europe/Paris", "2024-10-26 00:00", "h"),
        ("America/New_York", "2024-02-08", "D"),
        ("Asia/Kolkata", "2024-01-01", "h"),
    ],
)
def test_zones_and_clock_changes(library, zone, start, freq):
    times = pd.date_range(start, periods=36, freq=freq, tz=zone)
    frame = line(times[:30])
    result = predict(frame if library == "pandas" else pl.from_pandas(frame), 6)
    result = result if library == "pandas" else result.to_pandas()
    assert list(result["ds"]) == list(times[30:])
    assert str(result["ds"].dt.tz) == zone


def test_a_fixed_offset_comes_back():
    zone = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    times = pd.date_range("2024-01-01", periods=23, freq="h", tz=zone)
    assert [t.isoformat() for t in predict(line(times[:20]))["ds"]] == [
        t.isoformat() for t in times[20:]
    ]


def test_integer_time_keeps_its_step_and_each_series_its_phase():
    frame = pd.concat([line(np.arange(20) * 5 + i).assign(unique_id=i) for i in (0, 2)])
    assert list(predict(frame)["ds"]) == [100, 105, 110, 102, 107, 112]


def test_months_written_as_numbers_or_text_are_months():
    months = pd.period_range("2021-01", periods=24, freq="M")
    with pytest.warns(TandemfitWarning, match="read as dates"):
        packed = predict(line(months.strftime("%Y%m").astype(int)))
    for result in (packed, predict(line(months.astype(str))), predict(line(months))):
        assert [str(time)[:10] for time in result["ds"]] == [
            "2023-01-01",
            "2023-02-01",
            "2023-03-01",
        ]


@pytest.mark.parametrize(
    ("stamps", "typed"),
    [("MS", "M"), ("ME", "M"), ("h", "H"), ("W-MON", "W"), ("QS", "Q"), ("15min", "15T")],
)
def test_old_spellings_of_a_frequency(stamps, typed):
    times = pd.date_range("2020-01-01", periods=23, freq=stamps)
    assert list(predict(line(times[:20]), freq=typed)["ds"]) == list(times[20:])


@pytest.mark.parametrize(
    ("stamps", "stated", "right"),
    [
        ("MS", "ME", "MS"),
        ("h", "D", "h"),
        ("W-MON", "D", "W"),
        ("W-MON", "W-SUN", "W"),
        ("D", "B", "D"),
        ("D", 1, "D"),
    ],
)
def test_a_contradicted_frequency_names_the_right_one(stamps, stated, right):
    with pytest.raises(TandemfitError, match=f"contradicts the times, which are '{right}' apart"):
        predict(line(pd.date_range("2020-01-01", periods=30, freq=stamps)), freq=stated)


def test_stray_times_are_named():
    times = pd.Series(pd.date_range("2024-01-01", periods=30, freq="h"))
    with pytest.raises(
        TandemfitError, match="2024-01-01 10:17:00 of series 'y' is not on the grid"
    ):
        predict(line(times.mask(times.index == 10, pd.Timestamp("2024-01-01 10:17"))))
    with pytest.raises(TandemfitError, match=r"jumps from .* to 2204-01-01"):
        predict(line(times.mask(times.index == 29, pd.Timestamp("2204-01-01"))))


def test_repeats_anywhere_are_named_and_can_be_resolved():
    frame = line(pd.date_range("2024-01-01", periods=20))
    repeated = pd.concat([frame, frame.iloc[[7]].assign(y=20.0)])
    with pytest.raises(TandemfitError, match=r"2024-01-08 more than once.*duplicates='first'"):
        predict(repeated)
    pd.testing.assert_frame_equal(predict(repeated, duplicates="first"), predict(frame))
    averaged = frame.assign(y=frame["y"].mask(frame.index == 7, 14.0))
    pd.testing.assert_frame_equal(predict(repeated, duplicates="mean"), predict(averaged))


def test_skipped_rows_are_gaps_like_empty_values(long, seasonal):
    frame, lost = long(seasonal(2, 40)), [5, 6, 38, 50]

    def with_value(value):
        return frame.assign(y=frame["y"].mask(frame.index.isin(lost), value))

    with pytest.warns(TandemfitWarning, match="4 missing values in 2 series"):
        skipped, empty = predict(frame.drop(lost)), predict(with_value(np.nan))
        marked = predict(with_value(-9999), missing_value=-9999)
        zeros = predict(frame.drop(lost), gaps="zero")
    pd.testing.assert_frame_equal(skipped, empty)
    pd.testing.assert_frame_equal(marked, empty)
    pd.testing.assert_frame_equal(zeros, predict(with_value(0)))
    with pytest.raises(TandemfitError, match="first in 's0' at 2023-01-07"):
        predict(frame.drop(lost), gaps="error")
    with pytest.warns(TandemfitWarning, match="-9999 occurs 4 times.*--missing-value -9999"):
        predict(with_value(-9999))


def test_layout_library_and_row_order_change_nothing(long, seasonal):
    frame = long(seasonal(3, 40))
    expected = predict(frame)
    wide = frame.pivot(index="ds", columns="unique_id", values="y")
    for other in (frame.sample(frac=1, random_state=0), frame.set_index(["unique_id", "ds"]), wide):
        pd.testing.assert_frame_equal(predict(other), expected)
    for other in (frame, wide.reset_index().rename(columns={"ds": "day"})):
        result = predict(pl.from_pandas(other))
        assert isinstance(result, pl.DataFrame)
        pd.testing.assert_frame_equal(result.to_pandas(), expected)


@pytest.mark.parametrize("dtype", ["category", "int32", "object", "string"])
def test_pandas_ids_keep_their_type(long, seasonal, dtype):
    frame = long(seasonal(2, 30))
    frame["unique_id"] = frame["unique_id"].str[1:].astype(dtype)
    result = predict(frame, 1)
    assert result["unique_id"].dtype == frame["unique_id"].dtype
    assert list(result["unique_id"]) == list(frame["unique_id"].unique())


def test_polars_columns_keep_their_names_and_types(long, seasonal):
    frame = pl.from_pandas(long(seasonal(2, 30))).select(
        store=pl.col("unique_id").cast(pl.Categorical),
        item=pl.lit(7, pl.UInt8),
        day=pl.col("ds").cast(pl.Date),
        sold="y",
    )
    result = predict(frame, id_col=["store", "item"], time_col="day", target_col="sold")
    assert result.schema == frame.rename({"sold": "forecast"}).schema


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda f: f.drop(columns="ds"), {}, "time_col="),
        (lambda f: f.rename(columns={"y": "units"}), {}, "target_col= .*'units'"),
        (lambda f: f, {"id_col": "uniq_id"}, "Did you mean 'unique_id'"),
        (lambda f: f.drop(columns="unique_id"), {}, "several series, name them with id_col="),
        (
            lambda f: f.assign(y=f["y"].astype(str).mask(f.index == 4, "12..5")),
            {},
            r"'12\.\.5' in row 4",
        ),
        (lambda f: f.assign(y=f["y"].mask(f.index == 4, np.inf)), {}, "inf in row 4"),
        (lambda f: f.assign(y=np.nan), {}, "no value to forecast"),
        (lambda f: f.assign(ds="03/04/2024"), {}, "more than one order"),
        (lambda f: f.assign(ds=f.index / 2), {}, "dates or whole numbers"),
        (lambda f: f.iloc[:0], {}, "no rows"),
        (lambda f: f.to_numpy(), {}, "must be a pandas, polars or Arrow frame"),
        (lambda f: f, {"known": "y"}, "two roles"),
        (lambda f: f, {"freq": "fortnight"}, "Examples: 15min"),
        (lambda f: f, {"horizon": 29}, "at least 31 rows, and the longest has 30"),
        (lambda f: f, {"horizon": 0}, "horizon must be a whole number"),
        (lambda f: f, {"horizon": 10**6}, "over the limit"),
        (lambda f: f, {"gaps": "drop"}, "gaps must be 'interpolate'"),
    ],
)
def test_mistakes_name_their_cause(long, seasonal, change, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        predict(change(long(seasonal(2, 30))), **arguments)
