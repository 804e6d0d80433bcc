"""coef_table and `tandemfit coef`."""

import io
import json
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

import tandemfit
from benchmarks.analyst import MODELS, covered, panel
from tandemfit import SharedRidge, TandemfitError, TandemfitWarning, TandemRegressor

SHOCKS = {"shock": 1.5, "common": 0.9}
COLUMNS = [
    *("feature", "estimate", "std_error", "lower", "upper"),
    *("population", "between_task_sd", "rows", "unidentified", "constant_within_tasks", "note"),
]


@pytest.fixture(scope="module")
def shocked():
    frame, _ = panel(0, n_tasks=12, d=3, **SHOCKS)
    return frame, SharedRidge(task="task", cluster="week").fit(frame, "y")


@pytest.mark.parametrize("kind", MODELS.values())
def test_every_model_gives_its_own_coefficients_and_keeps_them_in_its_file(kind, tmp_path):
    frame, coef = panel(1, n_tasks=30, n_weeks=20)
    model = kind(task="task", cluster="week").fit(frame, "y")
    table = model.coef_table(cluster=False)
    assert list(table) == ["task", *COLUMNS]
    assert table["feature"].tolist() == ["(intercept)", *model.coef_names_] * 30
    np.testing.assert_array_equal(table["task"], np.repeat(model.tasks_, 5))
    estimates = np.column_stack([model.intercept_, model.coef_])
    np.testing.assert_array_equal(table["estimate"], estimates.ravel())
    np.testing.assert_array_equal(table["population"][1:5], model.shared_coef_)
    assert (table["rows"] == 20).all()
    assert not table["unidentified"].any()
    np.testing.assert_allclose(table["between_task_sd"][:5], coef.std(axis=0), atol=0.13)
    assert 0.88 < covered(table, coef) < 1

    model.save(tmp_path / "model.npz")
    loaded = tandemfit.load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(loaded.coef_table(cluster=False), table)
    pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table(cluster="week"))


def test_the_default_models_intervals_cover_as_they_say():
    shares = {95: [], 50: []}
    for seed in range(3):
        frame, coef = panel(seed, n_tasks=130, n_weeks=12)
        model = TandemRegressor(task="task", curves=False).fit(frame.drop(columns="week"), "y")
        for level, found in shares.items():
            found.append(covered(model.coef_table(level), coef))
    assert 0.92 < np.mean(shares[95]) < 0.98
    assert 0.45 < np.mean(shares[50]) < 0.55


def test_clustered_intervals_cover_shocks_and_shrinkage():
    clustered, plain = [], []
    for seed in range(8):
        frame, coef = panel(seed, **SHOCKS)
        model = SharedRidge(task="task", cluster="week").fit(frame, "y")
        clustered.append(covered(model.coef_table(), coef))
        plain.append(covered(model.coef_table(cluster=False), coef))
    assert 0.9 < np.mean(clustered) < 0.995
    assert np.mean(plain) < 0.87


def test_estimating_the_sharing_from_few_tasks_widens_the_bounds():
    frame = panel(0, n_tasks=5, spread=0.15)[0].drop(columns="week")
    tuned = SharedRidge(task="task").fit(frame, "y")
    names = "alpha_shared", "alpha_task", "alpha_intercept"
    given = SharedRidge(task="task", **{name: getattr(tuned, f"{name}_") for name in names})
    ratio = tuned.coef_table()["std_error"] / given.fit(frame, "y").coef_table()["std_error"]
    assert 1.02 < ratio.min() <= ratio.max() < 2


def test_clustering_costs_little_when_the_rows_are_independent():
    model = SharedRidge(task="task", cluster="week").fit(panel(0, n_weeks=80)[0], "y")
    ratio = model.coef_table()["std_error"] / model.coef_table(cluster=False)["std_error"]
    assert ratio.min() >= 1
    assert ratio.median() < 1.1


def test_a_noisy_task_gets_wider_bounds():
    frame, _ = panel(0, n_weeks=200, n_tasks=10, spread=1)
    frame.loc[frame["task"] == 0, "y"] += 3 * np.random.default_rng(1).normal(size=200)
    table = SharedRidge(task="task").fit(frame.drop(columns="week"), "y").coef_table()
    errors = table.groupby("task")["std_error"].mean()
    assert errors[0] / errors[1:].mean() == pytest.approx(np.sqrt(10), rel=0.15)


def test_a_wild_row_that_the_fit_ignores_does_not_widen_clustered_errors(shocked):
    spoiled = shocked[0].copy()
    spoiled.loc[5, "y"] = 1e4
    model = TandemRegressor(task="task", curves=False, cluster="week")
    clean, dirty = (model.fit(f, "y").coef_table()["std_error"] for f in (shocked[0], spoiled))
    assert (dirty / clean).max() < 1.5


def test_three_ways_to_cluster_agree(shocked):
    frame, model = shocked
    expected = model.coef_table()
    by_time = SharedRidge(task="task", time="week").fit(frame, "y")
    pd.testing.assert_frame_equal(by_time.coef_table(cluster="week"), expected, rtol=1e-4)
    with pytest.warns(TandemfitWarning, match="rows of the same 'week' are not"):
        assert (by_time.coef_table()["std_error"] <= 1.001 * expected["std_error"]).all()

    plain = SharedRidge(task="task").fit(frame.drop(columns="week"), "y")
    shuffled = frame.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(plain.coef_table(cluster="week", X=shuffled), expected, rtol=1e-6)
    with pytest.raises(TandemfitError, match=r"no errors clustered by 'week'.*cluster='week'"):
        plain.coef_table(cluster="week")
    with pytest.raises(TandemfitError, match="Did you mean 'week'"):
        plain.coef_table(cluster="weak", X=frame)
    for other in frame[1:], frame.assign(y=frame["y"] + 1):
        with pytest.raises(TandemfitError, match="the very rows that the model was fitted on"):
            plain.coef_table(cluster="week", X=other)


def test_a_feature_can_be_clustered_by_afterwards(shocked):
    model = SharedRidge(task="task").fit(shocked[0], "y")
    table = model.coef_table(cluster="week", X=shocked[0])
    assert "week" in set(table["feature"])
    assert (table["std_error"] / model.coef_table()["std_error"]).median() > 1.5


def test_arrays_cluster_by_position_and_weights_count_repeats(shocked):
    frame, _ = shocked
    X, y = frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()
    repeats = np.random.default_rng(0).integers(1, 3, len(y))
    model = SharedRidge(task=3, cluster=4)
    weighted = model.fit(X, y, sample_weight=repeats).coef_table(cluster=4)
    repeated = model.fit(X.repeat(repeats, axis=0), y.repeat(repeats)).coef_table()
    pd.testing.assert_frame_equal(weighted, repeated, rtol=1e-6)


def test_partitions_give_the_same_clustered_errors(shocked):
    dd = pytest.importorskip("dask.dataframe")
    frame = shocked[0].assign(half=shocked[0]["task"] // 6)
    model = SharedRidge(task="task", share_within="half", cluster="week")
    expected = model.fit(frame, "y").coef_table()
    found = model.fit(dd.from_pandas(frame, npartitions=3), "y").coef_table()
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)


def test_after_partial_fit_clustering_needs_the_rows(shocked):
    frame, model = shocked
    streamed = SharedRidge(task="task", cluster="week").partial_fit(frame, "y")
    with pytest.raises(TandemfitError, match="cluster=False gives"):
        streamed.coef_table()
    pd.testing.assert_frame_equal(streamed.coef_table(X=frame), model.coef_table(), rtol=1e-5)


def test_many_clusters_are_merged_with_their_neighbours(monkeypatch):
    frame, _ = panel(0, n_tasks=6, n_weeks=80, **SHOCKS)
    model = SharedRidge(task="task", cluster="week")
    expected = model.fit(frame.assign(week=frame["week"] // 2), "y").coef_table()
    monkeypatch.setattr("tandemfit._uncertainty.jackknife._MOST_CLUSTERS", 40)
    pd.testing.assert_frame_equal(model.fit(frame, "y").coef_table(), expected)


@pytest.mark.parametrize("target", ["0 * x0 + 3", "2 * x0"])
def test_a_target_without_noise_has_errors_of_nothing(shocked, target):
    model = TandemRegressor(task="task", curves=False, time="week").fit(
        shocked[0].eval(f"y = {target}"), "y"
    )
    assert (model.coef_table(cluster="week")["std_error"] < 1e-4).all()


def test_few_clusters_are_doubted_and_one_is_refused(shocked):
    frame, model = shocked[0], SharedRidge(task="task", cluster="week")
    with pytest.warns(TandemfitWarning, match="only 3 clusters"):
        model.fit(frame.assign(week=frame["week"] % 3), "y").coef_table()
    with pytest.raises(TandemfitError, match="cluster needs several labels"):
        model.fit(frame.assign(week=0), "y")


def test_adapted_tasks_borrow_the_others_inflation(shocked):
    frame, model = shocked
    grown = model.adapt(frame[frame["task"] == 3].assign(task=-1).drop(columns="week"))
    with pytest.warns(TandemfitWarning, match="1 task that adapt fitted"):
        errors = grown.coef_table()["std_error"].to_numpy()
    np.testing.assert_allclose(errors[4:], model.coef_table()["std_error"])
    np.testing.assert_allclose(errors[:4], errors[16:20], rtol=0.35)


def test_errors_follow_the_units_and_targets_get_a_column(shocked):
    frame, model = shocked
    scaled = frame.assign(x0=frame["x0"] * 1e6, cents=100 * frame["y"])
    table = SharedRidge(task="task", cluster="week").fit(scaled, ["y", "cents"]).coef_table()
    assert list(table) == ["task", "target", *COLUMNS]
    own, cents = (table[table["target"] == name]["std_error"].to_numpy() for name in ("y", "cents"))
    np.testing.assert_allclose(cents, 100 * own, rtol=1e-6)
    unit = np.tile([1, 1e6, 1, 1], 12)
    np.testing.assert_allclose(own * unit, model.coef_table()["std_error"], rtol=0.02)


def test_collinear_and_constant_features_are_marked(shocked):
    frame = shocked[0].drop(columns="week").eval("total = x0 + x1").assign(one=1)
    model = TandemRegressor(task="task", curves=False).fit(frame, "y")
    with pytest.warns(TandemfitWarning, match="'x0', 'x1', 'total' and 'one'"):
        table = model.coef_table()
    assert set(table["feature"][table["unidentified"]]) == {"x0", "x1", "total", "one"}
    assert set(table["feature"][table["std_error"].isna()]) == {"one"}


@pytest.mark.parametrize("kind", MODELS.values())
@pytest.mark.parametrize(
    ("n_tasks", "n_weeks", "d"), [(1, 30, 2), (30, 2, 3), (3, 4, 40)], ids=["one", "short", "wide"]
)
def test_awkward_shapes_give_finite_bounds(kind, n_tasks, n_weeks, d):
    frame, _ = panel(0, n_tasks, n_weeks, d)
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        table = kind(task="task", cluster="week", fit_intercept=d != 3).fit(frame, "y").coef_table()
    assert len(table) == n_tasks * (d + (d != 3))
    assert np.isfinite(table[["std_error", "lower", "upper"]]).all(axis=None)
    assert (table["std_error"] > 0).all()


def test_short_tasks_need_no_square_matrix_each():
    n_tasks, d = 600, 120
    frame, _ = panel(0, n_tasks, n_weeks=2, d=d)
    model = SharedRidge(task="task", alpha_task=9, alpha_intercept=1).fit(frame, "y")
    tracemalloc.start()
    model.coef_table()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 8 * n_tasks * d**2


def test_the_spread_matches_lme4_on_the_sleep_study(data_dir):
    frame = pd.read_csv(data_dir / "sleepstudy.csv", usecols=["Reaction", "Days", "Subject"])
    model = tandemfit.CovarianceRidge(task="Subject", structure="full").fit(frame, "Reaction")
    first = model.coef_table()[:2]
    np.testing.assert_allclose(first["population"], [251.405, 10.467], rtol=1e-4)
    np.testing.assert_allclose(first["between_task_sd"], [24.74, 5.92], rtol=0.08)


def test_the_command_clusters_from_the_file_or_from_the_data(shocked, cli, tmp_path, monkeypatch):
    frame, model = shocked
    monkeypatch.chdir(tmp_path)
    frame.to_csv("sales.csv", index=False)
    fit = "fit", "sales.csv", "--task", "task", "--target", "y", "--model", "ridge"
    cli(*fit, "--cluster", "week", "-o", "clustered.npz")
    cli(*fit, "--drop", "week", "--keep-data", "-o", "plain.npz")

    def check(expected, *arguments):
        table = pd.read_csv(io.StringIO(cli("coef", *arguments).stdout), keep_default_na=False)
        pd.testing.assert_frame_equal(table, expected.reset_index(drop=True), rtol=1e-6)

    table = model.coef_table()
    check(table, "clustered.npz")
    check(table, "plain.npz", "sales.csv", "--cluster", "Week")
    check(model.coef_table(80, cluster=False), "clustered.npz", "--no-cluster", "--level", "80%")
    check(table[table["feature"] != "(intercept)"], "clustered.npz", "--features", "x*")
    assert list(json.loads(cli("coef", "plain.npz", "--json").stdout)[0]) == ["task", *COLUMNS]
    for arguments, message in (
        (["--cluster", "week"], "they need the training rows"),
        (["--level", "0.95"], "A level is a percentage"),
        (["--features", "price"], "no feature 'price'"),
        (["sales.csv"], "To write a file, use -o"),
        (["-o", "plain.npz"], "would destroy"),
    ):
        assert message in cli("coef", "plain.npz", *arguments, status=2).stderr


@pytest.fixture(scope="module")
def confounded():
    """Within a task the slope is -1; tasks with more x have far higher levels."""
    rng = np.random.default_rng(0)
    task = np.arange(240) // 6
    level, size = rng.normal(size=(2, 40))[:, task]
    x, kind = level + 0.5 * rng.normal(size=240), rng.choice(list("abc"), 240)
    y = 3 * level - x + (kind == "b") + 0.3 * rng.normal(size=240)
    return pd.DataFrame({"task": task, "x": x, "size": size, "kind": kind, "y": y})


def test_the_table_says_how_to_read_each_coefficient(confounded):
    model = SharedRidge(task="task").fit(confounded, "y")
    with pytest.warns(TandemfitWarning) as notices:
        table = model.coef_table().query("task == 0").set_index("feature")
    constant, opposed = (str(notice.message) for notice in notices)
    assert constant.startswith("Constant within tasks: 'size'.")
    assert table.index[table["constant_within_tasks"]].tolist() == ["size"]
    assert not table["unidentified"].any()
    assert table["note"]["kind=b"] == "compared with kind=c"

    rows = pd.get_dummies(confounded, drop_first=True, dtype=float)
    means = rows.groupby("task").mean()
    within, between = (
        np.linalg.lstsq(own.drop(columns="y"), own["y"])[0][0]
        for own in (rows.set_index("task") - means.loc[rows["task"]], means - means.mean())
    )
    assert f"its slope is {within:.3g} within tasks but {between:.3g} between them" in opposed
    assert table["note"]["x"] in opposed


def test_slopes_that_agree_raise_no_alarm():
    for seed in range(5):
        frame, _ = panel(seed, n_tasks=40, n_weeks=8, d=12)
        table = SharedRidge(task="task").fit(frame.drop(columns="week"), "y").coef_table()
        assert (table["note"] == "").all()


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_free_intercepts_have_the_errors_and_spread_of_fixed_effects(confounded):
    free = {"alpha_task": np.inf, "alpha_shared": 0, "alpha_intercept": 0}
    rows = confounded[["task", "x", "y"]]
    model = SharedRidge(task="task", **free).fit(rows, "y")
    table = model.coef_table(cluster="task", X=rows)
    x, y = (rows[name] - rows.groupby("task")[name].transform("mean") for name in "xy")
    xy, xx = ((x * other).groupby(rows["task"]).sum() for other in (y, x))
    slope = xy.sum() / xx.sum()
    sandwich = np.linalg.norm(xy - slope * xx) / xx.sum()
    jackknife = np.linalg.norm((xy.sum() - xy) / (xx.sum() - xx) - slope) * (39 / 40) ** 0.5
    floor = model.coef_table()["std_error"][1]
    assert sandwich < table["std_error"][1] == pytest.approx(max(jackknife, floor), rel=0.01)
    assert table["between_task_sd"][0] == pytest.approx(model.intercept_.std(ddof=1), rel=0.01)
    lower, upper = model.predict_interval(rows.assign(task=-1), level=90)
    assert 0.8 < np.mean((lower < rows["y"]) & (rows["y"] < upper)) < 0.99

    table = SharedRidge(task="task", **free).fit(confounded, "y").coef_table()
    assert set(table["feature"][table["unidentified"]]) == {"size"}
