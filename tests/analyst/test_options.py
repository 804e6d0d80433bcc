"""share_within, log, time, cv, categorical and safe scoring: in Python, saved, and as commands."""

import io
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

import tandemfit
from benchmarks.analyst import MODELS
from tandemfit import SharedRidge, TandemfitError, TandemfitWarning, TandemRegressor

SLOPES = {"basic": -3.0, "fresh": 0.0, "premium": 2.0}
TASK = ["store", "brand"]


def sales(seed=0, slopes=SLOPES, n_stores=12, n_weeks=12):
    rng = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product([range(n_stores), slopes, range(n_weeks)])
    frame = index.to_frame(index=False, name=[*TASK, "week"])
    frame["x"], frame["z"] = rng.normal(size=(2, len(frame)))
    own = 0.1 * rng.normal(size=n_stores * len(slopes)).repeat(n_weeks)
    slope = frame["brand"].map(slopes) + own
    return frame.assign(y=slope * frame["x"] + frame["z"] + rng.normal(size=len(frame)))


def houses(seed=0, n=1500):
    """Prices with errors in proportion. Areas differ by town, and `style` is a code."""
    rng = np.random.default_rng(seed)
    town, style = rng.integers(10, size=n), rng.integers(3, size=n)
    area = np.exp(4 + 0.2 * town + 0.15 * rng.normal(size=n))
    price = 1000 * area**1.2 * np.exp(0.4 * (style == 1) + 0.3 * rng.normal(size=n))
    return pd.DataFrame({"town": town, "area": area, "style": style, "price": price})


def valuer(kind=SharedRidge, **arguments):
    settings = {"log": ["price", "are*"], "categorical": "style", "missing": "impute"}
    return kind(task="town", **settings | arguments).fit(houses(), "price")


@pytest.fixture(scope="module")
def valued():
    return valuer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(result):
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.mark.parametrize("kind", MODELS.values())
def test_a_new_store_falls_back_to_its_brand(kind, tmp_path):
    frame = sales().drop(columns="week")
    model = kind(task=TASK, share_within="brand", unseen="ignore").fit(frame, "y")
    model.save(tmp_path / "model.npz")
    model = tandemfit.load(tmp_path / "model.npz")
    new = pd.DataFrame({"store": 99, "brand": list(SLOPES), "x": 1.0, "z": 0.0})
    np.testing.assert_allclose(model.predict(new), list(SLOPES.values()), atol=0.4)
    table = model.coef_table().query("feature == 'x'")
    np.testing.assert_allclose(table["population"], table["brand"].map(SLOPES), atol=0.3)
    assert table["task"].tolist() == list(zip(table["store"], table["brand"], strict=True))

    lower, upper = model.predict_interval(pd.concat([new[:1], new[:1].assign(brand="other")]))
    assert (upper - lower)[1] > 1.5 * (upper - lower)[0]


def test_a_group_is_fitted_as_if_alone_and_adapts_alone():
    frame = sales()
    model = SharedRidge(task=TASK, share_within="brand", cluster="week").fit(frame, "y")
    alone = SharedRidge(task=TASK, cluster="week").fit(frame.query("brand == 'fresh'"), "y")
    table = model.coef_table().query("brand == 'fresh'").reset_index(drop=True)
    pd.testing.assert_frame_equal(table, alone.coef_table(), rtol=1e-6)

    grown = model.adapt(frame.query("brand == 'basic' and store == 0")[:2].assign(store=-1))
    assert grown.coef_[0, 0] == pytest.approx(-3, abs=0.6)
    np.testing.assert_array_equal(grown.coef_[1:], model.coef_)


def test_a_group_of_one_row_borrows_its_error_unless_all_are_so():
    frame = pd.concat([sales(), sales()[:1].assign(brand="trial")])
    model = SharedRidge(task=TASK, share_within="brand").fit(frame, "y")
    assert model.risk_.test.min() > 0
    with pytest.warns(TandemfitWarning, match="one row each"):
        model.fit(frame.groupby("brand").head(1), "y")


def test_the_group_need_not_be_a_task_column():
    frame = sales().drop(columns="week")
    frame["store"] = frame["brand"] + frame["store"].astype(str)
    table = SharedRidge(task="store", share_within="brand").fit(frame, "y").coef_table()
    assert (table["task"].str.rstrip("0123456789") == table["brand"]).all()


def test_share_within_is_suggested_only_when_a_column_explains_the_slopes():
    model = TandemRegressor(task=TASK)
    with pytest.warns(TandemfitWarning, match=r"'brand' explains \d+%.*share_within='brand'"):
        model.fit(sales().drop(columns="week"), "y")
    alike = sales(slopes=dict.fromkeys(SLOPES, 1.0)).drop(columns="week")
    apart = np.random.default_rng(1).normal(size=36).repeat(12)
    with warnings.catch_warnings(action="error"):
        model.fit(alike, "y")
        model.fit(alike.assign(y=alike["y"] + 3 * alike["store"]), "y")
        model.fit(alike.assign(y=alike["y"] + apart * alike["x"]), "y")


def test_log_is_the_fit_on_logarithms_undone(valued):
    def logs(frame):
        return frame.assign(area=np.log(frame["area"]), price=np.log(frame["price"]))

    by_hand, new = (
        SharedRidge(task="town", categorical="style").fit(logs(houses()), "price"),
        houses(1),
    )
    np.testing.assert_allclose(np.log(valued.predict(new)), by_hand.predict(logs(new)))
    np.testing.assert_allclose(
        np.log(valued.predict_interval(new)), by_hand.predict_interval(logs(new))
    )
    np.testing.assert_allclose(valued.coef_[:, 0], 1.2, atol=0.15)


def test_log_intervals_cover_every_fifth_and_the_mean_is_unbiased():
    new, model = houses(1, 20_000), valuer(TandemRegressor, out_of_range="ignore")
    fifths = model.evaluate(new).to_dict()["by_target"][0]["coverage_by_fifth"]
    assert 0.85 < min(fifths) <= max(fifths) < 0.95
    ratio = new["price"] / model.predict(new)
    assert ratio.median() == pytest.approx(1, abs=0.02)
    assert ratio.mean() > 1.025
    ratio = new["price"] / model.set_params(log_output="mean").predict(new)
    assert ratio.mean() == pytest.approx(1, abs=0.02)


def test_gamma_is_suggested_for_a_skewed_target_and_log_names_a_bad_row(valued):
    frame = houses()
    with pytest.warns(TandemfitWarning, match="'price' is positive.*family='gamma'"):
        SharedRidge(task="town").fit(frame, "price")
    frame.loc[7, "area"] = 0
    for use in valued.predict, lambda rows: SharedRidge(log="area").fit(rows, "price"):
        with pytest.raises(TandemfitError, match="'area' holds 0 in row 7"):
            use(frame)
    with pytest.raises(TandemfitError, match="'cost\\*', which matches no numeric"):
        SharedRidge(log="cost*").fit(frame, "price")


@pytest.mark.parametrize("kind", [TandemRegressor, SharedRidge])
def test_blocks_of_time_see_the_drift_that_random_folds_miss(kind):
    frame = sales(slopes={"basic": 1.0}, n_stores=10, n_weeks=50).drop(columns="brand")
    frame["y"] += 0.1 * (frame["week"] - 25) * frame["x"]
    random = kind(task="store").fit(frame.drop(columns="week"), "y").summary().to_dict()
    model = kind(task="store", time="week").fit(frame, "y")
    blocks = model.summary().to_dict()
    assert blocks["error"] > 1.15 * random["error"]
    assert "same tasks and period" in random["about"]
    assert "period of 'week' that the model has not seen" in str(model.summary())
    assert model.coef_names_ == ["x", "z"]
    assert len(model.predict(frame.drop(columns="week"))) == len(frame)


def test_a_column_an_array_and_a_splitter_give_the_same_folds():
    frame = sales(slopes={"basic": 1.0}, n_stores=4).drop(columns=["brand", "week"])
    frame["y"] += 3 * frame["store"]

    def error(cv, rows=frame):
        return SharedRidge(task="store", cv=cv).fit(rows, "y").summary().to_dict()["error"]

    new_stores = error("fold", frame.assign(fold=frame["store"]))
    assert error(frame["store"].to_numpy()) == pytest.approx(new_stores)
    assert error(GroupKFold(4)) == pytest.approx(new_stores)
    assert new_stores > 5 * error(4)


def test_integer_codes_become_categories(valued):
    assert valued.coef_names_ == ["area", "style=0", "style=1", "style=2"]
    _, first, second, third = valued.shared_coef_
    np.testing.assert_allclose([second - first, second - third], 0.4, atol=0.06)


def test_out_of_range_warns_clips_or_refuses():
    new, model = houses(1, 3).assign(area=[100, 1e-3, 100]), valuer()
    with pytest.warns(TandemfitWarning, match=r"'area' is 0\.001 in row 1.*training range"):
        table = model.predict_table(new)
    assert table["out_of_range"].tolist() == [False, True, False]
    assert table["prediction"][1] < 10
    clipped = model.set_params(out_of_range="clip").predict_table(new)
    at_the_edge = model.predict(new.assign(area=[100, houses()["area"].min(), 100]))
    np.testing.assert_allclose(clipped["prediction"], at_the_edge)
    assert clipped["out_of_range"].tolist() == [False, True, False]
    with pytest.raises(TandemfitError, match=r"'area' is 0\.001 in row 1"):
        model.set_params(out_of_range="error").predict(new)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize("hole", ["area", "style"])
def test_imputing_uses_the_tasks_mean_and_widens_the_interval(valued, hole):
    new = houses(1, 5000)
    whole, holed = (valued.predict_table(f, 90) for f in (new, new.assign(**{hole: np.nan})))
    assert holed["imputed"].all()
    assert not whole["imputed"].any()
    assert np.log(holed["prediction"] / whole["prediction"]).std() < 0.22
    widths = [np.log(t["prediction-hi-90"] / t["prediction-lo-90"]) for t in (whole, holed)]
    assert (widths[1] / widths[0]).mean() > 1.1
    covered = new["price"].between(holed["prediction-lo-90"], holed["prediction-hi-90"])
    assert covered.mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_the_commands_keep_every_option_in_the_file(cli, folder):
    houses().to_csv("houses.csv", index=False)
    new = houses(1, 4).assign(town=[1, 77, 1, 1], area=[70, 70, np.nan, 1e6])
    new.to_csv("new.csv", index=False)
    cli(
        *("fit", "houses.csv", "--task", "town", "--target", "price", "--model", "ridge"),
        *("--log", "price,are*", "--log-output", "mean", "--categorical", "style"),
        *("--out-of-range", "clip", "--cv", "3", "-o", "model.npz"),
    )
    expected = valuer(log_output="mean", out_of_range="clip", cv=3).predict_table(new, 90)
    table = read(cli("predict", "model.npz", "new.csv", "--level", "90"))
    pd.testing.assert_frame_equal(table[expected.columns], expected, rtol=1e-6)
    flags = table[["unseen_task", "imputed", "out_of_range"]]
    np.testing.assert_array_equal(flags, np.eye(4, dtype=bool)[:, 1:])
    refusal = cli("predict", "model.npz", "new.csv", "--out-of-range", "error", status=2).stderr
    assert "new.csv, row 5" in refusal

    facts = json.loads(cli("inspect", "model.npz", "--json").stdout)
    roles = {column["column"]: column["role"] for column in facts["columns"]}
    assert roles == {"town": "task", "area": "number", "style": "category", "price": "target"}
    assert facts["arguments"]["out_of_range"] == "clip"
    assert facts["choices"]["alpha_task"] != "auto"


def test_the_commands_share_within_and_fold_by_time(cli, folder):
    sales().to_csv("sales.csv", index=False)
    fit = "fit", "sales.csv", "--task", "store,brand", "--target", "y", "--model", "ridge"
    assert "--share-within" in cli(*fit, "--time", "week").stderr
    result = cli(*fit, "--time", "week", "--share-within", "brand", "-o", "model.npz")
    assert "period of 'week'" in result.stdout
    assert not result.stderr
    table = read(cli("coef", "model.npz", "--features", "x", "--cluster", "week"))
    np.testing.assert_allclose(table["estimate"], table["brand"].map(SLOPES), atol=0.7)
    assert "'week' is not a feature" in cli(*fit, "--time", "week", "--features", "week,z").stderr
    assert "value of 'week'" in cli(*fit, "--cv", "week", "--share-within", "brand").stdout
