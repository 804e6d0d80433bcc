"""What the forecaster gets right, and what it must not be thrown by."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter

from tandemfit import TandemfitError, load, plot
from tandemfit._errors import TandemfitWarning
from tandemfit._io.model_file import read_model, write_model
from tandemfit.forecast import Forecaster

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "models" / "forecaster-0.1.npz"


def matrix(result, column="forecast"):
    return result[column].to_numpy().reshape(result["unique_id"].nunique(), -1)


def rmse(result, truth):
    return np.sqrt(np.mean((matrix(result) - truth) ** 2))


@pytest.fixture(scope="module")
def fitted(long, seasonal):
    return Forecaster(7).fit(long(seasonal()))


@pytest.mark.parametrize("strategy", ["auto", "direct", "recursive"])
def test_a_season_is_forecast_almost_to_the_noise(long, seasonal, strategy):
    values = seasonal(length=314)
    model = Forecaster(14, strategy=strategy).fit(long(values[:, :300]))
    assert rmse(model.predict(), values[:, 300:]) < 0.36
    summary = model.summary()
    assert sum(summary["weight"]) == pytest.approx(1)
    assert strategy == "auto" or set(summary["strategy"][:-2]) == {strategy}


def test_sharing_follows_how_alike_the_series_are(long):
    noise = np.random.default_rng(0).normal(size=(40, 121))
    alike = lfilter([1], [1, 0.8], noise)
    unlike = np.vstack([alike[:20], lfilter([1], [1, -0.9], noise[20:])])

    def fit(values, **penalties):
        model = Forecaster(1, lookback=6, season_length=1, **penalties).fit(long(values[:, :-1]))
        return model.summary()["alpha_task"][0], rmse(
            model.predict(), values[:, -1:] - noise[:, -1:]
        )

    (close, error), (apart, mixed_error) = fit(alike), fit(unlike)
    assert close > 4 * apart
    assert error < fit(alike, alpha_shared=np.inf)[1]
    assert mixed_error < 0.6 * fit(unlike, alpha_task=np.inf)[1]


def test_random_walks_get_the_naive_forecast_and_honest_bands(long):
    values = np.random.default_rng(0).normal(size=(400, 68)).cumsum(axis=1)
    model = Forecaster(8, season_length=1, lookback=4).fit(long(values[:, :60]))
    result, truth = model.predict(level=[80, 95]), values[:, 60:]
    assert model.summary()["weight"][-1] > 0.8
    for level in (80, 95):
        low, high = (matrix(result, f"forecast-{side}-{level}") for side in ("lo", "hi"))
        assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(level / 100, abs=0.04)
    width = (high - low).mean(axis=0)
    assert width[7] / width[1] == pytest.approx(2, rel=0.2)


def test_growth_is_forecast_on_the_log_scale(long):
    noise = np.random.default_rng(0).normal(size=(10, 66))
    values = np.exp(0.08 * np.arange(66) + 0.02 * noise)
    model = Forecaster(6, season_length=1).fit(long(values[:, :60]))
    summary = model.summary().to_pandas()
    assert summary["weight"][summary["transform"] == "log"].sum() > 0.5
    np.testing.assert_allclose(matrix(model.predict()), values[:, 60:], rtol=0.1)


def test_each_series_may_have_its_own_units(long, seasonal, fitted):
    factor = np.geomspace(1e-6, 1e9, 6)[:, None]
    result = Forecaster(7).fit(long(seasonal() * factor)).predict(level=80)
    for column, expected in fitted.predict(level=80).iloc[:, 2:].items():
        np.testing.assert_allclose(
            matrix(result, column) / factor, expected.to_numpy().reshape(6, 7), rtol=1e-5
        )


@pytest.mark.parametrize("company", [0, 3])
def test_constants_zeros_and_counts(long, seasonal, company):
    counts = np.random.default_rng(0).poisson(np.linspace(6, 0.05, 60))
    values = np.vstack(
        [np.full(60, 4.2), np.zeros(60), *([counts] if company else []), seasonal(company, 60)]
    )
    result = Forecaster(5).fit(long(values)).predict(level=95)
    np.testing.assert_allclose(matrix(result)[:2], [[4.2] * 5, [0] * 5], atol=1e-12)
    assert np.isfinite(result.iloc[:, 2:]).all(axis=None)
    assert (result["forecast-lo-95"] >= 0).all()


def test_ragged_series_continue_from_their_own_ends_or_a_common_one(long, seasonal):
    values = seasonal(3, 120)
    frame = long(values)
    frame = frame[(frame.index < 120) | frame.index.isin([150, 151, 152, 240])]
    model = Forecaster(4).fit(frame)
    own, common = model.predict(level=80), model.predict(level=80, origin="common")
    ends = frame.groupby("unique_id")["ds"].max()
    assert (own.groupby("unique_id")["ds"].min() == ends + pd.Timedelta(days=1)).all()
    assert (common.groupby("unique_id")["ds"].min() == ends.max() + pd.Timedelta(days=1)).all()
    np.testing.assert_allclose(matrix(own)[1:], [[values[1, 32]] * 4, [values[2, 0]] * 4], rtol=0.5)
    widths = [matrix(r, "forecast-hi-80") - matrix(r) for r in (own, common)]
    assert (widths[0] > 0).all()
    assert (widths[1][1:] > 1.5 * widths[0][1:]).all()


@pytest.mark.parametrize("length", [3, 4, 6, 9, 15])
def test_one_tiny_series(long, seasonal, length, recwarn):
    result = Forecaster(1).fit(long(seasonal(1, length))).predict(level=80)
    assert (
        0 < result["forecast-lo-80"][0] < result["forecast"][0] < result["forecast-hi-80"][0] < 60
    )


@pytest.mark.parametrize("lost", [slice(110, 115), slice(116, 120)])
def test_gaps_in_the_last_look_back_keep_the_season(long, seasonal, lost):
    values = seasonal(length=127)
    history = values[:, :120].copy()
    history[:, lost] = history[:, 30::17] = np.nan
    with pytest.warns(TandemfitWarning, match="missing values"):
        assert rmse(Forecaster(7).fit(long(history)).predict(), values[:, 120:]) < 0.45


def test_newer_data_and_unseen_series_need_no_refit(long, seasonal, fitted):
    pd.testing.assert_frame_equal(
        fitted.predict(long(seasonal()), level=80), fitted.predict(level=80)
    )
    values = seasonal(8, 157)
    values[:6] += (seasonal().mean(axis=1) - values[:6].mean(axis=1))[:, None]
    with pytest.warns(TandemfitWarning, match="not seen 's6' and 's7'"):
        result = fitted.predict(long(values[:, :150]))
        earlier = fitted.predict(long(values), origin="2023-05-31")
    assert result["ds"].min() == pd.Timestamp("2023-06-01")
    assert rmse(result, values[:, 150:]) < 0.45
    pd.testing.assert_frame_equal(earlier, result)
    with pytest.raises(TandemfitError, match="inside the fitted data"):
        fitted.predict(origin="2023-04-20")
    with pytest.raises(TandemfitError, match="whole numbers, but the model's are dates"):
        fitted.predict(long(values).assign(ds=range(values.size)))


def test_known_prices_are_used_and_undeclared_columns_are_not(sales):
    history, plan = sales
    model, truth = Forecaster(4, known=["price"]).fit(history), matrix(plan, "y")
    result = model.predict(future=plan.drop(columns="y").sample(frac=1, random_state=0))
    assert rmse(result, truth) < 0.8
    blind = Forecaster(4).fit(history).predict()
    assert rmse(blind, truth) > 2.5
    pd.testing.assert_frame_equal(Forecaster(4).fit(history.drop(columns="price")).predict(), blind)

    with pytest.raises(TandemfitError, match="needs their coming values"):
        model.predict()
    with pytest.raises(TandemfitError, match="no value of 'price' for series 's1' at 2024-07-22"):
        model.predict(future=plan.drop(5))
    with pytest.raises(TandemfitError, match="conflicting rows"):
        model.predict(future=pd.concat([plan, plan.iloc[:1].assign(price=9)]))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_saved_model_predicts_the_same(sales, tmp_path, library):
    history, plan = (frame.astype({"unique_id": "category"}) for frame in sales)
    history = history if library == "pandas" else pl.from_pandas(history)
    model = Forecaster(4, known="price", alpha_task=np.inf if library == "polars" else "auto")
    model.fit(history).save(tmp_path / "model.npz")
    for copy in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(future=plan, level=80).equals(model.predict(future=plan, level=80))
        assert copy.get_params() == model.get_params()
        assert str(copy.summary()) == str(model.summary())


def test_the_first_release_s_file_still_predicts_the_same():
    plan = pd.DataFrame({"ds": pd.date_range("2023-10-29", periods=2), "price": [1.5, 2.5]})
    result = load(FIXTURE).predict(future=plan, level=80)
    assert list(result["unique_id"]) == ["a", "a", "b", "b"]
    np.testing.assert_allclose(
        result["forecast"], [19.2402321, 19.4438115, 38.7674956, 38.8451788], rtol=1e-7
    )
    np.testing.assert_allclose(
        result["forecast-hi-80"], [19.987039, 20.209215, 39.531764, 39.609447], rtol=1e-6
    )


def test_a_file_with_any_array_cut_short_is_refused(tmp_path):
    file = read_model(FIXTURE)
    for name, array in file.arrays.items():
        if array.size and not name.endswith(("coef", "/effects")):
            write_model(
                tmp_path / "cut.npz", file.kind, file.header, {**file.arrays, name: array[:-1]}
            )
            with pytest.raises(TandemfitError, match="damaged"):
                load(tmp_path / "cut.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lookback": 500}, "look-back of 500 needs"),
        ({"lookback": [4, 0]}, "lookback must be a whole number"),
        ({"strategy": "both"}, "strategy must be"),
        ({"alpha_task": -1}, "alpha_task must be"),
        ({"log": "yes"}, "log must be"),
    ],
)
def test_impossible_arguments(long, seasonal, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        Forecaster(7, **arguments).fit(long(seasonal()))


def test_levels_are_percentages_and_fitting_comes_first(fitted):
    with pytest.raises(TandemfitError, match="percentage"):
        fitted.predict(level=0.8)
    with pytest.raises(TandemfitError, match="not fitted"):
        Forecaster(3).predict()


def test_the_plot_shows_the_chosen_series(fitted, seasonal):
    from matplotlib.figure import Figure

    ax = plot.forecast(fitted, series="s2", ax=Figure().subplots())
    history, forecast = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(history, seasonal()[2, -28:])
    np.testing.assert_allclose(forecast, matrix(fitted.predict())[2])
    assert len(ax.collections) == 2
    with pytest.raises(TandemfitError, match="no series 's9'"):
        plot.forecast(fitted, series="s9")
