"""The closed-form layer: series and past columns that lead."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import expit

from tandemfit import TandemfitError, TandemfitWarning, load
from tandemfit.forecast import Forecaster
from tandemfit.forecast._leads import search
from tandemfit.forecast._leads.layer import Links
from tandemfit.forecast._leads.surprises import Autoregression, Surprises
from tandemfit.forecast._long_horizon import score_split
from tandemfit.forecast._windows import moments
from tandemfit.forecast._windows.panel import Panel

H, FITTED = 6, 240
FOLLOWERS = ["s1", "s2", "s3"]


def wandering(count, length, seed=0):
    return lfilter([0.45], [1, -0.9], np.random.default_rng(seed).normal(size=(count, length)))


def led(length, others=1):
    """Series 0 runs a horizon ahead of the next three."""
    free = wandering(1 + others, length + H)
    noise = 0.2 * np.random.default_rng(1).normal(size=(3, length))
    return 20 + np.r_[free[:1, H:], np.c_[[1, 0.7, -1.3]] * free[0, :-H] + noise, free[1:, H:]]


def squared_error(rows):
    return ((rows["y"] - rows["forecast"]) ** 2).mean()


def assert_same(left, right):
    pd.testing.assert_frame_equal(left.reset_index(drop=True), right.reset_index(drop=True))


@pytest.fixture(scope="module")
def whole(long):
    return long(led(FITTED + 20 * H))


@pytest.fixture(scope="module")
def history(whole):
    return whole[whole.groupby("unique_id").cumcount() < FITTED]


@pytest.fixture(scope="module")
def model(history):
    return Forecaster(H).fit(history)


@pytest.fixture(scope="module")
def alone(history):
    return Forecaster(H, cross_series=False).fit(history)


@pytest.fixture(scope="module")
def shops(long):
    """Many short series, whose sales follow their own visits by a horizon."""
    visits = wandering(40, 60 + 2 * H)
    sales = 30 + 2 * visits[:, :-H] + 0.3 * np.random.default_rng(1).normal(size=(40, 60 + H))
    frame = long(sales).assign(visits=100 + 10 * visits[:, H:].ravel())
    coming = frame.groupby("unique_id").cumcount() >= 60
    return frame[~coming], frame[coming]


@pytest.mark.parametrize("cumulative", [False, True])
def test_followers_lose_most_of_their_error_and_their_bands_follow(whole, cumulative):
    rows, without = (
        Forecaster(H, cross_series=choice).cross_validation(
            whole, 20, level=80, refit=False, cumulative=cumulative
        )
        for choice in ("auto", False)
    )
    follows = rows["unique_id"].isin(FOLLOWERS)
    assert squared_error(rows[follows]) < 0.25 * squared_error(without[follows])
    inside = rows["y"].between(rows["forecast-lo-80"], rows["forecast-hi-80"])
    assert 0.7 < inside[follows].mean() < 0.93
    assert_same(rows[~follows], without[~follows])
    assert_same(rows.filter(like="naive"), without.filter(like="naive"))


def test_independent_series_are_left_as_they_are(long):
    frame = long(20 + wandering(30, 200))
    assert_same(*(Forecaster(H, cross_series=c).fit(frame).predict() for c in ("auto", False)))


def test_the_summary_names_the_leader(model, alone):
    assert "'s0' leads 's1', 's2' and 's3' by 6 steps." in model.summary().note
    assert "leads" not in alone.summary().note


def test_components_and_fitted_values_have_the_correction(model, alone):
    parts = model.predict(components=True)
    np.testing.assert_allclose(parts.filter(like="component-").sum(axis=1), parts["forecast"])
    added = parts["forecast"] - alone.predict()["forecast"]
    np.testing.assert_allclose(parts["component-leaders"], added, atol=1e-9)
    with_it, without = (own.fitted().query("unique_id == 's3'")[50:] for own in (model, alone))
    assert squared_error(with_it) < 0.5 * squared_error(without)


def test_a_saved_model_goes_on_from_new_rows(model, whole, history, tmp_path):
    model.save(tmp_path / "model.npz")
    new = whole.drop(history.index)
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_same(copy.predict(level=80), model.predict(history, level=80))
        assert_same(copy.predict(new), model.predict(whole))
        assert copy.summary().note == model.summary().note


def test_a_leader_that_is_not_given_is_read_from_the_saved_history(model, alone, whole, history):
    assert_same(model.predict(history.query("unique_id == 's1'")), model.predict()[H : 2 * H])
    later = whole.query("unique_id == 's1'")
    with pytest.warns(TandemfitWarning, match="no new rows of 's0'"):
        assert_same(model.predict(later, level=80), alone.predict(later, level=80))


def test_a_leader_that_ends_early_helps_as_far_as_it_reaches(model, history, whole):
    rows = whole.drop(whole.query("unique_id == 's0'").index[-3:])
    short, full = (model.predict(df, level=80)[3 * H : 4 * H] for df in (rows, whole))
    np.testing.assert_allclose(short["forecast"][:3], full["forecast"][:3], atol=0.25)
    widths = [(own["forecast-hi-80"] - own["forecast-lo-80"]).to_numpy() for own in (short, full)]
    assert (widths[0] / widths[1])[0] < 1.3 and (widths[0] / widths[1])[-1] > 2


def test_a_follower_that_ends_early_reads_nothing_later(long):
    frame = long(led(900))
    frame = frame.drop(frame.query("unique_id == 's1'").index[-600:])
    model = Forecaster(H).fit(frame)
    assert "'s1'" in model.summary().note
    changed = frame.assign(y=frame["y"].where(frame["ds"] <= frame["ds"].iloc[299], 25.0))
    assert_same(model.predict()[H : 2 * H], model.predict(changed)[H : 2 * H])


def test_names_order_and_units_change_nothing(model, history):
    names = {f"s{i}": f"z{9 - i}" for i in range(5)}
    other = history.replace({"unique_id": names}).assign(y=1000 * history["y"]).sample(frac=1)
    found = Forecaster(H).fit(other).predict().sort_values(["unique_id", "ds"], ascending=[0, 1])
    np.testing.assert_allclose(found["forecast"], 1000 * model.predict()["forecast"], rtol=1e-6)


def test_a_typing_error_in_the_leader_does_not_spread(model, whole):
    wrong = whole.copy()
    wrong.loc[wrong.query("unique_id == 's0'").index[-2], "y"] *= 100
    with pytest.warns(TandemfitWarning, match="lone spike"):
        found = model.predict(wrong)
    np.testing.assert_allclose(found["forecast"], model.predict(whole)["forecast"], atol=1.5)


@pytest.mark.parametrize(
    "change",
    [
        lambda y, leader: y + 15 * leader,
        lambda y, leader: np.where(leader, 100 * y, y),
        lambda y, leader: np.where(leader, y, y / 10),
        lambda y, leader: np.where(leader, 20 + wandering(1, len(y), seed=7)[0], y),
    ],
    ids=["the leader steps", "its units change", "the followers shrink", "it goes its own way"],
)
@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_a_link_that_breaks_after_the_fit_does_no_harm(model, alone, whole, history, change):
    new = whole.drop(history.index)
    new["y"] = change(new["y"], new["unique_id"] == "s0")
    truth, origins = new[new["unique_id"].isin(FOLLOWERS)], new["ds"].unique()[18:110:12]
    found, without = (
        pd.concat(own.predict(new, origin=origin).merge(truth) for origin in origins)
        for own in (model, alone)
    )
    assert squared_error(found) < 1.15 * squared_error(without)


def test_growing_series_lead_in_logarithms(long):
    time = np.arange(240)
    frame = long(np.exp(0.1 * led(240, 0) + 0.3 * np.sin(time * np.pi / 6) + 0.01 * time), "MS")
    rows, without = (
        Forecaster(H, cross_series=choice).cross_validation(frame, 6, refit=False)[6 * H :]
        for choice in ("auto", False)
    )
    assert squared_error(rows) < 0.3 * squared_error(without)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_a_follower_that_leaves_its_logarithms_goes_without_the_link(long):
    frame = long(led(290, 0) - 14 - 0.15 * np.maximum(np.arange(290) - FITTED, 0))
    history = frame[frame.groupby("unique_id").cumcount() < FITTED]
    model, alone = (Forecaster(H, log=True, cross_series=c).fit(history) for c in ("auto", False))
    assert "'s1'" in model.summary().note
    assert_same(*(own.predict(frame, level=80)[H : 2 * H] for own in (model, alone)))


def test_a_typing_error_in_a_past_column_does_not_hide_its_lead(shops):
    history = shops[0].query("unique_id < 's10'")
    wrong = history.assign(visits=history["visits"].mask(history.index % 66 == 2, 1e6))
    assert "'visits' leads by 6" in Forecaster(H, past="visits").fit(wrong).summary().note


def test_the_benchmark_protocol_scores_the_layer(whole):
    scores = [
        score_split(Forecaster(H, cross_series=choice), whole, (200, 260, 360)).mse_by_series
        for choice in ("auto", False)
    ]
    assert (scores[0][1:4] < 0.5 * scores[1][1:4]).all()


def test_among_many_series_a_leader_of_many_is_found():
    surprises = np.random.default_rng(0).normal(size=(1500, 150))
    surprises[:200, 5:] += surprises[700, :-5]
    tried = search.shortlist(surprises, surprises, 18, H)
    follower, source, _ = search.best_leaders(surprises, np.arange(1500), surprises, tried, 18, H)
    assert len(tried) < 500 and (source[follower < 200] == 700).sum() > 180
    assert (follower >= 200).sum() < 8


def test_a_lead_that_is_spread_over_lags_is_found():
    surprises = np.random.default_rng(0).normal(size=(2, 400))
    surprises[1] += lfilter([0] * 4 + [0.14] * 8, 1, surprises[0])
    follower, source, _ = search.best_leaders(
        surprises, np.arange(2), surprises, np.arange(2), 18, H
    )
    assert (follower.tolist(), source.tolist()) == ([1], [0])


def test_a_correction_is_the_recursion_with_the_foreseen_surprises():
    random, lags, origin = np.random.default_rng(0), 4, 20
    coef, effect = np.r_[0.2 * random.normal(size=5), 0][None], random.normal(size=(1, lags))
    source, panel = random.normal(size=(1, 30)), Panel.aligned(np.zeros((1, 30)), 30)
    links = Links(1, np.arange(1), np.arange(1), effect, np.ones((1, 2, H)))
    own, surprises = (
        Autoregression(coef, np.full(1, 3.0), np.ones(1), np.zeros(1, bool)),
        [Surprises.of([(panel, s)], 1) for s in (np.nan * source, source)],
    )
    found = links.foreseen(own, surprises, panel, np.full((1, 1), origin), H)[0, 0, 0]
    path, known = [0.0] * 5, np.r_[source[0, :origin], np.zeros(H)]
    for time in range(origin, origin + H):
        foreseen = effect[0] @ known[time - lags : time][::-1]
        path.append(moments.lag_weights(coef)[0] @ path[-5:] + 3 * foreseen)
    np.testing.assert_allclose(found, expit(5) * np.array(path[5:]))


def test_a_past_column_is_learned_from_all_the_series(shops, tmp_path):
    history, coming = shops
    model = Forecaster(H, past=["visits"], cross_series=False).fit(history)
    found, without = (
        own.predict(level=80).assign(y=coming["y"].to_numpy())
        for own in (model, Forecaster(H).fit(history))
    )
    assert squared_error(found) < 0.3 * squared_error(without)
    assert 0.7 < found["y"].between(found["forecast-lo-80"], found["forecast-hi-80"]).mean() < 0.93
    assert "'visits' leads by 6 steps." in model.summary().note
    model.save(tmp_path / "model.npz")
    assert_same(load(tmp_path / "model.npz").predict(coming), model.predict(pd.concat(shops)))


def test_a_past_column_is_not_read_after_the_origin(shops):
    frame, model = pd.concat(shops), Forecaster(H, past="visits", known="price")
    frame["price"] = np.random.default_rng(0).random(len(frame))
    coming = frame.index.isin(shops[1].index)
    changed = frame.assign(visits=frame["visits"].where(~coming, 0))
    rows = model.cross_validation(frame, 1)
    assert_same(rows, model.cross_validation(changed, 1))
    plan = frame[coming].drop(columns=["y", "visits"])
    found = model.fit(frame[~coming]).predict(future=plan)
    np.testing.assert_allclose(found["forecast"], rows["forecast"])


@pytest.mark.parametrize("cells", [np.nan, 1.0, "noise"])
def test_a_past_column_that_does_not_lead_is_left_out(shops, cells):
    history = shops[0]
    cells = np.random.default_rng(5).normal(size=len(history)) if cells == "noise" else cells
    with pytest.warns(TandemfitWarning, match="'other' did not help"):
        model = Forecaster(H, past="other").fit(history.assign(other=cells))
    assert "other" in model.set_aside()["what"]
    assert_same(model.predict(), Forecaster(H).fit(history).predict())


def test_a_past_column_may_have_gaps_and_be_the_same_for_a_wide_frame(history):
    wide = history.pivot(index="ds", columns="unique_id", values="y").drop(columns="s4")
    wide.iloc[::17, 0] = np.nan
    with warnings.catch_warnings(action="error"):
        model = Forecaster(H, past="s0").fit(wide.reset_index())
    assert model.series_.tolist() == FOLLOWERS and "'s0' leads by 6" in model.summary().note


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cross_series": "yes"}, "'auto' or False"),
        ({"past": "y"}, "already has a role"),
        ({"past": "visits", "known": "visits"}, "already has a role"),
        ({"past": "visitors"}, "visitors"),
    ],
)
def test_bad_arguments_are_named(shops, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        Forecaster(H, **arguments).fit(shops[0])


def test_the_commands_take_both_arguments(cli, tmp_path, shops, history, alone):
    paths = [tmp_path / name for name in ("old.csv", "new.csv", "model.npz", "out.parquet")]
    for frame, path in zip(shops, paths, strict=False):
        frame.rename(columns={"y": "sales"}).to_csv(path, index=False)
    flags = "--horizon", H, "--past", "visits", "--save", paths[2], "-o", paths[3]
    assert "'visits' leads by 6 steps." in cli("forecast", paths[0], *flags).stdout
    cli("predict", paths[2], paths[1], "-o", paths[3])
    expected = Forecaster(H, past="visits").fit(shops[0]).predict(shops[1])
    np.testing.assert_allclose(pd.read_parquet(paths[3])["forecast"], expected["forecast"])
    history.to_csv(paths[0], index=False)
    cli("forecast", paths[0], "--horizon", H, "--no-cross-series", "-o", paths[3])
    np.testing.assert_allclose(pd.read_parquet(paths[3])["forecast"], alone.predict()["forecast"])


def test_a_cluster_goes_without_the_layer_and_says_so(model, alone, history, shops):
    dask, dd = pytest.importorskip("dask"), pytest.importorskip("dask.dataframe")
    lazy = dd.from_pandas(history, 2)
    with dask.config.set(scheduler="synchronous"):
        with pytest.warns(TandemfitWarning, match="goes without its leaders"):
            found = model.predict(lazy).compute().sort_values(["unique_id", "ds"])
        np.testing.assert_allclose(found["forecast"], alone.predict()["forecast"])
        with pytest.warns(TandemfitWarning, match="no series is corrected"):
            Forecaster(H, lookback=4).fit(lazy)
        with pytest.raises(TandemfitError, match="needs the series in memory"):
            Forecaster(H, past="visits").fit(dd.from_pandas(shops[0], 2))
