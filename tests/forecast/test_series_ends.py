"""How series end, and what is known of the steps after that."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tandemfit import TandemfitError, load
from tandemfit._errors import TandemfitWarning
from tandemfit.forecast import Forecaster
from tandemfit.forecast._data import open_data
from tandemfit.forecast._series.roles import SeriesRoles


def read(frame, **roles):
    data = open_data(frame, SeriesRoles(**roles))
    return data, data.parts.items[0]


@pytest.fixture(scope="module")
def promotions(long):
    """Two series of 70 days, in which a flyer adds 30 and television 10; the last 5 are to come."""
    random = np.random.default_rng(0)
    promo = random.choice(["none", "flyer", "tv"], (2, 70), p=[0.3, 0.5, 0.2])
    values = 50 + 30 * (promo == "flyer") + 10 * (promo == "tv") + random.normal(0, 0.3, (2, 70))
    frame = long(values).assign(promo=promo.ravel())
    return frame, frame.groupby("unique_id").cumcount() >= 65


@pytest.mark.filterwarnings("ignore:Found")
def test_zeros_fill_up_to_the_common_end(long, tmp_path):
    values = np.random.default_rng(0).poisson(5, (2, 60)) + 1.0
    values[1, 30:] = 0
    written = long(values)
    export = written[written["y"] > 0]
    model = Forecaster(2, gaps="zero").fit(export)
    with pytest.warns(TandemfitWarning, match="'s1' end before.*origin='common'"):
        model.predict()
    model.save(tmp_path / "model.npz")
    for fitted in (model, load(tmp_path / "model.npz")):
        with pytest.warns(TandemfitWarning, match="30 times in all. These count as zeros"):
            pd.testing.assert_frame_equal(fitted.predict(origin="common"), model.predict(written))
    with pytest.warns(TandemfitWarning, match="nothing happened, give gaps='zero'"):
        read(export)[0].until("common")


def test_a_common_end_years_of_seconds_away_is_refused(long):
    parts = [long(np.ones((1, 50)), "s", year).assign(unique_id=year) for year in ("2016", "2020")]
    with pytest.raises(TandemfitError, match=r"'2016' ends at 2016-01-01 00:00:49, 126,230,400"):
        read(pd.concat(parts))[0].until("common")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_text_is_known_too(promotions, library, tmp_path):
    frame, coming = promotions
    model = Forecaster(5, known="promo").fit(library(frame[~coming]))
    assert model._style.covariates.names == ["promo=flyer", "promo=tv"]
    model.save(tmp_path / "model.npz")
    result = load(tmp_path / "model.npz").predict(future=library(frame[coming].drop(columns="y")))
    np.testing.assert_allclose(result["forecast"], frame["y"][coming], atol=3)
    with pytest.warns(TandemfitWarning, match="not seen 'radio' in 'promo'.*count as 'none'"):
        result = model.predict(future=library(frame[coming].assign(promo="radio")))
    np.testing.assert_allclose(result["forecast"], 50, atol=3)


def test_an_empty_cell_of_text_is_a_label(promotions):
    frame, _ = promotions
    _, named = read(frame, known=("promo",))
    _, empty = read(frame.replace({"none": None}), known=("promo",))
    np.testing.assert_array_equal(empty.known, named.known)


def test_blank_rows_at_the_end_are_the_future(promotions, tmp_path):
    frame, coming = promotions
    expected = Forecaster(5, known="promo").fit(frame[~coming]).predict(future=frame[coming])
    blank = frame.assign(y=frame["y"].mask(coming))
    with pytest.warns(TandemfitWarning, match="10 rows without a value at the end"):
        model = Forecaster(5, known="promo").fit(blank)
        model.save(tmp_path / "model.npz")
        results = [model.predict(), model.predict(blank), model.predict(future=blank)]
    for result in (*results, load(tmp_path / "model.npz").predict()):
        pd.testing.assert_frame_equal(result, expected)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize(
    ("first", "second", "gaps", "lengths"),
    [
        ("11111", "111--", "interpolate", [5, 5]),
        ("1111--", "11----", "interpolate", [4, 4]),
        ("1111--", "111--", "interpolate", [4, 3]),
        ("11111-", "11-", "interpolate", [5, 2]),
        ("1111--", "1111--", "zero", [4, 4]),
        ("1-11--", "1111--", "zero", [6, 6]),
    ],
)
def test_blanks_beside_values_are_only_gaps(first, second, gaps, lengths):
    rows = [
        (name, time, 1.0 if cell == "1" else np.nan)
        for name, cells in (("a", first), ("b", second))
        for time, cell in enumerate(cells)
    ]
    _, series = read(pd.DataFrame(rows, columns=["unique_id", "ds", "y"]), gaps=gaps)
    assert series.lengths.tolist() == lengths


def test_a_new_series_in_the_future_is_named(promotions):
    frame, coming = promotions
    model = Forecaster(5, known="promo").fit(frame[~coming])
    plan = pd.concat([frame[coming], frame[coming].head(5).assign(unique_id="launch")])
    with pytest.warns(TandemfitWarning, match="no forecast for 'launch'"):
        assert len(model.predict(future=plan)) == 10


def test_each_series_has_one_kind(long):
    frame = long(np.ones((3, 4))).assign(kind=[7.0] * 4 + [np.nan, 8, 8, 8] + [np.nan] * 4)
    assert read(frame, share_within=("kind",))[0].census.kinds.tolist() == ["7", "8", ""]
    with pytest.raises(TandemfitError, match="'s0' is both '0' and '1' in 'kind'"):
        read(frame.assign(kind=frame.index % 2), share_within=("kind",))


def test_transactions_add_up_and_their_prices_do_not():
    frame = pd.DataFrame({"ds": [1, 1, 2, 3, 3], "y": [1, 2, 4, 8, 16], "price": [2, 4, 5, 6, 6]})
    _, series = read(frame, known=("price",), duplicates="sum")
    assert series.values.tolist() == [3, 4, 24]
    assert series.known.ravel().tolist() == [3, 5, 6]


@pytest.mark.parametrize("times", [pd.date_range("2018-01-01", periods=62, freq="MS"), range(62)])
def test_a_backtest_learns_nothing_from_after_a_cutoff_where_series_end_apart(times):
    rng, times = np.random.default_rng(0), pd.Index(times)
    shocks = rng.normal(0, 40, 62)
    sales = pd.concat(
        pd.DataFrame({"unique_id": i, "ds": times, "y": rng.normal(1000, 20, 62) + shocks})[:length]
        for i, length in enumerate([30, 54, 57, 60, 60, 60, 60, 60, 62])
    )
    changed = sales.assign(y=sales.y + 500 * (sales.ds > times[47]))
    with pytest.warns(TandemfitWarning, match="0, 1, 2 and 8 do not end at"):
        rows, other = (Forecaster(6).cross_validation(own, 2) for own in (sales, changed))
    scored = rows.groupby("cutoff").unique_id.unique().map(list).to_dict()
    assert scored == {times[47]: [*range(1, 9)], times[53]: [*range(2, 9)]}
    first = rows.cutoff == times[47]
    np.testing.assert_array_equal(rows.forecast[first], other.forecast[first])
    assert Forecaster(6).cross_validation(sales, 1, origin="own").unique_id.nunique() == 9
