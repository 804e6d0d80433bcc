"""Rolling-origin backtests and the benchmark protocol see nothing that they should not."""

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemfitError
from tandemfit.forecast import Forecaster
from tandemfit.forecast._long_horizon import score_split

SPLIT = (300, 380, 440)


@pytest.fixture(scope="module")
def frame(long, seasonal):
    return long(seasonal(3, 90))


@pytest.fixture(scope="module")
def backtest(frame):
    return Forecaster(5)._backtest(frame, 2, 3, [80])


def test_each_window_is_a_fit_on_the_past(frame, backtest):
    result = backtest.frame()
    assert list(result.columns[:6]) == [
        "unique_id",
        "ds",
        "cutoff",
        "y",
        "forecast",
        "forecast-lo-80",
    ]
    assert list((frame["ds"].max() - result["cutoff"].unique()).days) == [8, 5]
    values = frame.set_index(["unique_id", "ds"])["y"]
    for cutoff, rows in result.groupby("cutoff"):
        expected = Forecaster(5).fit(frame[frame["ds"] <= cutoff]).predict(level=80)
        pd.testing.assert_frame_equal(rows[expected.columns].reset_index(drop=True), expected)
    week_before = result["ds"] - pd.Timedelta(days=7)
    for column, times in {
        "y": result["ds"],
        "naive": result["cutoff"],
        "seasonal_naive": week_before,
    }.items():
        np.testing.assert_allclose(
            result[column], values[zip(result["unique_id"], times, strict=True)]
        )


def test_without_refitting_later_values_still_change_no_earlier_forecast(frame):
    late = frame["ds"] > frame["ds"].max() - pd.Timedelta(days=5)
    first, second = (
        Forecaster(5).cross_validation(data, 2, level=80, refit=False).drop(columns="y")
        for data in (frame, frame.assign(y=frame["y"].mask(late, -50)))
    )
    pd.testing.assert_frame_equal(first, second)


def test_scores_agree_with_utilsforecast(frame, backtest):
    evaluation = pytest.importorskip("utilsforecast.evaluation")
    losses = pytest.importorskip("utilsforecast.losses")
    result, ours = backtest.frame(), backtest.overall().to_pandas().set_index("model")
    theirs = evaluation.evaluate(result, [losses.mae, losses.coverage], level=[80])
    theirs = theirs.groupby("metric")[list(ours.index)].mean()
    np.testing.assert_allclose(theirs.loc["mae"], ours["mae"])
    np.testing.assert_allclose(theirs.loc["coverage_level80"], ours["coverage-80"])


def test_scores_by_step_and_series(frame, backtest):
    result = backtest.frame().assign(error=lambda r: r["forecast"] - r["y"])
    steps = result.groupby((result["ds"] - result["cutoff"]).dt.days)
    np.testing.assert_allclose(backtest.by_step()["bias"], steps["error"].mean())
    sums = result[["error", "y"]].abs().groupby(result["unique_id"]).mean()
    np.testing.assert_allclose(backtest.by_series()["wape"], sums["error"] / sums["y"])
    past = frame[frame["ds"] <= result["cutoff"].min()].groupby("unique_id")["y"]
    unit = past.apply(lambda y: y.diff(7).abs().mean())
    np.testing.assert_allclose(backtest.by_series()["mase"], sums["error"] / unit)


@pytest.mark.filterwarnings("ignore:Found")
def test_missing_targets_and_short_series_have_no_rows(frame):
    data = frame.drop([88, *range(90, 173), *range(180, 268)])
    with pytest.warns(UserWarning, match="Too short for every window.*'s1' and 's2'"):
        result = Forecaster(5, lookback=7).cross_validation(data, 2, level=80)
    assert result.groupby("unique_id").size().to_dict() == {"s0": 9, "s1": 5}
    assert result.notna().all(axis=None)


def test_too_little_data_says_how_much_is_needed(frame):
    with pytest.raises(TandemfitError, match="at least 122 rows, and the longest has 90"):
        Forecaster(30).cross_validation(frame, 3)


@pytest.fixture(scope="module")
def wide(seasonal):
    values = seasonal(3, 450) + np.random.default_rng(1).normal(size=(3, 450)).cumsum(axis=1) / 5
    return pd.DataFrame(values.T, columns=list("abc")).assign(ds=np.arange(450))


def test_test_rows_change_no_choice_and_no_coefficient(wide, tmp_path):
    def fitted(rows):
        changed, model = wide.copy(), Forecaster(6)
        changed.iloc[rows, :3] *= -3
        scores = score_split(model, changed, SPLIT)
        model.save(tmp_path / "model.npz")
        return (tmp_path / "model.npz").read_bytes(), scores.mse

    (model, mse), (same, other_mse) = fitted(slice(0)), fitted(slice(SPLIT[1], None))
    assert model == same
    assert other_mse > 2 * mse
    assert fitted(slice(SPLIT[1] - 1, None))[0] != model


def test_validation_rows_are_not_trained_on(wide):
    def coefficients(frame):
        model = Forecaster(6, strategy="direct", lookback=14, alpha_shared=3, alpha_task=9)
        score_split(model, frame, SPLIT)
        return np.array([candidate.coef for candidate in model._fitted.engine.candidates])

    changed = wide.copy()
    changed.iloc[SPLIT[0] :, :3] *= -3
    np.testing.assert_allclose(coefficients(changed), coefficients(wide), atol=1e-10)


def test_the_protocol_averages_every_window_in_standardised_units(wide):
    model = Forecaster(6, lookback=14)
    # Rows count by position, whatever their times say.
    scores = score_split(model, wide.assign(ds=wide["ds"].mask(wide.index == 100, 99)), SPLIT)
    scaled = (wide - wide[:300].mean()) / wide[:300].std(ddof=0)
    scaled["ds"] = wide["ds"]
    errors = np.array(
        [
            model.predict(scaled[:origin])["forecast"]
            - scaled[origin:].iloc[:6, :3].T.to_numpy().ravel()
            for origin in range(380, 435)
        ]
    )
    assert scores.windows == 55
    assert (scores.mse, scores.mae) == pytest.approx(((errors**2).mean(), np.abs(errors).mean()))
    with pytest.raises(TandemfitError, match="needs 500 rows, and a series has only 450"):
        score_split(model, wide, (300, 380, 500))


def test_rmsse_and_pinball_loss_agree_with_utilsforecast(frame, backtest):
    losses = pytest.importorskip("utilsforecast.losses")
    asked = Forecaster(5)._backtest(frame, 2, 3, quantiles=[0.1, 0.5, 0.9])
    rows, ours = asked.frame(), asked.overall()
    past = frame[frame["ds"] <= rows["cutoff"].min()]
    rows = rows.drop(columns="cutoff")
    rmsse = losses.rmsse(rows, ["forecast"], seasonality=7, train_df=past)["forecast"]
    np.testing.assert_allclose(asked.by_series()["rmsse"], rmsse)
    assert ours["rmsse"][0] == pytest.approx(rmsse.mean())
    for model, pinball in zip(ours["model"], ours["pinball"], strict=True):
        each = [
            losses.quantile_loss(rows, {model: f"{model}-q-{q}"}, q=q / 100)[model].mean()
            for q in (10, 50, 90)
        ]
        assert pinball == pytest.approx(np.mean(each))
    assert backtest.overall()["pinball"] == pytest.approx(ours["pinball"])
    assert not [name for name in backtest.frame() if "-q-" in name]
