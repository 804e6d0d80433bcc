"""Random intercepts and curves, as users meet them."""

import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import tandemfit
from tandemfit import SharedRidge, TandemfitError, TandemfitWarning, TandemRegressor, plot
from tandemfit._models.fitting.terms import design as term_design
from tandemfit.report import write_report

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
NOISE = 0.25


def table(n, seed=0, bent=True):
    """Ratings of 20 shops by 60 customers. The effects are the same for every seed."""
    fixed, rng = np.random.default_rng(99), np.random.default_rng(seed)
    shop, customer = rng.integers(0, 20, n), rng.integers(0, 60, n)
    a, b, c = rng.uniform(-2, 2, (3, n))
    effects = fixed.normal(size=60)
    y = 10 + fixed.normal(size=20)[shop] + effects[customer] + 2 * c + 0.5 * rng.normal(size=n)
    y += 2 * np.sin(2 * a) + a * b if bent else a
    columns = {"shop": shop, "customer": [f"c{i:02}" for i in customer], "a": a, "b": b, "c": c}
    return pd.DataFrame(columns | {"y": y}), effects


def model(kind=TandemRegressor, **arguments):
    return kind(**{"task": "shop", "random_intercepts": "customer", "curves": True} | arguments)


def error(fitted, rows):
    return np.mean(np.square(fitted.predict(rows) - rows["y"]))


@pytest.fixture(scope="module")
def fitted():
    return model().fit(table(1500)[0], "y")


@pytest.fixture(scope="module")
def stepped():
    """A pattern with edges, which only trees follow."""
    rows = table(1200, bent=False)[0]
    rows["y"] += 6 * ((rows["a"] > 0.7) & (rows["b"] > -0.5))
    result = model().fit(rows, "y")
    assert result._fitted.terms.curves[0].trees[0].share > 0.1
    return result, rows


def test_the_terms_are_found_and_the_errors_are_honest(fitted):
    new, effects = table(4000, seed=1)
    assert error(fitted, new) < 1.2 * NOISE
    assert fitted.summary().to_dict()["error"] == pytest.approx(error(fitted, new), rel=0.12)
    assert fitted.evaluate(new).to_dict()["coverage"] == pytest.approx(0.9, abs=0.025)
    assert fitted.coef_[:, 2] == pytest.approx(2, abs=0.1)
    levels = fitted.level_effects()
    assert list(levels) == ["column", "level", "estimate", "std_error", "rows"]
    assert np.corrcoef(levels["estimate"], effects)[0, 1] > 0.98
    assert fitted.level_var_["customer"] == pytest.approx(effects.var(ddof=1), rel=0.1)
    assert "random intercepts: 'customer'" in str(fitted.summary())


def test_an_unseen_level_adds_zero_and_widens_the_interval(fitted):
    known = table(50, seed=2)[0]
    unseen = known.assign(customer="new")
    with pytest.warns(TandemfitWarning, match="levels that the model has not seen"):
        assert not fitted.explain(unseen)["customer"].any()
    widths = [np.subtract(*fitted.predict_interval(rows)) for rows in (known, unseen)]
    expected = np.sqrt(1 + fitted.level_var_["customer"] / NOISE)
    assert np.mean(widths[1] / widths[0]) == pytest.approx(expected, rel=0.15)


def test_explanations_sum_to_predictions_and_show_each_curve(fitted, stepped, tmp_path):
    rows = table(300, seed=3)[0]
    rows.loc[:5, "shop"] = 99
    parts = fitted.explain(rows)
    assert list(parts) == ["intercept", "shop", "customer", "a", "b", "c", "interactions"]
    np.testing.assert_allclose(parts.sum(axis=1), fitted.predict(rows))
    assert np.std(parts["a"] - 2 * np.sin(2 * rows["a"])) < 0.15
    assert np.std(parts["interactions"] - rows["a"] * rows["b"]) < 0.25
    assert abs(parts["interactions"].mean()) < 0.25
    np.testing.assert_allclose(stepped[0].explain(rows).sum(axis=1), stepped[0].predict(rows))
    axes = plot.curves(fitted)
    x, drawn = axes[0].lines[0].get_data()
    assert [ax.get_xlabel() for ax in axes] == ["a", "b", "c"]
    assert np.std(drawn - 2 * np.sin(2 * x)) < 0.15
    write_report(fitted, tmp_path / "report.html", data=rows)
    page = (tmp_path / "report.html").read_text()
    assert "How each feature acts" in page and "c59" in page


def test_curves_and_trees_stay_bounded_beyond_the_range(stepped):
    fitted, rows = stepped
    far = rows[:40].assign(a=1e6 * rows["a"], b=-1e6 * rows["b"], c=1e6 * rows["c"])
    lines = fitted.intercept_[far["shop"]] + (fitted.coef_[far["shop"]] * far[["a", "b", "c"]]).sum(
        axis=1
    )
    assert np.abs(fitted.predict(far) - lines).max() < np.ptp(rows["y"])


def test_training_errors_come_from_the_trees_that_are_stored(stepped):
    fitted, rows = stepped
    by_task = np.square(fitted.predict(rows) - rows["y"]).groupby(rows["shop"]).mean()
    np.testing.assert_allclose(fitted.risk_.train, by_task, rtol=1e-6)


def test_a_saved_model_predicts_alike(stepped, tmp_path):
    fitted, rows = stepped
    fitted.save(tmp_path / "model.npz")
    for copy in tandemfit.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted)):
        pd.testing.assert_frame_equal(copy.predict_table(rows, 90), fitted.predict_table(rows, 90))
        pd.testing.assert_frame_equal(copy.explain(rows), fitted.explain(rows))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    code = "from tandemfit._cli import main; main()"
    command = [sys.executable, "-c", code, "predict", "model.npz", "rows.csv", "-o", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "out.csv")["prediction"], fitted.predict(rows)
    )


def test_pure_noise_is_not_flattered():
    rows = table(300)[0]
    ratios = []
    for seed in range(3):
        rows["y"] = np.random.default_rng(seed).normal(size=len(rows))
        ratios.append(model().fit(rows, "y").summary().to_dict()["error"] / rows["y"].var())
    assert 0.97 < np.mean(ratios) < 1.06


def test_only_the_named_features_bend():
    fitted = model(curves=["a"]).fit(table(600)[0], "y")
    row = table(1)[0]
    for name, bends in ("a", True), ("b", False), ("c", False):
        low, middle, high = (fitted.predict(row.assign(**{name: v}))[0] for v in (-1, 0.3, 1.6))
        assert (abs(low + high - 2 * middle) > 1e-9) == bends


def test_adapt_adds_tasks_and_levels_and_moves_nothing_else():
    rows, new = table(1500)[0], table(2000, seed=1)[0]
    late = (rows["shop"] >= 17, new["shop"] >= 17)
    rows = rows[late[0] | (rows["customer"] > "c04")]
    before = model().fit(rows[~late[0][rows.index]], "y")
    after = before.adapt(rows[late[0][rows.index]], "y")
    old = new[~late[1] & (new["customer"] > "c04")]
    pd.testing.assert_frame_equal(after.predict_table(old, 90), before.predict_table(old, 90))
    assert error(after, new[late[1]]) < 1.6 * NOISE < error(before, new[late[1]])
    assert len(after.level_effects()) == 60 > len(before.level_effects())
    again = after.adapt(new[:500], "y", existing="update")
    assert error(again, new[500:]) < 1.02 * error(after, new[500:])


def test_share_within_gives_each_group_its_curves_and_each_level_one_intercept():
    def rows(seed):
        found = table(1500, seed, bent=False)[0]
        return found.assign(
            chain=found["shop"] % 2, y=found["y"] + (found["shop"] % 2 - 0.5) * 3 * found["b"] ** 2
        )

    fitted = model(share_within="chain").fit(rows(0), "y")
    assert error(fitted, rows(1)) < 1.3 * NOISE
    assert fitted.level_effects()["rows"].sum() == 1500
    strange = rows(1)[:9].assign(shop=77, chain=[0, 1, 2] * 3)
    np.testing.assert_allclose(fitted.explain(strange).sum(axis=1), fitted.predict(strange))
    assert np.isfinite(fitted.predict_interval(strange)).all()
    assert len(plot.curves(fitted, "b").get_legend().texts) == 2


def test_logs_time_weights_and_several_targets():
    rows, new = table(700)[0], table(500, seed=1)[0]
    rows = rows.assign(z=np.exp(-rows["y"] / 4), week=np.arange(700) // 35)
    fitted = model(SharedRidge, log="z", time="week").fit(rows, ["y", "z"], 1 + rows["shop"] % 2)
    predicted, parts = fitted.predict(new), fitted.explain(new)
    assert np.mean(np.square(predicted[:, 0] - new["y"])) < 1.7 * NOISE
    np.testing.assert_allclose(np.exp(parts["z"].sum(axis=1)), predicted[:, 1])
    assert np.abs(4 * np.log(predicted[:, 1]) + predicted[:, 0]).mean() < 0.1
    assert set(fitted.level_effects()["target"]) == {"y", "z"}
    assert np.isfinite(fitted.coef_table(cluster="week")["std_error"]).all()


def test_copies_that_agree_exactly_do_not_hide_the_noise():
    rng = np.random.default_rng(0)
    task, x = rng.integers(12, size=900), rng.normal(size=(900, 4))
    y = rng.normal(size=12)[task] + np.sin(2 * x[:, 0] + task / 4) + 0.4 * rng.normal(size=900)
    X, found = np.column_stack([task, x]), []
    for weight in 1, 3:
        model = TandemRegressor(task=0, out_of_range="ignore").fit(X[:400], y[:400], weight)
        width = np.ptp(model.predict_interval(X[400:]), axis=0)
        found.append([np.mean((model.predict(X[400:]) - y[400:]) ** 2), width.mean()])
    np.testing.assert_allclose(*found, rtol=0.15)


def test_copies_of_a_count_do_not_draw_the_curves_through_it():
    rng = np.random.default_rng(0)
    task, x = rng.integers(12, size=2400), rng.normal(size=(2400, 4))
    X, y = np.column_stack([task, x]), rng.poisson(np.exp(np.sin(2 * x[:, 0] + task / 4)))
    model = TandemRegressor(task=0, family="poisson", out_of_range="ignore")
    found = model.fit(X[:400], y[:400], 3).evaluate(X[400:], y[400:]).to_dict()
    assert found["expected_error"] == pytest.approx(found["error"], rel=0.2)


def test_a_weight_is_a_repeat_and_order_and_units_do_not_matter():
    rows = table(300, bent=False)[0]
    weight, kind = 1 + np.arange(300) % 3, model(curves=False)
    expected = kind.fit(rows, "y", weight).predict(rows)
    repeated = rows.loc[rows.index.repeat(weight)][::-1]
    found = kind.fit(repeated.assign(a=1e6 + repeated["a"], y=1e-3 * repeated["y"]), "y")
    np.testing.assert_allclose(
        1e3 * found.predict(rows.assign(a=1e6 + rows["a"])), expected, atol=0.03
    )


def test_gross_errors_spoil_no_term():
    rows, new = table(1000)[0], table(1000, seed=1)[0]
    rows.loc[:4, "y"] = [1e6, -999, 999, 5e3, 1e4]
    assert error(model().fit(rows, "y"), new) < 1.4 * NOISE


@pytest.mark.parametrize("curves", [False, True])
def test_rows_beyond_the_sample_count_in_a_bounded_number_of_passes(curves, monkeypatch):
    dask = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    rows, new = table(6000, bent=curves)[0], table(2000, seed=1, bent=curves)[0]
    monkeypatch.setattr(term_design, "SAMPLE_CELLS", 2 * 400 * (411 if curves else 100))
    passes = []

    def count(part):
        passes.append(len(part))
        return part

    frame = dask.from_pandas(rows, npartitions=3).map_partitions(count, meta=rows[:0])
    fitted = model(curves=curves).fit(frame, "y")
    assert sum(passes) <= 12 * len(rows)
    assert fitted.level_effects()["rows"].sum() == len(rows)
    assert error(fitted, new) < 1.2 * NOISE
    assert fitted.evaluate(new).to_dict()["coverage"] == pytest.approx(0.9, abs=0.06)


def test_many_features_and_short_tasks_get_no_slopes():
    rng = np.random.default_rng(0)
    x, task, level = (
        rng.normal(size=(1600, 70)),
        rng.integers(0, 400, 1600),
        rng.integers(0, 9, 1600),
    )
    y = x[:, 0] + rng.normal(size=400)[task] + level / 3 + 0.5 * rng.normal(size=1600)
    X = np.column_stack([task, level, x])
    fitted = TandemRegressor(task=0, random_intercepts=1, curves=False).fit(X[:1200], y[:1200])
    assert (fitted.coef_ == fitted.coef_[0]).all()
    found = fitted.evaluate(X[1200:], y[1200:]).to_dict()
    assert found["coverage"] == pytest.approx(0.9, abs=0.05)
    assert np.mean(np.square(fitted.predict(X[1200:]) - y[1200:])) < 0.5


@pytest.mark.parametrize("n", [1, 2, 7])
def test_tiny_and_constant_tables_give_finite_results(n):
    rows = table(n)[0]
    for own in rows, rows.assign(y=3.0, a=1.0):
        fitted = model().fit(own, "y")
        assert np.isfinite([fitted.predict(rows), *fitted.predict_interval(rows)]).all()


def test_plain_curvature_is_pointed_out_and_straight_data_is_not():
    with pytest.warns(TandemfitWarning, match="interaction of 'a' and 'b'.*--curves"):
        model(curves=False).fit(table(500)[0], "y")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(curves=False).fit(table(500, bent=False)[0], "y")


def test_what_cannot_work_is_refused_or_pointed_to_random_intercepts():
    rows = table(40)[0]
    for arguments, message in [
        ({"random_intercepts": "shop"}, "each task has its own intercept"),
        ({"curves": ["customer"]}, "only features have curves"),
        ({"random_intercepts": "y"}, "cannot be the target"),
    ]:
        with pytest.raises(TandemfitError, match=message):
            model(**arguments).fit(rows, "y")
    with pytest.raises(TandemfitError, match="pass over the rows again"):
        model().partial_fit(rows, "y")
    with pytest.raises(TandemfitError, match="missing='impute'"):
        model(missing="error").fit(rows.assign(customer=[None, *rows["customer"][1:]]), "y")
    with pytest.warns(TandemfitWarning, match=r"random_intercepts=\['customer'\]"):
        plain = SharedRidge(task=["shop", "customer"]).fit(rows, "y")
    with pytest.raises(TandemfitError, match="no random_intercepts"):
        plain.level_effects()
    with pytest.raises(TandemfitError, match="curves=True"):
        plot.curves(plain)
    np.testing.assert_allclose(plain.explain(rows).sum(axis=1), plain.predict(rows))


def test_a_level_far_from_the_rest_is_no_gross_error():
    rows = table(1000, bent=False)[0]
    rows.loc[rows["customer"] == "c07", "y"] += 60
    fitted = model(curves=False).fit(rows, "y")
    assert error(fitted, rows[rows["customer"] == "c07"]) < 2 * NOISE


def test_one_fold_of_many_rows_still_gives_every_task_its_error():
    rows, new = table(30_000, bent=False)[0], table(20_000, seed=1, bent=False)[0]
    for own in rows, new:
        own["y"] += (own["shop"] == 3) * np.random.default_rng(len(own)).normal(size=len(own))
    fitted = model(curves=False).fit(rows, "y")
    actual = np.square(fitted.predict(new) - new["y"]).groupby(new["shop"]).mean()
    np.testing.assert_allclose(fitted.risk_.test, actual, rtol=0.2)
    assert fitted.evaluate(new).to_dict()["coverage"] == pytest.approx(0.9, abs=0.015)


def test_a_feature_of_the_levels_has_the_error_of_so_few_values():
    rows, effects = table(1500, bent=False)
    age = np.random.default_rng(5).normal(size=60)
    rows["age"] = age[rows["customer"].str[1:].astype(int)]
    found = model(SharedRidge, curves=False, alpha_task=np.inf).fit(rows, "y").coef_table()
    expected = effects.std() / age.std() / np.sqrt(60)
    assert found.query("feature == 'age'")["std_error"].iloc[0] == pytest.approx(expected, rel=0.2)


def test_the_commands_fit_list_and_explain(cli, tmp_path):
    rows, path = tmp_path / "rows.csv", tmp_path / "model.npz"
    table(200)[0].to_csv(rows, index=False)
    flags = "--task", "shop", "--target", "y", "--random-intercepts", "customer", "--curves", "a"
    cli("fit", rows, *flags, "-o", path)
    assert tandemfit.load(path).curves == ["a"]
    assert cli("coef", path, "--levels").stdout.startswith("column,level,estimate,std_error,rows")
    found = pd.read_csv(io.StringIO(cli("predict", path, rows, "--explain").stdout))
    np.testing.assert_allclose(found.filter(like="part-").sum(axis=1), found["prediction"])


def test_a_missing_value_on_a_curve_widens_the_interval():
    rows, new = table(600)[0], table(600, seed=1)[0]
    fitted = model(missing="impute").fit(rows.assign(y=rows["y"] - rows["a"] * rows["b"]), "y")
    new = new.assign(y=new["y"] - new["a"] * new["b"], a=np.nan)
    assert fitted.evaluate(new).to_dict()["coverage"] == pytest.approx(0.9, abs=0.08)
